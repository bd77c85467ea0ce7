"""PyTorch's own gloo or NCCL groups over the ranks of one replica, which live and die together."""

import ctypes
import logging
import os
import socket
import threading
import time
from ctypes import c_void_p
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store, TCPStore

from rumor import _abi
from rumor._world import Call, World
from rumor.grid import Grid
from rumor.torch import _address, _backend
from rumor.torch._sockets import Sockets
from rumor.torch.run import device

_logger = logging.getLogger("rumor")
_HOST, _GPU = "rumor_gloo", "rumor_nccl"
_TIMEOUT = timedelta(minutes=30)
# All have just met, so one that takes longer to connect has died.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_ADDRESS_BYTES = 300
_WATCH_SECONDS = 0.25


@dataclass
class _Groups:
    default: dist.ProcessGroup | None
    device: dist.ProcessGroup
    host: dist.ProcessGroup


_groups: dict[str, _Groups] = {}
_gloo_sockets = Sockets()
_host = _address.LOOPBACK


def axis_group(axis: str) -> dist.ProcessGroup:
    """For tensors on this worker's device. All of its ranks make their first call together."""
    return _find(axis).device


def host_group(axis: str) -> dist.ProcessGroup:
    """A second group of the same ranks, for tensors on the host."""
    return _find(axis).host


def is_broken() -> bool:
    """Whether one of those ranks is lost, so that this process must be replaced too."""
    return World.current is not None and World.current.lost_companion() is not None


def _find(axis: str) -> _Groups:
    global _host
    if not dist.is_initialized():
        dist.init_process_group(_backend.NAME)
    if axis not in _groups or _groups[axis].default is not dist.group.WORLD:
        ranks = _ranks_along(axis)
        if World.current and len(ranks) > 1:
            on_gpu = device().type == "cuda"
            _host = _address.agree(World.current, ranks, on_gpu, _TIMEOUT.total_seconds())
        groups: list[Any] = [
            dist.new_group(ranks, _TIMEOUT, backend, use_local_synchronization=True)
            for backend in (_GPU if device().type == "cuda" else _HOST, _HOST)
        ]
        _groups[axis] = _Groups(dist.group.WORLD, *groups)
        if World.current and len(ranks) > 1:
            watch = (World.current, groups[0] if device().type == "cuda" else None)
            threading.Thread(target=_watch, args=watch, name="rumor-replica", daemon=True).start()
    return _groups[axis]


def _ranks_along(axis: str) -> list[int]:
    world = _backend.open_world()
    if not world:
        return [dist.get_rank()]
    rank: int = world.worker.info.rank
    grid = Grid._copy(c_void_p(_abi.function("worker_grid")(world.worker.handle)))
    return next((list(g) for g in grid.groups(axis) if rank in g), [rank])


def _is_own(host: str) -> bool:
    """As for a worker's own port, anything but a numeric address here means all interfaces."""
    try:
        family, kind, *_, address = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _serve_store() -> TCPStore:
    family = socket.AF_INET6 if ":" in _host else socket.AF_INET
    listener = socket.create_server((_host if _is_own(_host) else "", 0), family=family)
    return TCPStore(
        _host if _is_own(_host) else "localhost",
        listener.getsockname()[1],
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _meet_at_store(ranks: list[int]) -> Store:
    """The first rank serves it. A replacement waits here until the others have been replaced."""
    world = World.current
    if not world or len(ranks) == 1:
        return HashStore()
    store = _serve_store() if world.worker.info.rank == ranks[0] else None
    address = ctypes.create_string_buffer(
        f"{_host} {store.port}".encode() if store else b"", _ADDRESS_BYTES
    )
    call = Call("a replica's group", _TIMEOUT.total_seconds(), ranks, ranks[0], needs_all=True)
    attendance = world.meet(call, ctypes.addressof(address), _ADDRESS_BYTES)
    host, port = ctypes.string_at(attendance.parts[0]).decode().split()
    return store or TCPStore(host, int(port), timeout=_CONNECT_TIMEOUT)


def _create_gloo(options: Any, _backend_options: Any) -> Any:
    settings: Any = _CONNECT_TIMEOUT
    # Gloo would go by the machine's name, which often means loopback.
    if _is_own(_host) and not os.environ.get("GLOO_SOCKET_IFNAME"):
        settings = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        settings._timeout = _CONNECT_TIMEOUT
        settings._devices = [dist.ProcessGroupGloo.create_device(hostname=_host)]
    store = _meet_at_store(list(options.global_ranks_in_group))
    with _gloo_sockets.collect():
        backend = dist.ProcessGroupGloo(store, options.group_rank, options.group_size, settings)
    backend._set_default_timeout(options.timeout)
    return backend


def _create_nccl(options: Any, _backend_options: Any) -> Any:
    settings = dist.ProcessGroupNCCL.Options()
    settings._timeout = options.timeout
    settings.global_ranks_in_group = options.global_ranks_in_group
    settings.group_name = options.group_id
    store = _meet_at_store(list(options.global_ranks_in_group))
    return dist.ProcessGroupNCCL(store, options.group_rank, options.group_size, settings)


def _watch(world: World, gpu_group: dist.ProcessGroup | None) -> None:
    """A frozen rank keeps its connections open, and NCCL may not notice a dead one. Ending the
    collectives, and not the process, lets this rank save what may be a shard's last copy."""
    while (rank := world.lost_companion()) is None:
        if World.current is not world:
            return
        time.sleep(_WATCH_SECONDS)
    cause = f"rank {rank} of this replica is lost"
    _logger.warning(
        "rumor: %s, so nothing waits for it any longer, and its collectives fail", cause
    )
    if world.worker.handle:
        world.worker.stop_because(cause)
    # Gloo has no abort.
    _gloo_sockets.shut_down()
    if gpu_group:
        gpu_group.abort()


dist.Backend.register_backend(_HOST, _create_gloo, extended_api=True, devices=["cpu"])
dist.Backend.register_backend(_GPU, _create_nccl, extended_api=True, devices=["cuda"])
