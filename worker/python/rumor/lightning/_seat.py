"""This process's place in the job. All of its Trainers share it."""

import os
import pickle
import socket
import zlib
from typing import TypeVar

import torch

import rumor.torch as rt
from rumor._worker import Worker
from rumor._world import World
from rumor.lightning._framework import pl
from rumor.lightning._refusals import refuse
from rumor.torch._meetings import Circle

Value = TypeVar("Value")


class Seat:
    def __init__(self, wants_gpu: bool) -> None:
        self.worker = Worker.current or Worker(None if wants_gpu else "cpu")
        self.device = rt.device()
        self.info = self.worker.info
        if self.info.workers != self.info.replicas:
            raise refuse("RumorStrategy with a sharded model", "give the grid only the axis `data`")
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.node_rank = 0
        # Between joining and the job's end, when workers are not at the same place in the script.
        self.is_training = False
        self.run: rt.Run | None = None
        self.is_first = False
        self.set_first(self.info.rank == 0)

    def set_first(self, is_first: bool) -> None:
        self.is_first = is_first
        pl.utilities.rank_zero_only.rank = 0 if is_first else max(self.info.rank, 1)  # type: ignore[attr-defined]

    def _circle(self) -> Circle:
        return Circle.of_job(World.of(self.worker))

    def find_neighbours(self) -> None:
        """`prepare_data` runs on local rank 0, which must be a host's lowest rank."""
        rank, own = self.info.rank, zlib.crc32(socket.gethostname().encode())
        met = self._circle().meet("gather of hosts", torch.tensor([own]))
        hosts = {other: int(host) for other, host in met.of.items()} | {rank: own}
        in_order = [hosts[other] for other in sorted(hosts)]
        self.local_rank = sum(host == own and other < rank for other, host in hosts.items())
        self.node_rank = list(dict.fromkeys(in_order)).index(own)
        # The job began without this process, and has a first worker already.
        if met.was_missed and not self.run:
            self.set_first(False)

    def barrier(self) -> None:
        self._circle().meet("barrier", torch.empty(0, dtype=torch.uint8))

    def broadcast(self, value: Value, source: int) -> Value:
        """The next live rank stands in for `source`. With nobody to tell it, one keeps its own."""
        circle, packed = self._circle(), pickle.dumps(value)
        sizes = circle.meet("broadcast's size", torch.tensor([len(packed)]))
        source = min(sizes.of, key=lambda rank: (rank < source, rank), default=self.info.rank)
        size = int(sizes.of.get(source, len(packed)))
        own = torch.frombuffer(bytearray(packed.ljust(size)[:size]), dtype=torch.uint8)
        given = circle.meet("broadcast", own, source=source).of.get(source)
        return value if given is None else pickle.loads(bytes(given.tolist()))


_taken: list[Seat] = []


def take_seat(wants_gpu: bool) -> Seat:
    if not _taken:
        _taken.append(Seat(wants_gpu))
    return _taken[0]
