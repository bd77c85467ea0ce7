"""A pytest plugin that writes each outcome at once, since a run that is killed has no summary."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

VARIABLE = "RUMOR_TEST_OUTCOMES"
_EXPLAINED_FAILURES = 8
_LINES = 25


def _write(test: str, outcome: str, text: str = "") -> None:
    # The main process hears from all of xdist's workers.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ[VARIABLE], "a", encoding="utf-8") as file:
            print(json.dumps([test, outcome, text]), file=file)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "unfinished")


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        texts = [report.longreprtext, *(text for _, text in report.sections if report.failed)]
        lines = [line[:300] for text in texts for line in text.splitlines()[-_LINES:]]
        _write(report.nodeid, report.outcome, "\n".join(lines))


def summarize(path: Path) -> list[str]:
    """As Markdown."""
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    tests = {test: (outcome, text) for test, outcome, text in map(json.loads, lines)}
    counts = Counter(outcome for outcome, _ in tests.values())
    summary = ["- " + (", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "None ran")]
    summary += [
        f"- {result}: `{test}`" for test, (result, _) in tests.items() if result != "passed"
    ]
    failures = [(test, text) for test, (outcome, text) in tests.items() if outcome == "failed"]
    for test, text in failures[:_EXPLAINED_FAILURES]:
        summary += ["", "````", test, text, "````"]
    return summary
