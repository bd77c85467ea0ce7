"""The REST routes and Connect, as people and workers use them."""

import gzip
import http.client
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import BUILD, wait_until
from support.protocol import Talker, enter_together, start_talkers

CONNECT = "/rumor.v1.Coordinator/"


def refusal(reply):
    assert reply.headers["Content-Type"] == "application/json"
    assert set(reply.json) == {"code", "message"}
    return reply.status, reply.json["code"]


def pages(coordinator, path, field):
    found, token = [], ""
    while True:
        page = coordinator.call("GET", f"{path}&pageToken={token}")
        found.append(page[field])
        if not (token := page["nextPageToken"]):
            return found


def items(coordinator, path, field):
    return [item for page in pages(coordinator, path, field) for item in page]


def test_a_job_is_created_changed_cancelled_and_deleted(coordinator):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    created = coordinator.request("POST", "/v1/jobs", {"name": "a", "workers": 4}, form)
    assert (created.status, created.json["state"]) == (201, "pending")
    assert created.json["spec"]["topology"]["graph"] == "exponential"
    again = coordinator.request("POST", "/v1/jobs", {"name": "a", "workers": 2})
    assert refusal(again) == (409, "already_exists")
    assert coordinator.job("a") == created.json

    changed = coordinator.patch("a", workers=6, lr_scale=0.5)["spec"]
    assert (changed["workers"], changed["lrScale"]) == (6, 0.5)
    assert coordinator.call("POST", "/v1/jobs/a:cancel")["state"] == "cancelled"
    late = coordinator.request("PATCH", "/v1/jobs/a", {"workers": 2})
    assert refusal(late) == (400, "failed_precondition")
    assert coordinator.call("DELETE", "/v1/jobs/a") == {}
    assert refusal(coordinator.request("GET", "/v1/jobs/a")) == (404, "not_found")


def test_bad_requests_are_refused_by_name_and_change_nothing(coordinator):
    before = coordinator.create({"name": "a", "workers": 2})
    typo = {"name": "b", "workers": 2, "sync": {"stalenes": 1}}
    proto, zipped = {"Content-Type": "application/proto"}, {"Content-Encoding": "gzip"}
    for verb, path, body, headers, status, words in [
        ("POST", "/v1/jobs", typo, {}, 400, "sync.stalenes"),
        ("POST", "/v1/jobs", {"name": "b"}, {}, 400, "workers"),
        ("POST", "/v1/jobs", b"{", {}, 400, "line 1"),
        ("POST", "/v1/jobs", b"{}", zipped, 400, "not gzip"),
        ("POST", "/v1/jobs", gzip.compress(b"{}")[:-3], zipped, 400, "ends too early"),
        ("POST", "/v1/jobs", b"{}", {"Content-Encoding": "br"}, 501, "gzip"),
        ("POST", "/v1/jobs?workers=2", {"name": "b"}, {}, 400, "workers"),
        ("PATCH", "/v1/jobs/a", {"name": "b", "workers": 3}, {}, 400, "not the job in the path"),
        ("PATCH", "/v1/jobs/a", {"topology": {"graph": "rnig"}}, {}, 400, "topology.graph"),
        ("DELETE", "/v1/jobs/a%00b", None, {}, 404, "no job"),
        ("GET", "/v1/jobs/%ff%fe", None, {}, 404, "no job"),
        ("GET", "/v1/jobs?pagesize=1", None, {}, 400, "pageSize"),
        ("GET", "/v1/jobs?pageSize=-1", None, {}, 400, "pageSize"),
        ("GET", "/v1/jobs/a/events?pageToken=x", None, {}, 400, "pageToken"),
        ("GET", "/v1/jobs/a/topology?epoch=9", None, {}, 404, "epoch 9"),
        ("GET", "/v1/jobs/a/topology?node=2", None, {}, 400, "node"),
        ("GET", "/v1/jobs/a/plan?format=txet", None, {}, 400, "'text'"),
        ("GET", "/../etc/passwd", None, {}, 404, "no route"),
        ("PUT", "/v1/jobs/a", {}, {}, 405, "GET, PATCH, DELETE"),
        ("GET", CONNECT + "GetJob", None, {}, 405, "POST"),
        ("POST", CONNECT + "Nothing", {}, {}, 501, "Nothing"),
        ("POST", CONNECT + "GetJob", {}, {"Content-Type": "text/\xe9"}, 415, "application/proto"),
        ("POST", CONNECT + "GetJob", b"\x0a\x09a", proto, 400, ""),
        ("POST", CONNECT + "DeleteJob", b"\x0a\x03a\x00b", proto, 400, ""),
        ("POST", CONNECT + "Heartbeat", {}, {}, 400, "identity"),
    ]:
        reply = coordinator.request(verb, path, body, headers)
        assert (refusal(reply)[0], words in reply.json["message"]) == (status, True), reply
    assert coordinator.call("GET", "/v1/jobs")["jobs"] == [before | {"token": ""}]


def test_connect_takes_protobuf_gzip_and_chunks(coordinator):
    spec = b"\x0a\x01a\x10\x03"  # name: "a", workers: 3
    headers = {"Content-Type": "application/proto", "Content-Encoding": "gzip"}
    created = coordinator.request("POST", CONNECT + "CreateJob", gzip.compress(spec), headers)
    assert created.headers["Content-Type"] == "application/proto"
    assert created.body.startswith(b"\x0a\x01a\x12\x07pending")

    connection = http.client.HTTPConnection("127.0.0.1", coordinator.port)
    for _ in range(2):
        kind = {"Content-Type": "application/json; charset=utf-8"}
        connection.request("POST", CONNECT + "GetJob", iter([b'{"na', b'me":"a"}']), kind)
        assert json.load(connection.getresponse())["spec"]["workers"] == 3
    connection.close()


def test_of_many_who_create_one_name_at_once_one_succeeds(coordinator):
    def create(workers):
        return coordinator.request("POST", "/v1/jobs", {"name": "a", "workers": workers})

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(create, range(1, 17)))
    assert sorted(reply.status for reply in replies) == [201] + [409] * 15
    assert coordinator.job("a") in [reply.json for reply in replies]


def test_lists_come_in_pages(coordinator):
    start_talkers(coordinator, 3)
    for name in "dbca":
        coordinator.create({"name": name, "workers": 1})
    jobs = pages(coordinator, "/v1/jobs?pageSize=2", "jobs")
    assert [[job["name"] for job in page] for page in jobs] == [["a", "b"], ["c", "d"], ["talk"]]
    workers = pages(coordinator, "/v1/jobs/talk/workers?page_size=2", "workers")
    assert [[worker["rank"] for worker in page] for page in workers] == [[0, 1], [2]]

    events = coordinator.events("talk")
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    path = "/v1/jobs/talk/events?pageSize=2"
    assert items(coordinator, path, "events") == events
    assert items(coordinator, path + "&newestFirst=true&after=1", "events") == events[:0:-1]


def test_a_plan_is_shown_without_creating_a_job(coordinator, small_job):
    spec = small_job()
    plan = coordinator.call("POST", "/v1/plans", spec)
    assert coordinator.request("POST", "/v1/plans?format=dot", spec).body.startswith(b"digraph")
    assert b"fc1" in coordinator.request("POST", "/v1/plans?format=text", spec).body
    assert coordinator.call("GET", "/v1/jobs")["jobs"] == []
    coordinator.create(spec)
    assert coordinator.call("GET", "/v1/jobs/small/plan") == plan


def test_the_first_worker_tells_the_width_of_the_data(coordinator, small_job):
    coordinator.create(small_job(timeouts={"leaseSeconds": 600}))
    first, second = (Talker(coordinator, "small", rank) for rank in range(2))
    first.join()
    second.join()
    tasks = first.call("GetTasks", features=12)
    coordinator.restart()
    assert coordinator.job("small")["spec"]["data"]["features"] == 12
    assert "has 12" in second.request("GetTasks", features=13).json["message"]
    assert second.call("GetTasks") == tasks


def test_long_polls_end_on_a_change_and_old_workers_stay_out(coordinator):
    # So many workers that a quiet poll is held for a minute.
    coordinator.create({"name": "a", "workers": 60000, "timeouts": {"leaseSeconds": 600}})
    talker = Talker(coordinator, "a", 0)
    talker.join()
    version = talker.call("Report")["directive"]["version"]
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(talker.beat)
        coordinator.patch("a", lrScale=0.25)
        assert poll.result(20)["lrScale"] == 0.25
        assert talker.directive["version"] != version
        poll = pool.submit(talker.request, "Heartbeat", knownVersion=talker.directive["version"])
        coordinator.call("DELETE", "/v1/jobs/a")
        assert poll.result(20).json["directive"]["jobState"] == "cancelled"
    coordinator.create({"name": "a", "workers": 1})
    assert talker.try_join().json["ended"] == "cancelled"
    coordinator.restart()
    assert refusal(talker.try_join()) == (404, "not_found")
    assert coordinator.workers("a") == []


def test_so_many_long_polls_that_answers_are_paced_are_all_answered(coordinator, processes):
    # Pacing starts at 500, and a process may be limited to 1,024 files.
    workers = 900
    job = {"name": "swarm", "workers": workers, "timeouts": {"leaseSeconds": 600}}
    coordinator.create({**job, "sync": {"algorithm": "gossip"}})
    program = BUILD / "tests/bench/bench_coordinator"
    swarm = processes.start([program, "sockets", coordinator.port, "swarm", workers])
    wait_until(lambda: "ready" in swarm.stdout, "the simulated workers")
    swarm.signal(signal.SIGUSR1)
    up = wait_until(lambda: re.search(r"up \S+ (\d+)\n", swarm.stdout), "every worker's edges")
    assert int(up[1]) == coordinator.call("GET", "/v1/jobs/swarm/topology?node=0")["edges"]
    coordinator.wait_for("swarm", lambda job: job["progress"]["live"] == workers, "all to be live")


def test_the_topology_shows_each_epoch_with_its_traffic(coordinator, rumor):
    talkers = start_talkers(coordinator, 6, sync={"group": {"size": 2}})
    for talker, peer, sent in ((talkers[0], 2, 100), (talkers[1], 3, 11)):
        talker.beat(epoch=1, edges=[{"peer": peer, "sentBytes": sent, "waitSeconds": 0.5}])
    first = coordinator.call("GET", "/v1/jobs/talk/topology")
    offline = rumor("topology", "--graph", "exponential", "--nodes", 3, "--json")
    assert json.loads(offline.stdout).items() <= first.items()
    assert [node["ranks"] for node in first["members"]] == [[0, 1], [2, 3], [4, 5]]
    assert first["traffic"] == [
        {"src": 0, "dst": 1, "bytes": 111, "waitSeconds": 0, "route": ""},
        {"src": 1, "dst": 0, "bytes": 0, "waitSeconds": 1, "route": ""},
    ]

    talkers[2].call("Leave", reason="done for today")
    enter_together([talkers[rank] for rank in (0, 1, 4, 5)], 2)
    second = coordinator.call("GET", "/v1/jobs/talk/topology")
    assert [node["configured"] for node in second["members"]] == [0, 2]
    assert (second["nodes"], second["absent"]) == (2, [{"configured": 1, "ranks": [2, 3]}])
    earlier = coordinator.call("GET", "/v1/jobs/talk/topology?epoch=1")
    assert (earlier["rounds"], earlier["members"]) == (first["rounds"], first["members"])
    epochs = items(coordinator, "/v1/jobs/talk/epochs?pageSize=1", "epochs")
    assert [(e["number"], e["nodes"], e["members"]) for e in epochs] == [(1, 3, 6), (2, 2, 4)]


def test_an_edge_shows_the_speed_of_its_slowest_route(coordinator):
    talkers = start_talkers(coordinator, 6, sync={"group": {"size": 2}})
    reports = {
        0: [(2, 10, 900, 0.25, "PEER_ROUTE_NCCL"), (4, 10, 0, 0, 0)],
        1: [(3, 10, 700, 0.125, "PEER_ROUTE_TLS"), (5, 10, 0, 0, 0)],
        2: [(0, 0, 5, 8, 0), (4, 10, 300, 0, "PEER_ROUTE_NCCL")],
        3: [(5, 10, 0, 0, 0)],
        4: [(0, 0, 40, 2, "PEER_ROUTE_SHM"), (2, 0, 5, 0.5, 0)],
    }
    fields = ("peer", "sentBytes", "bytesPerSecond", "roundTripSeconds", "route")
    for rank, edges in reports.items():
        talkers[rank].beat(epoch=1, edges=[dict(zip(fields, edge, strict=True)) for edge in edges])
    traffic = coordinator.call("GET", "/v1/jobs/talk/topology")["traffic"]
    speeds = {(e["src"], e["dst"]): (e["bytesPerSecond"], e["roundTripSeconds"]) for e in traffic}
    # The receiver's figures stand in for those that the sender lacks, and make no edge themselves.
    assert speeds == {(0, 1): (700, 0.25), (0, 2): (40, 2), (1, 2): (300, 0.5)}
    assert [edge["route"] for edge in traffic] == ["tls", "shm", "nccl"]


def test_every_choice_makes_a_job_that_shows_its_traits(coordinator):
    choices = coordinator.call("GET", "/v1/choices")
    traits = {each["algorithm"]: each for each in choices["algorithms"]}
    for name, known in {
        "gossip": [False, True, True],
        "average": [False, False, False],
        "allreduce": [True, False, False],
    }.items():
        assert [traits[name][trait] for trait in ("lockStep", "usesGraph", "overlaps")] == known
    for name in traits:
        spec = {"name": name, "workers": 2, "sync": {"algorithm": name}}
        each = traits["allreduce" if name == "auto" else name]
        assert coordinator.call("POST", "/v1/topologies", spec)["traits"] == each
        assert coordinator.call("POST", "/v1/jobs", spec)["traits"] == each
        assert coordinator.call("GET", f"/v1/jobs/{name}/topology")["traits"] == each
    assert {"fp32", "bf16", "fp16"} <= set(choices["wires"])
    plain = coordinator.call("POST", "/v1/jobs", {"name": "plain", "workers": 2})
    assert plain["spec"]["sync"]["algorithm"] == choices["algorithms"][0]["algorithm"]
    assert plain["sync"]["inForce"]["wire"] == choices["wires"][0]


def test_a_replica_that_publishes_for_its_group_counts_as_a_node(coordinator, small_job):
    coordinator.launch(small_job(workers=2, sync={"group": {"size": 2}}))
    coordinator.wait_for_state("small", "succeeded")
    last = coordinator.call("GET", "/v1/jobs/small/epochs")["epochs"][-1]
    assert (last["purpose"], last["nodes"], last["members"]) == ("publish", 1, 1)
    assert coordinator.call("GET", "/v1/jobs/small/topology")["nodes"] == 1


def test_a_large_topology_comes_in_parts(coordinator):
    coordinator.create({"name": "a", "workers": 8192})
    part = coordinator.call("GET", "/v1/jobs/a/topology")
    assert part["truncated"]
    assert [len(each["edges"]) for each in part["rounds"]] == [8192] * 8
    last = coordinator.call("GET", f"/v1/jobs/a/topology?firstRound={part['period'] - 1}")
    assert (len(last["rounds"]), last["truncated"]) == (1, False)
    own = coordinator.call("GET", "/v1/jobs/a/topology?node=7")["rounds"]
    assert len(own) == part["period"]
    wanted = [edge for edge in part["rounds"][0]["edges"] if 7 in (edge["src"], edge["dst"])]
    assert sorted(own[0]["edges"], key=lambda edge: edge["src"]) == wanted


def test_heartbeats_become_progress_metrics_and_prometheus_figures(coordinator):
    talkers = start_talkers(coordinator, 2)
    for seconds, steps in ((1, 0), (3, 20)):
        for talker in talkers:
            talker.standing["progress"] = {"step": steps}
            totals = {"steps": steps, "samples": 8 * steps, "waitSeconds": talker.rank * steps / 20}
            values = [{"name": "loss", "value": 1 + talker.rank}]
            talker.beat(seconds=seconds, lr=0.5, values=values, **totals)
    wanted = {"step": 20, "live": 2, "loss": 1.5, "stepsPerSecond": 10, "waitShare": 0.25}
    wanted |= {"samplesPerSecond": 160, "lr": 0.5}
    assert wanted.items() <= coordinator.job("talk")["progress"].items()
    figures = [(w["waitShare"], w["computedSteps"]) for w in coordinator.workers("talk")]
    assert figures == [(0, 20), (0.5, 20)]

    def metrics(query=""):
        return coordinator.call("GET", f"/v1/jobs/talk/metrics{query}")

    wait_until(lambda: any(wanted.items() <= p.items() for p in metrics()["points"]), "a point")
    before = metrics()
    assert [epoch["number"] for epoch in before["epochs"]] == [1]
    assert metrics(f"?after={before['points'][-1]['time']}") == {"points": [], "epochs": []}
    text = coordinator.request("GET", "/metrics").body.decode()
    assert 'rumor_job_loss{name="talk"} 1.5\n' in text
    assert 'rumor_jobs{state="running"} 1\n' in text
    for line in text.splitlines():
        assert re.fullmatch(r'# (HELP|TYPE) \w+ .+|\w+(\{\w+="[\w-]+"\})? [-+.e\d]+', line)

    assert coordinator.process.terminate() == 0
    coordinator.start()
    assert metrics() == before


@pytest.mark.parametrize(
    ("path", "kind"),
    [("/", "text/html"), ("/chart.js", "text/javascript"), ("/healthz", "text/plain")],
)
def test_pages_are_served_from_the_program(coordinator, path, kind):
    page = coordinator.request("GET", path)
    assert (page.status, page.headers.get_content_type()) == (200, kind)
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert page.headers["X-Content-Type-Options"] == "nosniff"
    assert coordinator.request("HEAD", path).headers["Content-Length"] == str(len(page.body))
