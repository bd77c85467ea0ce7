"""Weights that an epoch's last hooks edit while the first worker holds the mean model.

Every worker calls those hooks, so the edits must outlast the block that puts its own weights back.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


class Edits:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._edited: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _marks(self) -> list[tuple[int, float]]:
        """An edit through `.data` raises no version, and a copy to compare with would be large."""
        weights = list(self._module.parameters())
        sums = [each.detach().sum(dtype=torch.float32) for each in weights]
        return list(
            zip((each._version for each in weights), torch.stack(sums).tolist(), strict=True)
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._marks()
        yield
        marks = zip(self._module.parameters(), before, self._marks(), strict=False)
        self._edited = [(each, each.detach().clone()) for each, old, new in marks if old != new]

    @torch.no_grad()
    def repeat(self) -> None:
        for weights, values in self._edited:
            weights.copy_(values)
