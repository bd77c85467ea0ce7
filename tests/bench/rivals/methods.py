"""The ways to keep replicas together: none, Rumor's, and PyTorch's DDP."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

import rumor.torch as rt
from rivals.tasks import Task
from support.cluster import Coordinator, Json
from support.processes import Processes


@dataclass
class Trainer:
    """One rank's parts of the training loop."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    steps: Iterable[int]
    update: Callable[[], object]
    # Leaves the job's result in rank 0's model.
    finish: Callable[[], object] = lambda: None


class Method:
    # Its steps repeat after so many.
    period = 1
    # Of the task's learning rate.
    rate_share = 1.0

    def serve(self, processes: Processes, workers: int, device: str, host: str) -> None:
        """Start what the ranks meet at. They are forked afterwards."""
        self.folder = processes.folder

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        raise NotImplementedError

    def account(self) -> str:
        """What it settled on, once the ranks have finished."""
        return ""

    def join_process_group(self, task: Task, rank: int) -> None:
        backend = "gloo" if task.device == "cpu" else "nccl"
        # NCCL refuses ranks on one GPU unless it takes them for separate hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
        store = f"file://{self.folder}/store"
        dist.init_process_group(backend, store, rank=rank, world_size=task.workers)


def torch_trainer(task: Task, model: nn.Module) -> Trainer:
    """With PyTorch's quickest AdamW and clipping."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, task.lr, task.betas, fused=True)

    def update() -> None:
        if task.max_grad_norm:
            nn.utils.clip_grad_norm_(parameters, task.max_grad_norm, foreach=True)
        optimizer.step()

    return Trainer(model, optimizer, range(task.steps), update)


def _rumor_trainer(task: Task, model: nn.Module) -> Trainer:
    optimizer = rt.AdamW(model.parameters(), task.lr, task.betas, max_grad_norm=task.max_grad_norm)
    run = rt.join(model, optimizer)
    return Trainer(model, optimizer, run.steps(task.steps), optimizer.step, run.finish)


@dataclass
class Alone(Method):
    """No communication: each rank trains a model of its own, with PyTorch's AdamW or Rumor's."""

    rumor_optimizer: bool = False

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        return (_rumor_trainer if self.rumor_optimizer else torch_trainer)(task, model)


def sync_in_words(sync: Json) -> str:
    every = f", every {sync['every']}" if sync.get("every", 1) > 1 else ""
    return f"{sync['algorithm']}, {sync.get('wire', 'fp32')}{every}"


class Rumor(Method):
    """With no fields, the job has no `sync`."""

    def __init__(self, **sync: Any) -> None:
        self._fields = {"sync": sync} if sync else {}
        self._fields["timeouts"] = {"leaseSeconds": 120}  # a busy machine must not cost a worker

    def serve(self, processes: Processes, workers: int, device: str, host: str) -> None:
        self._coordinator = Coordinator(processes, token=os.urandom(16).hex(), host=host)
        job = {"name": "bench", "workers": workers, "device": device}
        self._coordinator.create(job | self._fields)

    def enter_environment(self, rank: int) -> None:
        os.environ.update(
            self._coordinator.env,
            RUMOR_COORDINATOR=self._coordinator.url,
            RUMOR_JOB="bench",
            RUMOR_RANK=str(rank),
        )

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        self.enter_environment(rank)
        return _rumor_trainer(task, model)

    def account(self) -> str:
        for event in self._coordinator.events("bench", "sync"):
            print(f"    {event['message']}", flush=True)
        return sync_in_words(self._coordinator.job("bench")["sync"]["inForce"])


def _wrap(model: nn.Module, bucket_mb: float) -> nn.parallel.DistributedDataParallel:
    return nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=bucket_mb,
        gradient_as_bucket_view=True,
        static_graph=True,
        init_sync=False,
    )


@dataclass
class DDP(Method):
    bucket_mb: float = 25
    bf16: bool = False

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        self.join_process_group(task, rank)
        wrapped = _wrap(model, self.bucket_mb)
        if self.bf16:
            wrapped.register_comm_hook(None, bf16_compress_hook)
        return torch_trainer(task, wrapped)


@dataclass
class PowerSGD(Method):
    """With error feedback and a warm start, from the earliest step that PyTorch allows."""

    matrix_rank: int

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        self.join_process_group(task, rank)
        # One bucket: the hook's chained all-reduces of several would cross on gloo.
        wrapped = _wrap(model, bucket_mb=25)
        state = powerSGD_hook.PowerSGDState(
            None, self.matrix_rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
        )
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return torch_trainer(task, wrapped)
