"""Scripts' own calls to torch.distributed, under init_process_group("rumor")."""

import signal

import pytest

from support import binding
from support.cluster import SAFE_SECONDS
from support.processes import TIMEOUT, wait_until

binding.require()
torch_jobs = pytest.importorskip("torch_jobs")
torch_workers = pytest.importorskip("torch_workers")
group_workers = pytest.importorskip("group_workers")

job = torch_jobs.job


@pytest.mark.gpu
def test_every_call_works_before_during_and_after_a_run(job):
    fields = {"sync": {"algorithm": "allreduce"}}
    assert job.run(group_workers.every_call, 3, fields) == [[0, 3], [1, 4], [2, 5]]


def test_outside_a_job_the_group_is_one_process(job):
    arguments = (job.folder, 0, {}, group_workers.every_call, {})
    job.started.append(torch_jobs.CONTEXT.Process(target=torch_workers.main, args=arguments))
    job.started[0].start()
    assert job.result(job.started[0]) == list(range(6))


def test_calls_that_do_not_match_name_their_ranks(job):
    first, second = job.run(group_workers.mismatches, 2, {"sync": {"algorithm": "allreduce"}})
    assert first[:2] == second[:2]
    for rank in (0, 1):
        assert f"rank {rank} called all_reduce of float32[{rank + 1}] by sum" in first[0]
        assert f"rank {rank} called broadcast of float32[1] from rank {rank}" in first[1]
    assert "step 1, rank 1 called barrier, but rank 0 went on without that call" in second[2]
    assert first[2] == "barrier waited 0 s for rank 1"


@pytest.mark.parametrize(
    ("sync", "every"),
    [
        ({"algorithm": "stream", "every": 1, "staleness": 8}, 15),
        ({"algorithm": "gossip", "staleness": 8}, 15),
        ({"algorithm": "auto"}, 1),
    ],
    ids=["stream", "gossip", "auto"],
)
def test_a_slow_worker_skips_no_step_in_which_the_others_wait_for_it(job, sync, every):
    job.create(sync=sync)
    workers = [job.start(rank, group_workers.logging_loop, every=every) for rank in range(2)]
    # Each change opens an epoch, mostly while rank 0 waits in a call.
    for wire in ("bf16", "int8", "fp32"):
        job.wait_for_more_steps(1, 20)
        if sync["algorithm"] != "auto":
            changed = {"sync": sync | {"wire": wire}}
            assert job.coordinator.request("PATCH", "/v1/jobs/job", changed).status == 200
    (job.folder / "stop").touch()
    seen = [job.result(worker) for worker in workers]
    steps = range(0, max(seen[0]) + 1, every)
    assert seen == [{step: (2 * step + 1, step) for step in steps}] * 2


def test_workers_that_wait_for_one_lend_it_their_weights_and_meet_after_a_stop(job):
    (scores, mean, ranks), other = job.run(group_workers.evaluating_alone)
    assert (scores, mean, ranks) == other
    assert ranks == [0, 1]
    assert scores[1] == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["allreduce", "stream"])
def test_survivors_agree_and_replacements_get_what_they_have_missed(job, algorithm):
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    job.create(workers=4, sync={"algorithm": algorithm}, minWorkers=1, timeouts=timeouts)
    deaths = [{3: "reducing"}, None, None, {6: "gathering"}]
    workers = [
        job.start(rank, group_workers.through_losses, deaths=deaths[rank]) for rank in range(4)
    ]
    pids = [worker.pid for worker in workers]
    for rank in (0, 3):
        workers[rank].join(TIMEOUT)
        assert workers[rank].exitcode == -signal.SIGKILL
    job.wait_for_more_steps(1, 10)
    job.coordinator.restart()
    workers[0] = job.start(0, group_workers.through_losses)
    job.coordinator.wait_for(job.name, lambda found: found["progress"]["live"] == 3, "a heal")
    job.wait_for_more_steps(0, 5)
    (job.folder / "stop").touch()

    results = [job.result(worker) for worker in workers[:3]]
    for set_up, wide, _, ranks, absent in results:
        assert (set_up, wide) == ((pids[1], pids), pids[1])
        assert (ranks, absent) == ([0, 1, 2, 0], (3,))
    healed, seen, other = (result[2] for result in results)
    assert all(seen[step] == other[step] for step in seen.keys() & other.keys())
    assert seen[2] == (10, (), [0, 1, 2, 3])
    assert seen[3] == (12, (0,), [1, 1, 2, 3])
    assert seen[6][2] == [1, 1, 2, 1]
    assert seen[7] == (10, (0, 3), [1, 1, 2, 1])
    assert healed[max(healed)] == seen[max(healed)] == (8, (3,), [0, 1, 2, 0])


def test_a_replacement_never_takes_its_own_value_for_the_result_of_a_first_call(job):
    job.create(sync={"algorithm": "allreduce"}, minWorkers=1)
    source, survivor = (job.start(rank, group_workers.setting_up) for rank in range(2))
    source.join(TIMEOUT)
    job.wait_for_more_steps(1, 5)
    names, refused = job.result(job.start(0, group_workers.setting_up, is_replacement=True))
    (job.folder / "stop").touch()
    assert job.result(survivor) == (names, []) == (["first", source.pid], [])
    assert refused[0] == 0 and refused[1] > 40 and refused[-2:] == [84, 85]


def test_objects_are_gathered_between_ranks_from_before_and_after_a_resize(job):
    job.create(sync={"algorithm": "allreduce"})
    workers = [job.start(rank, group_workers.gathering_through_a_resize) for rank in range(2)]
    job.wait_for_more_steps(0, 2)
    assert job.coordinator.request("PATCH", "/v1/jobs/job", {"workers": 3}).status == 200
    workers.append(job.start(2, group_workers.gathering_through_a_resize))
    assert [job.result(worker) for worker in workers] == [[0, 100], [0, 100], [0, 100, 200]]


def test_a_dead_source_is_named_and_a_death_after_the_end_holds_nobody_up(job):
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    job.create(workers=3, sync={"algorithm": "allreduce"}, minWorkers=1, timeouts=timeouts)
    workers = [job.start(rank, group_workers.lost_source) for rank in range(3)]
    error, ranks = job.result(workers[1])
    assert error.startswith("rank 0, the source of this broadcast")
    assert ranks == [1, 1, 1]


def test_a_replica_has_groups_of_its_own_and_hears_of_a_replacement(job):
    job.create(workers=4, grid={"axes": ["data", "model"], "dims": [2, 2]})
    workers = [job.start(rank, group_workers.within_replica) for rank in range(4)]
    wait_until(lambda: len(list(job.folder.glob("met-*"))) == 4, "the groups")
    workers[3].terminate()
    workers[3].join(TIMEOUT)
    workers[3] = job.start(3, group_workers.within_replica)
    assert job.result(workers[2]) == ([7, 7], True)
    workers[2] = job.start(2, group_workers.within_replica)
    wait_until(lambda: len(list(job.folder.glob("met-*"))) == 6, "the new groups")
    (job.folder / "stop").touch()
    assert [job.result(worker) for worker in workers] == [([n, n], False) for n in (3, 3, 7, 7)]
