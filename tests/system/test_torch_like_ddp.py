"""A script gets what DDP would give it."""

import os
import signal
from collections import Counter

import pytest

from support import binding
from support.processes import DEVICE, TIMEOUT

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_ddp_workers")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.gpu
job = torch_jobs.job

ALLREDUCE = {"sync": {"algorithm": "allreduce"}}


def saving(job, every):
    return {"output": str(job.folder / "out"), "checkpoint": {"every": every}}


def assert_equal(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def assert_no_draw_repeats(*runs):
    draws = Counter(draw for run in runs for step in run["draws"].values() for draw in step)
    assert max(draws.values()) == 1


def test_every_weight_and_buffer_stays_in_step_and_the_model_file_loads_strictly(job):
    fields = ALLREDUCE | saving(job, 100)
    first, second = job.run(scripts.odd_model, 2, fields, steps=12, is_compiled=True)
    for part in ("buffers", "weights", "final"):
        assert_equal(first[part], second[part])
    for name, buffer in first["buffers"][11].items():
        assert not torch.equal(buffer, first["buffers"][0][name]), name
    assert first["cache"] == 13
    assert_no_draw_repeats(first, second)

    model = scripts.Odd()
    model.rows, model.counter.late = torch.zeros(3, 2), torch.zeros(2)
    model.load_state_dict(safetensors.load_file(job.folder / "out/model.safetensors"), strict=True)
    assert_equal(scripts.snapshot(model.state_dict().items()), first["final"])


@pytest.mark.parametrize("sync", [{}, ALLREDUCE])
def test_a_resumed_run_equals_the_unbroken_one_and_added_workers_draw_their_own(job, sync):
    fields = sync | saving(job, 8)
    whole = job.run(scripts.odd_model, fields=fields, steps=14)
    assert_equal(whole[0]["final_buffers"], whole[1]["final_buffers"])
    for unbroken, resumed in zip(
        whole, job.run(scripts.odd_model, 2, fields, steps=14), strict=True
    ):
        assert resumed["draws"] == {step: unbroken["draws"][step] for step in range(8, 14)}
        assert resumed["updates"] == [14, 14]
        assert_equal(resumed["final"], unbroken["final"])
    grown = job.run(scripts.odd_model, 4, fields, steps=14)
    assert_no_draw_repeats(*whole, *grown[2:])


def test_a_heal_carries_the_whole_state_dict_and_every_optimizer(job):
    job.create(minWorkers=2, **ALLREDUCE)
    survivor = job.start(0, scripts.odd_model, steps=40)
    job.start(1, scripts.odd_model, steps=40, dies_at=10).join(TIMEOUT)
    # It has worked out another rate, which is neither refused nor applied.
    newcomer = job.result(job.start(1, scripts.odd_model, steps=40, rate=0.5))
    survivor = job.result(survivor)
    assert min(newcomer["draws"]) >= 10
    assert min(newcomer["updates"]) >= 40
    calls = newcomer["final"]["counter._extra_state"]
    assert calls >= 40
    assert newcomer["final"]["counter.hooked"] == 2 * calls
    assert newcomer["final"]["counter.late"].tolist() == [calls, calls]
    assert_equal(newcomer["weights"], survivor["weights"])
    assert_no_draw_repeats(survivor, newcomer)
    # Nor does it replay the start of its predecessor, whose seed it has.
    start = scripts.random.Random(1)
    replay = {start.random() for _ in range(40)}
    assert not replay & {step[1] for step in newcomer["draws"].values()}


def test_one_bad_batch_spoils_no_batchnorm(job):
    assert max(job.run(scripts.bad_batch)) < 1


def test_every_scheduler_follows_jumps(job):
    ranks = job.run(scripts.every_scheduler, fields={"sync": {"staleness": 8}})
    assert min(map(len, ranks)) < scripts.SCHEDULED_STEPS
    for name, make in scripts.SCHEDULERS.items():
        right = scripts.plain_rates(make)
        for rates in ranks:
            assert [each[name] for each in rates.values()] == [right[step] for step in rates], name
    assert {each["once"] for rates in ranks for each in rates.values()} == {0.1, 0.05}


@pytest.mark.parametrize("every", [2, 4])
def test_a_scheduler_that_is_not_stepped_at_every_step_does_not_run_ahead(job, every):
    ranks = job.run(scripts.accumulating, fields={"sync": {"staleness": 4}}, every=every)
    assert min(steps for steps, _ in ranks) < scripts.SCHEDULED_STEPS
    assert [position for _, position in ranks] == [steps // every for steps, _ in ranks]


def test_a_wrapped_optimizer_gets_sparse_gradients(job):
    model, optimizer = scripts.make_embedding()
    start = model.weight.detach().clone()
    for step in range(5):
        rows = [row for replica in range(2) for row in scripts.sparse_rows(step, replica)]
        (model(torch.tensor(rows)).square().sum() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weight in job.run(scripts.sparse_embedding, fields=ALLREDUCE):
        torch.testing.assert_close(weight, model.weight.detach())
    mixed = job.run(scripts.sparse_embedding)[0]
    assert torch.equal((mixed - start).abs() > 1e-3, model.weight != start)


@pytest.mark.parametrize(
    ("kind", "remedy"),
    [(scripts.MasterSGD, "allreduce"), (scripts.ProjectedSGD, "add_safe_globals([Projector])")],
)
def test_an_optimizer_that_would_go_wrong_is_refused_and_works_as_it_is_told(job, kind, remedy):
    for step, refusal in job.run(scripts.wrapped, kind=kind):
        assert step <= 2
        assert remedy in refusal
    assert remedy in job.coordinator.wait_for_state(job.name, "failed")["reason"]

    options = {"kind": kind, "allowed": [scripts.Projector], "fields": ALLREDUCE | saving(job, 12)}
    assert_equal(job.run(scripts.wrapped, **options), job.run(scripts.wrapped, **options))


def test_an_average_of_the_weights_in_torchs_own_optimizer_is_no_copy(job):
    assert_equal(*job.run(scripts.wrapped, kind=torch.optim.ASGD))


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("thaw", "was frozen"),
        ("stranger", "join() was not given"),
        ("masters", "its own copy"),
    ],
)
def test_a_parameter_that_cannot_be_kept_in_step_is_refused(job, how, words):
    for refusal in job.run(scripts.second_optimizer, fields=ALLREDUCE, how=how):
        assert words in refusal


@pytest.mark.parametrize("how", ["one seed", "one loader"])
def test_the_same_batches_on_all_workers_fail_the_job(job, how):
    for failure in job.run(scripts.own_batches, how=how):
        assert "same" in failure
    job.coordinator.wait_for_state(job.name, "failed")


@pytest.mark.parametrize("how", ["own seeds", "own targets"])
def test_a_script_finds_torchruns_variables_and_trains_on_its_own_batches(job, how):
    if how == "own targets" and DEVICE != "cpu":
        pytest.skip("on a GPU, equal inputs count as equal batches")
    job.create()
    workers = [job.start(rank, scripts.own_batches, how=how) for rank in range(2)]
    for rank in (0, 1, 0):
        job.wait_for_more_steps(rank)
    (job.folder / "stop").touch()
    variables = [job.result(worker) for worker in workers]
    assert [(each[0], each[1], each[3]) for each in variables] == [(0, 2, 2), (1, 2, 2)]
    assert DEVICE != "cpu" or {each[2] for each in variables} == {0, 1}


def test_no_sample_repeats_after_a_shrink_or_a_resume_with_other_sizes(job):
    fields = ALLREDUCE | saving(job, 30)
    job.create(workers=3, **fields)
    workers = [job.start(rank, scripts.samples_read, batch=4, steps=100) for rank in range(3)]
    job.wait_for_file("holding")
    job.coordinator.patch("job", workers=2)
    (job.folder / "go").touch()
    first = [job.result(worker) for worker in workers]
    assert (first[0][0][0], first[0][89][0]) == (3, 2)
    # The checkpoints are those of steps 90 and 120.
    second = job.run(scripts.samples_read, 3, fields, batch=2, steps=125)
    third = job.run(scripts.samples_read, 1, fields, batch=2, steps=140)
    read = Counter(
        sample
        for ranks, end in ((first, 90), (second, 120), (third, 140))
        for rank in ranks
        for step, (_, rows) in rank.items()
        for sample in rows
        if step < end
    )
    assert max(read.values()) == 1
    # Nor has any been left out.
    order = scripts.rt.batches.Order(0)
    whole = order.indices(scripts.rt.batches.Position(0, 0, 0, 1), scripts.SAMPLES, len(read), True)
    assert read.keys() == set(whole.tolist())


@pytest.mark.parametrize("how", ["raises", "goes on", "trips"])
def test_an_exception_or_sigterm_to_the_process_group_saves_and_says_where(job, how):
    fields = saving(job, 100)
    job.create(workers=1, **fields)
    worker = job.start(0, scripts.ends_abruptly, how=how)
    if how != "raises":
        job.wait_for_file("holding")
        os.killpg(worker.pid, signal.SIGTERM)
    worker.join(TIMEOUT)
    assert worker.exitcode == 1
    said = (job.folder / "stderr").read_text()
    assert fields["output"] in said
    assert ("ZeroDivisionError" if how == "raises" else "stopped on request") in said
    assert ("Traceback" in said) == (how == "raises")
    assert job.run(scripts.ends_abruptly, 1, fields, how=how) == [(6, 6, 0.5**6)]
