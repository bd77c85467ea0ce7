"""The examples as programs. test_torch_job.py trains the PyTorch ones through a loss."""

import json
import sys

import pytest

from support import binding
from support.jobs import OVER_TLS
from support.processes import BUILD, DEVICE, ROOT, wait_until
from support.scripted import behind


@pytest.mark.gpu
def test_rumor_run_trains_a_pytorch_script(rumor, tmp_path):
    binding.require()
    pytest.importorskip("torch")
    script = [sys.executable, ROOT / "examples/gpt.py", "--steps", 3, "--width", 8, "--save", "pt"]
    flags = ["-n", 1, "--device", DEVICE, "--json"]
    job = json.loads(rumor("run", *flags, "--", *script, env=binding.ENV, timeout=240).stdout)
    assert (job["state"], job["result"]["steps"]) == ("succeeded", 3)
    assert (tmp_path / "pt").exists()


def test_regression_finds_the_weights_through_a_loss(coordinator, processes, proxy):
    steps, model_bytes = 2000, 64 * 4

    def start(rank, **env):
        env |= {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "fit", "RUMOR_RANK": rank}
        return processes.start([BUILD / "examples/regression", steps], env=env)

    # With both workers required, the job cannot end before the replacement has started.
    coordinator.create({"name": "fit", "workers": 2, "minWorkers": 2, "device": "cpu", **OVER_TLS})
    proxy.limit = steps // 2 * model_bytes
    survivor, victim = start(0), start(1, **behind(proxy))
    wait_until(lambda: proxy.is_stuck, "the middle of the job")
    victim.kill()
    replacement = start(1)
    result = coordinator.wait_for_state("fit", "succeeded")["result"]
    assert (survivor.wait(), replacement.wait()) == (0, 0)
    assert coordinator.events("fit", "heal")[0]["message"] == "rank 1 heals from rank 0"
    assert result["steps"] == steps
    # Its targets have a variance of about 10, and no noise.
    assert 0 < result["loss"] < 1e-4
