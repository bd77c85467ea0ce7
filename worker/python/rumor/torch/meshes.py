"""The device mesh over which FSDP shards a replica."""

from typing import TYPE_CHECKING

from rumor.torch._replica import axis_group, host_group
from rumor.torch._shards import Sharding
from rumor.torch.run import device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def mesh() -> "DeviceMesh":
    """This replica's ranks along the grid's `model` axis, for `fully_shard(module, mesh=...)`.

    It waits for those ranks. Outside a job, or without that axis, it has this one alone.
    """
    from torch.distributed.device_mesh import DeviceMesh

    kind = device().type
    group = axis_group("model")
    if not Sharding.replica_mesh or Sharding.replica_mesh.get_group() is not group:
        Sharding.replica_mesh = DeviceMesh.from_group(group, kind, mesh_dim_names=("model",))
        Sharding.host_group = host_group("model")
    return Sharding.replica_mesh
