"""One stage's programs: they end by its deadline, and nothing that they start outlives it."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from support.processes import Command, Process, Processes, wait_until

_PR_SET_CHILD_SUBREAPER = 36
# At the end of a limit, a program gets Ctrl-C and this long to say where it was.
_GRACE_SECONDS = 3.0
# A process that is stuck in the driver ignores even SIGKILL.
_KILL_SECONDS = 5.0
_TAIL_LINES = 60
_TAIL_COLUMNS = 400


class Skipped(Exception):
    """The stage cannot run here, for the reason given."""


class Failed(Exception):
    """Something is wrong, as the message says."""


class TimedOut(Failed):
    """A program was still running at its limit."""


def _descendants() -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = stat.read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.parent.name))
    found = list(children[os.getpid()])
    for pid in found:
        found += children[pid]
    return found


def _tail(text: str, lines: int) -> list[str]:
    return [line[:_TAIL_COLUMNS] for line in text.splitlines()[-lines:]]


class Attempt:
    """Runs one program at a time, in `folder`. It takes over all children of this process."""

    def __init__(self, folder: Path, seconds: float, env: Mapping[str, str]) -> None:
        # Orphans become this process's children, also those in sessions of their own.
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot adopt orphans")
        self.folder = folder
        self.figures: list[str] = []  # Markdown
        self.missed_target = False
        self.failed: list[Process] = []
        self._processes = Processes(folder)
        self._deadline = time.monotonic() + seconds
        self._env = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": f"{folder}/logs/nccl-%p", **env}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def last(self) -> Process:
        return self._processes.started[-1]

    def run(
        self,
        command: Command,
        share: float = 1,
        cwd: Path | None = None,
        env: Mapping[str, object] | None = None,
    ) -> Process:
        """Allow it `share` of the time that is left. Any exit status but 0 is a failure."""
        seconds = self.seconds_left * share
        grace = min(_GRACE_SECONDS, seconds / 4)
        try:
            process = self._processes.start(command, env={**self._env, **(env or {})}, cwd=cwd)
            in_time = self._wait(process, seconds - grace)
            if not in_time:
                process.signal(signal.SIGINT)
                self._wait(process, grace)
        finally:
            self._end_descendants()
        if in_time and process.returncode == 0:
            return process
        self.failed.append(process)
        if not in_time:
            raise TimedOut(f"{process.name} had not ended after {seconds - grace:.0f} s")
        raise Failed(f"{process.name} ended with status {process.returncode}")

    def judge(self, figure: str, is_met: bool) -> None:
        """Record a figure that has a target."""
        self.figures.append(f"- {figure}: {'met' if is_met else 'MISSED'}")
        self.missed_target |= not is_met

    def log_tail(self) -> str:
        """The ends of what the failed programs printed, or else the last one, and of NCCL's."""
        lines = []
        for process in self.failed or self._processes.started[-1:]:
            lines.append(f"--- {' '.join(process.command)}"[:_TAIL_COLUMNS])
            lines += _tail(process.stdout, _TAIL_LINES) + _tail(process.stderr, _TAIL_LINES)
        logs = sorted((self.folder / "logs").glob("nccl-*"))
        said = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
        if warnings := [line for line in said if "WARN" in line]:
            lines += ["--- NCCL", *_tail("\n".join(warnings), _TAIL_LINES // 4)]
        return "\n".join(lines)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # A program's own status is for its Process to collect.
                own = [one for one in self._processes.started[-1:] if one.pid == ended.si_pid]
                if not own or own[0].returncode is None:
                    os.waitpid(ended.si_pid, 0)

    def _wait(self, process: Process, seconds: float) -> bool:
        def has_ended() -> bool:
            self._reap()
            return process.returncode is not None

        try:
            return wait_until(has_ended, process.name, seconds)
        except TimeoutError:
            return False

    def _end_descendants(self) -> None:
        def all_gone() -> bool:
            self._reap()
            left = _descendants()
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        try:
            wait_until(all_gone, "killed processes to end", _KILL_SECONDS)
        except TimeoutError:
            self.figures.append(f"- Processes that could not be killed: {_descendants()}")
