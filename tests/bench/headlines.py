"""The README's figures and its picture, from the tables of the performance page."""

import re
from collections.abc import Iterable
from typing import Any

import plots
from support.page import PAGE, read_part, write_part
from support.processes import ROOT

README = ROOT / "README.md"
EVEN_LINKS = ("Next to nothing", "2 steps", "16 steps", "128 steps")
OURS, DILOCO = "No `sync`", "torchft's DiLoCo"

# By a row's first cell, and then by the column's name.
Table = dict[str, dict[str, str]]


def _tables(name: str) -> list[Table]:
    tables = []
    for block in read_part(PAGE, name).split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
            tables.append({row[0]: dict(zip(header, row, strict=True)) for row in rows})
    return tables


def _number(cell: str) -> float:
    return float(re.findall(r"[\d.]+", cell.replace(",", ""))[0])


def _row(table: Table, start: str) -> dict[str, str]:
    return next(row for name, row in table.items() if name.startswith(start))


def _listed(cells: Iterable[str]) -> str:
    *first, last = (f"{float(f'{_number(cell):.2g}'):g}" for cell in cells)
    return f"{', '.join(first)} and {last}" if first else last


def figures() -> str:
    speeds, goodput = _tables("four_hosts")[0], _tables("goodput")[0]
    limited = [speeds[name] for name in EVEN_LINKS[1:]]
    uneven = [speeds["16 steps on one link"], speeds["Nothing; a slow worker"]]
    heal = _row(_tables("heals")[0], "The default")
    pace = heal["The others' pace, %"]
    batches = [_row(goodput, name)["With faults"] for name in ("Rumor's", "torchft", "torchrun")]
    rows = {
        "A small GPT on 4 hosts, to DDP's loss, where an all-reduce takes 2, 16 or 128 steps": (
            f"{_listed(row[OURS] for row in limited)} times as fast as DDP. "
            f"{DILOCO} manages {_listed(row[DILOCO] for row in limited)}"
        ),
        "The same with one slow link, or one worker four times slower": (
            f"{_listed(row[OURS] for row in uneven)} times as fast"
        ),
        "A replacement heals: 25M parameters on 200 Mbit/s": (
            f"The others keep {pace}% of their pace"
        ),
        "One of 8 workers replaced every 9 s": (
            f"{_listed(batches[:1])} batches a second, where torchft and torchrun train "
            f"{_listed(batches[1:])}"
        ),
    }
    lines = (f"| {work} | {result} |" for work, result in rows.items())
    return "\n".join(["| Work, with no settings | Result |", "|---|---|", *lines])


def _draw(axes: Any) -> None:
    speeds, runs = _tables("four_hosts")
    (steps,) = re.findall(r"after (\d+) steps", read_part(PAGE, "four_hosts"))
    ddp = [int(steps) * _number(runs[name]["DDP's"]) / 1000 for name in EVEN_LINKS]
    links = [f"{rate} Mbit/s" if (rate := speeds[n]["Mbit/s"]) else "No limit" for n in EVEN_LINKS]
    axes.plot(links, ddp, "o-", color="black", label="DDP")
    colors = {"DDP in bf16": "0.6", "PowerSGD": "C2", DILOCO: "C1", OURS: "C0"}
    for column, color in colors.items():
        seconds = [s / _number(speeds[n][column]) for s, n in zip(ddp, EVEN_LINKS, strict=True)]
        style = {"label": "Rumor, no settings", "lw": 3} if column == OURS else {"label": column}
        axes.plot(links, seconds, "o-", color=color, **style)
    axes.set(yscale="log", ylabel="Seconds to DDP's loss")
    axes.set_xlabel("Each host's link (a small GPT on 4 hosts)")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def record() -> None:
    write_part(README, "figures", figures())
    plots.save("time_to_loss", _draw)
