"""Machines at several sites, made of network namespaces.

A bridge stands for the internet. An open host is plugged into it, and any other sits behind a
router of its own with NAT. All of it lives in a user namespace, so it needs no privileges and
touches none of the machine's own interfaces.
"""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import namespace
from support.cluster import Coordinator
from support.processes import BUILD, TIMEOUT, Command, Process, Processes

DELAY_LINE = BUILD / "tests/bench/delay_line"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_PUBLIC = "198.51.100"
# Every site uses the same private addresses, as real ones do.
_ROUTER, _INSIDE = "10.0.0.1", "10.0.0.2"


@dataclass(frozen=True)
class Link:
    """Between a site and the internet."""

    bytes_a_second: float
    round_trip_seconds: float


class Host(Processes):
    """A namespace with a host name. What it starts runs in there, and ends with `processes`."""

    def __init__(self, processes: Processes, name: str, within: "Host | None") -> None:
        super().__init__(processes.folder)
        self.started = processes.started
        self.name = name
        self.address = ""  # its own
        self.public_address = ""  # as the internet sees it
        self.port_name = ""  # of the bridge's port that leads to it
        self._own: list[Process] = []
        self._keeper, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._keeper.settimeout(TIMEOUT)
        unshare = [*within._enter, "unshare"] if within else ["unshare", "--map-root-user"]
        with theirs:
            self._process = subprocess.Popen(
                [*unshare, "--net", "--uts", sys.executable, "-IS", namespace.__file__],
                stdin=theirs.fileno(),
                stderr=subprocess.PIPE,
                text=True,
            )
        if not self._keeper.recv(256):
            self._keeper.close()
            pytest.skip(f"cannot make a network namespace: {self._process.communicate()[1]}")
        self.pid = self._process.pid
        self._enter: list[str] = ["nsenter", f"--target={self.pid}", "--preserve-credentials"]
        self._enter += ["--user", "--net", "--uts"]
        self.configure(f"hostname {name}", "ip link set lo up")

    def start(
        self,
        command: Command,
        name: str | None = None,
        env: Mapping[str, object] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        label = f"{self.name}-{name or Path(str(command[0])).name}"
        variables = {"no_proxy": "*", **(env or {})}
        self._own.append(super().start([*self._enter, *command], label, variables, cwd))
        return self._own[-1]

    def configure(self, *commands: str) -> None:
        """Run shell commands, such as `ip` and `nft`."""
        script = [*self._enter, "sh", "-ec", "\n".join(commands)]
        subprocess.run(script, check=True, timeout=TIMEOUT, env={"PATH": _PATH})

    def _open(self, request: str) -> int:
        self._keeper.send(request.encode())
        answer, descriptors, _, _ = socket.recv_fds(self._keeper, 256, 1)
        if not descriptors:
            pytest.skip(f"cannot open '{request}' in a namespace: {answer.decode()}")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def open_socket(
        self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        """A socket of this host, for use in this process."""
        opened = socket.socket(fileno=self._open(f"socket {family:d} {kind:d} {protocol}"))
        opened.settimeout(TIMEOUT)
        return opened

    def open_tap(self, name: str) -> int:
        return self._open(f"tap {name}")

    def kill(self) -> None:
        """As a power cut does: nobody is told, not even by a reset."""
        self.configure("ip link set eth0 down")
        for process in self._own:
            process.kill_family()

    def close(self) -> None:
        self._keeper.close()
        self._process.communicate(timeout=TIMEOUT)


class HostedCoordinator(Coordinator):
    """Runs on `host`, where this process reaches it by loopback."""

    def __init__(self, host: Host, *flags: object, token: str) -> None:
        self._machine = host
        super().__init__(host, *flags, token=token, host="0.0.0.0", port=7460)

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = self._machine.open_socket()
        connection.sock.connect(("127.0.0.1", self.port))
        return connection


class Sites(contextlib.ExitStack):
    """Skips the test where the machine does not allow it."""

    def __init__(self, processes: Processes) -> None:
        super().__init__()
        for tool in ("unshare", "nsenter", "ip", "tc", "nft"):
            if not shutil.which(tool, path=_PATH):
                pytest.skip(f"{tool} is not installed")
        self._processes = processes
        self._ports = 0
        self.internet = Host(processes, "internet", None)
        self.callback(self.internet.close)
        self.internet.configure("ip link add name hub type bridge", "ip link set hub up")

    def host(
        self, name: str, nat: bool = False, link: Link | None = None, forwards: bool = False
    ) -> Host:
        """With `nat` it can call out, and nobody can call it, unless the router `forwards` all
        that comes to its public address, as a cloud does."""
        host = self._namespace(name)
        edge = self._namespace(f"{name}-router") if nat else host
        self._ports += 1
        host.port_name = f"port{self._ports}"
        host.address = host.public_address = f"{_PUBLIC}.{self._ports}"
        self._plug_in(edge, host.port_name, link)
        edge.configure(f"ip address add {host.public_address}/24 dev eth0")
        if nat:
            host.address = _INSIDE
            self._put_behind(edge, host)
        if forwards:
            edge.configure(
                "nft 'add chain ip nat in { type nat hook prerouting priority dstnat; }'",
                f"nft add rule ip nat in iifname eth0 dnat to {_INSIDE}",
            )
        return host

    def _namespace(self, name: str) -> Host:
        host = Host(self._processes, name, self.internet)
        self.callback(host.close)
        return host

    def _plug_in(self, edge: Host, port: str, link: Link | None) -> None:
        if link:
            self._lay_delay_line([edge.open_tap("eth0"), self.internet.open_tap(port)], link)
            limit = f"root tbf rate {8 * link.bytes_a_second:.0f}bit burst 3400 latency 200ms"
            edge.configure(f"tc qdisc add dev eth0 {limit}")
            self.internet.configure(f"tc qdisc add dev {port} {limit}")
        else:
            self.internet.configure(f"ip link add {port} type veth peer name eth0 netns {edge.pid}")
        self.internet.configure(f"ip link set {port} master hub up")
        edge.configure("ip link set eth0 up")

    def _lay_delay_line(self, taps: list[int], link: Link) -> None:
        microseconds = round(link.round_trip_seconds / 2 * 1e6)
        line = subprocess.Popen([DELAY_LINE, *map(str, taps), str(microseconds)], pass_fds=taps)
        self.enter_context(line)
        self.callback(line.kill)
        for tap in taps:
            os.close(tap)

    def _put_behind(self, router: Host, host: Host) -> None:
        router.configure(
            f"ip link add lan type veth peer name eth0 netns {host.pid}",
            f"ip address add {_ROUTER}/24 dev lan",
            "ip link set lan up",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            "nft add table ip nat",
            "nft 'add chain ip nat out { type nat hook postrouting priority srcnat; }'",
            "nft add rule ip nat out oifname eth0 masquerade",
        )
        host.configure(
            f"ip address add {_INSIDE}/24 dev eth0",
            "ip link set eth0 up",
            f"ip route add default via {_ROUTER}",
        )
