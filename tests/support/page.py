"""The running benchmark's part of docs/performance.md, which `make bench RECORD=1` rewrites."""

import sys
from pathlib import Path

from support.processes import ROOT

PAGE = ROOT / "docs/performance.md"


class Section:
    """What stands between `<!-- NAME -->` and `<!-- /NAME -->`, for bench_NAME.py."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_recorded = False
        self._blocks: list[str] = []

    def add(self, markdown: str) -> None:
        if not self.is_recorded:
            return
        self._blocks.append(markdown)
        opening, closing = f"<!-- {self.name} -->", f"<!-- /{self.name} -->"
        before, _, rest = PAGE.read_text("utf-8").partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"{PAGE} needs the lines {opening} and {closing}")
        PAGE.write_text("\n\n".join([before + opening, *self._blocks, closing + after]), "utf-8")


section = Section(Path(sys.argv[0]).stem.removeprefix("bench_"))
