"""What the checkpoints under an output hold, while workers write and prune them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open


@dataclass(frozen=True)
class File:
    path: Path
    step: int  # its folder's
    written_ns: int

    def is_parting(self) -> bool:
        with contextlib.suppress(OSError, SafetensorError), safe_open(self.path, "np") as image:
            return bool(image.metadata()["parting"] == "1")
        return False

    def weights(self) -> dict[str, np.ndarray]:
        """Empty if it is gone."""
        with contextlib.suppress(FileNotFoundError), safe_open(self.path, "np") as image:
            names = [name for name in list(image.keys()) if not name.startswith("state/")]
            return {name: image.get_tensor(name) for name in names}
        return {}


def files(output: Path) -> set[File]:
    found = set()
    # Path.glob gives up when a folder goes.
    for folder in list(output.glob("checkpoints/step-*")):
        with contextlib.suppress(FileNotFoundError):
            for path in folder.glob("rank-*.safetensors"):
                step = int(folder.name.removeprefix("step-"))
                found.add(File(path, step, path.stat().st_mtime_ns))
    return found
