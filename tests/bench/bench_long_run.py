"""The GPT example's loss after 5,000 steps, beside DDP's."""

from dataclasses import replace

from rivals.losses import compare
from rivals.tasks import gpt_task
from support import bench

# Half of the best for 600 steps, since a longer run bears less.
RATE = 0.008


def main() -> None:
    quick = bench.is_quick(__doc__)
    task = replace(
        gpt_task(30 if quick else 5000, layers=1), batch=4, lr=RATE, timeout_seconds=3600
    )
    title = f"The GPT with one layer and half the batch, after {task.steps:,} steps on 4 workers"
    compare(title, task, (4, 24), quick)


if __name__ == "__main__":
    main()
