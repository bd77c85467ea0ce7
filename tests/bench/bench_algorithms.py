"""Test accuracy and traffic of each way to average, on the demo's job with three seeds.

Traffic is all that the workers sent each other, divided by the steps that they computed.
"""

import json

from support import bench
from support.cluster import Coordinator, Json
from support.processes import ROOT

DEMO = ROOT / "examples/fashion.json"
# Fields of `sync`, and under "topology" the job's field of that name.
SETTINGS: dict[str, Json] = {
    "allreduce": {"algorithm": "allreduce"},
    "gossip": {"algorithm": "gossip"},
    "gossip, staleness 0": {"staleness": 0},
    "gossip, staleness 8": {"staleness": 8},
    "gossip on ring": {"topology": {"graph": "ring"}},
    "gossip on complete": {"topology": {"graph": "complete"}},
    "gossip, bf16": {"wire": "bf16"},
    "gossip, fp16": {"wire": "fp16"},
    "gossip, groups of 2": {"group": {"size": 2}},
    "gossip, slowmo every 48": {"outer": {"kind": "slowmo", "every": 48}},
    "gossip every 4, bf16": {"every": 4, "wire": "bf16"},
    "gossip every 16, bf16": {"every": 16, "wire": "bf16"},
    "average every 16": {"algorithm": "average", "every": 16},
    "average every 50": {"algorithm": "average", "every": 50},
    "average every 50, slowmo": {
        "algorithm": "average",
        "every": 50,
        "outer": {"kind": "slowmo", "every": 1},
    },
    "average every 50, nesterov (DiLoCo)": {
        "algorithm": "average",
        "every": 50,
        "outer": {"kind": "nesterov", "every": 1},
    },
}


def train(setting: Json, seed: int, quick: bool) -> tuple[float, float]:
    """The accuracy in percent, and the kilobytes that a worker sends a step."""
    job = json.loads(DEMO.read_text())
    job["sync"] = dict(setting)
    job["topology"] = job["sync"].pop("topology", {})
    job["train"] |= {"seed": seed, "steps": 100 if quick else job["train"]["steps"]}
    job["timeouts"] = {"leaseSeconds": 120}  # a busy machine must not cost a worker
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        coordinator.create(job | {"output": str(processes.folder / "model")})
        for rank in range(job["workers"]):
            coordinator.start_worker(job["name"], rank, {"RUMOR_LOCAL_WORKERS": job["workers"]})
        result = coordinator.wait_for_state(job["name"], "succeeded", timeout=1800)["result"]
        workers = coordinator.workers(job["name"])
    sent = sum(worker["sentBytes"] for worker in workers)
    steps = sum(worker["computedSteps"] for worker in workers)
    return 100 * result["accuracy"], sent / steps / 1000


def main() -> None:
    quick = bench.is_quick(__doc__)
    accuracy, traffic = {}, {}
    for name, setting in list(SETTINGS.items())[: 2 if quick else None]:
        runs = [train(setting, seed, quick) for seed in range(1 if quick else 3)]
        accuracy[name], traffic[name] = map(bench.Figure, zip(*runs, strict=True))
    bench.print_table(
        "Accuracy and traffic on the demo's job",
        ["Setting", "Test accuracy, %", "kB a worker sends a step", "Against allreduce"],
        [
            (name, accuracy[name], traffic[name].median, (sent / traffic["allreduce"]).median)
            for name, sent in traffic.items()
        ],
    )


if __name__ == "__main__":
    main()
