"""The memory that each method adds for a parameter, on the CPU.

It is the growth of a worker's peak resident memory from a small model to a large one, less the
same for a worker that trains alone. So what does not grow with the model is left out.
"""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from rivals.methods import DDP, Alone, Method, Rumor
from rivals.ranks import run_ranks
from rivals.tasks import Task
from support import bench

LAYERS = 32
SMALL_WIDTH = 128
METHODS: dict[str, Method] = {
    "DDP": DDP(),
    "allreduce, fp32": Rumor(algorithm="allreduce"),
    "allreduce, bf16": Rumor(algorithm="allreduce", wire="bf16"),
    "allreduce, int8": Rumor(algorithm="allreduce", wire="int8"),
    "allreduce, int4": Rumor(algorithm="allreduce", wire="int4"),
    "average": Rumor(algorithm="average"),
    "gossip, fp32": Rumor(algorithm="gossip"),
    "gossip, int8": Rumor(algorithm="gossip", wire="int8"),
    "gossip, int8, every 8 in 8 fragments, local outer step": Rumor(
        algorithm="gossip", wire="int8", every=8, fragments=8, outer={"kind": "local"}
    ),
    "stream, int4, every 2": Rumor(algorithm="stream", wire="int4", every=2),
    "stream, int4, every 16": Rumor(algorithm="stream", wire="int4", every=16),
}
_M_MMAP_THRESHOLD = -3


def peak_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def peaks(method: Method, width: int, steps: int) -> tuple[int, int]:
    """The largest worker's, until its last step and until the end."""
    task = Task(
        build=lambda: nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS))),
        batch_of=lambda rank: torch.ones(1, width) + rank,
        samples=1,
        batch=1,
        steps=steps,
        lr=1e-4,
    )

    def body(rank: int, _meet: Callable[[], object]) -> tuple[int, int]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Freed tensors then go back to the system at once.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4 * SMALL_WIDTH**2)
        trainer = method.join(task, task.build(), rank)
        for _ in trainer.steps:
            trainer.model(task.batch_of(torch.tensor(rank))).sum().backward()
            trainer.update()
            trainer.optimizer.zero_grad()
        training = peak_bytes()
        trainer.finish()
        return training, peak_bytes()

    with bench.scratch() as processes:
        method.serve(processes, task.workers, task.device, "127.0.0.1")
        training, whole = zip(*run_ranks(task.workers, body), strict=True)
    return max(training), max(whole)


def bytes_a_parameter(method: Method, width: int, steps: int) -> list[float]:
    small, large = peaks(method, SMALL_WIDTH, steps), peaks(method, width, steps)
    parameters = LAYERS * (width**2 - SMALL_WIDTH**2)
    return [(more - less) / parameters for more, less in zip(large, small, strict=True)]


def main() -> None:
    quick = bench.is_quick(__doc__)
    width, steps = (192, 2) if quick else (512, 18)
    alone = bytes_a_parameter(Alone(rumor_optimizer=True), width, steps)[0]
    rows = []
    for name, method in list(METHODS.items())[-1 if quick else 0 :]:
        rows.append([name, *(f"{b - alone:.1f}" for b in bytes_a_parameter(method, width, steps))])
        print(*rows[-1], flush=True)
    bench.print_table(
        f"Bytes a parameter beyond the {alone:.1f} of a worker that trains alone under AdamW "
        f"(4 workers, {LAYERS * width**2 / 1e6:.0f}M parameters)",
        ["Method", "Peak until the last step", "Peak with the finish"],
        rows,
    )


if __name__ == "__main__":
    main()
