"""Finding out whether a script has divided its data among the ranks itself.

Each reader offers a digest of its first batch. The job keeps the highest and the lowest offer.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rumor.torch._kept import OWN_PREFIX, Kept

# A note's number has the run's first step above the offer, so a resumed run's offers replace all.
_READERS = 1 << 17
_DIGESTS = 1 << 22
_OFFERS = _DIGESTS * _READERS
_LAST_START = (1 << 63) // _OFFERS - 1
# After this, a reader begins as if the data were the same for all, and looks again at each step.
_PATIENCE_SECONDS = 60
# A batch of the script's own class may refer to anything, also to itself.
_DEEPEST_OBJECT = 2


def _parts(value: Any, objects: int = 0) -> Iterator[str]:
    """`objects`: within how many it is, other than containers."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, objects)
        return
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        # Some thousands of values from all over it.
        flat = value.flatten()
        value = flat[:: len(flat) // 65536 | 1]
    if hasattr(value, "tolist") and not getattr(value, "is_sparse", False):
        yield repr(value.tolist())
    elif isinstance(value, int | float | str | bytes):
        yield repr(value)
    elif objects < _DEEPEST_OBJECT:
        yield from _parts(getattr(value, "__dict__", {}), objects + 1)


def digest(*readings: Any) -> int:
    """Of what is the same in all readings of one batch, as the labels of augmented images are."""
    alike = (part[0] for part in zip(*map(_parts, readings), strict=False) if len(set(part)) == 1)
    hashed = hashlib.blake2b(",".join(alike).encode(), digest_size=8).digest()
    return int.from_bytes(hashed, "little") % _DIGESTS


class Division:
    def __init__(
        self,
        kept: Kept,
        name: str,
        first_step: int,
        reader: int,
        own: int,
        is_telling: Callable[[], bool] = lambda: True,
    ) -> None:
        """`own`: the reader's digest. `is_telling`: whether it says anything about the samples."""
        self._kept = kept
        self._names = [f"{OWN_PREFIX}{name}/{end} offer" for end in ("highest", "lowest")]
        self._is_telling = is_telling
        start, offer = min(first_step, _LAST_START) * _OFFERS, own * _READERS + reader
        kept.put(self._names[0], b"", start + offer)
        kept.put(self._names[1], b"", start + _OFFERS - 1 - offer)

    def look(self) -> bool | None:
        """None until a second reader has made its offer."""
        top, bottom = (self._kept.number(name) for name in self._names)
        if top is None or bottom is None:
            return None
        highest, lowest = top % _OFFERS, _OFFERS - 1 - bottom % _OFFERS
        if highest == lowest:
            return None
        return highest // _READERS != lowest // _READERS and self._is_telling()

    def wait(self) -> bool | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        worker = self._kept.worker
        while (found := self.look()) is None and time.monotonic() < deadline:
            if worker and worker.stops:
                break
            time.sleep(0.01)
        return found
