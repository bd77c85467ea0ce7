"""Says under each part of the performance page what measured it, and keeps the README in step."""

import argparse
import os
import re
from importlib.metadata import version
from pathlib import Path

import headlines
from support.page import PAGE, read_part, write_part


def signature(release: str) -> str:
    facts = Path("/proc/cpuinfo").read_text()
    processor = re.search(r"^model name\s*: (.*)", facts, re.MULTILINE)
    cores = f"{len(os.sched_getaffinity(0))} cores" + (f" of {processor[1]}" if processor else "")
    simd = " with AVX-512" if "avx512f" in facts else " with AVX2" if "avx2" in facts else ""
    return f"*Rumor {release} and PyTorch {version('torch')}, on {cores}{simd}.*"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("action", choices=["has", "close"])
    parser.add_argument("name")
    arguments = parser.parse_args()
    part = read_part(PAGE, arguments.name)
    if arguments.action == "has":
        return 0 if f"*Rumor {arguments.release} " in part else 1
    # A benchmark that cannot run here leaves its part as it was.
    if part and "\n*Rumor " not in part:
        write_part(PAGE, arguments.name, part, signature(arguments.release))
    headlines.record()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
