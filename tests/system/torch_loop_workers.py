"""Loaders and training scripts for test_torch_loop.py and test_torch_loaders.py."""

import os
import signal
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rumor.torch as rt
from rumor.torch import _streams, _tracks


class Counting(IterableDataset):
    """The numbers of a range, of which each of a loader's processes gives its part."""

    def __init__(self, numbers):
        self.numbers = numbers
        self.done = self.read = 0

    def own(self):
        info = get_worker_info()
        return self.numbers[info.id :: info.num_workers] if info else self.numbers

    def __iter__(self):
        for number in self.own():
            self.read += 1
            yield number


class Resumable(Counting):
    def __iter__(self):
        for number in self.own()[self.done :]:
            self.done += 1
            self.read += 1
            yield number
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def make():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).to(rt.device())
    return model, rt.SGD(model.parameters(), 0.01)


def train(model, optimizer, batch):
    model(batch.to(model.weight).sin()[:, None]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def note(name, *values):
    with open(name, "a") as file:
        print(*values, file=file)


def stop_early():
    """The first to evaluate at step 20 dies of it. Its successor cuts the rate while it is away,
    and the evaluation at step 60 or later that finds the file `enough` stops the job."""
    model, optimizer = make()
    loader = DataLoader(range(10**6), 2, shuffle=True)
    steps, rates = [], {}
    with rt.join(model, optimizer) as run:
        run.on_kept("rate", lambda rate: optimizer.param_groups[0].update(lr=rate))
        for step, batch in run.steps(None, loader):
            steps.append(step)
            rates[step] = optimizer.param_groups[0]["lr"]
            train(model, optimizer, batch)
            if run.every(20):
                if step >= 20 and not Path("died").exists():
                    run.keep("best", {"step": step})
                    Path("died").touch()
                    signal.raise_signal(signal.SIGKILL)
                if step >= 20 and not run.kept("rate"):
                    with run.away():
                        run.keep("rate", 0.001)
                note("evaluated", step)
                if step >= 60 and Path("enough").exists():
                    run.stop()
            if run.every(20):
                note("saved", step)
        end = run.step
        run.finish(lambda: run.keep("last", end) or {})
    return {
        "steps": steps,
        "end": end,
        "rates": rates,
        "kept": run.all_kept(),
        "weight": model.weight.cpu(),
    }


def read_stream(total, divided=False, dies_at=None, stops_at=None):
    """It notes each batch of a step that is taken."""
    _tracks._SHARING_SECONDS = _streams._MARK_SPACING = 0
    model, optimizer = make()
    numbers = range(10**6)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    stream = Resumable(numbers[rank::ranks] if divided else numbers)
    with rt.join(model, optimizer) as run:
        start, kept, taken = run.step, run.kept("mark"), 0
        for step, batch in run.steps(total, DataLoader(stream, 2)):
            if step == dies_at:
                signal.raise_signal(signal.SIGKILL)
            if step == stops_at:
                run.keep("mark", step)
                return run.close()
            if run.every(7):
                note("turns", step)
            train(model, optimizer, batch)
            if run.step > step:
                note(f"read-{rank}", step, *batch.tolist())
                taken += 1
                if start and taken == 5 and total is None:
                    run.stop()
    return {"start": start, "end": run.step, "read": stream.read, "kept": kept}
