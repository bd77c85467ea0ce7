"""An epoch's hooks, which a worker calls only for the epochs that it trains in."""

import copy
import dataclasses
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from rumor.lightning._framework import Trainer
from rumor.lightning._position import Position
from rumor.lightning._state import TrainerState
from rumor.torch.optimizer import group_options, set_group_options


class Epochs:
    """Hooks are written for epochs with batches: many would fail on an empty list of outputs."""

    def __init__(self, trainer: Trainer, state: TrainerState) -> None:
        self._trainer = trainer
        self._state = state
        self._schedulers: list[Any] = [each.scheduler for each in trainer.lr_scheduler_configs]
        self._open: int | None = None

    def begin(self, position: Position) -> None:
        if self._open is None:
            self._open = position.epoch
            position.show(self._trainer, begun=False)
            self._trainer.fit_loop.on_advance_start()

    def end(self, position: Position) -> bool:
        """Also one that has passed without this worker. Says whether the hooks were called."""
        if self._open is None:
            for index in self._state.stepped_by_epoch:
                self._schedulers[index].step()
            return False
        before = self._counts()
        self._call_end(position)
        self._state.stepped_by_epoch = [
            index for index, count in self._counts().items() if count != before[index]
        ]
        return True

    def end_outdated(self, position: Position) -> None:
        """After a heal into another epoch, whose schedulers have had this one's end."""
        if self._open is None or self._open == position.epoch:
            return
        before = copy.deepcopy(
            [(s.state_dict(), group_options(s.optimizer)) for s in self._schedulers]
        )
        self._call_end(dataclasses.replace(position, epoch=self._open))
        for scheduler, (state, options) in zip(self._schedulers, before, strict=True):
            scheduler.load_state_dict(state)
            set_group_options(scheduler.optimizer, options)

    def end_if_open(self, position: Position) -> bool:
        return self._open is not None and self.end(position)

    def _counts(self) -> dict[int, Any]:
        return {
            index: getattr(each.scheduler, "last_epoch", None)
            for index, each in enumerate(self._trainer.lr_scheduler_configs)
            if not isinstance(each.scheduler, ReduceLROnPlateau)
        }

    def _call_end(self, position: Position) -> None:
        self._open = None
        position.show(self._trainer)
        self._trainer.fit_loop.on_advance_end()
