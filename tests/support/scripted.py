"""Jobs whose workers are tests/system/scripted_loop.c, which says what their arguments mean."""

import json
import signal
from collections.abc import Iterable, Mapping

from support.cluster import Coordinator, Json
from support.jobs import gossiping
from support.processes import BUILD, DEVICE, Process, wait_until
from support.proxy import Proxy

SCRIPTED_LOOP = BUILD / "tests/system/scripted_loop"
ALGORITHMS: dict[str, Json] = {
    "gossip": {},
    "synchronous": {"staleness": 0, "every": 3},
    "allreduce": {"algorithm": "allreduce"},
    "local-sgd": {"algorithm": "average", "every": 4},
    "diloco": {"algorithm": "average", "every": 4, "outer": {"kind": "nesterov"}},
    "groups-slowmo": {"group": {"size": 2}, "outer": {"kind": "slowmo", "every": 4}},
    "run-ahead": {"staleness": 4},
}


def trace(worker: Process) -> list[Json]:
    """What it reported before each step and, last, after finishing."""
    return [json.loads(line) for line in worker.stdout.split("\n")[:-1]]


def held(worker: Process, point: str) -> Process:
    worker.wait_for_log(f"held at {point}\n")
    return worker


def release(*workers: Process) -> None:
    for worker in workers:
        worker.signal(signal.SIGUSR1)


def behind(proxy: Proxy) -> dict[str, object]:
    """The environment of a worker that lower ranks reach through `proxy`."""
    return {"RUMOR_PORTS": proxy.target, "RUMOR_ADVERTISE": f"127.0.0.1:{proxy.port}"}


class ScriptedJob:
    """`words` go to every worker, and `fields` into the job. `workers` has each rank's latest."""

    def __init__(
        self, coordinator: Coordinator, workers: int, *words: str, name: str = "job", **fields: Json
    ) -> None:
        self.coordinator = coordinator
        self.name = name
        self.url = coordinator.url
        self.workers: dict[int, Process] = {}
        self._words = words
        self._size = workers
        coordinator.create(
            {"name": name, "workers": workers, "device": DEVICE, **gossiping(fields)}
        )

    def start(self, rank: int, *words: str, env: Mapping[str, object] | None = None) -> Process:
        seat = {"RUMOR_COORDINATOR": self.url, "RUMOR_JOB": self.name, "RUMOR_RANK": rank}
        command = [SCRIPTED_LOOP, *self._words, *words]
        self.workers[rank] = self.coordinator.processes.start(
            command, f"{self.name}{rank}", {**seat, **(env or {})}
        )
        return self.workers[rank]

    def start_rest(self, *words: str) -> "ScriptedJob":
        for rank in sorted(set(range(self._size)) - set(self.workers)):
            self.start(rank, *words)
        return self

    def kill(self, *ranks: int) -> None:
        for rank in ranks:
            self.workers[rank].signal(signal.SIGKILL)
        for rank in ranks:
            self.workers.pop(rank).wait()

    def all_held(self, point: str) -> list[Process]:
        return [held(worker, point) for worker in self.workers.values()]

    def connects(self) -> None:
        """Wait until exactly `workers`, held or not, have their links in the job's epoch."""

        def connected(job: Json) -> bool:
            listed = self.coordinator.workers(self.name)
            epochs = {w["rank"]: w["epoch"] for w in listed if w["state"] != "lost"}
            return epochs == dict.fromkeys(self.workers, job["epoch"])

        self.coordinator.wait_for(self.name, connected, f"links on ranks {list(self.workers)}")

    def mixes(self, ranks: Iterable[int] | None = None, rounds: int = 3) -> None:
        """Wait until exactly these ranks (all, by default) complete more rounds in one epoch."""
        workers = [self.workers[rank] for rank in ranks or self.workers]
        first_rounds: dict[int, int] = {}

        def mixed() -> bool:
            for worker in workers:
                assert worker.returncode is None, f"{worker.name} ended: {worker.stderr}"
            last = [json.loads(line) for w in workers for line in w.stdout.split("\n")[-2:-1]]
            places = [(line["epoch"], line["live"]) for line in last]
            if not last or places != [(last[0]["epoch"], len(workers))] * len(workers):
                return False
            reached = [line["round"] for line in last]
            first = first_rounds.setdefault(last[0]["epoch"], max(reached))
            return bool(min(reached) >= first + rounds)

        wait_until(mixed, f"rounds on {[worker.name for worker in workers]}")

    def succeeds(self) -> Json:
        """All workers exit with 0 and the same finite weights. Returns the first one's report."""
        self.coordinator.wait_for_state(self.name, "succeeded")
        assert [worker.wait() for worker in self.workers.values()] == [0] * len(self.workers)
        finals = [trace(worker)[-1] for worker in self.workers.values()]
        assert len({final["bits"] for final in finals}) == 1, finals
        assert finals[0]["loss"] >= 0
        return finals[0]

    def finish(self) -> Json:
        for worker in self.workers.values():
            worker.signal(signal.SIGUSR2)
        return self.succeeds()

    def events(self, kind: str) -> Json:
        return self.coordinator.events(self.name, kind)

    def await_events(self, kind: str, count: int = 1) -> Json:
        return self.coordinator.await_events(self.name, kind, count)

    def lost_ranks(self) -> list[int]:
        return self.coordinator.lost_ranks(self.name)
