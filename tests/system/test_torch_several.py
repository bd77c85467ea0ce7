"""A job with several optimizers."""

import pytest

from support import binding
from support.jobs import COUNTING_TCP
from support.processes import TIMEOUT

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_several_workers")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Detected call of")]
job = torch_jobs.job

ALLREDUCE = {"sync": {"algorithm": "allreduce"}}
# Wide enough for several buckets of gradients.
WIDE = 640


def assert_equal(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def assert_like_one_process(results, alone, tolerance=2e-5):
    assert_equal(*results)
    for part in ("weights", "rates"):
        torch.testing.assert_close(results[0][part], alone[part], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        # Muon orthogonalizes in bf16.
        ({"first": getattr(torch.optim, "Muon", torch.optim.NAdam)}, 1e-3),
        ({"first": torch.optim.SGD, "width": WIDE, "overlaps": True}, 2e-5),
        ({"has_steps": False}, 2e-5),
        ({"scales": True}, 2e-5),
    ],
)
def test_optimizers_that_share_a_backward_pass_match_one_process(job, options, tolerance):
    results = job.run(scripts.one_backward, fields=ALLREDUCE | COUNTING_TCP, **options)
    assert_like_one_process(results, scripts.one_backward([0, 1], **options), tolerance)


@pytest.mark.parametrize(
    ("fields", "width"), [(ALLREDUCE, WIDE), ({"sync": {"group": {"size": 2}}}, 8)]
)
def test_a_gan_matches_one_process(job, fields, width):
    results = job.run(scripts.gan, fields=fields, width=width)
    assert_like_one_process(results, scripts.gan([0, 1], width=width))


def test_on_a_wire_that_rounds_a_gan_is_closer_to_one_process_than_either_half_is(job):
    first, second = job.run(
        scripts.gan, fields={"sync": {"algorithm": "allreduce", "wire": "int8"}}, width=200
    )
    assert_equal(first, second)
    whole, half = (scripts.gan(ranks, width=200)["weights"] for ranks in ([0, 1], [0]))
    for name in ("generator.weight", "critic.0.weight"):
        error = (first["weights"][name] - whole[name]).norm()
        assert 0 < error < 0.05 * (half[name] - whole[name]).norm()


def test_a_resumed_gan_equals_the_unbroken_one_and_takes_a_changed_option(job):
    # No gradient is left over from before step 7.
    fields = {"output": str(job.folder / "out"), "checkpoint": {"every": 7}}
    whole = job.run(scripts.gan, fields=fields)
    assert_equal(job.run(scripts.gan, fields=fields), whole)
    changed = job.run(scripts.gan, fields=fields, decay=0.5)[0]
    assert (changed["decay"], changed["rates"]) == (0.5, whole[0]["rates"])


def test_a_loss_between_two_optimizers_leaves_the_survivor_and_the_newcomer_equal(job):
    job.create(minWorkers=2, **ALLREDUCE)
    survivor = job.start(0, scripts.gan, steps=14)
    job.start(1, scripts.gan, steps=14, dies_at=5).join(TIMEOUT)
    newcomer = job.result(job.start(1, scripts.gan, steps=14))
    assert_equal(newcomer, job.result(survivor))
    # Neither the step that was repeated nor the warm-up has moved the scheduler.
    assert newcomer["rates"][0] == pytest.approx(0.01 * 0.9**14)


def test_a_worker_that_ends_a_step_early_or_has_finished_follows_every_optimizer(job):
    assert_equal(*job.run(scripts.gan, fields=ALLREDUCE, looks_at=2, quits_at=4))


@pytest.mark.parametrize(("how", "words"), [("by rank", "same order"), ("kept", "rt.convert")])
def test_a_step_that_would_part_the_replicas_is_refused(job, how, words):
    assert any(words in said for said in job.run(scripts.misstep, fields=ALLREDUCE, how=how))


def test_an_optimizer_whose_every_update_comes_after_the_steps_end_is_refused(job):
    (said,) = job.run(scripts.away_between_optimizers, workers=1)
    assert "optimizer 1 keeps stepping after run.away()" in said


@pytest.mark.parametrize("told_of", [1, 3])
def test_under_stream_every_optimizers_updates_count_once(job, told_of):
    sync = {"algorithm": "stream", "every": 1, "staleness": 0, "outer": {"momentum": 0.5}}
    for weights, rates in job.run(
        scripts.constant_gradients, fields={"sync": sync}, told_of=told_of
    ):
        # 40 steps at a mean gradient of 2, less half a step that the momentum still holds.
        assert weights == pytest.approx([39.5 * 2 * 0.01] * 3, rel=0.002)
        assert rates == [0.01] * 3
