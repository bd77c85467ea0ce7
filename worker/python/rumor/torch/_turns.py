"""Things that one worker does for the job: `run.every` and `run.turn`."""

import collections
import os
from ctypes import byref, c_uint32
from types import FrameType

from rumor import _abi
from rumor._worker import Worker
from rumor.torch.batches import Order


class Turns:
    def __init__(self, worker: Worker | None, order: Order) -> None:
        self._worker = worker
        self._order = order
        # The last turn of each name that was taken here.
        self._taken: dict[str, int] = {}
        self._calls: collections.Counter[str] = collections.Counter()
        self._counted_in = -1

    def name_call(self, caller: FrameType, steps_begun: int, rhythm: tuple[int, int]) -> str:
        """The same on every machine. A line that is reached twice in a step, as in a helper or a
        callback with two instances, is two uses."""
        if steps_begun != self._counted_in:
            self._counted_in = steps_begun
            self._calls.clear()
        file = ascii(os.path.basename(caller.f_code.co_filename))[-128:]
        site = f"{file}:{caller.f_lineno} {rhythm}"
        self._calls[site] += 1
        return f"{site} {self._calls[site]}"

    def take(self, name: str, due: int, step: int) -> bool:
        # What fell due before a resume was the earlier run's.
        if not max(self._order.first_step, self._taken.get(name, -1) + 1) <= due <= step:
            return False
        is_taken = c_uint32(1)
        if self._worker:
            self._worker.call("worker_take_turn", _abi.text(name), due, byref(is_taken))
        if is_taken:
            self._taken[name] = due
        return bool(is_taken)
