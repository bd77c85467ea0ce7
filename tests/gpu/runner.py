"""Runs stages one after the other, each under its limit, and keeps the report up to date."""

import shutil
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu.attempt import Attempt, Failed, Skipped, TimedOut

PASSED, SKIPPED = "passed", "skipped"


@dataclass(frozen=True)
class Stage:
    name: str
    about: str
    seconds: float
    work: Callable[[Attempt], None]


@dataclass
class Result:
    stage: Stage
    verdict: str = "not run"
    reason: str = ""
    seconds: float = 0
    limit: float = 0
    figures: list[str] = field(default_factory=list)
    log_tail: str = ""


def _report(heading: str, results: Sequence[Result]) -> str:
    lines = [heading, "", "| Stage | Verdict | Seconds | Limit | Reason |", "|---" * 5 + "|"]
    for result in results:
        reason = " ".join(result.reason.replace("|", "/").split())
        times = f"{result.seconds:.1f} | {result.limit:.0f}"
        lines.append(f"| {result.stage.name} | {result.verdict} | {times} | {reason} |")
    for result in results:
        if result.figures or result.log_tail:
            lines += ["", f"## {result.stage.name}: {result.stage.about}", "", *result.figures]
        if result.log_tail:
            lines += ["", "````", result.log_tail, "````"]
    return "\n".join(lines) + "\n"


def _attempt(result: Result, folder: Path, env: Mapping[str, str]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    start = time.monotonic()
    attempt = Attempt(folder, result.limit, env)
    try:
        result.stage.work(attempt)
        result.verdict = "MISSED A TARGET" if attempt.missed_target else PASSED
    except Skipped as reason:
        result.verdict, result.reason = SKIPPED, str(reason)
    except Failed as reason:
        result.verdict = "TIMED OUT" if isinstance(reason, TimedOut) else "FAILED"
        result.reason = str(reason)
    except Exception:
        result.verdict, result.reason = "FAILED", traceback.format_exc(limit=-1)
    except KeyboardInterrupt:
        result.verdict = "INTERRUPTED"
        raise
    finally:
        result.seconds = time.monotonic() - start
        result.figures = attempt.figures
        if result.verdict not in (PASSED, SKIPPED):
            result.log_tail = attempt.log_tail()


def run(
    stages: Sequence[Stage],
    *,
    heading: str,
    report: Path,
    folder: Path,
    env: Mapping[str, str],
    total_seconds: float,
    scale: float = 1,
) -> int:
    """The exit status: 0 when each stage has passed or was skipped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline = time.monotonic() + total_seconds * scale
    results = [Result(stage, limit=stage.seconds * scale) for stage in stages]
    report.parent.mkdir(parents=True, exist_ok=True)
    print(heading, end="\n\n", flush=True)
    try:
        for result in results:
            result.limit = max(min(result.limit, deadline - time.monotonic()), 0)
            if result.limit == 0:
                result.reason = "no time was left; run it by name"
                continue
            # Whatever ends this program, the report says how far it came.
            result.verdict = "UNFINISHED"
            report.write_text(_report(heading, results), "utf-8")
            _attempt(result, folder / result.stage.name, env)
            line = f"{result.stage.name}: {result.verdict} after {result.seconds:.1f} s"
            print(line + f" ({result.reason})" * bool(result.reason), flush=True)
    except KeyboardInterrupt:
        pass
    report.write_text(_report(heading, results), "utf-8")
    print(f"\nThe report is {report}, and the whole logs are in {folder}.")
    return 0 if all(result.verdict in (PASSED, SKIPPED) for result in results) else 1
