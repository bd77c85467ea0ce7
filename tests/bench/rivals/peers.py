"""The peers that are packages of their own (tests/requirements-bench.txt)."""

import importlib
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import nn

from rivals import links
from rivals.methods import Method, Trainer, torch_trainer
from rivals.tasks import Task


def why_missing(module: str) -> str | None:
    """Imports a peer ahead of the forks."""
    # torchft reads this on import, and would log every quorum.
    os.environ["RUST_LOG"] = "error"
    # fairscale calls this on import, for a layer that is not used here, and PyTorch has dropped it.
    vars(torch.jit).setdefault("script", lambda function: function)
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError) as error:
        return f"did not run: {error}"
    return None


def _halves(model: nn.Module) -> list[nn.Module]:
    parameters = sorted(model.parameters(), key=torch.numel)
    return [nn.ParameterList(parameters[half::2]) for half in range(2)]


@dataclass
class DiLoCo(Method):
    """torchft's, on links.py's network. The task's steps are a multiple of `every`."""

    MODULE = "torchft.local_sgd"
    _LIGHTHOUSE_PORT = 29510

    every: int
    outer_lr: float
    outer_momentum: float
    rate_share: float = 1.0
    # Above 0 it streams: each half of the model is in flight for so many steps.
    delay: int = 0

    def __post_init__(self) -> None:
        self.period = self.every

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        import torchft
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        if rank == 0:
            self._lighthouse = LighthouseServer(
                f"{links.address(0)}:{self._LIGHTHOUSE_PORT}",
                min_replicas=task.workers,
                heartbeat_timeout_ms=120_000,
            )
        host = links.address(rank)
        self._store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(),
            load_state_dict=model.load_state_dict,
            state_dict=model.state_dict,
            min_replica_size=task.workers,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=self._store.port,
            lighthouse_addr=f"http://{links.address(0)}:{self._LIGHTHOUSE_PORT}",
            replica_id=f"replica{rank}",
            hostname=host,
            heartbeat_interval=timedelta(seconds=1),
            init_sync=False,
        )
        trainer = torch_trainer(task, model)
        fragments = _halves(model) if self.delay else [model]
        outer = [
            torch.optim.SGD(part.parameters(), self.outer_lr, self.outer_momentum, nesterov=True)
            for part in fragments
        ]
        diloco = DiLoCo(
            manager,
            fragments,
            trainer.optimizer,
            outer,
            self.every,
            use_bucketization=True,
            fragment_sync_delay=self.delay,
            fragment_update_alpha=0.5 if self.delay else 0,
        )
        diloco.__enter__()
        # Connects, which would otherwise hold up the first exchange.
        manager.start_quorum()
        return trainer


class SGP(Method):
    """fairscale's stochastic gradient push. It needs a GPU, and refuses its own `overlap`."""

    MODULE = "fairscale.experimental.nn.data_parallel"

    def join(self, task: Task, model: nn.Module, rank: int) -> Trainer:
        fairscale = importlib.import_module(self.MODULE)
        # All ranks send first, each on another communicator, so connecting then could deadlock.
        os.environ["NCCL_RUNTIME_CONNECT"] = "0"
        self.join_process_group(task, rank)
        # No outer step, as in Rumor's default.
        wrapped = fairscale.SlowMoDistributedDataParallel(
            model,
            nprocs_per_node=1,
            slowmo_base_algorithm=fairscale.SlowMoBaseAlgorithm.SGP,
            slowmo_momentum=0,
        )
        trainer = torch_trainer(task, wrapped)
        local_update = trainer.update

        def update() -> None:
            local_update()
            wrapped.perform_slowmo(trainer.optimizer)

        trainer.update = update
        return trainer
