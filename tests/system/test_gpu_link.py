"""What a job makes of a GPU link's troubles, against tests/standin."""

import pytest

from support.cluster import SAFE_SECONDS
from support.processes import BUILD, wait_until

LONG = 1_000_000
OTHER_NCCL = {"RUMOR_STANDIN_NCCL_VERSION": 22700}


@pytest.fixture(autouse=True)
def standin(monkeypatch):
    monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(BUILD / "tests/standin/librumor-cuda.so"))


def on_own_host(rank, **variables):
    return {"RUMOR_STANDIN_HOST": f"host-{rank}", **variables}


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [
        (OTHER_NCCL, "versions differ", "one version of NCCL"),
        ({"RUMOR_STANDIN_NCCL_FAULT": "no shared memory"}, "no shared memory", "/dev/shm"),
    ],
)
def test_a_job_whose_nccl_cannot_start_fails(coordinator, small_job, fault, cause, remedy):
    coordinator.create(small_job(steps=LONG, device="cuda"))
    workers = [
        coordinator.start_worker("small", 0, on_own_host(0)),
        coordinator.start_worker("small", 1, on_own_host(1, **fault)),
    ]
    reason = coordinator.wait_for_state("small", "failed")["reason"]
    assert cause in reason
    assert remedy in reason
    for worker in workers:
        assert worker.wait() != 0
        assert cause in worker.stderr


def test_a_death_is_named_and_a_refused_newcomer_ends_alone(coordinator, small_job):
    # No lease runs out here: only a peer's report can have the dead worker dropped.
    timeouts = {"leaseSeconds": 600, "stallSeconds": 600}
    coordinator.create(small_job(workers=3, steps=LONG, device="cuda", timeouts=timeouts))
    workers = [coordinator.start_worker("small", rank, on_own_host(rank)) for rank in range(3)]
    coordinator.wait_for_step("small", 5, active=3)
    workers[2].kill()
    assert coordinator.await_events("small", "lost")[0]["ranks"] == [2]

    newcomer = coordinator.start_worker("small", 2, on_own_host(2, **OTHER_NCCL))
    assert newcomer.wait() != 0
    assert "one version of NCCL" in newcomer.stderr
    step = max(worker["step"] for worker in coordinator.workers("small"))
    coordinator.wait_for_step("small", step + 50, active=2)


def start_with_stuck_rank_0(coordinator, processes, timeouts):
    coordinator.create({"name": "own", "workers": 2, "device": "cuda", "timeouts": timeouts})
    job = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "own"}
    program = BUILD / "tests/system/stuck_stream"
    return [
        processes.start([program, *flags], env=on_own_host(rank, RUMOR_RANK=rank, **job))
        for rank, flags in enumerate([["stuck"], []])
    ]


def test_a_busy_gpu_is_no_wait_for_peers(coordinator, processes):
    start_with_stuck_rank_0(coordinator, processes, {"leaseSeconds": SAFE_SECONDS})

    def only_the_peer_waits():
        workers = coordinator.workers("own")
        if [worker["computedSteps"] for worker in workers] != [3, 3]:
            return False  # Their heartbeats do not yet come from the all-reduce.
        return workers[0]["waitShare"] < 0.2 and workers[1]["waitShare"] > 0.8

    wait_until(only_the_peer_waits, "rank 1 alone to be counted as waiting")


def test_a_stream_that_never_finishes_is_an_error_that_blames_no_peer(coordinator, processes):
    timeouts = {"leaseSeconds": SAFE_SECONDS, "stallSeconds": SAFE_SECONDS}
    stuck, _ = start_with_stuck_rank_0(coordinator, processes, timeouts)
    assert stuck.wait() != 0
    assert "for the work on its own stream of cuda:0" in stuck.stderr
    coordinator.wait_for_step("own", 10, active=1)
    messages = [event["message"] for event in coordinator.events("own")]
    assert any("its own stream" in message for message in messages)
    assert not any("for rank 1" in message for message in messages)
