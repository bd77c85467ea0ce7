"""A module's buffers in a form that the library can hold: dense, aligned and of a known type."""

import operator

import torch
from torch import nn

from rumor._abi import Flag, Role
from rumor.errors import Error
from rumor.torch._entry import DTYPES, Entry, form, is_usable

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def can_hold(buffer: torch.Tensor | None) -> bool:
    if buffer is None or isinstance(buffer, nn.parameter.UninitializedBuffer):
        return False
    is_special = buffer.is_meta or buffer.is_quantized or buffer.is_nested
    return buffer.layout == torch.strided and not is_special


def _as_known_type(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return _as_known_type(torch.view_as_real(tensor))
    return tensor if tensor.dtype in DTYPES else tensor.view(_INTEGERS[tensor.element_size()])


class Buffer:
    """Its entry is a view of the module's tensor where that can be, and else of a copy."""

    def __init__(self, module: nn.Module, key: str, name: str, flags: Flag, device: torch.device):
        self.table, self.key, self._device = module._buffers, key, device
        self.source = source = module._buffers[key]
        assert source is not None
        self._is_persistent = key not in module._non_persistent_buffers_set
        self._kind = (source.dtype, source.shape)
        self._address, self._shape = source.data_ptr(), source.shape
        self._copy: torch.Tensor | None = None
        view = self._view(source)
        if view is None:
            self._copy = torch.empty(source.shape, dtype=source.dtype, device=device)
            view = _as_known_type(self._copy.copy_(source.detach()))
        self.entry = Entry(name, view, Role.BUFFER, flags)

    @property
    def is_plain(self) -> bool:
        """The library has the module's own tensor, and so notices when its memory moves."""
        return self.entry.tensor is self.source

    def _view(self, source: torch.Tensor) -> torch.Tensor | None:
        is_lazy = source.is_conj() or source.is_neg()
        if source.device != self._device or is_lazy or not is_usable(source):
            return None
        # A cache may be resized in place, and a view keeps its shape.
        return _as_known_type(source if self._is_persistent else source.detach())

    def follow(self) -> bool:
        """Take up the tensor that the module has now, and say whether it is another."""
        source = self.table.get(self.key)
        if source is self.source and (
            source is None or (source.data_ptr() == self._address and source.shape == self._shape)
        ):
            return False
        self.source = source = source if can_hold(source) else None
        self._copy = None
        if source is not None:
            self._address, self._shape = source.data_ptr(), source.shape
        if source is not None and (source.dtype, source.shape) == self._kind:
            self._attach(source)
        elif self._is_persistent:
            raise Error(
                f"the buffer '{self.entry.name}' was {self._kind[0]} {list(self._kind[1])} and is "
                f"now {'gone' if source is None else form(source)}; give it its last form before "
                "joining, or register it with persistent=False"
            )
        else:
            # A cache that has grown is this worker's own. Peers that still have the old one must
            # go on finding its values here.
            self.entry.tensor = self.entry.tensor.clone()
        return True

    def _attach(self, source: torch.Tensor) -> None:
        view, before = self._view(source), self.entry.tensor
        if view is None or form(view) != form(before):
            view = torch.empty_like(before)
            as_source = torch.view_as_complex(view) if source.is_complex() else view
            self._copy = as_source.view(source.dtype)
        self.entry.tensor = view

    def copy_in(self) -> None:
        if self._copy is not None and self.source is not None:
            with torch.inference_mode():
                self._copy.copy_(self.source)

    def copy_out(self) -> None:
        if self._copy is not None and self.source is not None:
            # An expanded tensor has one element for a whole dimension.
            part = tuple(slice(1 if stride == 0 else None) for stride in self.source.stride())
            with torch.inference_mode():
                self.source.data[part].copy_(self._copy[part])


class Buffers:
    """All of a model's. Each step looks at them twice, so the plain ones are checked in bulk."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._all = buffers
        self._sort()

    def _sort(self) -> None:
        plain = [buffer for buffer in self._all if buffer.is_plain]
        self._tables = [buffer.table for buffer in plain]
        self._keys = [buffer.key for buffer in plain]
        self._sources = [buffer.source for buffer in plain]
        self._others = [buffer for buffer in self._all if not buffer.is_plain]

    def follow(self) -> bool:
        """Before the library reads them. Says whether any entry has another tensor."""
        if not self._all:
            return False
        in_place = all(map(operator.is_, map(dict.get, self._tables, self._keys), self._sources))
        moved = True in list(map(Buffer.follow, self._others if in_place else self._all))
        if moved:
            self._sort()
        for buffer in self._others:
            buffer.copy_in()
        return moved

    def update(self) -> None:
        """After the library may have written them."""
        for buffer in self._others:
            buffer.copy_out()
