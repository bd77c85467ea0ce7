"""Training scripts for test_torch_memory.py, which run in processes of their own."""

import resource
from pathlib import Path

import torch
from torch import nn

import rumor.torch as rt
from support.storage import memory_bytes

MODEL_BYTES = 64 << 20


def peak_bytes():
    return memory_bytes(Path("/proc/self/status").read_text(), "VmHWM")


def wrapped_adam(steps, warms_up=False):
    """The peak before joining, and the peak and the moments before each step."""
    # In several tensors, so that a step's own temporaries do not hide a copy.
    model = nn.ParameterList(torch.ones(MODEL_BYTES // 4 // 32) for _ in range(32))
    inner = torch.optim.Adam(model.parameters(), foreach=False)
    for index, parameter in enumerate(model):
        parameter.grad = torch.full_like(parameter, index + 1)
    if warms_up:
        inner.step()
    optimizer, found = rt.wrap(inner), {"before": peak_bytes()}
    with rt.join(model, optimizer) as run:
        for step in run.steps(steps):
            moments = [state["exp_avg"].sum().item() for state in inner.state.values()]
            found[step] = {"peak": peak_bytes(), "moments": moments}
            optimizer.step()
        run.close()
    return found | {"after": peak_bytes()}


def second_adam(steps, spare_bytes, joins):
    """Unless it joins, its moments differ between replicas. It has only so much memory beyond its
    first step's."""
    model = nn.ParameterList(torch.ones(MODEL_BYTES // 4 // 32) for _ in range(32))
    optimizer = rt.SGD(model[:1].parameters())
    other = torch.optim.Adam(model[1:].parameters(), foreach=False)
    with rt.join(model, [optimizer, other] if joins else optimizer) as run:
        for parameter in model:
            parameter.grad = torch.full_like(parameter, run.rank + 1)
        for step in run.steps(steps):
            other.step()
            optimizer.step()
            if step == 0:
                used_bytes = memory_bytes(Path("/proc/self/status").read_text(), "VmData")
                resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + spare_bytes,) * 2)
