"""Resident memory beyond training's, during a heal, a checkpoint and the finish.

Two workers train on loopback. Once they do, each may take only two models' worth of address space
more, which leaves no room for a checkpoint's spare copy.
"""

import resource
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from faults.hosts import hosts_with
from faults.jobs import SYNCS, Loop, PaddedJob
from faults.timeline import Mark
from support import bench
from support.cluster import Json
from support.storage import memory_bytes

WORKERS = 2
# By then every fragment has had its turn, and every box has been filled.
TRAINING_STEPS = 7
CHECKPOINT_STEP = 8
STEPS = 9
MOST_MODELS_A_WORKER = 8


def peak(marks: Iterable[Mark]) -> int:
    return max(mark.peak_bytes for mark in marks)


def train_in_little_room(job: PaddedJob) -> int:
    """Returns training's peak."""
    job.start_all()
    job.await_steps(job.ranks, TRAINING_STEPS)
    for pid in job.pids.values():
        size = memory_bytes(Path(f"/proc/{pid}/status").read_text(), "VmSize")
        # An address space also grows by each new thread's stack and arena, which are not resident.
        limit = size + max(2 * 4 * job.loop.parameters, 256 << 20)
        resource.prlimit(pid, resource.RLIMIT_AS, (limit, limit))
    return peak(mark for mark in job.timeline.marks("step") if 0 < mark.step < TRAINING_STEPS)


def during_heal(loop: Loop, sync: Json) -> tuple[int, int, int]:
    """Training's peak, and what the donor and the newcomer take beyond it."""
    with hosts_with() as hosts:
        job = PaddedJob(hosts, WORKERS, loop, sync=sync)
        training = train_in_little_room(job)
        lost = time.monotonic()
        newcomer = job.replace(1).pid
        job.await_mark("step", newcomer)
        job.await_steps(job.ranks, 1)
        donor = peak(mark for mark in job.timeline.marks(pid=job.pids[0]) if mark.time > lost)
        return training, donor - training, peak(job.timeline.marks(pid=newcomer)) - training


def during_saving(loop: Loop, sync: Json) -> tuple[int, int]:
    """What a checkpoint and the finish take beyond training's peak."""
    with hosts_with() as hosts:
        output = hosts.processes.folder / "output"
        saving = {"output": str(output), "checkpoint": {"every": CHECKPOINT_STEP}}
        job = PaddedJob(hosts, WORKERS, loop._replace(steps=STEPS), sync=sync, **saving)
        training = train_in_little_room(job)
        finish = peak(job.await_mark("finished", pid) for pid in job.pids.values())
        job.coordinator.await_events(job.NAME, "checkpoint")
        later = [mark for mark in job.timeline.marks("step") if mark.step >= TRAINING_STEPS]
        return peak(later) - training, finish - training


def main() -> None:
    is_quick = bench.is_quick(__doc__)
    loop = Loop(2_000_000, 0.1) if is_quick else Loop(250_000_000, 0)
    model_bytes = 4 * loop.parameters
    needed = WORKERS * MOST_MODELS_A_WORKER * model_bytes
    if memory_bytes(Path("/proc/meminfo").read_text(), "MemAvailable") < needed:
        print(f"\nSkipped bench_heals_memory.py: it needs {needed / 1e9:.0f} GB of free memory")
        return
    limit = (model_bytes / 4 + (32 << 20)) / 1e6
    rows: list[Sequence[object]] = []
    for name in ("gossip", "allreduce", "stream"):
        training, *beyond = *during_heal(loop, SYNCS[name]), *during_saving(loop, SYNCS[name])
        megabytes = [round(max(size, 0) / 1e6) for size in beyond]
        rows.append((name, training / 1e6, *megabytes, bench.at_most(max(megabytes), limit)))
    bench.print_table(
        f"A worker's peak memory in MB, with AdamW on {loop.parameters / 1e6:g}M parameters",
        ["Sync", "Training", "More as a donor", "A newcomer", "A checkpoint", "Finish", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
