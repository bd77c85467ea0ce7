"""The one training loop, and what is measured in it."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import gpt
import torch

from rivals import links
from rivals.methods import DDP, Method
from rivals.pace import Pace
from rivals.ranks import run_ranks
from rivals.tasks import Task
from rumor.torch.batches import Order, Position
from support import bench

# DDP arranges its buckets in these, and everybody's caches and sockets warm up.
WARM_UP_STEPS = 3


class _Moment(NamedTuple):
    seconds: float
    sent_bytes: int


@dataclass
class _Record:
    """Seconds count from when all ranks had built their models."""

    joined: float
    warm: _Moment
    last_step: _Moment
    timed_steps: int
    finished: float
    loss: float


@dataclass
class Outcome:
    steps: int
    # From before joining until the result is ready. Imports and validating are left out.
    seconds: float
    # Until the last rank has joined, and from the first rank's last step to the end.
    start_seconds: float
    finish_seconds: float
    # The time in which the ranks together compute a batch for each of them, once they are warm.
    step_seconds: float
    # The share of its rate that the busiest link carried meanwhile, with all headers.
    link_use: float
    loss: float
    account: str


def _now(task: Task) -> float:
    if task.device == "cuda":
        # Not the whole device, which would also wait for the transfers that are meant to overlap.
        torch.cuda.current_stream().synchronize()
    return time.monotonic()


def warm_up_steps(method: Method) -> int:
    return math.ceil(WARM_UP_STEPS / method.period) * method.period


def _train_rank(method: Method, task: Task, rank: int, meet: Callable[[], object]) -> _Record:
    # The same on every rank, so no method needs to send the first model.
    torch.manual_seed(task.seed)
    model = task.build().to(task.device)
    Pace(model, task.pace_seconds[rank] if task.pace_seconds else 0)
    meet()
    start = _now(task)
    trainer = method.join(task, model, rank)
    joined = _now(task) - start
    warm = _Moment(joined, links.sent_bytes())
    rate, timed_steps = method.rate_share * task.lr, 0
    for taken, step in enumerate(trainer.steps, 1):
        position = Position(step, step * task.workers, rank, task.workers)
        indices = Order(task.seed).indices(position, task.samples, task.batch, shuffle=True)
        trainer.optimizer.param_groups[0]["lr"] = rate * gpt.warmup_cosine(step, task.steps)
        trainer.model(task.batch_of(indices)).backward()
        trainer.update()
        trainer.optimizer.zero_grad()
        timed_steps += 1
        if taken == warm_up_steps(method) and step < task.steps - 1:
            warm, timed_steps = _Moment(_now(task) - start, links.sent_bytes()), 0
    last_step = _Moment(_now(task) - start, links.sent_bytes())
    trainer.finish()
    finished = _now(task) - start
    meet()
    validate = task.validation_loss if rank == 0 else None
    loss = validate(model) if validate else math.nan
    return _Record(joined, warm, last_step, timed_steps, finished, loss)


def train(method: Method, task: Task, network: links.Network | None = None) -> Outcome:
    """On loopback, or after links.isolate() on a network."""
    rates = network.bytes_a_second if network else (math.inf,) * task.workers

    def body(rank: int, meet: Callable[[], object]) -> _Record:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if network:
            links.plug_in(rank, rates[rank], network.round_trip_seconds)
        return _train_rank(method, task, rank, meet)

    with bench.scratch() as processes:
        host = links.renew_bridge() if network else "127.0.0.1"
        method.serve(processes, task.workers, task.device, host)
        records = run_ranks(task.workers, body, task.timeout_seconds)
        account = method.account()
    steps_a_second, link_use = 0.0, 0.0
    for record, rate in zip(records, rates, strict=True):
        seconds = record.last_step.seconds - record.warm.seconds
        steps_a_second += record.timed_steps / seconds
        sent = record.last_step.sent_bytes - record.warm.sent_bytes
        link_use = max(link_use, sent / seconds / rate)
    end = max(record.finished for record in records)
    return Outcome(
        steps=task.steps,
        seconds=end,
        start_seconds=max(record.joined for record in records),
        finish_seconds=end - min(record.last_step.seconds for record in records),
        step_seconds=task.workers / steps_a_second,
        link_use=link_use,
        loss=records[0].loss,
        account=account,
    )


def step_seconds(method: Method, task: Task) -> float:
    return train(method, task).step_seconds


def ddps(task: Task, bf16: bool = False) -> list[DDP]:
    """One bucket costs the least work, and several are sent during the backward pass."""
    return [DDP(task.model_bytes / 2**20 * share, bf16) for share in (2, 1 / 4, 1 / 8)]


def quickest_ddp(task: Task) -> DDP:
    trial = replace(task, steps=min(task.steps, 20), validation_loss=None)
    return min(ddps(task), key=lambda ddp: step_seconds(ddp, trial))


def setting(task: Task) -> str:
    return f"{task.workers} workers of one thread on {len(os.sched_getaffinity(0))} cores"
