"""Shuffling a stream of Hugging Face's `datasets` so that its state says exactly where it is.

Its own `shuffle` leaves the buffer out of the state. A worker that loaded one would lose samples,
and read the rest in another order than its peers. This shuffles one bufferful after another.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy
import pyarrow
from datasets.iterable_dataset import BufferShuffledExamplesIterable


class _Blocks(BufferShuffledExamplesIterable):  # type: ignore[misc]
    _state_dict: dict[str, Any]

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        # The source's state before a block, the block's number, and how much of it was given.
        self._state_dict = {"source": None, "block": 0, "given": 0}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._init_state_dict().update(copy.deepcopy(state_dict))
        return self._state_dict

    def _rewind(self) -> dict[str, Any]:
        state = self._state_dict or self._init_state_dict()
        if state["source"] is None:
            self.ex_iterable._init_state_dict()
        else:
            self.ex_iterable.load_state_dict(state["source"])
        return state

    def _order(self, state: dict[str, Any], count: int) -> Any:
        seed = copy.deepcopy(self.generator).integers(1 << 63)
        return numpy.random.default_rng([seed, state["block"]]).permutation(count)

    def _end_block(self, state: dict[str, Any]) -> None:
        state.update(source=self.ex_iterable.state_dict(), block=state["block"] + 1, given=0)

    def __iter__(self) -> Iterator[Any]:
        state = self._rewind()
        examples = iter(self.ex_iterable)
        while block := list(itertools.islice(examples, self.buffer_size)):
            for place in self._order(state, len(block))[state["given"] :]:
                state["given"] += 1
                yield block[place]
            self._end_block(state)

    def _iter_arrow(self) -> Iterator[Any]:
        state = self._rewind()
        tables = iter(self.ex_iterable.iter_arrow())
        while True:
            block: list[Any] = []
            rows = 0
            while rows < self.buffer_size and (pair := next(tables, None)):
                block.append(pair)
                rows += len(pair[1])
            if not block:
                return
            table = pyarrow.concat_tables(table for _, table in block)
            table = table.take(self._order(state, rows))
            self._end_block(state)
            yield block[-1][0], table

    def shift_rngs(self, *arguments: Any) -> "_Blocks":
        return _in_blocks(super().shift_rngs(*arguments))

    def shuffle_data_sources(self, *arguments: Any, **options: Any) -> "_Blocks":
        return _in_blocks(super().shuffle_data_sources(*arguments, **options))

    def shard_data_sources(self, *arguments: Any, **options: Any) -> "_Blocks":
        return _in_blocks(super().shard_data_sources(*arguments, **options))


def _in_blocks(shuffle: BufferShuffledExamplesIterable) -> _Blocks:
    return _Blocks(shuffle.ex_iterable, shuffle.buffer_size, shuffle.generator)


def _convert(stage: Any) -> Any:
    stage = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _convert(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = [_convert(source) for source in stage.ex_iterables]
    return _in_blocks(stage) if type(stage) is BufferShuffledExamplesIterable else stage


def with_whole_state(dataset: Any) -> Any:
    dataset = copy.copy(dataset)
    dataset._ex_iterable = _convert(dataset._ex_iterable)
    dataset._prepare_ex_iterable_for_iteration()
    return dataset
