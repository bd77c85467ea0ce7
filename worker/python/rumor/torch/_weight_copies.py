"""Noticing an optimizer that writes its own copy of the weights over the mixed ones."""

from collections.abc import Iterator
from typing import Any

import torch

from rumor.torch._shards import local
from rumor.torch._tensors import parameters_of

_WATCHED_UPDATES = 16
_SAMPLED_ELEMENTS = 1024
_DEEPEST = 6


def _held_tensors(value: Any, seen: set[int], depth: int = 0) -> Iterator[torch.Tensor]:
    if id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield local(value)
        return
    if isinstance(value, torch.optim.Optimizer):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _held_tensors(item, seen, depth + 1)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    stride = max(tensor.numel() // _SAMPLED_ELEMENTS, 1)
    return tensor.detach().reshape(-1)[::stride].to("cpu", torch.float32, copy=True)


def may_keep_copies(kind: type[torch.optim.Optimizer]) -> bool:
    """PyTorch's own do not: ASGD's average equals the weights at first, but is not written back."""
    return not kind.step.__module__.startswith("torch.optim.")


class WeightCopies:
    """A copy is a tensor that equals a weight after two updates in a row, and has changed."""

    def __init__(self, optimizer: torch.optim.Optimizer, kind: type[torch.optim.Optimizer]) -> None:
        self._optimizer = optimizer
        self.updates_left = _WATCHED_UPDATES if may_keep_copies(kind) else 0
        self._copies: dict[int, torch.Tensor] = {}

    def are_kept(self) -> bool:
        """After an update, and before the mix."""
        self.updates_left -= 1
        parameters = parameters_of(self._optimizer)
        places = {local(parameter).data_ptr() for parameter in parameters}
        held: dict[int, list[torch.Tensor]] = {}
        for tensor in _held_tensors(self._optimizer, set()):
            is_plain = tensor.is_floating_point() and tensor.layout == torch.strided
            if is_plain and tensor.data_ptr() not in places:
                held.setdefault(tensor.numel(), []).append(tensor)
        # The largest weight of each type stands for the rest.
        updated = sorted((local(p) for p in parameters if p.grad is not None), key=torch.numel)
        before, self._copies = self._copies, {}
        for parameter in {parameter.dtype: parameter for parameter in updated}.values():
            weights, rounding = _sample(parameter), torch.finfo(parameter.dtype)
            for values in map(_sample, held.get(parameter.numel(), ())):
                if torch.allclose(values, weights, rtol=rounding.eps, atol=rounding.tiny):
                    self._copies[id(parameter)] = values
        return any(
            key in before and not torch.equal(before[key], values)
            for key, values in self._copies.items()
        )
