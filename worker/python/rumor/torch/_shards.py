"""Tensors that FSDP has split by rows over the ranks of a replica."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import nn

from rumor.errors import Error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Rows(NamedTuple):
    """A rank's part of a tensor."""

    first: int
    end: int
    total: int


def is_sharded(value: Any) -> bool:
    # Importing it takes a second, and without it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def spans_ranks(tensor: Any) -> bool:
    return is_sharded(tensor) and tensor.device_mesh.size() > 1


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank has of it."""
    return getattr(tensor, "_local_tensor", tensor)


def own_rows(mesh: "DeviceMesh", total: int) -> Rows:
    """As torch.chunk deals them, so the last ranks may get none."""
    most = -(-total // mesh.size())
    first = min(mesh.get_local_rank() * most, total)
    return Rows(first, min(first + most, total), total)


def rows_of(tensor: Any, name: str) -> Rows | None:
    """None if this rank has all of it."""
    if not is_sharded(tensor):
        return None
    from torch.distributed.tensor import Replicate, Shard

    if tuple(tensor.placements) == (Replicate(),):
        return None
    if tuple(tensor.placements) != (Shard(0),):
        raise Error(
            f"{name} is placed as {tensor.placements}, and Rumor holds only tensors that are split "
            "by rows; call fully_shard(module, mesh=rt.mesh()) without a shard_placement_fn or "
            "tensor parallelism"
        )
    return own_rows(tensor.device_mesh, tensor.shape[0])


def distribute(values: torch.Tensor, mesh: "DeviceMesh", total_rows: int | None) -> torch.Tensor:
    """A DTensor of this rank's rows, or without `total_rows` of what every rank has whole."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if total_rows is None:
        return DTensor.from_local(values, mesh, [Replicate()])
    whole = torch.empty(total_rows, *values.shape[1:], device="meta")
    return DTensor.from_local(values, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def fsdp_modules(models: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = (module for model in models for module in model.modules())
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


class Sharding:
    """How the models of a job are split over a replica. Without FSDP there is one shard."""

    # What rt.mesh() has made: the mesh, and a group of its ranks on the host for Muster alone.
    replica_mesh: ClassVar["DeviceMesh | None"] = None
    host_group: ClassVar["ProcessGroup | None"] = None

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._modules = fsdp_modules(models)
        self.mesh = self.replica_mesh if self._modules else None
        self.shard = self.mesh.get_local_rank() if self.mesh else 0
        self.shards = self.mesh.size() if self.mesh else 1
        # Of the parameters, whole.
        self.shapes: set[torch.Size] = set()
        self.reshard()

    def reshard(self) -> None:
        """A forward pass without a backward one leaves whole copies in the parameters' places."""
        for module in self._modules:
            module.reshard()

    def admit(self, name: str, parameter: Any) -> None:
        if parameter.is_meta:
            raise Error(
                f"'{name}' is on the meta device; before joining, call "
                "model.to_empty(device=rt.device()) and initialize or load the weights"
            )
        if is_sharded(parameter):
            mesh = parameter.device_mesh
            if not self.mesh or mesh.ndim > 1 or mesh.get_group() is not self.mesh.get_group():
                raise Error(
                    f"'{name}' is a DTensor that was not sharded over this replica; use "
                    "fully_shard(module, mesh=rt.mesh())"
                )
            self.shapes.add(parameter.shape)
        elif self.shards > 1 and parameter.requires_grad:
            raise Error(
                f"'{name}' is trained but not sharded, so each rank of a replica would have its "
                "own; call fully_shard on the whole model too, and leave it out of ignored_params"
            )
