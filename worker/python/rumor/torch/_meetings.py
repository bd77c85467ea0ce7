"""Tensors through a world's meetings, and what stands in for a rank that is absent."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from ctypes import c_char
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rumor._world import Call, World
from rumor.errors import Error

_logger = logging.getLogger("rumor")
# Above this, each rank reduces one slice, which takes more round trips and fewer bytes.
_SLICED_BYTES = 256 << 10
# Long enough for one worker to download or prepare a data set.
_FRAMEWORK_SECONDS = 24 * 3600
_Fold = Callable[[Tensor, Tensor], Tensor]
_FOLDS: dict[str, _Fold] = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass
class Parts:
    """What a meeting brought: flat tensors on the host, by global rank."""

    ranks: list[int]
    of: dict[int, Tensor]
    was_missed: bool = False
    is_before_training: bool = False
    is_warming_up: bool = False

    @property
    def is_old(self) -> bool:
        """The others had it while this worker was not yet training."""
        return self.was_missed and (self.is_before_training or self.is_warming_up)

    def stand_in(self, rank: int) -> Tensor:
        """The rank's own part, or else that of the next one that has any."""
        if rank in self.of:
            return self.of[rank]
        return self.of[min(self.of, key=lambda other: (other < rank, other))]


def on_host(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise TypeError("the rumor process group takes dense tensors; call to_dense() first")
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)


def describe(operation: str, tensor: Tensor) -> str:
    return f"{operation} of {str(tensor.dtype).removeprefix('torch.')}[{tensor.numel()}]"


class Reduction:
    """The same bits on all ranks, since all fold the same parts in the order of their ranks."""

    def __init__(self, op: ReduceOp, dtype: torch.dtype, size: int) -> None:
        self.name: str = op.op.name.lower()
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        if (
            self.name not in _FOLDS
            or (self.name in ("band", "bor", "bxor") and not is_whole)
            or (self.name in ("min", "max") and dtype.is_complex)
        ):
            raise TypeError(f"ReduceOp.{op.op.name} is not defined for {dtype}")
        state: Any = op.__getstate__()
        self._factor = state[1] if self.name == "premul_sum" else None
        self._dtype = dtype
        self._size = size
        self._wide = torch.int64 if is_whole else dtype if dtype.itemsize >= 4 else torch.float32

    def prepare(self, tensor: Tensor) -> Tensor:
        flat = on_host(tensor)
        if self._factor is None:
            return flat
        return (flat * torch.as_tensor(self._factor).cpu()).to(flat.dtype)

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        total = functools.reduce(_FOLDS[self.name], (part.to(self._wide) for part in parts))
        count = len(parts)
        if self.name == "avg" and self._wide == torch.int64:
            total = total.div(count, rounding_mode="trunc")
        elif self.name == "avg":
            total = total / count
        elif self.name.endswith("sum") and count != self._size:
            # Scripts divide by the world's size, so each absent rank counts as the others' mean.
            if self._wide == torch.int64:
                rest = (total % count * self._size + count // 2) // count
                total = total // count * self._size + rest
            else:
                total = total / count * self._size
        return total.to(self._dtype)


class Circle:
    """The ranks of one process group. Without a world it is this one alone."""

    # Of the last collective in any group.
    absent: tuple[int, ...] = ()

    def __init__(
        self, world: World | None, rank: int, ranks: list[int], is_all: bool, timeout_seconds: float
    ) -> None:
        self.rank = rank
        self.ranks = ranks
        self._world = world if is_all or len(ranks) > 1 else None
        self._call = Call("", timeout_seconds, () if is_all else sorted(ranks))
        self._has_warned = False

    @classmethod
    def of_job(cls, world: World) -> "Circle":
        """For a framework's own meetings. They sum nothing, so an absent rank changes no result."""
        info = world.worker.info
        circle = cls(world, info.rank, list(range(info.workers)), True, _FRAMEWORK_SECONDS)
        circle._has_warned = True
        return circle

    def meet(
        self,
        name: str,
        flat: Tensor,
        *,
        source: int = -1,
        target: int = -1,
        owners: Sequence[int] = (),
    ) -> Parts:
        if not self._world:
            return Parts([self.rank], {self.rank: flat.clone()})
        call = dataclasses.replace(
            self._call, name=name, source=source, target=target, owners=owners
        )
        attendance = self._world.meet(call, flat.data_ptr(), flat.nbytes)
        ranks = attendance.ranks[: attendance.count]
        of = {}
        for rank, address in zip(ranks, attendance.parts[: attendance.count], strict=True):
            if address:
                memory: Any = (c_char * (flat.nbytes // max(len(owners), 1))).from_address(address)
                memory.owner = attendance
                of[rank] = torch.frombuffer(memory, dtype=flat.dtype)
            elif flat.numel() == 0:
                of[rank] = flat
        flags = (attendance.was_missed, attendance.is_before_training, attendance.is_warming_up)
        parts = Parts(ranks, of, *map(bool, flags))
        self._note_absent(name, parts)
        return parts

    def _note_absent(self, name: str, parts: Parts) -> None:
        Circle.absent = tuple(sorted(set(self.ranks) - set(parts.ranks)))
        if Circle.absent and not parts.was_missed and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "rumor: %s went on without ranks %s, for which the others stand in",
                name,
                list(Circle.absent),
            )

    def gather(
        self, name: str, flat: Tensor, target: int = -1, owners: Sequence[int] = ()
    ) -> Parts:
        """With at least one part, unless this rank is not to get any."""
        parts = self.meet(name, flat, target=target, owners=owners)
        if not parts.was_missed or target not in (-1, self.rank):
            return parts
        if parts.is_before_training and (not parts.of or parts.ranks == [self.rank] != self.ranks):
            raise too_late(name)
        if not parts.of:
            own = (
                flat.view(len(owners), -1)[owners.index(self.rank)] if self.rank in owners else flat
            )
            parts.of[self.rank] = own.clone()
        return parts

    def reduce(
        self, operation: str, tensor: Tensor, op: ReduceOp, is_healed: Callable[[Tensor], bool]
    ) -> Tensor:
        reduction = Reduction(op, tensor.dtype, len(self.ranks))
        flat = reduction.prepare(tensor)
        name = f"{describe(operation, flat)} by {reduction.name}"
        if flat.nbytes > _SLICED_BYTES and self._world:
            return self._reduce_in_slices(name, flat, reduction)
        parts = self.gather(name, flat)
        return reduction([flat] if parts.is_old and is_healed(tensor) else list(parts.of.values()))

    def _reduce_in_slices(self, name: str, flat: Tensor, reduction: Reduction) -> Tensor:
        owners = self.gather(name, flat[:0]).ranks
        while True:
            padding = -flat.numel() % len(owners)
            padded = torch.cat([flat, flat.new_zeros(padding)]) if padding else flat
            given = self.meet(name, padded, owners=owners)
            width = padded.numel() // len(owners)
            own = reduction(list(given.of.values())) if given.of else flat.new_zeros(width)
            del padded, given.of
            slices = self.meet(name, own)
            if slices.was_missed and slices.is_before_training:
                raise too_late(name)
            if slices.was_missed:
                return reduction([flat])
            if given.ranks == owners and slices.of.keys() >= set(owners):
                return torch.cat([slices.of[owner] for owner in owners])[: flat.numel()]
            owners = slices.ranks


def too_late(name: str) -> Error:
    return Error(
        f"the other workers have long passed this {name}, and its result was not kept for a "
        "worker that comes later. Let each worker compute such data, or read it from a file",
        "precondition",
    )
