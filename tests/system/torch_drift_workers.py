"""Training scripts for test_torch_drift.py, which change their weights besides the joined step."""

import os

import torch
from torch import nn

import rumor.torch as rt

RATE = 0.1


def make_model(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(8, width), nn.Linear(width, width))


def backward(model, step, rank):
    words = torch.randint(8, (3,), generator=torch.Generator().manual_seed(step * 2 + rank))
    model.zero_grad()
    model(words.to(model[0].weight.device)).float().square().mean().backward()


def flatten(model):
    return torch.cat([weights.detach().flatten() for weights in model.parameters()]).cpu()


def two_optimizers(steps, wrapped=False):
    """Both have every weight. Returns the weights before each step."""
    model, seen = make_model().to(rt.device()), []
    other = torch.optim.SGD(model.parameters(), RATE)
    optimizer = (
        rt.wrap(torch.optim.SGD(model.parameters(), RATE))
        if wrapped
        else rt.SGD(model.parameters(), RATE)
    )
    with rt.join(model, optimizer) as run:
        for step in run.steps(steps):
            seen.append(flatten(model))
            backward(model, step, run.rank)
            other.step()
            optimizer.step()
    return seen, flatten(model)


def one_edit(steps, at, dtype):
    """Nothing but rank 1's edit moves the weights. Returns one of them before each step."""
    model, seen = make_model().to(rt.device(), dtype), []
    nn.init.zeros_(model[1].bias)
    optimizer = rt.SGD(model.parameters(), 0)
    with rt.join(model, optimizer) as run:
        for step in run.steps(steps):
            seen.append(model[1].bias[2].item())
            backward(model, step, run.rank)
            optimizer.step()
            if (run.rank, step) == (1, at):
                model[1].bias.data[2] = 2.0**-20
    return seen


def counting(width):
    """Every worker counts the steps in a weight. Returns the steps at which the count was off."""
    model, wrong = make_model(width).to(rt.device()), {}
    nn.init.zeros_(model[1].weight)
    optimizer = rt.SGD(model.parameters(), 0)
    with rt.join(model, optimizer) as run:
        for step in run.steps(10**8):
            if os.path.exists("stop"):
                break
            if (counts := [count.item() for count in model[1].weight.aminmax()]) != [step, step]:
                wrong[step] = counts
            backward(model, step, run.rank)
            optimizer.step()
            model[1].weight.data += run.step - step
    return wrong
