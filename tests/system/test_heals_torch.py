"""Heals in the background, of PyTorch workers and on the CUDA backend's stand-in."""

import json

import pytest

from support import binding
from support.processes import BUILD, wait_until
from support.scripted import held, release, trace

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_heal_workers")

job = torch_jobs.job

TRAINED_STEPS = 20
OWN_STEPS = 12


def replace_last(job, ranks, wrapped):
    """Returns what rank 0, the last but one and the last one's replacement have reported."""
    workers = [job.start(rank, scripts.until_told, wrapped=wrapped) for rank in range(ranks)]
    job.wait_for_more_steps(ranks - 1, TRAINED_STEPS)
    workers.pop().kill()
    wait_until(lambda: job.coordinator.lost_ranks(job.name), "the loss")
    workers.append(job.start(ranks - 1, scripts.until_told, wrapped=wrapped, stop_after=OWN_STEPS))
    return [job.result(worker) for worker in workers]


def assert_same_bits(newcomer, other):
    # The first step is only a rehearsal.
    steps = sorted(newcomer["bits"])[1:-1]
    assert len(steps) >= OWN_STEPS - 2
    assert [newcomer["bits"][step] for step in steps] == [other["bits"][step] for step in steps]


@pytest.mark.gpu
@pytest.mark.parametrize("wrapped", [False, True], ids=["fused", "wrapped"])
@pytest.mark.parametrize("algorithm", ["gossip", "allreduce", "stream"])
def test_a_newcomer_gets_the_whole_state_while_the_other_trains(job, algorithm, wrapped):
    job.create(sync={"algorithm": algorithm})
    donor, newcomer = replace_last(job, 2, wrapped)

    heals = [event["message"] for event in job.coordinator.events(job.name, "heal")]
    assert heals == ["rank 1 heals from rank 0 while they train"]
    start = newcomer["start"]
    assert start["made_by"] == job.started[0].pid
    assert start["frozen"] == donor["start"]["frozen"]
    assert min(*start["updates"], start["batches_tracked"]) >= TRAINED_STEPS
    assert len(start["moments"]) == 12 and all(squares.all() for squares in start["moments"][1::2])
    # A single row that had not come would be as far away as its own start is.
    own_distance = (newcomer["own_weights"] - donor["end"]).norm(dim=1)
    assert ((start["weights"] - donor["end"]).norm(dim=1) < own_distance / 4).all()
    assert torch.equal(newcomer["end"], donor["end"])
    if algorithm == "allreduce":
        assert_same_bits(newcomer, donor)


@pytest.mark.gpu
def test_a_healed_group_shares_one_state_of_a_wrapped_optimizer(job):
    job.create(workers=4, sync={"algorithm": "gossip", "group": {"size": 2}})
    *_, mate, newcomer = replace_last(job, 4, wrapped=True)
    assert "while they train" in job.coordinator.events(job.name, "heal")[0]["message"]
    assert_same_bits(newcomer, mate)


@pytest.mark.parametrize("algorithm", ["allreduce", "stream"])
def test_a_newcomer_heals_on_the_cuda_backend(scripted_job, monkeypatch, algorithm):
    monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(BUILD / "tests/standin/librumor-cuda.so"))
    adamw = json.dumps({"kind": "adamw", "lr": 0.01})
    words = ("size=131072", "frozen=65536", f"optimizer={adamw}")
    job = scripted_job(3, *words, device="cuda", sync={"algorithm": algorithm}).start_rest()
    job.mixes()
    job.kill(2)
    job.mixes()
    newcomer = held(job.start(2, "base=1", "step=1"), "step=1")
    (healed,) = trace(newcomer)
    assert "rank 2 heals from ranks 0, 1 while they train" in job.events("heal")[-1]["message"]
    if algorithm == "allreduce":
        survivor = job.workers[0]
        wait_until(lambda: trace(survivor)[-1]["step"] == healed["step"], "the survivor's step")
        assert healed["bits"] == trace(survivor)[-1]["bits"]
    release(newcomer)
    job.mixes()
    job.finish()
