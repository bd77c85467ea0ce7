"""Making a script's own optimizer one that can join a job."""

import inspect
import math
from collections.abc import Callable

import torch

from rumor.errors import Error
from rumor.torch import fused
from rumor.torch._tensors import parameters_of
from rumor.torch.optimizer import Optimizer, foreign_step
from rumor.torch.wrapped import wrap

# By exact class, since a subclass may compute something else.
_TWINS: dict[type[torch.optim.Optimizer], Callable[..., fused.Fused]] = {
    torch.optim.SGD: fused.SGD,
    torch.optim.Adam: fused.Adam,
    torch.optim.AdamW: fused.AdamW,
    torch.optim.Adamax: fused.Adamax,
    torch.optim.Adagrad: fused.Adagrad,
    torch.optim.RMSprop: fused.RMSprop,
    torch.optim.Adadelta: fused.Adadelta,
}
_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Options that a twin takes in its groups alone.
_GROUP_OPTIONS = {"maximize", "decoupled_weight_decay"}
_HINTS = {*fused.HINTS, "differentiable"}


def stock_class_of(optimizer: torch.optim.Optimizer) -> Callable[..., torch.optim.Optimizer] | None:
    """The nearest among its classes that has a fused twin."""
    return next((kind for kind in type(optimizer).__mro__ if kind in _TWINS), None)


def _has_plain_parameters(optimizer: torch.optim.Optimizer) -> bool:
    parameters = parameters_of(optimizer)
    devices = {parameter.device for parameter in parameters}
    return (
        len(devices) == 1
        and devices.pop().type in ("cpu", "cuda")
        and all(p.dtype in _FUSED_TYPES and p.layout == torch.strided for p in parameters)
    )


def _make_twin(optimizer: torch.optim.Optimizer) -> fused.Fused | None:
    """A fused optimizer with the same options and no real parameters, if there can be one."""
    kind = _TWINS.get(type(optimizer))
    if not kind or foreign_step(optimizer) or not _has_plain_parameters(optimizer):
        return None
    known = inspect.signature(kind).parameters.keys()
    groups = optimizer.param_groups
    if optimizer.defaults.keys() - known - _GROUP_OPTIONS - _HINTS:
        return None
    if any(group.get("differentiable") for group in groups):
        return None
    try:
        twin = kind([group | {"params": [torch.zeros(1)]} for group in groups])
    except Error:
        return None
    return twin


def _become(optimizer: torch.optim.Optimizer, twin: fused.Fused) -> Optimizer:
    vars(optimizer).pop("step", None)
    optimizer.__class__ = type(twin)
    assert isinstance(optimizer, fused.Fused)
    optimizer._state_type = twin._state_type
    optimizer.defaults = twin.defaults | optimizer.defaults
    for group in optimizer.param_groups:
        group |= twin.defaults | group
    return optimizer


def convert(optimizer: torch.optim.Optimizer, *, max_grad_norm: float | None = None) -> Optimizer:
    """Make it the fused optimizer with the same arithmetic, or else wrap it.

    It is changed in place and returned, with its state, groups, hooks and schedulers.
    max_grad_norm: clip the norm of all its gradients together, after their mean where replicas
        share them, and skip a step in which it is not finite.
    """
    if max_grad_norm is not None and not 0 < max_grad_norm < math.inf:
        raise ValueError(f"max_grad_norm is {max_grad_norm}, and must be above 0 and finite")
    twin = _make_twin(optimizer)
    converted = _become(optimizer, twin) if twin else wrap(optimizer)
    if max_grad_norm is not None:
        converted._set_max_grad_norm(float(max_grad_norm))
    return converted
