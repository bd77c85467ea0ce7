"""From SIGKILL of one of four workers until training goes on, beside torchrun's restart under DDP.

Both train the demo's model in PyTorch on the CPU, and stamp every step with the machine's clock.
torchrun looks at its workers every 10 ms and loads no checkpoint. With `--run-path` and `fork` its
workers inherit the launcher's imports, which is as fast as it restarts.
"""

import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from support import bench
from support.cluster import Coordinator
from support.processes import BUILD, ROOT, Process, wait_until

SCRIPT = Path(__file__).with_name("recovery_script.py")
WORKERS = 4
VICTIM = 3
STEADY_STEPS = 20
TARGET = 20
PATIENCE_SECONDS = 180
TORCHRUN = [
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=4",
    "--max-restarts=99",
    "--monitor-interval=0.01",
]
RIVALS = {"torchrun": [], "torchrun, forking": ["--run-path", "--start-method=fork"]}


class Step(NamedTuple):
    rank: int
    pid: int
    live: int
    time: float


def await_steps(
    programs: Sequence[Process], ranks: int, count: int, counts: Callable[[Step], bool]
) -> list[Step]:
    """For each of the first `ranks` ranks, the last of its first `count` steps that count."""

    def found() -> list[Step]:
        # Looking often would take the cores from what is being timed.
        time.sleep(0.25)
        lines = [line.split() for program in programs for line in program.stdout.split("\n")[:-1]]
        steps = [Step(int(rank), int(pid), int(live), float(at)) for rank, pid, live, at in lines]
        by_rank = [[s for s in steps if s.rank == rank and counts(s)] for rank in range(ranks)]
        return [own[count - 1] for own in by_rank] if min(map(len, by_rank)) >= count else []

    return wait_until(found, f"{count} steps on {ranks} ranks", PATIENCE_SECONDS)


def kill_when_steady(programs: Sequence[Process]) -> tuple[float, set[int]]:
    """The time of the kill, and the processes that were training."""
    now = time.monotonic()
    steps = await_steps(
        programs, WORKERS, STEADY_STEPS, lambda step: step.time > now and step.live == WORKERS
    )
    killed = time.monotonic()
    os.kill(steps[VICTIM].pid, signal.SIGKILL)
    return killed, {step.pid for step in steps}


def rumor_seconds(times: int) -> bench.Figure:
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        coordinator.create({"name": "job", "workers": WORKERS, "device": "cpu"})
        env = {
            "RUMOR_COORDINATOR": coordinator.url,
            "RUMOR_JOB": "job",
            "RUMOR_HOME": BUILD,
            "PYTHONPATH": ROOT / "worker/python",
        }
        start = functools.partial(processes.start, [sys.executable, SCRIPT, "rumor"])
        survivors = [start(env={**env, "RUMOR_RANK": rank}) for rank in range(VICTIM)]

        def recover() -> float:
            killed, _ = kill_when_steady([*survivors, start(env={**env, "RUMOR_RANK": VICTIM})])
            # A round is posted by one step at the latest, and mixed by the next.
            steps = await_steps(survivors, 3, 2, lambda s: s.time > killed and s.live == 3)
            return max(step.time for step in steps) - killed

        return bench.Figure([recover() for _ in range(times)])


def torchrun_seconds(flags: Sequence[str], times: int) -> bench.Figure:
    with bench.scratch() as processes:
        command = [sys.executable, "-m", "torch.distributed.run", *TORCHRUN, *flags, SCRIPT, "ddp"]
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        launcher = processes.start(command, env=env)

        def restart() -> float:
            killed, old = kill_when_steady([launcher])
            steps = await_steps(
                [launcher], WORKERS, 1, lambda s: s.time > killed and s.pid not in old
            )
            return max(step.time for step in steps) - killed

        try:
            return bench.Figure([restart() for _ in range(times)])
        finally:
            # Its workers have sessions of their own, so only it can end them.
            launcher.terminate()


def main() -> None:
    times = 1 if bench.is_quick(__doc__) else 3
    ours = rumor_seconds(times)
    rows: list[Sequence[object]] = [("Rumor, to the survivors' next round", ours, "", "")]
    for name, flags in RIVALS.items():
        theirs = torchrun_seconds(flags, times)
        ratio = theirs / ours
        rows.append(
            (f"{name}, to the next step", theirs, ratio, bench.at_least(ratio.median, TARGET))
        )
    bench.print_table(
        "After SIGKILL of one of four workers", ["", "Seconds", "Against Rumor", "Target"], rows
    )


if __name__ == "__main__":
    main()
