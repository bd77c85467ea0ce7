"""Links of a set rate: a network namespace for each rank, joined by veth pairs to one bridge.

All of it lives in a user namespace, so it needs no privileges, touches none of the machine's own
interfaces, and ends with the benchmark.
"""

import ctypes
import os
import subprocess
import sys

_HUB = "10.0.0.254"
_CLONE_NEWNET = 0x40000000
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


def plug_in(rank: int, bytes_a_second: float) -> None:
    """Move this process to a namespace whose one link has this rate in each direction."""
    # A burst of more than a few packets would let part of each exchange pass at no cost.
    limit = f"root tbf rate {8 * bytes_a_second:.0f}bit burst 20kb limit 8mb"
    port, hub = f"port{os.getpid()}", os.getppid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    _run(
        f"ip link add name eth0 mtu 9000 type veth peer name {port} mtu 9000 netns {hub}",
        f"ip link set eth0 address 02:00:00:00:00:{rank + 1:02x} up",
        f"ip address add {address(rank)}/24 dev eth0",
        "ip link set lo up",
        f"tc qdisc add dev eth0 {limit}",
        f"nsenter --target {hub} --net ip link set {port} master hub up",
        f"nsenter --target {hub} --net tc qdisc add dev {port} {limit}",
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
