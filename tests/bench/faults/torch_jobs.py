"""One PyTorch model under Rumor, torchft and torchrun, each with its own way to recover.

Gradients are cheap, and the forward pass is padded by sleeping. Every worker is forked, so that no
system's recovery includes importing PyTorch.
"""

import contextlib
import ctypes
import functools
import gc
import http.server
import io
import itertools
import logging
import os
import signal
import socket
import time
import urllib.request
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

# Optimizers import it at their first use, which takes seconds.
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import rumor.torch as rt
from faults.hosts import Hosts
from faults.jobs import ENDLESS, Job, RumorJob
from rivals import links
from support.cluster import Json
from support.processes import wait_until


class PaddedModel(nn.Module):
    """All workers build the same, and each has gradients of its own."""

    TENSORS = 10

    def __init__(self, parameters: int, step_seconds: float, base: torch.Tensor | None = None):
        super().__init__()
        torch.manual_seed(0)
        sizes = [parameters // self.TENSORS] * self.TENSORS
        self.weights = nn.ParameterList(map(torch.randn, sizes))
        if base is not None:
            self.base = nn.Parameter(base, requires_grad=False)
        self._step_seconds = step_seconds
        torch.manual_seed(os.getpid())

    def forward(self) -> torch.Tensor:
        end = time.monotonic() + self._step_seconds
        batch = torch.randn_like(self.weights[0])
        loss = torch.stack([weights @ batch for weights in self.weights]).sum()
        time.sleep(max(0, end - time.monotonic()))
        return loss


Build = Callable[[], PaddedModel]


class RumorTorchJob(RumorJob):
    def __init__(self, hosts: Hosts, workers: int, build: Build, **fields: Json) -> None:
        super().__init__(hosts, workers, **fields)
        self.build = build

    def start(self, rank: int) -> int:
        self.pids[rank] = self.hosts.fork(f"worker{rank}", self._train, rank, rank in self.pids)
        return self.pids[rank]

    def _train(self, rank: int, is_newcomer: bool) -> None:
        self.hosts.enter(rank)
        os.environ.update(self.environment(rank))
        logging.basicConfig(level=logging.INFO)
        model = self.build()
        optimizer = rt.AdamW(model.weights.parameters())
        with rt.join(model, optimizer) as run:
            self.timeline.mark("joined", rank, run.step)
            for taken, step in enumerate(run.steps(ENDLESS)):
                model().backward()
                optimizer.step()
                optimizer.zero_grad()
                # A newcomer's first step only warms it up, and a fault may cut one short.
                if (taken or not is_newcomer) and run.step != step:
                    self.timeline.mark("step", rank, step)


def _state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _load(model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


class TorchftJob(Job):
    """With bf16 gradients at every step. A newcomer copies a peer."""

    MODULE = "torchft"
    _LIGHTHOUSE_PORT = 29510
    # The others wait for a heal in their all-reduce, so this must outlast one.
    _TIMEOUT_SECONDS = 8

    def __init__(self, hosts: Hosts, workers: int, build: Build) -> None:
        super().__init__(hosts, workers)
        self._build = build
        self._lighthouse = f"{hosts.hub}:{self._LIGHTHOUSE_PORT}"
        hosts.fork("lighthouse", self._serve)

    def start(self, rank: int) -> int:
        self.pids[rank] = self.hosts.fork(f"worker{rank}", self._train, rank)
        return self.pids[rank]

    def _serve(self) -> None:
        from torchft.coordination import LighthouseServer

        # The replacement is there at once, so the quickest quorum is one that counts to all workers
        # and does not wait for the dead one's heartbeat to lapse.
        _server = LighthouseServer(
            self._lighthouse,
            min_replicas=len(self.ranks),
            join_timeout_ms=20,
            quorum_tick_ms=10,
            heartbeat_timeout_ms=1000,
        )
        signal.pause()

    def _train(self, rank: int) -> None:
        import torchft

        self.hosts.enter(rank)
        # The collections below then skip all that was imported.
        gc.freeze()
        host = links.address(rank)
        # Peers fetch the state from this name, and the hosts have no names.
        socket.gethostname = lambda: host
        model = self._build()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        group = torchft.ProcessGroupGloo(timedelta(seconds=self._TIMEOUT_SECONDS))
        manager = torchft.Manager(
            pg=group,
            load_state_dict=functools.partial(_load, model, optimizer),
            state_dict=functools.partial(_state_of, model, optimizer),
            min_replica_size=1,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=store.port,
            lighthouse_addr=f"http://{self._lighthouse}",
            replica_id=f"replica{rank}",
            hostname=host,
            init_sync=False,
        )
        while True:
            manager.start_quorum()
            optimizer.zero_grad()
            model().backward()
            gradients = [weights.grad for weights in model.weights]
            bucket = torch.cat(gradients).bfloat16()
            manager.allreduce(bucket).wait()
            if not manager.should_commit():
                # Else those who are not next to the dead worker in the ring wait out the timeout.
                group.abort()
                gc.collect()
                continue
            for gradient, mean in zip(gradients, bucket.chunk(len(gradients)), strict=True):
                gradient.copy_(mean)
            optimizer.step()
            if manager.is_participating():
                self.timeline.mark("step", rank, manager.current_step())


class TorchrunJob(Job):
    """DDP with bf16 gradients, which restarts from a checkpoint, at the least that this can cost.

    One agent watches all hosts, so no rendezvous is held between them. Saving uses no link, and
    only the replacement fetches the checkpoint over its own.
    """

    _AGENT_PORT = 29400
    _STORE_PORT = 8000
    _SET_PARENT_DEATH_SIGNAL = 1

    def __init__(self, hosts: Hosts, workers: int, build: Build, checkpoint_every: int) -> None:
        super().__init__(hosts, workers)
        self._build = build
        self._every = checkpoint_every
        self._checkpoint = hosts.processes.folder / "checkpoint"
        self._victim = hosts.processes.folder / "victim"

    def start_all(self) -> None:
        folder = self._checkpoint.parent
        files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        with http.server.HTTPServer((self.hosts.hub, self._STORE_PORT), files) as server:
            self.hosts.fork("store", server.serve_forever)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=len(self.ranks),
            run_id="job",
            rdzv_backend="c10d",
            rdzv_endpoint=f"{self.hosts.hub}:{self._AGENT_PORT}",
            rdzv_configs={"is_host": True},
            local_addr=self.hosts.hub,
            max_restarts=ENDLESS,
            monitor_interval=0.01,
            start_method="fork",
        )
        self._agent = self.hosts.fork("torchrun", elastic_launch(config, self._train))

    def start(self, rank: int) -> int:
        """The agent does."""
        return self._agent

    def kill(self, rank: int) -> None:
        def find_worker() -> bool:
            self.pids = {mark.rank: mark.pid for mark in self.timeline.marks("joined")}
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{self.pids[rank]}/status").read_text()
                return f"PPid:\t{self._agent}\n" in status
            return False

        wait_until(find_worker, f"torchrun to start rank {rank}")
        self._victim.write_text(str(rank))
        super().kill(rank)

    def _read_checkpoint(self, rank: int) -> bytes:
        if self._victim.read_text() != str(rank):
            return self._checkpoint.read_bytes()
        url = f"http://{self.hosts.hub}:{self._STORE_PORT}/{self._checkpoint.name}"
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())

    def _train(self) -> None:
        rank = int(os.environ["RANK"])
        # Like the other systems' workers, since the kernel shares the cores out by session.
        os.setsid()
        ctypes.CDLL(None).prctl(self._SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        # The agent's handler would wait for the collective in which the worker stands.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.timeline.mark("joined", rank, 0)
        self.hosts.enter(rank)
        model, first = self._build(), 0
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if self._checkpoint.exists():
            state = torch.load(io.BytesIO(self._read_checkpoint(rank)))
            _load(model, optimizer, state)
            first = state["step"]
        # The agent's store outlives a restart, and would hand out the dead processes' addresses.
        store, _, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        ddp = nn.parallel.DistributedDataParallel(model, init_sync=False)
        ddp.register_comm_hook(None, bf16_compress_hook)
        for step in itertools.count(first):
            optimizer.zero_grad()
            ddp().backward()
            optimizer.step()
            if rank == 0 and (step + 1) % self._every == 0:
                unfinished = self._checkpoint.with_suffix(".new")
                torch.save({**_state_of(model, optimizer), "step": step + 1}, unfinished)
                unfinished.replace(self._checkpoint)
            self.timeline.mark("step", rank, step)
