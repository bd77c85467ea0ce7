"""Which tensors take part, and noticing when a model stops using them."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rumor._abi import Role
from rumor.errors import Error


@dataclass
class Entry:
    name: str
    tensor: torch.Tensor
    role: Role = Role.TRAINABLE
    group: int = 0


def grouped_entries(param_groups: list[dict[str, Any]]) -> list[Entry]:
    """An optimizer's parameters alone, for use outside a job."""
    return [
        Entry(f"param_groups[{group}][{index}]", parameter, group=group)
        for group, options in enumerate(param_groups)
        for index, parameter in enumerate(options["params"])
    ]


class ModelTensors:
    """What a model's state_dict holds. A tied tensor goes by its first name."""

    def __init__(self, model: nn.Module, param_groups: list[dict[str, Any]]) -> None:
        self._entries: dict[int, Entry] = {}
        # Every (table, key) that leads to a parameter, and what it must go on holding.
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._held: list[object] = []
        self._buffers: list[tuple[dict[str, Any], str, Entry]] = []
        self._collect(model, "")
        for outsider in grouped_entries(param_groups):
            if id(outsider.tensor) not in self._entries:
                raise Error(
                    f"the optimizer's {outsider.name} is not in the model; create the optimizer "
                    "after load_state_dict(assign=True), and join with a module that holds all of "
                    "its parameters"
                )
            self._entries[id(outsider.tensor)].group = outsider.group
        self.entries = list(self._entries.values())

    def _watch(self, table: dict[str, Any], key: str) -> None:
        self._tables.append(table)
        self._keys.append(key)
        self._held.append(table[key])

    def _add(self, name: str, tensor: torch.Tensor, role: Role) -> Entry:
        return self._entries.setdefault(id(tensor), Entry(name, tensor, role))

    def _collect(self, module: nn.Module, prefix: str) -> None:
        for key, parameter in module._parameters.items():
            if parameter is not None:
                self._watch(module._parameters, key)
                role = Role.TRAINABLE if parameter.requires_grad else Role.FROZEN
                self._add(prefix + key, parameter, role)
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                entry = self._add(prefix + key, buffer, Role.BUFFER)
                self._buffers.append((module._buffers, key, entry))
        for key, child in module._modules.items():
            if child is not None:
                self._watch(module._modules, key)
                # torch.compile's wrapper is no part of a name.
                self._collect(child, prefix if key == "_orig_mod" else f"{prefix}{key}.")

    def check_parameters(self) -> None:
        now = list(map(dict.get, self._tables, self._keys))
        if not all(map(operator.is_, now, self._held)):
            key = next(k for k, a, b in zip(self._keys, now, self._held, strict=True) if a is not b)
            raise Error(
                f"the model's '{key}' was replaced after joining, so the old one would be trained; "
                "change weights in place, as load_state_dict does without assign=True"
            )

    def follow_buffers(self) -> bool:
        """Take up buffers that were replaced, and say whether there were any."""
        moved = False
        for table, key, entry in self._buffers:
            buffer = table.get(key)
            if buffer is not entry.tensor:
                if buffer is None:
                    raise Error(f"the buffer '{entry.name}' was removed after joining")
                entry.tensor, moved = buffer, True
        return moved
