"""What makes `init_process_group("rumor")` work. Importing this registers the backend."""

import importlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from rumor._worker import Worker, is_in_job
from rumor._world import World
from rumor.errors import Error
from rumor.torch._group import Group
from rumor.torch._meetings import Circle
from rumor.torch.run import device

NAME = "rumor"


class _OwnStore(Store):
    """This process's alone, since the rumor backend needs none. Others would wait on it in vain."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        if not self.check(keys):
            raise Error(
                'under init_process_group("rumor") the ranks share no store, so a group of gloo or '
                "NCCL cannot start. Call new_group() without a backend",
                "precondition",
            )


_STORE = _OwnStore()


def open_world() -> World | None:
    """None outside a job. In one it takes a rank, unless this process has had its run."""
    if not is_in_job():
        return None
    device()
    worker = Worker.latest()
    assert worker
    return World.of(worker)


def _place() -> tuple[int, int]:
    world = open_world()
    if world:
        return world.worker.info.rank, world.worker.info.workers
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise Error(
            'WORLD_SIZE is above 1, but the backend "rumor" is in no job, so each process would '
            "train alone. Start the script with `rumor run -n N -- python ...`, not with torchrun"
        )
    return 0, 1


def _create(options: Any, _backend_options: Any) -> Group:
    ranks = list(options.global_ranks_in_group)
    world = open_world()
    rank = world.worker.info.rank if world else 0
    if not ranks and (options.group_rank, options.group_size) != _place():
        raise Error(
            f"init_process_group was given rank {options.group_rank} of {options.group_size}, but "
            f"this worker is rank {rank} of {_place()[1]}; leave both out"
        )
    is_all = not ranks or len(ranks) == dist.get_world_size()
    ranks = ranks or list(range(options.group_size))
    return Group(Circle(world, rank, ranks, is_all, options.timeout.total_seconds()))


def _backend_being_started() -> str:
    """PyTorch makes its store before it looks at the backend, and does not tell the handler."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(dist.init_process_group).__code__:
        frame = frame.f_back
    return str(frame.f_locals["backend"]) if frame else ""


def _skip_store_for_rumor(scheme: str) -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    usual = handlers[scheme]

    def handler(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        if _backend_being_started() == NAME:
            return iter([(_STORE, *_place())])
        return usual(url, **options)  # type: ignore[no-any-return]

    handlers[scheme] = handler


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
for _scheme in ("env", "tcp", "file"):
    _skip_store_for_rumor(_scheme)
