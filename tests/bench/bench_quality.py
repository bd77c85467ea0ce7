"""The GPT example's validation loss beside DDP's at equal tokens, each at its best learning rate.

DDP's arithmetic is that of one process on the joined batch, which stands in for it here. All start
from the same weights and read the same samples. The figures do not depend on the machine's load.
"""

import sys
from dataclasses import replace

from rivals.methods import Alone, Method, Rumor
from rivals.tasks import Task, gpt_task
from rivals.training import train
from support import bench

TARGET_PERCENT = 2
MOST_RATES = 5


def search_rates(method: Method, task: Task, most: int) -> dict[float, float]:
    """Each rate's loss, halving or doubling until the best has a worse one on either side."""
    losses: dict[float, float] = {}
    wanted = [task.lr]
    while wanted and len(losses) < most:
        lr = wanted[0]
        losses[lr] = train(method, replace(task, lr=lr)).loss
        print(f"{task.workers} x {task.batch}, rate {lr:g}: {losses[lr]:.4f}", file=sys.stderr)
        best = min(losses, key=losses.__getitem__)
        wanted = [rate for rate in (best * 2, best / 2) if rate not in losses]
    return losses


def compare(task: Task, most_rates: int) -> None:
    found = {
        "DDP (one process on the joined batch)": search_rates(Alone(), task.joined, most_rates),
        "Rumor's default gossip": search_rates(Rumor(), task, most_rates),
    }
    rates = sorted({rate for losses in found.values() for rate in losses})
    ddp, rumor = (min(losses.values()) for losses in found.values())
    gap = 100 * (rumor / ddp - 1)
    verdicts = [("", ""), (f"{gap:+.1f}", bench.at_most(gap, TARGET_PERCENT))]
    bench.print_table(
        f"The GPT's validation loss on {task.workers} workers ({task.steps} steps, one seed)",
        ["Method", *(f"Rate {rate:g}" for rate in rates), "Gap of the best, %", "Target"],
        [
            (name, *(f"{losses[rate]:.4f}" if rate in losses else "" for rate in rates), *verdict)
            for (name, losses), verdict in zip(found.items(), verdicts, strict=True)
        ],
    )


def main() -> None:
    steps, most_rates = (6, 1) if bench.is_quick(__doc__) else (600, MOST_RATES)
    for workers in (4, 8):
        compare(replace(gpt_task(steps, validate=True), workers=workers), most_rates)


if __name__ == "__main__":
    main()
