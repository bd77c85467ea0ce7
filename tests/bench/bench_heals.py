"""What a heal costs the other workers, on limited links. Steps are padded by sleeping."""

import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faults.hosts import MBIT, hosts_with, side_by_side
from faults.jobs import SYNCS, Loop, PaddedJob
from rivals import links
from support import bench
from support.cluster import Json

LEAST_PACE_PERCENT = 85
MOST_LATE_SECONDS = 1
OTHERS = range(3)
NEWCOMER = 3
DEFAULT = "the default"

Row = Sequence[object]


class Join(NamedTuple):
    """A fourth worker heals from three. On a link like theirs, it replaces one that was killed."""

    loop: Loop
    others_mbit: float
    newcomer_mbit: float
    calm_seconds: float

    @property
    def is_replacement(self) -> bool:
        return self.newcomer_mbit == self.others_mbit

    @property
    def rates(self) -> list[float]:
        return [self.others_mbit * MBIT] * len(OTHERS) + [self.newcomer_mbit * MBIT]

    def __str__(self) -> str:
        return (
            f"{self.loop.parameters / 1e6:g}M parameters with AdamW, which take "
            f"{self.loop.state_bytes / self.rates[NEWCOMER]:.3g} s on the newcomer's link; "
            f"steps padded to {self.loop.step_seconds:g} s"
        )


class Churn(NamedTuple):
    loop: Loop
    workers: int
    heal_seconds: float
    period_seconds: float
    faults: int


class Sizes(NamedTuple):
    even: Join
    slow: Join
    long: Join
    churn: Churn


FULL = Sizes(
    even=Join(Loop(25_000_000, 1), 200, 200, 8),
    slow=Join(Loop(7_000_000, 1), 1000, 20, 8),
    long=Join(Loop(1_000_000, 0.5), 200, 3, 3),
    churn=Churn(Loop(1_000_000, 0.5), 8, 7, 5, 12),
)
QUICK = Sizes(
    even=Join(Loop(500_000, 0.1), 200, 200, 0),
    slow=Join(Loop(500_000, 0.1), 1000, 100, 0),
    long=Join(Loop(500_000, 0.1), 1000, 100, 0),
    churn=Churn(Loop(500_000, 0.1), 4, 0.7, 0.5, 2),
)
# Those that mostly wait for their links can share the cores.
FULL_SIZE_TURNS = [["gossip", "allreduce"], ["allreduce, int4"], ["stream"], [DEFAULT]]
# A peer that is silent for a stall and two leases is given up: 310 s by default, and 7 s here.
SHORT_TIMEOUTS = {"leaseSeconds": 2, "stallSeconds": 3}


class Heal(NamedTuple):
    sync: str
    step_seconds: float
    pace_percent: float
    # Beyond the usual step. The join lasts until a step after the newcomer's first.
    loss_late_seconds: float
    copy_late_seconds: float
    join_late_seconds: float
    seconds: float
    workers_lost: int


def heal(join: Join, sync: Json, **fields: Json) -> Heal:
    with hosts_with(join.rates) as hosts:
        job = PaddedJob(hosts, len(OTHERS) + join.is_replacement, join.loop, sync=sync, **fields)
        job.start_all()
        job.await_steps(OTHERS, 1)
        steady = job.await_steps(OTHERS, 1, join.calm_seconds / 2)
        lost = job.await_steps(OTHERS, 2, join.calm_seconds)
        usual_pace = job.timeline.pace(OTHERS, steady, lost)
        usual_seconds = len(OTHERS) / usual_pace
        sync_before = job.sync()
        if join.is_replacement:
            time.sleep(usual_seconds / 2)
            job.kill(NEWCOMER)
            job.await_steps(OTHERS, 2)
        else:
            job.coordinator.patch(job.NAME, workers=len(OTHERS) + 1)
        started = time.monotonic()
        newcomer = job.start(NEWCOMER)
        healed = job.await_mark("joined", newcomer).time
        job.await_mark("step", newcomer)
        job.await_steps(OTHERS, 1, usual_seconds)

        def lateness(start: float, end: float) -> float:
            longest = max(job.timeline.step_seconds(OTHERS, start, end), default=0)
            return round(max(0.0, longest - usual_seconds), 2)

        return Heal(
            sync=" → ".join(dict.fromkeys([sync_before, job.sync()])),
            step_seconds=usual_seconds,
            pace_percent=100 * job.timeline.pace(OTHERS, started, healed) / usual_pace,
            loss_late_seconds=lateness(lost, started),
            copy_late_seconds=lateness(started, healed),
            join_late_seconds=lateness(healed, math.inf),
            seconds=healed - started,
            workers_lost=len(job.coordinator.lost_ranks(job.NAME)),
        )


def label(name: str, sync: str) -> str:
    return f"The default ({sync})" if name == DEFAULT else sync


def print_heals(title: str, join: Join, heals: dict[str, Heal]) -> None:
    def rows() -> Iterator[Row]:
        for name, heal in heals.items():
            late = heal.copy_late_seconds, heal.join_late_seconds
            yield (
                label(name, heal.sync),
                heal.step_seconds,
                heal.seconds,
                heal.pace_percent,
                bench.at_least(heal.pace_percent, LEAST_PACE_PERCENT),
                *late,
                bench.at_most(max(late), MOST_LATE_SECONDS),
                *[heal.loss_late_seconds] * join.is_replacement,
            )

    header = ["Sync", "A step before, s", "The heal, s", "The others' pace, %", "Target"]
    header += [
        "Late in the heal, s",
        "At the join",
        "Target",
        *["At the loss"] * join.is_replacement,
    ]
    bench.print_table(f"{title} ({join})", header, rows())


def long_copy(join: Join, name: str) -> Row:
    found = heal(join, SYNCS[name], timeouts=SHORT_TIMEOUTS)
    limit = SHORT_TIMEOUTS["stallSeconds"] + 2 * SHORT_TIMEOUTS["leaseSeconds"]
    lost = found.workers_lost
    return label(name, found.sync), found.seconds, limit, lost, bench.at_most(lost, 0)


def churn(setting: Churn, name: str) -> Row:
    with hosts_with([setting.loop.state_bytes / setting.heal_seconds] * setting.workers) as hosts:
        job = PaddedJob(hosts, setting.workers, setting.loop, sync=SYNCS[name])
        job.start_all()
        job.await_steps(job.ranks, 1)
        steady = job.await_steps(job.ranks, 2, setting.period_seconds)
        start = job.await_steps(job.ranks, 2, setting.period_seconds)
        newcomers = job.replace_oldest(setting.faults, setting.period_seconds)
        end = time.monotonic()
        joined = {mark.pid: mark.time for mark in job.timeline.marks("joined")}
        seconds = [joined[pid] - started for pid, started in newcomers if pid in joined]
        # The last third, by which the first workers are all gone.
        late_pace = job.timeline.pace(job.ranks, end - (end - start) / 3, end)
        trains_on = late_pace > 0 and job.coordinator.job(job.NAME)["state"] == "running"
        return (
            label(name, job.sync()),
            f"{len(seconds)} of {setting.faults}",
            statistics.median(seconds or [math.inf]),
            100 * late_pace / job.timeline.pace(job.ranks, steady, start),
            f"trains on: {'met' if trains_on else 'MISSED'}",
        )


def main() -> None:
    is_quick = bench.is_quick(__doc__)
    even, slow, long, churning = QUICK if is_quick else FULL
    links.isolate()

    heals: dict[str, Heal] = {}
    for names in [list(SYNCS)] if is_quick else FULL_SIZE_TURNS:
        heals |= side_by_side({name: functools.partial(heal, even, SYNCS[name]) for name in names})
    print_heals(f"One of 4 workers replaced, on {even.others_mbit:g} Mbit/s", even, heals)

    names = ["gossip", DEFAULT]
    rows: Json = side_by_side(
        {f"slow, {name}": functools.partial(heal, slow, SYNCS[name]) for name in names}
        | {f"churn, {name}": functools.partial(churn, churning, name) for name in names}
        | {f"long, {name}": functools.partial(long_copy, long, name) for name in names}
    )
    print_heals(
        f"A newcomer on {slow.newcomer_mbit:g} Mbit/s joins three on {slow.others_mbit:,g}",
        slow,
        {name: rows[f"slow, {name}"] for name in names},
    )
    bench.print_table(
        f"The oldest of {churning.workers} workers replaced every {churning.period_seconds:g} s, "
        f"where the state takes {churning.heal_seconds:g} s on a link",
        ["Sync", "Healed by the end", "Median heal, s", "Goodput in the last third, %", "Target"],
        [rows[f"churn, {name}"] for name in names],
    )
    bench.print_table(
        f"A copy that outlasts the timeouts ({long})",
        ["Sync", "The heal, s", "A stall and two leases, s", "Workers dropped", "Target"],
        [rows[f"long, {name}"] for name in names],
    )


if __name__ == "__main__":
    main()
