"""The mean model of a script: run.averaged(), moving averages and `rumor export`."""

from pathlib import Path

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
    fields = {"sync": sync, "timeouts": {"awaySeconds": 60}}
    first, second = job.run(workers.briefly, fields=fields, last_step=8)
    assert first["steps"] == second["steps"] == list(range(9))
    assert first["heals"] == 0
    assert_same(first["mean"], second["mean"])
    assert not torch.equal(first["mean"]["1.weight"], first["first"]["1.weight"])
    is_own = torch.equal(first["mean"]["1.weight"], first["own"]["1.weight"])
    assert is_own == (sync["algorithm"] == "allreduce")


def test_a_long_block_leaves_lock_step_and_heals_with_its_moving_average(job):
    job.create(sync={"algorithm": "allreduce"})
    started = [job.start(rank, workers.for_long) for rank in range(2)]
    stay_while_others_train(job)
    job.wait_for_more_steps(0, 40)
    (job.folder / "stop").touch()
    (first, its_averages), (second, other_averages) = map(job.result, started)
    assert_same(first, second)
    last = max(its_averages.keys() & other_averages.keys())
    assert len(its_averages) < len(other_averages) and its_averages[last] == other_averages[last]
    assert all(tensor.isfinite().all() for tensor in first.values())


@pytest.mark.parametrize("algorithm", ["allreduce", "stream"])
def test_a_long_block_before_the_update_leaves_the_schedule_on_its_step(job, algorithm):
    fields = {"sync": {"algorithm": algorithm}, "timeouts": {"awaySeconds": 0}}
    for counts in job.run(workers.before_the_update, fields=fields, total=NEVER, back_at=10):
        assert max(counts) >= 15 and list(counts) == list(counts.values())


def test_a_stop_ends_the_block_and_saves_the_workers_own_weights(job):
    (own,) = job.run(workers.stopped_inside, 1, {"output": str(job.folder / "out")})
    saved = load_file(job.folder / "out/checkpoints/step-3/rank-0.safetensors")
    assert_same({name: saved[name] for name in own}, own)


def test_moving_averages_end_as_their_mean_and_the_export_loads(job, rumor):
    output = job.folder / "out"
    fields = {"sync": {"every": NEVER}, "output": str(output), "checkpoint": {"every": 4}}
    first, second = job.run(workers.with_averages, fields=fields, steps=4)
    for kind in ("module", "holder", "table", "lone"):
        assert_same(first[kind], second[kind])
    own = [each["own"]["module.norm.weight"] for each in (first, second)]
    assert not torch.equal(*own)
    for ended in (first["module"]["module.norm.weight"], first["holder"]["norm.weight"]):
        assert_same(ended, (own[0] + own[1]) / 2)
    for name in ("norm.weight", "first.weight", "norm.running_mean"):
        assert_same(first["lone"][name], second["own"][f"module.{name}"])
    name = "module.norm.running_mean"
    assert_same(second["module"][name], first["own"][name])

    rumor("export", output, "-o", job.folder / "exported")
    exported = load_file(job.folder / "exported")
    workers.Unusual().load_state_dict(exported, strict=True)
    assert_same(exported, load_file(output / "model.safetensors"))

    for path in (output / "checkpoints/frozen").iterdir():
        path.unlink()
    assert (
        "copy `checkpoints` whole" in rumor("export", output, "-o", output / "no", expect=1).stderr
    )


def test_an_old_checkpoint_is_exported_with_the_ties_that_are_named(rumor, tmp_path):
    old = Path(__file__).with_name("torch_checkpoint_0_1")
    assert "add --tie" in rumor("export", old, "-o", tmp_path / "first").stderr
    rumor("export", old, "-o", tmp_path / "second", "--tie", "2.weight=0.weight")
    exported = load_file(tmp_path / "second")
    assert_same(exported["2.weight"], exported["0.weight"])
    assert exported.keys() >= {"1.running_mean", "2.bias", "outside"}
