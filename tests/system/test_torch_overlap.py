"""`allreduce` sends gradients during backward(), and must still use the ones that step() finds."""

import signal

import pytest

from support import binding
from support.jobs import COUNTING_TCP
from support.processes import TIMEOUT

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_overlap_workers")

pytestmark = pytest.mark.gpu

job = torch_jobs.job

EXACT = {"sync": {"algorithm": "allreduce"}, **COUNTING_TCP}
# The first step of an epoch in which buckets go early.
EARLY_STEP = 3
CALM = [""] * (EARLY_STEP + 1)


def alone(plans):
    """The same training in one process, with nothing of Rumor's."""
    model = scripts.Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    for step in range(max(map(len, plans))):
        ranks = [rank for rank, plan in enumerate(plans) if step < len(plan)]
        sums = {}
        for rank in ranks:
            model.zero_grad()
            if scripts.backward(model, step, rank, plans[rank][step]):
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        sums[parameter] = sums.get(parameter, 0) + parameter.grad
        for parameter in model.parameters():
            parameter.grad = sums[parameter] / len(ranks) if parameter in sums else None
        optimizer.step()
    return model.state_dict()


def check(results, plans):
    torch.testing.assert_close(results[0], results[-1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], alone(plans), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("how", "wrapped"),
    [
        ("accumulate", False),
        ("clip", True),
        ("edit data", False),
        ("replace", True),
        ("zero_grad", False),
        ("seldom", True),
        ("skip", False),
        ("allreduce first", False),
    ],
)
def test_a_surprise_after_buckets_have_gone_changes_nothing(job, how, wrapped):
    plans = [[*CALM, how, ""]] * 2
    results = job.run(
        scripts.follow, fields=EXACT, plans=plans, early_step=EARLY_STEP, wrapped=wrapped
    )
    check(results, plans)


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("accumulate", {"wrapped": True}),
        ("checkpoint", {}),
        ("loose clip", {}),
        ("allreduce", {"compiled": True}),
    ],
)
def test_a_steady_habit_still_overlaps(job, how, options):
    plans = [[how] * (EARLY_STEP + 2)] * 2
    results = job.run(scripts.follow, fields=EXACT, plans=plans, early_step=EARLY_STEP, **options)
    check(results, plans)


@pytest.mark.parametrize("last", ["", "unscale"])
def test_a_scaler_overlaps_and_may_grow_or_unscale(job, last):
    plans = [[*CALM, last, ""]] * 2
    results = job.run(scripts.follow, fields=EXACT, plans=plans, early_step=EARLY_STEP, scaled=True)
    check(results, plans)


def test_a_finished_worker_follows_steps_that_overlap(job):
    plans = [CALM * 2, CALM]
    check(job.run(scripts.follow, fields=EXACT, plans=plans, early_step=EARLY_STEP), plans)


def test_four_bits_keep_replicas_identical_and_near_the_exact_model(job):
    plans = [[*CALM, "edit data", ""]] * 2
    fields = {"sync": {"algorithm": "allreduce", "wire": "int4"}, **COUNTING_TCP}
    results = job.run(scripts.follow, fields=fields, plans=plans, early_step=EARLY_STEP)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    first, exact, rounded = (
        torch.cat([weights.flatten() for weights in model.values()])
        for model in (scripts.Model().state_dict(), alone(plans), results[0])
    )
    # Codes are a third of a standard deviation apart, so rounding twice errs by a fifth of one.
    assert 0.05 < (rounded - exact).norm() / (exact - first).norm() < 0.25


def test_a_kill_between_two_buckets_costs_only_that_workers_gradients(job):
    plans = [CALM * 2] * 2
    job.create(**EXACT)
    survivor, victim = (
        job.start(rank, scripts.follow, plans=plans, early_step=EARLY_STEP, dies=True)
        for rank in range(2)
    )
    victim.join(TIMEOUT)
    assert victim.exitcode == -signal.SIGKILL
    check([job.result(survivor)], [plans[0], plans[1][:EARLY_STEP]])


def test_a_wrapped_optimizer_follows_the_job_into_shared_gradients_and_out(job):
    job.create(sync={"algorithm": "gossip"})
    workers = [job.start(rank, scripts.until_told) for rank in range(2)]
    for sync in ({"algorithm": "allreduce", "wire": "int8"}, {"algorithm": "gossip"}, None):
        job.wait_for_more_steps(1, 30)
        if sync:
            job.coordinator.patch("job", sync=sync)
    (job.folder / "stop").touch()
    first, second = (job.result(worker) for worker in workers)
    assert [is_shared for is_shared, _ in first] == [False, True, False]
    # An epoch can end between one worker's commit of a step and the other's.
    fewer, more = sorted((first[1][1].items(), second[1][1].items()), key=len)
    assert fewer <= more
    assert len(more) - len(fewer) <= 1
    assert first[2] != second[2]


def test_auto_never_mixes_an_optimizer_that_is_not_pytorchs(job):
    job.create(sync={"algorithm": "auto"})
    workers = [job.start(rank, scripts.until_told, kind=scripts.OwnSGD) for rank in range(2)]
    job.coordinator.wait_for(
        "job", lambda state: "OwnSGD may keep" in state["sync"].get("reason", ""), "auto's reason"
    )
    with pytest.raises(AssertionError, match="OwnSGD may keep"):
        job.coordinator.patch("job", sync={"algorithm": "gossip"})
    (job.folder / "stop").touch()
    for worker in workers:
        assert all(is_shared for is_shared, _ in job.result(worker))
