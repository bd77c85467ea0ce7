"""Which samples a replica reads at a step, and keeping a DataLoader at that step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.utils.data

from rumor import _abi

Batch = TypeVar("Batch")

# Beyond this, starting the loader again is quicker than loading batches to drop them.
_MOST_SKIPPED = 16


class Position(NamedTuple):
    step: int
    replica: int
    replicas: int


def sample_indices(
    position: Position, samples: int, batch: int, seed: int, shuffle: bool
) -> torch.Tensor:
    if samples < 1 or batch < 1:
        raise ValueError(f"cannot take batches of {batch} from {samples} samples")
    sampling = _abi.Sampling(
        samples, seed, _abi.count(batch, "batch"), position.replica, position.replicas, shuffle
    )
    indices = torch.empty(batch, dtype=torch.int64, device="cpu")
    _abi.function("sample_indices")(byref(sampling), position.step, indices.data_ptr())
    return indices


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader's `batch_sampler`: a batch for each step from the current one, for ever."""

    def __init__(
        self, position: Callable[[], Position], samples: int, batch: int, seed: int, shuffle: bool
    ) -> None:
        self._position = position
        self._sampling = (samples, batch, seed, shuffle)

    def __iter__(self) -> Iterator[list[int]]:
        start = self._position()
        for step in itertools.count(start.step):
            yield sample_indices(start._replace(step=step), *self._sampling).tolist()


class Batches(Generic[Batch]):
    """Drops what a loader has prefetched for steps that this worker will not take."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        self._loader = loader
        self._iterator: Iterator[Batch] = iter(())
        self._next: Position | None = None

    def at(self, position: Position) -> Batch:
        expected = self._next
        if expected and expected.replicas == position.replicas:
            skipped = position.step - expected.step
        else:
            skipped = -1
        if not 0 <= skipped <= _MOST_SKIPPED:
            self._iterator, skipped = iter(self._loader), 0
        self._next = position._replace(step=position.step + 1)
        for batch in itertools.islice(self._iterator, skipped, None):
            return batch
        raise ValueError("the loader ran out; give it batch_sampler=run.sampler(...)")
