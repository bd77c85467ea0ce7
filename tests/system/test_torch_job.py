"""PyTorch scripts within a job, through faults."""

import os
import signal

import pytest

from support import binding
from support.processes import TIMEOUT, wait_until

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_workers")

pytestmark = pytest.mark.gpu

job = torch_jobs.job


@pytest.mark.parametrize("wrapped", [False, True])
def test_allreduce_equals_one_process_on_all_the_samples(job, wrapped):
    job.create(sync={"algorithm": "allreduce"})
    workers = [job.start(rank, scripts.shared_gradients, wrapped=wrapped) for rank in range(2)]

    x, y = (values.view(-1, 2, scripts.BATCH, values.shape[1]) for values in scripts.make_data())
    model = scripts.make_model(0, norm=False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in (0, 1, 2, 3, 5, 6, 7):
        for replica in range(2):
            rare = scripts.uses_rare(step, replica)
            (scripts.loss_of(model, x[step, replica], y[step, replica], rare) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for worker in workers:
        torch.testing.assert_close(job.result(worker), model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("wrapped", "sync"),
    [(False, {"staleness": 4}), (True, {}), (False, {"algorithm": "allreduce"})],
)
def test_a_dead_leader_is_succeeded_and_its_replacement_heals_whole(job, wrapped, sync):
    job.create(sync=sync, output=str(job.folder / "out"))
    leader, survivor = (job.start(rank, wrapped=wrapped, overflow=rank == 1) for rank in range(2))
    job.wait_for_more_steps(1)
    leader.kill()
    job.coordinator.wait_for_step("job", 0, active=1)
    job.wait_for_more_steps(1)
    newcomer = job.result(job.start(0, wrapped=wrapped, stop_after=20))
    survivor = job.result(survivor)

    start = newcomer["start"]
    assert start["step"] >= 100
    assert 50 <= start["updates"] < start["step"]
    # It followed the first leader's count, which lags at a staleness above 1.
    assert start["batches_tracked"] >= (50 if "staleness" in sync else start["updates"])
    assert (start["scale"], start["made_by"]) == (2, leader.pid)
    assert min(newcomer["steps"]) >= start["step"]
    torch.testing.assert_close(
        newcomer["model"]["0.weight"], survivor["model"]["0.weight"], rtol=0, atol=0
    )
    means = [worker["model"]["1.running_mean"] for worker in (newcomer, survivor)]
    assert torch.equal(*means)
    assert any(torch.equal(means[0], worker["own_mean"]) for worker in (newcomer, survivor))
    assert (newcomer["leader"], survivor["leader"]) == (True, False)

    saved = pytest.importorskip("safetensors.torch").load_file(job.folder / "out/model.safetensors")
    torch.testing.assert_close(saved, newcomer["model"], rtol=0, atol=0)
    final = scripts.make_model(0).eval()
    final.load_state_dict(saved)
    loss = scripts.loss_of(final, *scripts.make_data()).item()
    assert job.coordinator.job("job")["result"]["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_slow_first_step_and_an_evaluation_stall_nobody(job):
    job.create()
    workers = [job.start(rank) for rank in range(2)]
    job.wait_for_more_steps(1)

    def holds_up_nobody():
        job.wait_for_file("holding")
        job.wait_for_more_steps(1, 100)
        (job.folder / "holding").rename(job.folder / "release")
        job.coordinator.wait_for_step("job", job.step_of(1) + 20, active=len(workers))
        (job.folder / "release").unlink()

    (job.folder / "evaluate").touch()
    holds_up_nobody()
    job.coordinator.patch("job", workers=3)
    workers.append(job.start(2, hold_first_step=True))
    holds_up_nobody()

    workers[0].kill()
    job.coordinator.wait_for_step("job", 0, active=2)
    (job.folder / "stop").touch()
    assert [job.result(worker)["leader"] for worker in workers[1:]] == [True, False]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("assign", "was replaced after joining"),
        ("thaw", "'3.bias' was frozen"),
        ("interrupt", "KeyboardInterrupt"),
    ],
)
def test_an_exception_leaves_the_job_at_once(job, how, words):
    job.create(workers=1, timeouts={"leaseSeconds": 600})
    assert words in job.result(job.start(0, scripts.misbehave, how=how))
    assert job.coordinator.events("job", "left")


def test_sigterm_saves_and_another_job_goes_on_from_there(job):
    output = str(job.folder / "out")
    job.create(output=output)
    workers = [job.start(rank) for rank in range(2)]
    job.wait_for_more_steps(1)
    reached = job.step_of(1)
    for worker in workers:
        os.kill(worker.pid, signal.SIGTERM)
    for worker in workers:
        worker.join(TIMEOUT)
        assert worker.exitcode == 1

    job.create("again", workers=1, output=output)
    start = job.result(job.start(0, stop_after=3))["start"]
    assert start["step"] >= reached
    assert start["updates"] >= reached - 1
    assert start["made_by"] == workers[0].pid


def test_ctrl_c_ends_a_wait_for_the_others(job):
    job.create()
    worker = job.start(0, scripts.misbehave, how="")
    # Rank 0 is named too, as missing or loading, until it is inside `join`.
    job.coordinator.wait_for_reason("job", "waiting for workers: rank 1 is missing")
    os.kill(worker.pid, signal.SIGINT)
    assert job.result(worker) == "KeyboardInterrupt()"


def train_example_through_a_loss(job, command, steps):
    # With both workers required, the job cannot end before the replacement has started.
    job.create(minWorkers=2)
    command += f" --steps {steps} --save model.pt"
    survivor = job.start(0, scripts.example, command=command)
    victim = job.start(1, scripts.example, command=command, dies_at=steps // 2)
    wait_until(lambda: victim.exitcode is not None, "the middle of the job")
    assert victim.exitcode == -signal.SIGKILL
    job.result(job.start(1, scripts.example, command=command))
    job.result(survivor)
    assert job.coordinator.events("job", "heal")[0]["message"] == "rank 1 heals from rank 0"
    result = job.coordinator.wait_for_state("job", "succeeded")["result"]
    assert result["steps"] == steps
    return result, torch.load(job.folder / "model.pt")


def test_the_gpt_example_learns_more_than_the_frequency_of_letters(job):
    command = "gpt.py --width 32 --layers 1 --context 16"
    result, saved = train_example_through_a_loss(job, command, 400)
    # Frequencies alone give about 3.2.
    assert 1 < result["loss"] < 2.6
    assert saved["positions"].shape == (16, 32)


def test_the_cnn_example_classifies_with_its_batchnorm_statistics(job):
    result, saved = train_example_through_a_loss(job, "cnn.py --channels 4", 200)
    assert result["accuracy"] > 0.75
    assert saved["0.1.num_batches_tracked"] >= 200


def test_the_job_knows_the_last_score_or_the_exception_that_ended_it(job):
    job.run(scripts.log_and_score, workers=1)
    assert job.coordinator.logged(job.name) == {"lr": 0.25, "score": 7}

    job.create("crash", workers=1, timeouts={"joinSeconds": 3})
    job.start(0, scripts.log_and_score, raises=True)
    reason = job.coordinator.wait_for_state("crash", "failed")["reason"]
    assert reason.endswith("crashed: KeyError: 'label'")
    assert job.coordinator.events("crash", "left")[0]["message"].endswith("KeyError: 'label'")
