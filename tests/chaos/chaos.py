"""Train a job on 8 workers through random faults, and compare it with a run that has none."""

import argparse
import collections
import json
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from faults import WEIGHTS, Fault
from victims import Victims

from support import bench
from support.cluster import FINAL_STATES, Coordinator, Json
from support.processes import DEVICE, ROOT, RUMOR

WORKERS = 8
PLANNED_FAULTS = 120
LEAST_FAULTS = 100
STORMY_SHARE = 0.8  # of the steps, so that the job also finishes if some faults come late
CALM_SECONDS = 130  # how long the run without faults should last, to leave room for all of them
MOST_DOUBLINGS = 2  # of the steps, when the job ends before enough faults have struck
HANG_SECONDS = 90
MOST_POINTS = 1


@dataclass
class Outage:
    fault: Fault
    ranks: list[int]
    ends: float


def load(coordinator: Coordinator, path: Path) -> Json:
    command = [RUMOR, "submit", path, "--coordinator", coordinator.url, "--json"]
    spec = json.loads(coordinator.processes.run(command).stdout)["spec"]
    grid = spec.pop("grid")
    if spec["workers"] == WORKERS:
        spec["grid"] = grid
    return spec | {"workers": WORKERS, "device": DEVICE, "timeouts": {"leaseSeconds": 2}}


def variant(spec: Json, name: str, steps: int, folder: Path) -> Json:
    return spec | {
        "name": name,
        "train": spec["train"] | {"steps": steps},
        "output": str(folder / name),
        "checkpoint": {"every": max(steps // 50, 1)},
    }


def run_calm(coordinator: Coordinator, spec: Json) -> tuple[Json, float]:
    """The result, and the seconds that it trained."""
    coordinator.launch(spec)
    result = coordinator.wait_for_state(spec["name"], "succeeded", timeout=3600)["result"]
    times = {event["kind"]: event["time"] for event in coordinator.events(spec["name"])}
    return result, times["succeeded"] - times["running"]


def strike(job: Victims, struck: collections.Counter[str]) -> list[Outage]:
    (kind,) = job.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
    fault = kind(job)
    ranks = next(fault, None)
    if ranks is None:
        return []
    job.busy.update(ranks)
    struck[kind.__name__] += 1
    return [Outage(fault, ranks, time.monotonic() + job.span())]


def repair(job: Victims, outages: list[Outage], now: float) -> None:
    for outage in [outage for outage in outages if outage.ends <= now]:
        next(outage.fault, None)
        job.busy.difference_update(outage.ranks)
        outages.remove(outage)


def run_stormy(job: Victims, steps: int) -> collections.Counter[str]:
    """Faults fall due with the steps, and overlap. Returns how many of each kind struck."""
    struck: collections.Counter[str] = collections.Counter()
    outages: list[Outage] = []
    step, moved = 0, time.monotonic()
    while (seen := job.coordinator.job(job.name))["state"] not in FINAL_STATES:
        if crashed := job.crashed():
            raise RuntimeError(f"{crashed[0].name} ended with {crashed[0].returncode}")
        if seen["progress"]["step"] != step:
            step, moved = seen["progress"]["step"], time.monotonic()
        if time.monotonic() > moved + HANG_SECONDS:
            raise TimeoutError(f"no step for {HANG_SECONDS} s: {job.coordinator.workers(job.name)}")
        repair(job, outages, time.monotonic())
        job.replace_dismissed()
        due = min(step / steps / STORMY_SHARE, 1) * PLANNED_FAULTS
        if struck.total() < due and step < steps * (1 + STORMY_SHARE) / 2:
            outages += strike(job, struck)
        time.sleep(job.random.uniform(0.02, 0.2))
    repair(job, outages, float("inf"))
    for worker in job.workers:
        worker.wait()
    if crashed := job.crashed():
        raise RuntimeError(
            f"{crashed[0].name} ended with {crashed[0].returncode}: {seen['reason']}"
        )
    return struck


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", type=Path, default=ROOT / "examples/fashion.json")
    parser.add_argument("--seed", type=int, default=1, help="of the faults; their timing varies")
    parser.add_argument("--steps", type=int, help="by default, what suits this machine's speed")
    options = parser.parse_args()
    # So that being terminated also ends the children.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        spec, steps = load(coordinator, options.job.resolve()), options.steps
        if not steps:
            trial = spec["train"]["steps"]
            _, seconds = run_calm(coordinator, variant(spec, "trial", trial, processes.folder))
            steps = max(trial, int(trial * CALM_SECONDS / seconds))
        lengths = [steps << n for n in range(1 if options.steps else 1 + MOST_DOUBLINGS)]
        for steps in lengths:
            print(f"Seed {options.seed}, {steps} steps with faults", flush=True)
            stormy_spec = variant(spec, f"stormy-{steps}", steps, processes.folder)
            with Victims(coordinator, stormy_spec, options.seed) as job:
                struck = run_stormy(job, steps)
            stormy = coordinator.wait_for_state(job.name, "succeeded")["result"]
            print(f"It succeeded after {struck.total()} faults", flush=True)
            if struck.total() >= LEAST_FAULTS:
                break
        events = collections.Counter(event["kind"] for event in coordinator.events(job.name))
        calm, _ = run_calm(coordinator, variant(spec, "calm", steps, processes.folder))

    points = 100 * abs(calm["accuracy"] - stormy["accuracy"])
    rows = [
        ("Faults", struck.total(), bench.at_least(struck.total(), LEAST_FAULTS)),
        *((f"of the kind `{kind.__name__}`", struck[kind.__name__], "") for kind in WEIGHTS),
        *((f"`{kind}` events", events[kind], "") for kind in ("epoch", "lost", "heal", "restore")),
        ("Accuracy without faults", f"{calm['accuracy']:.2%}", ""),
        ("Accuracy with them", f"{stormy['accuracy']:.2%}", ""),
        ("Difference in points", points, bench.at_most(points, MOST_POINTS)),
    ]
    bench.print_table(f"{WORKERS} workers, {steps} steps", ["", "Measured", "Target"], rows)
    return int(struck.total() < LEAST_FAULTS or points > MOST_POINTS)


if __name__ == "__main__":
    sys.exit(main())
