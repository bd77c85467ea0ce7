"""A model's state_dict: for the model's file, and what it holds besides the library's tensors."""

from typing import Any

import torch
from torch import nn

from rumor.torch._buffers import can_hold
from rumor.torch._entry import DTYPES, Entry
from rumor.torch._shards import is_sharded, local
from rumor.torch._tensors import ModelTensors, named_modules


def _name(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _address(value: Any) -> int | None:
    is_held = isinstance(value, torch.Tensor) and can_hold(value)
    return local(value).data_ptr() if is_held else None


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """In a type that the file has, and that load_state_dict converts back."""
    if is_sharded(tensor):
        return tensor
    tensor = tensor.detach().to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = tensor.resolve_conj().to(torch.complex64)
    elif tensor.dtype not in DTYPES:
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
    return tensor.resolve_neg()


def file_entries(model: nn.Module) -> list[Entry]:
    return [
        Entry(_name(key), _storable(value))
        for key, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    ]


class Remainder:
    """Extra state, what hooks add, and buffers that were None at the join or that are sparse."""

    def __init__(self, model: nn.Module, tensors: ModelTensors) -> None:
        self._model = model
        self._tensors = tensors

    def state_dict(self) -> dict[str, Any]:
        held = {_address(entry.tensor) for entry in self._tensors.entries}
        held |= {_address(buffer.source) for buffer in self._tensors.buffers}
        held -= {None}
        buffers = {
            prefix + key: buffer.detach()
            for prefix, module in named_modules(self._model)
            for key, buffer in module._buffers.items()
            if buffer is not None
            and _address(buffer) not in held
            and key not in module._non_persistent_buffers_set
        }
        names = buffers.keys() | {entry.name for entry in self._tensors.entries}
        others = {
            _name(key): value
            for key, value in self._model.state_dict().items()
            if _name(key) not in names and _address(value) not in held
        }
        return {"buffers": buffers, "others": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules = dict(named_modules(self._model))
        for name, buffer in state["buffers"].items():
            path, dot, key = name.rpartition(".")
            table = modules[path + dot]._buffers
            like = own if (own := table.get(key)) is not None else self._tensors.entries[0].tensor
            table[key] = buffer.to(like.device)
        if state["others"]:
            self._load_others(state["others"])

    def _load_others(self, others: dict[str, Any]) -> None:
        # Hooks may expect every key. The library's tensors are copied onto themselves.
        whole = self._model.state_dict()
        keys = {_name(key): key for key in whole}
        for entry in self._tensors.entries:
            # A hook may have rounded it.
            if entry.name in keys and isinstance(entry.tensor, nn.Parameter):
                whole[keys[entry.name]] = entry.tensor
        whole.update({keys.get(name, name): value for name, value in others.items()})
        self._model.load_state_dict(whole, strict=False)
