"""A checkpoint is whole and this job's, and a folder is one job's at a time."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support.cluster import SHORT_LEASE
from support.jobs import mlp
from support.processes import wait_until
from support.scripted import release, trace
from support.storage import (
    MODEL,
    await_failure,
    await_warning,
    contents,
    flip_a_bit,
    saved_steps,
    use_faulty_programs,
)

FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def saving_job(scripted_job, out):
    def create(name, *words, workers=2, **fields):
        fields = {"output": str(out), "checkpoint": {"every": 10}} | fields
        return scripted_job(workers, "steps=25", "pace=0", *words, name=name, **fields)

    return create


def file_of(out, step, rank):
    return out / f"checkpoints/step-{step}/rank-{rank}.safetensors"


def first_steps(job):
    return [trace(worker)[0]["step"] for worker in job.workers.values()]


@pytest.mark.parametrize(("ranks", "step"), [([0], 20), ([1], 20), ([0, 1], 10)])
def test_a_damaged_file_is_named_and_passed_over(saving_job, coordinator, out, ranks, step):
    sync = {"algorithm": "allreduce"}
    unbroken = saving_job("first", sync=sync).start_rest().succeeds()
    assert load_file(file_of(out, 20, 0))["weight"].shape == (1000,)
    (out / MODEL).unlink()
    for rank in ranks:
        flip_a_bit(file_of(out, 20, rank))
    job = saving_job("job", sync=sync).start_rest()
    assert job.succeeds()["bits"] == unbroken["bits"]
    assert first_steps(job) == [step] * 2
    for rank in ranks:
        await_warning(coordinator, "job", f"{file_of(out, 20, rank)} is damaged")


def test_a_checkpoint_that_goes_bad_after_it_was_offered(saving_job, coordinator, out, tmp_path):
    unbroken = saving_job("unbroken", output=str(tmp_path / "other")).start_rest().succeeds()
    job = saving_job("job", minWorkers=2, timeouts=SHORT_LEASE)
    job.start_rest("step=23").all_held("step=23")
    wait_until(lambda: any("step 20" in e["message"] for e in job.events("checkpoint")), "step 20")
    job.kill(0, 1)
    for rank in range(2):
        flip_a_bit(file_of(out, 20, rank))
    assert job.start_rest().succeeds()["bits"] == unbroken["bits"]
    assert first_steps(job) == [10, 10]


def assert_refused(coordinator, workers, out, before, words):
    assert words in await_failure(coordinator, "job")
    assert all(worker.wait() != 0 and not worker.stdout for worker in workers)
    assert contents(out) == before


def test_a_job_does_not_start_afresh_over_damaged_checkpoints(saving_job, coordinator, out):
    saving_job("first", workers=1).start_rest().succeeds()
    for step in (10, 20):
        flip_a_bit(file_of(out, step, 0))
    before = contents(out)
    worker = saving_job("job", workers=1).start(0)
    assert_refused(coordinator, [worker], out, before, "can be resumed; put its files right")


@pytest.mark.parametrize(
    ("word", "difference"),
    [
        ("seed=1", "the seed is 0 there and 1 in this job"),
        ("size=9", "'weight' is stored as fp32 [1000], but the model has fp32 [9]"),
    ],
)
def test_another_scripts_checkpoint_is_refused(saving_job, coordinator, out, word, difference):
    saving_job("first").start_rest().succeeds()
    before = contents(out)
    job = saving_job("job", word).start_rest()
    assert_refused(coordinator, job.workers.values(), out, before, difference)


def test_another_graphs_checkpoint_is_refused(coordinator, small_job, out):
    fields = {"output": str(out), "checkpoint": {"every": 5}, "steps": 12}
    first = small_job("first", **fields)
    assert [worker.wait() for worker in coordinator.launch(first)] == [0, 0]
    before = contents(out)
    model = mlp()
    model["ops"][1]["kind"] = "gelu"
    workers = coordinator.launch(small_job("job", model=model, data=first["data"], **fields))
    assert_refused(coordinator, workers, out, before, "operator 'act' is relu(fc1)")


def test_two_live_jobs_cannot_share_a_folder(saving_job, coordinator, out):
    first = saving_job("first", "step=15").start_rest()
    first.all_held("step=15")
    second = saving_job("job", workers=1).start(0)
    assert "in use by another job, 'first'" in await_failure(coordinator, "job")
    assert (second.wait(), trace(second)) == (1, [])

    wait_until(lambda: first.events("checkpoint"), "the first job's checkpoint")
    first.kill(0, 1)
    third = saving_job("third").start_rest()
    third.succeeds()
    assert first_steps(third) == [10, 10]
    assert sorted(os.listdir(out)) == ["checkpoints", MODEL]


def test_an_earlier_model_is_kept_even_when_it_is_the_init(coordinator, small_job, out):
    first = small_job("first", steps=5, output=str(out))
    assert [worker.wait() for worker in coordinator.launch(first)] == [0, 0]
    earlier = (out / MODEL).read_bytes()
    tuned = first | {"name": "job", "model": mlp() | {"init": str(out / MODEL)}}
    assert [worker.wait() for worker in coordinator.launch(tuned)] == [0, 0]
    kept = Path(re.search(r"kept as (\S+)", await_warning(coordinator, "job", "earlier run"))[1])
    assert kept.read_bytes() == earlier != (out / MODEL).read_bytes()


def test_a_job_that_started_from_its_outputs_model_can_be_extended(coordinator, small_job, out):
    tuned = {"model": mlp() | {"init": str(out / MODEL)}, "checkpoint": {"every": 10}}
    for name, steps, fields in (("first", 5, {}), ("tuned", 15, tuned), ("longer", 25, tuned)):
        workers = coordinator.launch(small_job(name, steps=steps, output=str(out), **fields))
        assert [worker.wait() for worker in workers] == [0, 0]
    assert "resumed at step 10" in workers[0].stderr


def test_pruning_leaves_the_users_own_files(saving_job, out, tmp_path):
    mine = [out / f"checkpoints/step-{step}/mine.pt" for step in (1, 5)]
    mine.append(tmp_path / "archive/.partial-mine")
    for file in mine:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    (out / "checkpoints/step-2").symlink_to(tmp_path / "archive")
    saving_job("job", workers=1, checkpoint={"every": 5}).start_rest().succeeds()
    assert not file_of(out, 5, 0).exists()
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_leader_that_is_lost_while_it_scores_leaves_no_second_model(saving_job, out):
    job = saving_job("job", timeouts=SHORT_LEASE)
    job.start(0, "evaluate=25")
    job.start_rest().workers[0].wait_for_log("held at evaluate")
    job.kill(0)
    job.succeeds()
    assert [path.name for path in out.glob("*.safetensors")] == [MODEL]


def test_each_rank_resumes_with_its_own_state(saving_job, monkeypatch):
    use_faulty_programs(monkeypatch)
    monkeypatch.setenv("HOOKS", "own")

    def given(job):
        return [
            re.findall(r"given rank (\d)'s, is_own=(\d)", w.stderr) for w in job.workers.values()
        ]

    sync = {"algorithm": "allreduce"}
    first = saving_job("first", sync=sync).start_rest()
    first.succeeds()
    assert given(first) == [[], []]
    job = saving_job("job", workers=3, minWorkers=3, sync=sync).start_rest("step=22")
    workers = job.all_held("step=22")
    assert given(job) == [[("0", "1")], [("1", "1")], [("0", "0")]]
    job.kill(2)
    release(*workers[:2])
    job.start_rest().succeeds()
    *survivors, [(_, is_own)] = given(job)
    assert (survivors, is_own) == ([[("0", "1")], [("1", "1")]], "0")


def test_a_resume_at_another_size_goes_on_in_the_samples(saving_job, out):
    saving_job("first", workers=3).start_rest().succeeds()
    saving_job("job", "steps=35", workers=1).start_rest().succeeds()
    with safe_open(file_of(out, 30, 0), "np") as file:
        stretch = [file.metadata()[f"stretch_{key}"] for key in ("step", "batches", "replicas")]
    assert stretch == ["20", "60", "1"]


def test_a_declared_checkpoint_of_format_1_resumes(coordinator, small_job, tmp_path):
    """Release 0.1.0 wrote steps 5 and 10 of this very job. Never renew them."""
    for name in ("resumed", "spoilt"):
        shutil.copytree(FORMAT_1 / "declared", tmp_path / name / "checkpoints")
    spoilt = file_of(tmp_path / "spoilt", 10, 1)
    with safe_open(spoilt, "np") as file:
        metadata = file.metadata()
    tensors = load_file(spoilt)
    tensors["fc1.weight"][0, 0] = np.inf
    save_file(tensors, spoilt, metadata)

    logs = {}
    grid = {"axes": ["data", "model"], "dims": [1, 2]}
    for name in ("resumed", "spoilt", "unbroken"):
        workers = coordinator.launch(small_job(name, steps=12, grid=grid, checkpoint={"every": 5}))
        assert [worker.wait() for worker in workers] == [0, 0]
        logs[name] = workers[0].stderr
    assert "resumed at step 10" in logs["resumed"]
    assert "resumed at step 5" in logs["spoilt"]
    await_warning(coordinator, "spoilt", "tensor 'fc1.weight' is not finite")
    for name in ("resumed", "spoilt"):
        model = load_file(tmp_path / name / MODEL)
        for key, expected in load_file(tmp_path / "unbroken" / MODEL).items():
            np.testing.assert_allclose(model[key], expected, atol=1e-4)
    assert saved_steps(tmp_path / "resumed") == [5, 10]
