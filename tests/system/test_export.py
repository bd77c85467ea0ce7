"""`rumor export` for declared models, and a resume from the files of several replicas."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support.jobs import mlp
from support.processes import wait_until
from support.scripted import trace

OLD = Path(__file__).with_name("checkpoint_format_1") / "declared"


def mean_of(files):
    models = [load_file(path) for path in files]
    names = [name for name in models[0] if not name.startswith("state/")]
    return {name: np.mean([model[name] for model in models], 0, np.float64) for name in names}


def assert_close(found, wanted, tolerance=1e-7):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].shape == tensor.shape
        np.testing.assert_allclose(found[name], tensor, rtol=0, atol=tolerance, err_msg=name)


@pytest.fixture
def export(rumor, tmp_path):
    def export(checkpoint, *flags):
        rumor("export", checkpoint, "-o", tmp_path / "exported", "--force", *flags)
        return load_file(tmp_path / "exported")

    return export


def test_shards_stages_and_own_groups_make_the_jobs_own_model_file(run_job, small_job, export):
    model = mlp()
    model["ops"][0]["parallel"] = "model"
    model["ops"][2]["stage"] = model["ops"][3]["stage"] = 1
    job = small_job(
        workers=8,
        steps=4,
        grid={"axes": ["data", "pipe", "model"], "dims": [2, 2, 2]},
        model=model,
        sync={"algorithm": "allreduce"},
        checkpoint={"every": 4},
    )
    job["optimizer"]["overrides"] = [{"match": "fc1.weight", "group": {"size": 1}}]
    run_job(job)
    final = load_file(Path(job["output"]) / "model.safetensors")
    assert final["fc1.weight"].shape == (2, 16, 12)
    assert_close(export(job["output"]), final, 0)


def test_replicas_are_averaged_and_nothing_doubtful_is_passed_over(
    run_job, small_job, rumor, export, tmp_path
):
    job = small_job(workers=3, steps=8, sync={"every": 100}, checkpoint={"every": 4})
    run_job(job)
    output = Path(job["output"])
    older, newer = (sorted((output / f"checkpoints/step-{step}").iterdir()) for step in (4, 8))
    assert np.abs(mean_of(newer)["fc1.weight"] - mean_of(newer[:1])["fc1.weight"]).max() > 1e-3
    assert_close(export(output), mean_of(newer))
    assert_close(export(output / "checkpoints"), mean_of(newer))
    assert_close(export(shutil.copytree(older[0].parent, tmp_path / "best")), mean_of(older))

    def refusal(checkpoint, *flags, file="other", expect=1):
        return rumor("export", checkpoint, "-o", tmp_path / file, *flags, expect=expect).stderr

    assert "add --force" in refusal(output, file="exported", expect=2)
    assert "no name for a file" in refusal(output, "--force", file="best", expect=2)
    assert "is no folder" in refusal(newer[0], expect=2)
    assert "has no 'fc3.bias'" in refusal(output, "--tie", "head=fc3.bias", expect=2)
    assert "holds no checkpoint" in refusal(tmp_path)

    damaged = bytearray(newer[1].read_bytes())
    damaged[-100] ^= 1
    newer[1].write_bytes(damaged)
    assert f"{newer[1]} is damaged" in refusal(output)
    assert_close(export(output, "--partial"), mean_of(newer[::2]))

    newer[1].unlink()
    assert "the files of 2 of 3 ranks" in refusal(newer[0].parent)
    assert_close(export(output), mean_of(older))
    assert not [
        path for path in tmp_path.iterdir() if path.match("*partial*") or path.match("other")
    ]


def test_a_checkpoint_of_the_first_format_is_exported(export):
    assert_close(export(OLD), mean_of(sorted((OLD / "step-10").iterdir())))


@pytest.mark.parametrize("algorithm, workers", [("gossip", 2), ("stream", 1)])
def test_auto_resumes_from_the_mean_of_the_replicas(run_job, small_job, algorithm, workers):
    sync = {"algorithm": algorithm, "every": 100, "staleness": 1}
    job = small_job(workers=3, steps=4, sync=sync, checkpoint={"every": 4})
    run_job(job)
    output = Path(job["output"])
    files = sorted((output / "checkpoints/step-4").iterdir())
    mean = mean_of(files)
    assert np.abs(mean["fc1.weight"] - mean_of(files[:1])["fc1.weight"]).max() > 1e-3
    (output / "model.safetensors").unlink()
    run_job(job | {"workers": workers, "sync": {"algorithm": "auto"}})
    assert_close(load_file(output / "model.safetensors"), mean, 2e-7)


def test_a_replica_that_still_listens_stays_out_of_the_mean(scripted_job, export, tmp_path):
    output = tmp_path / "out"
    job = scripted_job(2, "size=100000", sync={"every": 10**6}, output=str(output)).start_rest()
    wait_until(lambda: trace(job.workers[1])[2:], "some steps")
    job.kill(1)
    newcomer = job.start(1)
    wait_until(lambda: trace(newcomer), "the newcomer's first step")
    job.workers[0].signal(signal.SIGTERM)
    job.workers[0].wait()
    newcomer.signal(signal.SIGTERM)
    newcomer.wait()
    (saved,) = output.glob("checkpoints/*/rank-1.safetensors")
    assert safe_open(saved, "np").metadata()["listens"] == "1"

    # The first format has no checksums, so a file can be given that mark.
    trained, listener = sorted(shutil.copytree(OLD / "step-10", tmp_path / "old").iterdir())
    metadata = safe_open(listener, "np").metadata() | {"listens": "1"}
    save_file({k: np.asarray(2 * v) for k, v in load_file(listener).items()}, listener, metadata)
    assert_close(export(trained.parent), mean_of([trained]))
