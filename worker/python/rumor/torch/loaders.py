"""A script's own loader, sharded among the workers and kept at the job's step: `run.shard`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic

from torch.utils.data import DataLoader

from rumor.torch._tracks import Context, Options, Track, make_track
from rumor.torch.batches import Batch, Position


def _take_apart(loader: Any) -> tuple[list[Any], Callable[[tuple[Any, ...]], Any]]:
    """Its loaders, and how their batches make one."""
    if isinstance(loader, Mapping):
        keys = list(loader)
        return list(loader.values()), lambda batches: dict(zip(keys, batches, strict=True))
    if type(loader) in (list, tuple) and loader and isinstance(loader[0], DataLoader):
        return list(loader), type(loader)
    return [loader], lambda batches: batches[0]


class Shard(Generic[Batch]):
    """This worker's batches. The loader's are dealt out in order, pass after pass, so none is
    padded or left out, and a step can have the last of one pass and the first of the next."""

    def __init__(
        self,
        context: Context,
        options: Options,
        loader: Any,
        as_list: bool,
        guard: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._position = context.position
        self._step = context.step
        self._name = options.name
        self._count = options.count
        self._as_list = as_list
        self._guard = guard
        loaders, self._join = _take_apart(loader)
        names = [f"{options.name}/{i}" if i else options.name for i in range(len(loaders))]
        self._tracks = [
            make_track(context, dataclasses.replace(options, name=name), each)
            for name, each in zip(names, loaders, strict=True)
        ]

    def _follow(self) -> tuple[Position, Track]:
        """Of several loaders, the longest says what a pass is."""
        position = self._position()
        for track in self._tracks:
            track.follow(position)
        return position, max(self._tracks, key=lambda track: track.length or 0)

    def take(self) -> Batch:
        """The batch for the current step, or the list of its micro-batches."""
        return self._guard(self._take)  # type: ignore[no-any-return]

    def _take(self) -> Any:
        position, _ = self._follow()
        taken = zip(*(track.take(position) for track in self._tracks), strict=True)
        batches = [self._join(each) for each in taken]
        return batches if self._as_list else batches[0]

    @property
    def steps_per_pass(self) -> int | None:
        """Rounded up, at the job's present size. None for a loader without a length."""
        position, track = self._follow()
        return None if track.length is None else -(-track.length // track.width(position))

    def steps_for(self, passes: float) -> int:
        """The total of steps with which so many passes are complete, unless the job is resized."""
        position, track = self._follow()
        if track.length is None:
            raise ValueError("the loader has no length, so give the number of steps")
        left = math.ceil(passes * track.length) - track.step_first(position)
        return max(position.step + -(-left // track.width(position)), 0)

    @property
    def place(self) -> tuple[int, int]:
        """The pass in which the current step begins, and how many steps began in it before. For a
        stream, ask after the step's batch is taken."""
        position, track = self._follow()
        first = track.step_first(position.at(self._step()))
        number, start = track.locate(first)
        return number, (first - start) // track.width(position)

    @property
    def passes(self) -> float:
        """How many were read before the current step: whole ones, for a loader without a length."""
        position, track = self._follow()
        first = track.step_first(position.at(self._step()))
        return first / track.length if track.length else track.locate(first)[0]

    @property
    def _samples(self) -> int:
        """Of a worker in a step, or 0."""
        return (self._tracks[0].batch or 0) * self._count

    @property
    def _is_dealt(self) -> bool:
        return not all(track.is_divided for track in self._tracks)

    def _rest(self, for_good: bool = False) -> None:
        for track in self._tracks:
            track.rest(for_good)
