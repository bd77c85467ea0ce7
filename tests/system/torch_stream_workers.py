"""A training script for test_torch_stream.py."""

from pathlib import Path

import torch
from torch import nn

import rumor.torch as rt

RATE = 0.01


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))


def pull_steadily(steps, loads_at):
    """A wrapped SGD raises one bias by RATE in each step. The rest is loaded from another model."""
    model = make_model(0).to(rt.device())
    pulled = model[2].bias
    nn.init.ones_(pulled)
    optimizer = rt.wrap(torch.optim.SGD(model.parameters(), RATE))
    with rt.join(model, optimizer) as run:
        for step in run.steps(steps):
            if step == loads_at:
                model[0].load_state_dict(make_model(1)[0].state_dict())
            model(run.indices(64, 4).to(pulled.device))
            (-pulled.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.cpu().state_dict()


def edit_by_hand(edit):
    """It also loads weights, once and for evaluations. It trains until the file `stop` exists."""
    model = make_model(0).to(rt.device())
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with rt.join(model, optimizer) as run:
        for step in run.steps(None):
            model(run.indices(64, 4).to(rt.device())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with run.averaged():
                model.load_state_dict(make_model(2).state_dict())
            if step == 1:
                model.load_state_dict(make_model(1).state_dict())
            for weight in model.parameters():
                weight.data.mul_(0.999) if edit == "decay" else weight.data.clamp_(-1, 1)
            if Path("stop").exists():
                run.stop()
