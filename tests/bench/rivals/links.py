"""Links of a set rate: a network namespace for each rank, joined by veth pairs to one bridge.

All of it lives in a user namespace, so it needs no privileges, touches none of the machine's own
interfaces, and ends with the benchmark.
"""

import contextlib
import ctypes
import functools
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from support.namespace import open_tap
from support.processes import BUILD

_HUB = "10.0.0.254"
_CLONE_NEWNET = 0x40000000
_DELAY_LINE = BUILD / "tests/bench/delay_line"
_MARK = "RUMOR_BENCH_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net"]


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True, timeout=60)


def address(rank: int) -> str:
    return f"10.0.0.{rank + 1}"


def isolate() -> None:
    """Start this program again in the bridge's namespace, or end it as skipped."""
    if _MARK in os.environ:
        _run("ip link set lo up", "ip link add name hub type bridge")
        return
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    probe = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, timeout=60)
    if probe.returncode:
        print(f"\nSkipped {sys.argv[0]}: it needs user namespaces ({probe.stderr.strip()})")
        sys.exit()
    environment = os.environ | {_MARK: "1", "no_proxy": "*"}
    os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv], environment)


def renew_bridge() -> str:
    """Return its address. An earlier run's namespaces linger, and would answer for the new ones."""
    _run("ip link delete hub", "ip link add name hub address 02:00:00:00:00:fe type bridge")
    _run(f"ip address add {_HUB}/24 dev hub", "ip link set hub up")
    return _HUB


def _leave_namespace() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    _run("ip link set lo up")


def branch_off() -> None:
    """Give this process a bridge of its own, so that its ranks can run beside another's."""
    _leave_namespace()
    _run("ip link add name hub type bridge")


def _lay_delay_line(port: str, round_trip_seconds: float) -> None:
    taps = [open_tap("eth0"), open_tap(port)]
    # A round trip crosses two hosts' links twice each.
    microseconds = round(round_trip_seconds / 4 * 1e6)
    subprocess.Popen([_DELAY_LINE, *map(str, taps), str(microseconds)], pass_fds=taps)
    for tap in taps:
        os.close(tap)


def plug_in(rank: int, bytes_a_second: float, round_trip_seconds: float = 0) -> None:
    """Move this process to a namespace whose one link has this rate in each direction.

    The rate may be infinite. The round trip is that between two such hosts."""
    port, hub = f"port{os.getpid()}", os.getppid()
    at_hub = f"nsenter --target {hub} --net"
    # Large packets spare the CPU, but on a slow link each would take a good part of a step.
    mtu = int(min(max(1500, bytes_a_second / 1000), 9000))
    _leave_namespace()
    if round_trip_seconds:
        _lay_delay_line(port, round_trip_seconds)
    else:
        _run(f"ip link add name eth0 type veth peer name {port}")
    _run(
        f"ip link set {port} mtu {mtu} netns {hub}",
        f"ip link set eth0 mtu {mtu} address 02:00:00:00:00:{rank + 1:02x} up",
        f"ip address add {address(rank)}/24 dev eth0",
        f"{at_hub} ip link set {port} master hub up",
    )
    if math.isfinite(bytes_a_second):
        # A burst of more than two packets would let part of each exchange pass at no cost.
        # But the kernel cannot keep up a rate of several Gbit/s in bursts below 0.1 ms.
        burst = max(2.25 * mtu, bytes_a_second / 10_000)
        limit = f"root tbf rate {8 * bytes_a_second:.0f}bit burst {burst:.0f} limit 8mb"
        _run(f"tc qdisc add dev eth0 {limit}", f"{at_hub} tc qdisc add dev {port} {limit}")
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


@contextlib.contextmanager
def ranks(
    commands: Sequence[Sequence[object]], bytes_a_second: float, round_trip_seconds: float
) -> Iterator[list[subprocess.Popen[str]]]:
    """Run each command on a host of its own, whose address is its last argument.

    Each prints a line, and then reads those of all."""
    renew_bridge()
    started = [
        subprocess.Popen(
            [*map(str, command), address(rank)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=functools.partial(plug_in, rank, bytes_a_second, round_trip_seconds),
        )
        for rank, command in enumerate(commands)
    ]
    try:
        lines = "".join(process.stdout.readline() for process in started)
        for process in started:
            print(lines, end="", file=process.stdin, flush=True)
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()


def sent_bytes() -> int:
    """What has left on this process's link, with all headers. It is 0 before plug_in()."""
    _, found, counters = Path("/proc/self/net/dev").read_text().partition("eth0:")
    return int(counters.split()[8]) if found else 0


@dataclass(frozen=True)
class Network:
    # Of each rank's link.
    bytes_a_second: tuple[float, ...]
    round_trip_seconds: float = 0
