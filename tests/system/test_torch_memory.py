"""A wrapped optimizer's state is saved and loaded with no copy of it in memory."""

import pytest

from support import binding
from support.processes import DEVICE
from support.storage import saved_steps

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_memory_workers")
packing = pytest.importorskip("rumor.torch._packing")

job = torch_jobs.job
ALLOWED_BYTES = scripts.MODEL_BYTES // 4 + (32 << 20)


@pytest.mark.skipif(DEVICE != "cpu", reason="measures the host's memory")
def test_a_save_and_a_resume_need_no_copy_of_the_moments(job, tmp_path):
    fields = {"output": str(tmp_path / "out")}
    (first,) = job.run(scripts.wrapped_adam, 1, fields, steps=2)
    assert saved_steps(tmp_path / "out") == [2]
    training_bytes = first[1]["peak"]
    assert first["after"] < training_bytes + ALLOWED_BYTES
    # It has moments of its own already, as a newcomer has after its first step.
    (second,) = job.run(scripts.wrapped_adam, 1, fields, steps=3, warms_up=True)
    assert second[2]["peak"] < training_bytes + ALLOWED_BYTES
    count = scripts.MODEL_BYTES // 4 // 32
    expected = [(1 - 0.9**2) * (index + 1) * count for index in range(32)]
    assert second[2]["moments"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(DEVICE != "cpu", reason="measures the host's memory")
@pytest.mark.parametrize("joins", [False, True])
def test_nor_does_a_second_optimizer_fused_or_saved_by_each_replica_for_itself(
    job, tmp_path, joins
):
    fields = {"sync": {"algorithm": "allreduce"}, "checkpoint": {"every": 2}}
    fields["output"] = str(tmp_path / "out")
    job.run(scripts.second_adam, 2, fields, steps=3, spare_bytes=ALLOWED_BYTES, joins=joins)
    first, second = (
        (tmp_path / f"out/checkpoints/step-2/rank-{rank}.safetensors").stat().st_size
        for rank in range(2)
    )
    assert first > 2.5 * scripts.MODEL_BYTES
    assert (second - first > scripts.MODEL_BYTES) != joins


@pytest.mark.parametrize("folder", [".", "absent"])
def test_bytes_that_are_no_files_survive_being_read(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    values = torch.arange(3 << 20)
    packed = torch.frombuffer(packing.pack({"values": values}), dtype=torch.uint8).clone()
    for _ in range(2):
        assert packing.unpack(packed.data_ptr(), len(packed))["values"].equal(values)
