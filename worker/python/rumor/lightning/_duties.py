"""Validating, saving and deciding to stop, which the first worker does for all."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import rumor.torch as rt
from rumor.lightning import _loggers
from rumor.lightning._edits import Edits
from rumor.lightning._framework import Trainer, replaced
from rumor.lightning._position import Duty, Position
from rumor.lightning._results import MONITORS, Results
from rumor.lightning._seat import Seat

_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 10.0


class Duties:
    def __init__(self, trainer: Trainer, seat: Seat, results: Results, run: rt.Run) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._seat = seat
        self._results = results
        self._run = run
        self._monitors = [each for each in trainer.callbacks if isinstance(each, MONITORS)]
        self._monitors_may_act = False
        self._is_concluding = False
        self.may_have_been_away = False
        self._ended_step = 0
        self._outdated: list[Any] = []
        self._last_batch: tuple[Any, ...] = (None, None)

    @contextlib.contextmanager
    def holding_monitors(self) -> Iterator[None]:
        """ModelCheckpoint and EarlyStopping act only within a duty."""
        with contextlib.ExitStack() as stack:
            for monitor in self._monitors:
                for name in _HOOKS:
                    held = functools.partial(self._held, name, getattr(monitor, name))
                    stack.enter_context(replaced(monitor, name, held))
            strategy, metrics = self._trainer.strategy, self._results.metrics
            stack.enter_context(replaced(strategy, "remove_checkpoint", self._outdated.append))
            stack.enter_context(replaced(metrics, "may_lag", True))
            yield

    def _publish(self) -> None:
        """Until then, a worker that takes over would still know the outdated files as the best."""
        self.may_have_been_away = True
        self._results.publish(self._run)
        while self._outdated:
            self._trainer.strategy.checkpoint_io.remove_checkpoint(self._outdated.pop())

    def _held(self, name: str, hook: Callable[..., None], *args: Any) -> None:
        if self._monitors_may_act and self.follow_first():
            hook(*args)
        elif name == "on_train_batch_end":
            self._last_batch = args[2:4]

    @contextlib.contextmanager
    def _monitoring(self) -> Iterator[None]:
        self._monitors_may_act, self._results.metrics.may_lag = True, False
        try:
            yield
        finally:
            self._monitors_may_act, self._results.metrics.may_lag = False, True

    def conclude(self) -> None:
        """The job's leader does the last duties, since it scores the final model."""
        self._is_concluding = True
        self.follow_first()
        self._results.refresh(self._run)

    def end_training(self) -> None:
        with self._monitoring():
            for monitor in self._monitors:
                monitor.on_train_end(self._trainer, self._trainer.lightning_module)
        self._publish()

    def follow_leader(self) -> None:
        """Once the job has ended."""
        self._is_concluding = False
        self.follow_first()

    def follow_first(self) -> bool:
        self._seat.worker.look()
        is_first = self._is_concluding or self._run.is_first
        if is_first != self._seat.is_first:
            if is_first:
                _loggers.take_over(self._trainer)
                self._results.refresh(self._run)
            else:
                self.flush_loggers()
                self._outdated.clear()
            self._seat.set_first(is_first)
        return is_first

    def flush_loggers(self) -> None:
        for logger in self._trainer.loggers:
            logger.save()

    def drop_done(self, duties: list[Duty]) -> None:
        duties[:] = [duty for duty in duties if duty.order > self._results.done]

    def pause_if_ahead(self, duties: list[Duty]) -> None:
        """A worker that is away must not be left ever more to do. It needs the others' steps to
        come back, so they slow down and do not stop."""
        if len(duties) > 1 and self._run.live < self._seat.info.workers:
            self._results.refresh(self._run)
            self.drop_done(duties)
            if (behind := len(duties) - 2) >= 0:
                time.sleep(min(_FIRST_PAUSE_SECONDS * 4 ** min(behind, 8), _LONGEST_PAUSE_SECONDS))

    def are_due_by_clock(self, at: Position) -> bool:
        trainer = self._trainer
        interval = trainer._val_check_time_interval
        return (
            interval is not None
            and at.job_step > self._results.done[0]
            and self._loop._should_check_val_epoch()
            and time.monotonic() - trainer._last_val_time >= interval
        )

    def end_step(self, at: Position) -> None:
        """Of a step with no duty. A checkpoint may be due by the clock, or a rate be cut."""
        if at.job_step <= self._ended_step:
            return
        checkpoints = self._trainer.checkpoint_callbacks
        before = [getattr(each, "_last_global_step_saved", 0) for each in checkpoints]
        self._end_batch(at)
        self._loop._update_learning_rates("step", update_plateau_schedulers=True)
        after = [getattr(each, "_last_global_step_saved", 0) for each in checkpoints]
        if before != after or self._results.plateaus.has_news:
            self._publish()

    def _end_batch(self, at: Position) -> None:
        trainer = self._trainer
        self._ended_step = max(self._ended_step, at.job_step)
        at.show(trainer)
        with self._monitoring():
            for monitor in self._monitors:
                outputs, batch = self._last_batch
                monitor.on_train_batch_end(
                    trainer, trainer.lightning_module, outputs, batch, self._loop.batch_idx
                )

    def perform(self, duty: Duty, end_epoch: Callable[[], bool] | None = None) -> None:
        """In Lightning's order. `end_epoch` calls the hooks that every worker calls."""
        trainer = self._trainer
        self.may_have_been_away = True
        self._end_batch(duty.at)
        edits = Edits(trainer.lightning_module)
        # The checkpoint must hold the very model that was scored.
        with self._run.averaged() if duty.validates else contextlib.nullcontext():
            if duty.validates:
                self._validate()
            self._loop._update_learning_rates("step", update_plateau_schedulers=True)
            with edits.watching() if end_epoch and duty.validates else contextlib.nullcontext():
                has_called_hooks = end_epoch is not None and end_epoch()
            if duty.ends_epoch:
                self._judge_epoch(duty.at, has_called_hooks)
            # Or else the worker that has taken over does it again.
            if self.follow_first():
                self._results.done = duty.order
                self._results.has_stopped = trainer.should_stop and not self._is_concluding
                self._publish()
        edits.repeat()

    def _validate(self) -> None:
        trainer, connector = self._trainer, self._trainer._logger_connector
        trainer.validating = True
        # Loggers count from 0, and a validation belongs to the step before it.
        self._loop._batches_that_stepped -= 1
        first_iteration = connector._first_loop_iter
        trainer.lightning_module.on_validation_model_zero_grad()
        with self._monitoring(), self._results.watching_callbacks():
            self._loop.val_loop.run()
        trainer.training = True
        connector._first_loop_iter = first_iteration
        self._loop._batches_that_stepped += 1

    def _judge_epoch(self, at: Position, has_called_hooks: bool) -> None:
        trainer = self._trainer
        at.show(trainer, processed=True)

        def can_judge(judge: object) -> bool:
            """Without the hooks, a metric that is missing is no mistake of the script's."""
            name = getattr(judge, "monitor", None)
            return has_called_hooks or not name or name in trainer.callback_metrics

        with self._monitoring():
            for monitor in filter(can_judge, self._monitors):
                monitor.on_train_epoch_end(trainer, trainer.lightning_module)
        if at.epoch_has_ended and all(map(can_judge, trainer.lr_scheduler_configs)):
            self._loop._update_learning_rates("epoch", update_plateau_schedulers=True)
