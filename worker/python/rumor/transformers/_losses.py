"""The training loss as a Trainer logs it: a mean over steps, and over who shared them."""

import torch

import rumor.torch as rt
from rumor.errors import Interrupted


def shared_mean(run: rt.Run, values: torch.Tensor) -> torch.Tensor:
    """Over the replicas that share this step's gradients."""
    sums = values.to(torch.float32, copy=True)
    try:
        ranks = run.allreduce(sums.view(-1), None)
    except Interrupted:
        # This step will not be taken.
        return values
    return sums / ranks


class Losses:
    """Each tally is a sum and a count. Steps that this worker did not take are in neither."""

    def __init__(self, device: torch.device) -> None:
        self._unlogged = torch.zeros(2, device=device)
        self._logged = torch.zeros(2, device=device)
        self._with_this_step = self._unlogged

    def note(self, loss: torch.Tensor, pooled_in: rt.Run | None) -> None:
        """Before the update."""
        tally = self._unlogged + torch.stack([loss, torch.ones_like(loss)])
        self._with_this_step = shared_mean(pooled_in, tally) if pooled_in else tally

    def count_step(self) -> None:
        self._unlogged = self._with_this_step

    def take_unlogged(self) -> float | None:
        total, count = self._unlogged.tolist()
        self._logged += self._unlogged
        self._unlogged = torch.zeros_like(self._unlogged)
        return total / count if count else None

    def mean(self) -> float:
        total, count = (self._logged + self._unlogged).tolist()
        return total / count if count else 0.0
