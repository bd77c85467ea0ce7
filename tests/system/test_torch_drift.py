"""Replicas that share gradients stay together, whatever else a script does to their weights."""

import pytest

from support import binding

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_drift_workers")

pytestmark = pytest.mark.gpu

job = torch_jobs.job

ALLREDUCE = {"sync": {"algorithm": "allreduce"}}
# Weights that differ before one step are averaged before the next.
FIRST_MEAN = 2
# Until a comparison, and then until a mean on the wire int8.
MOST_STEPS_APART = 16 + 4


def alone(steps):
    """`two_optimizers` in one process, with nothing of Rumor's."""
    models = [scripts.make_model() for _ in range(2)]
    for step in range(steps + 1):
        pairs = list(zip(*(model.parameters() for model in models), strict=True))
        for first, second in pairs if step >= FIRST_MEAN else ():
            first.data = (first.data + second.data) / 2
            second.data = first.data.clone()
        yield scripts.flatten(models[0])
        for rank, model in enumerate(models):
            scripts.backward(model, step, rank)
        for pair in pairs:
            for weights in pair:
                weights.data -= scripts.RATE * (weights.grad + (pair[0].grad + pair[1].grad) / 2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_what_a_second_optimizer_does_to_joined_weights_is_averaged(job, wrapped):
    first, second = job.run(scripts.two_optimizers, fields=ALLREDUCE, steps=6, wrapped=wrapped)
    torch.testing.assert_close(first[0][FIRST_MEAN:], second[0][FIRST_MEAN:], rtol=0, atol=0)
    torch.testing.assert_close([*first[0], first[1]], list(alone(6)))


def test_a_narrow_wire_takes_fewer_means(job):
    fields = {"sync": {"algorithm": "allreduce", "wire": "int8"}}
    (first, _), (second, _) = job.run(scripts.two_optimizers, fields=fields, steps=10)
    assert [step for step in range(10) if torch.equal(first[step], second[step])] == [0, 4, 8]


def test_the_default_takes_a_second_optimizer(job):
    fields = {"sync": {"algorithm": "auto"}}
    (seen, last), (_, others) = job.run(scripts.two_optimizers, fields=fields, steps=20)
    assert torch.equal(last, others)
    assert not torch.equal(last, seen[0])


@pytest.mark.parametrize(
    ("sync", "dtype"),
    [({"algorithm": "allreduce", "wire": "int8"}, torch.bfloat16), ({"group": {"size": 2}}, None)],
)
def test_one_replicas_smallest_edit_reaches_the_other(job, sync, dtype):
    results = job.run(scripts.one_edit, fields={"sync": sync}, steps=26, at=3, dtype=dtype)
    for seen in results:
        assert set(seen[3 + MOST_STEPS_APART :]) == {2.0**-21}


def test_a_heal_in_the_background_misses_no_edit(job):
    job.create(workers=3, minWorkers=2, **ALLREDUCE)
    workers = [job.start(rank, scripts.counting, width=512) for rank in range(3)]
    job.wait_for_more_steps(2, 5)
    workers.pop().kill()
    job.wait_for_more_steps(0, 5)
    workers.append(job.start(2, scripts.counting, width=512))
    job.wait_for_more_steps(0, 10)
    job.coordinator.wait_for("job", lambda _: job.step_of(2) >= job.step_of(0) - 5, "the heal")
    job.wait_for_more_steps(2, 20)
    (job.folder / "stop").touch()
    first, second, newcomer = (job.result(worker) for worker in workers)
    assert first == second == {}
    # Its first step only warms it up.
    assert len(newcomer) <= 1
