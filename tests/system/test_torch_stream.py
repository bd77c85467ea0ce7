"""PyTorch under `stream`, whose outer momentum lengthens whatever changes the weights."""

import pytest

from support import binding

binding.require()
torch = pytest.importorskip("torch")
torch_jobs = pytest.importorskip("torch_jobs")
scripts = pytest.importorskip("torch_stream_workers")

pytestmark = pytest.mark.gpu

job = torch_jobs.job


def test_wrapped_updates_and_loaded_weights_go_no_further_than_the_script_says(job):
    steps = 200
    fields = {"sync": {"algorithm": "stream", "every": 4, "staleness": 1}}
    first, second = job.run(scripts.pull_steadily, fields=fields, steps=steps, loads_at=20)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    pulled = torch.full((64,), 1 + steps * scripts.RATE)
    torch.testing.assert_close(first["2.bias"], pulled, rtol=0, atol=0.1)
    loaded = scripts.make_model(1)[0].weight
    torch.testing.assert_close(first["0.weight"], loaded, rtol=0, atol=1e-3)
    assert first["1.running_mean"].any()


@pytest.mark.parametrize("edit", ["decay", "clamp"])
def test_a_script_whose_own_edits_would_be_lengthened_stays_in_lock_step(job, edit):
    job.create(sync={"algorithm": "auto"})
    workers = [job.start(rank, scripts.edit_by_hand, edit=edit) for rank in range(2)]
    job.wait_for_more_steps(0, 40)
    answer = job.coordinator.request("PATCH", "/v1/jobs/job", {"sync": {"algorithm": "stream"}})
    (job.folder / "stop").touch()
    assert (answer.status == 200) == (edit == "clamp")
    assert ("changes the weights itself" in str(answer.body)) == (edit == "decay")
    for worker in workers:
        job.result(worker)
