"""`allreduce` on each wire, with models that are large enough for buckets that go early."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.processes import BUILD, RUMOR, wait_until
from support.scripted import behind, release, trace

STEPS = 6


def deep_model(width, parallel=None):
    ops, last = [], "x"
    for layer in range(3):
        split = {"parallel": parallel} if parallel and layer == 1 else {}
        ops += [
            {"name": f"fc{layer}", "kind": "linear", "inputs": [last], "features": width} | split,
            {"name": (last := f"act{layer}"), "kind": "tanh", "inputs": [f"fc{layer}"]},
        ]
    head = {"name": "head", "kind": "linear", "inputs": [last], "features": 4}
    return {"ops": [*ops, head, {"name": "loss", "kind": "cross-entropy", "inputs": ["head", "y"]}]}


@pytest.fixture
def train(run_job, small_job, tmp_path):
    """The final weights, end to end. With no rate they are the first ones."""

    def train(name, wire="fp32", workers=3, batch=4, lr=0.05, overrides=(), **fields):
        job = small_job(
            name=name,
            workers=workers,
            sync={"algorithm": "allreduce", "wire": wire},
            optimizer={"kind": "sgd", "lr": lr, "overrides": list(overrides)},
            train={"steps": STEPS, "batch": batch, "seed": 0},
            **fields,
        )
        assert run_job(job)["result"].get("disagreement", 0) < 1e-6
        weights = load_file(tmp_path / name / "model.safetensors")
        return np.concatenate([weights[key].ravel() for key in sorted(weights)])

    return train


def error_of(weights, exact, first):
    return np.linalg.norm(weights - exact) / np.linalg.norm(exact - first)


@pytest.mark.gpu
def test_each_wire_is_as_near_to_one_worker_on_all_the_samples_as_its_bits_allow(train):
    model = deep_model(520)
    first = train("first", workers=1, lr=1e-30, model=model)
    exact = train("alone", workers=1, batch=12, model=model)
    # The most is twice the gap between two of the wire's values, relative to the largest.
    for wire, least, most in [
        ("fp32", 0, 1e-4),
        ("fp16", 1e-5, 2**-9),
        ("bf16", 1e-4, 2**-6),
        ("int8", 1e-3, 2 / 127),
        ("int4", 1e-2, 2 / 7),
    ]:
        assert least <= error_of(train(wire, wire, model=model), exact, first) < most, wire


@pytest.mark.gpu
def test_sharded_replicas_round_only_what_is_not_replicated(train):
    model = deep_model(200, parallel="model")
    fields = {"model": model, "workers": 4, "grid": {"axes": ["data", "model"], "dims": [2, 2]}}
    first = train("first", lr=1e-30, **fields)
    exact, rounded = (train(wire, wire, **fields) for wire in ("fp32", "int8"))
    assert 1e-4 < error_of(rounded, exact, first) < 2 / 127


@pytest.mark.gpu
def test_own_groups_stay_exact_beside_a_wire_that_rounds(train):
    overrides = [{"match": "fc1.*", "group": {"size": 2}}]
    fields = {"model": deep_model(200), "workers": 4, "overrides": overrides}
    first = train("first", lr=1e-30, **fields)
    exact, rounded = (train(wire, wire, **fields) for wire in ("fp32", "int8"))
    assert 1e-4 < error_of(rounded, exact, first) < 2 / 127


@pytest.mark.parametrize("wire", ["fp32", "bf16"])
def test_a_loss_in_the_last_hop_of_a_large_sum_leaves_nobody_ahead(scripted_job, proxy, wire):
    """One rank misses the end of the third step's sums, and then a bystander is killed."""
    sync = {"algorithm": "allreduce", "wire": wire}
    job = scripted_job(3, "size=600000", "step=1", "step=2", sync=sync)
    job.start(1, env=behind(proxy))
    workers = job.start_rest().all_held("step=1")
    counts = [(each, each.received) for each in proxy.inward]
    release(*workers)
    job.all_held("step=2")
    flow, before = max(counts, key=lambda count: count[0].received - count[1])
    flow.limit = 2 * flow.received - before - 2000
    release(*workers)
    wait_until(lambda: proxy.is_stuck, "the last hop")
    job.kill(2)
    job.mixes()
    job.finish()
    for worker in job.workers.values():
        lines = trace(worker)
        assert max(line["step"] for line in lines if line["live"] == 3) == 2
        assert lines[-1]["heals"] == lines[0]["heals"]


@pytest.fixture
def standin(monkeypatch):
    monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(BUILD / "tests/standin/librumor-cuda.so"))


@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(("wire", "width", "most"), [("fp32", 520, 1e-4), ("int4", 200, 0.05)])
def test_the_cuda_backend_gives_the_cpus_model(train, wire, width, most):
    """A gradient's last bit can tip a code over, so four bits agree only nearly."""
    fields = {"model": deep_model(width), "workers": 2}
    first = train("first", lr=1e-30, device="cpu", **fields)
    cpu, cuda = (train(device, wire, device=device, **fields) for device in ("cpu", "cuda"))
    assert error_of(cuda, cpu, first) < most


@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_four_bits_go_on_after_a_kill_and_learn(processes, small_job, device):
    job = small_job(workers=3, steps=30 if device == "cuda" else 400, device=device)
    job |= {"model": deep_model(190), "sync": {"algorithm": "allreduce", "wire": "int4"}}
    job["optimizer"]["lr"] = 0.001
    path = processes.folder / "job.json"
    path.write_text(json.dumps(job))
    run = processes.run([RUMOR, "run", path, "--json", "--kill-one"])
    assert "worker 2 was ended by signal 9" in run.stderr
    assert json.loads(run.stdout)["result"]["accuracy"] > 0.95
