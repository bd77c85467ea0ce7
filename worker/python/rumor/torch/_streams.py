"""Batches that can only be read in order, numbered through all passes, and how to get back to one.

A *mark* is the stream's state before some batch. Without a state, a pass is read from its start.
"""

import bisect
import copy
import importlib.util
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from rumor.torch import _packing
from rumor.torch._samplers import EMPTY
from rumor.torch._seeding import Epochs, mix_seed, seeded

# Between two marks goes this many times what one takes.
_MARK_SPACING = 100
_END = object()


def loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """All but what decides on the samples and their order."""
    names = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context"
    return {name: getattr(loader, name) for name in (*names.split(), "prefetch_factor")}


def _has_state(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _whole_state(dataset: Any) -> Any:
    datasets = sys.modules.get("datasets")
    if not isinstance(dataset, getattr(datasets, "IterableDataset", ())):
        return dataset
    from rumor.torch._shuffle_buffers import with_whole_state

    return with_whole_state(dataset)


def _expose_state(loader: Any) -> tuple[Any, Any]:
    """The loader to read in its place, and what has the state of that, or None."""
    is_stateful = type(loader).__name__ == "StatefulDataLoader"
    if type(loader) is not DataLoader and not is_stateful:
        loader = _whole_state(loader)
        return loader, loader if _has_state(loader) else None
    kind, dataset = type(loader), _whole_state(loader.dataset)
    options = loader_options(loader) | {
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
    }
    if is_stateful:
        options["snapshot_every_n_steps"] = loader.snapshot_every_n_steps
    elif not loader.num_workers or not _has_state(dataset):
        return kind(dataset, **options), dataset if _has_state(dataset) else None
    elif importlib.util.find_spec("torchdata"):
        # Only that reaches the copies of the data set in its processes.
        kind = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
    loader = kind(dataset, **options)
    return loader, loader if _has_state(loader) else None


def _copy_containers(batch: Any) -> Any:
    """Scripts pop from their batches, and a step may be taken again."""
    return copy.copy(batch) if isinstance(batch, Mapping | list) else batch


class Stream:
    def __init__(self, loader: Iterable[Any], seed: int) -> None:
        self._loader, self._stateful = _expose_state(loader)
        self._seed = seed
        self.is_one_shot = isinstance(loader, Iterator) and self._stateful is None
        parts = [getattr(self._loader, name, None) for name in ("dataset", "sampler")]
        self._epochs = Epochs(self._loader, *parts)
        self._origin = None
        if self._stateful is not None:
            with seeded(self._begin_epoch(0)):
                self._origin = self._read_state()
        self._iterator: Iterator[Any] | None = None
        self._pass = self._next = 0
        self._mark_at = 0.0
        self._last: tuple[int, list[Any]] = (-1, [])
        self._peeked: list[Any] = []
        self._must_load = False
        self._place: dict[str, Any] = {"starts": [0], "marks": []}

    @property
    def has_state(self) -> bool:
        return self._stateful is not None

    def adopt(self, place: dict[str, Any]) -> None:
        """`place` travels with the job's state: where the passes start, and the latest marks."""
        place.setdefault("starts", [0])
        place.setdefault("marks", [])
        # The script may have named the loader in `state`, which has then loaded another's.
        self._must_load = self.has_state or len(place["starts"]) <= self._pass
        self._place = place

    def locate(self, number: int) -> tuple[int, int]:
        found = max(bisect.bisect_right(self._place["starts"], number) - 1, 0)
        return found, self._place["starts"][found]

    def _begin_epoch(self, number: int) -> int:
        seed = mix_seed(self._seed, number)
        self._epochs.begin(number, seed)
        return seed

    def _read_state(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict())

    def _open(self, number: int, first: int, state: Any) -> None:
        self._iterator, self._peeked = None, []
        with seeded(self._begin_epoch(number)):
            if state is not None:
                self._stateful.load_state_dict(copy.deepcopy(state))
            self._iterator = iter(self._loader)
        self._pass, self._next = number, first

    def _pull(self) -> Any:
        assert self._iterator is not None
        if self._peeked:
            return self._peeked.pop()
        with seeded(mix_seed(self._seed, self._pass, self._next)):
            return next(self._iterator, _END)

    def _read(self) -> Any:
        batch = self._pull()
        if batch is _END:
            if self.is_one_shot:
                raise ValueError(
                    f"the iterator ran out after {self._next} batches; pass a DataLoader or "
                    "another iterable that can be read again"
                )
            self._open(self._pass + 1, self._next, None)
            self._place["starts"][self._pass : self._pass + 1] = [self._next]
            batch = self._pull()
        if batch is _END and self.has_state:
            # It stays at its end until it is told otherwise.
            self._open(self._pass, self._next, self._origin)
            batch = self._pull()
        if batch is _END:
            raise ValueError(EMPTY)
        self._next += 1
        return batch

    def _nearest_start(self, number: int) -> tuple[int, int, Any]:
        if not self.has_state:
            return *self.locate(0 if self.is_one_shot else number), None
        marks = [mark for mark in self._place["marks"] if mark[1] <= number]
        return marks[-1] if marks else (0, self._place["starts"][0], self._origin)

    def _seek(self, number: int) -> None:
        start = self._nearest_start(number)
        is_on_the_way = start[1] <= self._next <= number and not self._must_load
        if self._iterator is None or not (is_on_the_way or self.is_one_shot):
            self._open(*start)
        self._must_load = False
        while self._next < number:
            self._read()

    def _read_and_mark(self) -> Any:
        if not self.has_state or time.monotonic() < self._mark_at or self._peeked:
            return self._read()
        began = time.thread_time()
        mark = (self._pass, self._next, self._read_state())
        self._mark_at = time.monotonic() + _MARK_SPACING * (time.thread_time() - began)
        if not self._place["marks"]:
            _packing.check_loadable(mark[2], "the loader's state_dict")
        batch = self._read()
        # After a pass's last batch, a state may say that it has ended or that it has not begun.
        if self._pass == mark[0]:
            earlier = [each for each in self._place["marks"] if each[1] < mark[1]]
            self._place["marks"] = [*earlier[-1:], mark]
        return batch

    def take(self, first: int, count: int, step_first: int) -> list[Any]:
        """`step_first` is the first batch that any worker reads in this step. Marks are made there,
        so that they serve all."""
        if self._last[0] != first or len(self._last[1]) < count:
            self._seek(step_first if self._next <= step_first or first < self._next else first)
            batches: list[Any] = []
            while len(batches) < count:
                batch = self._read_and_mark() if self._next == step_first else self._read()
                batches += [batch] if self._next > first else []
            self._last = (first, batches)
        return [_copy_containers(batch) for batch in self._last[1][:count]]

    def peek(self) -> Any:
        """Its very first batch, read anew."""
        self._open(0, self._place["starts"][0], self._origin)
        self._peeked, self._must_load = [self._read()], False
        self._next -= 1
        return self._peeked[0]

    def close(self) -> None:
        self._iterator, self._last = None, (-1, [])
