"""A native optimizer over PyTorch's own memory."""

import array
import ctypes
import itertools
import json
import weakref
from collections.abc import Iterator, Mapping
from ctypes import byref, c_void_p
from typing import Any

import torch

from rumor import _abi
from rumor.errors import Error
from rumor.torch import _threads
from rumor.torch._entry import DTYPES, Entry, form, make_usable, refuse_thawed
from rumor.torch._shards import distribute, is_sharded, local, spans_ranks

# Its address is 0.
_NO_GRADIENT = torch.empty(0, device="cpu")


def _table(addresses: list[int]) -> bytes:
    """A C array of pointers, in a tenth of the time that ctypes takes to fill one."""
    return array.array("L", addresses).tobytes()


def _destroy(handle: c_void_p, gpu: int) -> None:
    with torch.cuda.device(gpu):
        _abi.function("optimizer_destroy")(handle)


class Engine:
    """The entries that it updates come first."""

    def __init__(self, entries: list[Entry], description: Mapping[str, Any]) -> None:
        self.entries = entries
        self.device = entries[0].local.device
        for entry in entries:
            if entry.local.device != self.device:
                raise Error(
                    f"'{entry.name}' is on {entry.local.device}, but '{entries[0].name}' is on "
                    f"{self.device}"
                )
        self.tensors = [entry.local for entry in entries]
        self._is_sharded = any(is_sharded(entry.tensor) for entry in entries)
        self._takes_norms = description.get("kind") == "lamb" or bool(description.get("clipNorm"))
        make_usable(self.tensors)
        # The ranks of a replica have the same entries, and so give the same numbers.
        described = [entry.describe(split_id=number) for number, entry in enumerate(entries, 1)]
        options = _abi.OptimizerOptions(
            tensors=(_abi.Tensor * len(entries))(*described),
            tensor_count=len(entries),
            description=json.dumps(description).encode(),
            device=str(self.device).encode(),
            threads=_threads.for_library(),
            split_tensors=max(tensor.split_id for tensor in described),
        )
        self.handle = c_void_p()
        self._gpu = self.tensors[0].get_device()
        self.call_on_device("optimizer_create", byref(options), byref(self.handle))
        # At exit a worker may still be using it.
        weakref.finalize(self, _destroy, self.handle, self._gpu).atexit = False

        # These keep the bound memory alive, so that no other tensor can take its address.
        self._bound = [tensor.detach() for tensor in self.tensors]
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.updated = [entry.tensor for entry in entries if entry.is_updated]
        self.layouts = [
            (i, t.dtype, None if t.is_contiguous() else t.stride())
            for i, t in enumerate(map(local, self.updated))
        ]
        self._not_updated = _table([0] * (len(entries) - len(self.updated)))
        self._no_gradients = _table([0] * len(entries))
        self._gradients: list[torch.Tensor] = []
        # A shard without rows has no address, and must count its steps like the others.
        self._empty_gradient = torch.empty(1, device=self.device)
        self._frozen = [e for e in entries if e.role == _abi.Role.FROZEN]
        self._tuned: dict[int, dict[str, float]] = {}
        self._scaler: tuple[torch.Tensor | None, ...] = ()

    @property
    def stream(self) -> int | None:
        if self.device.type == "cuda":
            return int(torch.cuda.current_stream(self.device).cuda_stream)
        return None

    def call_on_device(self, name: str, *arguments: Any) -> None:
        """The library would leave this GPU as the thread's current one."""
        with torch.cuda.device(self._gpu):
            _abi.call(name, *arguments)

    def bind_weights(self, were_replaced: bool = False) -> None:
        """Follow tensors whose storage has moved."""
        if were_replaced or self._is_sharded:
            self.tensors = [entry.local for entry in self.entries]
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        if addresses == self._addresses:
            return
        moved = [
            (entry, bound)
            for entry, bound, now, before in zip(
                self.entries, self._bound, addresses, self._addresses, strict=True
            )
            if now != before
        ]
        make_usable([entry.local for entry, _ in moved])
        for entry, bound in moved:
            if form(entry.local) != form(bound):
                raise Error(
                    f"'{entry.name}' was {form(bound)} and is now {form(entry.local)}; convert "
                    "the model before its first step and before joining"
                )
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        _abi.call("optimizer_bind", self.handle, _table(addresses), None)
        self._bound = [tensor.detach() for tensor in self.tensors]
        self._addresses = addresses

    def _in_order(self, index: int) -> torch.Tensor:
        """Give a tensor a dense gradient in its own order of elements."""
        tensor = self.updated[index]
        gradient = tensor.grad
        assert gradient is not None
        if gradient.dtype is not self._bound[index].dtype:
            raise Error(f"the gradient of '{self.entries[index].name}' has another type")
        values = gradient.detach() if is_sharded(gradient) else gradient.detach().to_dense()
        tensor.grad = torch.empty_like(tensor).copy_(values)
        return tensor.grad

    def _own_rows(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        """Of a DTensor's gradient."""
        if not is_sharded(gradient):
            return gradient
        if not local(gradient).is_contiguous():
            gradient = self._in_order(index)
        return local(gradient) if local(gradient).numel() else self._empty_gradient

    def step_alone(self) -> None:
        if self._takes_norms and self._is_sharded and any(map(spans_ranks, self.updated)):
            raise Error(
                "max_grad_norm and Lamb take norms over all shards only within a job; join one "
                "with a model that is sharded over rt.mesh()",
                "precondition",
            )
        self.call_on_device("optimizer_step", self.handle, self.stream)

    def check_frozen(self) -> None:
        for entry in self._frozen:
            if entry.tensor.grad is not None:
                refuse_thawed(entry.name)

    def bind_gradients(self, chosen: set[int] | None = None) -> None:
        """Of all parameters, or of those with the chosen ids."""
        updated = self.updated
        if chosen is not None:
            updated = [tensor if id(tensor) in chosen else _NO_GRADIENT for tensor in updated]
        # This is most of what the binding adds to a step. A sparse gradient fails either test.
        self._gradients = [
            _NO_GRADIENT
            if (gradient := tensor.grad) is None
            else gradient
            if gradient.dtype is dtype
            and (gradient.stride() == strides if strides else gradient.is_contiguous())
            else self._in_order(index)
            for tensor, (index, dtype, strides) in zip(updated, self.layouts, strict=True)
        ]
        if self._is_sharded:
            self._gradients = list(itertools.starmap(self._own_rows, enumerate(self._gradients)))
        addresses = list(map(torch.Tensor.data_ptr, self._gradients))
        _abi.call("optimizer_bind", self.handle, None, _table(addresses) + self._not_updated)

    def drop_gradients(self) -> None:
        """So that zero_grad frees them, and nothing is left pointing at them."""
        _abi.call("optimizer_bind", self.handle, None, self._no_gradients)
        self._gradients = []

    def tune(self, group: int, values: Mapping[str, float]) -> None:
        tuned = self._tuned.setdefault(group, {})
        for name, value in values.items():
            if tuned.get(name) != value:
                change = _abi.Hyperparameter(name.encode(), value)
                _abi.call("optimizer_tune", self.handle, group, byref(change), 1)
                tuned[name] = value

    def set_scaler(self, scale: torch.Tensor | None, found_inf: torch.Tensor | None) -> None:
        if scale is None and found_inf is None and not self._scaler:
            return
        self._scaler = tuple(
            None if value is None else torch.as_tensor(value).to(self.device, torch.float32)
            for value in (scale, found_inf)
        )
        addresses = (None if value is None else value.data_ptr() for value in self._scaler)
        _abi.function("optimizer_set_scaler")(self.handle, *addresses)

    def _slots(self, index: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Each slot's name, and room for it."""
        for position in itertools.count():
            slot = _abi.Slot()
            if _abi.function("optimizer_get_slot")(self.handle, index, position, byref(slot), None):
                return
            name, dtype = slot.name.decode(), DTYPES[slot.dtype]
            is_scalar = name == "step"
            like = torch.empty(()) if is_scalar else self._bound[index]
            yield name, torch.empty_like(like, dtype=dtype)

    def _copy_slot(self, function: str, index: int, name: str, value: torch.Tensor) -> None:
        place = (ctypes.c_void_p(value.data_ptr()), value.nbytes)
        self.call_on_device(function, self.handle, index, name.encode(), *place, self.stream)

    def read_state(self, index: int) -> dict[str, torch.Tensor]:
        """As torch.optim keeps it: nothing before a tensor's first update."""
        state = dict(self._slots(index))
        for name, value in state.items():
            self._copy_slot("optimizer_read_slot", index, name, value)
        if not state.get("step"):
            return {}
        step = state.pop("step").float()
        parameter: Any = self.entries[index].tensor
        if rows := self.entries[index].rows:
            state = {k: distribute(v, parameter.device_mesh, rows.total) for k, v in state.items()}
        return state | {"step": step}

    def write_state(self, index: int, state: Mapping[str, Any]) -> None:
        """An empty state is that of a tensor that has not been updated."""
        for name, value in self._slots(index):
            # torch.optim's SGD counts no steps.
            given = state.get(name, bool(state) if name == "step" else None)
            if given is None:
                if state:
                    continue
                given = self._bound[index] if name == "master" else value.zero_()
            given = local(torch.as_tensor(given)).to_dense()
            rows = self.entries[index].rows
            if rows and value.dim() and given.shape == self.entries[index].tensor.shape:
                given = given[rows.first : rows.end]
            if given.shape != value.shape:
                raise Error(
                    f"the '{name}' of '{self.entries[index].name}' has shape {list(given.shape)}, "
                    f"not {list(value.shape)}"
                )
            self._copy_slot("optimizer_write_slot", index, name, value.copy_(given))
