"""The six networks on which a job with no `sync` is raced, and its tables."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import plots
from rivals import arrival, links
from rivals.entrants import AUTO, BF16, DDP, DILOCO, FIXED, POWER_SGD, Field
from rivals.race import PACE_SECONDS, Course, Result, best, fail_if_any_did, race
from rivals.tasks import gpt_task
from support import bench

RIVALS = (BF16, POWER_SGD, DILOCO)
# Of the best fixed setting's time.
MOST_BEHIND = 1.1


class Row(NamedTuple):
    course: Course
    times_as_fast: float
    keeps_the_loss: bool = False


def _rows(field: Field) -> list[Row]:
    def course(name: str, steps: float, ours: list[Any], rivals: Any, **more: Any) -> Course:
        return Course(name, steps, [*ours, *field.rivals(*rivals)], **more)

    auto, allreduce, stream, gossip = field.auto, field.allreduce, field.stream, field.gossip
    fast = [auto(1), allreduce("fp32")]
    moderate = [auto(1), allreduce("int4")]
    slow = [auto(1.3), stream(4, 1.3), gossip(1.35, wire="int8", every=3, fragments=3)]
    slowest = [auto(1.7), stream(24, 1.7)]
    one_link = [auto(1.3), stream(2, 1.3)]
    one_worker = [auto(1.5), stream(3, 1.5)]
    return [
        Row(course("Next to nothing", 0, fast, (8, 8)), 1, keeps_the_loss=True),
        Row(course("2 steps", 2, moderate, (8, 8)), 2.2, keeps_the_loss=True),
        Row(course("16 steps", 16, slow, (4, 32)), 10),
        Row(course("128 steps", 128, slowest, (4, 128)), 40),
        Row(course("16 steps on one link", 16, one_link, (4, 32), only_one_link=True), 10),
        Row(course("Nothing; a slow worker", 0, one_worker, (8, 8), slowest_worker=4), 2.4),
    ]


def _speed(results: Sequence[Result], family: str) -> float:
    ddp, other = best(results, DDP), best(results, family)
    return ddp.seconds / other.seconds if ddp and other else math.nan


def _verdict(row: Row, results: Sequence[Result], goal: arrival.Goal) -> str:
    auto, speed = best(results, AUTO), _speed(results, AUTO)
    if math.isnan(speed) or not auto:
        return "did not run"
    misses = [f"below {row.times_as_fast:g}"] if speed < row.times_as_fast else []
    if row.keeps_the_loss and (
        auto.run.steps != goal.steps or goal.gap(auto.run.loss) > arrival.EVEN
    ):
        misses.append("the loss")
    if _speed(results, FIXED) > MOST_BEHIND * speed:
        misses.append("behind a fixed setting")
    misses += [f"behind {rival}" for rival in RIVALS if _speed(results, rival) >= speed]
    is_whole = all(best(results, family) for family in (FIXED, *RIVALS))
    return f"MISSED: {', '.join(misses)}" if misses else "met" if is_whole else "met, of what ran"


def _cell(results: Sequence[Result], family: str) -> str:
    result = best(results, family)
    if not result:
        return "did not run"
    setting = result.name.removeprefix(family).strip(", ") if family != BF16 else ""
    return f"{_speed(results, family):.3g}" + (f" ({setting})" if setting else "")


def _runs(results: dict[str, list[Result]], goal: arrival.Goal) -> Iterator[list[object]]:
    for name, each in results.items():
        if auto := best(each, AUTO):
            run, ddp = auto.run, best(each, DDP)
            yield [
                name,
                run.account,
                run.steps,
                run.seconds,
                f"{run.start_seconds:.1f} and {run.finish_seconds:.1f}",
                1000 * run.step_seconds,
                1000 * ddp.run.step_seconds if ddp else "",
                f"{100 * goal.gap(run.loss):+.2f}",
                f"{100 * run.link_use:.0f}" if run.link_use else "",
            ]


def main(description: str | None, hosts: int) -> None:
    quick = bench.is_quick(description)
    links.isolate()
    task = gpt_task(8 if quick else 600, hosts)
    rows = _rows(Field(task, quick))[slice(1, 2) if quick else slice(None)]
    goal, results = race([row.course for row in rows], task)
    bench.print_table(
        f"Times as fast as DDP to its loss, on {hosts} hosts (steps padded by sleeping to "
        f"{1000 * PACE_SECONDS:.0f} ms)",
        [
            "An fp32 all-reduce takes",
            "Mbit/s",
            "No `sync`",
            "Target",
            "Best fixed `sync`",
            *RIVALS,
            "Verdict",
        ],
        [
            [
                row.course.name,
                8e-6 * row.course.bytes_a_second(task) if row.course.all_reduce_steps else "",
                f"**{_speed(each, AUTO):.3g}**" if best(each, AUTO) else "did not run",
                f"{row.times_as_fast:g}",
                *(_cell(each, family) for family in (FIXED, *RIVALS)),
                _verdict(row, each, goal),
            ]
            for row, each in zip(rows, results.values(), strict=True)
        ],
    )
    bench.print_table(
        f"The runs with no `sync`. DDP's loss is {goal.loss:.3f} after {goal.steps} steps, and "
        f"1% of it is worth {goal.power:.0f}% of the steps",
        [
            "An fp32 all-reduce takes",
            "It ended on",
            "Steps",
            "Seconds",
            "Of which start and finish",
            "ms a step",
            "DDP's",
            "Loss above DDP's, %",
            "Link in use, %",
        ],
        _runs(results, goal),
    )

    def draw(axes: Any) -> None:
        colors = {AUTO: "C0", BF16: "0.8", POWER_SGD: "0.6", DILOCO: "0.4"}
        for place, (family, color) in enumerate(colors.items()):
            places = [index + 0.2 * (place - 1.5) for index in range(len(results))]
            speeds = [_speed(each, family) for each in results.values()]
            axes.bar(places, speeds, 0.2, color=color, label=family)
        axes.set_xticks(range(len(results)), results, fontsize="small")
        axes.set(yscale="log", ylabel="Times as fast as DDP", xlabel="An fp32 all-reduce takes")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.legend()

    plots.record(f"Each method's speed to DDP's loss on {hosts} hosts", draw)
    fail_if_any_did([row.course for row in rows], results)
