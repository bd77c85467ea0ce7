"""Refusing DistributedDataParallel, whose work Rumor does. Importing this watches for it."""

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rumor._worker import is_in_job
from rumor.errors import Error


def _refusal() -> Error:
    return Error(
        "the model is wrapped in DistributedDataParallel, whose work Rumor does; remove that "
        "wrapper, and train with the model itself after rt.join(model, optimizer). For other calls "
        'to torch.distributed, use init_process_group("rumor")',
        "precondition",
    )


def refuse_ddp(model: nn.Module) -> None:
    if any(isinstance(each, DistributedDataParallel) for each in model.modules()):
        raise _refusal()


def _watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
    """DDP takes its module before its first collective."""
    if isinstance(parent, DistributedDataParallel) and (
        is_in_job() or (dist.is_initialized() and dist.get_backend() == "rumor")
    ):
        raise _refusal()


register_module_module_registration_hook(_watch)
