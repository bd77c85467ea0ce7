"""A fused optimizer's `state`, as tensors over the engine's own memory."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from rumor import _abi
from rumor.torch import _memory
from rumor.torch._engine import Engine
from rumor.torch._entry import DTYPES
from rumor.torch._shards import distribute

State = MutableMapping[torch.Tensor, Any]


def _view_slots(engine: Engine, index: int) -> Iterator[tuple[str, torch.Tensor]]:
    own, entry = engine.tensors[index], engine.entries[index]
    for position in itertools.count():
        slot, address = _abi.Slot(), ctypes.c_void_p()
        if _abi.function("optimizer_get_slot")(
            engine.handle, index, position, ctypes.byref(slot), None
        ):
            return
        name, dtype = slot.name.decode(), DTYPES[slot.dtype]
        place = (slot.name, slot.count * dtype.itemsize, ctypes.byref(address))
        _abi.call("optimizer_find_slot", engine.handle, index, *place)
        values = _memory.view(address.value or 0, slot.count, dtype, engine.device, engine)
        if name == "step":
            yield name, values[0]
            continue
        values = values.as_strided(own.shape, own.stride())
        parameter: Any = entry.tensor
        rows = entry.rows
        yield name, distribute(values, parameter.device_mesh, rows.total) if rows else values


class LiveState:
    """It costs nothing until a script looks. Then edits in place need nothing more, and whatever
    the script has replaced or removed is written to the engine before that is next used."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The indices of the tensors whose slots have been put into `state`.
        self._shown: set[int] = set()
        self._is_current = False

    @functools.cached_property
    def slots(self) -> list[dict[str, torch.Tensor]]:
        """For each tensor that the engine updates."""
        return [dict(_view_slots(self._engine, i)) for i in range(len(self._engine.updated))]

    @functools.cached_property
    def slots_by_id(self) -> dict[int, dict[str, torch.Tensor]]:
        return dict(zip(map(id, self._engine.updated), self.slots, strict=True))

    def _show(self, state: State, index: int) -> None:
        state.setdefault(self._engine.updated[index], {}).update(self.slots[index])
        self._shown.add(index)

    def show_updated(self, state: State) -> None:
        """As in torch.optim, a tensor has no state before its first update."""
        if self._is_current:
            return
        self._is_current = True
        if hidden := [index for index in range(len(self.slots)) if index not in self._shown]:
            steps = torch.stack([self.slots[index]["step"] for index in hidden]).tolist()
            for index in itertools.compress(hidden, steps):
                self._show(state, index)

    def show_all(self, state: State) -> None:
        for index, tensor in enumerate(self._engine.updated):
            if tensor.requires_grad:
                self._show(state, index)

    def read(self, state: State) -> dict[torch.Tensor, Any]:
        """Copies, in torch.optim's types."""
        self.take_edits(state)
        copies = {}
        for index, tensor in enumerate(self._engine.updated):
            slots = self._engine.read_state(index)
            if not slots and index in self._shown:
                slots = {name: value.clone() for name, value in self.slots[index].items()}
                slots["step"] = slots["step"].float().cpu()
            if slots:
                copies[tensor] = state.get(tensor, {}) | slots
        return copies

    def take_edits(self, state: State) -> None:
        self._is_current = False
        for index in list(self._shown):
            own = state.get(self._engine.updated[index], {})
            if any(own.get(name) is not value for name, value in self.slots[index].items()):
                self.write(state, index, own)

    def write(self, state: State, index: int, slots: dict[str, Any]) -> None:
        self._engine.write_state(index, slots)
        state.pop(self._engine.updated[index], None)
        self._shown.discard(index)
        self._is_current = False
