"""The benchmarks' parts of the manual, which `make bench RECORD=1` rewrites."""

import sys
from pathlib import Path

from support.processes import ROOT

PAGE = ROOT / "docs/performance.md"


def _split(page: Path, name: str) -> tuple[str, str, str]:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text("utf-8").partition(opening)
    part, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} needs the lines {opening} and {closing}")
    return before + opening, part.strip(), closing + after


def read_part(page: Path, name: str) -> str:
    """What stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    return _split(page, name)[1]


def write_part(page: Path, name: str, *blocks: str) -> None:
    before, _, after = _split(page, name)
    page.write_text("\n\n".join([before, *blocks, after]), "utf-8")


class Section:
    """The part that bench_NAME.py fills."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_recorded = False
        self._blocks: list[str] = []

    def add(self, markdown: str) -> None:
        if self.is_recorded:
            self._blocks.append(markdown)
            write_part(PAGE, self.name, *self._blocks)


section = Section(Path(sys.argv[0]).stem.removeprefix("bench_"))
