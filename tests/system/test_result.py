"""A job's result says how much of the plan was done, by whom, and where the model is."""

import contextlib
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from support.cluster import Coordinator
from support.processes import wait_until
from support.protocol import Talker, start_talkers

# Written by release 0.1.0. `done` has succeeded, `going` runs on two workers, and `pods` waits.
FORMAT_1 = Path(__file__).with_name("database_format_1.db")


def train(talker, step, steps=None, batch=8):
    """Reach `step` of 100, having computed `steps` of them."""
    steps = step if steps is None else steps
    talker.standing["progress"] = {"step": step}
    metrics = {"steps": steps, "samples": steps * batch, "totalSteps": 100}
    talker.call("Heartbeat", metrics=metrics)


def finish(coordinator, talkers, **result):
    """Take the mean and publish it. Returns the job."""

    def see_out(talker):
        talker.standing |= {"activity": "ACTIVITY_FINISHED", "result": result}
        while talker.beat()["jobState"] == "running":
            epoch = talker.directive["epoch"]
            if epoch and talker.call("EnterEpoch", epoch=epoch).get("assignment"):
                talker.standing |= dict.fromkeys(("upEpoch", "doneEpoch", "mixedEpoch"), epoch)

    with ThreadPoolExecutor(len(talkers)) as pool:
        list(pool.map(see_out, talkers))
    return coordinator.job("talk")


def pick(job, *names):
    return [job["result"].get(name) for name in names]


@pytest.fixture
def status(rumor):
    return lambda coordinator, name: rumor("status", name, "--coordinator", coordinator.url).stdout


def test_a_whole_run_and_a_resumed_one_train_on_all_that_was_planned(run_job, small_job):
    spec = small_job(steps=40, checkpoint={"every": 40})
    names = ("samples", "plannedSamples", "resumedStep", "workersLost", "workersFinished")
    first = run_job(spec)
    assert pick(first, *names) == [2 * 40 * 16, 2 * 40 * 16, None, 0, 2]
    assert pick(first, "model", "scoredOn") == [f"{spec['output']}/model.safetensors", "test"]
    spec["train"]["steps"] = 70
    assert pick(run_job(spec), *names) == [2 * 30 * 16, 2 * 30 * 16, 40, 0, 2]


def test_a_job_that_succeeds_on_one_of_eight_says_so(coordinator, status):
    timeouts = {"leaseSeconds": 600, "joinSeconds": 600}
    talkers = start_talkers(coordinator, 3, timeouts=timeouts, output="/runs/a")
    coordinator.patch("talk", workers=8)
    for talker in talkers:
        train(talker, 10)
    for talker in talkers[1:]:
        talker.call("Leave")
    replacement = Talker(coordinator, "talk", 1)
    replacement.join()
    coordinator.restart()
    train(talkers[0], 100)
    job = finish(coordinator, talkers[:1], loss=0.5, model="/runs/a-rescue/model.safetensors")
    coordinator.restart()
    assert coordinator.job("talk")["result"] == job["result"]
    assert status(coordinator, "talk").split("\n\n")[0].splitlines() == [
        "talk: succeeded on cpu",
        "  steps         100",
        "  loss          0.5000 as the script reported it",
        "  disagreement  0",
        "  trained on    960 of 6400 planned samples (15%)",
        "  workers       1 of 8 finished, 2 lost, 5 never joined, 1 not replaced",
        "  model         /runs/a-rescue/model.safetensors on talker, NOT under the job's output, "
        "/runs/a",
        "  sync          {algorithm: gossip, wire: fp32, every: 1, staleness: 1}",
    ]


def test_a_shrink_and_a_worker_that_comes_back_are_no_losses(coordinator, status):
    talkers = start_talkers(coordinator, 3)
    for talker in talkers:
        train(talker, 40, batch=0)
    coordinator.patch("talk", workers=2)
    again = talkers[1]
    previous, again.identity["workerId"] = again.identity["workerId"], "again"
    again.call("Join", rank=1, backends=["cpu"], previousWorkerId=previous)
    again.call("Declare", layout={})
    for talker in talkers[:2]:
        train(talker, 100, batch=0)
    job = finish(coordinator, talkers[:2])
    names = ("replicaSteps", "plannedReplicaSteps", "workersLost", "samples", "plannedSamples")
    assert pick(job, *names) == [240, 240, 0, None, None]
    assert "240 of 240 planned batches (100%)" in status(coordinator, "talk")


def test_a_worker_that_dies_with_the_coordinator_still_counts(coordinator):
    [talker] = start_talkers(coordinator, 1)

    def is_stored():
        train(talker, 7)
        with closing(sqlite3.connect(coordinator.db)) as database:
            return database.execute("SELECT count(*) FROM metrics").fetchone()[0]

    wait_until(is_stored, "the figures to be stored")
    coordinator.restart()
    assert pick(coordinator.job("talk"), "samples") == [56]


@pytest.mark.parametrize("loss", ["NaN", "Infinity"])
def test_a_final_loss_that_is_not_finite_fails_the_job(coordinator, loss):
    job = finish(coordinator, start_talkers(coordinator, 1), loss=loss)
    assert (job["state"], "loss is not finite" in job["reason"]) == ("failed", True)


def test_a_database_of_format_1_opens_whole(processes, tmp_path, status):
    db = shutil.copy(FORMAT_1, tmp_path)
    # A job on GPUs also had NCCL's id, in field 8 of each epoch's record.
    with contextlib.closing(sqlite3.connect(db)) as old, old:
        for row, record in old.execute("SELECT rowid, record FROM epochs").fetchall():
            record += b"\x42\x80\x01" + bytes(range(128))
            old.execute("UPDATE epochs SET record = ? WHERE rowid = ?", (record, row))
    coordinator = Coordinator(processes, db=db)
    jobs = {job["name"]: job for job in coordinator.call("GET", "/v1/jobs")["jobs"]}
    states = {name: job["state"] for name, job in jobs.items()}
    assert states == {"done": "succeeded", "going": "running", "pods": "pending"}

    assert pick(jobs["done"], "steps", "scoredOn") == [60, "test"]
    assert [worker["state"] for worker in coordinator.workers("done")] == ["finished"] * 2
    assert coordinator.events("done")[-1]["kind"] == "succeeded"
    assert len(coordinator.call("GET", "/v1/jobs/done/epochs")["epochs"]) == 3
    # That release counted nothing, and nothing is made up.
    assert pick(jobs["done"], "samples", "replicaSteps", "workersLost") == [None] * 3
    summary = status(coordinator, "done")
    assert re.search(r"test accuracy [\d.]+%\n  disagreement .*\n  sync .*gossip.*\n\n", summary)

    assert len(coordinator.call("GET", "/v1/jobs/going/topology")["members"]) == 2
    coordinator.patch("going", workers=4)
    for name in jobs:
        sync = coordinator.job(name)["sync"]
        assert (sync["inForce"]["algorithm"], sync["automatic"]) == ("gossip", False)
        assert coordinator.events(name, "sync") == []
    newcomers = [Talker(coordinator, "going", rank) for rank in (2, 3)]
    for newcomer, status_code in zip(newcomers, (200, 400), strict=True):
        newcomer.join()
        layout = {"facts": [{"name": "the seed", "value": str(newcomer.rank)}]}
        assert newcomer.request("Declare", layout=layout).status == status_code

    pod = coordinator.call("GET", "/v1/jobs/pods/manifest")["items"][-1]["spec"]["template"]
    assert pod["spec"]["terminationGracePeriodSeconds"] == 600
    assert coordinator.patch("pods", workers=3)["spec"]["output"] == "/on/no/volume"
