"""Every way to average, created through REST and compared with the double-precision reference."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reference
from support.jobs import mlp, write_blobs
from support.processes import DEVICE, ROOT

pytestmark = pytest.mark.gpu

# Of the largest error in a weight. Rounding in fp32 stays some ten times below it.
TOLERANCE = 1e-5
SGD = {"kind": "sgd", "lr": 0.1, "momentum": 0.8, "weightDecay": 0.05}
ADAMW = {
    "kind": "adamw",
    "lr": 0.03,
    "eps": 1e-4,  # so that rounding cannot flip the step of a gradient near 0
    "weightDecay": 0.1,
    "schedule": {"kind": "cosine", "warmup": 3},
}
SLOWMO = {"kind": "slowmo", "every": 3, "momentum": 0.6, "lr": 0.9}
NESTEROV = {"kind": "nesterov", "every": 1, "momentum": 0.8, "lr": 0.7}
LOCAL = {"kind": "local", "momentum": 0.5, "lr": 0.8}


def custom(*rounds):
    listed = [[{"src": s, "dst": d, "weight": w} for s, d, w in edges] for edges in rounds]
    return {"graph": "custom", "rounds": [{"edges": edges} for edges in listed]}


# Node 0's push-sum weight falls below the floor of 1/2, and node 2 sits a round out.
IRREGULAR = custom(
    [(0, 1, 0.5), (0, 2, 0.3), (1, 2, 0.25)],
    [(1, 0, 0.2)],
    [(2, 0, 0.1), (1, 0, 0.1), (2, 1, 0.4)],
)


def case(workers, topology=None, optimizer=ADAMW, **sync):
    return {"workers": workers, "topology": topology or {}, "optimizer": optimizer, "sync": sync}


def sharing(match, **group):
    return ADAMW | {"overrides": [{"match": match, "group": group}]}


CASES = {
    "alone": case(1),
    "overlapped-3": case(3),
    "overlapped-5": case(5),
    "waiting-3": case(3, staleness=0),
    "waiting-5-sgd": case(5, optimizer=SGD, staleness=0),
    "two-peers": case(5, {"graph": "two-way-exponential", "peers": 2}),
    "bipartite": case(4, {"graph": "bipartite-linear", "peers": 3}, staleness=0),
    "ring": case(4, {"graph": "ring"}),
    "exact": case(5, {"graph": "exact"}),
    "complete": case(3, {"graph": "complete"}),
    "irregular": case(3, IRREGULAR),
    "irregular-waiting": case(3, IRREGULAR, SGD, staleness=0),
    "every": case(3, every=3),
    "every-waiting": case(3, every=2, staleness=0),
    "fragments": case(3, every=4, fragments=4),
    "fragments-irregular": case(3, IRREGULAR, every=5, fragments=3, staleness=0),
    "fragments-slowmo": case(3, every=2, fragments=2, outer=SLOWMO),
    "local": case(3, outer=LOCAL),
    "local-fragments-groups": case(6, every=3, fragments=2, outer=LOCAL, group={"size": 2}),
    "allreduce-3": case(3, algorithm="allreduce"),
    "allreduce-5-sgd": case(5, optimizer=SGD, algorithm="allreduce"),
    "average": case(3, algorithm="average", every=4),
    "slowmo": case(3, outer=SLOWMO),
    "slowmo-irregular": case(3, IRREGULAR, every=2, staleness=0, outer=SLOWMO),
    "slowmo-average": case(3, algorithm="average", outer=SLOWMO),
    "slowmo-alone": case(1, outer=SLOWMO),
    "diloco": case(3, algorithm="average", every=4, outer=NESTEROV),
    "nesterov-gossip": case(4, outer=NESTEROV | {"every": 5}),
    "groups": case(4, group={"size": 2}),
    "groups-strided": case(4, group={"size": 2, "stride": 2}),
    "groups-irregular": case(6, IRREGULAR, group={"size": 2, "stride": 3}, staleness=0),
    "groups-slowmo": case(6, group={"size": 3}, outer=SLOWMO),
    "groups-average": case(4, algorithm="average", every=3, group={"size": 2}),
    "one-group": case(2, group={"size": 2}),
    "own-groups": case(4, None, sharing("fc2.*", size=2, stride=2), algorithm="allreduce"),
    "never-shared": case(3, None, sharing("fc1.bias", size=1), algorithm="allreduce"),
}


@pytest.fixture
def reference_job(small_job, tmp_path):
    """Jobs from one starting model, whose 17 steps wrap around the data and end within a round."""
    random = np.random.default_rng(7)
    shapes = {"fc1.weight": (7, 5), "fc1.bias": (7,), "fc2.weight": (3, 7), "fc2.bias": (3,)}
    start = {
        name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()
    }
    save_file(start, tmp_path / "start.safetensors")
    common = {
        "model": mlp(hidden=7, classes=3) | {"init": str(tmp_path / "start.safetensors")},
        "data": write_blobs(tmp_path, samples=61, features=5, classes=3) | {"shuffle": False},
        "train": {"steps": 17, "batch": 4},
    }
    return lambda name, fields: small_job(name, **common, **fields)


@pytest.fixture
def train(coordinator):
    """Returns the job's result and the path of its model."""

    def run(spec):
        workers = coordinator.launch(spec)
        job = coordinator.wait_for_state(spec["name"], "succeeded")
        assert [worker.wait() for worker in workers] == [0] * len(workers)
        return job["result"], Path(spec["output"]) / "model.safetensors"

    return run


def distance(weights, others):
    assert {name: w.shape for name, w in weights.items()} == {
        name: w.shape for name, w in others.items()
    }
    return max(np.abs(weights[name] - others[name]).max() for name in weights)


@pytest.mark.parametrize("name", CASES)
def test_a_run_matches_the_reference(reference_job, train, name):
    job = reference_job(name, CASES[name])
    result, model = train(job)
    expected = reference.train(job)
    assert distance(load_file(model), expected.weights) < TOLERANCE
    assert result["steps"] == job["train"]["steps"]
    if "overrides" not in job["optimizer"]:
        assert result["disagreement"] == pytest.approx(expected.disagreement, abs=TOLERANCE)


def test_the_tolerance_tells_the_cases_apart(reference_job):
    finals = {
        name: reference.train(reference_job(name, fields)).weights["fc1.weight"]
        for name, fields in CASES.items()
    }
    for a, b in itertools.combinations(CASES, 2):
        assert np.abs(finals[a] - finals[b]).max() > 100 * TOLERANCE, (a, b)


@pytest.mark.parametrize(
    "fields",
    [
        case(3, wire="bf16"),
        case(3, IRREGULAR, wire="bf16", staleness=0),
        case(4, wire="fp16", group={"size": 2}),
    ],
    ids=["bf16", "bf16-irregular", "fp16-groups"],
)
def test_a_coarse_wire_rounds_as_the_reference_does(reference_job, train, fields):
    """A value on the edge between two roundings may go either way, so the bound is relative."""
    job = reference_job("coarse", fields)
    expected = reference.train(job).weights
    unrounded = reference.train(job | {"sync": job["sync"] | {"wire": "fp32"}}).weights
    assert distance(load_file(train(job)[1]), expected) < distance(unrounded, expected) / 4


def test_eight_bits_stay_within_their_rounding_of_the_reference(reference_job, train):
    """The reference cannot know the dither. Its noise is a level at most, and sums are kept."""
    job = reference_job("int8", case(4, every=2, fragments=2, optimizer=SGD, wire="int8"))
    exact = reference.train(job | {"sync": job["sync"] | {"wire": "fp32"}}).weights
    unmixed = reference.train(job | {"sync": {"every": 100}}).weights
    error = distance(load_file(train(job)[1]), exact)
    assert 10 * TOLERANCE < error < min(distance(unmixed, exact) / 10, 1 / 127)


@pytest.mark.parametrize(
    "name", ["alone", "overlapped-3", "overlapped-5", "allreduce-5-sgd", "groups-slowmo"]
)
def test_two_runs_give_identical_bits(small_job, train, name):
    (first, first_model), (second, second_model) = (
        train(small_job(attempt, steps=40, **CASES[name])) for attempt in ("first", "second")
    )
    assert first_model.read_bytes() == second_model.read_bytes()
    assert (first.pop("model"), second.pop("model")) == (str(first_model), str(second_model))
    assert first == second


def test_the_order_of_joining_changes_no_bit(coordinator, small_job, tmp_path):
    """The products are large enough for OpenBLAS to share them out among threads."""
    data = write_blobs(tmp_path / "wide", features=784)
    models = []
    for name, ranks in (("up", (0, 1)), ("down", (1, 0))):
        spec = small_job(name, steps=20, data=data, model=mlp(hidden=256))
        coordinator.create(spec | {"train": {"steps": 20, "batch": 64}})
        for rank in ranks:
            coordinator.start_worker(name, rank).wait_for_log("trains on")
        coordinator.wait_for_state(name, "succeeded")
        models.append((tmp_path / name / "model.safetensors").read_bytes())
    assert models[0] == models[1]


@pytest.mark.parametrize(
    "fields",
    [
        case(4, staleness=4),
        case(3, IRREGULAR, staleness=8, wire="bf16", outer=SLOWMO),
        case(4, staleness=6, every=2, fragments=2, wire="int8", group={"size": 2}),
    ],
    ids=["exponential", "irregular-slowmo", "groups-fragments"],
)
def test_workers_that_run_ahead_still_converge(small_job, train, fields):
    result, _ = train(small_job(steps=300, **fields))
    assert result["steps"] == 300
    assert result["accuracy"] > 0.9 and result["disagreement"] < 0.05


@pytest.mark.parametrize(
    "sync",
    [
        {"staleness": 0, "wire": "bf16"},
        {"staleness": 4, "wire": "fp16"},
        {"algorithm": "allreduce"},
        {"algorithm": "average", "every": 8},
        {"group": {"size": 2}, "outer": {"kind": "slowmo", "every": 12}},
        {"algorithm": "average", "every": 10, "outer": {"kind": "nesterov"}},
    ],
    ids=["waiting", "running-ahead", "allreduce", "average", "groups-slowmo", "diloco"],
)
def test_each_algorithm_trains_the_demo(train, tmp_path, sync):
    job = json.loads((ROOT / "examples/fashion.json").read_text())
    # A worker that falls behind then skips steps, and how many is up to the machine.
    job["train"]["steps"] = 240 if sync.get("staleness", 1) > 1 else 120
    result, _ = train(job | {"sync": sync, "device": DEVICE, "output": str(tmp_path / "demo")})
    assert result["accuracy"] > 0.75
