"""How much of an exchange that is shorter than a step's computation is hidden behind it.

The exchange's cost is what staleness 0, which waits for it, adds to a step with no communication.
The links are limited so that it takes about half of the computation's time. Workers that share
cores would fill each other's waits, so each gets a core, or a step padded by sleeping.
"""

from dataclasses import replace

from rivals import links
from rivals.methods import Alone, Rumor
from rivals.tasks import PACE_SECONDS, Task, gpt_task
from rivals.training import setting, step_milliseconds, step_seconds
from support import bench

TARGET_PERCENT = 90


def measure(label: str, task: Task, times: int) -> list[object]:
    alone = Alone(rumor_optimizer=True)
    rate = task.model_bytes / (step_seconds(alone, task) / 2)
    methods = {"alone": alone, "waiting": Rumor(staleness=0), "overlapped": Rumor(staleness=1)}
    steps = step_milliseconds(methods, task, times, rate)
    hidden = (steps["waiting"] - steps["overlapped"]) / (steps["waiting"] - steps["alone"]) * 100
    return [label, *steps.values(), hidden, bench.at_least(hidden.median, TARGET_PERCENT)]


def main() -> None:
    steps, times = (6, 1) if bench.is_quick(__doc__) else (30, 3)
    links.isolate()
    padded = replace(gpt_task(steps), pace_seconds=(PACE_SECONDS,) * 4)
    real = replace(gpt_task(steps), workers=2, batch=32)
    bench.print_table(
        "The share of an exchange that is hidden (the GPT; first row's steps padded by sleeping)",
        ["Workers", "No communication, ms", "Staleness 0", "Staleness 1", "Hidden, %", "Target"],
        [
            measure(f"4 workers, padded to {1000 * PACE_SECONDS:.0f} ms", padded, times),
            measure(setting(real), real, times),
        ],
    )


if __name__ == "__main__":
    main()
