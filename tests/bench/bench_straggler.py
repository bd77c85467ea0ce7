"""Samples a second when one of four workers is four times slower. Compute is emulated by sleeping.

Waiting for the slow worker gives 4 batches in its step time. Not waiting gives 3 x 4 + 1, for a
ratio of about 3.25.
"""

import functools

from support import bench
from support.cluster import Coordinator, Json
from support.processes import BUILD

STEP_MICROSECONDS = (10_000, 10_000, 10_000, 40_000)
BATCH = 64
TARGETS = {"gossip, staleness 8": 2.8}
SETTINGS: dict[str, Json] = {
    "allreduce": {"algorithm": "allreduce"},
    "gossip, staleness 1": {"staleness": 1},
    "gossip, staleness 4": {"staleness": 4},
    "gossip, staleness 8": {"staleness": 8},
}


def samples_a_second(sync: Json, steps: int) -> float:
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        coordinator.create({"name": "uneven", "workers": 4, "device": "cpu", "sync": sync})
        job = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "uneven"}
        workers = [
            processes.start(
                [BUILD / "tests/bench/bench_straggler", steps, microseconds],
                env={**job, "RUMOR_RANK": rank},
            )
            for rank, microseconds in enumerate(STEP_MICROSECONDS)
        ]
        if any(worker.wait() for worker in workers):
            raise RuntimeError("a worker failed")
        reports = [worker.stdout.split() for worker in workers]
    batches = sum(int(computed) for computed, _ in reports)
    return BATCH * batches / max(float(seconds) for _, seconds in reports)


def main() -> None:
    steps, times = (20, 1) if bench.is_quick(__doc__) else (200, 3)
    rates = bench.repeat(
        {name: functools.partial(samples_a_second, sync, steps) for name, sync in SETTINGS.items()},
        times,
    )
    bench.print_table(
        "One of four workers four times slower (compute emulated by sleeping)",
        ["Setting", "Samples a second", "Against allreduce", "Target"],
        bench.ratio_rows(rates, "allreduce", TARGETS),
    )


if __name__ == "__main__":
    main()
