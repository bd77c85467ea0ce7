"""What a copy of the state sends, how much memory it takes, and how long it may last."""

import json
import math
import resource
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cluster import SAFE_SECONDS
from support.processes import BUILD, DEVICE, wait_until
from support.scripted import ALGORITHMS, behind, held, release, trace
from support.storage import memory_bytes
from support.troubles import limit_flows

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


def heal_slowly(job, proxy, rank):
    """Replace the highest rank, and return once a third of its state has come."""
    proxy.bytes_a_second = MODEL_BYTES / 2
    newcomer = replace(job, rank, "step=1", env=behind(proxy))
    wait_until(lambda: proxy.inward_bytes > MODEL_BYTES, "a part of the copy")
    return newcomer


def stop_half_way(job, proxy):
    """Replace rank 2, and return once a part of its state has come, and no more will."""
    proxy.allow(MODEL_BYTES / 2)
    newcomer = replace(job, 2, "step=1", env=behind(proxy))
    wait_until(lambda: proxy.is_stuck, "a part of the copy")
    return newcomer


def step_of(worker):
    return trace(worker)[-1]["step"]


@pytest.mark.parametrize("algorithm", ["gossip", "diloco", "allreduce", "stream"])
def test_the_others_train_while_a_newcomer_heals(scripted_job, proxy, algorithm):
    sync = {"algorithm": "stream"} if algorithm == "stream" else ALGORITHMS[algorithm]
    sync = sync | {"wire": "int4"} if algorithm == "allreduce" else sync
    job = scripted_job(3, f"size={SIZE}", ADAMW, "pace=50", sync=sync).start_rest()
    newcomer = heal_slowly(job, proxy, 2)
    step = step_of(job.workers[0])
    (healed,) = trace(held(newcomer, "step=1"))
    assert healed["step"] > step + 2
    assert "rank 2 heals from ranks 0, 1 while they train" in job.events("heal")[-1]["message"]
    if algorithm == "allreduce":
        wait_until(lambda: step_of(job.workers[0]) == healed["step"], "the survivor's step")
        assert healed["bits"] == trace(job.workers[0])[-1]["bits"]
    release(newcomer)
    job.finish()


def test_a_heal_shows_its_donors_and_its_progress(scripted_job, proxy):
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    job = scripted_job(3, f"size={SIZE}", ADAMW, sync=ALGORITHMS["gossip"], timeouts=timeouts)
    stop_half_way(job.start_rest(), proxy)

    def worker():
        return job.coordinator.workers(job.name)[2]

    wait_until(lambda: worker().get("heal", {}).get("doneBytes", 0) > 0, "its progress")
    heal = worker()["heal"]
    assert heal["donors"] == [0, 1]
    assert heal["doneBytes"] <= MODEL_BYTES < 3 * MODEL_BYTES <= heal["totalBytes"]
    assert heal["secondsLeft"] > 0
    assert "healing from ranks 0, 1: " in worker()["detail"]
    job.mixes([0, 1])


def test_pieces_that_have_come_outlive_their_donor(scripted_job, proxy):
    job = scripted_job(3, f"size={SIZE}", ADAMW, sync=ALGORITHMS["gossip"]).start_rest()
    newcomer = heal_slowly(job, proxy, 2)
    job.kill(0)
    newcomer.wait_for_log("has the state of step")
    # What the sockets held when the epoch ended is sent again.
    assert proxy.inward_bytes < 3 * MODEL_BYTES + MODEL_BYTES / 2
    release(held(newcomer, "step=1"))
    job.mixes()
    job.finish()


def test_a_donors_death_leaves_the_newcomer_with_the_survivors_bits(scripted_job, proxy):
    job = scripted_job(3, f"size={SIZE // 4}", ADAMW, sync=ALLREDUCE).start_rest()
    newcomer = heal_slowly(job, proxy, 2)
    job.kill(0)
    (healed,) = trace(held(newcomer, "step=1"))
    survivor = job.workers[1]
    wait_until(lambda: step_of(survivor) == healed["step"], "the survivor's step")
    assert healed["bits"] == trace(survivor)[-1]["bits"]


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


def test_those_behind_a_slow_round_wait_for_as_long_as_its_bytes_flow(scripted_job, proxy):
    timeouts = {"leaseSeconds": SAFE_SECONDS, "stallSeconds": SAFE_SECONDS}
    job = scripted_job(4, f"size={SIZE}", timeouts=timeouts)
    job.start(3, env=behind(proxy))
    job.start_rest().mixes(rounds=2)
    limit_flows(proxy, MODEL_BYTES / (4 * SAFE_SECONDS))
    before = proxy.inward_bytes
    wait_until(lambda: proxy.inward_bytes > before + MODEL_BYTES, "a round")
    limit_flows(proxy, math.inf)
    job.mixes(rounds=2)
    assert len(job.events("epoch")) == 1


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
