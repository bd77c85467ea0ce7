"""The GPT example on rate-limited links: the time to reach DDP's final validation loss.

The rate is set so that DDP's step takes three times as long as one with no communication. The
learning rate decays to the end of a run, so a method that falls short trains again from the start
for more steps, and its time is interpolated between the last miss and the first hit.
"""

import math
from dataclasses import replace

from rivals import links
from rivals.methods import DDP, Alone, Method, Rumor
from rivals.peers import DiLoCo, why_missing
from rivals.tasks import Task, gpt_task
from rivals.training import Outcome, quickest_ddp, setting, step_seconds, train
from support import bench

TARGET = 2
# In multiples of DDP's steps. A method that needs more has lost.
LENGTHS = (1, 1.4, 2)
# Rounding alone moves a loss by this much.
TOLERANCE = 1.001
DILOCO = "torchft's DiLoCo, every 10"
# Its outer rate and momentum: the paper's, and a calmer pair for short runs. The better is used.
OUTER_SETTINGS = ((0.7, 0.9), (1, 0.5))
RUMOR = "Rumor, bf16 wire"


def calibrate(task: Task) -> tuple[float, float]:
    """The links' bytes a second, and the seconds of a step with no communication."""
    compute = step_seconds(Alone(), task)
    # A ring all-reduce sends this much. DDP hides some of it, so one trial corrects the guess.
    sent = 2 * (task.workers - 1) / task.workers * task.model_bytes
    guess = sent / (2 * compute)
    shortfall = 3 * compute - step_seconds(quickest_ddp(task, guess), task, guess)
    return sent / max(2 * compute + shortfall, compute), compute


def reach(method: Method, task: Task, rate: float, loss: float) -> tuple[float, float]:
    """The seconds and steps that it takes to reach a loss, or infinity."""
    missed: tuple[Outcome, int] | None = None
    for length in LENGTHS:
        steps = 10 * round(task.steps * length / 10)
        outcome = train(method, replace(task, steps=steps), rate)
        if outcome.loss > loss * TOLERANCE:
            missed = outcome, steps
            continue
        before, steps_before = missed or (outcome, steps)
        spare = max(0, loss - outcome.loss) / (before.loss - outcome.loss) if missed else 0
        return (
            outcome.seconds - spare * (outcome.seconds - before.seconds),
            steps - spare * (steps - steps_before),
        )
    return math.inf, math.inf


def main() -> None:
    steps, seeds = (10, 1) if bench.is_quick(__doc__) else (300, 3)
    links.isolate()
    task = gpt_task(steps, validate=True)
    trial = replace(task, steps=min(steps, 40), validation_loss=None)
    rate, compute = calibrate(trial)
    ddp = quickest_ddp(trial, rate)
    methods: dict[str, Method] = {
        "DDP, bf16 compression": quickest_ddp(trial, rate, bf16=True),
        RUMOR: Rumor(wire="bf16"),
    }
    if not (missing := why_missing(DiLoCo.MODULE)):
        candidates = [DiLoCo(10, *outer) for outer in OUTER_SETTINGS]
        methods[DILOCO] = min(candidates, key=lambda diloco: train(diloco, task, rate).loss)

    # The example's rate suits local Adam moments. DDP may do better at half of it.
    ddp_lr = min(
        (task.lr, task.lr / 2), key=lambda lr: train(Alone(), replace(task.joined, lr=lr)).loss
    )
    goals, results = [], {name: [] for name in ("DDP", *methods)}
    for seed in range(seeds):
        goals.append(train(ddp, replace(task, seed=seed, lr=ddp_lr), rate))
        results["DDP"].append((goals[-1].seconds, float(steps)))
        for name, method in methods.items():
            seeded = replace(task, seed=seed, lr=ddp_lr if isinstance(method, DDP) else task.lr)
            results[name].append(reach(method, seeded, rate, goals[-1].loss))

    seconds = {name: bench.Figure([s for s, _ in runs]) for name, runs in results.items()}
    speed = {name: seconds["DDP"] / taken for name, taken in seconds.items()}
    best_peer = max(ratio.median for name, ratio in speed.items() if name != RUMOR)
    target = (
        f"{bench.at_least(speed[RUMOR].median, TARGET)}; "
        f"ahead of the others: {'met' if speed[RUMOR].median > best_peer else 'MISSED'}"
    )
    rows = [
        (
            name,
            bench.Figure([taken for _, taken in runs]),
            seconds[name],
            speed[name],
            target if name == RUMOR else "",
        )
        for name, runs in results.items()
    ]
    share = 1 - compute / bench.Figure([goal.step_seconds for goal in goals]).median
    bench.print_table(
        f"The GPT to DDP's final validation loss, on links of {8 * rate / 1e6:.0f} Mbit/s where "
        f"DDP spends {share:.0%} of a step communicating ({setting(task)}; {seeds} seeds; "
        f"inf: not within {LENGTHS[-1]} times DDP's steps)",
        ["Method", "Steps", "Seconds", "Times as fast as DDP", "Target"],
        rows + [(DILOCO, missing, "", "", "")] * bool(missing),
    )


if __name__ == "__main__":
    main()
