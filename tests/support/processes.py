"""Child processes that keep their logs and never outlive their owner."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("RUMOR_BUILD", "build")
RUMOR = BUILD / "bin/rumor"
WORKER = BUILD / "bin/rumor-worker"
DEVICE = os.environ.get("RUMOR_TEST_DEVICE", "cpu")
# Generous, since a wait ends as soon as its condition holds.
TIMEOUT = 60.0

# What would point a child at somebody's real job.
_JOB_VARIABLES = re.compile(
    r"RUMOR_(COORDINATOR|JOB|TOKEN|PIN|PLAIN_HTTP|CA_FILE|RANK|ADVERTISE|LOCAL_WORKERS)"
    r"|(LOCAL_)?RANK|SLURM_PROCID|JOB_COMPLETION_INDEX"
)
_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|:\d+: runtime error: ")

T = TypeVar("T")
Command = Sequence[object]


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = TIMEOUT) -> T:
    """Return the first true value of `condition`, or fail naming `what` was waited for."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def reserve_port(host: str = "127.0.0.1") -> socket.socket:
    """While it is open, a child can listen on its port, and nobody is given that port by chance."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation


def _stat_fields(stat: Path) -> list[str]:
    """Those of a `stat` file in /proc from the state on. The name before them may hold spaces."""
    return stat.read_text().rpartition(")")[2].split()


class Process:
    """A program in a session of its own, with its output in files."""

    def __init__(self, command: Command, logs: Path, cwd: Path, env: Mapping[str, str]) -> None:
        self.name = logs.name
        self.command = [str(word) for word in command]
        self._stdout = Path(f"{logs}.out")
        self._stderr = Path(f"{logs}.err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=env,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._session_ended = False

    @property
    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    @property
    def returncode(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    def wait(self, timeout: float = TIMEOUT) -> int:
        code = self._child.wait(timeout)
        self.family()
        return code

    def wait_for_log(self, pattern: str, timeout: float = TIMEOUT) -> re.Match[str]:
        """Wait for a regular expression on standard error. Fails at once if the program ends."""

        def search() -> re.Match[str] | None:
            code = self.returncode
            match = re.search(pattern, self.stderr)
            if not match and code is not None:
                raise RuntimeError(f"{self.name} ended with {code} before {pattern}: {self.stderr}")
            return match

        return wait_until(search, f"{self.name} to print {pattern}", timeout)

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait()

    def terminate(self) -> int:
        self.signal(signal.SIGTERM)
        return self.wait()

    def freeze(self) -> None:
        """Return once every thread has stopped, which the signal alone does not promise."""
        self.signal(signal.SIGSTOP)

        def stopped() -> bool:
            states = []
            for stat in Path(f"/proc/{self.pid}/task").glob("*/stat"):
                with contextlib.suppress(OSError):
                    states.append(_stat_fields(stat)[0])
            return set(states) <= {"T", "Z"}

        wait_until(lambda: self.returncode is not None or stopped(), f"{self.name} to stop")

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def family(self) -> list[int]:
        """The ids of the running processes of its session: itself and whatever it started."""
        found = []
        for pid in [] if self._session_ended else filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError):
                state, _, _, session = _stat_fields(Path("/proc", pid, "stat"))[:4]
                if int(session) == self.pid and state != "Z":
                    found.append(int(pid))
        # From here on the number may become a stranger's.
        self._session_ended = not found
        return found

    def kill_family(self) -> None:
        def all_gone() -> bool:
            members = self.family()
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not members

        wait_until(all_gone, f"the processes of {self.name} to die")
        self._child.wait(TIMEOUT)


class Processes(contextlib.AbstractContextManager["Processes"]):
    """Starts programs in `folder`. Leaving it ends them, and fails on any sanitizer's report."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started: list[Process] = []
        self._reservations: list[socket.socket] = []
        self._logs = folder / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)

    def start(
        self,
        command: Command,
        name: str | None = None,
        env: Mapping[str, object] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        """`env` adds to this process's environment."""
        variables = {k: v for k, v in os.environ.items() if not _JOB_VARIABLES.fullmatch(k)}
        for tool in ("ASAN", "UBSAN", "TSAN"):
            options = variables.get(f"{tool}_OPTIONS", "")
            variables[f"{tool}_OPTIONS"] = f"{options}:log_path='{self._logs}/sanitizer'"
        variables |= {key: str(value) for key, value in (env or {}).items()}
        logs = self._logs / f"{len(self.started)}-{name or Path(str(command[0])).name}"
        self.started.append(Process(command, logs, cwd or self.folder, variables))
        return self.started[-1]

    def run(
        self,
        command: Command,
        expect: int | None = 0,
        timeout: float = TIMEOUT,
        env: Mapping[str, object] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        """Run to the end, with the status `expect` (None: any) and no process left behind."""
        process = self.start(command, env=env, cwd=cwd)
        code = process.wait(timeout)
        if expect is not None and code != expect:
            raise AssertionError(f"{process.command} ended with {code}:\n{process.stderr[-4000:]}")
        wait_until(lambda: not process.family(), f"what {process.name} left behind to end", 5)
        return process

    def port(self, host: str = "127.0.0.1") -> int:
        """A port for a child to listen on, which stays free while that child is down."""
        self._reservations.append(reserve_port(host))
        return int(self._reservations[-1].getsockname()[1])

    def logs(self, lines: int = 40) -> str:
        """The end of each program's output."""
        parts = []
        for process in self.started:
            parts.append(f"--- {process.name} ({process.returncode}): {' '.join(process.command)}")
            parts += process.stdout.splitlines()[-lines:] + process.stderr.splitlines()[-lines:]
        return "\n".join(part[:1000] for part in parts)

    def __exit__(self, *failure: object) -> None:
        for process in reversed(self.started):
            process.kill_family()
        for reservation in self._reservations:
            reservation.close()
        for log in sorted(self._logs.iterdir()):
            text = log.read_text(errors="replace")
            if report := _SANITIZER_REPORT.search(text):
                start = text.rfind("\n", 0, report.start()) + 1
                raise AssertionError(f"a sanitizer report in {log}:\n{text[start : start + 8000]}")
