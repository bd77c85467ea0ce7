"""Noticing a script that moves its weights itself, as weight decay by hand does.

The outer momentum of `stream` lengthens every change. An optimizer's updates are shortened to make
up for that, and a script's own cannot be.
"""

import torch

from rumor.torch._shards import local

_SAMPLED_ELEMENTS = 1024
# A clamp or a mask moves fewer, and takes back what the momentum adds.
_LEAST_SHARE = 0.9
# Loading other weights once is no habit.
_STEPS_IN_A_ROW = 2


class EditWatch:
    """Compares some values between the library's calls, since an edit through `.data` leaves no
    other trace. Reading them waits for a GPU, so it does that in ever fewer steps."""

    def __init__(self, updated: list[torch.Tensor]) -> None:
        self._largest = max(updated, key=torch.numel, default=None)
        self._left: torch.Tensor | None = None
        self._edited_steps: set[int] = set()

    def _sample(self) -> torch.Tensor:
        assert self._largest is not None
        flat = local(self._largest).detach().reshape(-1)
        return flat[:: len(flat) // _SAMPLED_ELEMENTS | 1].to("cpu", copy=True)

    def after_call(self, steps_begun: int) -> None:
        is_watched = any((steps_begun - back).bit_count() == 1 for back in range(_STEPS_IN_A_ROW))
        self._left = self._sample() if is_watched and self._largest is not None else None

    def has_found_habit(self, steps_begun: int) -> bool:
        """Before a call. True at most once."""
        left, self._left = self._left, None
        if left is None or not (movable := left.isfinite() & (left != 0)).any():
            return False
        if (self._sample() != left)[movable].float().mean() >= _LEAST_SHARE:
            self._edited_steps.add(steps_begun)
        if any(steps_begun - back not in self._edited_steps for back in range(_STEPS_IN_A_ROW)):
            return False
        self._largest = None
        return True
