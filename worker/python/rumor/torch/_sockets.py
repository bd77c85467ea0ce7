"""Ending the waits of a library that does not hand out its connections."""

import contextlib
import os
import socket
from collections.abc import Iterator


def _open_sockets() -> set[tuple[int, str]]:
    """Each descriptor with its inode, since the number alone is used again."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                found.add((int(name), target))
    return found


class Sockets:
    def __init__(self) -> None:
        self._collected: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        """Those that the process opens in the block."""
        before = _open_sockets()
        yield
        self._collected |= _open_sockets() - before

    def shut_down(self) -> None:
        """To their owner it is as if the other ends had closed."""
        for descriptor, _ in self._collected & _open_sockets():
            with (
                contextlib.suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
            ):
                if not copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    copy.shutdown(socket.SHUT_RDWR)
