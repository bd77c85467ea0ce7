"""`stream` on real processes: against its reference, on the CUDA stand-in, and through faults."""

import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reference_stream
from support.cluster import SHORT_LEASE
from support.jobs import mlp, write_blobs
from support.processes import BUILD, DEVICE
from support.scripted import held, release, trace

pytestmark = pytest.mark.gpu

TOLERANCE = 1e-5
ADAMW = {"kind": "adamw", "lr": 0.03, "eps": 1e-4, "weightDecay": 0.1}
STREAM = {"algorithm": "stream", "every": 3}
GROUPS = STREAM | {"group": {"size": 2}}


def exact(**sync):
    outer = {"momentum": 0.4, "lr": 0.8}
    return STREAM | {"staleness": 1, "wire": "fp32", "outer": outer} | sync


@pytest.fixture
def reference_job(small_job, tmp_path):
    """Its first weight spans two chunks, and its 17 steps end within a round."""
    random = np.random.default_rng(7)
    shapes = {"fc1.weight": (70, 75), "fc1.bias": (70,), "fc2.weight": (3, 70), "fc2.bias": (3,)}
    start = {name: random.normal(0, 0.05, size).astype(np.float32) for name, size in shapes.items()}
    save_file(start, tmp_path / "start.safetensors")
    return lambda workers, sync: small_job(
        workers=workers,
        sync=sync,
        optimizer=ADAMW | {"lr": 0.001},
        model=mlp(hidden=70, classes=3) | {"init": str(tmp_path / "start.safetensors")},
        data=write_blobs(tmp_path, samples=61, features=75, classes=3) | {"shuffle": False},
        train={"steps": 17, "batch": 4},
    )


@pytest.fixture
def train(run_job):
    def run(spec):
        run_job(spec)
        return load_file(f"{spec['output']}/model.safetensors")

    return run


def gaps(weights, others):
    return np.concatenate([np.abs(weights[name] - others[name]).ravel() for name in weights])


@pytest.mark.parametrize(
    ("workers", "sync"),
    [
        (3, exact()),
        (3, exact(every=2, staleness=0)),
        (2, exact(every=1)),
        (4, exact(group={"size": 2, "stride": 2})),
    ],
    ids=["overlapped", "waiting", "whole-model", "groups"],
)
def test_a_run_matches_the_reference(reference_job, train, workers, sync):
    job = reference_job(workers, sync)
    expected = reference_stream.train(job)
    assert gaps(train(job), expected).max() < TOLERANCE
    for change in ({"staleness": 1 - sync["staleness"]}, {"every": 4}):
        other = reference_stream.train(job | {"sync": sync | change})
        assert gaps(other, expected).max() > 10 * TOLERANCE


@pytest.mark.parametrize("wire", ["int4", "int8"])
def test_a_coded_wire_rounds_as_the_reference_does(reference_job, train, wire):
    """A value on the edge between two codes may go either way, so the bound is relative."""
    job = reference_job(3, exact(wire=wire))
    expected = reference_stream.train(job)
    unrounded = reference_stream.train(job | {"sync": exact()})
    assert np.median(gaps(train(job), expected)) < np.median(gaps(unrounded, expected)) / 4


def sharded():
    model = mlp(hidden=70)
    model["ops"][0]["parallel"] = "model"
    return {"model": model, "grid": {"axes": ["data", "model"], "dims": [2, 2]}}


@pytest.mark.parametrize(
    "fields",
    [{"sync": STREAM}, {"sync": GROUPS}, {"sync": STREAM, **sharded()}],
    ids=["plain", "groups", "sharded"],
)
def test_the_defaults_train(run_job, small_job, fields):
    result = run_job(small_job(workers=4, steps=200, **fields))["result"]
    assert result["steps"] == 200
    assert result["accuracy"] > 0.9 and result["disagreement"] < 0.05


@pytest.fixture
def cuda(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(BUILD / "tests/standin/librumor-cuda.so"))


def test_both_backends_give_one_model(small_job, train, cuda):
    sync = exact(group={"size": 2})
    models = [
        train(small_job(name=device, workers=4, steps=8, device=device, sync=sync))
        for device in ("cpu", "cuda")
    ]
    assert gaps(*models).max() < 1e-4


def test_the_defaults_mix_on_a_gpu(scripted_job, cuda):
    job = scripted_job(2, "size=5000", "steps=30", sync=STREAM | {"every": 2}, device="cuda")
    final = job.start_rest().succeeds()
    assert final["round"] > 0 and final["loss"] < 0.1


@pytest.mark.parametrize("sync", [STREAM, GROUPS], ids=["plain", "groups"])
def test_an_owner_is_lost_and_replaced(scripted_job, sync):
    job = scripted_job(4, "size=20000", sync=sync)
    job.start_rest().mixes(rounds=20)
    job.kill(0)
    job.mixes([1, 2, 3] if sync is STREAM else [2, 3])
    newcomer = job.start(0)
    job.mixes()
    assert job.finish()["loss"] < 1e-3
    assert trace(newcomer)[0]["step"] >= 60 and trace(newcomer)[0]["loss"] < 0.01


def test_the_others_go_on_while_one_is_late(scripted_job):
    job = scripted_job(3, "size=20000", sync=STREAM | {"wire": "int8"})
    late = job.start(0, "step=20")
    others = [job.start(rank, "step=30") for rank in (1, 2)]
    held(late, "step=20")
    for worker in others:
        held(worker, "step=30")
    release(late, *others)
    job.mixes(rounds=20)
    assert job.finish()["loss"] < 1e-3
    assert job.lost_ranks() == []


def test_a_frozen_owner_is_dropped_and_comes_back(scripted_job):
    job = scripted_job(3, "size=20000", sync=STREAM, timeouts=SHORT_LEASE)
    job.start_rest().mixes()
    job.workers[1].freeze()
    job.mixes([0, 2], rounds=20)
    job.workers[1].thaw()
    job.mixes()
    assert job.finish()["loss"] < 1e-3
    assert 1 in job.lost_ranks()


def test_a_job_grows_stops_and_resumes(scripted_job, coordinator, tmp_path):
    saving = {"sync": STREAM, "output": str(tmp_path / "out"), "checkpoint": {"every": 20}}
    job = scripted_job(2, "size=20000", **saving)
    job.start_rest().mixes(rounds=20)
    coordinator.patch("job", workers=3)
    job.start(2)
    job.mixes(rounds=10)
    job.kill(0, 1, 2)
    for rank in range(3):
        job.start(rank)
    job.mixes()
    assert job.finish()["loss"] < 1e-3
    for worker in job.workers.values():
        assert trace(worker)[0]["step"] >= 60 and trace(worker)[0]["loss"] < 0.01


@pytest.mark.parametrize("value", ["nan", "1e9"])
def test_bad_weights_are_healed_and_never_spread(scripted_job, value):
    job = scripted_job(3, "size=20000", sync=STREAM)
    job.start(1, "spoil=30", f"value={value}")
    job.start_rest().await_events("heal")
    job.mixes(rounds=20)
    assert job.finish()["loss"] < 1e-3
    for rank in (0, 2):
        assert all(0 <= line["loss"] <= 1 for line in trace(job.workers[rank]))


def test_buffers_follow_the_first_node(coordinator, processes):
    steps = 320
    sync = STREAM | {"every": 1, "staleness": 1}
    coordinator.create({"name": "job", "workers": 3, "device": DEVICE, "sync": sync})
    seat = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
    workers = [
        processes.start([BUILD / "tests/system/buffered_loop", steps], env=seat | {"RUMOR_RANK": r})
        for r in range(3)
    ]
    assert [worker.wait() for worker in workers] == [0] * 3
    for lines in map(trace, workers):
        assert [line["counter"] for line in lines] == list(range(steps + 1))
        assert (lines[-2]["owner"], lines[-2]["table"]) == (2**60 + 1, zlib.crc32(bytes(150_001)))
