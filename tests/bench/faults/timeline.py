"""A file to which all workers of a job append what they have done, with the machine's clock."""

import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Mark(NamedTuple):
    kind: str  # joined, step or finished
    rank: int
    pid: int
    step: int
    time: float
    # The most resident memory since the process's last mark. Only bench_heals.c gives it.
    peak_bytes: int


class Timeline:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._marks: list[Mark] = []
        self._read_bytes = 0

    def mark(self, kind: str, rank: int, step: int) -> None:
        with self.path.open("a") as file:
            file.write(f"{kind} {rank} {os.getpid()} {step} {time.monotonic()} 0\n")

    def marks(self, kind: str | None = None, pid: int | None = None) -> list[Mark]:
        with self.path.open() as file:
            file.seek(self._read_bytes)
            lines = file.read().split("\n")[:-1]
        for line in lines:
            self._read_bytes += len(line) + 1
            what, rank, who, step, at, peak = line.split()
            self._marks.append(Mark(what, int(rank), int(who), int(step), float(at), int(peak)))
        return [m for m in self._marks if kind in (None, m.kind) and pid in (None, m.pid)]

    def step_ends(self, rank: int) -> list[float]:
        """When a rank's steps ended. One that is taken again, by any process, counts only once."""
        ends: dict[int, float] = {}
        for mark in self.marks("step"):
            if mark.rank == rank:
                ends.setdefault(mark.step, mark.time)
        return sorted(ends.values())

    def pace(self, ranks: Iterable[int], start: float, end: float) -> float:
        """Steps a second of all these ranks together. A step across either end counts in part."""
        steps = 0.0
        for ends in filter(None, map(self.step_ends, ranks)):
            before, after = np.interp([start, end], ends, range(len(ends)))
            steps += after - before
        return float(steps) / (end - start)

    def step_seconds(self, ranks: Iterable[int], start: float, end: float) -> list[float]:
        """How long the steps took that ended between `start` and `end`."""
        return [
            ended - began
            for rank in ranks
            for began, ended in itertools.pairwise(self.step_ends(rank))
            if start < ended <= end
        ]
