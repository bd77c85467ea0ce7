"""Bytes that cross a link at a job's start and in a heal, and that its checkpoints take on disk.

The links' own counters are read, which include packets' headers and calls to the coordinator.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from faults.hosts import MBIT, hosts_with
from faults.jobs import SYNCS, Job, Loop, PaddedJob
from faults.torch_jobs import PaddedModel, RumorTorchJob
from rivals import links
from support import bench

WORKERS = 4
RATES = [1000 * MBIT] * WORKERS
ADAPTER_PARAMETERS = 150_000
# The first step outlasts the reading of the counters.
IDLE_SECONDS = 60
# What may be sent beside what must be: hashes, headers, probes and the steps of a heal.
ALLOWANCE = 0.05

Row = Sequence[object]


def row(what: str, size: int, needed: float, whole: float) -> Row:
    limit = needed + ALLOWANCE * whole
    return what, size / 1e6, needed / 1e6, bench.at_most(size / 1e6, limit / 1e6)


def received_at_start(job: Job) -> int:
    for pid in job.pids.values():
        job.await_mark("joined", pid)
    return max(map(job.hosts.received_bytes, job.ranks))


def start_rows(parameters: int) -> Iterator[Row]:
    model_bytes = 4 * parameters
    for name, is_alike in (("gossip", True), ("gossip", False), ("the default", True)):
        with hosts_with(RATES) as hosts:
            job = PaddedJob(hosts, WORKERS, Loop(parameters, IDLE_SECONDS), sync=SYNCS[name])
            for rank in job.ranks:
                job.start(rank, seed=0 if is_alike else rank)
            what = f"{'The same' if is_alike else 'Different'} first weights, under {name}"
            yield row(what, received_at_start(job), 0 if is_alike else model_bytes, model_bytes)


def stored_bytes(folder: Path) -> int:
    """A file with several names counts once."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def lora_rows(base_bytes: int, step_seconds: float) -> Iterator[Row]:
    base = torch.randn(base_bytes // 4)
    model = functools.partial(PaddedModel, ADAPTER_PARAMETERS)
    state_bytes = Loop(ADAPTER_PARAMETERS, 0).state_bytes
    with hosts_with(RATES) as hosts:
        job = RumorTorchJob(hosts, WORKERS, functools.partial(model, IDLE_SECONDS, base))
        job.start_all()
        yield row("Received at the start", received_at_start(job), 0, base_bytes)

    with hosts_with(RATES) as hosts:
        job = RumorTorchJob(hosts, WORKERS, functools.partial(model, step_seconds, base))
        job.start_all()
        for what, own_base, needed in (("the same", base, 0), ("another", -base, base_bytes)):
            job.await_steps(job.ranks, 2)
            job.build = functools.partial(model, step_seconds, own_base)
            before = hosts.received_bytes(0)
            job.await_mark("joined", job.replace(0).pid)
            received = hosts.received_bytes(0) - before
            what = f"Received in a heal, by a newcomer with {what} base"
            yield row(what, received, needed + state_bytes, base_bytes)

    with hosts_with(RATES) as hosts:
        output = hosts.processes.folder / "output"
        build = functools.partial(model, step_seconds, base)
        job = RumorTorchJob(hosts, WORKERS, build, output=str(output), checkpoint={"every": 4})
        job.start_all()
        job.coordinator.await_events(job.NAME, "checkpoint", 2)
        job.await_steps(job.ranks, 1)
        needed = base_bytes + 2 * WORKERS * state_bytes
        yield row("On disk, after two checkpoints", stored_bytes(output), needed, base_bytes)


def main() -> None:
    is_quick = bench.is_quick(__doc__)
    parameters, base_bytes = (2_000_000, 8_000_000) if is_quick else (25_000_000, 165_000_000)
    links.isolate()
    bench.print_table(
        f"The most that one of {WORKERS} workers receives before its first step, with AdamW on "
        f"{parameters / 1e6:g}M parameters",
        ["Workers that start with", "MB", "MB that it lacks", "Target"],
        start_rows(parameters),
    )
    bench.print_table(
        f"LoRA in PyTorch, with {4 * ADAPTER_PARAMETERS / 1e6:g} MB trainable on a frozen base of "
        f"{base_bytes / 1e6:g} MB ({WORKERS} workers)",
        ["Bytes", "MB", "MB that are needed", "Target"],
        lora_rows(base_bytes, 0.1 if is_quick else 0.5),
    )


if __name__ == "__main__":
    main()
