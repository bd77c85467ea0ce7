"""The one training loop, and what is measured in it."""

import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import gpt
import torch
from torch import nn

from rivals import links
from rivals.methods import DDP, Method
from rivals.ranks import run_ranks
from rivals.tasks import Task
from rumor.torch.batches import Order, Position
from support import bench

# DDP arranges its buckets in these, and everybody's caches and sockets warm up.
_UNTIMED_STEPS = 3


@dataclass
class _Record:
    step_ends: list[float]
    updates: list[float]
    seconds: float
    loss: float


@dataclass
class Outcome:
    # From the first step until the result is ready; starting up and validating are left out.
    seconds: float
    # The time in which the ranks together compute a batch for each of them, once they are warm.
    step_seconds: float
    slowest_step_seconds: float
    # The usual time in the optimizer's step, which holds any wait, on the rank that waits least.
    update_seconds: float
    loss: float


class _Pace:
    """Sleeps just before the last gradient, so DDP can send the others meanwhile."""

    def __init__(self, model: nn.Module, seconds: float) -> None:
        self._seconds = seconds
        self._until = 0.0
        if seconds:
            next(model.parameters()).register_hook(self._sleep)

    def begin_step(self) -> None:
        self._until = time.monotonic() + self._seconds

    def _sleep(self, _gradient: torch.Tensor) -> None:
        time.sleep(max(0, self._until - time.monotonic()))


def _now(task: Task) -> float:
    if task.device == "cuda":
        # Not the whole device, which would also wait for the transfers that are meant to overlap.
        torch.cuda.current_stream().synchronize()
    return time.monotonic()


def _train_rank(method: Method, task: Task, rank: int, meet: Callable[[], object]) -> _Record:
    torch.manual_seed(task.seed)
    model = task.build().to(task.device)
    pace = _Pace(model, task.pace_seconds[rank] if task.pace_seconds else 0)
    trainer = method.join(task, model, rank)
    meet()
    start, step_ends, updates = _now(task), [], []
    for step in trainer.steps:
        pace.begin_step()
        position = Position(step, step * task.workers, rank, task.workers)
        indices = Order(task.seed).indices(position, task.samples, task.batch, shuffle=True)
        trainer.optimizer.param_groups[0]["lr"] = task.lr * gpt.warmup_cosine(step, task.steps)
        trainer.model(task.batch_of(indices)).backward()
        updates.append(bench.seconds(trainer.update))
        trainer.optimizer.zero_grad()
        step_ends.append(_now(task))
    trainer.finish()
    seconds = _now(task) - start
    meet()
    validate = task.validation_loss if rank == 0 else None
    return _Record(step_ends, updates, seconds, validate(model) if validate else math.nan)


def train(method: Method, task: Task, link_bytes_a_second: float | None = None) -> Outcome:
    """On loopback, or after links.isolate() on links of the given rate."""

    def body(rank: int, meet: Callable[[], object]) -> _Record:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if link_bytes_a_second:
            links.plug_in(rank, link_bytes_a_second)
        meet()
        return _train_rank(method, task, rank, meet)

    with bench.scratch() as processes:
        host = links.renew_bridge() if link_bytes_a_second else "127.0.0.1"
        method.serve(processes, task.workers, task.device, host)
        records = run_ranks(task.workers, body, task.timeout_seconds)
    timed = [record.step_ends[_UNTIMED_STEPS - 1 :] for record in records]
    rates = [(len(ends) - 1) / (ends[-1] - ends[0]) for ends in timed]
    return Outcome(
        seconds=max(record.seconds for record in records),
        step_seconds=task.workers / sum(rates),
        slowest_step_seconds=1 / min(rates),
        update_seconds=min(statistics.median(record.updates) for record in records),
        loss=records[0].loss,
    )


def step_seconds(method: Method, task: Task, link_bytes_a_second: float | None = None) -> float:
    return train(method, task, link_bytes_a_second).step_seconds


def step_milliseconds(
    methods: Mapping[str, Method], task: Task, times: int, link_bytes_a_second: float | None = None
) -> dict[str, bench.Figure]:
    takes = {
        name: functools.partial(step_seconds, method, task, link_bytes_a_second)
        for name, method in methods.items()
    }
    return {name: figure * 1000 for name, figure in bench.repeat(takes, times).items()}


def quickest_ddp(task: Task, link_bytes_a_second: float | None = None, bf16: bool = False) -> DDP:
    """One bucket costs the least work, and several are sent during the backward pass."""
    megabytes = task.model_bytes / 2**20
    candidates = [DDP(megabytes * share, bf16) for share in (2, 1 / 2, 1 / 4)]
    trial = replace(task, steps=min(task.steps, 20), validation_loss=None)
    return min(candidates, key=lambda ddp: step_seconds(ddp, trial, link_bytes_a_second))


def setting(task: Task) -> str:
    return f"{task.workers} workers of one thread on {len(os.sched_getaffinity(0))} cores"
