"""What each worker sends, holds open and keeps in memory as a job grows, on the default graph.

The workers are sleeping_loop.c's, with a model of 262 kB. Each figure is over all the workers.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import plots
from support import bench
from support.cluster import Coordinator
from support.processes import BUILD

STEP_MICROSECONDS = 10_000
# Allows for the round that is under way when a worker is asked.
FLAT = 1.05
GOSSIP = {"algorithm": "gossip"}
MEASURES = ("kB sent a step", "Connections to peers", "Peak memory, MB")


def peer_connections(pid: int, coordinator_port: int) -> int:
    held = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    sockets = [line.split() for table in tables for line in table.splitlines()[1:]]
    remote_ports = {s[9]: int(s[2][-4:], 16) for s in sockets if f"socket:[{s[9]}]" in held}
    return sum(port not in (0, coordinator_port) for port in remote_ports.values())


def peak_megabytes(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def measure(workers: int, steps: int) -> tuple[bench.Figure, bench.Figure, bench.Figure]:
    """Kilobytes a step, connections and megabytes."""
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        coordinator.create({"name": "scale", "workers": workers, "device": "cpu", "sync": GOSSIP})
        command = [BUILD / "tests/bench/sleeping_loop", 10**9, STEP_MICROSECONDS]
        job = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "scale"}
        pids = [processes.start(command, env=job).pid for _ in range(workers)]
        coordinator.wait_for_step("scale", steps, workers, timeout=300)
        reports = coordinator.workers("scale")
        return (
            bench.Figure([w["sentBytes"] / w["computedSteps"] / 1000 for w in reports]),
            bench.Figure([peer_connections(pid, coordinator.port) for pid in pids]),
            bench.Figure([peak_megabytes(pid) for pid in pids]),
        )


def main() -> None:
    sizes, steps = ((2, 8), 50) if bench.is_quick(__doc__) else ((2, 4, 8, 16, 32, 64), 100)
    figures = {workers: measure(workers, steps) for workers in sizes}
    growth = [
        largest.median / smallest.median
        for smallest, largest in zip(figures[sizes[0]], figures[sizes[-1]], strict=True)
    ]
    doublings = math.log2(sizes[-1])
    # Each doubling adds a peer to send to, one to hear from, and a hop of the first model's copy.
    limits = (FLAT, 3 * doublings, doublings)
    bench.print_table(
        "What each worker needs as a job grows (a model of 262 kB)",
        ["Workers", *MEASURES],
        [
            *((workers, *row) for workers, row in figures.items()),
            (f"{sizes[-1]} against {sizes[0]}", *growth),
            ("Target: flat, logarithmic, logarithmic", *map(bench.at_most, growth, limits)),
        ],
    )

    def draw(*panels: Any) -> None:
        for column, axes in enumerate(panels):
            medians = [row[column].median for row in figures.values()]
            axes.plot(sizes, medians, marker="o")
            axes.set(xscale="log", xlabel="Workers", ylim=(0, 1.15 * max(medians)))
            axes.set_title(MEASURES[column], fontsize="medium")
            axes.set_xticks(sizes, map(str, sizes))
            axes.minorticks_off()

    plots.record("A worker's bytes, connections and memory against the job's size", draw, panels=3)


if __name__ == "__main__":
    main()
