"""A worker that only talks to the coordinator, in Connect's JSON, one call at a time."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from support.cluster import Coordinator, Json, Response
from support.jobs import gossiping
from support.processes import ROOT

RELEASE = re.findall(r"^VERSION := (\S+)", (ROOT / "Makefile").read_text(), re.M)[0]


class Talker:
    def __init__(self, coordinator: Coordinator, job: str, rank: int, token: str = "") -> None:
        self.coordinator = coordinator
        self.rank = rank
        self.identity = {"job": job, "workerId": uuid.uuid4().hex, "release": RELEASE}
        self.standing: Json = {"sequence": 0, "progress": {}}
        self.directive: Json = {"version": 0, "epoch": 0}
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def request(self, method: str, **fields: Json) -> Response:
        body = {"identity": self.identity, **fields}
        if method not in ("Declare", "GetTasks"):
            self.standing["sequence"] += 1
            body["standing"] = self.standing
        path = f"/rumor.v1.Coordinator/{method}"
        return self.coordinator.request("POST", path, body, self._headers)

    def call(self, method: str, **fields: Json) -> Json:
        """The answer to a request that must succeed."""
        reply = self.request(method, **fields)
        if reply.status != 200:
            raise AssertionError(f"{method} gave {reply.status}: {reply.body!r}")
        if directive := reply.json.get("directive"):
            self.directive = directive
            self.standing["seenEpoch"] = max(directive["epoch"], self.standing.get("seenEpoch", 0))
        return reply.json

    def try_join(self) -> Response:
        return self.request("Join", rank=self.rank, host="talker", backends=["cpu"])

    def join(self) -> Json:
        joined = self.call("Join", rank=self.rank, host="talker", backends=["cpu"])
        self.identity["jobId"] = joined["jobId"]
        return joined

    def beat(self, **metrics: Json) -> Json:
        """One long poll; returns the directive."""
        version = self.directive["version"]
        return self.call("Heartbeat", knownVersion=version, metrics=metrics)["directive"]

    def enter(self, epoch: int) -> Json:
        """Come up in that epoch or a later one, and return the assignment."""
        self.call("Declare", layout={})
        self.standing["activity"] = "ACTIVITY_TRAINING"
        for _ in range(200):
            if self.directive["epoch"] < epoch:
                self.beat()
                continue
            address = f"talker:{self.rank}"
            answer = self.call("EnterEpoch", epoch=self.directive["epoch"], address=address)
            if assignment := answer.get("assignment"):
                done = dict.fromkeys(("upEpoch", "doneEpoch", "mixedEpoch"), assignment["epoch"])
                self.standing |= {"holding": True, **done}
                self.call("Report")
                return assignment
        raise TimeoutError(f"rank {self.rank} never got an assignment: {self.directive}")


def enter_together(talkers: list[Talker], epoch: int) -> list[Json]:
    with ThreadPoolExecutor(len(talkers)) as pool:
        return list(pool.map(lambda talker: talker.enter(epoch), talkers))


def start_talkers(coordinator: Coordinator, workers: int, **fields: Json) -> list[Talker]:
    """A job named `talk` in its first epoch. Unless told otherwise, its leases never run out."""
    spec = {
        "name": "talk",
        "workers": workers,
        "timeouts": {"leaseSeconds": 600},
        **gossiping(fields),
    }
    coordinator.create(spec)
    talkers = [Talker(coordinator, "talk", rank) for rank in range(workers)]
    for talker in talkers:
        talker.join()
    enter_together(talkers, 1)
    return talkers
