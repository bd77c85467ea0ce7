"""How much of an exchange that is shorter than a step's computation is hidden behind it.

The exchange's cost is what staleness 0, which waits for it, adds to a step with no communication.
The links are limited so that it takes about half of the computation's time. Workers that share
cores would fill each other's waits, so each gets a core, or a step padded by sleeping.
"""

from collections.abc import Iterator
from dataclasses import replace

from rivals import links
from rivals.methods import Alone, Rumor
from rivals.tasks import PACE_SECONDS, Task, gpt_task
from rivals.training import setting, step_seconds, train
from support import bench

TARGET_PERCENT = 90
PARTS = {"The slowest worker's step": "slowest_step_seconds", "`optimizer.step`": "update_seconds"}


def measure(label: str, task: Task, times: int) -> Iterator[list[object]]:
    methods = (Alone(rumor_optimizer=True), Rumor(staleness=0), Rumor(staleness=1))
    rate = task.model_bytes / (step_seconds(methods[0], task) / 2)
    turns = [[train(method, task, rate) for method in methods] for _ in range(times)]
    for part, field in PARTS.items():
        alone, waiting, overlapped = (
            bench.Figure([1000 * getattr(outcome, field) for outcome in outcomes])
            for outcomes in zip(*turns, strict=True)
        )
        hidden = (waiting - overlapped) / (waiting - alone) * 100
        target = bench.at_least(hidden.median, TARGET_PERCENT)
        yield [label, part, alone, waiting, overlapped, hidden, target]


def main() -> None:
    steps, times = (6, 1) if bench.is_quick(__doc__) else (40, 7)
    links.isolate()
    padded = replace(gpt_task(steps), pace_seconds=(PACE_SECONDS,) * 4)
    real = replace(gpt_task(steps), workers=2, batch=32)
    bench.print_table(
        "The share of an exchange that is hidden (the GPT)",
        [
            "Workers",
            "Timed",
            "No communication, ms",
            "Staleness 0, ms",
            "Staleness 1, ms",
            "Hidden, %",
            "Target",
        ],
        [
            *measure(f"4 workers, padded to {1000 * PACE_SECONDS:.0f} ms", padded, times),
            *measure(setting(real), real, times),
        ],
    )


if __name__ == "__main__":
    main()
