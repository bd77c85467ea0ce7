"""The coordinator's peak memory under requests that are large, many or both."""

import contextlib
import gzip
import itertools
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.cluster import Coordinator
from support.processes import wait_until
from support.protocol import Talker, start_talkers

CONNECT = "/rumor.v1.Coordinator/"
PROTO = {"Content-Type": "application/proto"}
GZIP = {"Content-Encoding": "gzip"}


def peak_megabytes(coordinator):
    folder = Path(f"/proc/{coordinator.process.pid}")
    if re.search(r"lib[at]san", (folder / "maps").read_text()):
        pytest.skip("all but the peak was checked: a sanitizer's memory hides it")
    return int(re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[0]) * 1024 / 1e6


def listed(template, item=b"{}", size=15_000_000):
    return template % b",".join([item] * (size // (len(item) + 1)))


def field(number, payload):
    """A length-prefixed protobuf field, with its length in four bytes."""
    size = len(payload)
    length = bytes((size >> shift) & 127 | (128 if shift < 21 else 0) for shift in (0, 7, 14, 21))
    return bytes([number << 3 | 2]) + length + payload


EMPTY_OPS = b'{"name": "a", "workers": 1, "model": {"ops": [%b]}}'


def test_a_request_of_empty_values_is_refused_within_200_megabytes(coordinator):
    coordinator.create({"name": "a", "workers": 1})
    ops = listed(EMPTY_OPS)
    binary_ops = field(13, b"\x12\x00" * 7_500_000)
    cases = [
        ("POST", "/v1/jobs", ops, {}, 429),
        ("POST", "/v1/plans", gzip.compress(ops), GZIP, 429),
        ("POST", "/v1/topologies", listed(b'{"topology": {"rounds": [%b]}}'), {}, 429),
        ("PATCH", "/v1/jobs/a", listed(b'{"topology": {"rounds": [{"edges": [%b]}]}}'), {}, 429),
        ("POST", CONNECT + "Heartbeat", listed(b'{"metrics": {"edges": [%b]}}'), {}, 429),
        ("POST", CONNECT + "CreateJob", binary_ops, PROTO, 429),
        ("POST", CONNECT + "CreatePlan", gzip.compress(binary_ops), PROTO | GZIP, 429),
        ("POST", CONNECT + "Join", b"\x78\x00" * 7_500_000, PROTO, 429),
        # Where no field has room for them, and just few enough to be read.
        ("POST", CONNECT + "CancelJob", listed(b'{"other": [%b]}'), {}, 400),
        ("POST", "/v1/jobs", listed(b"[%b]"), {}, 400),
        ("POST", "/v1/jobs", listed(b'{"name": [%b]}'), {}, 400),
        ("POST", "/v1/jobs", listed(b'{"workers": "[%b]"}'), {}, 400),
        ("POST", "/v1/jobs", listed(b'{"launch": {"kubernetes": {"env": {"a": [%b]}}}}'), {}, 400),
        ("POST", "/v1/plans", listed(EMPTY_OPS, size=1_500_000).ljust(15_000_000), {}, 400),
    ]
    for verb, path, body, headers, status in cases:
        reply = coordinator.request(verb, path, body, headers)
        assert reply.status == status, (path, body[:60], reply.body)
        assert status == 400 or "too many values" in reply.json["message"]
    assert peak_megabytes(coordinator) < 200


def test_heartbeats_flow_through_many_large_requests_at_once(coordinator):
    [talker] = start_talkers(coordinator, 1)
    readable = listed(EMPTY_OPS, size=1_200_000)
    requests = [(listed(EMPTY_OPS), {}), (readable, {}), (gzip.compress(readable), GZIP)] * 12
    beat = gzip.compress(json.dumps({"identity": talker.identity}).encode())
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = [pool.submit(coordinator.request, "POST", "/v1/plans", *r) for r in requests]
        beats = 0
        while not all(reply.done() for reply in replies):
            assert coordinator.request("POST", CONNECT + "Heartbeat", beat, GZIP).status == 200
            beats += 1
    assert {reply.result().status for reply in replies} <= {400, 429, 503}
    # One that queued behind them would be answered only a few times.
    assert beats > len(requests)
    assert coordinator.request("POST", "/v1/plans", readable).status == 400
    assert peak_megabytes(coordinator) < 450


def chain(small_job, name, operators, name_bytes=1):
    names = ["x", *(f"{i:0{name_bytes}}" for i in range(operators - 2))]
    ops = [{"name": new, "kind": "relu", "inputs": [old]} for old, new in itertools.pairwise(names)]
    ops += [
        {"name": "out", "kind": "linear", "inputs": names[-1:], "features": 4},
        {"name": "loss", "kind": "cross-entropy", "inputs": ["out", "y"]},
    ]
    job = small_job(name, 65_536, model={"ops": ops}, timeouts={"leaseSeconds": 600})
    job["data"]["features"] = 12
    return job


def test_the_largest_job_works_and_unread_replies_do_not_pile_up(coordinator, small_job):
    spec = chain(small_job, "large", 100_000, name_bytes=56)
    assert len(json.dumps(spec)) > 15_000_000
    assert len(coordinator.create(spec)["spec"]["model"]["ops"]) == 100_000
    talker = Talker(coordinator, "large", 65_535)
    talker.join()
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", coordinator.port)))
            idle.sendall(b"GET /v1/jobs/large HTTP/1.1\r\nHost: localhost\r\n\r\n")

        def replies():
            text = coordinator.request("GET", "/metrics").body.decode()
            return float(re.findall(r"^rumor_http_unsent_bytes (\S+)", text, re.M)[0])

        wait_until(lambda: replies() >= 64 << 20, "the replies to fill their room")
        assert talker.call("Report")["directive"]["jobState"] == "pending"
        assert replies() < 100 << 20
    assert len(talker.call("GetTasks")["graph"]) == 100_001
    assert peak_megabytes(coordinator) < 450


def test_plans_share_one_budget_and_an_ended_job_gives_its_own_back(processes, small_job):
    coordinator = Coordinator(processes, "--plan-mib", 64)
    for count in range(20):
        reply = coordinator.request("POST", "/v1/jobs", chain(small_job, f"job{count}", 10_000))
        if reply.status != 201:
            break
    assert (count > 0, reply.status, "--plan-mib" in reply.json["message"]) == (True, 429, True)
    for ended in range(count):
        coordinator.call("POST", f"/v1/jobs/job{ended}:cancel")
    coordinator.create(chain(small_job, "next", 10_000))
    assert len(coordinator.call("GET", "/v1/jobs/job0/plan")["operators"]) == 10_000


def test_connections_are_limited_when_asked(processes):
    coordinator = Coordinator(processes, "--max-connections", 1)
    with socket.create_connection(("127.0.0.1", coordinator.port)):
        reply = coordinator.request("GET", "/v1/jobs")
    assert (reply.status, "--max-connections" in reply.json["message"]) == (503, True)


def test_a_large_text_is_read_like_a_small_one(coordinator, small_job):
    pod = {"image": "a", "command": ["b", "c"], "env": {"D": "e"}, "volumes": []}
    job = json.dumps(small_job(output="", lrScale=None, launch={"kubernetes": pod}), indent=1)
    texts = [job, job.replace('"relu"', "5"), job.replace('"kind"', '"kinds"'), job + "x"]
    texts += [job.replace('"relu"', '"relu",'), job.replace('"b",', '"b"'), job[:-1]]
    for text in texts:
        small, large = (
            coordinator.request("POST", "/v1/plans", (padding + text).encode())
            for padding in ("\n", " " * 100_000 + "\n")
        )
        assert small.status == large.status == (200 if text == job else 400)
        place = re.compile(rb"^.*line \d+|^.*")
        assert place.findall(small.body)[0] == place.findall(large.body)[0]
