"""What a copy of the state sends, how much memory it takes, and how long it may last."""

import json
import resource
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cluster import SAFE_SECONDS
from support.processes import BUILD, DEVICE, wait_until
from support.scripted import ALGORITHMS, behind, held, release, trace
from support.storage import memory_bytes

pytestmark = pytest.mark.gpu

SIZE = 1 << 20
MODEL_BYTES = 4 * SIZE
PIECE_BYTES = 256 << 10
ADAMW = f"optimizer={json.dumps({'kind': 'adamw', 'lr': 0.01})}"
ALLREDUCE = ALGORITHMS["allreduce"]


def replace(job, rank, *words, **options):
    job.mixes()
    job.kill(rank)
    job.mixes()
    return job.start(rank, *words, **options)


def test_the_start_sends_nothing_that_the_receiver_has(scripted_job, proxy):
    job = scripted_job(2, f"size={SIZE}", ADAMW, "step=0")
    job.start(1, env=behind(proxy))
    job.start_rest().all_held("step=0")
    assert 0 < proxy.inward_bytes < MODEL_BYTES / 100


@pytest.mark.parametrize("base", [0, 1])
def test_frozen_tensors_are_sent_only_if_they_differ(scripted_job, proxy, tmp_path, base):
    job = scripted_job(2, f"frozen={SIZE}", output=str(tmp_path / "out")).start_rest()
    newcomer = held(replace(job, 1, f"base={base}", "step=1", env=behind(proxy)), "step=1")
    assert abs(proxy.inward_bytes - base * MODEL_BYTES) < PIECE_BYTES
    job.kill(0)
    release(newcomer)
    job.finish()
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["base"], np.arange(SIZE))


def stop_half_way(job, proxy):
    """Replace rank 2, and return once half of its weights and moments have come."""
    proxy.allow(3 * MODEL_BYTES / 2)
    newcomer = replace(job, 2, "step=1", env=behind(proxy))
    wait_until(lambda: proxy.is_stuck, "half of the copy")
    proxy.unblock()

    def detail():
        return job.coordinator.workers(job.name)[2]["detail"]

    wait_until(lambda: "healing from rank" in detail() and ": 6.0 of" in detail(), "its progress")
    return newcomer


def test_pieces_that_have_come_outlive_their_donor(scripted_job, proxy):
    job = scripted_job(3, f"size={SIZE}", ADAMW, sync=ALLREDUCE).start_rest()
    newcomer = stop_half_way(job, proxy)
    (donor,) = set(job.await_events("heal")[-1]["ranks"]) - {2}
    before = proxy.inward_bytes
    job.kill(donor)
    (healed,) = trace(held(newcomer, "step=1"))
    assert proxy.inward_bytes - before < 2.5 * MODEL_BYTES
    survivor = job.workers[1 - donor]
    wait_until(lambda: trace(survivor)[-1]["step"] == healed["step"], "the survivor's step")
    assert healed["bits"] == trace(survivor)[-1]["bits"]
    release(newcomer)
    job.mixes()
    job.finish()


@pytest.mark.parametrize("every", [0, 2])
def test_half_a_copy_never_passes_for_the_model(scripted_job, proxy, tmp_path, every):
    saving = {"output": str(tmp_path / "out"), "checkpoint": {"every": every}} if every else {}
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    job = scripted_job(3, f"size={SIZE}", ADAMW, sync=ALLREDUCE, timeouts=timeouts, **saving)
    first = job.start_rest().workers[0]
    newcomer = stop_half_way(job, proxy)
    job.kill(0, 1)
    if every:
        (resumed,) = trace(held(newcomer, "step=1"))
        assert resumed["bits"] in {e["bits"] for e in trace(first) if e["step"] == resumed["step"]}
    else:
        assert newcomer.wait() == 1
        assert "no worker holds the model" in newcomer.stderr
        assert trace(newcomer) == []


def test_a_copy_goes_on_for_as_long_as_bytes_flow(scripted_job, proxy):
    timeouts = {"leaseSeconds": SAFE_SECONDS, "stallSeconds": SAFE_SECONDS}
    job = scripted_job(3, f"frozen={SIZE}", timeouts=timeouts).start_rest()
    # Workers wait for a silent peer for a stall and two leases.
    proxy.bytes_a_second = MODEL_BYTES / (4 * SAFE_SECONDS)
    held(replace(job, 2, "base=1", "step=1", env=behind(proxy)), "step=1")
    assert len(job.events("heal")) == 1


def test_a_donor_that_is_stopped_breaks_off_and_saves(scripted_job, proxy, tmp_path):
    job = scripted_job(2, f"frozen={16 * SIZE}", output=str(tmp_path / "out")).start_rest()
    proxy.bytes_a_second = 4 * PIECE_BYTES
    replace(job, 1, "base=1", env=behind(proxy))
    wait_until(lambda: proxy.inward_bytes > PIECE_BYTES, "the copy")
    assert job.workers[0].terminate() == 1
    assert proxy.inward_bytes < 8 * MODEL_BYTES
    assert list(tmp_path.glob("out/checkpoints/*/rank-0.safetensors"))


@pytest.mark.skipif(
    DEVICE != "cpu" or BUILD.name.endswith("san"), reason="limits the address space"
)
@pytest.mark.parametrize("algorithm", ["gossip", "allreduce", "diloco"])
def test_a_heal_needs_no_copy_of_the_state(scripted_job, algorithm):
    def status(worker, field):
        return memory_bytes(Path(f"/proc/{worker.pid}/status").read_text(), field)

    model_bytes = 48 << 20
    job = scripted_job(2, f"size={model_bytes // 4}", ADAMW, "pace=0", sync=ALGORITHMS[algorithm])
    job.start_rest().mixes(rounds=2)
    donor = job.workers[0]
    training_bytes = status(donor, "VmHWM")
    limit = status(donor, "VmSize") + model_bytes // 4
    resource.prlimit(donor.pid, resource.RLIMIT_AS, (limit, limit))
    job.kill(1)
    newcomer = held(job.start(1, "step=1"), "step=1")
    assert "took rank 0's state" in newcomer.stderr
    assert donor.returncode is None
    for worker in (donor, newcomer):
        assert status(worker, "VmHWM") < training_bytes + model_bytes // 4 + (32 << 20)
