"""Train a job on 8 workers through random faults, and compare it with a run that has none."""

import argparse
import collections
import json
import signal
import sys
import time
from pathlib import Path

from disks import enter_mount_namespace
from victims import HANG_SECONDS, Outage, Victims

from faults import NEED_HOST_MEMORY, SLOW_WEIGHTS, WEIGHTS, Kind
from support import bench
from support.cluster import FINAL_STATES, Coordinator, Json
from support.processes import DEVICE, ROOT, RUMOR

WORKERS = 8
LEAST_FAULTS = 100
PLANNED_SURPLUS = 1.2
STORMY_SHARE = 0.8  # of the steps, so that the job also finishes if some faults come late
FIRST_STRIKES_SHARE = 0.6  # of the steps, within which each kind has a turn
CALM_SECONDS = 130  # how long the run without faults should last, to leave room for all of them
MOST_DOUBLINGS = 2  # of the steps, when the job ends before enough faults have struck
MOST_POINTS = 1
COUNTED_EVENTS = ("epoch", "lost", "heal", "restore", "non-finite")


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


def strike(job: Victims, kind: Kind) -> bool:
    began, fault = time.monotonic(), kind(job)
    ranks = next(fault, None)
    if ranks is None:
        return False
    job.outages.append(Outage(fault, ranks, time.monotonic() + job.span()))
    if kind in SLOW_WEIGHTS:
        print(f"Survived {kind.__name__} in {time.monotonic() - began:.1f} s", flush=True)
    return True


def run_stormy(job: Victims, kinds: list[Kind], planned: float) -> collections.Counter[Kind]:
    """Faults fall due with the steps, and overlap. Returns how many of each kind struck."""
    struck: collections.Counter[Kind] = collections.Counter()
    turns = {kind: job.random.uniform(0, FIRST_STRIKES_SHARE) for kind in kinds}
    step, moved = 0, time.monotonic()
    while (seen := job.coordinator.job(job.name))["state"] not in FINAL_STATES:
        if seen["progress"]["step"] != step:
            step, moved = seen["progress"]["step"], time.monotonic()
        if time.monotonic() > moved + HANG_SECONDS:
            raise TimeoutError(f"no step for {HANG_SECONDS} s: {job.coordinator.workers(job.name)}")
        job.tend()
        done = step / job.spec["train"]["steps"]
        allowed = [kind for kind in kinds if done < STORMY_SHARE or kind not in SLOW_WEIGHTS]
        choices = [kind for kind in allowed if not struck[kind] and done > turns[kind]]
        if not choices and struck.total() < min(done / STORMY_SHARE, 1) * planned:
            choices = allowed
        if choices and done < (1 + STORMY_SHARE) / 2:
            (kind,) = job.random.choices(choices, [WEIGHTS[kind] for kind in choices])
            struck[kind] += strike(job, kind)
        time.sleep(job.random.uniform(0.02, 0.2))
    job.repair()
    for worker in job.workers:
        worker.wait()
    assert seen["state"] == "succeeded", f"the job has {seen['state']}: {seen['reason']}"
    job.require_no_crash()
    job.count_events()
    return struck


def parse_options() -> argparse.Namespace:
    names = [kind.__name__ for kind in WEIGHTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", type=Path, default=ROOT / "examples/fashion.json")
    parser.add_argument("--seed", type=int, default=1, help="of the faults; their timing varies")
    parser.add_argument("--steps", type=int, help="by default, what suits this machine's speed")
    parser.add_argument("--faults", type=int, default=LEAST_FAULTS, help="how many must strike")
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=names,
        default=names,
        metavar="KIND",
        help=f"only these, of: {', '.join(names)}",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    chosen = [kind for kind in WEIGHTS if kind.__name__ in options.kinds]
    kinds = [kind for kind in chosen if DEVICE == "cpu" or kind not in NEED_HOST_MEMORY]
    enter_mount_namespace()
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
            stormy_spec = variant(spec, f"stormy-{steps}", steps, processes.folder)
            with Victims(coordinator, stormy_spec, options.seed) as job:
                print(
                    f"Seed {options.seed}, {steps} steps with faults; the disk is {job.disk.kind}",
                    flush=True,
                )
                struck = run_stormy(job, kinds, options.faults * PLANNED_SURPLUS)
                stormy = coordinator.job(job.name)["result"]
                assert Path(stormy["model"]).parent == job.output, f"the model is astray: {stormy}"
            print(f"It succeeded after {struck.total()} faults", flush=True)
            if is_enough := struck.total() >= options.faults and all(map(struck.get, kinds)):
                break
        calm, _ = run_calm(coordinator, variant(spec, "calm", steps, processes.folder))

    points = 100 * abs(calm["accuracy"] - stormy["accuracy"])
    targets = {kind: bench.at_least(struck[kind], 1) for kind in kinds}
    rows = [
        ("Faults", struck.total(), bench.at_least(struck.total(), options.faults)),
        *(
            (f"of the kind `{kind.__name__}`", struck[kind], targets.get(kind, "skipped on a GPU"))
            for kind in chosen
        ),
        ("Jobs that the training took", job.jobs, ""),
        *((f"`{kind}` events", job.events[kind], "") for kind in COUNTED_EVENTS),
        ("Accuracy without faults", f"{calm['accuracy']:.2%}", ""),
        ("Accuracy with them", f"{stormy['accuracy']:.2%}", ""),
        ("Difference in points", points, bench.at_most(points, MOST_POINTS)),
    ]
    bench.print_table(f"{WORKERS} workers, {steps} steps", ["", "Measured", "Target"], rows)
    return int(not is_enough or points > MOST_POINTS)


if __name__ == "__main__":
    sys.exit(main())
