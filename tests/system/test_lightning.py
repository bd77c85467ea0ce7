"""Lightning's Trainer in jobs, beside the same script under Lightning's own strategy."""

import csv
import json
import pkgutil
import signal
from multiprocessing import forkserver
from pathlib import Path

import pytest

from support import binding
from support.processes import ROOT, TIMEOUT

binding.require()
torch = pytest.importorskip("torch")

torch_jobs = pytest.importorskip("torch_jobs")
torch_workers = pytest.importorskip("torch_workers")
job = torch_jobs.job

# However slow a validation is, it costs no batch.
ALLREDUCE = {"sync": {"algorithm": "allreduce"}, "timeouts": {"awaySeconds": TIMEOUT}}
STREAM = {"sync": {"algorithm": "stream", "staleness": 8}}
# Of two workers: 96 samples in batches of 4.
EPOCH = 12
SERVER = forkserver.ForkServer()
SERVER.set_forkserver_preload(["torch._dynamo", "lightning.pytorch"])


@pytest.fixture(autouse=True)
def with_lightning_imported(monkeypatch):
    """A server of their own, so that the other tests' does not pay for that."""
    monkeypatch.setattr(forkserver, "connect_to_new_process", SERVER.connect_to_new_process)


class Script(str):
    """Becomes the function of this name in a worker, so that pytest need not import Lightning."""

    def __reduce__(self):
        return pkgutil.resolve_name, (f"lightning_workers:{self}",)


REGRESSION = Script("regression")


def alone(job, script, **options):
    """Outside any job, in one process."""
    arguments = (job.folder, 0, {"RUMOR_COORDINATOR": "", "RUMOR_JOB": ""}, script, options)
    job.started.append(torch_jobs.CONTEXT.Process(target=torch_workers.main, args=arguments))
    job.started[-1].start()
    return job.result(job.started[-1])


def notes(job, kind, name=None):
    return list(
        map(json.loads, (job.folder / f"{name or job.name}.{kind}").read_text().splitlines())
    )


def logged(job, column, name=None):
    (path,) = (job.folder / (name or job.name)).glob("logs/*/metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return [(int(row["step"]), float(row[column])) for row in rows if row[column]]


def checkpoints(job, name=None):
    return sorted(path.name for path in (job.folder / (name or job.name)).rglob("*.ckpt"))


def assert_close(left, right):
    torch.testing.assert_close(left, right, rtol=1e-4, atol=1e-5)


def assert_on_schedule(job, epoch_length):
    for seen in notes(job, "steps"):
        assert seen["epoch"] == seen["step"] // epoch_length
        rates = [0.01 / (1 + seen["step"] / 10), 0.01 * 0.5 ** seen["epoch"]]
        assert seen["rates"] == pytest.approx(rates), seen


def test_allreduce_matches_one_process_on_the_joined_batch(job):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    options |= {"val_check_interval": 0.5, "evaluates": True}
    stock = alone(job, REGRESSION, batch=8, **options)
    workers = job.run(REGRESSION, fields=ALLREDUCE, **options)

    for worker in workers:
        for name in ("weights", "rates", "validated", "predicted", "tested"):
            assert_close(worker[name], stock[name])
        for name in ("val_loss", "val_error", "val_samples", "samples"):
            assert_close(worker["metrics"][name], stock["metrics"][name])
        torch.testing.assert_close(worker["saved"], worker["weights"], rtol=0, atol=0)
        assert worker["end"] == stock["end"] == (18, 3)
        assert worker["validations"] == stock["validations"] == 6
        assert Path(worker["best"]).name == Path(stock["best"]).name
        assert worker["optimizer"] == "rumor.torch.fused"
        assert worker["sigterm_is_default"]
    assert [worker["is_global_zero"] for worker in workers] == [True, False]
    assert {each["rank"] for each in notes(job, "prepared")} == {0}
    assert checkpoints(job) == checkpoints(job, "stock")
    assert_close(logged(job, "val_loss"), logged(job, "val_loss", "stock"))
    assert job.coordinator.job(job.name)["result"]["steps"] == 18
    shown = job.coordinator.logged(job.name)
    assert shown["lr"] > 0 and shown["samples"] > 0 and shown["val_loss"] > 0


@pytest.mark.parametrize("algorithm", ["allreduce", "stream", "gossip"])
def test_the_worker_that_logs_and_saves_is_killed_and_replaced(job, algorithm):
    job.create(
        minWorkers=2, **(STREAM if algorithm == "stream" else {"sync": {"algorithm": algorithm}})
    )
    # Under `stream` the slow one jumps.
    options = {"max_steps": 5 * EPOCH + 5, "slow_rank": 0 if algorithm == "stream" else None}
    options["reload_dataloaders_every_n_epochs"] = 2
    victim = job.start(0, REGRESSION, signals=(EPOCH + 3, signal.SIGKILL), **options)
    survivor = job.start(1, REGRESSION, replaced_by=3 * EPOCH, **options)
    victim.join(TIMEOUT)
    assert victim.exitcode == -signal.SIGKILL
    workers = [job.result(job.start(0, REGRESSION, **options)), job.result(survivor)]

    assert_on_schedule(job, EPOCH)
    for seen in notes(job, "steps"):
        first = (2 * seen["step"] + seen["rank"]) * 4 % 96
        assert seen["samples"] == list(range(first, first + 4))
    ends = [EPOCH * (epoch + 1) for epoch in range(5)]
    assert [each["step"] for each in notes(job, "validations")] == ends
    assert [step + 1 for step, _ in logged(job, "val_loss")] == ends
    assert {f"step={step}.ckpt" for step in (16, 32, 48, 64)} < set(checkpoints(job))
    assert len(checkpoints(job)) == 4 + 3
    for worker in workers:
        assert (worker["end"], worker["validations"]) == ((65, 6), 5)
        assert (worker["best"], worker["data_made_by"]) == (workers[0]["best"], victim.pid)
    last = torch.load((job.folder / workers[0]["best"]).with_name("last.ckpt"), weights_only=False)
    assert last["global_step"] <= 65
    assert job.coordinator.job("job")["result"]["steps"] == 65
    if algorithm == "stream":
        assert len([each for each in notes(job, "steps") if each["rank"] == 0]) < 65


@pytest.mark.parametrize("fields", [ALLREDUCE, STREAM], ids=["allreduce", "stream"])
def test_a_plateau_cuts_every_workers_rate_and_then_stops_all(job, fields):
    """The data is a stream of unknown length."""
    workers = job.run(REGRESSION, fields=fields, streams=True, plateaus=True, max_epochs=10**6)
    assert [each["step"] for each in notes(job, "validations")] == [EPOCH * n for n in range(1, 8)]
    steps = notes(job, "steps")
    for seen in steps:
        first = (2 * seen["step"] + seen["rank"]) * 4 % 96
        assert (seen["epoch"], seen["samples"][0]) == (seen["step"] // EPOCH, first)
    for worker in workers:
        assert worker["rates"] == pytest.approx([0.01 / 4] * 2)
        assert worker["validations"] == 7
    if fields is ALLREDUCE:
        # Of a step that was repeated, the last try counts.
        rates = {(seen["step"], seen["rank"]): seen["rates"] for seen in steps}
        assert all(rates.get((step, 1 - rank), own) == own for (step, rank), own in rates.items())
        assert workers[0]["end"] == workers[1]["end"]


def test_a_run_goes_on_after_sigterm_or_from_a_ckpt_path_as_if_unbroken(job):
    """In fp16 with a scaler, whose scale must travel too."""
    options = {"max_epochs": 3, "scales": True, "gradient_clip_val": 0.2}
    fields = ALLREDUCE | {"output": str(job.folder / "output")}
    unbroken = job.run(REGRESSION, fields=ALLREDUCE, **options)[0]
    saved = job.folder / job.name / "step=16.ckpt"
    stops = job.run(REGRESSION, fields=fields, signals=(EPOCH + 7, signal.SIGTERM), **options)
    assert all("stopped on request" in each for each in stops)

    for first, more in (
        (EPOCH + 7, {"fields": fields}),
        (16, {"fields": ALLREDUCE, "ckpt_path": saved}),
    ):
        worker = job.run(REGRESSION, **more, **options)[1]
        assert notes(job, "steps")[0]["step"] in (first, first + 1)
        assert_on_schedule(job, EPOCH)
        torch.testing.assert_close(worker["weights"], unbroken["weights"], rtol=0, atol=0)
        for name in ("end", "validations", "scaler", "batches"):
            assert worker[name] == unbroken[name]
    assert unbroken["scaler"] > 256


def test_a_gan_with_two_optimizers_and_two_loaders(job):
    """Its final weights are a moving average."""
    stock = alone(job, Script("gan"), batch=8, max_steps=60)
    for worker in job.run(Script("gan"), fields=ALLREDUCE, max_steps=60):
        assert_close(worker["weights"], stock["weights"])
        assert (worker["end"], worker["rate"]) == (stock["end"], stock["rate"])
    workers = job.run(Script("gan"), fields=STREAM, max_steps=60, slow_rank=1)
    for worker in workers:
        torch.testing.assert_close(worker["weights"], workers[0]["weights"], rtol=0, atol=0)
        assert (worker["end"], worker["rate"]) == (stock["end"], stock["rate"])


def test_a_worker_that_misses_a_schedulers_step_makes_up_for_it(job):
    workers = job.run(Script("gan"), fields=ALLREDUCE, max_steps=60, in_last_batch=True)
    assert [worker["rate"] for worker in workers] == pytest.approx([0.1 / 4] * 2)


def test_what_would_not_train_as_one_job_is_refused(job):
    ((stock, sync_batchnorm, ddp),) = job.run(Script("refusals"), workers=1)
    assert "give it strategy=RumorStrategy()" in stock
    assert "sync_batchnorm cannot be used" in sync_batchnorm
    assert "DistributedDataParallel" in ddp
    project = (ROOT / "pyproject.toml").read_text()
    for package in ("lightning.pytorch", "pytorch_lightning"):
        entry = 'rumor = "rumor._lightning_guard:make_callbacks"'
        assert f'[project.entry-points."{package}.callbacks_factory"]\n{entry}' in project


def test_a_script_may_import_pytorch_lightning(job):
    assert job.run(Script("under_old_name"), workers=1) == [5]


def test_the_example_survives_a_loss_and_matches_its_run_alone(job):
    arguments = "--samples 256 --channels 2 --epochs 2 --no-shuffle --batch"
    single = alone(job, Script("example"), arguments=f"{arguments} 32")
    job.create(minWorkers=2, **ALLREDUCE)
    survivor = job.start(0, Script("example"), arguments=f"{arguments} 16")
    victim = job.start(1, Script("example"), arguments=f"{arguments} 16", dies_at=11)
    victim.join(TIMEOUT)
    assert victim.exitcode == -signal.SIGKILL
    replacement = job.start(1, Script("example"), arguments=f"{arguments} 16")
    for worker in map(job.result, (replacement, survivor)):
        assert_close(worker["weights"], single["weights"])
        assert worker["end"] == single["end"] == (16, 2)
    result = job.coordinator.job("job")["result"]
    assert result["steps"] == 16
    assert result["loss"] == pytest.approx(float(single["metrics"]["val_loss"]), rel=1e-4)
