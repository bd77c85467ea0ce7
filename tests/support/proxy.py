"""A TCP proxy on loopback that can cut or slow its connections, or pass only so many bytes."""

import contextlib
import math
import socket
import threading
import time
from dataclasses import dataclass

from support.processes import reserve_port


@dataclass
class Flow:
    """One direction of one connection. What exceeds `limit` is swallowed."""

    source: socket.socket
    sink: socket.socket
    limit: float
    bytes_a_second: float
    received: int = 0

    @property
    def is_stuck(self) -> bool:
        return self.received > self.limit

    def pump(self) -> None:
        with contextlib.suppress(OSError):
            while data := self.source.recv(1 << 16):
                room = max(0, int(min(len(data), self.limit - self.received)))
                self.received += len(data)
                self.sink.sendall(data[:room])
                time.sleep(room / self.bytes_a_second)
        _hang_up(self.sink)


def _hang_up(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class Proxy(contextlib.AbstractContextManager["Proxy"]):
    """Forwards `port` to `target`. Without one, it reserves a port for a worker to listen on."""

    def __init__(self, target: int | None = None) -> None:
        self.limit = math.inf  # of each flow of the connections to come
        self.bytes_a_second = math.inf  # likewise
        self.inward: list[Flow] = []
        self.outward: list[Flow] = []
        self._reserved = reserve_port()
        self._flows_change = threading.Lock()
        self.target = target or self._reserved.getsockname()[1]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._forward(self._listener.accept()[0])

    def _forward(self, caller: socket.socket) -> None:
        try:
            callee = socket.create_connection(("127.0.0.1", self.target))
        except OSError:
            caller.close()
            return
        directions = ((self.inward, caller, callee), (self.outward, callee, caller))
        with self._flows_change:
            for flows, source, sink in directions:
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                flows.append(Flow(source, sink, self.limit, self.bytes_a_second))
                threading.Thread(target=flows[-1].pump, daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        return any(flow.is_stuck for flow in self.inward + self.outward)

    @property
    def inward_bytes(self) -> int:
        return sum(flow.received for flow in self.inward)

    def allow(self, more: float) -> None:
        """So many further bytes in each flow, open or to come. One that is stuck stays so."""
        with self._flows_change:
            self.limit = more
            for flow in self.inward + self.outward:
                if not flow.is_stuck:
                    flow.limit = flow.received + more

    def cut(self) -> None:
        """End the connections that are open now."""
        with self._flows_change:
            for flow in self.inward + self.outward:
                _hang_up(flow.source)

    def block(self) -> None:
        """The same, and new ones hear nothing until `unblock`."""
        self.limit = 0
        self.cut()

    def unblock(self) -> None:
        self.allow(math.inf)

    def __exit__(self, *failure: object) -> None:
        _hang_up(self._listener)
        self._acceptor.join()
        self.cut()
        for flow in self.inward + self.outward:
            flow.source.close()
        self._listener.close()
        self._reserved.close()
