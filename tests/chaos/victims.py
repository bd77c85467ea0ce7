"""A job's processes and connections, kept at full strength while faults strike them."""

import contextlib
import random
import signal
import time

from support.cluster import Coordinator, Json
from support.processes import WORKER, Process
from support.proxy import Proxy
from support.scripted import behind

SPARED = 2  # training workers that no fault on single workers may touch
# 2 is for a rank that was resized away before its worker had joined.
ENDS = (1, 2, -signal.SIGKILL, -signal.SIGTERM)


class Victims(contextlib.ExitStack):
    def __init__(self, coordinator: Coordinator, spec: Json, seed: int) -> None:
        super().__init__()
        self.coordinator = coordinator
        self.name: str = spec["name"]
        self.size: int = spec["workers"]
        self.lease: float = spec["timeouts"]["leaseSeconds"]
        self.random = random.Random(seed)
        self.gateways = [self.enter_context(Proxy(coordinator.port)) for _ in range(self.size)]
        # Only rank 0 calls rank 1, so this carries one link and costs little.
        self.link = self.enter_context(Proxy())
        self.busy: set[int] = set()  # ranks under a fault
        self.dismissed: set[Process] = set()  # which may exit
        coordinator.create(spec)
        self.workers = [self._start(rank) for rank in range(self.size)]

    def _start(self, rank: int) -> Process:
        url = f"http://127.0.0.1:{self.gateways[rank].port}"
        command = [WORKER, "--coordinator", url, "--job", self.name, "--rank", rank]
        env = behind(self.link) if rank == 1 else {}
        return self.coordinator.processes.start(command, f"worker{rank}", env)

    def pick(self, count: int) -> list[int]:
        """Random ranks, training or not; none if too few would be left to train."""
        free = sorted(set(range(self.size)) - self.busy)
        ranks = self.random.sample(free, min(count, len(free)))
        return ranks if self.can_spare(ranks) else []

    def can_spare(self, ranks: list[int]) -> bool:
        training = {
            worker["rank"]
            for worker in self.coordinator.workers(self.name)
            if worker["state"] == "active" and worker["pid"] == self.workers[worker["rank"]].pid
        }
        return self.busy.isdisjoint(ranks) and len(training - self.busy - set(ranks)) >= SPARED

    def send(self, ranks: list[int], number: int) -> None:
        """A signal that ends these workers."""
        for rank in ranks:
            self.dismissed.add(self.workers[rank])
            self.workers[rank].signal(number)

    def replace_dismissed(self) -> None:
        for rank, worker in enumerate(self.workers):
            if worker in self.dismissed and worker.returncode is not None and rank not in self.busy:
                self.workers[rank] = self._start(rank)

    def crashed(self) -> list[Process]:
        """Whatever has failed without having been told to end, or by a signal that nobody sent."""
        return [
            process
            for process in (*self.workers, self.coordinator.process)
            if process.returncode and not (process in self.dismissed and process.returncode in ENDS)
        ]

    def span(self) -> float:
        """Seconds for an outage, shorter or longer than a lease."""
        return self.random.uniform(0, 2 * self.lease)

    def sleep(self) -> None:
        time.sleep(self.span())
