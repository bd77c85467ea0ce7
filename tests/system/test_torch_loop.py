"""Stopping early, turns, kept values and streams, in jobs that lose workers."""

import pytest

from support import binding

binding.require()
torch = pytest.importorskip("torch")
rt = pytest.importorskip("rumor.torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_loop_workers")

job = torch_jobs.job
ALLREDUCE = {"algorithm": "allreduce"}


def lines(job, name):
    return [list(map(int, line.split())) for line in (job.folder / name).read_text().splitlines()]


def test_early_stopping_outlives_the_evaluating_worker_and_the_coordinator(job):
    job.create(workers=3, sync=ALLREDUCE)
    workers = [job.start(rank, scripts.stop_early) for rank in range(3)]
    job.wait_for_file("died")
    workers[0] = job.start(0, scripts.stop_early)
    job.coordinator.await_events("job", "lost")
    job.coordinator.wait_for_step("job", 60, active=3)
    job.coordinator.restart()
    (job.folder / "enough").touch()
    results = [job.result(worker) for worker in workers]

    end = results[0]["end"]
    for name in ("evaluated", "saved"):
        assert sorted(step // 20 for (step,) in lines(job, name)) == list(range(end // 20 + 1))
    assert end == lines(job, "evaluated")[-1][0] + 2
    for result in results:
        assert (result["end"], result["steps"][-1]) == (end, end - 1)
        assert result["kept"] == {"best": {"step": 20}, "rate": 0.001, "last": end}
        assert torch.equal(result["weight"], results[0]["weight"])
        assert result["rates"][end - 1] == 0.001
    first, second = (result["rates"] for result in results[1:])
    assert all(first[step] == second[step] for step in first.keys() & second.keys())
    described = job.coordinator.wait_for_state("job", "succeeded")
    assert described["result"]["plannedReplicaSteps"] == 3 * end
    assert len(job.coordinator.events("job", "stop")) == 1


@pytest.mark.parametrize("divided", [False, True])
def test_a_replacement_goes_on_in_the_stream_without_reading_its_start(job, divided):
    job.create(sync=ALLREDUCE)
    survivor = job.start(0, scripts.read_stream, total=None, divided=divided)
    job.start(1, scripts.read_stream, total=None, divided=divided, dies_at=200)
    job.coordinator.await_events("job", "lost")
    newcomer = job.result(job.start(1, scripts.read_stream, total=None, divided=divided))
    assert job.result(survivor)["end"] == newcomer["end"]
    for rank in range(2):
        for step, *batch in lines(job, f"read-{rank}"):
            first = 4 * step + (rank if divided else 2 * rank)
            assert batch == [first, first + 1 + divided]
    assert newcomer["read"] <= (newcomer["end"] - 100) * (2 if divided else 4)


def test_a_resume_on_more_workers_has_the_position_the_turns_and_what_was_kept(job):
    fields = {"sync": ALLREDUCE, "output": str(job.folder / "out"), "checkpoint": {"every": 0}}
    job.run(scripts.read_stream, 1, fields, total=30, stops_at=17)
    for result in job.run(scripts.read_stream, 2, fields, total=30):
        assert (result["start"], result["kept"]) == (17, 17)
    read = [
        number for rank in range(2) for line in lines(job, f"read-{rank}") for number in line[1:]
    ]
    assert sorted(read) == list(range(2 * (17 + 2 * 13)))
    assert lines(job, "turns") == [[0], [7], [14], [21], [28]]


def test_alone_each_use_has_its_turns_and_a_stop_ends_the_loop_at_once():
    model, optimizer = scripts.make()
    found, applied = {name: [] for name in "abcde"}, []
    with rt.join(model, optimizer) as run:
        run.on_kept("step", lambda step: applied.append((step, run.step)))
        for step in run.steps(100):
            for name in "ab":
                found[name] += [step] * run.every(4)
            found["c"] += [step] * run.every(4, first=3)
            for _ in range(2):
                found["d"] += [step] * run.every(5, name="once")
            found["e"] += [step] * run.turn("mark", 6)
            if step in (2, 9):
                run.keep("step", step)
            if step == 9:
                run.stop()
        for bad in (lambda: run.every(0), lambda: run.keep("rumor/x", 1)):
            with pytest.raises(ValueError, match=r"from 1|Rumor's own"):
                bad()
    assert found == {"a": [0, 4, 8], "b": [0, 4, 8], "c": [3, 7], "d": [0, 5], "e": [6]}
    assert (run.step, run.stopped, applied) == (10, True, [(2, 3), (9, 10)])
