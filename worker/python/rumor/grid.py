"""The process grid: named axes over the ranks, row-major with the last axis fastest."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

from rumor import _abi


class PipelineView(NamedTuple):
    """A rank as a pipeline sees it. An axis that the grid lacks has size 1 and index 0."""

    stage: int
    stages: int
    replica: int
    replicas: int
    shard: int
    shards: int
    is_first_stage: bool
    is_last_stage: bool


def _names(names: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(names))(*map(_abi.text, names))


def _pairs(values: Mapping[str, int]) -> tuple[Any, Any, int]:
    numbers = [_abi.count(value, axis) for axis, value in values.items()]
    return _names(list(values)), (c_uint32 * len(numbers))(*numbers), len(numbers)


def _read_dims(handle: c_void_p) -> dict[str, int]:
    count = _abi.function("grid_axis_count")(handle)
    names = [_abi.function("grid_axis_name")(handle, position) for position in range(count)]
    return {name.decode(): _abi.function("grid_axis_size")(handle, name) for name in names}


class Grid:
    """`Grid({"pipe": 2, "data": 4})`. A rank or an index that is out of range is a rumor.Error."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self._handle = c_void_p()
        _abi.call("grid_create", *_pairs(dims), byref(self._handle))
        weakref.finalize(self, _abi.function("grid_destroy"), self._handle)

    @classmethod
    def pipe_data(cls, workers: int) -> "Grid":
        """Deal the prime factors of `workers` to `pipe` and `data` in turn."""
        handle = c_void_p()
        _abi.call("grid_create_pipe_data", _abi.count(workers, "workers"), byref(handle))
        try:
            return cls._copy(handle)
        finally:
            _abi.function("grid_destroy")(handle)

    @classmethod
    def _copy(cls, handle: c_void_p) -> "Grid":
        return cls(_read_dims(handle))

    @property
    def dims(self) -> dict[str, int]:
        return _read_dims(self._handle)

    def __len__(self) -> int:
        return int(_abi.function("grid_rank_count")(self._handle))

    def __repr__(self) -> str:
        return f"Grid({self.dims})"

    def __reduce__(self) -> tuple[type["Grid"], tuple[dict[str, int]]]:
        return type(self), (self.dims,)

    def size(self, axis: str) -> int:
        """0 for an unknown axis."""
        return self.dims.get(axis, 0)

    def coord(self, rank: int) -> dict[str, int]:
        axes = self.dims
        indices = (c_uint32 * len(axes))()
        _abi.call("grid_coord", self._handle, _abi.count(rank, "rank"), indices)
        return dict(zip(axes, indices, strict=True))

    def rank(self, /, **indices: int) -> int:
        """Every axis must be named."""
        rank = c_uint32()
        _abi.call("grid_rank", self._handle, *_pairs(indices), byref(rank))
        return rank.value

    def filter(self, /, **indices: int) -> list[int]:
        """The ascending ranks with the given index on each named axis."""
        return self._ranks("grid_filter", *_pairs(indices))

    def slice(self, axis: str, index: int) -> list[int]:
        return self.filter(**{axis: index})

    def groups(self, axis: str) -> list[list[int]]:
        """The lists of ranks that differ only on `axis`. Empty for an unknown axis."""
        ranks = self._ranks("grid_groups", _abi.text(axis))
        size = self.size(axis) or 1
        return [ranks[start : start + size] for start in range(0, len(ranks), size)]

    def label(
        self, rank: int, omit: Sequence[str] = ("data", "pipe"), inner: str = "_", outer: str = "-"
    ) -> str:
        """A name such as "model_01"."""
        options = _abi.LabelOptions(
            omit=_names(omit), omit_count=len(omit), inner=_abi.text(inner), outer=_abi.text(outer)
        )
        query = (self._handle, _abi.count(rank, "rank"), byref(options))
        size = c_size_t()
        _abi.call("grid_label", *query, None, 0, byref(size))
        label = ctypes.create_string_buffer(size.value)
        _abi.call("grid_label", *query, label, size, byref(size))
        return label.value.decode()

    def pipeline_view(self, rank: int) -> PipelineView:
        view = _abi.PipelineView()
        _abi.call("grid_pipeline_view", self._handle, _abi.count(rank, "rank"), byref(view))
        return PipelineView(
            *(view.stage, view.stages, view.replica, view.replicas, view.shard, view.shards),
            bool(view.is_first_stage),
            bool(view.is_last_stage),
        )

    def replica_ranks(self, rank: int) -> list[int]:
        """The ranks that hold one copy of the model together with `rank`."""
        return self._ranks("grid_replica_ranks", _abi.count(rank, "rank"))

    def stage_rank(self, rank: int, stage: int, /, **indices: int) -> int:
        """The rank that stands where `rank` does, but at `stage` and at the given indices."""
        found = c_uint32()
        place = (_abi.count(rank, "rank"), _abi.count(stage, "stage"))
        _abi.call("grid_stage_rank", self._handle, *place, *_pairs(indices), byref(found))
        return found.value

    def _ranks(self, name: str, *query: Any) -> list[int]:
        count = c_uint32()
        _abi.call(name, self._handle, *query, None, 0, byref(count))
        ranks = (c_uint32 * count.value)()
        _abi.call(name, self._handle, *query, ranks, count, byref(count))
        return list(ranks)
