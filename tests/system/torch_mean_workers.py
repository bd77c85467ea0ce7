"""Training scripts for test_torch_mean.py. Each runs in a process of its own."""

import copy
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rumor
import rumor.torch as rt
from rumor.torch import _averaged
from support.processes import wait_until

FOR_EVER = 10**8


def make_model():
    """Of several pieces and two types, and too large to be copied while others wait."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 2))
    model[2].bfloat16()
    return model.to(rt.device())


def train(model, optimizer, run, step):
    x = torch.rand(4, 4, generator=torch.Generator().manual_seed(step * 8 + run.rank))
    hidden = model[1](model[0](x.to(rt.device())))
    model[2](hidden.bfloat16()).float().sub(1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def weights_of(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def masters_of(optimizer):
    return [
        state["master"].cpu()
        for state in optimizer.state_dict()["state"].values()
        if "master" in state
    ]


def look(run, model, optimizer, inside=lambda: None):
    """The mean. Whatever is done to it, the worker's own weights come back."""
    own, masters = weights_of(model), masters_of(optimizer)
    with pytest.raises(KeyError), run.averaged():
        with run.averaged():
            mean = weights_of(model)
        inside()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.fill_(float("nan"))
        raise KeyError
    torch.testing.assert_close(weights_of(model), own, rtol=0, atol=0)
    torch.testing.assert_close(masters_of(optimizer), masters, rtol=0, atol=0)
    return mean


def stay():
    Path("inside").touch()
    wait_until(Path("release").exists, "the file 'release'")


def apart(offsets):
    """Workers that never mix. The first looks for long, and at the end all look together."""
    model = make_model()
    optimizer = rt.SGD(model.parameters(), 0)
    means = []
    with rt.join(model, optimizer) as run:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.fill_(offsets[run.rank])
        for step in run.steps(FOR_EVER):
            run.indices(64, 4)
            train(model, optimizer, run, step)
            if run.rank == 0 and not means:
                means.append(look(run, model, optimizer, stay))
            if Path("release").exists():
                break
            time.sleep(0.002)
    return means


def briefly(last_step):
    """The first looks before and after its update, and all look at the end."""
    model = make_model()
    optimizer = rt.AdamW(model.parameters(), 1e-3)
    seen = {"steps": [], "first": weights_of(model)}
    with rt.join(model, optimizer) as run:
        for step in run.steps(last_step + 1):
            run.indices(64, 4)
            if (step, run.rank) == (3, 0):
                look(run, model, optimizer)
            train(model, optimizer, run, step)
            if (step, run.rank) == (5, 0):
                with run.averaged(), pytest.raises(rumor.Error, match="holds the mean"):
                    next(run.steps(FOR_EVER))
            seen["steps"].append(step)
        seen["own"] = weights_of(model)
        seen["mean"] = look(run, model, optimizer)
        seen["heals"] = run._info.heals
    return seen


def for_long():
    """The first stays until it is released, and then all train on until they are told to stop."""
    model = make_model()
    optimizer = rt.AdamW(model.parameters(), 1e-3)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    hashes = {}
    with rt.join(model, optimizer, state={"ema": ema}) as run:
        for step in run.steps(FOR_EVER):
            run.indices(64, 4)
            train(model, optimizer, run, step)
            ema.update_parameters(model)
            hashes[step] = (int(ema.n_averaged), float(ema.module[1].weight.detach().sum()))
            if run.rank == 0 and step >= 3 and not Path("inside").exists():
                look(run, model, optimizer, stay)
            if Path("stop").exists():
                break
            time.sleep(0.002)
    return weights_of(model), hashes


def stopped_inside():
    """It never leaves the block by itself."""
    _averaged._STOP_SECONDS = 0.05
    model = make_model()
    optimizer = rt.AdamW(model.parameters(), 1e-3)
    with pytest.raises(rumor.Stopped, match="saved"), rt.join(model, optimizer) as run:
        for step in run.steps(3):
            train(model, optimizer, run, step)
        own = weights_of(model)
        with run.averaged(), torch.no_grad():
            model[1].weight.zero_()
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: False, "the stop")
    return own


class Unusual(nn.Module):
    """Its state_dict is more and less than its parameters and buffers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(4, 5000).requires_grad_(False)
        self.first = nn.Linear(4, 4, dtype=torch.bfloat16)
        self.tied = nn.Linear(4, 4, dtype=torch.bfloat16)
        self.tied.weight = self.first.weight
        self.again = self.frozen
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.register_buffer("phases", torch.ones(2, dtype=torch.complex64))

    def get_extra_state(self):
        return torch.arange(3)

    def set_extra_state(self, state):
        assert state.tolist() == [0, 1, 2]

    def forward(self, x):
        return self.tied(self.first(self.norm(x).bfloat16())).float()


class Holder:
    """As timm's ModelEma."""

    def __init__(self, model):
        self.ema = copy.deepcopy(model)


def with_averages(steps):
    """The same moving average, kept in three ways, and once by the second worker alone."""
    model = Unusual().to(rt.device())
    optimizer = rt.AdamW([p for p in model.parameters() if p.requires_grad], 0.05)
    module = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    holder = Holder(model)
    table = weights_of(model)
    lone = copy.deepcopy(module.module)
    state = {"module": module, "holder": holder, "table": table, "lone": lone}
    with rt.join(model, optimizer, state=state) as run:
        for _ in run.steps(steps):
            x = run.indices(4096, 32).view(8, 4).float().sin().to(rt.device())
            model(x).sub(1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            module.update_parameters(model)
            holder.ema.load_state_dict(module.module.state_dict())
            table.update(weights_of(module.module))
            if run.rank == 1:
                lone.load_state_dict(module.module.state_dict())
        own = weights_of(module)
    return {
        "own": own,
        "module": weights_of(module),
        "holder": weights_of(holder.ema),
        "table": table,
        "lone": weights_of(lone),
    }


def before_the_update(total, back_at):
    """The first looks as its step 2 begins, until the other has begun the step `back_at`."""
    model = make_model()
    optimizer = rt.SGD(model.parameters(), 1e-3)
    optimizer.param_groups[0]["train_mode"] = True
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    counts = {}
    with rt.join(model, optimizer, state={"schedule": schedule}) as run:
        for step in run.steps(total):
            run.indices(64, 4)
            counts[step] = schedule.last_epoch
            if run.rank == 1 and step >= back_at:
                Path("release").touch()
            if run.rank == 0 and step >= 2 and not Path("inside").exists():
                with run.averaged():
                    optimizer.param_groups[0]["train_mode"] = False
                    stay()
                assert optimizer.param_groups[0]["train_mode"]
            train(model, optimizer, run, step)
            schedule.step()
            if run.rank == 0 and step >= back_at + 5:
                run.stop()
            time.sleep(0.002)
    return counts
