"""A job on hosts.py's hosts, whose workers can be killed and replaced."""

import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from faults.hosts import Hosts
from faults.timeline import Mark
from support.cluster import Coordinator, Json
from support.processes import BUILD, wait_until

PATIENCE_SECONDS = 180
ENDLESS = 10**8
# The weights and AdamW's two moments.
STATE_BYTES_A_PARAMETER = 12
SYNCS: dict[str, Json] = {
    "gossip": {"algorithm": "gossip"},
    "allreduce": {"algorithm": "allreduce"},
    "allreduce, int4": {"algorithm": "allreduce", "wire": "int4"},
    "stream": {"algorithm": "stream", "wire": "int4", "every": 4},
    "the default": None,
}


class Replacement(NamedTuple):
    pid: int
    time: float


class Job:
    """Any system's. `pids` has the process that was started last for each rank."""

    def __init__(self, hosts: Hosts, workers: int) -> None:
        self.hosts = hosts
        self.timeline = hosts.timeline
        self.ranks = range(workers)
        self.pids: dict[int, int] = {}

    def start(self, rank: int) -> int:
        raise NotImplementedError

    def start_all(self) -> None:
        for rank in self.ranks:
            self.start(rank)

    def kill(self, rank: int) -> None:
        os.kill(self.pids[rank], signal.SIGKILL)

    def replace(self, rank: int) -> Replacement:
        self.kill(rank)
        return Replacement(self.start(rank), time.monotonic())

    def replace_oldest(self, times: int, period_seconds: float) -> list[Replacement]:
        """Returns a period after the last."""
        start, replacements = time.monotonic(), []
        for turn in range(times):
            replacements.append(self.replace(turn % len(self.ranks)))
            time.sleep(max(0, start + (turn + 1) * period_seconds - time.monotonic()))
        return replacements

    def await_mark(self, kind: str, pid: int) -> Mark:
        marks = wait_until(
            lambda: self.timeline.marks(kind, pid), f"'{kind}' of {pid}", PATIENCE_SECONDS
        )
        return marks[0]

    def await_steps(self, ranks: Sequence[int], count: int, seconds: float = 0) -> float:
        """Returns the time, once `seconds` have passed and each rank has ended `count` steps."""
        now = time.monotonic()
        time.sleep(seconds)

        def have_stepped() -> bool:
            ends = map(self.timeline.step_ends, ranks)
            return all(sum(end > now for end in own) >= count for own in ends)

        wait_until(have_stepped, f"{count} steps of ranks {list(ranks)}", PATIENCE_SECONDS)
        return time.monotonic()


class RumorJob(Job):
    """`fields` are the job's, and None leaves one out."""

    NAME = "job"

    def __init__(self, hosts: Hosts, workers: int, **fields: Json) -> None:
        super().__init__(hosts, workers)
        self.coordinator = Coordinator(hosts.processes, token=os.urandom(16).hex(), host=hosts.hub)
        self.coordinator.create({"name": self.NAME, "workers": workers, "device": "cpu", **fields})

    def environment(self, rank: int) -> dict[str, str]:
        return {
            "RUMOR_COORDINATOR": self.coordinator.url,
            **self.coordinator.env,
            "RUMOR_JOB": self.NAME,
            "RUMOR_RANK": str(rank),
            "RUMOR_RESCUE": str(self.hosts.processes.folder),
        }

    def sync(self) -> str:
        """The one in force."""
        sync = self.coordinator.job(self.NAME)["sync"]["inForce"]
        every = f", every {sync['every']}" if sync["every"] > 1 else ""
        return f"{sync['algorithm']}, {sync['wire']}{every}"


class Loop(NamedTuple):
    """What bench_heals.c trains. `parameters` is a multiple of 500,000."""

    parameters: int
    step_seconds: float
    steps: int = ENDLESS

    @property
    def state_bytes(self) -> int:
        return STATE_BYTES_A_PARAMETER * self.parameters


class PaddedJob(RumorJob):
    def __init__(self, hosts: Hosts, workers: int, loop: Loop, **fields: Json) -> None:
        super().__init__(hosts, workers, **fields)
        self.loop = loop

    def start(self, rank: int, seed: int = 0) -> int:
        """`seed` decides the first weights."""
        parameters, step_seconds, steps = self.loop
        program = [*self.hosts.launcher(rank), BUILD / "tests/bench/bench_heals"]
        command = [*program, self.timeline.path, parameters, steps, step_seconds, seed]
        worker = self.hosts.processes.start(command, f"worker{rank}", self.environment(rank))
        self.pids[rank] = worker.pid
        return worker.pid
