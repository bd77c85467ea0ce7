"""Four ranks on one GPU through NCCL's sockets: 24 linear layers of width 1,024, batch 256, AdamW.

The ranks share one device and talk through the host, so this says nothing about multi-GPU speed.
"""

import os
from dataclasses import replace

import torch
from torch import Tensor, nn

from rivals.methods import DDP, Method, Rumor
from rivals.peers import SGP, why_missing
from rivals.tasks import Task
from rivals.training import quickest_ddp, step_milliseconds, step_seconds
from support import bench

TARGET = 1.5
FAIRSCALE = "fairscale's SGP"


class Stack(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).square().mean()


def quickest_sgp(task: Task) -> SGP | str:
    """With or without its overlap, or why neither runs."""
    if missing := why_missing(SGP.MODULE):
        return missing
    seconds, failure = {}, ""
    for sgp in (SGP(overlap=False), SGP(overlap=True)):
        try:
            seconds[sgp] = step_seconds(sgp, replace(task, steps=10))
        except RuntimeError as error:
            failure = f"did not run: {error}"
    return min(seconds, key=seconds.__getitem__, default=failure)


def main() -> None:
    layers, steps, times = (2, 6, 1) if bench.is_quick(__doc__) else (24, 30, 3)
    # A process that has started CUDA cannot fork workers that use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not torch.cuda.is_available():
        print("\nFour ranks on one GPU: skipped, since there is none.")
        return
    inputs = torch.randn(4096, 1024)
    task = Task(
        lambda: Stack(layers, 1024),
        lambda indices: inputs[indices].cuda(),
        samples=len(inputs),
        batch=256,
        steps=steps,
        lr=1e-4,
        device="cuda",
    )
    sgp = quickest_sgp(task)
    methods: dict[str, Method] = {
        "DDP": quickest_ddp(task),
        "DDP, bf16 compression": DDP(bf16=True),
        **({FAIRSCALE: sgp} if isinstance(sgp, SGP) else {}),
        "Rumor, fp32 wire": Rumor(),
        "Rumor, bf16 wire": Rumor(wire="bf16"),
    }
    taken = step_milliseconds(methods, task, times)
    rows = []
    for name, step in taken.items():
        ratio = taken[FAIRSCALE] / step if FAIRSCALE in taken else None
        is_ours = isinstance(methods[name], Rumor)
        target = bench.at_least(ratio.median, TARGET) if ratio and is_ours else ""
        rows.append((name, step, taken["DDP"] / step, ratio or "", target))
    bench.print_table(
        "Four ranks on one GPU through NCCL's sockets (it says nothing about multi-GPU speed)",
        ["Method", "ms a step", "Times as fast as DDP", "Times as fast as fairscale", "Target"],
        rows + [(FAIRSCALE, sgp, "", "", "")] * isinstance(sgp, str),
    )


if __name__ == "__main__":
    main()
