"""The mean model while a job runs: run.averaged()."""

import pytest

from support import binding

binding.require()
torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file
torch_jobs = pytest.importorskip("torch_jobs")
workers = pytest.importorskip("torch_mean_workers")

pytestmark = pytest.mark.gpu

job = torch_jobs.job
NEVER = 10**6


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def stay_while_others_train(job):
    job.wait_for_file("inside")
    job.wait_for_more_steps(1, 20)
    (job.folder / "release").touch()


def test_one_worker_gets_the_mean_while_the_others_train_on(job):
    job.create(workers=3, sync={"every": NEVER})
    started = [job.start(rank, workers.apart, offsets=[1, 2, 6]) for rank in range(3)]
    stay_while_others_train(job)
    (mean,), _, _ = map(job.result, started)
    assert all(torch.all(tensor == 3) for tensor in mean.values())


@pytest.mark.parametrize(
    "sync",
    [{"algorithm": "allreduce"}, {"algorithm": "stream", "staleness": 0, "every": 2}],
    ids=["allreduce", "stream"],
)
def test_a_short_block_costs_no_step_and_no_heal(job, sync):
    first, second = job.run(workers.briefly, fields={"sync": sync}, last_step=8)
    assert first["steps"] == second["steps"] == list(range(9))
    assert first["heals"] == 0
    assert_same(first["mean"], second["mean"])
    assert not torch.equal(first["mean"]["1.weight"], first["first"]["1.weight"])
    is_own = torch.equal(first["mean"]["1.weight"], first["own"]["1.weight"])
    assert is_own == (sync["algorithm"] == "allreduce")


def test_a_long_block_leaves_lock_step_and_heals(job):
    job.create(sync={"algorithm": "allreduce"})
    started = [job.start(rank, workers.for_long) for rank in range(2)]
    stay_while_others_train(job)
    job.wait_for_more_steps(0, 40)
    (job.folder / "stop").touch()
    first, second = map(job.result, started)
    assert_same(first, second)
    assert all(tensor.isfinite().all() for tensor in first.values())


def test_a_stop_ends_the_block_and_saves_the_workers_own_weights(job):
    (own,) = job.run(workers.stopped_inside, 1, {"output": str(job.folder / "out")})
    saved = load_file(job.folder / "out/checkpoints/step-3/rank-0.safetensors")
    assert_same({name: saved[name] for name in own}, own)
