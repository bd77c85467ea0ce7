"""Real workers are killed, frozen, added and removed while their job trains on."""

import socket

import pytest

from support.cluster import SHORT_LEASE
from support.jobs import mlp

ENDLESS = 1_000_000_000
NAME = "small"


@pytest.fixture
def launch(coordinator, small_job):
    def start(workers, **fields):
        started = coordinator.launch(small_job(workers=workers, steps=ENDLESS, **fields))
        coordinator.wait_for_step(NAME, 1, active=workers)
        return started

    return start


def keeps_mixing(coordinator, ranks):
    """Wait until exactly these ranks are in the job's epoch and have all completed rounds in it."""
    first_seen = {}

    def mixing(job):
        workers = [w for w in coordinator.workers(NAME) if w["state"] == "active"]
        rounds = {w["rank"]: w["round"] for w in workers if w["epoch"] == job["epoch"]}
        if list(rounds) != ranks:
            return False
        before = first_seen.setdefault(job["epoch"], rounds)
        return all(rounds[rank] > before[rank] + 1 for rank in ranks)

    coordinator.wait_for(NAME, mixing, f"rounds on ranks {ranks}")


def pipeline():
    model = mlp()
    model["ops"][2]["stage"] = 1
    return {"model": model, "grid": {"axes": ["data", "pipe"], "dims": [2, 2]}}


def pids(coordinator):
    return [worker["pid"] for worker in coordinator.workers(NAME)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sync",
    [{}, {"algorithm": "allreduce"}, {"algorithm": "average", "outer": {"kind": "nesterov"}}],
    ids=["gossip", "allreduce", "diloco"],
)
def test_survivors_keep_their_processes_down_to_the_last(coordinator, launch, sync):
    workers = launch(4, sync=sync)
    before = pids(coordinator)
    workers[0].kill()
    keeps_mixing(coordinator, [1, 2, 3])
    workers[1].kill()
    workers[3].kill()
    keeps_mixing(coordinator, [2])
    assert pids(coordinator) == before
    assert {0, 1, 3} <= set(coordinator.lost_ranks(NAME))


@pytest.mark.gpu
def test_a_frozen_worker_is_dropped_and_heals_when_it_wakes(coordinator, launch):
    workers = launch(3, timeouts=SHORT_LEASE)
    workers[1].freeze()
    keeps_mixing(coordinator, [0, 2])
    assert coordinator.workers(NAME)[1]["state"] == "lost"
    coordinator.wait_for_step(NAME, coordinator.job(NAME)["progress"]["step"] + 20, active=2)
    workers[1].thaw()
    keeps_mixing(coordinator, [0, 1, 2])
    assert any("rank 1 heals" in event["message"] for event in coordinator.events(NAME, "heal"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "node",
    [{"sync": {"group": {"size": 2}}}, pipeline()],
    ids=["group", "pipeline"],
)
def test_a_node_sits_out_until_its_rank_is_filled(coordinator, launch, node):
    workers = launch(4, **node)
    workers[1].kill()
    keeps_mixing(coordinator, [2, 3])
    coordinator.start_worker(NAME)
    keeps_mixing(coordinator, [0, 1, 2, 3])


@pytest.mark.gpu
def test_a_job_below_its_minimum_pauses_until_a_worker_is_added(coordinator, launch):
    workers = launch(2, minWorkers=2)
    workers[0].kill()
    assert "rank 0 is missing" in coordinator.wait_for_state(NAME, "paused")["reason"]
    coordinator.start_worker(NAME, 0)
    keeps_mixing(coordinator, [0, 1])
    assert coordinator.job(NAME)["state"] == "running"


def test_the_second_claim_on_a_rank_gets_a_clear_error(coordinator, launch):
    launch(1)
    rival = coordinator.start_worker(NAME, 0)
    assert rival.wait() != 0
    assert f"is held by pid {pids(coordinator)[0]}" in rival.stderr
    assert coordinator.job(NAME)["epoch"] == 1


def test_a_job_grows_and_shrinks(coordinator, launch):
    launch(1)
    coordinator.patch(NAME, workers=4, topology={"graph": "ring"})
    newcomers = [coordinator.start_worker(NAME, rank) for rank in (1, 2, 3)]
    keeps_mixing(coordinator, [0, 1, 2, 3])
    coordinator.patch(NAME, workers=2)
    assert [worker.wait() for worker in newcomers[1:]] == [0, 0]
    keeps_mixing(coordinator, [0, 1])


@pytest.mark.gpu
def test_a_loss_while_the_coordinator_is_down_is_repaired_on_its_return(coordinator, launch):
    workers = launch(3)
    coordinator.process.kill()
    workers[2].kill()
    coordinator.start()
    keeps_mixing(coordinator, [0, 1])


def test_a_wrong_address_is_named_and_the_others_go_on(coordinator, small_job):
    coordinator.create(small_job(workers=3, steps=ENDLESS))
    coordinator.start_worker(NAME, 0)
    coordinator.start_worker(NAME, 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        coordinator.start_worker(NAME, 2, env={"RUMOR_ADVERTISE": address})
        coordinator.await_events(NAME, "benched")
        keeps_mixing(coordinator, [0, 1])
    links = coordinator.events(NAME, "link")
    assert links
    assert all(len(event["ranks"]) == 2 and 2 in event["ranks"] for event in links)


def test_a_worker_that_is_dropped_during_its_first_join_tries_again(coordinator, small_job):
    coordinator.create(small_job(workers=2, steps=ENDLESS, timeouts=SHORT_LEASE))
    early = coordinator.start_worker(NAME)
    coordinator.wait_for(NAME, lambda _: coordinator.workers(NAME), "the first worker")
    early.freeze()
    coordinator.await_events(NAME, "lost")
    early.thaw()
    coordinator.start_worker(NAME)
    keeps_mixing(coordinator, [0, 1])
