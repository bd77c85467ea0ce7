"""Where a replica's ranks listen for each other. PyTorch encrypts nothing, so that is on their
machine or on a private network."""

import contextlib
import ctypes
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from rumor._world import Call, World
from rumor.errors import Error

LOOPBACK = "127.0.0.1"
_REPORT_BYTES = 300


def agree(world: World, ranks: list[int], uses_nccl: bool, timeout_seconds: float) -> str:
    """This rank's host. All of them call it, and all get an answer or the same error."""
    host = _bare(world.host)
    own = _own_address(host)
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME")
    objection = world.object_to_clear_text(own or "", interfaces and f"={interfaces}", uses_nccl)
    report = ctypes.create_string_buffer(f"{world.machine} {objection}".encode(), _REPORT_BYTES)
    call = Call("a replica's machines", timeout_seconds, ranks, needs_all=True)
    attendance = world.meet(call, ctypes.addressof(report), _REPORT_BYTES)
    reports = [
        ctypes.string_at(attendance.parts[i]).decode(errors="replace").partition(" ")
        for i in range(attendance.count)
    ]
    if world.machine and len({machine for machine, _, _ in reports}) == 1:
        return LOOPBACK
    for rank, (_, _, objection) in zip(ranks, reports, strict=False):
        if objection:
            raise Error(
                f"ranks {', '.join(map(str, ranks))} shard one replica across machines, and "
                f"PyTorch would send its weights unencrypted. Rank {rank} may not: {objection}. "
                "Put each replica on one machine, or set network.routes to private if only you "
                "can read the network between them",
                "precondition",
            )
    # A name may mean loopback here, as a Debian machine's own does, and something else to peers.
    return own if own and not ipaddress.ip_address(own).is_loopback else host


def _own_address(host: str) -> str | None:
    """The first of its numeric addresses that is this machine's."""
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        return None
    for family, kind, *_, address in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return str(address[0])
    return None


def _bare(host: str) -> str:
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    return host if is_bare_ipv6 else urlsplit(f"//{host}").hostname or host
