"""How much of a limited link's rate Rumor's transport uses, in rounds that follow each other.

Headers and acknowledgements take 8% of a link with packets of 1,500 bytes, so both shares are
given. A round of the step's queue also idles for half a round trip, so the long route's is large.
"""

from dataclasses import dataclass

from rivals import links
from support import bench
from support.processes import BUILD

PROGRAM = BUILD / "tests/bench/bench_link_use"
TARGET_PERCENT = 85


@dataclass(frozen=True)
class Case:
    pattern: str
    hosts: int = 4
    megabits: float = 7
    round_bytes: int = 420_000
    round_trip_seconds: float = 0


CASES = {
    "Gossip on `ring`": Case("ring"),
    "Gossip on `exponential`": Case("exponential"),
    "The same on 8 hosts": Case("exponential", hosts=8),
    "The same at 200 Mbit/s": Case("exponential", megabits=200, round_bytes=4_000_000),
    "The same with a round trip of 100 ms": Case("exponential", 4, 7, 2_000_000, 0.1),
    "All-reduce": Case("allreduce", round_bytes=630_000),
    "To all peers at once": Case("mesh", round_bytes=630_000),
    "The same in the background, three rounds at once": Case("background", round_bytes=60_000),
    "The background with a round trip of 100 ms": Case("background", 4, 7, 240_000, 0.1),
}


def percentages(case: Case, seconds: float) -> list[float]:
    """Of the rate, on the least busy host: the payload, and all that was on the wire."""
    rate = case.megabits * 1e6 / 8
    rounds = max(2, round(seconds * rate / case.round_bytes))
    sizes = [case.hosts, case.round_bytes, rounds]
    commands = [[PROGRAM, case.pattern, rank, *sizes] for rank in range(case.hosts)]
    with links.ranks(commands, rate, case.round_trip_seconds) as ranks:
        figures = [rank.stdout.readline().split() for rank in ranks]
    return [100 * min(float(row[column]) for row in figures) / rate for column in (0, 1)]


def main() -> None:
    seconds, repeats = (1, 1) if bench.is_quick(__doc__) else (12, 3)
    links.isolate()
    rows = []
    for name, case in CASES.items():
        runs = [percentages(case, seconds) for _ in range(repeats)]
        payload, wire = map(bench.Figure, zip(*runs, strict=True))
        rows.append((name, payload, wire, bench.at_least(wire.median, TARGET_PERCENT)))
    bench.print_table(
        "Percent of a link's rate in use (4 hosts at 7 Mbit/s each way, unless it says otherwise)",
        ["Traffic", "Payload", "With headers", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
