"""With release 0.1.0, this wrote the checkpoint and the model beside it:

rumor run -n 1 --output . --checkpoint-every 10 -- python train.py
"""

import torch
from torch import nn

import rumor.torch as rt


def train(rate=0.01):
    torch.manual_seed(0)
    x = torch.randn(64, 4).to(rt.device())
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    optimizer = rt.AdamW(model.to(rt.device()).parameters(), rate)
    model.outside = nn.Parameter(torch.ones(2, device=rt.device()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    rates = {}
    with rt.join(model, optimizer, state={"scheduler": scheduler}, seed=3) as run:
        for step in run.steps(15):
            rates[step] = optimizer.param_groups[0]["lr"]
            (model(x[run.indices(64, 8)]) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model, rates


if __name__ == "__main__":
    train()
