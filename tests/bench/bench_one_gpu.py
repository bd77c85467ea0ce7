"""Four ranks on one GPU through NCCL's sockets: 24 linear layers of width 1,024, batch 256, AdamW.

The ranks share one device and talk through the host, so this says nothing about multi-GPU speed.
"""

import os

import torch
from torch import Tensor, nn

from rivals.methods import DDP, Method, Rumor
from rivals.peers import SGP, why_missing
from rivals.ranks import run_ranks
from rivals.tasks import Task
from rivals.training import quickest_ddp, step_seconds
from support import bench

TARGET = 1.5
FAIRSCALE = "fairscale's SGP"


class Stack(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).square().mean()


def keep_one_gpu() -> bool:
    """False without any. A child asks, since a process that has started CUDA cannot fork ranks."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return run_ranks(1, lambda _rank, _meet: torch.cuda.is_available())[0]


def make_task(device: str = "cuda", layers: int = 24, steps: int = 30) -> Task:
    inputs = torch.randn(4096, 1024)
    return Task(
        lambda: Stack(layers, 1024),
        lambda indices: inputs[indices].to(device),
        samples=len(inputs),
        batch=256,
        steps=steps,
        lr=1e-4,
        device=device,
    )


def print_comparison(taken: dict[str, bench.Figure], failures: dict[str, str]) -> None:
    rows: list[tuple[object, ...]] = []
    for name, step in taken.items():
        ddp, sgp = (taken[rival] / step if rival in taken else None for rival in ("DDP", FAIRSCALE))
        target = bench.at_least(sgp.median, TARGET) if sgp and name.startswith("Rumor") else ""
        rows.append((name, step, ddp or "", sgp or "", target))
    bench.print_table(
        "Four ranks on one GPU through NCCL's sockets (it says nothing about multi-GPU speed)",
        ["Method", "ms a step", "Times as fast as DDP", "Times as fast as fairscale", "Target"],
        rows + [(name, why, "", "", "") for name, why in failures.items()],
    )


def compare(task: Task, times: int, ddp: DDP | None = None) -> None:
    """In order of value, and each figure is shown at once, for a run that is cut short."""
    methods: dict[str, Method] = {
        "Rumor, fp32 wire": Rumor(algorithm="gossip"),
        FAIRSCALE: SGP(),
        "DDP": ddp or DDP(),
        "Rumor, bf16 wire": Rumor(algorithm="gossip", wire="bf16"),
        "DDP, bf16 compression": DDP(bf16=True),
    }
    missing = why_missing(SGP.MODULE) or ("it needs a GPU" if task.device == "cpu" else None)
    failures = {FAIRSCALE: missing} if missing else {}
    milliseconds: dict[str, list[float]] = {name: [] for name in methods}
    for name in list(methods) * times:
        if name in failures:
            continue
        try:
            milliseconds[name].append(1000 * step_seconds(methods[name], task))
            print(f"- {name}: {milliseconds[name][-1]:.1f} ms a step", flush=True)
        except (RuntimeError, TimeoutError) as error:
            failures[name] = f"did not run: {error}"
    taken = {
        name: bench.Figure(all_) for name, all_ in milliseconds.items() if name not in failures
    }
    print_comparison(taken, failures)
    if failed := sorted(set(failures) - {FAIRSCALE}):
        raise RuntimeError(f"these did not run: {'; '.join(failed)}")


def main() -> None:
    quick = bench.is_quick(__doc__)
    if not keep_one_gpu():
        print("\nFour ranks on one GPU: skipped, since there is none.")
        return
    task = make_task(layers=2, steps=6) if quick else make_task()
    compare(task, 1 if quick else 3, quickest_ddp(task))


if __name__ == "__main__":
    main()
