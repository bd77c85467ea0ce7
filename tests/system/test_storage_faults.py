"""Full, dead and odd disks, tight memory and a bad end: the state and the model survive."""

import os
import re
import resource
import shutil
import signal
import stat
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from support.jobs import mlp
from support.processes import BUILD, wait_until
from support.scripted import held, release, trace
from support.storage import (
    MODEL,
    await_failure,
    await_warning,
    contents,
    memory_bytes,
    saved_steps,
    strike,
    use_faulty_programs,
)

SHARDED = {"axes": ["data", "model"], "dims": [1, 2]}
SANITIZED = BUILD.name in ("asan", "tsan")


@pytest.fixture(autouse=True)
def faulty_programs(monkeypatch):
    use_faulty_programs(monkeypatch)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stop_at(worker, point):
    held(worker, point).signal(signal.SIGTERM)
    release(worker)


def rescue_of(worker):
    assert worker.wait() == 1
    return Path(re.search(r"--output (\S+)$", worker.stderr)[1])


def resumed_step(scripted_job, output, *words):
    following = scripted_job(1, "steps=0", *words, name="next", output=str(output))
    return following.start_rest().succeeds()["step"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("read-only", "Read-only file system"), ("full", "No space left"), ("small", "takes 40000")],
)
def test_an_unusable_output_fails_the_job_before_it_trains(
    scripted_job, coordinator, out, fault, cause
):
    strike(out, fault)
    worker = scripted_job(1, "size=10000", output=str(out)).start(0)
    reason = await_failure(coordinator, "job")
    assert cause in reason
    assert "make it writable and give it room" in reason
    assert (worker.wait(), trace(worker)) == (1, [])


def test_a_late_worker_only_warns_of_it(scripted_job, coordinator, out):
    job = scripted_job(2, output=str(out)).start_rest()
    job.mixes()
    job.kill(1)
    fault = strike(out, "read-only")
    job.start_rest()
    await_warning(coordinator, "job", "`output` cannot be used")
    job.mixes()
    fault.unlink()
    job.finish()
    assert os.listdir(out) == [MODEL]


def test_a_state_that_the_output_refuses_is_rescued(scripted_job, coordinator, out, tmp_path):
    worker = held(scripted_job(1, "step=7", output=str(out)).start(0), "step=7")
    strike(out, "full")
    stop_at(worker, "step=7")
    rescue = rescue_of(worker)
    assert rescue.parent == tmp_path / "rumor-rescue"
    assert stat.S_IMODE(rescue.stat().st_mode) == 0o700
    assert "No space left" in await_warning(coordinator, "job", f"--output {rescue}")
    assert resumed_step(scripted_job, rescue) == 8


def test_rescues_go_to_the_first_place_that_works(scripted_job, tmp_path):
    variables = {"RUMOR_RESCUE": tmp_path / "chosen", "HOME": tmp_path / "home"}
    shared = variables["TMPDIR"] = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o1777)
    places = ["chosen", "rumor-rescue", "home/.local/state/rumor/rescue"]
    for number, place in enumerate([*places, f"shared/rumor-rescue-{os.geteuid()}"]):
        worker = scripted_job(1, "quit=3", name=f"job{number}").start(0, env=variables)
        assert worker.wait() == 1
        [rescue] = (tmp_path / place).iterdir()
        assert rescue.name.startswith(f"job{number}-")
        assert saved_steps(rescue) == [3]
        strike(tmp_path / place, "full")

    # In a shared folder, a link that is there already is not followed.
    shutil.rmtree(rescue.parent)
    Path(f"{rescue.parent}.full").unlink()
    (tmp_path / "elsewhere").mkdir()
    rescue.parent.symlink_to(tmp_path / "elsewhere")
    worker = scripted_job(1, "quit=3", name="last").start(0, env=variables)
    assert worker.wait() == 1
    assert "step 3 could not be saved anywhere" in worker.stderr
    assert os.listdir(tmp_path / "elsewhere") == []


def test_a_chosen_rescue_volume_may_set_modes_by_itself(scripted_job, tmp_path):
    job = scripted_job(1, "step=2", "quit=3", output=str(tmp_path / "out"), checkpoint={"every": 2})
    volume = tmp_path / "volume"
    worker = held(job.start(0, env={"RUMOR_RESCUE": volume}), "step=2")
    (saved,) = wait_until(lambda: list(tmp_path.glob("out/checkpoints/*/rank-*")), "a checkpoint")
    with safe_open(saved, "np") as file:
        folder = volume / f"job-{file.metadata()['job_id']}"
    folder.mkdir(parents=True)
    for each in (volume, folder):
        each.chmod(0o777)
    strike(tmp_path / "out", "full")
    release(worker)
    assert worker.wait() == 1
    assert saved_steps(folder) == [3]


def test_rescues_of_one_job_do_not_pile_up_and_go_when_it_succeeds(scripted_job, tmp_path):
    job = scripted_job(2, timeouts={"leaseSeconds": 600}).start_rest()
    for _ in range(2):
        job.mixes()
        job.workers[0].freeze()
        job.workers[1].signal(signal.SIGTERM)
        rescue = rescue_of(job.workers[1])
        [step] = saved_steps(rescue)
        assert step >= trace(job.workers[1])[-1]["step"]
        job.workers[0].thaw()
        job.start(1)
    job.mixes()
    job.finish()
    assert contents(tmp_path / "rumor-rescue") == {}


def test_the_rescues_of_a_replicas_machines_resume_together(coordinator, small_job, tmp_path):
    spec = small_job(steps=1000000, grid=SHARDED, output="")
    coordinator.create(spec)
    machines = [{"RUMOR_RESCUE": tmp_path / f"machine{rank}"} for rank in range(2)]
    workers = [coordinator.start_worker("small", rank, machines[rank]) for rank in range(2)]
    coordinator.wait_for_step("small", 1, active=2)
    coordinator.process.kill()
    for worker in workers:
        worker.signal(signal.SIGTERM)
    for worker in workers:
        worker.wait()
        assert "copy the rescue folders of the replica's machines together" in worker.stderr
    coordinator.start()
    here, there = (next(machine["RUMOR_RESCUE"].iterdir()) for machine in machines)

    step = max(saved_steps(here) + saved_steps(there))
    spec |= {"output": str(here), "train": spec["train"] | {"steps": step + 2}}
    coordinator.launch(spec | {"name": "half"})
    assert "still on another machine" in await_failure(coordinator, "half")
    shutil.copytree(there, here, dirs_exist_ok=True)
    for worker in coordinator.launch(spec | {"name": "whole"}):
        assert worker.wait() == 0
        assert f"resumed at step {step} " in worker.stderr


def test_a_failing_save_hook_does_not_cost_the_weights(scripted_job, coordinator, out):
    worker = scripted_job(1, "step=4", output=str(out)).start(0, env={"HOOKS": "save-fails"})
    stop_at(worker, "step=4")
    assert (saved_steps(rescue_of(worker)), saved_steps(out)) == ([5], [])
    assert "cannot be pickled" in await_warning(coordinator, "job", "lacks the program's own state")


def test_a_stuck_write_does_not_hold_up_the_last_save(scripted_job, out):
    job = scripted_job(1, "step=3", "step=12", output=str(out), checkpoint={"every": 10})
    worker = held(job.start(0), "step=3")
    fault = strike(out, "stuck")
    release(worker)
    stop_at(worker, "step=12")
    rescue = Path(worker.wait_for_log(r"--output (\S+) .* has not answered")[1])
    assert saved_steps(rescue) == [13]
    # A disk that comes back in time gets it too.
    fault.unlink()
    assert (rescue_of(worker), saved_steps(out)) == (out, [10, 13])


def test_a_dead_disk_does_not_keep_a_script_from_its_end(scripted_job, coordinator, out):
    fields = {"output": str(out), "checkpoint": {"every": 10}, "timeouts": {"stallSeconds": 4}}
    job = scripted_job(1, "steps=25", "step=3", **fields).start_rest()
    job.all_held("step=3")
    strike(out, "stuck")
    release(job.workers[0])
    assert job.succeeds()["step"] == 25
    assert "rumor-rescue" in coordinator.job("job")["result"]["model"]


@pytest.mark.parametrize(("point", "fault"), [("finish", "full"), ("evaluate", "read-only")])
def test_a_model_that_the_output_refuses_is_rescued(scripted_job, coordinator, out, point, fault):
    first = scripted_job(1, "step=4", name="first", output=str(out)).start(0)
    stop_at(first, "step=4")
    first.wait()
    job = scripted_job(1, "steps=9", f"{point}=9", output=str(out)).start_rest()
    job.all_held(f"{point}=9")
    strike(out, fault)
    release(job.workers[0])
    job.succeeds()
    model = Path(coordinator.job("job")["result"]["model"])
    await_warning(coordinator, "job", f"the model is rescued in {model}")
    assert (model.name, model.parents[1].name) == (MODEL, "rumor-rescue")
    assert load_file(model)["weight"].shape == (1000,)
    assert saved_steps(out) == [5]


def test_a_script_ends_well_with_nowhere_to_write(scripted_job, coordinator, out, tmp_path):
    job = scripted_job(2, "steps=9", "finish=9", output=str(out)).start_rest()
    workers = job.all_held("finish=9")
    strike(out, "full")
    strike(tmp_path / "rumor-rescue", "full")
    release(*workers)
    job.succeeds()
    await_warning(coordinator, "job", "the model could not be written anywhere")
    assert not coordinator.job("job")["result"].get("model")


def test_a_declared_job_fails_with_nowhere_to_write(coordinator, small_job, tmp_path):
    strike(tmp_path / "rumor-rescue", "full")
    coordinator.launch(small_job(workers=1, steps=5, output=""))
    assert "the model could not be written anywhere" in await_failure(coordinator, "small")


def test_only_a_declared_model_is_kept_without_an_output(
    scripted_job, coordinator, small_job, tmp_path
):
    scripted_job(1, "steps=5").start_rest().succeeds()
    assert not (tmp_path / "rumor-rescue").exists()
    models = []
    for name, output in (("kept", ""), ("usual", str(tmp_path / "usual"))):
        workers = coordinator.launch(small_job(name, steps=5, grid=SHARDED, output=output))
        models.append(Path(coordinator.wait_for_state(name, "succeeded")["result"]["model"]))
        assert [worker.wait() for worker in workers] == [0, 0]
    assert models[0].parents[1] == tmp_path / "rumor-rescue"
    assert models[0].read_bytes() == models[1].read_bytes()


def test_a_failing_evaluation_does_not_lose_the_model(scripted_job, out):
    worker = scripted_job(1, "steps=5", output=str(out)).start(0, env={"HOOKS": "score-fails"})
    assert worker.wait() == 1
    assert f"the test set is gone; the model is in {out / MODEL}" in worker.stderr
    assert np.all(load_file(out / MODEL)["weight"] > 0)


def test_a_final_loss_that_is_not_finite_fails_and_removes_nothing(scripted_job, coordinator, out):
    fields = {"output": str(out), "checkpoint": {"every": 10}}
    scripted_job(2, "steps=25", "pace=0", name="first", **fields).start_rest().succeeds()
    before = contents(out)
    job = scripted_job(2, "steps=28", **fields)
    workers = [job.start(rank, env={"HOOKS": "loss-nan"}) for rank in range(2)]
    assert "the final loss is NaN" in await_failure(coordinator, "job")
    assert [worker.wait() for worker in workers] == [1, 1]
    assert before.items() <= contents(out).items()
    assert sorted(os.listdir(out)) == ["checkpoints", MODEL]


def test_an_object_store_serves_as_an_output(scripted_job, coordinator, out):
    strike(out, "objects")
    fields = {"output": str(out), "checkpoint": {"every": 10}}
    scripted_job(2, "steps=35", "pace=0", name="first", **fields).start_rest().succeeds()
    earlier = (out / MODEL).read_bytes()
    # Its parting file replaces the periodic one of the same step.
    second = scripted_job(1, "quit=40", name="second", **fields).start(0)
    assert (second.wait(), trace(second)[0]["step"]) == (1, 30)
    last = scripted_job(1, "steps=55", "pace=0", **fields).start_rest()
    last.succeeds()
    assert (trace(last.workers[0])[0]["step"], saved_steps(out)) == (40, [50])
    assert sorted(os.listdir(out)) == ["checkpoints", "model-earlier-1.safetensors", MODEL]
    assert (out / "model-earlier-1.safetensors").read_bytes() == earlier
    assert coordinator.events("first", "warning") == []


@pytest.mark.skipif(SANITIZED, reason="a sanitizer maps memory of its own")
@pytest.mark.parametrize("end", ["stops", "finishes"])
def test_saving_needs_no_copy_of_the_state(scripted_job, coordinator, out, end):
    # 48 MB of weights, and as much momentum.
    size = "size=12000000"
    fields = {"output": str(out), "checkpoint": {"every": 2}, "device": "cpu"}
    job = scripted_job(1, size, "steps=4", "step=1", "step=2", **fields)
    worker = held(job.start(0, env={"MALLOC_ARENA_MAX": 1}), "step=1")
    limit = memory_bytes(Path(f"/proc/{worker.pid}/status").read_text(), "VmSize") + (8 << 20)
    resource.prlimit(worker.pid, resource.RLIMIT_AS, (limit, limit))
    release(worker)
    assert (held(worker, "step=2"), saved_steps(out)) == (worker, [2])
    if end == "stops":
        stop_at(worker, "step=2")
        assert rescue_of(worker) == out
        assert resumed_step(scripted_job, out, size) == 3
    else:
        release(worker)
        job.succeeds()
        assert load_file(out / MODEL)["weight"].min() > 0
    assert coordinator.events("job", "warning") == []


@pytest.mark.skipif(SANITIZED, reason="a sanitizer maps memory of its own")
def test_the_leader_holds_no_other_ranks_part_of_the_model(
    coordinator, small_job, tmp_path, monkeypatch
):
    model = mlp(hidden=4096)
    wide = {"name": "wide", "kind": "linear", "inputs": ["act"], "features": 4096}
    model["ops"].insert(2, wide)
    model["ops"][3]["inputs"] = ["wide"]
    for index, op in enumerate(model["ops"]):
        op["stage"] = int(index >= 2)
    grid = {"axes": ["data", "pipe"], "dims": [1, 2]}
    spec = small_job(steps=1, model=model, grid=grid, optimizer={"kind": "sgd"}, device="cpu")
    monkeypatch.setenv("HOOKS", "peak")
    # Looking for a GPU would load cuBLAS, which alone is larger than this model.
    monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(tmp_path / "absent.so"))
    leader, _ = coordinator.launch(spec)
    assert leader.wait() == 0
    coordinator.wait_for_state("small", "succeeded")
    weight = load_file(tmp_path / "small" / MODEL)["wide.weight"]
    assert np.count_nonzero(weight) > 0.99 * weight.size
    assert memory_bytes(leader.stderr, "VmHWM") < weight.nbytes


def test_a_large_tensor_with_groups_of_its_own_is_saved_for_each(scripted_job, out):
    override = '{"match": "weight", "group": {"size": 1}}'
    words = ["size=1300000", "steps=2", f'optimizer={{"kind": "sgd", "overrides": [{override}]}}']
    job = scripted_job(2, *words, output=str(out), sync={"algorithm": "allreduce"}).start_rest()
    assert [worker.wait() for worker in job.workers.values()] == [0, 0]
    bits = [trace(worker)[-1]["bits"] for worker in job.workers.values()]
    assert [zlib.crc32(row) for row in load_file(out / MODEL)["weight"]] == bits
    assert bits[0] != bits[1]
