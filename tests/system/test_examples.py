"""Each example trains under `rumor run`, through the loss of a worker."""

import json
import sys

import pytest

from support import binding
from support.processes import BUILD, DEVICE, ROOT

pytestmark = pytest.mark.gpu


@pytest.fixture
def train(rumor):
    def run(*command, device=DEVICE):
        # With both workers required, the job cannot end before the replacement has started.
        flags = ["-n", 2, "--min-workers", 2, "--device", device, "--kill-one", "--json"]
        done = rumor("run", *flags, "--", *command, env=binding.ENV, timeout=240)
        _, _, after_kill = done.stderr.partition("worker 1 was ended by signal 9")
        assert "rank 1 heals from rank 0" in after_kill
        job = json.loads(done.stdout)
        assert job["state"] == "succeeded"
        return job["result"]

    return run


@pytest.fixture
def torch():
    binding.require()
    return pytest.importorskip("torch")


def test_gpt_learns_more_than_the_frequency_of_letters(train, torch, tmp_path):
    options = ["--steps", 400, "--width", 32, "--layers", 1, "--context", 16, "--save", "gpt.pt"]
    result = train(sys.executable, ROOT / "examples/gpt.py", *options)
    assert result["steps"] == 400
    # Frequencies alone give about 3.2.
    assert 1 < result["loss"] < 2.6
    assert torch.load(tmp_path / "gpt.pt")["positions"].shape == (16, 32)


def test_cnn_classifies_with_its_batchnorm_statistics(train, torch, tmp_path):
    options = ["--steps", 200, "--channels", 4, "--save", "cnn.pt"]
    result = train(sys.executable, ROOT / "examples/cnn.py", *options)
    assert result["steps"] == 200
    assert result["accuracy"] > 0.75
    assert torch.load(tmp_path / "cnn.pt")["0.1.num_batches_tracked"] >= 200


def test_regression_finds_the_weights(train):
    result = train(BUILD / "examples/regression", 20_000, device="cpu")
    assert result["steps"] == 20_000
    # Its targets have a variance of about 10, and no noise.
    assert 0 < result["loss"] < 1e-4
