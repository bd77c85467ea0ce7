"""DTensors within a Python state, as plain pieces that another mesh can put together."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rumor.errors import Error
from rumor.torch._shards import Sharding, distribute, is_sharded, local, own_rows, rows_of

# A piece is a dict of its "values" and, under this key, its first row and the total; or None.
_ROWS = "rumor/rows"


def _is_piece(value: Any) -> bool:
    return type(value) is dict and _ROWS in value


def take_apart(state: Any) -> Any:
    """The same containers where they hold no DTensor."""
    if is_sharded(state):
        rows = rows_of(state, "a DTensor in the job's state")
        return {_ROWS: rows and (rows.first, rows.total), "values": local(state).detach()}
    if isinstance(state, dict):
        taken = {key: take_apart(value) for key, value in state.items()}
        if any(taken[key] is not value for key, value in state.items()):
            state = copy.copy(state)
            state.update(taken)
    elif type(state) in (list, tuple):
        items = list(map(take_apart, state))
        if any(item is not value for item, value in zip(items, state, strict=True)):
            return type(state)(items)
    return state


def _child(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    is_listed = isinstance(container, list | tuple) and isinstance(key, int)
    return container[key] if is_listed and key < len(container) else None


class Assembly:
    """This rank's state out of those of some shards. What is not split is the first one's."""

    def __init__(self, sharding: Sharding, device: torch.device, is_borrowed: bool) -> None:
        self._mesh = sharding.mesh
        self._shapes = sharding.shapes
        self._device = device
        # The states' tensors lie in memory that the result may not keep.
        self._is_borrowed = is_borrowed

    def assemble(self, states: Sequence[Any], like: Any = None, in_optimizer: bool = False) -> Any:
        """`like` is this worker's own state. A tensor that was saved whole is split if that has a
        DTensor in its place, or if it is an optimizer's and has a parameter's shape."""
        first = states[0]
        if _is_piece(first):
            return self._join([state for state in states if _is_piece(state)])
        if isinstance(first, torch.Tensor):
            if is_sharded(like) and rows_of(like, "a DTensor in the job's state") is None:
                return self._join([{_ROWS: None, "values": first}])
            if is_sharded(like) or (in_optimizer and first.shape in self._shapes):
                return self._join([{_ROWS: (0, len(first)), "values": first}])
        elif isinstance(first, dict):
            in_optimizer |= "state" in first and "param_groups" in first
            for key in first:
                first[key] = self._assemble_child(states, like, key, in_optimizer)
            return first
        elif type(first) in (list, tuple):
            indices = range(len(first))
            return type(first)(self._assemble_child(states, like, i, in_optimizer) for i in indices)
        return self._keep(first)

    def _assemble_child(
        self, states: Sequence[Any], like: Any, key: Any, in_optimizer: bool
    ) -> Any:
        children = [_child(state, key) for state in states]
        return self.assemble(children, _child(like, key), in_optimizer)

    def _keep(self, value: Any) -> Any:
        return copy.deepcopy(value) if self._is_borrowed else value

    def _join(self, pieces: list[dict[str, Any]]) -> Any:
        if pieces[0][_ROWS] is None:
            values = self._keep(pieces[0]["values"])
            return distribute(values.to(self._device), self._mesh, None) if self._mesh else values
        total = pieces[0][_ROWS][1]
        first, end, _ = own_rows(self._mesh, total) if self._mesh else (0, total, total)
        parts = [
            piece["values"][max(first - piece[_ROWS][0], 0) : max(end - piece[_ROWS][0], 0)]
            for piece in pieces
        ]
        if sum(map(len, parts)) != end - first:
            raise Error(f"the job's state lacks some of the rows {first} to {end} of a DTensor")
        is_as_saved = len(parts) == 1 and len(parts[0]) == len(pieces[0]["values"])
        values = self._keep(parts[0]) if is_as_saved else torch.cat(parts)
        values = values.to(self._device)
        return distribute(values, self._mesh, total) if self._mesh else values
