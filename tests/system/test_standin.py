"""Whole jobs on the CUDA backend's device and NCCL transport, against tests/standin.

The stand-in ends a worker that touches device memory from the host or misuses NCCL, and it buffers
nothing, so a wrong order of transfers hangs here as it could on a GPU. Its kernels are the CPU's.
"""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cluster import SAFE_SECONDS
from support.processes import BUILD

LONG = 1_000_000
SLOW_ABORT_MS = (SAFE_SECONDS + 1) * 1000


@pytest.fixture(autouse=True)
def standin(monkeypatch):
    monkeypatch.setenv("RUMOR_CUDA_LIBRARY", str(BUILD / "tests/standin/librumor-cuda.so"))


def split_model():
    ops = [
        {"name": "fc1", "kind": "linear", "inputs": ["x"], "features": 16, "parallel": "model"},
        {"name": "act", "kind": "relu", "inputs": ["fc1"]},
        {"name": "fc2", "kind": "linear", "inputs": ["act"], "features": 4, "stage": 1},
        {"name": "loss", "kind": "cross-entropy", "inputs": ["fc2", "y"]},
    ]
    return {
        "model": {"ops": ops},
        "grid": {"axes": ["pipe", "model"], "dims": [2, 2]},
        "train": {"steps": 12, "batch": 16, "microBatches": 4},
    }


JOBS = {
    "gossip": {"sync": {"wire": "bf16"}, "checkpoint": {"every": 5}},
    "allreduce": {"sync": {"algorithm": "allreduce"}},
    "groups-and-outer": {"sync": {"group": {"size": 2}, "outer": {"kind": "slowmo", "every": 4}}},
    "pipeline-of-shards": split_model(),
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_gives_the_cpus_model(run_job, small_job, tmp_path, kind):
    models = []
    for device in ("cpu", "cuda"):
        run_job(small_job(name=device, workers=4, steps=12, device=device, **JOBS[kind]))
        models.append(load_file(tmp_path / device / "model.safetensors"))
    assert models[0].keys() == models[1].keys()
    for name, expected in models[0].items():
        np.testing.assert_allclose(models[1][name], expected, atol=1e-4, err_msg=name)


def highest_step(coordinator):
    return max(worker["step"] for worker in coordinator.workers("small"))


def test_a_slow_abort_costs_no_lease_and_a_newcomer_heals(coordinator, small_job):
    # With all three required, no epoch of the survivors comes in between, to be aborted too.
    limits = {"minWorkers": 3, "timeouts": {"leaseSeconds": SAFE_SECONDS}}
    coordinator.create(small_job(workers=3, steps=LONG, device="cuda", **limits))
    slow = {"RUMOR_STANDIN_ABORT_MS": SLOW_ABORT_MS}
    workers = [
        coordinator.start_worker("small", rank, slow if rank == 1 else {}) for rank in range(3)
    ]
    coordinator.wait_for_step("small", 5, active=3)

    workers[0].kill()
    newcomer = coordinator.start_worker("small", 0)
    coordinator.wait_for(
        "small", lambda _: coordinator.workers("small")[0]["pid"] == newcomer.pid, "the newcomer"
    )
    coordinator.wait_for_step("small", highest_step(coordinator) + 200, active=3)

    assert coordinator.lost_ranks("small") == [0]
    assert [worker.returncode for worker in workers[1:]] == [None, None]
