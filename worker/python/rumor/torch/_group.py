"""torch.distributed's collectives over the live workers. Each is complete when it returns."""

import ctypes
import hashlib
import inspect
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed.distributed_c10d import _tensor_to_object

from rumor.errors import Interrupted
from rumor.torch._meetings import Circle, Parts, Reduction, describe, on_host, too_late

_NOTHING = torch.empty(0, dtype=torch.uint8)
# The storage of tensors whose broadcast a replacement has missed. Its heal must fill them.
_missed_broadcasts: dict[int, str] = {}
# Those that have joined. What they got from the job is newer than the result of a missed call.
_healed_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def note_healed(objects: list[Any]) -> None:
    """What is about to join. It must hold all tensors whose broadcast was missed."""
    _healed_modules.clear()
    _healed_modules.update(each for each in objects if isinstance(each, nn.Module))
    healed = _healed_storages() if _missed_broadcasts else set()
    missed = [name for storage, name in _missed_broadcasts.items() if storage not in healed]
    _missed_broadcasts.clear()
    if missed:
        raise too_late(missed[0])


def _healed_storages() -> set[int]:
    return {
        _storage_of(tensor)
        for module in _healed_modules
        for tensor in (*module.parameters(), *module.buffers())
        if tensor.layout == torch.strided
    }


def _is_healed(tensor: Tensor) -> bool:
    return _storage_of(tensor) in _healed_storages()


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _object_broadcast() -> dict[str, Any] | None:
    """The variables of the broadcast_object_list that this call is part of."""
    frame, code = inspect.currentframe(), inspect.unwrap(dist.broadcast_object_list).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else None


def _done(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _fill(tensor: Tensor, flat: Tensor) -> None:
    tensor.detach().copy_(flat.view(tensor.shape))


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8) if flat.numel() else _NOTHING


def _check_room(operation: str, output: Tensor, dtype: torch.dtype, count: int) -> None:
    if output.dtype != dtype or output.numel() != count:
        raise ValueError(
            f"{operation} needs {count} values of {dtype} where it has "
            f"{output.numel()} of {output.dtype}"
        )


class Group(dist.ProcessGroup):
    def __init__(self, circle: Circle) -> None:
        super().__init__(circle.ranks.index(circle.rank), len(circle.ranks))
        self._circle = circle
        self._name = ""
        self._description = ""
        self._unchanged: set[tuple[str, int]] = set()
        # The last collective, if it gathered one integer from each rank, and where they went.
        self._sizes: tuple[Parts, list[Tensor]] | None = None
        # Of the objects that the others once got from this rank, between the two calls for them.
        self._old_sizes: list[int] | None = None

    def getBackendName(self) -> str:
        return "rumor"

    # PyTorch keeps these in a group's backends, and this one has none.

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def barrier(self, opts: Any = None) -> dist.Work:
        self._circle.meet("barrier", _NOTHING)
        return _done([])

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        for tensor in tensors:
            _fill(tensor, self._circle.reduce("all_reduce", tensor, _op_of(opts), _is_healed))
        return _done(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        operation = f"reduce to {opts.rootRank}"
        result = self._circle.reduce(operation, tensors[0], opts.reduceOp, _is_healed)
        if opts.rootRank == self.rank():
            _fill(tensors[0], result)
        return _done(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        source = self._circle.ranks[opts.rootRank]
        sizes, self._old_sizes = self._old_sizes, None
        if sizes:
            self._take_old_objects(sizes)
        else:
            for tensor in tensors:
                self._broadcast(tensor, source)
        return _done(tensors)

    def _take_old_objects(self, sizes: list[int]) -> None:
        """PyTorch leaves a source's objects alone. A replacement has made its own, such as a seed,
        and needs those that the others have."""
        packed, call = torch.zeros(sum(sizes), dtype=torch.uint8), _object_broadcast()
        assert call
        self._broadcast(packed, self._circle.rank)
        options = {name: call[name] for name in call.keys() & {"weights_only"}}
        call["object_list"][:] = [
            _tensor_to_object(part, len(part), self, **options)
            for part in torch.split(packed, sizes)
        ]

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        flat = on_host(tensor)
        name = describe("broadcast", flat)
        parts = self._circle.meet(name, flat, source=source)
        if parts.is_old and _is_healed(tensor):
            return
        if source in parts.of:
            if torch.equal(_bytes(flat), _bytes(parts.of[source])):
                self._unchanged.add((name, source))
            else:
                self._unchanged.discard((name, source))
                _fill(tensor, parts.of[source])
            was_own = parts.was_missed and parts.is_before_training and source == self._circle.rank
            if was_own and tensor.dtype == torch.int64 and _object_broadcast():
                self._old_sizes = tensor.tolist()
        elif parts.was_missed and parts.is_before_training:
            # Only a heal that is yet to come can make up for it.
            if _healed_modules or not tensor.is_floating_point():
                raise too_late(name)
            _missed_broadcasts[_storage_of(tensor)] = name
        elif parts.was_missed:
            # A step that only warms up may run on anything but made-up sizes and indices.
            is_harmless = parts.is_warming_up and tensor.dtype != torch.int64
            is_harmless |= (name, source) in self._unchanged
            if source != self._circle.rank and not is_harmless:
                raise _lost_source(name, source)
        elif not self._all_agree(name, flat, (name, source) in self._unchanged):
            raise _lost_source(name, source)

    def _all_agree(self, name: str, flat: Tensor, was_unchanged: bool) -> bool:
        """Whether a broadcast that has lost its source would have changed nothing, to judge by the
        last one. So it is with a flag that is seldom set, and with weights that are equal."""
        digest = hashlib.sha256(
            (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
        ).digest()
        vote = torch.tensor([was_unchanged, *digest], dtype=torch.uint8)
        votes = self._circle.gather(f"{name} without its source", vote).of.values()
        return was_unchanged and all(torch.equal(vote, other) for other in votes)

    def _gather(self, operation: str, outputs: list[Tensor], given: Tensor, target: int) -> None:
        flat = on_host(given)
        for output in outputs:
            _check_room(operation, output, flat.dtype, flat.numel())
        sizes, self._sizes = self._sizes, None
        if sizes and flat.dtype == torch.uint8:
            flat = self._pad_object(sizes[0], flat)
        parts = self._circle.gather(describe(operation, flat), flat, target)
        if sizes and outputs and flat.dtype == torch.uint8:
            self._match_sizes(*sizes, parts, flat.numel())
        for rank, output in zip(self._circle.ranks, outputs, strict=False):
            _fill(output, parts.stand_in(rank)[: output.numel()])
        if outputs and flat.dtype == torch.int64 and flat.numel() == 1:
            self._sizes = (parts, outputs)

    def _pad_object(self, sizes: Parts, flat: Tensor) -> Tensor:
        """PyTorch pads to the longest in this group, and a rank that a resize has added is not."""
        lacking = max(map(int, sizes.of.values())) - flat.numel()
        if lacking and flat.numel() == max(int(sizes.stand_in(r)) for r in self._circle.ranks):
            return torch.cat([flat, flat.new_zeros(lacking)])
        return flat

    def _match_sizes(self, sizes: Parts, outputs: list[Tensor], data: Parts, longest: int) -> None:
        """PyTorch gathers objects in two calls, their sizes and then their bytes. A rank that
        misses either must have the same stand-in in both."""
        both = sizes.of.keys() & data.of.keys()
        if not both or longest != max(int(size) for size in sizes.of.values()):
            return
        sizes.of = {rank: sizes.of[rank] for rank in both}
        data.of = {rank: data.of[rank] for rank in both}
        for rank, output in zip(self._circle.ranks, outputs, strict=True):
            _fill(output, sizes.stand_in(rank))

    def _check_count(self, operation: str, tensors: list[Tensor]) -> None:
        if len(tensors) != self.size():
            raise ValueError(f"{operation} needs {self.size()} tensors, not {len(tensors)}")

    def allgather(  # type: ignore[override]
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for slots, given in zip(outputs, inputs, strict=True):
            self._check_count("all_gather", slots)
            if len({slot.numel() for slot in slots}) == 1:
                self._gather("all_gather", slots, given, -1)
            else:
                self._gather_uneven(slots, given)
        return _done(outputs)

    def _gather_uneven(self, slots: list[Tensor], given: Tensor) -> None:
        _check_room("all_gather", slots[self.rank()], given.dtype, given.numel())
        padded = torch.zeros(max(slot.numel() for slot in slots), dtype=given.dtype)
        padded[: given.numel()] = on_host(given)
        parts = self._circle.gather(describe("all_gather", padded), padded)
        for rank, slot in zip(self._circle.ranks, slots, strict=True):
            _fill(slot, parts.stand_in(rank)[: slot.numel()])

    def _gather_into(self, operation: str, output: Tensor, given: Tensor, target: int) -> None:
        _check_room(operation, output, given.dtype, given.numel() * self.size())
        dense = output.detach().contiguous()
        self._gather(operation, list(dense.view(self.size(), given.numel())), given, target)
        if not output.is_contiguous():
            output.detach().copy_(dense)

    def all_gather_single(self, output: Tensor, given: Tensor, opts: Any = None) -> dist.Work:
        self._gather_into("all_gather", output, given, -1)
        return _done([output])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for output, given in zip(outputs, inputs, strict=True):
            self._gather_into("all_gather", output, given, -1)
        return _done(outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        slots = outputs[0] if opts.rootRank == self.rank() else []
        if opts.rootRank == self.rank():
            self._check_count("gather", slots)
        self._gather("gather", slots, inputs[0], self._circle.ranks[opts.rootRank])
        return _done(outputs)

    def gather_single(self, output: Tensor, given: Tensor, opts: Any) -> dist.Work:  # type: ignore[override]
        target = self._circle.ranks[opts.rootRank]
        if opts.rootRank == self.rank():
            self._gather_into("gather", output, given, target)
        else:
            self._gather("gather", [], given, target)
        return _done([output])

    def _join(self, operation: str, slices: list[Tensor], like: Tensor) -> Tensor:
        self._check_count(operation, slices)
        for one in slices:
            _check_room(operation, one, like.dtype, like.numel())
        return torch.cat([on_host(one) for one in slices])

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:  # type: ignore[override]
        circle, output = self._circle, outputs[0]
        source = circle.ranks[opts.rootRank]
        if source == circle.rank:
            flat = self._join("scatter", inputs[0], output)
        else:
            flat = torch.empty(output.numel() * self.size(), dtype=output.dtype)
        name = describe("scatter", output)
        parts = circle.meet(name, flat, source=source, owners=circle.ranks)
        if source in parts.of:
            _fill(output, parts.of[source])
        elif parts.was_missed and parts.is_before_training:
            raise too_late(name)
        elif source == circle.rank:
            _fill(output, on_host(inputs[0][self.rank()]))
        elif not parts.is_warming_up:
            raise _lost_source(name, source)
        return _done(outputs)

    def reduce_scatter_single(self, output: Tensor, given: Tensor, opts: Any = None) -> dist.Work:
        _check_room("reduce_scatter", given, output.dtype, output.numel() * self.size())
        reduction = Reduction(_op_of(opts), given.dtype, self.size())
        name = f"{describe('reduce_scatter', given)} by {reduction.name}"
        parts = self._circle.gather(name, reduction.prepare(given), owners=self._circle.ranks)
        _fill(output, reduction(list(parts.of.values())))
        return _done([output])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        for output, given in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, given, opts)
        return _done(outputs)

    def reduce_scatter(  # type: ignore[override]
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        for output, slices in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, self._join("reduce_scatter", slices, output), opts)
        return _done(outputs)

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise NotImplementedError(
            "the rumor process group has no send, recv or all_to_all, since nothing could stand in "
            "for a lost rank's data. Use all_gather, or within a replica rt.mesh().get_group()"
        )

    send = recv = recv_anysource = alltoall = alltoall_base = all_to_all_single = _refuse

    allreduce_coalesced = allreduce
    # Their names in older releases of PyTorch.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]


def _op_of(opts: Any) -> dist.ReduceOp:
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _lost_source(name: str, source: int) -> Interrupted:
    return Interrupted(
        f"rank {source}, the source of this {name}, is lost or was elsewhere, and nothing can "
        "stand in for its data. all_reduce and all_gather go on without any one rank",
        "interrupted",
    )


def absent_ranks() -> tuple[int, ...]:
    """The ranks that took no part in this worker's last call to torch.distributed."""
    return Circle.absent
