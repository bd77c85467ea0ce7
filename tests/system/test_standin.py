"""Whole jobs on the CUDA backend, its kernels included, built for the host against tests/standin.

The stand-in ends a worker that touches device memory from the host or misuses NCCL, and it buffers
nothing, so a wrong order of transfers hangs here as it could on a GPU.
"""

import json
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cluster import SAFE_SECONDS
from support.jobs import mlp
from support.processes import BUILD, RUMOR, wait_until
from support.scripted import trace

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
    "fragments": {"sync": {"every": 3, "fragments": 3, "outer": {"kind": "local", "lr": 0.8}}},
    "pipeline-of-shards": split_model(),
}


def assert_same_model(output, reference):
    got, wanted = (load_file(folder / "model.safetensors") for folder in (output, reference))
    assert got.keys() == wanted.keys()
    for name, expected in wanted.items():
        np.testing.assert_allclose(got[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_gives_the_cpus_model(run_job, small_job, tmp_path, kind):
    for device in ("cpu", "cuda"):
        run_job(small_job(name=device, workers=4, steps=12, device=device, **JOBS[kind]))
    assert_same_model(tmp_path / "cuda", tmp_path / "cpu")


@pytest.mark.parametrize("group", [1, 2])
def test_nodes_that_run_ahead_in_fragments_learn(run_job, small_job, group):
    sync = {"staleness": 6, "every": 2, "fragments": 2, "wire": "int8", "group": {"size": group}}
    result = run_job(small_job(workers=4, steps=150, device="cuda", sync=sync))["result"]
    assert result["accuracy"] > 0.9 and result["disagreement"] < 0.1


def test_a_job_goes_on_after_a_kill_and_learns(processes, small_job):
    path = processes.folder / "job.json"
    path.write_text(json.dumps(small_job(workers=3, steps=150, device="cuda")))
    run = processes.run([RUMOR, "run", path, "--json", "--kill-one"])
    assert "worker 2 was ended by signal 9" in run.stderr
    result = json.loads(run.stdout)["result"]
    assert result["steps"] == 150
    assert result["accuracy"] > 0.95


def test_a_model_too_large_for_the_gpu_says_so(coordinator, small_job):
    coordinator.create(small_job(workers=1, device="cuda", model=mlp(hidden=20_000)))
    worker = coordinator.start_worker("small", 0, {"RUMOR_STANDIN_MEMORY_MIB": 2})
    worker.wait_for_log("cannot allocate on cuda:0: out of memory")
    assert worker.wait() > 0


def test_workers_on_two_hosts_of_two_gpus_give_the_cpus_model(
    coordinator, run_job, small_job, tmp_path
):
    run_job(small_job(name="cpu", workers=4, steps=12, device="cpu"))
    coordinator.create(small_job(workers=4, steps=12, device="cuda"))
    for rank in range(4):
        place = {
            "RUMOR_STANDIN_HOST": f"host{rank // 2}",
            "RUMOR_STANDIN_GPUS": 2,
            "CUDA_VISIBLE_DEVICES": rank % 2,
        }
        coordinator.start_worker("small", rank, place)
    coordinator.wait_for("small", lambda job: job["state"] == "succeeded", "success")
    assert_same_model(tmp_path / "small", tmp_path / "cpu")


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


def test_the_mean_model_is_borrowed_and_the_own_weights_come_back(scripted_job):
    size = 150_001
    words = (f"size={size}", 'optimizer={"kind": "sgd", "lr": 0}', "spoil=0")
    job = scripted_job(2, *words, device="cuda", sync={"every": LONG})
    borrower = job.start(0, "value=1", "averaged=1")
    job.start(1, "value=2")
    wait_until(lambda: len(trace(borrower)) > 3, "the mean")
    job.finish()

    def bits(value):
        weights = np.zeros(size, np.float32)
        weights[size // 3] = value
        return zlib.crc32(weights)

    assert [line["bits"] for line in trace(borrower)[1:4]] == [bits(1), bits(1.5), bits(1)]
