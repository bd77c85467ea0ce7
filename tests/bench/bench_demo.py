"""Steps a second on the demo's job, beside the same model in PyTorch's DDP on gloo.

The declared job is timed from its start to its end, with the final mean and the test. PyTorch's
loops are timed once they are warm, with their samples already in memory as floats.
"""

import functools
import json
from pathlib import Path

import cnn
from torch import Tensor, nn
from torch.nn import functional

from rivals.methods import Method, Rumor
from rivals.tasks import Task
from rivals.training import quickest_ddp, setting, step_seconds
from support import bench
from support.cluster import Coordinator, Json
from support.jobs import OVER_TLS
from support.processes import ROOT

DEMO = json.loads((ROOT / "examples/fashion.json").read_text())
TARGET = 6
AS_IT_IS = "The demo as it is (gossip)"


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.cross_entropy(self.layers(batch[0]), batch[1])


def torch_task(steps: int) -> Task:
    data = cnn.Fashion(Path(DEMO["data"]["train"]["x"]).parent, "train")
    images = data.images.flatten(1) / 255
    return Task(
        Classifier,
        lambda indices: (images.index_select(0, indices), data.labels[indices]),
        samples=len(data),
        batch=DEMO["train"]["batch"],
        steps=steps,
        lr=DEMO["optimizer"]["lr"],
        workers=DEMO["workers"],
    )


def torch_rate(method: Method, task: Task) -> float:
    return 1 / step_seconds(method, task)


def declared_rate(sync: Json, steps: int, **fields: Json) -> float:
    job = DEMO | {"device": "cpu", "sync": sync, "train": DEMO["train"] | {"steps": steps}} | fields
    with bench.scratch() as processes:
        coordinator = Coordinator(processes)
        coordinator.create(job | {"output": str(processes.folder / "model")})
        workers = [
            coordinator.start_worker(job["name"], rank, {"RUMOR_THREADS": 1})
            for rank in range(job["workers"])
        ]
        if any(worker.wait(600) for worker in workers):
            raise RuntimeError("a worker failed")
        times = {event["kind"]: event["time"] for event in coordinator.events(job["name"])[::-1]}
    return steps / (times["succeeded"] - times["running"])


def main() -> None:
    quick = bench.is_quick(__doc__)
    task = torch_task(10 if quick else 300)
    steps = 60 if quick else DEMO["train"]["steps"]
    rates = bench.repeat(
        {
            "PyTorch's DDP": functools.partial(torch_rate, quickest_ddp(task), task),
            "PyTorch with rumor.torch (gossip)": functools.partial(
                torch_rate, Rumor(algorithm="gossip"), task
            ),
            "The demo with allreduce": lambda: declared_rate({"algorithm": "allreduce"}, steps),
            AS_IT_IS: lambda: declared_rate({}, steps),
            "The demo over TLS": lambda: declared_rate({}, steps, **OVER_TLS),
            "The demo with a bf16 wire": lambda: declared_rate({"wire": "bf16"}, steps),
        },
        1 if quick else 7,
    )
    bench.print_table(
        f"The demo's job ({setting(task)})",
        ["Method", "Steps a second", "Against DDP", "Target"],
        bench.ratio_rows(rates, "PyTorch's DDP", {AS_IT_IS: TARGET}),
    )


if __name__ == "__main__":
    main()
