"""Model and pipeline parallelism: any grid trains as one rank does, and that as PyTorch does."""

import copy
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.processes import DEVICE, ROOT

pytestmark = pytest.mark.gpu

FEATURES, OUTPUTS, BATCH, STEPS = 5, 4, 11, 6
SGD = {"kind": "sgd", "lr": 0.05, "momentum": 0.9}
# One of each pair of policies, with a residual connection that skips a stage.
THREE_STAGES = [
    {"name": "fc1", "kind": "linear", "inputs": ["x"], "features": 8, "stage": 0},
    {"name": "fc2", "kind": "linear", "inputs": ["fc1"], "features": 7, "parallel": "model"},
    {"name": "act", "kind": "gelu", "inputs": ["fc2"], "stage": 1},
    {"name": "fc3", "kind": "linear", "inputs": ["act"], "features": 8, "parallel": "model"},
    {"name": "skip", "kind": "add", "inputs": ["fc3", "fc1"], "parallel": "data", "stage": 2},
    {"name": "norm", "kind": "layernorm", "inputs": ["skip"]},
    {"name": "out", "kind": "linear", "inputs": ["norm"], "features": OUTPUTS},
    {"name": "loss", "kind": "cross-entropy", "inputs": ["out", "y"]},
]


def random_ops(seed, stages, loss):
    """Every kind of operator, with branches, in random places and declared in random order."""
    draw = random.Random(seed)
    ops, widths, unread = [], {"x": FEATURES}, []

    def add(kind, inputs, stage, features=None):
        op = {"name": f"{kind}{len(ops)}", "kind": kind, "inputs": inputs, "stage": stage}
        if kind != "layernorm":
            op["parallel"] = draw.choice(["data", "model"])
        if features:
            op["features"] = features
        ops.append(op)
        widths[op["name"]] = features or widths[inputs[0]]
        unread[:] = [name for name in unread if name not in inputs] + [op["name"]]
        return op["name"]

    kinds = ["linear", "linear", "add", "add", "relu", "tanh", "gelu", "layernorm"]
    draw.shuffle(kinds)
    for place, kind in enumerate(["linear", *kinds]):
        stage = place * stages // (len(kinds) + 1)
        fitting = [name for name in widths if kind != "layernorm" or widths[name] > 2]
        first = draw.choice([fitting[-1], draw.choice(fitting)])
        alike = [name for name in widths if widths[name] == widths[first]]
        inputs = [first, draw.choice(alike)] if kind == "add" else [first]
        add(kind, inputs, stage, draw.choice([2, FEATURES, 7]) if kind == "linear" else None)
    total, *others = [add("linear", [name], stages - 1, OUTPUTS) for name in list(unread)]
    for other in others:
        total = add("add", [total, other], stages - 1)
    ops.append({"name": "loss", "kind": loss, "inputs": [total, "y"]})
    draw.shuffle(ops)
    return ops


class Study:
    """One model and data set, trained on different grids and by PyTorch."""

    def __init__(self, folder, run_job, ops, samples=29):
        self.folder, self.run_job, self.ops = folder, run_job, ops
        self.runs = itertools.count()
        numbers = np.random.default_rng(0)
        self.x = numbers.normal(size=(samples, FEATURES)).astype(np.float32)
        if any(op["kind"] == "cross-entropy" for op in ops):
            self.y = numbers.integers(OUTPUTS, size=samples)
        else:
            self.y = numbers.normal(size=(samples, OUTPUTS)).astype(np.float32)

    def spec(self, pipe, model, optimizer, init=None, **train):
        files = {name: str(self.folder / f"{name}.npy") for name in "xy"}
        np.save(files["x"], self.x)
        np.save(files["y"], self.y)
        ops = copy.deepcopy(self.ops)
        for op in ops:
            if "stage" in op:
                op["stage"] = min(op["stage"], pipe - 1)
        name = f"run{next(self.runs)}"
        spec = {
            "name": name,
            "workers": pipe * model,
            "device": DEVICE,
            "grid": {"axes": ["pipe", "data", "model"], "dims": [pipe, 1, model]},
            "optimizer": optimizer,
            "model": {"ops": ops, "order": "depth-first" if model == 2 else "topological"},
            "data": {"train": files, "shuffle": False},
            "train": {"steps": STEPS, "batch": BATCH, **train},
            "output": str(self.folder / name),
        }
        if init:
            spec["model"]["init"] = str(self.folder / f"{name}.safetensors")
            save_file(init, spec["model"]["init"])
        return spec

    def run(self, spec):
        self.result = self.run_job(spec)["result"]
        return load_file(Path(spec["output"]) / "model.safetensors")

    def train(self, *arguments, **options):
        return self.run(self.spec(*arguments, **options))

    def initial_weights(self, pipe=1, model=1):
        return self.train(pipe, model, {"kind": "sgd", "lr": 0}, steps=1)

    def train_in_pytorch(self, initial, clip_norm=None, skip=None):
        """SGD in double precision. Returns the weights, and their loss on all the data."""
        torch = pytest.importorskip("torch")
        weights = {k: torch.tensor(v).double().requires_grad_() for k, v in initial.items()}
        optimizer = torch.optim.SGD(weights.values(), lr=SGD["lr"], momentum=SGD["momentum"])
        for step in range(STEPS):
            if step == skip:
                continue
            optimizer.zero_grad()
            samples = np.arange(step * BATCH, (step + 1) * BATCH) % len(self.x)
            self.loss_in_pytorch(torch, weights, samples).backward()
            if clip_norm:
                assert torch.nn.utils.clip_grad_norm_(weights.values(), clip_norm) > clip_norm
            optimizer.step()
        loss = self.loss_in_pytorch(torch, weights, np.arange(len(self.x))).item()
        return {name: weight.detach().numpy() for name, weight in weights.items()}, loss

    def loss_in_pytorch(self, torch, weights, samples):
        functional = torch.nn.functional
        functions = {
            "linear": functional.linear,
            "relu": functional.relu,
            "tanh": torch.tanh,
            "gelu": functional.gelu,
            "add": torch.add,
            "layernorm": lambda x, *affine: functional.layer_norm(x, x.shape[1:], *affine),
            "cross-entropy": functional.cross_entropy,
            "mse": lambda x, target: functional.mse_loss(x, target.double()),
        }
        ops = {op["name"]: op for op in self.ops}
        values = {"x": torch.tensor(self.x[samples]).double(), "y": torch.tensor(self.y[samples])}

        def value(name):
            if name not in values:
                own = [weights[k] for k in (f"{name}.weight", f"{name}.bias") if k in weights]
                values[name] = functions[ops[name]["kind"]](*map(value, ops[name]["inputs"]), *own)
            return values[name]

        return sum(value(name) for name in ops if ops[name]["kind"] in ("cross-entropy", "mse"))


@pytest.fixture
def study(tmp_path, run_job):
    return lambda ops, **options: Study(tmp_path, run_job, ops, **options)


def assert_alike(got, wanted, tolerance=2e-5):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert got[name].shape == wanted[name].shape
        np.testing.assert_allclose(got[name], wanted[name], tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize(("pipe", "model"), list(itertools.product([1, 2, 3], repeat=2)))
def test_random_models_match_one_rank_and_pytorch(study, pipe, model):
    seed = 3 * pipe + model
    case = study(random_ops(seed, pipe, "mse" if seed % 3 == 0 else "cross-entropy"))
    alone = case.train(1, 1, SGD)
    score = case.result
    assert_alike(case.train(pipe, model, SGD, microBatches=1 + seed % 5), alone)
    assert case.result["loss"] == pytest.approx(score["loss"], rel=1e-4)
    assert case.result["accuracy"] == score["accuracy"]

    weights, loss = case.train_in_pytorch(case.initial_weights())
    assert_alike(alone, weights)
    assert score["loss"] == pytest.approx(loss, rel=1e-4)


def test_losses_in_different_stages_add_up(study):
    ops = [
        {"name": "code", "kind": "linear", "inputs": ["x"], "features": 2, "parallel": "model"},
        {"name": "copy", "kind": "linear", "inputs": ["code"], "features": FEATURES},
        {"name": "restores", "kind": "mse", "inputs": ["copy", "x"]},
        {"name": "a", "kind": "linear", "inputs": ["code"], "features": OUTPUTS, "stage": 1},
        {"name": "b", "kind": "linear", "inputs": ["x"], "features": OUTPUTS, "stage": 1},
        {"name": "agrees", "kind": "mse", "inputs": ["a", "b"]},
        {"name": "alone", "kind": "cross-entropy", "inputs": ["a", "y"], "stage": 2},
    ]
    case = study(ops)
    weights, loss = case.train_in_pytorch(case.initial_weights())
    # One rank has no features of `code`, and the last stage has no weights at all.
    assert_alike(case.train(3, 3, SGD, microBatches=4), weights)
    assert case.result["loss"] == pytest.approx(loss, rel=1e-4)


def test_initial_weights_are_pytorch_s_on_any_grid(study):
    case = study(THREE_STAGES)
    weights = case.initial_weights()
    assert_alike(case.initial_weights(2, 3), weights, tolerance=0)
    assert (weights["norm.weight"] == 1).all()
    assert (weights["norm.bias"] == 0).all()
    scaled = weights["fc2.weight"] * np.sqrt(8)
    assert -1 <= scaled.min() < -0.8 < 0.8 < scaled.max() <= 1
    other = case.train(1, 1, {"kind": "sgd", "lr": 0}, steps=1, seed=1)
    assert (other["fc2.weight"] != weights["fc2.weight"]).all()


def test_clipping_takes_the_norm_of_the_whole_model(study):
    case = study(THREE_STAGES)
    weights, _ = case.train_in_pytorch(case.initial_weights(), clip_norm=0.2)
    assert_alike(case.train(2, 2, SGD | {"clipNorm": 0.2}, microBatches=2), weights)


def test_an_overflow_in_one_stage_skips_the_step_in_all(study):
    case = study(THREE_STAGES, samples=STEPS * BATCH)
    initial = case.initial_weights()
    # No output depends on this feature, so only the first layer's gradient overflows.
    initial["fc1.weight"][:, 0] = case.x[:, 0] = 0
    case.x[2 * BATCH, 0] = 1e38
    weights, _ = case.train_in_pytorch(initial, skip=2)
    optimizer = SGD | {"lossScale": 65536, "dynamicLossScale": True}
    assert_alike(case.train(3, 2, optimizer, init=initial, microBatches=3), weights)


def test_lamb_takes_the_norms_of_whole_tensors(study):
    case = study(THREE_STAGES)
    lamb = {"kind": "lamb", "lr": 0.05, "weightDecay": 0.1, "clipNorm": 0.5}
    assert_alike(case.train(2, 3, lamb, microBatches=2), case.train(1, 1, lamb), tolerance=1e-4)


def test_a_checkpoint_resumes_under_another_grid(study):
    case = study(THREE_STAGES)
    adamw = {"kind": "adamw", "lr": 0.01}
    saving = {"checkpoint": {"every": 3}, "output": str(case.folder / "resumed")}
    case.run(case.spec(3, 2, adamw, steps=4) | saving)
    resumed = case.run(case.spec(2, 3, adamw) | saving)
    assert case.result["resumedStep"] == 3
    assert_alike(resumed, case.train(1, 1, adamw), tolerance=1e-4)


def test_a_saved_model_loads_under_another_grid(study):
    case = study(THREE_STAGES)
    saved = case.train(2, 2, SGD)
    score = case.result["loss"]
    assert_alike(case.train(1, 3, {"kind": "sgd", "lr": 0}, init=saved), saved, tolerance=0)
    assert case.result["loss"] == pytest.approx(score, rel=1e-5)


def test_sharded_replicas_gossip_as_whole_ones_do(study):
    case = study(THREE_STAGES)
    whole = case.spec(1, 1, SGD) | {"workers": 2, "grid": {"axes": ["data"], "dims": [2]}}
    grid = {"axes": ["model", "data", "pipe"], "dims": [2, 2, 2]}
    sharded = case.spec(2, 2, SGD, microBatches=2) | {"workers": 8, "grid": grid}
    assert_alike(case.run(sharded), case.run(whole))


def test_the_hybrid_example_survives_a_lost_worker(coordinator, rumor, tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("Fashion-MNIST is not installed")
    example = ROOT / "examples/hybrid.yaml"
    submitted = rumor("submit", example, "--coordinator", coordinator.url, "--json")
    spec = json.loads(submitted.stdout)["spec"]
    spec |= {"name": "faulty", "device": DEVICE, "output": str(tmp_path / "out")}
    spec["train"]["steps"] = 600
    # With all required, the other replica cannot end the job before the replacement has started.
    workers = coordinator.launch(spec | {"minWorkers": 8})
    coordinator.wait_for_step("faulty", 1, active=8)
    workers[5].kill()
    workers[5] = coordinator.start_worker("faulty", 5)

    result = coordinator.wait_for_state("faulty", "succeeded", timeout=240)["result"]
    assert result["steps"] == 600
    assert result["accuracy"] >= 0.85
    assert [worker.wait() for worker in workers] == [0] * 8
    assert [worker["state"] for worker in coordinator.workers("faulty")] == ["finished"] * 8
    assert load_file(tmp_path / "out/model.safetensors")["fc2.weight"].shape == (255, 128)
