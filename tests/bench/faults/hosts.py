"""Hosts that outlast their workers, on the links of rivals/links.py."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from faults.timeline import Timeline
from rivals import links
from support import bench
from support.processes import TIMEOUT, Processes

T = TypeVar("T")

MBIT = 1e6 / 8
_CONTEXT = multiprocessing.get_context("fork")
_CLONE_NEWNET = 0x40000000


class Hosts:
    """One host for each rank, and a hub for what they meet at. Without rates, all is loopback."""

    def __init__(self, processes: Processes) -> None:
        self.processes = processes
        self.timeline = Timeline(processes.folder / "timeline")
        self.hub = "127.0.0.1"
        self._keepers: list[int] = []
        self._forked: list[multiprocessing.process.BaseProcess] = []

    def plug_in(self, bytes_a_second: Sequence[float]) -> None:
        def keep(rank: int, ready: Connection) -> None:
            links.plug_in(rank, bytes_a_second[rank])
            ready.send(None)
            signal.pause()

        self.hub = links.renew_bridge()
        for rank in range(len(bytes_a_second)):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            self._keepers.append(self.fork(f"host{rank}", keep, rank, theirs))
            theirs.close()
            if not ours.poll(TIMEOUT):
                raise TimeoutError(f"host {rank} got no link")
            ours.recv()

    def fork(self, name: str, body: Callable[..., object], *arguments: object) -> int:
        """Run a function in a session of its own, on the hub. Returns its process id."""
        log = self.processes.folder / f"{len(self._forked)}-{name}.log"

        def run() -> None:
            os.setsid()
            with log.open("w") as file:
                os.dup2(file.fileno(), sys.stdout.fileno())
                os.dup2(file.fileno(), sys.stderr.fileno())
            body(*arguments)

        self._forked.append(child := _CONTEXT.Process(target=run))
        child.start()
        assert child.pid is not None
        return child.pid

    def enter(self, rank: int) -> None:
        """Move this process, which was forked, to a rank's host."""
        with open(f"/proc/{self._keepers[rank]}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter host {rank}")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    def launcher(self, rank: int) -> list[str]:
        """What goes before a command that is to run on a rank's host."""
        return ["nsenter", f"--target={self._keepers[rank]}", "--net"] if self._keepers else []

    def received_bytes(self, rank: int) -> int:
        """All that has come over a host's link, with the packets' headers."""
        counters = Path(f"/proc/{self._keepers[rank]}/net/dev").read_text()
        return int(counters.partition("eth0:")[2].split()[0])

    def logs(self) -> str:
        files = sorted(self.processes.folder.glob("*.log"))
        return "\n".join(f"--- {file.name}\n{file.read_text()[-2000:]}" for file in files)

    def close(self) -> None:
        for child in reversed(self._forked):
            if child.pid and child.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.kill()
            child.join()


@contextlib.contextmanager
def hosts_with(bytes_a_second: Sequence[float] = ()) -> Iterator[Hosts]:
    """Limited links need links.isolate() first."""
    with bench.scratch() as processes, contextlib.closing(Hosts(processes)) as hosts:
        try:
            if bytes_a_second:
                hosts.plug_in(bytes_a_second)
            yield hosts
        except Exception:
            print(hosts.logs())
            raise


def side_by_side(runs: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """Runs that mostly sleep, all at once, each with a hub of its own and bounded waits."""

    def answer(run: Callable[[], T], pipe: Connection) -> None:
        links.branch_off()
        pipe.send(run())

    children, pipes = [], {}
    for name, run in runs.items():
        pipes[name], theirs = _CONTEXT.Pipe(duplex=False)
        children.append(_CONTEXT.Process(target=answer, args=(run, theirs), name=name))
        children[-1].start()
        theirs.close()
    for child in children:
        child.join()
    if failed := [child.name for child in children if child.exitcode]:
        raise RuntimeError(f"these runs failed: {failed}")
    return {name: pipe.recv() for name, pipe in pipes.items()}
