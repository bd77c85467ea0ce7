"""Dealing one loader's batches out among the readers.

The batches are numbered through all passes, and a step's numbers follow from the job's position. So
what travels with the job's state, a track's *place*, changes only with the script or with a stream.
"""

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rumor.errors import Error
from rumor.torch import _packing
from rumor.torch._division import Division, digest
from rumor.torch._kept import OWN_PREFIX, Kept
from rumor.torch._samplers import batch_source, is_distributed, is_divided, number_batches
from rumor.torch._seeding import mix_seed, seeded
from rumor.torch._streams import Stream, loader_options
from rumor.torch.batches import Batches, Order, Position

# How often a reader gives the job the state of a stream that is its own, and the room for all.
_SHARING_SECONDS = 30
_SHARED_BYTES = 512 << 10
# Of a map-style loader's first batch, to tell its samples from what is drawn at random.
_READINGS = 3


@dataclass
class Context:
    order: Order
    kept: Kept
    position: Callable[[], Position]
    # The loop's step, which the position has left behind once the optimizer has stepped.
    step: Callable[[], int]
    # Whether another reader is training now.
    has_company: Callable[[], bool]


@dataclass
class Options:
    name: str
    # The batches that a reader takes in a step.
    count: int
    sharded: bool | None
    skip: int
    # The step with which a track that is new to the job begins.
    first_step: int


def _length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


class Track:
    # Of a pass, in batches.
    length: int | None

    def __init__(self, context: Context, options: Options, batch: int | None) -> None:
        self._context = context
        self._options = options
        self._seed = mix_seed(context.order.seed, options.name)
        self.batch = batch
        # Whether the script has divided the loader, if that is known without reading it.
        self._said_divided = options.sharded
        self._place: dict[str, Any] = {}
        self._division: Division | None = None

    @property
    def is_divided(self) -> bool:
        """By the script, so that each reader takes all of its own loader's batches."""
        return bool(self._place["is_divided"])

    def width(self, position: Position) -> int:
        """How many of the loader's batches a step uses up."""
        readers = 1 if self.is_divided else position.replicas * position.shards
        return readers * self._options.count

    def step_first(self, position: Position) -> int:
        place = self._place
        passed = position.step - place["step"]
        if not self.is_divided:
            passed = (position.batches - place["batches"]) * place["shards"]
        return max(int(place["first"] + passed * place["count"]), 0)

    def _own_first(self, position: Position) -> int:
        reader = 0 if self.is_divided else position.reader
        return self.step_first(position) + reader * self._options.count

    def _anchor(self, position: Position, first: int) -> None:
        self._place.update(step=position.step, batches=position.batches, first=first)
        self._place.update(shards=position.shards, count=self._options.count, batch=self.batch)

    def follow(self, position: Position) -> None:
        """Take up the job's place, which a heal or a resume has replaced."""
        order, options = self._context.order, self._options
        place = order.places.setdefault(options.name, self._place)
        if place is self._place and place:
            return
        self._place = place
        if not place:
            place["is_divided"] = self._said_divided
            self._anchor(position.at(min(options.first_step, position.step)), options.skip)
        resumed = self._resumed(position)
        first, earlier_batch = self.step_first(resumed), place["batch"]
        if self._said_divided not in (None, place["is_divided"]):
            place["is_divided"] = self._said_divided
            self._anchor(resumed, self._change_division(first))
        elif earlier_batch != self.batch and earlier_batch and self.batch:
            self._anchor(resumed, self._change_batch(first, earlier_batch, self.batch))
        elif (place["shards"], place["count"]) != (position.shards, options.count):
            self._anchor(resumed, first)
        self._adopt(position)

    def _offer(self, position: Position, own: int, *is_telling: Callable[[], bool]) -> bool | None:
        """Whether the readers' first batches differ, if that is known by now."""
        context, name = self._context, self._options.name
        start = context.order.first_step
        self._division = Division(context.kept, name, start, position.reader, own, *is_telling)
        return self._division.wait() if context.has_company() else None

    def _resumed(self, position: Position) -> Position:
        order = self._context.order
        return position._replace(step=order.first_step, batches=order.first_batches)

    def _change_division(self, first: int) -> int:
        """Where to go on, when the earlier run's loader was divided and this one is not, or the
        other way round."""
        raise NotImplementedError

    def _change_batch(self, first: int, earlier: int, batch: int) -> int:
        """The number of the batch that goes on where batch `first` of the earlier size would."""
        raise NotImplementedError

    def _adopt(self, position: Position) -> None:
        raise NotImplementedError

    def locate(self, number: int) -> tuple[int, int]:
        """The pass that a batch is in, and the number of its first."""
        raise NotImplementedError

    def take(self, position: Position) -> list[Any]:
        raise NotImplementedError

    def rest(self, for_good: bool) -> None:
        """End the loader's processes, unless that would lose a stream's position."""
        raise NotImplementedError


class _Indices:
    def __init__(self, draw: Callable[[], Iterator[Any]]) -> None:
        self._draw = draw

    def __iter__(self) -> Iterator[Any]:
        return self._draw()


def _reading(loader: DataLoader[Any], indices: Any, **changes: Any) -> DataLoader[Any]:
    """A copy of the loader that reads these batches."""
    sampling: dict[str, Any] = {"batch_sampler": indices}
    if loader.batch_sampler is None:
        sampling = {"sampler": indices, "batch_size": None}
    return DataLoader(loader.dataset, **sampling, **loader_options(loader) | changes)


class _MapTrack(Track):
    """Each reader loads only its own batches, through a copy of the loader."""

    def __init__(self, context: Context, options: Options, loader: DataLoader[Any]) -> None:
        source = batch_source(loader)
        super().__init__(context, options, getattr(source, "batch_size", None))
        self.length = _length_of(source)
        self._drops_last = getattr(source, "drop_last", True)
        position = context.position()
        readers = position.replicas * position.shards
        ahead = loader.num_workers * (loader.prefetch_factor or 0) + 2 * options.count
        self._number = functools.partial(number_batches, source, reach=ahead * readers)
        self._passes, self._order_seed = self._number(self._seed), self._seed
        self._loader = _reading(loader, _Indices(self._draw), generator=loader.generator)
        self._earlier_place = copy.deepcopy(context.order.places.get(options.name, {}))
        self._is_found_divided = False
        if options.sharded is None:
            self._said_divided = self._find_division(loader, position)
        self.rest(False)

    def _find_division(self, loader: DataLoader[Any], position: Position) -> bool | None:
        """None leaves it to the job's place."""
        is_alone = position.replicas * position.shards == 1
        if (said := said_by_sampler(loader)) or is_alone or is_distributed(loader):
            return bool(said)
        if self._earlier_place and position.step > self._context.order.first_step:
            return None
        # In a process of its own if the script reads in any, since a data set may open its files
        # at the first read, and then must not be forked.
        batches = [self._passes.indices(0)] * _READINGS
        with seeded(self._seed):
            readings = list(_reading(loader, batches, num_workers=min(loader.num_workers, 1)))
        return self._settle(self._offer(position, digest(*readings)))

    def _settle(self, is_divided: bool | None) -> bool | None:
        if is_divided is not None:
            self._division, self._is_found_divided = None, is_divided
        return is_divided

    def follow(self, position: Position) -> None:
        if self._division and (found := self._settle(self._division.look())) is not None:
            # From where the readers began who knew it at once.
            self._context.order.places[self._options.name] = self._earlier_place
            self._said_divided, self._place = found, {}
            self.rest(False)
        super().follow(position)

    def _adopt(self, position: Position) -> None:
        place = self._place
        place["length"] = self.length
        if self._said_divided is not None:
            place["has_own_order"] = self._is_found_divided
        # Copies of one data set can differ too, as in their paths. They must not be read in step.
        seed = mix_seed(self._seed, position.reader) if place.get("has_own_order") else self._seed
        if seed != self._order_seed:
            self._passes, self._order_seed = self._number(seed), seed

    def _change_division(self, first: int) -> int:
        self._place.pop("trim", None)
        earlier = self._place.get("length")
        return int(first * self.length // earlier) if self.length and earlier else 0

    def _change_batch(self, first: int, earlier: int, batch: int) -> int:
        if not self.length or not self._place.get("length"):
            return -(-first * earlier // batch)
        passes, done = divmod(first, self._place["length"])
        trimmed, left_out = self._place.get("trim", (-1, 0))
        whole, rest = divmod(done * earlier + (left_out if trimmed == first else 0), batch)
        first = passes * self.length + min(whole + bool(rest and self._drops_last), self.length)
        # The batch in which the earlier run ended is read only from there on.
        self._place["trim"] = (first, 0 if self._drops_last else rest)
        return int(first)

    def _draw(self) -> Iterator[Any]:
        position = self._context.position()
        trimmed, left_out = self._place.get("trim", (-1, 0))
        for step in itertools.count(position.step):
            first = self._own_first(position.at(step))
            for number in range(first, first + self._options.count):
                indices = self._passes.indices(number)
                yield indices[left_out:] if number == trimmed and left_out else indices

    def locate(self, number: int) -> tuple[int, int]:
        return self._passes.locate(number)

    def take(self, position: Position) -> list[Any]:
        return self._batches.at(position, self._options.count)

    def rest(self, for_good: bool) -> None:
        self._batches: Batches[Any] = Batches(self._loader)


class _StreamTrack(Track):
    """Unless the script has divided it, each reader reads the whole stream and keeps its own
    batches. So any worker's state serves any other, at any size of the job."""

    def __init__(self, context: Context, options: Options, loader: Iterable[Any]) -> None:
        batch = getattr(loader, "batch_size", None)
        super().__init__(context, options, batch if isinstance(batch, int) else None)
        self.length = _length_of(loader)
        self._stream = Stream(loader, self._seed)
        self._adopted: dict[str, Any] = {}
        self._share_at = time.monotonic() + _SHARING_SECONDS

    def _note_name(self, position: Position) -> str:
        readers = position.replicas * position.shards
        return f"{OWN_PREFIX}{self._options.name}/{position.reader} of {readers}"

    def _adopt(self, position: Position) -> None:
        place, context = self._place, self._context
        if self.is_divided and place.get("reader") != position.reader:
            self._take_own_marks(position)
        self._stream.adopt(place)
        self._adopted = place
        is_alone = position.replicas * position.shards == 1
        if place.get("was_alone") and not is_alone and position.step == context.order.first_step:
            # One reader's stream is whole, also where the script divides it among several.
            place["is_divided"] = self._said_divided
        if place["is_divided"] is None and is_alone:
            place.update(is_divided=False, was_alone=True)
        elif place["is_divided"] is None and not self._division:
            stream, own = self._stream, digest(self._stream.peek())

            def is_repeatable() -> bool:
                return stream.is_one_shot or digest(stream.peek()) == own

            self._settle(self._offer(position, own, is_repeatable))

    def _take_own_marks(self, position: Position) -> None:
        """In place of those that came with another reader's state."""
        place = self._place
        own = self._adopted or self._context.kept.get(self._note_name(position), {})
        place.update(reader=position.reader, starts=place.get("starts", [0])[:1], marks=[])
        if own and own["batch"] == self.batch:
            place.update(starts=own["starts"], marks=own["marks"])

    def _settle(self, is_divided: bool | None) -> None:
        if is_divided is None:
            return
        position = self._context.position()
        self._place.update(is_divided=is_divided, reader=position.reader)
        if self._place.pop("was_alone", False) and is_divided:
            self._anchor(self._resumed(position), self._change_division(0))
            self._stream.adopt(self._place)

    def _change_division(self, first: int) -> int:
        """It is another stream, which the marks do not fit."""
        self._place.update(starts=[0], marks=[])
        return 0

    def _change_batch(self, first: int, earlier: int, batch: int) -> int:
        def renumber(number: int) -> int:
            return first + (number - first) * earlier // batch

        place = self._place
        place["starts"] = [renumber(start) for start in place.get("starts", [0])]
        place["marks"] = [(at, renumber(n), state) for at, n, state in place.get("marks", [])]
        return first

    def _share_marks(self, position: Position) -> None:
        readers = position.replicas * position.shards
        self._share_at = time.monotonic() + _SHARING_SECONDS * max(readers / 32, 1)
        own = {name: self._place[name] for name in ("batch", "starts", "marks")}
        packed = bytes(_packing.pack(own | {"marks": own["marks"][-1:]}))
        if len(packed) * readers <= _SHARED_BYTES:
            # Without it a replacement reads further, and gets to the same batch.
            with contextlib.suppress(Error):
                self._context.kept.put(self._note_name(position), packed)

    def locate(self, number: int) -> tuple[int, int]:
        return self._stream.locate(number)

    def take(self, position: Position) -> list[Any]:
        if self._place["is_divided"] is None and self._division:
            self._settle(self._division.look())
        first = self._own_first(position)
        batches = self._stream.take(first, self._options.count, self.step_first(position))
        if self.is_divided and time.monotonic() >= self._share_at:
            self._share_marks(position)
        return batches

    def rest(self, for_good: bool) -> None:
        if for_good:
            self._stream.close()


def is_map_style(loader: object) -> bool:
    """A subclass that iterates in its own way can only be read as a stream."""
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader).__iter__.__module__.startswith(("torch.utils.data.", "torchdata."))
    )


def said_by_sampler(loader: Any) -> bool | None:
    """For `sharded`, in a framework whose own launcher would deal out any map-style data set."""
    return is_divided(batch_source(loader)) if is_map_style(loader) else None


def make_track(context: Context, options: Options, loader: Any) -> Track:
    track = (_MapTrack if is_map_style(loader) else _StreamTrack)(context, options, loader)
    track.follow(context.position())
    return track
