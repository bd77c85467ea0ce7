"""The GPT example on rate-limited links: the time to reach DDP's final validation loss.

The rate is set so that DDP's step takes three times as long as one with no communication.

The example's learning rate suits every method best, as far as a search on seed 0 can tell them
apart. DiLoCo's outer steps were chosen on that seed too, so it is not measured.
"""

from dataclasses import replace
from typing import Any

import plots
from rivals import links
from rivals.arrival import Arrival, reach
from rivals.methods import Alone, Method, Rumor
from rivals.peers import DiLoCo, why_missing
from rivals.tasks import Task, gpt_task
from rivals.training import quickest_ddp, setting, step_seconds, train
from support import bench

TARGET = 2
RUMOR = "Rumor, bf16 wire"
OURS = {"Rumor, fp32 wire": Rumor(), RUMOR: Rumor(wire="bf16")}
# In a run this short, the paper's outer momentum of 0.9 and streaming both end at a higher loss.
DILOCOS = {
    "torchft's DiLoCo, every 5": DiLoCo(5, outer_lr=0.5, outer_momentum=0.5),
    "torchft's DiLoCo, every 10": DiLoCo(10, outer_lr=0.7, outer_momentum=0.5),
}


def calibrate(task: Task) -> float:
    """The links' bytes a second."""
    compute = bench.Figure([step_seconds(Alone(), task) for _ in range(3)]).median
    # A ring all-reduce sends this much. DDP hides some of it, so one trial corrects the guess.
    sent = 2 * (task.workers - 1) / task.workers * task.model_bytes
    guess = sent / (2 * compute)
    shortfall = 3 * compute - step_seconds(quickest_ddp(task, guess), task, guess)
    return sent / max(2 * compute + shortfall, compute)


def report(title: str, arrivals: dict[str, list[Arrival]]) -> None:
    figures = {
        name: [*map(bench.Figure, zip(*runs, strict=True))] for name, runs in arrivals.items()
    }
    seconds = {name: taken for name, (_, taken, _) in figures.items()}
    speed = {name: seconds["DDP"] / taken for name, taken in seconds.items()}
    best_peer = max(ratio.median for name, ratio in speed.items() if name not in OURS)
    target = (
        f"{bench.at_least(speed[RUMOR].median, TARGET)}; "
        f"ahead of the others: {'met' if speed[RUMOR].median > best_peer else 'MISSED'}"
    )
    bench.print_table(
        title,
        ["Method", "ms a step", "Steps", "Seconds", "Times as fast as DDP", "Target"],
        [
            (name, step * 1000, steps, taken, speed[name], target if name == RUMOR else "")
            for name, (steps, taken, step) in figures.items()
        ],
    )

    def draw(axes: Any) -> None:
        for name, taken in seconds.items():
            axes.barh(name, taken.median, color="C0" if name in OURS else "silver")
            axes.plot(taken.values, [name] * len(taken.values), "k.")
        axes.invert_yaxis()
        axes.set(xlabel="Seconds to DDP's final validation loss (a dot for each seed)")

    plots.record("Each method's time to DDP's final validation loss", draw)


def main() -> None:
    steps, seeds = (10, 1) if bench.is_quick(__doc__) else (600, 3)
    links.isolate()
    task = gpt_task(steps, validate=True)
    trial = replace(task, steps=min(steps, 100), validation_loss=None)
    rate = calibrate(trial)
    ddp = quickest_ddp(trial, rate)
    methods: dict[str, Method] = {"DDP, bf16 compression": quickest_ddp(trial, rate, bf16=True)}
    if missing := why_missing(DiLoCo.MODULE):
        print(f"\ntorchft's DiLoCo {missing}")
    else:
        methods |= DILOCOS
    methods |= OURS

    arrivals: dict[str, list[Arrival]] = {name: [] for name in ("DDP", *methods)}
    shares = []
    for seed in range(1, seeds + 1):
        seeded = replace(task, seed=seed)
        goal = train(ddp, seeded, rate)
        shares.append(100 * (1 - step_seconds(Alone(), trial) / goal.step_seconds))
        arrivals["DDP"].append(Arrival(steps, goal.seconds, goal.step_seconds))
        for name, method in methods.items():
            arrivals[name].append(reach(method, seeded, goal.loss, rate))

    report(
        f"The GPT to DDP's final validation loss, on links of {8 * rate / 1e6:.0f} Mbit/s where "
        f"DDP spends {bench.Figure(shares)} percent of a step communicating ({setting(task)}; "
        f"{seeds} seeds)",
        arrivals,
    )


if __name__ == "__main__":
    main()
