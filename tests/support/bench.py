"""What every benchmark does: repeat, take the median and the spread, and print a table."""

import argparse
import contextlib
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from support.page import section
from support.processes import Processes


@dataclass(frozen=True)
class Figure:
    """Repeated measurements. It formats as "median (least to most)", unless all are alike."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __mul__(self, factor: float) -> "Figure":
        return Figure([value * factor for value in self.values])

    def __sub__(self, other: "Figure") -> "Figure":
        return Figure([a - b for a, b in zip(self.values, other.values, strict=True)])

    def __truediv__(self, other: "Figure") -> "Figure":
        """The ratio within each repeat, so that a slow moment counts on both sides."""
        return Figure([a / b for a, b in zip(self.values, other.values, strict=True)])

    def __str__(self) -> str:
        least, most = _number(min(self.values)), _number(max(self.values))
        return least if least == most else f"{_number(self.median)} ({least} to {most})"


def _number(value: float) -> str:
    if math.isinf(value):
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def is_quick(description: str | None) -> bool:
    """Parse the command line that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    modes.add_argument("--record", action="store_true", help="rewrite the performance page's part")
    arguments = parser.parse_args()
    section.is_recorded = arguments.record
    return bool(arguments.quick)


@contextlib.contextmanager
def scratch() -> Iterator[Processes]:
    """Processes in a temporary folder, whose logs a failure shows."""
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        try:
            yield processes
        except Exception:
            print(processes.logs())
            raise


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeat(
    rivals: Mapping[str, Callable[[], float]], times: int, warmup: int = 0
) -> dict[str, Figure]:
    """Take each rival's measurement `times` times, in turns."""
    rounds = [{name: take() for name, take in rivals.items()} for _ in range(warmup + times)]
    return {name: Figure([taken[name] for taken in rounds[warmup:]]) for name in rivals}


def at_most(value: float, target: float) -> str:
    return f"at most {_number(target)}: {'met' if value <= target else 'MISSED'}"


def at_least(value: float, target: float) -> str:
    return f"at least {_number(target)}: {'met' if value >= target else 'MISSED'}"


def ratio_rows(
    rates: Mapping[str, Figure], base: str, targets: Mapping[str, float]
) -> Iterator[Sequence[object]]:
    """Each name with its rate, its ratio to the base's, and its least ratio if it has one."""
    for name, rate in rates.items():
        ratio = rate / rates[base]
        yield name, rate, ratio, at_least(ratio.median, targets[name]) if name in targets else ""


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
    return "\n".join([f"{title}:", "", *lines])


def _without_targets(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Targets and verdicts are for whoever runs the benchmark, and stay out of the manual."""
    kept = [not name.startswith(("Target", "Verdict")) for name in rows[0]]
    return [list(itertools.compress(row, kept)) for row in rows if not row[0].startswith("Target")]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [
        [_number(cell) if isinstance(cell, float) else str(cell) for cell in row]
        for row in (header, *rows)
    ]
    print("", _table(title, cells), sep="\n", flush=True)
    section.add(_table(title, _without_targets(cells)))
