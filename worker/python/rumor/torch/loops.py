"""A whole run as one `for` loop."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rumor.torch.run import join


def steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    total: int,
    loader: Iterable[Any],
    *,
    state: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Iterator[tuple[int, Any]]:
    """`join`, then `run.steps(total, loader)`, and `run.finish()` after the last step.

    A `break` leaves the job unfinished, as an exception does. To stop early, use `join`.
    """
    with join(model, optimizer, state=state, seed=seed) as run:
        yield from run.steps(total, loader)
