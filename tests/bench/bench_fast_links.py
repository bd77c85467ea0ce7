"""The GPT example on loopback: with one slow worker, and with even ones, where Rumor gains least.

Where workers share cores, one that waits for the slow one frees its core for the others, and those
that run ahead crowd each other. So the slow case pads each step by sleeping, as if every worker had
a device of its own. Not waiting gives 3 x 4 + 1 batches for DDP's 4: a ratio of about 3.25.
"""

import functools
from dataclasses import replace

from rivals.arrival import reach
from rivals.methods import Alone, Method, Rumor
from rivals.tasks import PACE_SECONDS, Task, gpt_task
from rivals.training import quickest_ddp, setting, step_milliseconds, step_seconds, train
from support import bench

TARGET = 2.8
ALLREDUCE = "Rumor's allreduce"
GOSSIP = "Rumor's default gossip"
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
        f"{1000 * PACE_SECONDS:.0f} and {4000 * PACE_SECONDS:.0f} ms)",
        ["Method", "Samples a second", "Against DDP", "Target"],
        bench.ratio_rows(rates, "DDP", {RUNS_AHEAD: TARGET}),
    )


def steps_to_ddps_loss(task: Task, seeds: int) -> dict[str, bench.Figure]:
    """They do not depend on timing, so one process on the joined batch stands in for DDP."""
    needed: dict[str, list[float]] = {"DDP": [], ALLREDUCE: [], GOSSIP: []}
    for seed in range(1, seeds + 1):
        seeded = replace(task, seed=seed)
        loss = train(Alone(), seeded.joined).loss
        needed["DDP"].append(task.steps)
        needed[ALLREDUCE].append(reach(Rumor(algorithm="allreduce"), seeded, loss).steps)
        needed[GOSSIP].append(reach(Rumor(), seeded, loss).steps)
    return {name: bench.Figure(steps) for name, steps in needed.items()}


def even_workers(task: Task, times: int) -> None:
    needed = steps_to_ddps_loss(task, times)
    short = replace(task, steps=min(task.steps, 100), validation_loss=None)
    long = replace(short, steps=min(task.steps, 15), pace_seconds=(4 * PACE_SECONDS,) * 4)
    methods = {"DDP": quickest_ddp(short), ALLREDUCE: Rumor(algorithm="allreduce"), GOSSIP: Rumor()}
    rows = []
    for label, trial in (("As it is", short), (f"Padded to {4000 * PACE_SECONDS:.0f} ms", long)):
        for name, step in (taken := step_milliseconds(methods, trial, times)).items():
            speed = taken["DDP"] / step / (needed[name] / needed["DDP"])
            rows.append((label, name, step, needed[name], speed))
    bench.print_table(
        f"The GPT on fast links with even workers ({setting(task)}; {times} seeds)",
        ["Step", "Method", "ms a step", "Steps to DDP's loss", "Times as fast as DDP to that loss"],
        rows,
    )


def main() -> None:
    quick = bench.is_quick(__doc__)
    times = 1 if quick else 3
    one_slow_worker(gpt_task(6 if quick else 20), times)
    even_workers(gpt_task(10 if quick else 600, validate=True), times)


if __name__ == "__main__":
    main()
