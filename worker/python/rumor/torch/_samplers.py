"""A map-style DataLoader's batches of indices, numbered through all of its passes."""

import bisect
import collections
import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from ctypes import byref
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from rumor import _abi
from rumor.torch._seeding import Epochs, mix_seed, seeded

# A sampler may never end, so it is drawn from in blocks of so many batches.
_BLOCK = 1024
_STOCK = ("torch.utils.data.", "torchdata.")
EMPTY = "the loader has no batches; with drop_last, it needs a whole batch of samples"


class Passes(Protocol):
    # The batches in a pass, where all have as many.
    length: int | None

    def indices(self, number: int) -> Any: ...

    def locate(self, number: int) -> tuple[int, int]:
        """The pass that a batch is in, and the number of its first."""


class _Computed:
    """In order or plainly shuffled, which needs no list of the samples."""

    def __init__(self, batches: BatchSampler, samples: int, seed: int, shuffle: bool) -> None:
        self.length: int | None = len(batches)
        self._length = len(batches)
        self._batch = batches.batch_size
        self._sampling = _abi.Sampling(samples, seed, 0, 0, 1, shuffle)

    def indices(self, number: int) -> list[int]:
        passes, place = divmod(number, self._length)
        samples, first = self._sampling.samples, place * self._batch
        self._sampling.batch = min(self._batch, samples - first)
        indices = torch.empty(self._sampling.batch, dtype=torch.int64, device="cpu")
        position = passes * samples + first
        _abi.function("sample_indices_from")(byref(self._sampling), position, indices.data_ptr())
        return indices.tolist()

    def locate(self, number: int) -> tuple[int, int]:
        return number // self._length, number - number % self._length


class _Drawn:
    """From any sampler. Unless `length` is given, the earlier passes are drawn too, since it may
    have a generator of its own or passes of different lengths."""

    def __init__(self, batches: Iterable[Any], seed: int, length: int | None) -> None:
        self.length = length
        self._batches = batches
        self._seed = seed
        self._epochs = Epochs(batches, getattr(batches, "sampler", None))
        self._starts = [0]
        self._pass = 0
        self._iterator: Iterator[Any] | None = None
        self._next = 0
        # The latest, which reach further back than a loader prefetches.
        self._drawn: collections.deque[Any] = collections.deque()
        self.reach = _BLOCK

    def locate(self, number: int) -> tuple[int, int]:
        if self.length:
            return number // self.length, number - number % self.length
        found = bisect.bisect_right(self._starts, number) - 1
        return found, self._starts[found]

    def _draw(self) -> None:
        start = self._pass * self.length if self.length else self._starts[self._pass]
        seed = mix_seed(self._seed, self._pass, self._next - start)
        with seeded(seed):
            if self._iterator is None:
                self._epochs.begin(self._pass, seed)
                self._iterator = iter(self._batches)
            # A sampler may hand out one list again and again.
            block = [copy.copy(batch) for batch in itertools.islice(self._iterator, _BLOCK)]
        while len(self._drawn) > self.reach:
            self._drawn.popleft()
        self._drawn += block
        self._next += len(block)
        if len(block) < _BLOCK:
            if self._next == start:
                raise ValueError(EMPTY)
            self._pass, self._iterator = self._pass + 1, None
            if not self.length:
                self._starts[self._pass : self._pass + 1] = [self._next]

    def indices(self, number: int) -> Any:
        found, start = self.locate(number)
        if number < self._next - len(self._drawn) or (self.length and start > self._next):
            self._pass, self._iterator, self._next = found, None, start
            self._drawn.clear()
        while number >= self._next:
            self._draw()
        return self._drawn[number - self._next]


def _is_stock(part: object, name: str) -> bool:
    return type(part).__name__ == name and type(part).__module__.startswith(_STOCK)


def _deals_out(sampler: Any) -> bool:
    return type(sampler) is DistributedSampler or _is_stock(sampler, "StatefulDistributedSampler")


def is_distributed(loader: DataLoader[Any]) -> bool:
    """Whether it has PyTorch's DistributedSampler, which takes the data set to be whole."""
    return _deals_out(loader.sampler) or _deals_out(getattr(loader.batch_sampler, "sampler", None))


def _undivided(sampler: Any) -> Any:
    if not _deals_out(sampler):
        return sampler
    whole: Any = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(sampler.epoch)
    return whole


def batch_source(loader: DataLoader[Any]) -> Any:
    """What gives the loader its indices, for all ranks if it is PyTorch's DistributedSampler."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return _undivided(loader.sampler)
    if _is_stock(batches, "BatchSampler"):
        return BatchSampler(_undivided(batches.sampler), batches.batch_size, batches.drop_last)
    if hasattr(batches, "sampler"):
        batches = copy.copy(batches)
        batches.sampler = _undivided(batches.sampler)
    return batches


def is_divided(batches: Any) -> bool:
    """Whether a sampler of the script's own gives each rank its part."""
    return any(
        isinstance(ranks := getattr(part, name, None), int) and ranks > 1
        for part in (batches, getattr(batches, "sampler", None))
        for name in ("num_replicas", "world_size", "num_processes")
    )


def number_batches(batches: Any, seed: int, reach: int) -> Passes:
    """`reach`: how far before the furthest batch another may be asked for."""
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    if isinstance(sampler, Sized) and len(batches) == 0:
        raise ValueError(EMPTY)
    if _is_stock(sampler, "SequentialSampler"):
        return _Computed(batches, len(sampler), seed, False)
    if (
        _is_stock(sampler, "RandomSampler")
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return _Computed(batches, len(sampler), seed, True)
    is_regular = isinstance(sampler, Sized) and type(sampler).__module__.startswith(_STOCK)
    drawn = _Drawn(batches, seed, len(batches) if is_regular else None)
    drawn.reach = reach
    return drawn
