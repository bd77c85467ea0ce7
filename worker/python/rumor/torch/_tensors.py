"""Which tensors take part, and noticing when a model stops using them."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from rumor._abi import Flag, Role
from rumor.errors import Error
from rumor.torch._buffers import Buffer, can_hold
from rumor.torch._entry import Entry, grouped_entries, refuse_thawed
from rumor.torch._shards import Sharding


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each with the prefix of its tensors' names, of which torch.compile's wrapper is no part."""
    yield prefix, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, prefix if key == "_orig_mod" else f"{prefix}{key}.")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ModelTensors:
    """A model's parameters and buffers, and what the optimizers train besides.

    A tied tensor goes by its first name.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        state: Mapping[str, Any],
        loose: Mapping[str, torch.optim.Optimizer],
    ) -> None:
        """The parameters of the optimizers in `loose` need be in no module."""
        self.by_id: dict[int, Entry] = {}
        self.buffers: list[Buffer] = []
        self.models = [model]
        self.sharding = Sharding([model, *(v for v in state.values() if isinstance(v, nn.Module))])
        self._device = parameters_of(optimizers[0])[0].device
        # Every (table, key) that leads to a parameter, and what it must go on holding.
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._held: list[object] = []
        self._thaw_hooks: list[RemovableHandle] = []

        self._collect(model, "", Flag.NONE)
        self._collect_beside_model(optimizers, state, loose)
        self._claim([group for optimizer in optimizers for group in optimizer.param_groups])
        for optimizer in optimizers:
            self._expect_thaw(optimizer)
        self.entries = sorted(self.by_id.values(), key=lambda entry: not entry.is_updated)

    def _watch(self, table: dict[str, Any]) -> None:
        for key, value in table.items():
            if value is not None:
                self._tables.append(table)
                self._keys.append(key)
                self._held.append(value)

    def _add_parameter(self, name: str, parameter: torch.Tensor, flags: Flag) -> Entry:
        self.sharding.admit(name, parameter)
        entry = Entry(name, parameter, Role.FROZEN, flags)
        if parameter.requires_grad:
            entry.role, entry.flags = Role.TRAINABLE, flags | Flag.EXTERNAL
        return self.by_id.setdefault(id(parameter), entry)

    def _collect(self, model: nn.Module, root: str, flags: Flag) -> None:
        slots = []
        for prefix, module in named_modules(model, root):
            self._watch(module._parameters)
            self._watch(module._modules)
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    is_tied = id(parameter) in self.by_id
                    entry = self._add_parameter(prefix + key, parameter, flags)
                    entry.is_sparse = getattr(module, "sparse", None) is True and not is_tied
            for key, buffer in module._buffers.items():
                if can_hold(buffer):
                    slots.append((key in module._non_persistent_buffers_set, prefix, module, key))
        # A buffer that is persistent under any of its names is so under the one that it goes by.
        for is_transient, prefix, module, key in sorted(slots, key=operator.itemgetter(0)):
            if id(module._buffers[key]) not in self.by_id:
                own_flags = flags | Flag.TRANSIENT if is_transient else flags
                self.buffers.append(Buffer(module, key, prefix + key, own_flags, self._device))
                self.by_id[id(module._buffers[key])] = self.buffers[-1].entry

    def _claim(self, groups: list[dict[str, Any]]) -> None:
        for own in grouped_entries(groups):
            entry = self.by_id.get(id(own.tensor))
            if entry is None:
                raise Error(
                    f"the optimizer's {own.name} is not in the model; create the optimizer "
                    "after load_state_dict(assign=True), and join with a module that holds all of "
                    "its parameters, or name the other modules in join(state={...})"
                )
            entry.group, entry.flags = own.group, entry.flags & ~Flag.EXTERNAL

    def _collect_beside_model(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        state: Mapping[str, Any],
        loose: Mapping[str, torch.optim.Optimizer],
    ) -> None:
        """Such as a GAN's discriminator. They are no part of the model's file."""
        trained = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
        trained -= self.by_id.keys()
        for name, value in state.items():
            if isinstance(value, nn.Module) and trained.intersection(map(id, value.parameters())):
                self._collect(value, f"state[{name}].", Flag.TRANSIENT)
                self.models.append(value)
        for name, optimizer in loose.items():
            for own in grouped_entries(optimizer.param_groups):
                self._add_parameter(f"state[{name}].{own.name}", own.tensor, Flag.TRANSIENT)

    def _expect_thaw(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer of nothing but frozen parameters is there for when they are thawed."""
        entries = [self.by_id[id(parameter)] for parameter in parameters_of(optimizer)]
        if all(entry.role == Role.FROZEN for entry in entries):
            for entry in entries:
                entry.role = Role.TRAINABLE

    def watch_frozen(self) -> None:
        """Another optimizer could use a gradient, and clear it, before this one's step."""
        for entry in self.entries:
            tensor = entry.tensor
            if (
                entry.role == Role.FROZEN
                and tensor.is_floating_point()
                and not tensor.is_inference()
            ):
                # Only then does it take a hook.
                tensor.requires_grad_(True)
                refuse = functools.partial(refuse_thawed, entry.name)
                hook = tensor.register_post_accumulate_grad_hook(refuse)  # type: ignore[no-untyped-call]
                self._thaw_hooks.append(hook)
                tensor.requires_grad_(False)

    def release(self) -> None:
        for hook in self._thaw_hooks:
            hook.remove()

    def check_parameters(self) -> None:
        self.sharding.reshard()
        now = list(map(dict.get, self._tables, self._keys))
        if not all(map(operator.is_, now, self._held)):
            key = next(k for k, a, b in zip(self._keys, now, self._held, strict=True) if a is not b)
            raise Error(
                f"the model's '{key}' was replaced after joining, so the old one would be trained; "
                "change weights in place, as load_state_dict does without assign=True"
            )
