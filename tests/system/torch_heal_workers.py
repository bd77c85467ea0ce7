"""A training script for test_heals_torch.py, with a state that is too large to wait for."""

import os
import zlib
from pathlib import Path

import torch
from torch import nn

import rumor.torch as rt
from torch_workers import BATCH, FOR_EVER, SAMPLES, make_data, make_optimizer, rate_at

WIDTH = 384


def make_model():
    """No two processes start alike, not even in the frozen first layer."""
    torch.manual_seed(os.getpid())
    layers = [nn.Linear(6, WIDTH).requires_grad_(False), nn.Tanh(), nn.Linear(WIDTH, WIDTH)]
    return nn.Sequential(*layers, nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))


def bits_of(tensors):
    return [zlib.crc32(tensor.detach().cpu().numpy().tobytes()) for tensor in tensors]


def moments_of(optimizer):
    states = optimizer.state_dict()["state"].values()
    return [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]


def until_told(wrapped, stop_after=None):
    """Trains until the file `stop` exists. Returns its first state, and its bits at every step."""
    x, y = (values.to(rt.device()) for values in make_data())
    model = make_model().to(rt.device())
    own_weights = model[2].weight.detach().cpu().clone()
    optimizer = make_optimizer(model, wrapped)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_at)
    notes = {"made_by": os.getpid()}
    bits = {}
    with rt.join(model, optimizer, state={"scheduler": scheduler, "notes": notes}) as run:
        start = {
            "weights": model[2].weight.detach().cpu().clone(),
            "moments": [moment.cpu().clone() for moment in moments_of(optimizer)],
            "updates": [int(state["step"]) for state in optimizer.state_dict()["state"].values()],
            "frozen": bits_of(model[0].parameters()),
            "batches_tracked": int(model[3].num_batches_tracked),
            **notes,
        }
        for step in run.steps(FOR_EVER):
            assert optimizer.param_groups[0]["lr"] == 0.01 * rate_at(step)
            bits[step] = bits_of([*model.parameters(), *moments_of(optimizer)])
            chosen = run.indices(SAMPLES, BATCH)
            (model(x[chosen]) - y[chosen]).square().mean().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if len(bits) == stop_after:
                Path("stop").touch()
            if Path("stop").exists():
                break
        run.finish()
    end = model[2].weight.detach().cpu()
    return {"own_weights": own_weights, "start": start, "bits": bits, "end": end}
