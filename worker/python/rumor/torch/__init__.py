"""Rumor in a PyTorch training script: fused optimizers, gossip and recovery."""

from rumor.torch import _backend, _threads  # noqa: F401
from rumor.torch._group import absent_ranks
from rumor.torch.batches import Sampler
from rumor.torch.conversion import convert
from rumor.torch.fused import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lamb, RMSprop
from rumor.torch.loaders import Shard
from rumor.torch.loops import steps
from rumor.torch.meshes import mesh
from rumor.torch.optimizer import Optimizer
from rumor.torch.run import Run, device, join
from rumor.torch.wrapped import wrap

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Optimizer",
    "RMSprop",
    "Run",
    "Sampler",
    "Shard",
    "absent_ranks",
    "convert",
    "device",
    "join",
    "mesh",
    "steps",
    "wrap",
]

_threads.give_to_torch()
