"""The GPT example on 16 hosts with a round trip of 100 ms."""

import math

from rivals import links
from rivals.entrants import DDP, Field
from rivals.race import PACE_SECONDS, Course, best, fail_if_any_did, race
from rivals.tasks import gpt_task
from support import bench

ROUND_TRIP_SECONDS = 0.1
ALL_REDUCE_STEPS = 2


def main() -> None:
    quick = bench.is_quick(__doc__)
    links.isolate()
    task = gpt_task(8, workers=2) if quick else gpt_task(300, workers=16)
    field = Field(task, quick)
    ours = [
        field.auto(1.4),
        field.stream(4, 1.4),
        field.fixed(1.33, algorithm="gossip", wire="int8"),
        field.allreduce("int4"),
    ]
    ddps = [entrant for entrant in field.ddps() if entrant.family == DDP][:1]
    entrants = [*ours[: 1 if quick else None], *ddps]
    course = Course("Far", ALL_REDUCE_STEPS, entrants, round_trip_seconds=ROUND_TRIP_SECONDS)
    _, results = race([course], task)
    ddp = best(results[course.name], DDP)
    bench.print_table(
        f"To DDP's loss on {task.workers} hosts, with links of "
        f"{8e-6 * course.bytes_a_second(task):.0f} Mbit/s and a round trip of "
        f"{1000 * ROUND_TRIP_SECONDS:.0f} ms (steps padded by sleeping to "
        f"{1000 * PACE_SECONDS:.0f} ms)",
        ["Method", "ms a step", "Steps", "Start and finish, s", "Seconds", "Times as fast as DDP"],
        [
            (
                name + (f" ({run.account})" if run.account not in name else ""),
                1000 * run.step_seconds,
                steps,
                f"{run.start_seconds:.1f} and {run.finish_seconds:.1f}",
                seconds,
                ddp.seconds / seconds if ddp else math.nan,
            )
            for _, name, steps, seconds, run in results[course.name]
        ],
    )
    fail_if_any_did([course], results)


if __name__ == "__main__":
    main()
