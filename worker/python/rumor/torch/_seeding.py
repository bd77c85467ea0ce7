"""Making what a script's sampler or stream draws the same on every worker."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator

import torch


def mix_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """PyTorch's generator for the CPU, Python's and NumPy's. They get their states back."""
    numpy = sys.modules.get("numpy")
    before = torch.get_rng_state(), random.getstate(), numpy.random.get_state() if numpy else None
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        if numpy:
            numpy.random.set_state(before[2])


class Epochs:
    """Does for a loader's parts what a script would do before each pass."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts
        epochs = (getattr(part, "epoch", 0) for part in parts)
        self._first = [epoch if isinstance(epoch, int) else 0 for epoch in epochs]

    def begin(self, number: int, seed: int) -> None:
        for part, first in zip(self._parts, self._first, strict=True):
            if hasattr(part, "set_epoch"):
                part.set_epoch(first + number)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
