"""Schedulers that a script steps itself about once in an epoch, at a moment that a worker can miss.

Whoever ends an epoch with one further on than the job knows says so, and the others follow.
"""

import rumor.torch as rt
from rumor.torch._schedules import Schedules

_NOTE = "lightning's schedulers"


class ManualSchedules:
    def __init__(self, run: rt.Run, schedules: Schedules) -> None:
        self._run = run
        self._schedules = schedules

    def end_epoch(self, epoch: int) -> None:
        self.catch_up(epoch + 1)
        self._schedules.accept_moves()
        _, known = self._run.kept(_NOTE, (0, {}))
        own = self._schedules.seldom_stepped()
        if any(count > known.get(name, 0) for name, count in own.items()):
            self._run.keep(_NOTE, (epoch, own))

    def catch_up(self, epoch: int) -> None:
        ended, known = self._run.kept(_NOTE, (0, {}))
        own = self._schedules.seldom_stepped() if ended < epoch else {}
        if owed := {name: known[name] - at for name, at in own.items() if known.get(name, 0) > at}:
            self._schedules.replay(owed)
            self._schedules.accept_moves()
