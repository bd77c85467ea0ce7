"""Keeps a network namespace alive, and opens sockets and TAP devices in it for its parent.

Its standard input is a Unix socket of datagrams, and it ends when that closes. A request is
`socket FAMILY TYPE PROTOCOL` or `tap NAME`. The answer carries a descriptor, or else the error.
"""

import fcntl
import os
import socket
import struct

_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def _open(kind: str, *words: str) -> int:
    return open_tap(*words) if kind == "tap" else socket.socket(*map(int, words)).detach()


def _serve(parent: socket.socket) -> None:
    parent.send(b"ready")
    while request := parent.recv(256):
        try:
            descriptor = _open(*request.decode().split())
        except OSError as error:
            parent.send(str(error).encode())
            continue
        socket.send_fds(parent, [b"opened"], [descriptor])
        os.close(descriptor)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
