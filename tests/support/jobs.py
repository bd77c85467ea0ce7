"""Small data sets and jobs that train in a moment."""

from pathlib import Path
from typing import Any

import numpy as np

from support.processes import DEVICE

# For a job whose TCP between workers is watched or limited. They would share memory otherwise.
OVER_TLS: dict[str, Any] = {"network": {"routes": "tls"}}
# For scripts that count their sockets' bytes on the CPU, and use NCCL on a GPU.
COUNTING_TCP = OVER_TLS if DEVICE == "cpu" else {}


def write_blobs(
    folder: Path, samples: int = 512, features: int = 12, classes: int = 4, seed: int = 0
) -> dict[str, Any]:
    """Write well-separated Gaussian classes as .npy files, and return the job's `data` field."""
    random = np.random.default_rng(seed)
    centres = 2 * random.normal(size=(classes, features))
    folder.mkdir(parents=True, exist_ok=True)
    data = {}
    for split, count in (("train", samples), ("test", max(samples // 4, 1))):
        y = random.integers(classes, size=count)
        x = (centres[y] + random.normal(size=(count, features))).astype(np.float32)
        data[split] = {name: str(folder / f"{split}-{name}.npy") for name in "xy"}
        np.save(data[split]["x"], x)
        np.save(data[split]["y"], y)
    return data


def mlp(hidden: int = 16, classes: int = 4) -> dict[str, Any]:
    """A job's `model` field."""
    return {
        "ops": [
            {"name": "fc1", "kind": "linear", "inputs": ["x"], "features": hidden},
            {"name": "act", "kind": "relu", "inputs": ["fc1"]},
            {"name": "fc2", "kind": "linear", "inputs": ["act"], "features": classes},
            {"name": "loss", "kind": "cross-entropy", "inputs": ["fc2", "y"]},
        ]
    }


def gossiping(fields: dict[str, Any]) -> dict[str, Any]:
    """The fixtures' jobs gossip unless they name an algorithm, so that their runs repeat."""
    return fields | {"sync": {"algorithm": "gossip", **fields.get("sync", {})}}


def small_job(
    folder: Path, name: str = "small", workers: int = 2, steps: int = 60, **fields: Any
) -> dict[str, Any]:
    """A declared job on blobs, with its output in `folder`/`name`. `fields` replace whole ones."""
    return {
        "name": name,
        "workers": workers,
        "device": DEVICE,
        "optimizer": {"kind": "adamw", "lr": 0.01},
        "model": mlp(),
        "data": fields.get("data") or write_blobs(folder / f"{name}-data"),
        "train": {"steps": steps, "batch": 16, "seed": 0},
        "output": str(folder / name),
        **gossiping(fields),
    }
