"""Frozen tensors and the outer state in checkpoints, and what a resume makes of them."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.scripted import ALGORITHMS, held, release, trace
from support.storage import MODEL, await_failure, flip_a_bit, strike, use_faulty_programs

pytestmark = pytest.mark.gpu

FORMAT_2 = Path(__file__).parent / "checkpoint_format_2"
BASE = 1 << 19
FROZEN = f"frozen={BASE}"


@pytest.fixture(autouse=True)
def faulty_programs(monkeypatch):
    use_faulty_programs(monkeypatch)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def saving_job(scripted_job, out):
    def create(name, *words, workers=2, output=out, **fields):
        fields |= {"output": str(output), "checkpoint": {"every": 10}}
        return scripted_job(workers, "pace=0", *words, name=name, **fields).start_rest()

    return create


def frozen_files(output):
    return list(output.glob("checkpoints/frozen/*"))


def assert_resumed(job, output, step, base=BASE):
    job.succeeds()
    assert {trace(worker)[0]["step"] for worker in job.workers.values()} == {step}
    assert np.array_equal(load_file(output / MODEL)["base"], np.arange(base))


@pytest.mark.parametrize("mount", ["plain", "objects"])
def test_a_base_is_stored_once_and_goes_with_a_copy(saving_job, coordinator, out, tmp_path, mount):
    strike(out, mount)
    saving_job("first", FROZEN, "steps=45", workers=3).succeeds()
    (stored,) = frozen_files(out)
    assert np.array_equal(load_file(stored)["frozen"], np.arange(BASE))
    sizes = [file.stat().st_size for file in out.glob("checkpoints/*/*")]
    assert sum(sizes) < 1.05 * 4 * BASE
    assert coordinator.events("first", "warning") == []
    copy = shutil.move(out, tmp_path / "copy")
    assert_resumed(saving_job("next", FROZEN, "base=1", "steps=45", output=copy), copy, 40)


def test_a_damaged_base_is_not_needed_by_those_who_have_it(saving_job, coordinator, out):
    saving_job("first", FROZEN, "steps=25").succeeds()
    (stored,) = frozen_files(out)
    whole = stored.read_bytes()
    flip_a_bit(stored)
    saving_job("other", FROZEN, "base=1", "steps=25")
    assert f"{stored} is damaged" in await_failure(coordinator, "other")
    assert_resumed(saving_job("same", FROZEN, "steps=35"), out, 20)
    assert stored.read_bytes() == whole


def test_a_rescue_holds_its_base(scripted_job, saving_job, tmp_path):
    worker = held(scripted_job(1, FROZEN, "step=3").start(0), "step=3")
    worker.signal(signal.SIGTERM)
    release(worker)
    assert worker.wait() == 1
    (rescue,) = tmp_path.glob("rumor-rescue/*")
    assert_resumed(saving_job("next", FROZEN, "base=1", "steps=9", output=rescue), rescue, 4)
    assert list(rescue.glob("checkpoints/*")) == []


def test_a_checkpoint_of_format_2_resumes_with_its_base(saving_job, out):
    """Written by 0.2.0's scripted_loop, with the words below and `base=0`."""
    shutil.copytree(FORMAT_2, out / "checkpoints")
    job = saving_job("job", "size=100", "frozen=16384", "base=1", "steps=15", workers=1)
    assert_resumed(job, out, 10, base=16384)
    saved = load_file(FORMAT_2 / "step-10/rank-0.safetensors")["weight"]
    assert trace(job.workers[0])[0]["loss"] == pytest.approx(np.mean((saved - 1) ** 2), rel=1e-5)


METHODS = ALGORITHMS | {
    "stream": {"algorithm": "stream", "every": 4, "staleness": 1},
    "local": {"algorithm": "gossip", "outer": {"kind": "local"}, "every": 2},
}


def test_each_method_resumes_from_the_one_before(saving_job, out):
    order = ["gossip", "diloco", "local", "stream", "groups-slowmo", "stream", "allreduce", "local"]
    for turn, name in enumerate(order):
        job = saving_job(f"job{turn}", f"steps={10 * turn + 15}", sync=METHODS[name])
        final = job.succeeds()
        assert trace(job.workers[0])[0]["step"] == 10 * turn
        assert final["loss"] < 0.5
        files = sorted(out.glob(f"checkpoints/step-{10 * turn + 10}/*"))
        anchors = [load_file(file).get("state/outer_anchor/weight") for file in files]
        assert (anchors[0] is None) == (name in ("gossip", "allreduce"))
        if name in ("diloco", "groups-slowmo"):
            assert np.array_equal(*anchors)


def test_a_disk_that_gives_nothing_back_fails_the_resume(saving_job, coordinator, out):
    saving_job("first", "steps=15", workers=1).succeeds()
    strike(out / "checkpoints", "silent")
    job = saving_job("next", workers=1, timeouts={"stallSeconds": 2, "leaseSeconds": 2})
    assert f"the disk under {out} has not answered" in await_failure(coordinator, "next")
    assert job.workers[0].wait() == 1
