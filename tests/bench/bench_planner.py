"""How planning time grows with the operators, and how much memory sharding saves a rank."""

import functools
import json
import re
from pathlib import Path

from support import bench, jobs
from support.cluster import Coordinator, Json
from support.processes import RUMOR, Processes

SHARDS = 4
# Ten times the operators may take this many times as long. The rest is for the caches.
LINEAR_GROWTH = 15
SHARD_PERCENT = 35


def residual_blocks(count: int) -> list[Json]:
    """Four stages of blocks in which the features are split and gathered again."""
    blocks = count // 4 - 1
    ops: list[Json] = [{"name": "sum0", "kind": "linear", "inputs": ["x"], "features": 8}]
    for i in range(blocks):
        wide = {"features": 16, "parallel": "model", "stage": 4 * i // blocks}
        ops += [
            {"name": f"up{i}", "kind": "linear", "inputs": [f"sum{i}"], **wide},
            {"name": f"act{i}", "kind": "gelu", "inputs": [f"up{i}"]},
            {"name": f"down{i}", "kind": "linear", "inputs": [f"act{i}"], "features": 8},
            {"name": f"sum{i + 1}", "kind": "add", "inputs": [f"down{i}", f"sum{i}"]},
        ]
    return [
        *ops,
        {"name": "norm", "kind": "layernorm", "inputs": [f"sum{blocks}"]},
        {"name": "out", "kind": "linear", "inputs": ["norm"], "features": 4},
        {"name": "loss", "kind": "cross-entropy", "inputs": ["out", "y"]},
    ]


def planning_seconds(processes: Processes, path: Path) -> float:
    return bench.seconds(lambda: processes.run([RUMOR, "plan", path]))


def report_planning(processes: Processes, sizes: tuple[int, int], times: int) -> None:
    rivals = {}
    for count in sizes:
        spec = jobs.small_job(processes.folder, workers=8, model={"ops": residual_blocks(count)})
        spec["grid"] = {"axes": ["pipe", "model"], "dims": [4, 2]}
        spec["train"]["microBatches"] = 4
        path = processes.folder / f"{count}.json"
        path.write_text(json.dumps(spec))
        rivals[f"{count:,}"] = functools.partial(planning_seconds, processes, path)
    (few, short), (many, long) = bench.repeat(rivals, times, warmup=1).items()
    growth = long / short
    bench.print_table(
        "`rumor plan` on residual blocks over 4 stages of 2 ranks, reading the job included",
        ["Operators", "Seconds", "Against the first", "Target (linear is 10)"],
        [(few, short, "", ""), (many, long, growth, bench.at_most(growth.median, LINEAR_GROWTH))],
    )


def wide_job(folder: Path, features: int, shards: int) -> Json:
    ops: list[Json] = []
    for i in range(5):
        layer = {"inputs": [f"act{i - 1}" if i else "x"], "features": features, "parallel": "model"}
        ops += [
            {"name": f"fc{i}", "kind": "linear", **layer},
            {"name": f"act{i}", "kind": "relu", "inputs": [f"fc{i}"]},
        ]
    ops += [
        {"name": "out", "kind": "linear", "inputs": ["act4"], "features": 4},
        {"name": "loss", "kind": "cross-entropy", "inputs": ["out", "y"]},
    ]
    spec = jobs.small_job(folder, f"wide-{features}-{shards}", shards, 10**6, model={"ops": ops})
    spec["data"]["features"] = 12
    spec["optimizer"]["lr"] = 1e-4
    return spec | {"device": "cpu", "grid": {"axes": ["model"], "dims": [shards]}}


def resident_megabytes(coordinator: Coordinator, spec: Json) -> float:
    """The highest peak among the job's workers, once they have taken some steps."""
    name = spec["name"]
    workers = coordinator.launch(spec)
    coordinator.wait_for_step(name, 3, active=len(workers))
    statuses = [Path(f"/proc/{w['pid']}/status").read_text() for w in coordinator.workers(name)]
    for worker in workers:
        worker.kill()
    coordinator.call("POST", f"/v1/jobs/{name}:cancel")
    coordinator.call("DELETE", f"/v1/jobs/{name}")
    return max(int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) for text in statuses) * 1024 / 1e6


def planned_megabytes(coordinator: Coordinator, spec: Json) -> float:
    ranks = coordinator.call("POST", "/v1/plans", spec)["ranks"]
    return float(
        max(rank["memory"]["weights"] + rank["memory"]["optimizer"] for rank in ranks) / 1e6
    )


def report_memory(processes: Processes, features: int, times: int) -> None:
    coordinator = Coordinator(processes)

    def planned(shards: int) -> float:
        return planned_megabytes(coordinator, wide_job(processes.folder, features, shards))

    def resident(shards: int) -> float:
        wide, tiny = (wide_job(processes.folder, width, shards) for width in (features, 8))
        return resident_megabytes(coordinator, wide) - resident_megabytes(coordinator, tiny)

    rows = []
    for what, measure in (
        ("Weights and optimizer state, as planned", planned),
        ("A worker's peak resident memory, less that under a tiny model", resident),
    ):
        whole, shard = bench.repeat(
            {str(shards): functools.partial(measure, shards) for shards in (1, SHARDS)}, times
        ).values()
        percent = shard / whole * 100
        rows.append((what, whole, shard, percent, bench.at_most(percent.median, SHARD_PERCENT)))
    bench.print_table(
        f"Five layers of {features} features under AdamW, on the CPU",
        ["Megabytes", "One rank", f"Largest of {SHARDS} shards", "Percent", "Target"],
        rows,
    )


def main() -> None:
    quick = bench.is_quick(__doc__)
    with bench.scratch() as processes:
        report_planning(
            processes, (1000, 10_000) if quick else (10_000, 100_000), 1 if quick else 5
        )
        report_memory(processes, 1024 if quick else 2048, 1 if quick else 3)


if __name__ == "__main__":
    main()
