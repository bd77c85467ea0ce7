"""Replicas that FSDP2 shards."""

import ctypes
import difflib
import os
import signal

import pytest

from support import binding
from support.processes import ROOT, TIMEOUT, wait_until

binding.require()
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_fsdp_workers")

job = torch_jobs.job
LOCK_STEP = {"algorithm": "allreduce"}


def grid(replicas, shards):
    return {"axes": ["data", "model"], "dims": [replicas, shards]}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def assert_like_one_process(results, kind, first, steps):
    expected = scripts.one_process(kind, steps)
    seen = sorted(sample for result in results for sample in result["seen"])
    assert seen == list(range(first * scripts.BATCH, steps * scripts.BATCH))
    for result in results:
        assert result["first"] == first
        assert_close(result["norms"], expected["norms"][first:])
        for part in ("model", "moments", "total"):
            assert_close(result[part], expected[part])


@pytest.mark.parametrize(
    ("kind", "grids"),
    [("fused", [(2, 2), (1, 3), (1, 1)]), ("wrapped", [(1, 1), (2, 2), (1, 3), (1, 1)])],
)
def test_shards_train_like_one_process_and_resume_under_any_mesh(job, rumor, kind, grids):
    output = job.folder / "out"
    for number, (replicas, shards) in enumerate(grids):
        first, steps = 3 * number, 3 * number + 3
        fields = {"grid": grid(replicas, shards), "sync": LOCK_STEP, "output": str(output)}
        results = job.run(
            scripts.exact,
            replicas * shards,
            fields | {"checkpoint": {"every": 3}},
            kind=kind,
            steps=steps,
            is_sharded=shards > 1,
        )
        assert_like_one_process(results, kind, first, steps)
        plain = scripts.make_model()
        plain.load_state_dict(safetensors.load_file(output / "model.safetensors"), strict=True)
        torch.testing.assert_close(plain.state_dict(), results[0]["model"], rtol=0, atol=0)
        rumor("export", output, "-o", job.folder / f"exported-{steps}")
        assert_close(safetensors.load_file(job.folder / f"exported-{steps}"), results[0]["model"])
        result = job.coordinator.wait_for_state(job.name, "succeeded")["result"]
        assert result["loss"] == pytest.approx(plain(torch.arange(scripts.BATCH)).item(), 1e-4)


def test_a_wrapped_optimizer_takes_up_the_moments_of_a_fused_one_under_another_mesh(job):
    saving = {"sync": LOCK_STEP, "output": str(job.folder / "out"), "checkpoint": {"every": 3}}
    job.run(scripts.exact, 1, saving, kind="fused", steps=3, is_sharded=False)
    fields = saving | {"grid": grid(1, 2)}
    for kind, steps in (("wrapped_adamw", 6), ("fused", 9), ("wrapped_adamw", 12)):
        results = job.run(scripts.exact, 2, fields, kind=kind, steps=steps)
        assert_like_one_process(results, "fused", steps - 3, steps)


def test_norms_are_of_whole_tensors_and_models_that_would_train_wrongly_are_refused(job):
    fields = {"grid": grid(1, 2), "sync": LOCK_STEP}
    results = job.run(scripts.refusals_then_lamb, 2, fields)
    assert_like_one_process(results, "lamb", 0, 3)


@pytest.mark.parametrize(
    ("routes", "outcome"),
    [
        ("auto", "Rank 0 may not: 127.0.0.1 is not an address of its own on a private network"),
        ("tls", "network.routes is tls. Put each replica on one machine"),
        ("private", "sum 2"),
    ],
)
def test_a_replica_spans_machines_only_on_a_private_network(job, routes, outcome):
    fields = {"grid": grid(1, 2), "network": {"routes": routes}}
    for result in job.run(scripts.on_two_machines, 2, fields):
        assert outcome in result


def test_other_shards_states_are_read_in_place_and_what_is_kept_is_copied():
    from rumor.torch import _packing, _pieces, _shards

    values = torch.arange(2 << 20).float()
    packed = _packing.pack({"moment": values, "odd": {values + 1}, "small": torch.ones(2)})
    address = ctypes.addressof(ctypes.c_char.from_buffer(packed))
    state = _packing.unpack(address, len(packed), borrows=True)
    assert address < state["moment"].data_ptr() < address + len(packed)
    kept = _pieces.Assembly(_shards.Sharding([]), values.device, True).assemble([state])
    packed[:] = bytes(len(packed))
    assert torch.equal(kept["moment"], values)
    assert torch.equal(kept["odd"].pop(), values + 1)
    assert kept["small"].tolist() == [1, 1]


def exit_code(worker):
    worker.join(TIMEOUT)
    return worker.exitcode


@pytest.mark.parametrize(
    ("method", "later_method", "kind", "dies_in"),
    [("auto", "stream", "muon", "forward"), ("stream", "average", "fused", "backward")],
)
def test_a_replica_that_loses_a_rank_starts_again_while_the_other_trains(
    job, method, later_method, kind, dies_in
):
    job.create(workers=4, grid=grid(2, 2), sync={"algorithm": method})
    workers = [job.start(rank, scripts.until_told, kind=kind) for rank in range(3)]
    victim = job.start(3, scripts.until_told, kind=kind, dies_in=dies_in)
    job.wait_for_more_steps(3, 5)
    (job.folder / "die").touch()
    assert exit_code(victim) == -signal.SIGKILL
    assert exit_code(workers.pop()) == 1
    job.wait_for_more_steps(0, 5)
    lost_at = job.step_of(0)

    workers += [job.start(rank, scripts.until_told, kind=kind) for rank in (2, 3)]
    job.coordinator.wait_for_step("job", lost_at + 10, active=4)
    job.coordinator.patch("job", sync={"algorithm": later_method})
    job.wait_for_more_steps(3, 5)
    (job.folder / "stop").touch()
    results = list(map(job.result, workers))
    for result in results:
        torch.testing.assert_close(result["model"], results[0]["model"], rtol=0, atol=0)
    for healed in results[2:]:
        assert healed["first"] >= lost_at
        assert healed["updates"] >= 10
    loss = job.coordinator.wait_for_state("job", "succeeded")["result"]["loss"]
    untrained = scripts.make_model()(torch.arange(scripts.BATCH)).item()
    assert loss < untrained - 0.1
    # A turn is for all ranks of one replica, and in it they have one mean model.
    turns = [result["turns"] for result in results]
    assert (turns[0], turns[2]) == (turns[1], turns[3])
    periods, losses = zip(
        *sorted((at // 16, loss) for at, loss in turns[0] + turns[2]), strict=True
    )
    assert len(set(periods)) == len(periods) > 1
    assert losses[-1] < losses[0]


def test_an_epoch_may_end_when_one_rank_has_begun_a_step_and_its_mate_has_not(job):
    job.create(workers=4, grid=grid(2, 2), sync={"algorithm": "gossip"})
    workers = [job.start(rank, scripts.until_told, kind="wrapped") for rank in range(4)]
    job.wait_for_more_steps(0, 2)
    (job.folder / "hold").touch()
    job.wait_for_file("holding")
    for lost in workers[2:]:
        lost.kill()
    job.coordinator.wait_for("job", lambda _: job.coordinator.lost_ranks("job"), "a loss")
    (job.folder / "release").touch()
    job.wait_for_more_steps(0, 5)
    # They leave at one step, and their files make a checkpoint.
    workers[1].terminate()
    assert [exit_code(worker) for worker in workers[:2]] == [1, 1]
    (folder,) = job.folder.glob("rumor-rescue/*/checkpoints/step-*")
    assert sorted(path.stem for path in folder.iterdir()) == ["rank-0", "rank-1"]


def saved_steps(output):
    """Of each folder, the steps that its files are of."""
    steps = {}
    for file in output.glob("checkpoints/step-*/rank-*.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            steps.setdefault(file.parent.name, []).append(int(opened.metadata()["step"]))
    return steps


def test_shards_save_one_step_when_they_are_refused_and_when_one_freezes(job, rumor):
    output, coordinator = job.folder / "out", job.coordinator
    job.create(workers=2, grid=grid(1, 2), output=str(output))
    survivor = job.start(0, scripts.last_words, kind="wrapped")
    frozen = job.start(
        1, scripts.until_told, kind="wrapped", dies_in="backward", dies_by=signal.SIGSTOP
    )
    job.wait_for_more_steps(0, 2)
    kept, coordinator.db = coordinator.db, job.folder / "empty.db"
    coordinator.restart()
    wait_until(lambda: 2 in map(len, saved_steps(output).values()), "a checkpoint of both shards")
    coordinator.db = kept
    coordinator.restart()
    job.wait_for_more_steps(0, 2)

    (job.folder / "die").touch()
    words = job.result(survivor)
    assert words.startswith("rank 1 of this replica is lost")
    (job.folder / "die").unlink()
    os.kill(frozen.pid, signal.SIGCONT)
    assert exit_code(frozen) == 1
    saved = saved_steps(output)
    assert all(len(steps) == 2 and steps[0] == steps[1] for steps in saved.values())
    last = max(saved.values())[0]
    assert f"step {last} is saved" in words
    rumor("export", output / f"checkpoints/step-{last}", "-o", job.folder / "exported")
    scripts.make_model().load_state_dict(safetensors.load_file(job.folder / "exported"))


def test_a_break_out_of_steps_finishes_the_job_with_one_model(job):
    first, second = job.run(scripts.breaks, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert job.coordinator.job(job.name)["state"] == "succeeded"


def test_steps_finishes_after_a_break_but_never_after_an_exception(monkeypatch):
    import rumor.torch as rt

    class Bar:
        def __init__(self, steps):
            self.steps = steps

        def __iter__(self):
            yield from self.steps

    def loop(wrap, way_out):
        model = torch.nn.Linear(1, 1)
        for _ in wrap(rt.steps(model, torch.optim.SGD(model.parameters()), 3, [0, 1, 2])):
            if way_out == "break":
                break
            if way_out == "return":
                return
            raise KeyError

    def finish(_):
        raise LookupError("finished")

    monkeypatch.setattr(rt.Run, "finish", finish)
    for wrap in (iter, enumerate, Bar):
        for way_out in ("break", "return"):
            # What the finish raises reaches the script.
            with pytest.raises(LookupError, match="finished"):
                loop(wrap, way_out)
        with pytest.raises(KeyError):
            loop(wrap, "raise")


def test_the_example_differs_from_its_stock_version_in_three_lines_as_the_manual_shows():
    stock, ours = (
        (ROOT / f"examples/fsdp_gpt{suffix}.py").read_text().splitlines()
        for suffix in ("_stock", "")
    )
    changes = [line for line in difflib.ndiff(stock, ours) if line[0] in "+-" and line[1:].strip()]
    assert sorted(line[0] for line in changes) == list("+++---")
    manual = (ROOT / "docs/reference/fsdp.md").read_text().splitlines()
    shown = [line[0] + line[1:].strip() for line in manual if line]
    assert all(line[0] + line[1:].strip() in shown for line in changes)


def test_the_example_survives_a_loss_and_ends_like_the_stock_one_on_the_joined_batch(job):
    (job.folder / "text").write_text(scripts.__doc__ * 8)
    options = "--text text --width 16 --layers 1 --context 8 --steps 10 --lr 0.001"
    ours = f"fsdp_gpt.py {options} --batch 2 --save ours.pt"
    # With all workers required, no step goes without a replica's samples.
    job.create(workers=4, minWorkers=4, grid=grid(2, 2), sync=LOCK_STEP)
    workers = [job.start(rank, scripts.example, command=ours) for rank in range(3)]
    assert exit_code(job.start(3, scripts.example, command=ours, dies_at=5)) == -signal.SIGKILL
    assert exit_code(workers.pop()) == 1
    workers += [job.start(rank, scripts.example, command=ours) for rank in (2, 3)]
    for worker in workers:
        job.result(worker)
    assert job.coordinator.wait_for_state("job", "succeeded")["result"]["steps"] == 10

    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    stock = f"fsdp_gpt_stock.py {options} --batch 8 --save stock.pt"
    job.result(job.start(0, scripts.example, command=stock, environment=torchrun))
    assert_close(*(torch.load(job.folder / name) for name in ("ours.pt", "stock.pt")))


def test_run_makes_the_grid_of_shards(rumor, small_job, run_job):
    assert run_job(small_job(workers=2, steps=2), "--shards", 2)["spec"]["grid"] == grid(1, 2)
    refusal = rumor("run", "-n", 4, "--shards", 3, "--", "true", expect=2)
    assert "--shards: 3 does not divide the 4 workers" in refusal.stderr
