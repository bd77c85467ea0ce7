"""The GPT example on loopback: with one slow worker, and with even ones, where Rumor gains least.

Where workers share cores, one that waits for the slow one frees its core for the others, and those
that run ahead crowd each other. So the slow case pads each step by sleeping, as if every worker had
a device of its own. Not waiting gives 3 x 4 + 1 batches for DDP's 4, so the ratio cannot pass 3.25.
"""

import functools
from dataclasses import replace

from rivals.methods import Alone, Method, Rumor
from rivals.tasks import DDP_GPT_RATE, PACE_SECONDS, Task, gpt_task
from rivals.training import Outcome, quickest_ddp, setting, step_seconds, train
from support import bench

TARGET = 2.8
ALLREDUCE = "Rumor's allreduce"
RUNS_AHEAD = "Rumor, staleness 8"


def one_slow_worker(task: Task, times: int) -> None:
    ddp = quickest_ddp(task)
    task = replace(task, pace_seconds=(PACE_SECONDS,) * 3 + (4 * PACE_SECONDS,))

    def samples_a_second(method: Method, steps: int) -> float:
        return task.batch * task.workers / step_seconds(method, replace(task, steps=steps))

    # A worker that falls behind skips steps, so that job needs more for as many of its own.
    rates = bench.repeat(
        {
            "DDP": functools.partial(samples_a_second, ddp, task.steps),
            "Rumor's default (staleness 1)": functools.partial(
                samples_a_second, Rumor(), task.steps
            ),
            RUNS_AHEAD: functools.partial(samples_a_second, Rumor(staleness=8), 5 * task.steps),
        },
        times,
    )
    bench.print_table(
        "The GPT with one of four workers four times slower (steps padded by sleeping to "
        f"{1000 * PACE_SECONDS:.0f} and {4000 * PACE_SECONDS:.0f} ms; the limit is 3.25)",
        ["Method", "Samples a second", "Against DDP", "Target"],
        bench.ratio_rows(rates, "DDP", {RUNS_AHEAD: TARGET}),
    )


def even_workers(task: Task, times: int) -> None:
    methods = {
        "DDP": quickest_ddp(task),
        ALLREDUCE: Rumor(algorithm="allreduce"),
        "Rumor's default gossip": Rumor(),
        "No communication (PyTorch's AdamW)": Alone(),
    }

    def run(name: str, seed: int) -> Outcome:
        lr = DDP_GPT_RATE if name in ("DDP", ALLREDUCE) else task.lr
        return train(methods[name], replace(task, seed=seed, lr=lr))

    runs = [{name: run(name, seed) for name in methods} for seed in range(1, times + 1)]
    steps = {name: bench.Figure([each[name].step_seconds for each in runs]) for name in methods}
    losses = {name: bench.Figure([each[name].loss for each in runs]) for name in methods}
    bench.print_table(
        f"The GPT on fast links with even workers ({setting(task)}; {task.steps} steps)",
        ["Method", "ms a step", "Times as fast as DDP", "Validation loss against DDP's"],
        [
            (name, steps[name] * 1000, steps["DDP"] / steps[name], losses[name] / losses["DDP"])
            for name in methods
        ],
    )


def main() -> None:
    quick = bench.is_quick(__doc__)
    times = 1 if quick else 3
    one_slow_worker(gpt_task(6 if quick else 20), times)
    even_workers(gpt_task(6 if quick else 600, validate=True), times)


if __name__ == "__main__":
    main()
