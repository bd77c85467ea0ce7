"""The coordinator under thousands of simulated workers, each on a loopback connection of its own.

The workers share the machine's cores with the coordinator. So that they leave it a core, growth is
measured with plain sockets on one thread. Beside TCPStore, both sides have a thread and their real
client for each worker.
"""

import itertools
import multiprocessing
import os
import re
import resource
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

from support import bench
from support.cluster import Coordinator
from support.processes import BUILD, Process, wait_until

STORE_CLIENTS_A_PROCESS = 500
LEASE_SECONDS = 5
PATIENCE = 300


def usage(process: Process) -> tuple[float, float]:
    """Its CPU seconds and its peak resident KiB."""
    stat = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert peak
    return (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK"), float(peak[1])


def wait_for_output(process: Process, pattern: str) -> re.Match[str]:
    def search() -> re.Match[str] | None:
        if process.returncode is not None:
            raise RuntimeError(f"the simulated workers ended: {process.stderr}")
        return re.search(pattern, process.stdout)

    return wait_until(search, f"the simulated workers to print {pattern}", PATIENCE)


def deep_job(name: str) -> dict[str, object]:
    """One with a plan that takes a while to make."""
    names = ["x", *(f"fc{i}" for i in range(2000))]
    ops = [
        {"name": own, "kind": "linear", "inputs": [before], "features": 8}
        for before, own in itertools.pairwise(names)
    ]
    loss = {"name": "loss", "kind": "cross-entropy", "inputs": [names[-1], "y"]}
    return {
        "name": name,
        "workers": 8,
        "optimizer": {"kind": "adamw", "lr": 0.01},
        "model": {"ops": [*ops, loss]},
        "data": {"train": {"x": "/data/x.npy", "y": "/data/y.npy"}, "features": 8},
        "train": {"steps": 1, "batch": 8},
    }


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    kib_a_worker: float
    jobs_created: int
    lost: int


def run(workers: int, clients: Literal["sockets", "threads"], busy_seconds: float = 0) -> Run:
    """Bring the workers up, and then create jobs for `busy_seconds`."""
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        cpu_before, kib_before = usage(coordinator.process)
        timeouts = {"leaseSeconds": LEASE_SECONDS}
        job = {"name": "swarm", "workers": workers, "timeouts": timeouts}
        coordinator.create({**job, "sync": {"algorithm": "gossip"}})
        program = BUILD / "tests/bench/bench_coordinator"
        swarm = processes.start([program, clients, coordinator.port, "swarm", workers])
        wait_for_output(swarm, "ready")
        start = time.monotonic()
        swarm.signal(signal.SIGUSR1)
        up = wait_for_output(swarm, r"up (\S+) (\d+)\n")
        cpu_after, _ = usage(coordinator.process)
        graph = coordinator.call("GET", "/v1/jobs/swarm/topology?node=0")
        assert int(up[2]) == graph["edges"], "every edge was handed out"
        wait_until(
            lambda: coordinator.job("swarm")["progress"]["live"] == workers, "all to be live"
        )
        _, kib_after = usage(coordinator.process)

        created = 0
        end = time.monotonic() + busy_seconds
        while time.monotonic() < end:
            coordinator.create(deep_job(f"job-{created}"))
            coordinator.call("DELETE", f"/v1/jobs/job-{created}")
            created += 1
        return Run(
            seconds=float(up[1]) - start,
            cpu_seconds=cpu_after - cpu_before,
            kib_a_worker=(kib_after - kib_before) / workers,
            jobs_created=created,
            lost=sum(worker["state"] == "lost" for worker in coordinator.workers("swarm")),
        )


def store_clients(port, ranks, workers, start, finished) -> None:
    """Each thread connects, publishes its address and reads those of its peers in one request."""
    from torch.distributed import TCPStore

    hops = [sign << bit for bit in range((workers - 1).bit_length()) for sign in (1, -1)]
    go = threading.Event()
    stores = []

    def client(rank: int) -> None:
        go.wait()
        store = TCPStore("127.0.0.1", port, timeout=timedelta(seconds=PATIENCE))
        stores.append(store)
        store.set(str(rank), f"worker-{rank}:7461")
        store.multi_get([str((rank + hop) % workers) for hop in hops])

    threads = [threading.Thread(target=client, args=(rank,)) for rank in ranks]
    for thread in threads:
        thread.start()
    start.wait(PATIENCE)
    go.set()
    for thread in threads:
        thread.join()
    finished.put((time.monotonic(), len(stores)))


def tcp_store_seconds(workers: int) -> float:
    from torch.distributed import TCPStore

    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("spawn")
    shares = [
        range(first, min(first + STORE_CLIENTS_A_PROCESS, workers))
        for first in range(0, workers, STORE_CLIENTS_A_PROCESS)
    ]
    start, finished = context.Barrier(len(shares) + 1), context.Queue()
    for ranks in shares:
        arguments = (server.port, ranks, workers, start, finished)
        context.Process(target=store_clients, args=arguments, daemon=True).start()
    start.wait(PATIENCE)
    started = time.monotonic()
    ends = [finished.get(timeout=PATIENCE) for _ in shares]
    assert sum(count for _, count in ends) == workers
    return max(end for end, _ in ends) - started


def main() -> None:
    quick = bench.is_quick(__doc__)
    few, many, repeats, busy_seconds = (30, 300, 1, 1) if quick else (1000, 10000, 3, 15)
    # Each client of TCPStore looks up its address's name, which can take seconds to fail, and then
    # warns. Without attempts the resolver asks no name server.
    os.environ["RES_OPTIONS"] = "attempts:0"
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rounds = [
        (
            run(few, "sockets"),
            run(many, "sockets", busy_seconds),
            run(few, "threads"),
            tcp_store_seconds(few),
        )
        for _ in range(repeats)
    ]
    small, large, real, store = zip(*rounds, strict=True)

    def figure(runs: tuple[Run, ...], field: str) -> bench.Figure:
        return bench.Figure([getattr(each, field) for each in runs])

    growth = figure(large, "seconds") / figure(small, "seconds")
    against_store = figure(real, "seconds") / bench.Figure(store)
    memory = figure(large, "kib_a_worker")
    lost = sum(each.lost for each in large)
    created = sum(each.jobs_created for each in large)
    bench.print_table(
        "From the first connection until every worker has its edges",
        ["Measure", "Result", "Target"],
        [
            [f"{few:,} workers, seconds", figure(small, "seconds"), ""],
            ["of which the coordinator's CPU", figure(small, "cpu_seconds"), ""],
            [f"{many:,} workers, seconds", figure(large, "seconds"), ""],
            ["of which the coordinator's CPU", figure(large, "cpu_seconds"), ""],
            ["Time for 10 times the workers", growth, bench.at_most(growth.median, 12)],
            [f"{few:,} workers with the real client, seconds", figure(real, "seconds"), ""],
            [f"{few:,} clients of TCPStore, seconds", bench.Figure(store), ""],
            ["Time against TCPStore", against_store, bench.at_most(against_store.median, 1)],
            ["Peak KiB of the coordinator a worker", memory, bench.at_most(memory.median, 64)],
            [
                f"Leases lost at {many:,} while {created} jobs of 2,000 operators were created",
                lost,
                bench.at_most(lost, 0),
            ],
        ],
    )


if __name__ == "__main__":
    main()
