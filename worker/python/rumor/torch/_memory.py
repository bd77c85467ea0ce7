"""Tensors over the library's own memory."""

import ctypes

import torch


class _OnDevice:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


def view(
    address: int, count: int, dtype: torch.dtype, device: torch.device, owner: object
) -> torch.Tensor:
    """One-dimensional. Its storage keeps `owner` alive."""
    size = count * dtype.itemsize
    if not size:
        return torch.empty(0, dtype=dtype, device=device)
    if device.type == "cuda":
        return torch.as_tensor(_OnDevice(address, size, owner)).view(dtype)
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["owner"] = owner
    return torch.frombuffer(memory, dtype=dtype)
