"""Where the training is, and the counters in which Lightning keeps that."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rumor.lightning._framework import Trainer


@dataclass
class Position:
    """Between two steps. A step is `accumulate_grad_batches` batches on each worker."""

    # The job's next step. The job counts from 0 also after a `ckpt_path`.
    job_step: int = 0
    steps: int = 0
    # Under manual optimization Lightning counts the step of every optimizer.
    global_step: int = 0
    epoch: int = 0
    steps_in_epoch: int = 0
    # 0 for a stream, whose end is found only when it comes.
    epoch_length: int = 0
    epoch_has_ended: bool = False

    @classmethod
    def of(cls, trainer: Trainer) -> "Position":
        """Where a checkpoint has put the trainer."""
        epochs: Any = trainer.fit_loop.epoch_progress.current
        batches = trainer.fit_loop.epoch_loop.batch_progress
        accumulated = trainer.accumulate_grad_batches
        is_automatic = trainer.lightning_module.automatic_optimization
        steps = trainer.global_step if is_automatic else batches.total.ready
        position = cls(steps=steps, global_step=trainer.global_step, epoch=epochs.processed)
        if epochs.ready > epochs.processed:
            position.epoch += batches.is_last_batch
            if not batches.is_last_batch:
                position.steps_in_epoch = batches.current.ready // accumulated
        return position

    def resize_epoch(self, length: int) -> None:
        """With more or fewer workers, the same share of the epoch is done."""
        if self.epoch_length and length:
            self.steps_in_epoch = self.steps_in_epoch * length // self.epoch_length
        if length:
            last = length if self.epoch_has_ended else length - 1
            self.steps_in_epoch = min(self.steps_in_epoch, last)
        self.epoch_length = length

    def begin_next_epoch(self) -> None:
        self.epoch, self.steps_in_epoch, self.epoch_has_ended = self.epoch + 1, 0, False

    def updates_in_step(self, trainer: Trainer) -> float:
        """By how much a step raises global_step, on average."""
        return self.global_step / self.steps if self.global_step else len(trainer.optimizers)

    def steps_left(self, trainer: Trainer) -> float:
        """Under manual optimization, an estimate."""
        left = math.inf
        if trainer.max_steps != -1:
            left = math.ceil((trainer.max_steps - self.global_step) / self.updates_in_step(trainer))
        if trainer.max_epochs not in (None, -1):
            epochs = (trainer.max_epochs or 0) - self.epoch
            if epochs - self.epoch_has_ended <= 0:
                return 0
            if self.epoch_length:
                left = min(left, epochs * self.epoch_length - self.steps_in_epoch)
        return max(left, 0)

    def show(self, trainer: Trainer, *, begun: bool = True, processed: bool = False) -> None:
        """Set the trainer's counters. The flags say which of the epoch's hooks have been called."""
        loop, accumulated = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        epochs = trainer.fit_loop.epoch_progress
        for tracker in (epochs.total, epochs.current):
            started = self.epoch + begun
            vars(tracker).update(ready=started, started=started, completed=self.epoch)
            vars(tracker).update(processed=self.epoch + processed)
        _set(loop.batch_progress.total, self.steps * accumulated)
        _set(loop.batch_progress.current, self.steps_in_epoch * accumulated)
        loop.batch_progress.is_last_batch = self.epoch_has_ended
        loop._batches_that_stepped = self.steps
        if trainer.lightning_module.automatic_optimization:
            _set(loop.automatic_optimization.optim_progress.optimizer.step.total, self.global_step)
        else:
            _set(loop.manual_optimization.optim_step_progress.total, self.global_step)


def _set(tracker: Any, count: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), count))


@dataclass
class Duty:
    """What one worker must do for all at a position. Every worker lists it until it is done."""

    at: Position
    validates: bool = False
    ends_epoch: bool = False

    @property
    def order(self) -> tuple[int, int, bool]:
        return self.at.job_step, self.at.epoch, self.ends_epoch

    def is_at(self, position: Position) -> bool:
        return (self.at.job_step, self.at.epoch) == (position.job_step, position.epoch)


def add_duty(duties: list[Duty], at: Position, validates: bool, ends_epoch: bool = False) -> None:
    if duties and duties[-1].is_at(at):
        earlier = duties.pop()
        validates, ends_epoch = validates or earlier.validates, ends_epoch or earlier.ends_epoch
    duties.append(Duty(replace(at), validates, ends_epoch))
