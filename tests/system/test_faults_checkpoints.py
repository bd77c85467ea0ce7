"""Jobs that stop or die whole, and go on from a checkpoint."""

import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cluster import SAFE_SECONDS, SHORT_LEASE
from support.processes import wait_until
from support.scripted import ALGORITHMS, held, release, trace

pytestmark = pytest.mark.gpu

ADAM = 'optimizer={"kind": "adamw", "lr": 0.02, "schedule": {"kind": "cosine", "warmup": 15}}'
REPEATABLE = {name: sync for name, sync in ALGORITHMS.items() if name != "run-ahead"}


@pytest.fixture
def saving_job(scripted_job, tmp_path):
    def create(name, *words, workers=4, output="out", **fields):
        fields = {"output": str(tmp_path / output), "checkpoint": {"every": 10}} | fields
        return scripted_job(workers, ADAM, "steps=36", "pace=0", *words, name=name, **fields)

    return create


def files(tmp_path, step):
    return list(tmp_path.glob(f"out/checkpoints/step-{step}/rank-*.safetensors"))


def assert_resumes_as_if_unbroken(saving_job, step, *words, **fields):
    resumed = saving_job("resumed", *words, **fields).start_rest()
    unbroken = saving_job("unbroken", *words, output="other", **fields).start_rest()
    final, expected = resumed.succeeds(), unbroken.succeeds()
    assert [trace(worker)[0]["step"] for worker in resumed.workers.values()] == [step] * 4
    assert (final["bits"], final["extra"]) == (expected["bits"], expected["extra"])


@pytest.mark.parametrize("algorithm", REPEATABLE)
def test_all_are_killed_during_a_checkpoint(saving_job, tmp_path, algorithm):
    job = saving_job("first", sync=ALGORITHMS[algorithm])
    late = job.start(2, "save=20")
    job.start_rest()
    held(late, "save=20")
    wait_until(lambda: len(files(tmp_path, 20)) == 3, "the others' files")
    job.kill(0, 1, 2, 3)
    assert_resumes_as_if_unbroken(saving_job, 10, sync=ALGORITHMS[algorithm])


def test_a_full_disk_costs_only_that_checkpoint(saving_job, tmp_path):
    job = saving_job("first", "size=4000", "step=15", "step=25").start_rest()
    workers = job.all_held("step=15")
    wait_until(lambda: len(files(tmp_path, 10)) == 4, "the first checkpoint")
    for worker in workers:
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (16384, 16384))
    release(*workers)
    job.all_held("step=25")
    assert "checkpoint 20 was not saved" in job.await_events("warning", 4)[0]["message"]
    job.kill(0, 1, 2, 3)
    assert list(tmp_path.glob("out/checkpoints/step-20/*")) == []
    assert_resumes_as_if_unbroken(saving_job, 10, "size=4000")


def test_a_running_job_that_loses_every_worker_goes_back_to_its_checkpoint(saving_job, tmp_path):
    # Or the first replacement could finish the job before the second has started.
    job = saving_job("job", workers=2, minWorkers=2, timeouts=SHORT_LEASE)
    job.start_rest("step=25").all_held("step=25")
    wait_until(lambda: len(files(tmp_path, 20)) == 2, "the checkpoint")
    job.kill(0, 1)
    assert job.start_rest().succeeds()["step"] == 36
    assert [trace(worker)[0]["step"] for worker in job.workers.values()] == [20, 20]


@pytest.mark.parametrize(
    ("algorithm", "count"), [("gossip", 3), ("allreduce", 5), ("diloco", 1), ("groups-slowmo", 2)]
)
def test_sigterm_of_all_then_another_count(scripted_job, tmp_path, algorithm, count):
    fields = {"output": str(tmp_path / "out"), "sync": ALGORITHMS[algorithm]}
    first = scripted_job(4, name="first", **fields).start_rest()
    first.mixes(rounds=10)
    for worker in first.workers.values():
        worker.signal(signal.SIGTERM)
    for worker in first.workers.values():
        worker.wait()
        assert "stopped on request" in worker.stderr
    last = [trace(worker)[-1] for worker in first.workers.values()]

    second = scripted_job(count, name="second", **fields).start_rest()
    second.mixes()
    second.finish()
    steps = [line["step"] for line in last]
    for worker in second.workers.values():
        assert min(steps) <= trace(worker)[0]["step"] <= max(steps) + 1
        assert trace(worker)[0]["loss"] < 0.5


def assert_next_job_starts_where_it_stopped(scripted_job, worker, output):
    assert worker.wait() == 1
    following = scripted_job(1, "steps=0", name="next", output=output).start_rest()
    assert following.succeeds()["step"] == trace(worker)[-1]["step"] + 1


def start_with_rank_0_held(job, *words):
    worker = job.start(0, "step=5", *words)
    job.start_rest()
    return held(worker, "step=5")


def freeze_the_others_and_stop(job, worker):
    for other in set(job.workers.values()) - {worker}:
        other.freeze()
    worker.signal(signal.SIGTERM)
    release(worker)


@pytest.mark.parametrize("workers", [1, 2], ids=["alone", "the other has just died"])
def test_a_dropped_worker_with_the_last_copy_saves_on_sigterm(scripted_job, tmp_path, workers):
    output = str(tmp_path / "out")
    # That stall is also how long it waits for the disk.
    timeouts = {"stallSeconds": SAFE_SECONDS, "leaseSeconds": 600}
    job = scripted_job(workers, output=output, timeouts=timeouts)
    worker = start_with_rank_0_held(job)
    job.await_events("lost")
    freeze_the_others_and_stop(job, worker)
    worker.wait()
    job.kill(*job.workers)
    assert_next_job_starts_where_it_stopped(scripted_job, worker, output)


def test_sigterm_saves_when_the_other_holder_has_just_gone_silent(scripted_job, tmp_path):
    output = str(tmp_path / "out")
    job = scripted_job(2, output=output, timeouts={"leaseSeconds": 600})
    worker = start_with_rank_0_held(job)
    freeze_the_others_and_stop(job, worker)
    # The frozen worker's claim to the folder runs out.
    assert_next_job_starts_where_it_stopped(scripted_job, worker, output)


def test_a_save_that_proved_needless_does_not_stand_in_for_the_next(scripted_job, tmp_path):
    output = str(tmp_path / "out")
    job = scripted_job(2, output=output, timeouts={"leaseSeconds": 600})
    leaver = start_with_rank_0_held(job, "save=5")
    stayer = job.workers[1]
    freeze_the_others_and_stop(job, leaver)
    held(leaver, "save=5")
    stayer.thaw()
    job.mixes([1])
    release(leaver)
    leaver.wait()
    job.mixes([1], rounds=20)
    reached = trace(stayer)[-1]["step"]
    stayer.terminate()
    following = scripted_job(1, "steps=0", name="next", output=output).start_rest()
    assert following.succeeds()["step"] >= reached


def test_a_shrink_saves_when_the_worker_that_it_keeps_has_just_died(
    scripted_job, coordinator, tmp_path
):
    job = scripted_job(2, output=str(tmp_path / "out"), timeouts={"leaseSeconds": 600})
    job.start_rest().mixes(rounds=10)
    job.workers[0].freeze()
    coordinator.patch("job", workers=1)
    removed = job.workers[1]
    removed.wait()
    assert "goes on without this worker" in removed.stderr
    job.kill(0)
    following = scripted_job(1, "steps=0", name="next", output=str(tmp_path / "out")).start_rest()
    assert following.succeeds()["step"] >= trace(removed)[-1]["step"] >= 10


@pytest.mark.parametrize("missing", ["worker", "coordinator"])
def test_a_worker_that_waits_in_vain_saves(scripted_job, coordinator, tmp_path, missing):
    output = str(tmp_path / "out")
    job = scripted_job(2, output=output, minWorkers=2, timeouts={"joinSeconds": SAFE_SECONDS})
    job.start_rest().mixes()
    if missing == "coordinator":
        coordinator.process.kill()
    job.kill(1)
    job.workers[0].wait()
    if missing == "coordinator":
        coordinator.start()
    assert_next_job_starts_where_it_stopped(scripted_job, job.workers[0], output)


def test_a_checkpoint_of_format_1_resumes(saving_job, tmp_path):
    """Release 0.1.0 wrote step 10 of this very job. It stands for users' files: never renew it."""
    shutil.copytree(
        Path(__file__).parent / "checkpoint_format_1/loop", tmp_path / "out/checkpoints"
    )
    sync = {"every": 2, "outer": {"kind": "slowmo", "every": 3}}
    resumed, unbroken = (
        saving_job(name, "size=8", workers=2, output=name, sync=sync).start_rest()
        for name in ("out", "unbroken")
    )
    assert resumed.succeeds()["extra"] == unbroken.succeeds()["extra"] == 36
    assert trace(resumed.workers[1])[0]["step"] == 10
    models = [load_file(tmp_path / name / "model.safetensors") for name in ("out", "unbroken")]
    np.testing.assert_allclose(models[0]["weight"], models[1]["weight"], atol=1e-5)
