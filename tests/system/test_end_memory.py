"""What a resume and the finish need of memory and of the links."""

import json
import resource
from pathlib import Path

import pytest

from support.processes import BUILD, DEVICE
from support.scripted import behind, held, release, trace
from support.storage import memory_bytes

MODEL_BYTES = 64 << 20
ALLOWED_BYTES = MODEL_BYTES // 4 + (32 << 20)
SIZE = f"size={MODEL_BYTES // 4}"
COUNT = 1 << 20
SGD = f"optimizer={json.dumps({'kind': 'sgd', 'lr': 0.05})}"

measures = pytest.mark.skipif(
    DEVICE != "cpu" or BUILD.name.endswith("san"), reason="measures the host's memory"
)


def status(worker, field):
    return memory_bytes(Path(f"/proc/{worker.pid}/status").read_text(), field)


@measures
@pytest.mark.parametrize(
    "sync",
    [
        {"algorithm": "gossip"},
        {"algorithm": "gossip", "wire": "int8"},
        {"algorithm": "allreduce"},
        {"algorithm": "stream", "every": 2},
    ],
    ids=["gossip", "int8", "allreduce", "stream"],
)
def test_the_finish_needs_no_second_copy(scripted_job, tmp_path, sync):
    words = (SIZE, SGD, "pace=0", "steps=3", "step=2", "evaluate=0")
    job = scripted_job(2, *words, sync=sync, output=str(tmp_path / "out")).start_rest()
    leader, other = job.all_held("step=2")
    training_bytes = status(leader, "VmHWM")
    release(leader, other)
    assert status(held(leader, "evaluate=0"), "VmHWM") < training_bytes + ALLOWED_BYTES
    release(leader)
    job.succeeds()


@measures
def test_nor_does_it_hold_every_groups_tensors(scripted_job, tmp_path):
    own = {"kind": "sgd", "overrides": [{"match": "weight", "group": {"size": 1}}]}
    words = (SIZE, f"optimizer={json.dumps(own)}", "pace=0", "steps=2", "step=1", "evaluate=0")
    job = scripted_job(2, *words, sync={"algorithm": "allreduce"}, output=str(tmp_path / "out"))
    leader, other = job.start_rest().all_held("step=1")
    training_bytes = status(leader, "VmHWM")
    release(leader, other)
    assert status(held(leader, "evaluate=0"), "VmHWM") < training_bytes + ALLOWED_BYTES


@measures
def test_a_resume_needs_no_copy_of_its_file(scripted_job, tmp_path):
    fields = {"output": str(tmp_path / "out"), "checkpoint": {"every": 2}}
    first = scripted_job(1, SIZE, "steps=3", "step=1", name="first", **fields).start_rest()
    (worker,) = first.all_held("step=1")
    training_bytes, addresses = status(worker, "VmHWM"), status(worker, "VmSize")
    release(worker)
    first.succeeds()
    resumed = held(scripted_job(1, SIZE, "load=0", "step=3", **fields).start(0), "load=0")
    resource.prlimit(resumed.pid, resource.RLIMIT_AS, (addresses + ALLOWED_BYTES,) * 2)
    release(resumed)
    assert status(held(resumed, "step=3"), "VmHWM") < training_bytes + ALLOWED_BYTES
    assert trace(resumed)[0]["bits"] == trace(worker)[2]["bits"]


def final_traffic(job, proxy, rank, *words):
    """How many models `rank` receives from lower ones, from its last step to the job's end."""
    job.start(rank, *words, env=behind(proxy))
    workers = job.start_rest().all_held("finish=0")
    before = proxy.inward_bytes
    release(*workers)
    job.succeeds()
    return (proxy.inward_bytes - before) / (4 * COUNT)


@pytest.mark.gpu
@pytest.mark.parametrize(("words", "models"), [([], 0), (["spoil=4", "value=3"], 1)])
def test_the_final_mean_sends_only_weights_that_differ(scripted_job, proxy, words, models):
    job = scripted_job(2, f"size={COUNT}", "steps=4", "finish=0", sync={"algorithm": "allreduce"})
    assert final_traffic(job, proxy, 1, *words) == pytest.approx(models, abs=0.05)
