"""The variables that torchrun would have set, for a worker whose launcher has not."""

import io
import os
import sys
from typing import ClassVar

from rumor import _abi

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Variables:
    # Left as they are, they would ask for the same rank in this process's next job.
    _ours: ClassVar[list[str]] = []

    def __init__(self) -> None:
        self._ours[:] = [name for name in _NAMES if name in self._ours or not os.environ.get(name)]
        # Adding a variable is unsafe once the library's threads run. It ignores an empty one.
        os.environ.update(dict.fromkeys(self._ours, ""))

    def fill(self, info: _abi.Info, device: str) -> None:
        # Scripts pick their GPU by the local rank.
        gpu = device.partition(":")[2]
        local_rank = gpu or os.environ.get("SLURM_LOCALID") or info.host_index
        values = (info.rank, info.workers, local_rank, max(info.host_workers, int(local_rank) + 1))
        for name, value in zip(_NAMES, values, strict=True):
            if name in self._ours:
                os.environ[name] = str(value)
        # A launcher keeps the last lines, and a buffer's would be late or die with the process.
        if "RUMOR_PROCESS_ID" in os.environ and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def remove(self) -> None:
        while self._ours:
            os.environ.pop(self._ours.pop(), None)
