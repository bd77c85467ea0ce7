"""Connections between workers, and to the coordinator, break at chosen moments."""

import time

import pytest

from support.cluster import SAFE_SECONDS, SHORT_LEASE, Coordinator
from support.processes import WORKER, wait_until
from support.proxy import Proxy
from support.scripted import ALGORITHMS, behind, held, release, trace

SIZE = 30_000
HALF_A_MODEL = SIZE * 4 // 2


@pytest.fixture
def gateway(coordinator):
    with Proxy(coordinator.port) as started:
        yield started


@pytest.fixture
def remote_job(scripted_job, gateway):
    def start(**fields):
        job = scripted_job(3, **fields)
        job.url = f"http://127.0.0.1:{gateway.port}"
        return job.start_rest()

    return start


def test_the_donor_is_killed_halfway_through_a_transfer(scripted_job, proxy):
    job = scripted_job(3, f"size={SIZE}")
    job.start_rest().mixes(rounds=60)
    job.kill(2)
    proxy.allow(HALF_A_MODEL)
    newcomer = job.start(2, env=behind(proxy))
    wait_until(lambda: proxy.is_stuck, "half of the transfer")
    proxy.unblock()
    (donor,) = set(job.await_events("heal")[-1]["ranks"]) - {2}
    assert trace(newcomer) == []
    job.kill(donor)
    job.mixes()
    job.finish()
    assert f"took rank {1 - donor}'s state" in newcomer.stderr
    assert trace(newcomer)[0]["loss"] < 1e-3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_kill_while_an_epoch_connects(scripted_job, proxy, victim):
    job = scripted_job(4)
    job.start(1, env=behind(proxy))
    job.start_rest().mixes()
    # The next epoch finds that the old connections carry nothing, and calls again.
    old = len(proxy.inward)
    proxy.allow(0)
    job.kill(3)
    wait_until(lambda: any(flow.is_stuck for flow in proxy.inward[old:]), "a handshake")
    proxy.unblock()
    job.kill(victim)
    job.mixes()
    job.finish()
    assert job.lost_ranks() == [victim, 3]


@pytest.mark.parametrize("algorithm", ["gossip", "stream", "diloco"])
def test_a_kill_during_the_final_mean(scripted_job, proxy, algorithm):
    """Under allreduce the replicas are identical, and the mean sends no weights."""
    sync = ALGORITHMS.get(algorithm, {"algorithm": algorithm})
    job = scripted_job(3, f"size={SIZE}", "steps=8", "finish=0", sync=sync)
    job.start(1, env=behind(proxy))
    workers = job.start_rest().all_held("finish=0")
    losses = [trace(job.workers[rank])[-1]["loss"] for rank in (1, 2)]
    proxy.allow(HALF_A_MODEL // 2)
    release(*workers)
    wait_until(lambda: proxy.is_stuck, "a part of the mean")
    proxy.unblock()
    job.kill(0)
    assert job.succeeds()["loss"] < min(losses)


@pytest.mark.parametrize("algorithm", ["allreduce", "diloco"])
def test_a_collective_that_ends_on_only_some_ranks_leaves_identical_bits(
    scripted_job, proxy, algorithm
):
    """One rank misses the last byte of the third round, and then a bystander is killed."""
    every = ALGORITHMS[algorithm].get("every", 1)
    points = [f"step={every * count}" for count in (1, 2, 3)]
    job = scripted_job(3, *points[:2], sync=ALGORITHMS[algorithm])
    job.start(1, points[2], env=behind(proxy))
    workers = job.start_rest(points[2]).all_held(points[0])
    counts = [(each, each.received) for each in proxy.inward]
    release(*workers)
    job.all_held(points[1])
    flow, before = max(counts, key=lambda count: count[0].received - count[1])  # the step's
    flow.limit = 2 * flow.received - before - 1
    release(*workers)
    held(job.workers[0], points[2])
    assert trace(job.workers[1])[-1]["step"] < 3 * every
    job.kill(2)
    release(*job.workers.values())
    job.mixes(rounds=4)
    job.finish()
    first, second = (
        {line["round"]: line["bits"] for line in reversed(trace(worker)) if line["live"] == 2}
        for worker in job.workers.values()
    )
    rounds = sorted(first.keys() & second.keys())[1:4]
    assert [first[number] for number in rounds] == [second[number] for number in rounds]
    assert len({first[number] for number in rounds}) == 3
    assert trace(job.workers[1])[-1]["heals"] > trace(job.workers[1])[0]["heals"]


def test_a_blocked_pair_is_named_and_the_job_goes_on(scripted_job, proxy):
    job = scripted_job(3, timeouts={"leaseSeconds": SAFE_SECONDS})
    job.start(1, env=behind(proxy))
    job.start_rest().mixes()
    proxy.block()
    assert job.await_events("benched")[0]["ranks"] == [1]
    job.mixes([0, 2])
    proxy.unblock()
    job.mixes()
    job.finish()
    assert {tuple(event["ranks"]) for event in job.events("link")} == {(0, 1)}
    assert job.lost_ranks() == []


@pytest.mark.gpu
def test_rounds_go_on_while_the_coordinator_is_down_for_longer_than_a_lease(
    scripted_job, coordinator
):
    job = scripted_job(3, timeouts={"leaseSeconds": SAFE_SECONDS}).start_rest()
    job.mixes()
    coordinator.process.kill()
    for _ in range(3):
        time.sleep(SAFE_SECONDS / 2.5)
        job.mixes()
    coordinator.start()
    for worker in job.workers.values():
        worker.wait_for_log("the coordinator answers again")
    job.finish()
    assert job.lost_ranks() == []
    assert {line["epoch"] for line in trace(job.workers[0])[:-1]} == {1}


@pytest.mark.gpu
def test_workers_that_are_all_cut_off_rejoin_with_their_state(remote_job, gateway):
    job = remote_job(timeouts=SHORT_LEASE)
    job.mixes(rounds=60)
    gateway.block()
    job.await_events("lost", 3)
    time.sleep(SHORT_LEASE["leaseSeconds"])
    job.mixes()
    gateway.unblock()
    job.await_events("joined", 6)
    wait_until(lambda: all(trace(w)[-1]["epoch"] > 1 for w in job.workers.values()), "all")
    job.mixes()
    job.finish()
    for worker in job.workers.values():
        steps = [line["step"] for line in trace(worker)]
        assert steps == sorted(steps)
        assert max(line["loss"] for line in trace(worker)[60:]) < 1e-3


def test_long_polls_that_are_cut_cost_nothing(remote_job, gateway):
    job = remote_job()
    job.mixes()
    for _ in range(5):
        expected = len(gateway.inward) + 3
        gateway.cut()
        wait_until(lambda count=expected: len(gateway.inward) >= count, "new connections")
        job.mixes()
    job.finish()
    assert job.lost_ranks() == []
    assert {line["epoch"] for line in trace(job.workers[0])[:-1]} == {1}


def test_workers_may_start_before_their_coordinator(scripted_job, coordinator):
    job = scripted_job(2, "steps=5")
    coordinator.call("DELETE", "/v1/jobs/job")
    coordinator.process.kill()
    for worker in job.start_rest().workers.values():
        worker.wait_for_log("waiting to join")
    coordinator.start()
    scripted_job(2)
    job.succeeds()


def test_a_worker_may_start_before_its_coordinators_name_exists(processes, small_job, tmp_path):
    """The worker has files of its own for looking up names, so no name server is asked."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    files = {"hosts": "", "nsswitch.conf": "hosts: files\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    mounts = " && ".join(f"mount --bind {name} /etc/{name}" for name in files)
    with_own_names = [*unshare, "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    if processes.run([*with_own_names, "true"], expect=None).returncode != 0:
        pytest.skip("user namespaces are not allowed here")

    coordinator = Coordinator(processes, token="a-token-for-any-host-name")
    coordinator.create(small_job(workers=1))
    url = f"http://coordinator.test:{coordinator.port}"
    command = [*with_own_names, WORKER, "--coordinator", url, "--job", "small"]
    worker = processes.start(command, env={"RUMOR_TOKEN": coordinator.token, "no_proxy": "*"})
    worker.wait_for_log(r"waiting to join.*resolve host")
    (tmp_path / "hosts").write_text("127.0.0.1 coordinator.test\n")
    coordinator.wait_for_state("small", "succeeded")
    assert worker.wait() == 0
