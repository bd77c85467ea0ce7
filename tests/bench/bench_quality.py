"""The GPT example's validation loss beside DDP's at equal tokens, each at its best learning rate.

DDP's arithmetic is that of one process on the joined batch, which stands in for it here. All start
from the same weights and read the same samples. The figures do not depend on the machine's load.
"""

from dataclasses import replace
from typing import Any

import plots
from rivals.methods import Alone, Method, Rumor
from rivals.tasks import Task, gpt_task
from rivals.training import train
from support import bench

TARGET_PERCENT = 2
MOST_RATES = 5
DDP = "DDP"
GOSSIP = "Rumor's default gossip"
# It has gossip's local moments, but its replicas never differ.
AVERAGE = "An exact mean at every step"


def search_rates(method: Method, task: Task, most: int) -> dict[float, float]:
    """Each rate's loss, halving or doubling until the best has a worse one on either side."""
    losses: dict[float, float] = {}
    wanted = [task.lr]
    while wanted and len(losses) < most:
        losses[wanted[0]] = train(method, replace(task, lr=wanted[0])).loss
        best = min(losses, key=losses.__getitem__)
        wanted = [rate for rate in (best / 2, best * 2) if rate not in losses]
    return dict(sorted(losses.items()))


def compare(task: Task, most_rates: int, seeds: int) -> tuple[list[Any], dict[str, Any]]:
    """The table's rows, and the first seed's loss at each rate."""
    runs = {DDP: (Alone(), task.joined), GOSSIP: (Rumor(), task)}
    searches = {name: search_rates(*run, most_rates) for name, run in runs.items()}
    rates = {name: min(found, key=found.__getitem__) for name, found in searches.items()}
    runs[AVERAGE], rates[AVERAGE] = (Rumor(algorithm="average"), task), rates[GOSSIP]

    def loss_of(name: str, seed: int) -> float:
        if seed == task.seed and name in searches:
            return searches[name][rates[name]]
        method, own = runs[name]
        return train(method, replace(own, lr=rates[name], seed=seed)).loss

    losses = {name: bench.Figure([loss_of(name, seed) for seed in range(seeds)]) for name in runs}
    rows = []
    for name, loss in losses.items():
        gap = (loss - losses[DDP]) / losses[DDP] * 100
        target = bench.at_most(gap.median, TARGET_PERCENT) if name == GOSSIP else ""
        rows.append((task.workers, name, rates[name], loss, "" if name == DDP else gap, target))
    return rows, searches


def main() -> None:
    steps, most_rates, seeds = (6, 1, 1) if bench.is_quick(__doc__) else (600, MOST_RATES, 3)
    task = gpt_task(steps, validate=True)
    results = {n: compare(replace(task, workers=n), most_rates, seeds) for n in (4, 8)}
    bench.print_table(
        f"The GPT's validation loss after {steps} steps ({seeds} seeds)",
        ["Workers", "Method", "Rate", "Loss", "Above DDP's, %", "Target"],
        [row for rows, _ in results.values() for row in rows],
    )

    def draw(*panels: Any) -> None:
        for axes, (workers, (_, searches)) in zip(panels, results.items(), strict=True):
            for (name, losses), color in zip(searches.items(), ("gray", "C0"), strict=True):
                axes.plot(losses.keys(), losses.values(), marker="o", color=color, label=name)
            rates = sorted({rate for losses in searches.values() for rate in losses})
            axes.set(xscale="log", xlabel=f"Learning rate, {workers} workers", ylabel="Loss")
            axes.set_xticks(rates, map(str, rates))
            axes.minorticks_off()
        panels[0].legend()

    plots.record("The first seed's validation loss against the learning rate", draw, panels=2)


if __name__ == "__main__":
    main()
