"""Finding out whether a script has divided its stream among the ranks itself.

Each reader offers a digest of its first batch. The job keeps the highest and the lowest offer.
"""

import hashlib
import time
from collections.abc import Mapping
from typing import Any

import torch

from rumor.torch._kept import OWN_PREFIX, Kept
from rumor.torch._streams import Stream

_READERS = 1 << 20
_HIGHEST = (1 << 63) - 1
# After this, a reader begins as if the stream were the same for all, and looks again at each step.
_PATIENCE_SECONDS = 60
# A batch of the script's own class may refer to anything, also to itself.
_DEEPEST_OBJECT = 2


def _describe(value: Any, objects: int = 0) -> bytes:
    """`objects`: within how many it is, other than containers."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return b",".join(_describe(item, objects) for item in items)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        # Some thousands of values from all over it.
        flat = value.flatten()
        value = flat[:: len(flat) // 65536 | 1]
    if hasattr(value, "tolist") and not getattr(value, "is_sparse", False):
        value = value.tolist()
    elif not isinstance(value, int | float | str | bytes):
        attributes = getattr(value, "__dict__", {}) if objects < _DEEPEST_OBJECT else {}
        return _describe(attributes, objects + 1)
    return repr(value).encode()


def _digest(batch: Any) -> int:
    return int.from_bytes(hashlib.blake2b(_describe(batch), digest_size=5).digest(), "little")


class Division:
    def __init__(self, kept: Kept, name: str, stream: Stream, reader: int) -> None:
        self._kept = kept
        self._names = [f"{OWN_PREFIX}{name}/{end}" for end in ("highest", "lowest")]
        self._stream = stream
        self._digest = _digest(stream.peek())
        offer = self._digest * _READERS + reader
        kept.put(self._names[0], b"", offer)
        kept.put(self._names[1], b"", _HIGHEST - offer)

    def look(self) -> bool | None:
        """None until a second reader has made its offer."""
        highest, negated = (self._kept.number(name) for name in self._names)
        if highest is None or negated is None or highest == _HIGHEST - negated:
            return None
        differ = highest // _READERS != (_HIGHEST - negated) // _READERS
        # A batch that differs each time that it is read says nothing about the samples in it.
        return differ and (self._stream.is_one_shot or _digest(self._stream.peek()) == self._digest)

    def wait(self) -> bool | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        worker = self._kept.worker
        while (found := self.look()) is None and time.monotonic() < deadline:
            if worker and worker.stops:
                break
            time.sleep(0.01)
        return found
