"""Counting a step, which this worker may not have taken: what it moves, and what falls due."""

from rumor.lightning._framework import Trainer
from rumor.lightning._position import Position, add_duty
from rumor.lightning._state import TrainerState
from rumor.torch._schedules import has_ended


def count_step(trainer: Trainer, state: TrainerState, updates: int) -> None:
    position = state.position
    position.job_step += 1
    position.steps += 1
    position.steps_in_epoch += 1
    position.global_step += updates
    _step_schedulers(trainer, "step", position.steps_in_epoch * trainer.accumulate_grad_batches)
    validates = _has_passed_interval(trainer, position) and validates_in(trainer, position.epoch)
    intervals = (getattr(each, "_every_n_train_steps", 0) for each in trainer.checkpoint_callbacks)
    if validates or any(each and position.global_step % each == 0 for each in intervals):
        add_duty(state.duties, position, validates)
    if position.steps_in_epoch == position.epoch_length:
        count_epoch(trainer, state)


def count_epoch(trainer: Trainer, state: TrainerState) -> None:
    position = state.position
    position.epoch_has_ended = True
    _step_schedulers(trainer, "epoch", position.epoch + 1)
    is_due = isinstance(interval := _batch_interval(trainer), float) and interval == 1
    validates = is_due and validates_in(trainer, position.epoch)
    add_duty(state.duties, position, validates, ends_epoch=True)


def validates_in(trainer: Trainer, epoch: int) -> bool:
    return trainer.enable_validation and (epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0


def _batch_interval(trainer: Trainer) -> int | float:
    """Between validations: a number of batches, a share of an epoch, or 0 if the clock decides."""
    return trainer.val_check_interval if trainer._val_check_time_interval is None else 0


def _has_passed_interval(trainer: Trainer, position: Position) -> bool:
    every, accumulated = _batch_interval(trainer), trainer.accumulate_grad_batches
    if isinstance(every, float):
        every = position.epoch_length and max(int(position.epoch_length * accumulated * every), 1)
    steps = position.steps_in_epoch if trainer.check_val_every_n_epoch else position.steps
    return bool(every) and steps * accumulated // every > (steps - 1) * accumulated // every


def _step_schedulers(trainer: Trainer, interval: str, count: int) -> None:
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
        is_due = config.interval == interval and count % config.frequency == 0
        # One that was saved late, after a jump, is a few steps ahead.
        if is_due and not config.reduce_on_plateau and not has_ended(config.scheduler):
            module.lr_scheduler_step(config.scheduler, None)
