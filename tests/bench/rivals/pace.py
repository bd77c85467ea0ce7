"""Pads a step by sleeping, as if each rank had a device of its own."""

import functools
import time

from torch import Tensor, nn

_FORWARD_SHARE = 1 / 3


class Pace:
    """The forward pass takes a third of the time. The backward pass spends the rest on each matrix
    by its size, so gradients come one by one and the early ones can be sent meanwhile."""

    def __init__(self, model: nn.Module, seconds: float) -> None:
        self._seconds = seconds
        self._began = self._share = 0.0
        if not seconds:
            return
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(lambda *_: self._spend(_FORWARD_SHARE))
        matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        each = (1 - _FORWARD_SHARE) / sum(matrix.numel() for matrix in matrices)
        for matrix in matrices:
            matrix.register_hook(functools.partial(self._spend, each * matrix.numel()))

    def _begin(self, *_: object) -> None:
        self._began, self._share = time.monotonic(), 0.0

    def _spend(self, share: float, _gradient: Tensor | None = None) -> None:
        self._share += share
        if (left := self._began + self._share * self._seconds - time.monotonic()) > 0:
            time.sleep(left)
