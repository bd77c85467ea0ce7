"""Copies of the weights that a script keeps in `state`, such as their moving average."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rumor._abi import Flag, Role
from rumor.torch._buffers import can_hold
from rumor.torch._entry import DTYPES, Entry, is_usable
from rumor.torch._shards import local
from rumor.torch._tensors import ModelTensors

# Of each tensor, to tell whether it changes.
_SAMPLED_VALUES = 256


def travelling(value: Any) -> Any:
    """What stands for an object in `state`. timm's ModelEma is no module, but holds one."""
    held = getattr(value, "ema", None)
    return held if isinstance(held, nn.Module) and not hasattr(value, "load_state_dict") else value


def _roles(model: ModelTensors) -> dict[str, Role]:
    """By every name that a tensor has, tied or compiled."""
    module = model.models[0]
    roles = {name: Role.BUFFER for name, _ in module.named_buffers(remove_duplicate=False)}
    roles |= {name: Role.TRAINABLE for name, _ in module.named_parameters(remove_duplicate=False)}
    return roles | {name.replace("_orig_mod.", ""): role for name, role in roles.items()}


def _tensors_of(value: Any, model: ModelTensors) -> Iterator[tuple[Any, Role]]:
    if isinstance(value, nn.Module):
        yield from ((parameter, Role.TRAINABLE) for parameter in value.parameters())
        yield from ((buffer, Role.BUFFER) for buffer in value.buffers())
    elif isinstance(value, dict):
        yield from ((value[name], role) for name, role in _roles(model).items() if name in value)
    else:
        # As torch_ema and diffusers keep them.
        yield from ((each, Role.TRAINABLE) for each in getattr(value, "shadow_params", ()))


def _entries(state: Mapping[str, Any], model: ModelTensors) -> list[Entry]:
    """All but the model's own tensors, which such an object may hold too."""
    seen = set(model.by_id)
    addresses = {entry.local.data_ptr() for entry in model.entries}
    entries = []
    for name in sorted(state):
        for tensor, role in _tensors_of(state[name], model):
            if not isinstance(tensor, torch.Tensor) or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            own = local(tensor).detach()
            is_plain = can_hold(own) and own.dtype in DTYPES and is_usable(own)
            if is_plain and own.data_ptr() not in addresses:
                entries.append(Entry(name, own, role))
    return entries


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    count = min(tensor.numel(), _SAMPLED_VALUES)
    return tensor.as_strided((count,), (tensor.numel() // max(count, 1),)).clone()


class Shadows:
    """A script may update one on its leader alone. The others' then still hold old weights, which
    must not go into the mean."""

    def __init__(self, state: Mapping[str, Any], model: ModelTensors) -> None:
        self._state = state
        self._model = model
        # As the first step began since the state was last given to this worker.
        self._given: dict[str, list[torch.Tensor]] | None = None
        self._updated: set[str] = set()

    def _samples(self) -> dict[str, list[torch.Tensor]]:
        samples: dict[str, list[torch.Tensor]] = {}
        for entry in _entries(self._state, self._model):
            if entry.role == Role.TRAINABLE:
                samples.setdefault(entry.name, []).append(_sample(entry.tensor))
        return samples

    def note_restore(self) -> None:
        self._given, self._updated = None, set()

    def begin_step(self) -> None:
        if self._given is None:
            self._given = self._samples()

    def begin_finish(self) -> None:
        """Only now, since a mean that is cut short changes them too."""
        if self._given is None:
            return
        for name, samples in self._samples().items():
            given = self._given.get(name, [])
            if len(given) != len(samples) or not all(
                torch.equal(then.cpu(), now.cpu()) for then, now in zip(given, samples, strict=True)
            ):
                self._updated.add(name)

    def entries(self) -> list[Entry]:
        entries = _entries(self._state, self._model)
        for entry in entries:
            entry.flags = Flag.NONE if entry.name in self._updated else Flag.IDLE
        return entries
