"""With release 0.1.0, this wrote the checkpoint and the end.pt in each NAME beside it:

rumor run -n 1 --output NAME --checkpoint-every 10 -- python train.py NAME
"""

import sys

import torch
from torch import nn

import rumor.torch as rt

KINDS = {
    "fused": (rt.AdamW, torch.bfloat16),
    "stock": (lambda *options: rt.wrap(torch.optim.AdamW(*options)), torch.float32),
    "wrapped": (lambda *options: rt.wrap(torch.optim.NAdam(*options)), torch.float32),
}


def join_with_state(model, first, second, state):
    return rt.join(model, first, state=state | {"second": second})


def train(kind, dtype, join=join_with_state):
    """Its gradients are the same on every machine."""
    model = nn.ModuleDict({"body": nn.Linear(3, 2), "head": nn.Linear(2, 1)}).to(rt.device())
    critic = nn.Linear(4, 1).to(rt.device())
    model.body.to(dtype)
    parameters = [*model.parameters(), *critic.parameters()]
    for parameter in parameters:
        nn.init.ones_(parameter)
    first = kind([{"params": [model.body.weight]}, {"params": [model.body.bias], "lr": 0.02}], 0.01)
    second = torch.optim.Adam(parameters[2:], 0.1)
    with join(model, first, second, {"critic": critic}) as run:
        for step in run.steps(15):
            if step == 5:
                first.param_groups[0]["lr"], second.param_groups[0]["lr"] = 0.003, 0.05
            for optimizer in (second, first):
                for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                    values = (torch.arange(parameter.numel()) + step) % 5 - 1
                    parameter.grad = values.view_as(parameter).to(parameter)
                optimizer.step()
                optimizer.zero_grad()
    return {
        "weights": [parameter.detach() for parameter in parameters],
        "first": first.state_dict()["state"],
        "second": second.state_dict()["state"],
    }


if __name__ == "__main__":
    torch.save(train(*KINDS[sys.argv[1]]), f"{sys.argv[1]}/end.pt")
