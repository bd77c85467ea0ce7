"""AdamW with the overlapped mix and snapshot on GPT-2 small, beside a memory copy and PyTorch."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable

import torch

from support import bench
from support.processes import BUILD, Processes

NO_DEVICE = 3
COPY_BYTES = 8
# A row's key in the helper's output, its title, its bytes a parameter, and PyTorch's rival.
ROWS = [
    ("plain", "AdamW, mix, snapshot", 36, "torch"),
    ("clipped", "with clipping", 40, "torch clipped"),
    ("editable", "with weights the caller may edit", 40, "torch"),
]
# Of a copy's bandwidth, and of PyTorch's speed.
TARGETS = {"cpu": (0.8, 1.3), "cuda": (0.95, 1.45)}


def gpt2_sizes(width: int) -> list[int]:
    def linear(inputs: int, outputs: int) -> list[int]:
        return [inputs * outputs * width * width, outputs * width]

    norm = [width, width]
    block = [*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)]
    return [50257 * width, 1024 * width, *block * 12, *norm]


def time_rumor(
    processes: Processes, device: str, threads: int, sizes: list[int]
) -> dict[str, float] | None:
    helper = processes.start([BUILD / "tests/bench/bench_optimizer", device, threads, *sizes])
    code = helper.wait(timeout=600)
    if code == NO_DEVICE:
        return None
    if code != 0:
        raise RuntimeError(helper.stderr)
    seconds: dict[str, float] = json.loads(helper.stdout)
    return seconds


def time_torch(device: str, sizes: list[int]) -> dict[str, float]:
    def tensors() -> list[torch.Tensor]:
        return [torch.rand(size, device=device) - 0.5 for size in sizes]

    weights, inboxes, outboxes = tensors(), tensors(), tensors()
    for weight, gradient in zip(weights, tensors(), strict=True):
        weight.grad = gradient
    optimizer = torch.optim.AdamW(weights, fused=True)

    def plain() -> None:
        optimizer.step()
        torch._foreach_lerp_(weights, inboxes, 0.5)
        torch._foreach_copy_(outboxes, weights)

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        plain()

    def median_seconds(step: Callable[[], None]) -> float:
        calls = 1 if device == "cpu" else 20

        def run() -> None:
            for _ in range(calls):
                step()
            if device != "cpu":
                torch.cuda.synchronize()

        run()
        return statistics.median(bench.seconds(run) for _ in range(5)) / calls

    return {"torch": median_seconds(plain), "torch clipped": median_seconds(clipped)}


def measure(
    processes: Processes, device: str, threads: int, sizes: list[int], repeats: int
) -> dict[str, bench.Figure]:
    """Empty without such a device. PyTorch is left out where its build has no CUDA."""
    taken = defaultdict(list)
    for _ in range(repeats):
        seconds = time_rumor(processes, device, threads, sizes)
        if seconds is None:
            return {}
        seconds["overhead"] = (time_rumor(processes, device, 1, [1] * len(sizes)) or {})["plain"]
        if device == "cpu" or torch.cuda.is_available():
            seconds |= time_torch(device, sizes)
        for name, value in seconds.items():
            taken[name].append(value)
    return {name: bench.Figure(values) for name, values in taken.items()}


def report(device: str, sizes: list[int], where: str, figures: dict[str, bench.Figure]) -> None:
    title = f"The fused step on {len(sizes)} tensors, {sum(sizes) / 1e6:.0f}M parameters, {where}"
    targets = TARGETS[device]
    rows: list[list[object]] = []
    for key, name, moved, rival in ROWS:
        bandwidth = figures["copy"] / figures[key] * (moved / COPY_BYTES)
        row = [name, moved, figures[key] * 1e3, bandwidth]
        row.append(bench.at_least(bandwidth.median, targets[0]))
        if rival in figures:
            speed = figures[rival] / figures[key]
            # The target is for the 36-byte pass; PyTorch's lerp keeps no old snapshot to read.
            verdict = "" if key == "editable" else bench.at_least(speed.median, targets[1])
            row += [figures[rival] * 1e3, speed, verdict]
        rows.append(row + [""] * (8 - len(row)))
    rows.append(["a copy", COPY_BYTES, figures["copy"] * 1e3, *[""] * 5])
    rows.append(["as many tensors of one element", "", figures["overhead"] * 1e3, *[""] * 5])
    header = ["Step", "Bytes a parameter", "ms", "Of a copy's bandwidth", "Target"]
    bench.print_table(title, [*header, "PyTorch, ms", "Times as fast", "Target"], rows)


def main() -> None:
    quick = bench.is_quick(__doc__)
    sizes = gpt2_sizes(32 if quick else 768)
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    with bench.scratch() as processes:
        for device, where in (("cpu", f"{threads} CPU threads"), ("cuda", "a GPU")):
            figures = measure(processes, device, threads, sizes, 1 if quick else 3)
            if figures:
                report(device, sizes, f"on {where}", figures)
            else:
                print(f"\nThe fused step on {where}: skipped, since there is none.")


if __name__ == "__main__":
    main()
