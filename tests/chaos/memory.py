"""A live worker's weights, reached from outside through /proc/PID/mem."""

import contextlib
import ctypes
import math
import os
import random
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from rumor._abi import Tensor

LARGEST_HEAP = 1 << 28  # a sanitizer reserves far larger ranges


def _heaps(pid: int) -> Iterator[range]:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, access, _, _, inode = line.split()[:5]
        addresses = range(*(int(end, 16) for end in span.split("-")))
        if access == "rw-p" and inode == "0" and len(addresses) <= LARGEST_HEAP:
            yield addresses


def _read_tensor(memory: int, record: bytes, names: Collection[str]) -> range | None:
    """The addresses of its values, if the record is the `rumor_tensor` of one of these."""
    name, data, shape = (
        struct.unpack_from("P", record, field.offset)[0]
        for field in (Tensor.name, Tensor.data, Tensor.shape)
    )
    (dims,) = struct.unpack_from("I", record, Tensor.dims.offset)
    if dims != 2 or os.pread(memory, 256, name).split(b"\0")[0].decode("latin-1") not in names:
        return None
    return range(data, data + 4 * math.prod(struct.unpack("2Q", os.pread(memory, 16, shape))), 4)


def _matrices(pid: int, memory: int, names: Collection[str]) -> Iterator[range]:
    """A `rumor_tensor` begins with its own size."""
    size = ctypes.sizeof(Tensor)
    for addresses in _heaps(pid):
        heap = b""
        with contextlib.suppress(OSError):
            heap = os.pread(memory, len(addresses), addresses.start)
        for start in 8 * np.flatnonzero(np.frombuffer(heap, np.uint32)[::2] == size):
            with contextlib.suppress(OSError, OverflowError, struct.error):
                if values := _read_tensor(memory, heap[start : start + size], names):
                    yield values


def find_weight(pid: int, names: Collection[str], chance: random.Random) -> int:
    """The address of one element of one of the named matrices."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        found = sorted(set(_matrices(pid, memory.fileno(), names)), key=lambda values: values.start)
    assert found, f"none of {names} is in process {pid}"
    return chance.choice(chance.choice(found))


def write_weight(pid: int, address: int, value: float) -> None:
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), struct.pack("f", value), address)
