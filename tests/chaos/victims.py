"""A job's processes, connections and disks, kept at full strength while faults strike them."""

import collections
import contextlib
import math
import random
import re
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import checkpoints
from disks import new_disk

from support.cluster import Coordinator, Json
from support.processes import WORKER, Process, wait_until
from support.proxy import Proxy
from support.scripted import behind

SPARED = 2  # training workers that no fault on single workers may touch
# 2 is for a rank that was resized away before its worker had joined.
ENDS = (1, 2, -signal.SIGKILL, -signal.SIGTERM)
HANG_SECONDS = 90

Fault = Iterator[list[int]]
T = TypeVar("T")


@dataclass
class Outage:
    fault: Fault
    ranks: list[int]
    ends: float


class Victims(contextlib.ExitStack):
    """Some faults end the job, and another then goes on with its training."""

    def __init__(self, coordinator: Coordinator, spec: Json, seed: int) -> None:
        super().__init__()
        self.coordinator = coordinator
        self.spec = spec
        self.name: str = spec["name"]
        self.size: int = spec["workers"]
        self.lease: float = spec["timeouts"]["leaseSeconds"]
        self.random = random.Random(seed)
        self.gateways = [self.enter_context(Proxy(coordinator.port)) for _ in range(self.size)]
        # Only rank 0 calls rank 1, so this carries one link and costs little.
        self.link = self.enter_context(Proxy())
        self.disk, self.rescue_disk = (
            self.enter_context(new_disk(coordinator.processes.folder / f"{self.name}-disk-{side}"))
            for side in "ab"
        )
        self.output = self.disk.path / "output"
        self.outages: list[Outage] = []
        self.dismissed: set[Process] = set()  # which may exit
        self.flipped: set[checkpoints.File] = set()
        self.events: collections.Counter[str] = collections.Counter()
        self.jobs = 0
        self.submit(self.name)

    def submit(self, name: str) -> None:
        self.name = name
        self.jobs += 1
        self.coordinator.create(self.spec | {"name": name, "output": str(self.output)})
        self.workers = [self._start(rank) for rank in range(self.size)]

    def count_events(self) -> None:
        """Once for each job, when no more are to come."""
        self.events.update(event["kind"] for event in self.coordinator.events(self.name))

    def _start(self, rank: int) -> Process:
        url = f"http://127.0.0.1:{self.gateways[rank].port}"
        command = [WORKER, "--coordinator", url, "--job", self.name, "--rank", rank]
        env = self.disk.env | {"RUMOR_RESCUE": self.rescue_disk.path}
        env |= behind(self.link) if rank == 1 else {}
        return self.coordinator.processes.start(command, f"worker{rank}", env)

    @property
    def busy(self) -> set[int]:
        """The ranks under a fault."""
        return {rank for outage in self.outages for rank in outage.ranks}

    def training(self) -> dict[int, Json]:
        """The coordinator's view of the active workers that are under no fault, by rank."""
        return {
            worker["rank"]: worker
            for worker in self.coordinator.workers(self.name)
            if worker["state"] == "active"
            and worker["rank"] not in self.busy
            and worker["pid"] == self.workers[worker["rank"]].pid
            and self.workers[worker["rank"]] not in self.dismissed
        }

    def pick(self, count: int) -> list[int]:
        """Random ranks, training or not; none if too few would be left to train."""
        free = sorted(set(range(self.size)) - self.busy)
        ranks = self.random.sample(free, min(count, len(free)))
        return ranks if self.can_spare(ranks) else []

    def can_spare(self, ranks: list[int]) -> bool:
        return self.busy.isdisjoint(ranks) and len(self.training().keys() - ranks) >= SPARED

    def send(self, ranks: list[int], number: int) -> None:
        """A signal that ends these workers."""
        for rank in ranks:
            self.dismissed.add(self.workers[rank])
            self.workers[rank].signal(number)

    def await_exits(self) -> None:
        """Of all workers, and none is replaced."""
        self.dismissed.update(self.workers)
        for worker in self.workers:
            worker.wait(HANG_SECONDS)
        self.require_no_crash()

    def require_no_crash(self) -> None:
        """That nothing has failed without being told to end, or by a signal that nobody sent."""
        for process in (*self.workers, self.coordinator.process):
            code = process.returncode
            if code and not (process in self.dismissed and code in ENDS):
                raise RuntimeError(f"{process.name} ended with {code}: {process.stderr[-500:]}")

    def repair(self, until: float = math.inf) -> None:
        # A repair may wait, and so come here again.
        while due := [outage for outage in self.outages if outage.ends <= until]:
            self.outages.remove(due[0])
            next(due[0].fault, None)

    def tend(self) -> None:
        """Repair what is due, and replace the workers that have gone."""
        self.require_no_crash()
        self.repair(time.monotonic())
        for rank, worker in enumerate(self.workers):
            if worker in self.dismissed and worker.returncode is not None and rank not in self.busy:
                self.require_no_crash()
                self.workers[rank] = self._start(rank)

    def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        def check() -> T | None:
            self.tend()
            return condition()

        return wait_until(check, what, HANG_SECONDS)

    def span(self) -> float:
        """Seconds for an outage, shorter or longer than a lease."""
        return self.random.uniform(0, 2 * self.lease)

    def sleep(self) -> None:
        time.sleep(self.span())


class Logs:
    """What workers write from now on, including those that have yet to start."""

    def __init__(self, job: Victims) -> None:
        self._job = job
        self._read = {worker: len(worker.stderr) for worker in job.workers}

    def of(self, worker: Process) -> str:
        return worker.stderr[self._read.get(worker, 0) :]

    def find(self, pattern: str) -> list[str]:
        """In those that hold the ranks now."""
        return [hit for worker in self._job.workers for hit in re.findall(pattern, self.of(worker))]
