"""Which samples a replica reads at a step, and keeping a DataLoader at that step."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import byref
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.utils.data

from rumor import _abi
from rumor.torch._seeding import mix_seed

Batch = TypeVar("Batch")

# Beyond this, starting the loader again is quicker than loading batches to drop them.
_MOST_SKIPPED = 16


class Position(NamedTuple):
    step: int
    # How many batches the replicas have drawn before this step.
    batches: int
    replica: int
    replicas: int
    # The ranks of a replica under FSDP each read samples of their own.
    shard: int = 0
    shards: int = 1

    @property
    def reader(self) -> int:
        return self.replica * self.shards + self.shard

    def at(self, step: int) -> "Position":
        """Where this replica will be, unless the job is resized."""
        return self._replace(step=step, batches=self.batches + (step - self.step) * self.replicas)


class Order:
    """The order of samples. With another batch size, a resumed run goes on where the last ended."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # Where the job began or last resumed.
        self.first_step = 0
        # Of the script's own loaders, by name.
        self.places: dict[str, dict[str, Any]] = {}
        # What is added to a position, by the number of samples and the batch size.
        self._shifts: dict[tuple[int, int], int] = {}
        self._earlier_shifts: dict[tuple[int, int], int] = {}
        self._batches_at_resume: int | None = None

    @property
    def first_batches(self) -> int:
        return self._batches_at_resume or 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "shifts": self._shifts,
            "earlier_shifts": self._earlier_shifts,
            "batches_at_resume": self._batches_at_resume,
            "first_step": self.first_step,
            "places": self.places,
        }

    def load_state_dict(self, state: Mapping[str, Any], is_resume: bool) -> None:
        self._shifts = state.get("shifts", {})
        self._earlier_shifts = state.get("earlier_shifts", {})
        self._batches_at_resume = state.get("batches_at_resume")
        self.first_step = state.get("first_step", 0)
        self.places = state.get("places", {})
        if is_resume:
            used = {samples for samples, _ in self._shifts}
            unused = {key: v for key, v in self._earlier_shifts.items() if key[0] not in used}
            self._shifts, self._earlier_shifts = {}, unused | self._shifts
            self._batches_at_resume = None

    def settle(self, step: int, batches: int) -> None:
        """Once the workers have agreed on the step, since their checkpoints can be a step apart."""
        if self._batches_at_resume is None:
            self.first_step, self._batches_at_resume = step, batches

    def _find_shift(self, samples: int, batch: int) -> int:
        earlier = {
            key[1]: shift for key, shift in self._earlier_shifts.items() if key[0] == samples
        }
        if batch in earlier:
            return earlier[batch]
        if not earlier or any(key[0] == samples for key in self._shifts):
            return 0
        batches = self.first_batches
        return max(batches * size + shift for size, shift in earlier.items()) - batches * batch

    def indices(self, position: Position, samples: int, batch: int, shuffle: bool) -> torch.Tensor:
        if samples < 1 or batch < 1:
            raise ValueError(f"cannot take batches of {batch} from {samples} samples")
        sampling = _abi.Sampling(samples, self.seed, _abi.count(batch, "batch"), 0, 1, shuffle)
        key = (int(samples), int(batch) * position.shards)
        if key not in self._shifts:
            self._shifts[key] = self._find_shift(*key)
        first = (position.batches + position.replica) * key[1] + self._shifts[key]
        first += position.shard * int(batch)
        indices = torch.empty(batch, dtype=torch.int64, device="cpu")
        _abi.function("sample_indices_from")(byref(sampling), max(first, 0), indices.data_ptr())
        return indices


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader's `batch_sampler`: a batch for each step from the current one, for ever."""

    def __init__(
        self,
        position: Callable[[], Position],
        order: Order,
        samples: int,
        batch: int,
        shuffle: bool,
    ) -> None:
        self._position = position
        self._order = order
        self._sampling = (samples, batch, shuffle)

    def __iter__(self) -> Iterator[list[int]]:
        for step in itertools.count(self._position().step):
            yield self._order.indices(self._position().at(step), *self._sampling).tolist()


class Batches(Generic[Batch]):
    """Drops what a loader has prefetched for steps that this worker will not take."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        self._loader = loader
        self._iterator: Iterator[Batch] = iter(())
        self._next: Position | None = None

    def _start(self, position: Position) -> Iterator[Batch]:
        """Starting draws the seed of a loader's processes, which an unbroken run does at its first
        step only. A script on a GPU may draw nothing else, so the step goes into that seed."""
        if position.step == 0:
            return iter(self._loader)
        with torch.random.fork_rng(devices=[]):
            drawn = int(torch.randint(1 << 62, (), device="cpu"))
            torch.default_generator.manual_seed(mix_seed(drawn, position.step))
            return iter(self._loader)

    def at(self, position: Position, count: int = 1) -> list[Batch]:
        """The batches of a step, of which the loader gives `count` for each."""
        expected = self._next
        if expected and expected.at(position.step) == position:
            skipped = position.step - expected.step
        else:
            skipped = -1
        if not 0 <= skipped <= _MOST_SKIPPED:
            self._iterator, skipped = self._start(position), 0
        self._next = position.at(position.step + 1)
        batches = list(itertools.islice(self._iterator, skipped * count, (skipped + 1) * count))
        if len(batches) == count:
            return batches
        raise ValueError("the loader ran out; give it batch_sampler=run.sampler(...)")
