"""Python state as bytes that can be loaded without running code."""

import collections
import contextlib
import ctypes
import io
import mmap
import numbers
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from rumor.errors import Error
from rumor.torch._pieces import take_apart

_MAPPINGS = (dict, collections.OrderedDict)
_SEQUENCES = (list, tuple)
_ALWAYS_LOADED = (torch.Tensor, torch.nn.Parameter, bool, int, float, str, type(None))
# The most of a packed state that is in memory at a time.
_CHUNK_BYTES = 4 << 20


def plain(value: Any) -> Any:
    """NumPy's numbers, which schedules often return, would be refused on loading."""
    if type(value) in (dict, collections.defaultdict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def write(self, data: Any) -> int:
        # Its own check comes after the write, which may be a whole tensor.
        if self.tell() + len(data) > _CHUNK_BYTES:
            self.rollover()
        return super().write(data)


def _pack_in(folder: str | None, state: Any) -> memoryview:
    with _Spool(dir=folder) as spool:
        torch.save(state, spool)
        if spool.tell() > _CHUNK_BYTES:
            spool.flush()
            return memoryview(mmap.mmap(spool.fileno(), 0))
        spool.seek(0)
        return memoryview(bytearray(spool.read()))


def pack(state: Any) -> memoryview:
    """A large state goes into a nameless file, whose pages the library lets go as it reads."""
    state = plain(take_apart(state))
    # /tmp is often memory.
    for folder in (os.environ.get("TMPDIR") or "/var/tmp", None):
        with contextlib.suppress(OSError, RuntimeError):
            return _pack_in(folder, state)
    packed = io.BytesIO()
    torch.save(state, packed)
    return packed.getbuffer()


def _is_read_only_file(address: int, size: int) -> bool:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, mode, _, _, inode, *_ in map(bytes.split, maps):
            begin, end = (int(bound, 16) for bound in span.split(b"-"))
            if begin <= address and address + size <= end:
                return mode.startswith(b"r--") and inode != b"0"
    return False


class _Reader(io.RawIOBase):
    """The library's bytes, with no copy. A file's pages are let go once they are read."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self._position = address, size, 0
        self._lets_go = size > _CHUNK_BYTES and _is_read_only_file(address, size)
        self._held_bytes = 0
        self._last_read = (0, 0)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        self._last_read = (self._position, count)
        for done in range(0, count, _CHUNK_BYTES):
            some = min(count - done, _CHUNK_BYTES)
            to = ctypes.byref(ctypes.c_char.from_buffer(buffer, done))
            ctypes.memmove(to, self._address + self._position, some)
            self._position += some
            self._held_bytes += some
            if self._lets_go and self._held_bytes >= _CHUNK_BYTES:
                self._let_go()
        return count

    def borrow(self, storage: Any, _location: str) -> Any:
        """In place of a storage that has just been read: the bytes where they lie."""
        position, count = self._last_read
        if count != storage.nbytes() or count <= mmap.PAGESIZE:
            return storage
        in_place = (ctypes.c_char * count).from_address(self._address + position)
        return torch.frombuffer(in_place, dtype=torch.uint8).untyped_storage()

    def _let_go(self) -> None:
        before = self._address % mmap.PAGESIZE
        span = ctypes.c_void_p(self._address - before), ctypes.c_size_t(before + self._size)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
        self._held_bytes = 0


def _load(file: Any, device: torch.device | None = None, borrows: bool = False) -> Any:
    def place(storage: Any, location: str) -> Any:
        # A GPU's state goes there tensor by tensor, and never lies on the host as a whole.
        if device and device.type == "cuda" and location.startswith("cuda"):
            return storage.cuda(device) if storage.nbytes() > mmap.PAGESIZE else storage
        return storage

    # These bytes come from peers and files, so they may not run code.
    return torch.load(file, map_location=file.borrow if borrows else place, weights_only=True)


def unpack(
    address: int, size: int, device: torch.device | None = None, borrows: bool = False
) -> Any:
    """With `borrows`, its tensors take no memory, and may only be read while the bytes last."""
    try:
        return _load(_Reader(address, size), device, borrows)
    except pickle.UnpicklingError as refusal:
        raise Error(
            "the job's state holds an object whose class this script has not allowed; pass the "
            f"class to torch.serialization.add_safe_globals before joining: {refusal}"
        ) from refusal


def _unusual_values(value: Any) -> Iterator[Any]:
    if type(value) in _MAPPINGS:
        value = [*value, *value.values()]
    if type(value) in _SEQUENCES:
        for item in value:
            yield from _unusual_values(item)
    elif type(value) not in _ALWAYS_LOADED:
        yield value


def check_loadable(state: Any, what: str) -> None:
    """Tries one value of each unusual type, and so copies no optimizer's moments."""
    unusual = _unusual_values(plain(take_apart(state)))
    for kind, value in {type(value): value for value in unusual}.items():
        try:
            _load(io.BytesIO(pack(value)))
        except (pickle.PickleError, TypeError, AttributeError) as refusal:
            raise Error(
                f"{what} holds a {kind.__name__}, which no heal or checkpoint could load; keep "
                "only tensors, numbers, text and containers of them there, or before joining call "
                f"torch.serialization.add_safe_globals([{kind.__name__}])"
            ) from refusal
