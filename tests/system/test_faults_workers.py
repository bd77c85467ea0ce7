"""Workers die, freeze, stall or go bad at chosen moments, on any device."""

import json
import time

import pytest

from support.cluster import SAFE_SECONDS, SHORT_LEASE
from support.processes import wait_until
from support.scripted import ALGORITHMS, held, release, trace

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("victims", [[2], [0, 3], [0, 1, 2]], ids=str)
def test_survivors_finish_and_their_loss_keeps_falling(scripted_job, victims):
    """All are held, since mixing with one that took fewer steps alone would raise a loss."""
    job = scripted_job(4, "steps=60", "step=10")
    job.start_rest().all_held("step=10")
    job.kill(*victims)
    job.connects()
    release(*job.workers.values())
    assert job.succeeds()["step"] == 60
    assert job.lost_ranks() == victims
    for worker in job.workers.values():
        losses = [line["loss"] for line in trace(worker) if line["step"] < 35]
        assert losses == sorted(losses, reverse=True)
        assert trace(worker)[-1]["loss"] < 1e-3


def test_a_frozen_workers_stale_model_is_never_mixed(scripted_job):
    job = scripted_job(3, timeouts=SHORT_LEASE)
    sleeper = job.start(0, "step=2")
    job.start_rest()
    held(sleeper, "step=2").freeze()
    job.mixes([1, 2], rounds=60)
    release(sleeper)
    sleeper.thaw()
    job.mixes()
    job.finish()
    assert trace(sleeper)[2]["loss"] > 0.5
    for worker in job.workers.values():
        assert max(line["loss"] for line in trace(worker) if line["step"] > 60) < 1e-3


def test_a_replacement_in_warm_up_has_the_donors_step_moments_and_rate(scripted_job):
    """Under allreduce any difference in these would show in the next step's weights."""
    adam = {"kind": "adamw", "lr": 0.01, "schedule": {"kind": "cosine", "warmup": 100_000}}
    job = scripted_job(2, f"optimizer={json.dumps(adam)}", sync=ALGORITHMS["allreduce"])
    job.start_rest().mixes(rounds=10)
    job.kill(0)
    newcomer = job.start(0)
    job.mixes(rounds=10)
    job.finish()
    donor = {line["step"]: line for line in trace(job.workers[1])}
    healed = trace(newcomer)[:10]
    assert healed[0]["step"] >= 10
    assert len({line["bits"] for line in healed}) == 10
    for line in healed:
        assert (line["bits"], line["extra"]) == tuple(
            donor[line["step"]][key] for key in ("bits", "extra")
        )


def test_eight_join_four_whose_steps_are_far_faster_than_a_transfer(scripted_job, coordinator):
    job = scripted_job(4, "pace=0", "size=20000")
    job.start_rest().mixes(rounds=60)
    coordinator.patch("job", workers=12)
    newcomers = [job.start(rank, "restore=0") for rank in range(4, 12)]
    waiting = set(newcomers)
    while waiting:
        slow = wait_until(lambda: [w for w in waiting if "held at" in w.stderr], "a transfer")
        release(*slow)
        waiting.difference_update(slow)
    job.mixes()
    job.finish()
    for newcomer in newcomers:
        first = trace(newcomer)[0]
        assert first["step"] >= 60
        assert first["loss"] < 1e-3


@pytest.mark.parametrize("victim", ["donor", "newcomer"])
def test_a_kill_while_an_epoch_does_its_copies(scripted_job, victim):
    job = scripted_job(3)
    donors = [job.start(rank, "save=1") for rank in (0, 1)]
    job.start_rest().mixes(rounds=60)
    job.kill(2)
    job.start(2)
    (donor,) = wait_until(lambda: [w for w in donors if "held at" in w.stderr], "a donor")
    rank = donors.index(donor) if victim == "donor" else 2
    job.kill(rank)
    release(*donors)
    job.start(rank)
    job.mixes()
    job.finish()
    assert trace(job.workers[2])[0]["loss"] < 1e-3


def test_the_leader_is_killed_while_it_evaluates(scripted_job, tmp_path):
    job = scripted_job(3, "steps=10", timeouts=SHORT_LEASE, output=str(tmp_path / "out"))
    leader = job.start(0, "evaluate=0")
    job.start_rest()
    held(leader, "evaluate=0")
    job.kill(0)
    job.succeeds()
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_worker_that_dies_before_the_first_epoch_is_replaced(scripted_job):
    job = scripted_job(2, "steps=10", timeouts={"leaseSeconds": SAFE_SECONDS})
    held(job.start(0, "load=0"), "load=0")
    job.kill(0)
    assert job.start_rest().succeeds()["live"] in (1, 2)
    assert [trace(worker)[0]["live"] for worker in job.workers.values()] == [2, 2]
    assert job.lost_ranks() == [0]


def test_late_and_loading_workers_are_named_and_not_dropped(scripted_job, coordinator, rumor):
    timeouts = {"leaseSeconds": SAFE_SECONDS, "stallSeconds": SAFE_SECONDS}
    job = scripted_job(3, "steps=10", timeouts=timeouts)
    job.start(0)
    loader = held(job.start(1, "load=0"), "load=0")
    coordinator.wait_for_reason("job", "waiting for workers: rank 2 is missing; rank 1 is loading")
    time.sleep(SAFE_SECONDS * 1.1)
    status = rumor("status", "job", "--coordinator", coordinator.url).stdout
    assert "rank 1 is loading" in status
    assert "rank 2 is missing" in status
    release(loader)
    job.start_rest().succeeds()
    assert job.lost_ranks() == []


@pytest.mark.parametrize("algorithm", ["gossip", "allreduce"])
def test_a_stalled_worker_is_dropped_and_those_who_wait_for_it_are_not(scripted_job, algorithm):
    job = scripted_job(3, sync=ALGORITHMS[algorithm], timeouts={"stallSeconds": SAFE_SECONDS})
    stuck = job.start(1, "step=5")
    job.start_rest().mixes([0, 2], rounds=20)
    release(stuck)
    job.mixes()
    job.finish()
    assert job.lost_ranks() == [1]
    assert "stallSeconds" in job.events("lost")[0]["message"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_nan_gradient_touches_no_peers_model(scripted_job, algorithm):
    job = scripted_job(4, "steps=40", sync=ALGORITHMS[algorithm])
    job.start(0, "nan=7")
    job.start_rest()
    assert job.succeeds()["loss"] < 0.5
    for rank in (1, 2, 3):
        assert min(line["loss"] for line in trace(job.workers[rank])) >= 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_workers_that_finish_at_different_steps_agree(scripted_job, coordinator, algorithm):
    job = scripted_job(4, sync=ALGORITHMS[algorithm])
    for rank, steps in enumerate([9, 30, 0, 18]):
        job.start(rank, f"steps={steps}", "pace=1")
    assert job.succeeds()["loss"] < 0.9
    assert coordinator.job("job")["result"]["steps"] == 30


def test_workers_of_a_deleted_job_do_not_get_into_its_namesake(scripted_job, coordinator):
    old = scripted_job(2).start_rest()
    old.mixes()
    old.workers[1].freeze()
    coordinator.call("DELETE", "/v1/jobs/job")
    new = scripted_job(2, "steps=10")
    old.workers[1].thaw()
    assert [worker.wait() for worker in old.workers.values()] == [1, 1]
    assert coordinator.workers("job") == []
    new.start_rest().succeeds()
    assert trace(new.workers[1])[0]["step"] == 0
