"""Rumor's TLS route against one plain TCP connection, from one host to another.

Both hosts, and the kernel's work for the link between them, share this machine's cores.
"""

import functools
import math
import subprocess
from dataclasses import dataclass

from rivals import links
from support import bench
from support.processes import BUILD

PLAIN = BUILD / "tests/bench/bench_tls"
RUMOR = BUILD / "tests/bench/bench_link_use"
GIGABIT = 1e9 / 8
# More than a core gives, so that a case with no limit lasts about as long as the others.
MOST_GIGABITS = 20


@dataclass(frozen=True)
class Case:
    gigabits: float
    round_bytes: int = 64_000_000
    round_trip_seconds: float = 0
    target: float | None = 0.8


CASES = {
    "100 Mbit/s": Case(0.1, round_bytes=4_000_000),
    "1 Gbit/s": Case(1, round_bytes=32_000_000),
    "10 Gbit/s": Case(10),
    "No limit": Case(math.inf, target=None),
    # The two rounds that warm up must last until the route has all its stripes.
    "1 Gbit/s with a round trip of 100 ms": Case(1, 250_000_000, 0.1, target=2.5),
}


def gigabits(case: Case, commands: list[list[object]], reporter: int) -> float:
    rate = case.gigabits * GIGABIT
    with links.ranks(commands, rate, case.round_trip_seconds) as ranks:
        return float(ranks[reporter].stdout.readline().split()[0]) / GIGABIT


def plain(case: Case, seconds: float) -> float:
    seconds = seconds / 2 + 10 * case.round_trip_seconds
    return gigabits(case, [[PLAIN, rank, case.round_bytes, seconds] for rank in (0, 1)], 1)


def rumor(case: Case, seconds: float) -> float:
    seconds += 20 * case.round_trip_seconds
    rounds = math.ceil(seconds * min(case.gigabits, MOST_GIGABITS) * GIGABIT / case.round_bytes)
    sizes = [2, case.round_bytes, rounds]
    return gigabits(case, [[RUMOR, "one-way", rank, *sizes] for rank in (0, 1)], 0)


def cipher() -> float:
    return float(subprocess.check_output([PLAIN], timeout=60)) / GIGABIT


def main() -> None:
    seconds, repeats = (0.5, 1) if bench.is_quick(__doc__) else (2, 3)
    links.isolate()
    rows = []
    for name, case in CASES.items():
        rivals = {take.__name__: functools.partial(take, case, seconds) for take in (plain, rumor)}
        rates = bench.repeat(rivals, repeats)
        ratio = rates["rumor"] / rates["plain"]
        verdict = bench.at_least(ratio.median, case.target) if case.target else ""
        rows.append((name, rates["plain"], rates["rumor"], ratio, verdict))
    one_core = bench.repeat({"cipher": cipher}, repeats)["cipher"]
    bench.print_table(
        f"Gbit/s from one host to another, where a core encrypts {one_core.median:.0f}",
        ["Link", "Plain TCP", "Rumor's TLS", "Ratio", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
