"""What workers say about themselves, and what the coordinator makes of it."""

import json
import sys

import pytest

from support.cluster import Coordinator
from support.processes import wait_until
from support.protocol import RELEASE, Talker, start_talkers

PATIENT = {"timeouts": {"leaseSeconds": 600}}


def joined(coordinator, rank, job="talk"):
    talker = Talker(coordinator, job, rank)
    talker.join()
    return talker


def facts(**values):
    return {"facts": [{"name": f"the {name}", "value": value} for name, value in values.items()]}


def test_a_worker_with_other_facts_is_refused_with_the_first_difference(coordinator):
    coordinator.create({"name": "talk", "workers": 2, **PATIENT})
    joined(coordinator, 0).call("Declare", layout=facts(seed="0", rate="0.1"))
    coordinator.restart()
    for layout, difference in [
        (facts(seed="1", rate="0.2"), "the seed is 1 here, but 0 on rank 0"),
        (facts(seed="0"), "the rate is not set here, but 0.1 on rank 0"),
        (facts(), "the seed is not set here, but 0 on rank 0"),
        (facts(data="a", seed="0", rate="0.1"), "the data is a here, but not set on rank 0"),
    ]:
        reply = joined(coordinator, 1).request("Declare", layout=layout)
        assert (reply.status, reply.json["message"].split(": ")[-1]) == (400, difference)
    joined(coordinator, 1).call("Declare", layout=facts(rate="0.1", seed="0"))


def test_no_facts_bind_like_any_others_and_a_join_tells_of_the_start(coordinator):
    coordinator.create({"name": "early", "workers": 2})
    assert not Talker(coordinator, "early", 0).join()["hasStarted"]
    start_talkers(coordinator, 1)
    coordinator.patch("talk", workers=2)
    late = Talker(coordinator, "talk", 1)
    assert late.join()["hasStarted"]
    assert "but not set" in late.request("Declare", layout=facts(seed="1")).json["message"]


def test_a_refusal_before_the_start_fails_the_run_with_its_reason(rumor, tmp_path):
    script = f"""
import json, os, sys, time, urllib.request
def call(method, **body):
    url = os.environ["RUMOR_COORDINATOR"] + "/rumor.v1.Coordinator/" + method
    data = json.dumps({{"identity": identity, **body}}).encode()
    request = urllib.request.Request(url, data, {{"Content-Type": "application/json"}})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(request))
rank = os.environ["RANK"]
identity = {{"job": "a", "workerId": str(os.getpid()), "release": "{RELEASE}"}}
identity["jobId"] = call("Join", rank=rank, backends=["cpu"])["jobId"]
call("Declare", layout={{"facts": [{{"name": "the seed", "value": rank}}]}})
time.sleep(600)
"""
    (tmp_path / "job.json").write_text(json.dumps({"name": "a", "workers": 2, **PATIENT}))
    result = rumor("run", "job.json", "--json", "--", sys.executable, "-c", script, expect=1)
    job = json.loads(result.stdout)
    assert job["state"] == "failed"
    assert "was refused: its model differs from the job's: the seed is" in job["reason"]
    assert "; restart " not in result.stderr


def test_the_graph_depends_neither_on_placement_nor_on_order(coordinator, small_job):
    ops = [
        {"name": "wide", "kind": "linear", "inputs": ["x"], "features": 8},
        {"name": "act", "kind": "relu", "inputs": ["wide"]},
        {"name": "out", "kind": "linear", "inputs": ["act"], "features": 4},
        {"name": "loss", "kind": "cross-entropy", "inputs": ["out", "y"]},
    ]
    grid = {"axes": ["data", "pipe"], "dims": [1, 2]}
    coordinator.create(small_job("whole", 2, model={"ops": ops}))
    staged = [op | {"stage": place // 2} for place, op in enumerate(ops)]
    coordinator.create(small_job("split", 2, model={"ops": staged[::-1]}, grid=grid))
    for name in ("whole", "split"):
        graph = joined(coordinator, 1, name).call("GetTasks", features=12)["graph"]
        assert [(fact["name"], fact["value"]) for fact in graph] == [
            ("the number of operators", "4"),
            ("operator 'act'", "relu(wide) with 8 features"),
            ("operator 'loss'", "cross-entropy(out, y)"),
            ("operator 'out'", "linear(act) with 4 features"),
            ("operator 'wide'", "linear(x) with 8 features"),
        ]


def test_all_but_the_first_on_a_gpu_are_told_that_they_share_it(coordinator):
    def shares(talker, gpu):
        return talker.call("Declare", layout={}, gpu=gpu)["sharesGpu"]

    coordinator.create({"name": "talk", "workers": 6, **PATIENT})
    talkers = [joined(coordinator, rank) for rank in range(6)]
    gpus = ["GPU-a", "GPU-a", "GPU-b", "", ""]
    told = [False, True, False, False, False]
    assert [shares(talker, gpu) for talker, gpu in zip(talkers, gpus, strict=False)] == told
    coordinator.restart()
    assert [shares(talker, gpu) for talker, gpu in zip(talkers, gpus, strict=False)] == told

    # A process that joins again keeps its answer, and its GPU meanwhile.
    again = Talker(coordinator, "talk", 2)
    again.identity["jobId"] = talkers[2].identity["jobId"]
    again.call("Join", rank=2, backends=["cpu"], previousWorkerId=talkers[2].identity["workerId"])
    assert shares(talkers[5], "GPU-b")
    assert not shares(again, "GPU-b")

    for talker in talkers[:2]:
        talker.call("Leave")
    assert not shares(joined(coordinator, 1), "GPU-a")


@pytest.mark.parametrize(
    ("field", "sign"), [("batchesHash", "same batches"), ("gradientsHash", "same gradients")]
)
@pytest.mark.parametrize("activity", ["ACTIVITY_TRAINING", "ACTIVITY_FINISHED"])
def test_replicas_that_train_on_the_same_data_fail_the_job(coordinator, field, sign, activity):
    for talker in start_talkers(coordinator, 3):
        talker.standing |= {field: "7", "activity": activity}
        talker.call("Report")
    reason = coordinator.wait_for_state("talk", "failed")["reason"]
    assert all(words in reason for words in (sign, "run.indices", "run.sampler", "by RANK"))


@pytest.mark.parametrize("hashes", [[7], [7, 7, 8], [7, 7, 0], [0, 0]], ids=str)
def test_other_hashes_let_the_job_finish(coordinator, hashes):
    for talker, value in zip(start_talkers(coordinator, len(hashes)), hashes, strict=True):
        talker.standing |= {"batchesHash": value, "activity": "ACTIVITY_FINISHED"}
        talker.call("Report")
    coordinator.wait_for("talk", lambda job: job["epoch"] == 2, "the final mean")


@pytest.mark.parametrize(("stated", "named"), [("", "0.1.0"), ("9.1.0", "9.1.0")])
def test_a_worker_of_another_release_is_refused(coordinator, stated, named):
    [veteran] = start_talkers(coordinator, 1)
    newcomer = Talker(coordinator, "talk", 0)
    newcomer.identity["release"] = veteran.identity["release"] = stated
    # In mid-job it looks like an outage, through which a worker keeps its state.
    replies = {400: newcomer.try_join(), 503: veteran.request("Heartbeat")}
    for status, reply in replies.items():
        assert reply.status == status
        assert (
            f"Rumor {named} cannot use this coordinator of Rumor {RELEASE}" in reply.body.decode()
        )
    [event] = coordinator.await_events("talk", "refused")
    assert named in event["message"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_whoever_leaves_a_cancelled_job_is_told_to_save(processes, is_deleted):
    coordinator = Coordinator(processes, token="admin")
    token = coordinator.create({"name": "talk", "workers": 2, **PATIENT})["token"]
    talker = Talker(coordinator, "talk", 0, token)
    talker.join()
    coordinator.call("POST", "/v1/jobs/talk:cancel")
    if is_deleted:
        coordinator.call("DELETE", "/v1/jobs/talk")
    assert talker.beat()["jobState"] == "cancelled"
    talker.standing |= {"holding": True, "progress": {"step": 9}}
    answer = talker.call("Leave", canSave=True)
    assert (answer["saveFirst"], answer["saveStep"]) == (True, 9)
    assert not talker.call("Leave")["saveFirst"]


def test_of_workers_that_crash_only_the_last_saves(coordinator):
    first, last = start_talkers(coordinator, 2)
    first.standing["progress"] = last.standing["progress"] = {"step": 9}
    answer = first.call("Leave", canSave=True)

    def is_answered():
        last.call("Report")
        again = first.call("Leave", canSave=True, firstAskedMs=answer["firstAskedMs"])
        return not again["askAgain"] and again

    assert not wait_until(is_answered, "an answer")["saveFirst"]
    assert last.call("Leave", canSave=True)["saveFirst"]
    assert joined(coordinator, 0)
