"""What rumor.torch adds to a step within a job, on a GPT-2-shaped model of 148 tiny tensors.

Both loops run in one worker, in turns. The native one makes the library's two calls of a step
through ctypes, with its gradients bound once. The learning rate changes at each of the binding's.
"""

import statistics
from collections.abc import Callable

import gpt
import torch

import rumor.torch as rt
from rivals.methods import Rumor
from rivals.ranks import run_ranks
from rumor import _abi
from rumor._worker import Worker
from support import bench

TARGET_MS = 0.3
NATIVE = "The native step alone"
BINDING = "run.steps and optimizer.step"


def median_milliseconds(step: Callable[[], object], steps: int) -> float:
    return 1000 * statistics.median(bench.seconds(step) for _ in range(steps))


def measure(steps: int, times: int) -> dict[str, bench.Figure]:
    model = gpt.GPT(alphabet=8, context=8, width=4, layers=12)
    assert len(list(model.parameters())) == 148
    loss = model(torch.randint(8, (1, 9)))
    loss.backward()
    optimizer = rt.AdamW(model.parameters(), max_grad_norm=1.0)
    run = rt.join(model, optimizer)
    numbers = run.steps(10**9)
    worker, engine = Worker.current, optimizer._need_engine()
    assert worker

    def native_step() -> None:
        for name, arguments in (("worker_next", (None, None)), ("worker_step", (None,))):
            if _abi.function(name)(worker.handle, *arguments, None):
                raise RuntimeError(f"{name} failed")

    def native() -> float:
        engine.bind_gradients()
        return median_milliseconds(native_step, steps)

    def binding_step() -> None:
        optimizer.param_groups[0]["lr"] = 1 / (1000 + next(numbers))
        optimizer.step()

    def whole_step() -> None:
        binding_step()
        run.indices(10_000, 32)
        run.log(loss=loss)

    takes = {
        NATIVE: native,
        BINDING: lambda: median_milliseconds(binding_step, steps),
        "The same with run.indices and run.log": lambda: median_milliseconds(whole_step, steps),
    }
    return bench.repeat(takes, times, warmup=1)


def main() -> None:
    steps, times = (50, 1) if bench.is_quick(__doc__) else (500, 5)
    rumor = Rumor(algorithm="gossip")

    def body(rank: int, _meet: object) -> dict[str, bench.Figure]:
        rumor.enter_environment(rank)
        return measure(steps, times)

    with bench.scratch() as processes:
        rumor.serve(processes, 1, "cpu", "127.0.0.1")
        (taken,) = run_ranks(1, body)
    rows = []
    for name, step in taken.items():
        added = step - taken[NATIVE]
        target = bench.at_most(added.median, TARGET_MS) if name == BINDING else ""
        rows.append((name, step, "" if name == NATIVE else added, target))
    bench.print_table(
        "The binding's cost on 148 tensors, within a job",
        ["Loop", "ms a step", "ms added", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
