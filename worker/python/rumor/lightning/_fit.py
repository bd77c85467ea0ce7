"""`trainer.fit` in a job. Lightning runs each batch, validation and hook, and this says when.

The job's step numbers jump and repeat. So before each step the position is walked up to the job's,
which moves the schedulers, ends epochs and lists duties, whether or not this worker took the steps.
"""

import functools
import math
import signal
from collections.abc import Callable, Mapping
from typing import Any

import torch

import rumor.torch as rt
from rumor import _figures
from rumor.lightning._counting import count_epoch, count_step, validates_in
from rumor.lightning._data import Data, Fetcher
from rumor.lightning._duties import Duties
from rumor.lightning._epochs import Epochs
from rumor.lightning._framework import Trainer, replaced
from rumor.lightning._manual_schedules import ManualSchedules
from rumor.lightning._plateaus import Plateaus
from rumor.lightning._position import Position, add_duty
from rumor.lightning._refusals import refuse
from rumor.lightning._results import Results
from rumor.lightning._seat import Seat
from rumor.lightning._state import TrainerState, name_state

# For the job's result.
_SCORES = {"loss": ("val_loss", "val/loss"), "accuracy": ("val_acc", "val_accuracy", "val/acc")}


def fit(trainer: Trainer, seat: Seat, seed: int, default_folders: list[Any]) -> None:
    """In place of the fit loop's `run`."""
    loop = trainer.fit_loop
    loop.setup_data()
    if loop._combined_loader is None or loop.max_batches == 0:
        raise refuse("A Trainer without training batches", "give `fit` a loader that has some")
    # Lightning's handler would leave in the middle of a step, with exit status 0.
    signals = trainer._signal_connector
    if (earlier := signals._original_handlers.pop(signal.SIGTERM, None)) is not None:
        signals._register_signal(signal.SIGTERM, earlier)

    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    with Plateaus(schedulers, lambda: seat.is_first) as plateaus:
        results = Results(trainer, plateaus, default_folders)
        state = TrainerState(trainer, results)
        travelling = name_state(trainer, state)
        seat.is_training = True
        seat.run = rt.join(
            trainer.lightning_module, trainer.optimizers, state=travelling, seed=seed
        )
        with seat.run as run:
            _Fit(trainer, seat, results, state, run).train()


def _log_metrics(
    stock: Callable[..., None], metrics: Mapping[str, Any], *args: Any, **options: Any
) -> None:
    _figures.pass_on(metrics)
    stock(metrics, *args, **options)


class _Fit:
    def __init__(
        self, trainer: Trainer, seat: Seat, results: Results, state: TrainerState, run: rt.Run
    ) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._seat = seat
        self._results = results
        self._state = state
        self._run = run
        assert run._membership
        self._membership = run._membership
        self._data = Data(trainer, seat.info, run)
        self._duties = Duties(trainer, seat, results, run)
        self._epochs = Epochs(trainer, state)
        self._manual_schedules = ManualSchedules(run, self._membership._schedules)
        self._has_asked_to_stop = False
        # The last step that was trained here, and by how much it raised global_step.
        self._trained: tuple[int, int] | None = None

    @property
    def _position(self) -> Position:
        """Any call to the job may bring a heal, and so another one."""
        return self._state.position

    def train(self) -> None:
        strategy = self._trainer.strategy
        logging_step = functools.partial(self._logging_step, strategy.training_step)
        connector = self._trainer._logger_connector
        log_metrics = functools.partial(_log_metrics, connector.log_metrics)
        with (
            self._duties.holding_monitors(),
            replaced(strategy, "training_step", logging_step),
            replaced(connector, "log_metrics", log_metrics),
            replaced(self._loop, "update_lr_schedulers", self._after_update),
        ):
            self._begin()
            for step in self._run.steps(None):
                self._data.begin_step()
                self._duties.may_have_been_away = False
                self._follow(step)
                if self._is_over():
                    break
                if self._duties.may_have_been_away:
                    # Begin the step again, since the job may have gone past it, even to its end.
                    self._membership.is_in_step = False
                    continue
                self._train_step(step)
                self._pass_on_stop()
            else:
                self._follow(self._run.step)
            self._finish()
            self._trainer.fit_loop.on_run_end()

    def _begin(self) -> None:
        trainer = self._trainer
        # The position says all that a checkpoint had to say.
        for loop in (trainer.fit_loop, self._loop, self._loop.val_loop):
            loop.on_iteration_done()
        self._membership._schedules.are_left_to_caller = self._is_automatic
        # Or a scheduler would warn when a jump moves it before this worker's first update.
        for optimizer in trainer.optimizers:
            vars(optimizer)["_opt_called"] = True
        self._results.follow(self._run)
        if not self._duties.follow_first() and trainer.progress_bar_callback:
            trainer.progress_bar_callback.disable()
        self._data.load(self._position)
        self._position.show(trainer, begun=False)
        torch.set_grad_enabled(True)
        trainer.fit_loop.on_run_start()
        self._state.has_begun = True

    def _is_over(self) -> bool:
        return self._position.steps_left(self._trainer) == 0

    def _follow(self, step: int) -> None:
        self._duties.follow_first()
        self._epochs.end_outdated(self._position)
        self._data.load(self._position)
        while True:
            self._find_end_of_stream(step)
            if self._is_over():
                break
            if self._position.epoch_has_ended:
                self._end_epoch()
                continue
            self._do_duties()
            if self._position.job_step >= step:
                break
            self._count_step()
        if not self._is_automatic:
            self._manual_schedules.catch_up(self._position.epoch)
        if not self._seat.is_first:
            self._duties.pause_if_ahead(self._state.duties)
        total = self._position.job_step + self._position.steps_left(self._trainer)
        self._run._expect(int(total) if total < math.inf else 0, self._data.samples)

    def _find_end_of_stream(self, step: int) -> None:
        position = self._position
        if position.epoch_length or position.epoch_has_ended or self._is_over():
            return
        if self._data.has_stream_ended(position, step):
            count_epoch(self._trainer, self._state)

    def _count_step(self) -> None:
        position, updates = self._position, 1
        if not self._is_automatic:
            updates = round(position.updates_in_step(self._trainer))
            if self._trained and self._trained[0] == position.job_step:
                updates = self._trained[1]
        count_step(self._trainer, self._state, updates)

    def _after_update(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Where Lightning would step its schedulers, so that a batch's last hooks see that."""
        is_batch_end = interval == "step" and not update_plateau_schedulers
        position = self._position
        was_taken = self._trained and self._trained[0] == position.job_step < self._run.step
        if is_batch_end and was_taken and self._is_automatic and not position.epoch_has_ended:
            self._count_step()

    def _train_step(self, step: int) -> None:
        trainer, position = self._trainer, self._position
        is_last = position.steps_in_epoch + 1 == position.epoch_length
        fetcher = Fetcher(self._data.take(), is_last)
        self._epochs.begin(position)
        position.show(trainer)
        self._trained, before = (step, 0), position.global_step
        try:
            while fetcher.batches:
                self._loop.advance(fetcher)  # type: ignore[arg-type]
        except StopIteration:
            raise refuse(
                "Returning -1 from on_train_batch_start",
                "set trainer.should_stop, or limit_train_batches",
            ) from None
        self._trained = (step, trainer.global_step - before)
        if self._trained[1] > 1 and len(trainer.optimizers) == 1:
            raise refuse("A lone optimizer that steps twice for a batch", "step it at most once")

    def _logging_step(self, training_step: Callable[..., Any], *args: Any) -> Any:
        output = training_step(*args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._run.log(loss=loss)
        return output

    def _do_duties(self, keeps_last: bool = False) -> None:
        """`keeps_last` leaves out the one at this position. A worker must have trained first, or
        it would lack the metrics of the training."""
        position, duties = self._position, self._state.duties
        self._duties.drop_done(duties)
        if self._has_asked_to_stop or not self._trained or not self._seat.is_first:
            return
        if self._duties.are_due_by_clock(position):
            add_duty(duties, position, validates=True)
        if not duties or not duties[-1].is_at(position):
            self._duties.end_step(position)
        for duty in [each for each in duties if not (keeps_last and each.is_at(position))]:
            if self._duties.follow_first() and not self._has_asked_to_stop:
                self._duties.perform(duty)
                self._pass_on_stop()
        self._duties.drop_done(duties)

    def _end_epoch(self) -> None:
        position = self._position
        self._do_duties(keeps_last=True)

        def end() -> bool:
            has_called_hooks = self._epochs.end(position)
            position.begin_next_epoch()
            if not self._is_automatic:
                self._manual_schedules.end_epoch(position.epoch - 1)
            return has_called_hooks

        duties = self._state.duties
        may_act = self._trained and self._seat.is_first and not self._has_asked_to_stop
        if may_act and duties and duties[-1].is_at(position):
            self._duties.perform(duties[-1], end)
        else:
            end()
        self._pass_on_stop()
        self._data.load(self._position)

    def _pass_on_stop(self) -> None:
        trainer, position = self._trainer, self._position
        least_epochs, least_steps = trainer.min_epochs or 0, trainer.min_steps or 0
        may_stop = position.epoch >= least_epochs and position.global_step >= least_steps
        if trainer.should_stop and may_stop and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            self._run.stop()

    def _finish(self) -> None:
        """The last duties are done on the exact mean, so the last checkpoint is the job's model."""
        trainer, run = self._trainer, self._run
        self._do_duties(keeps_last=True)
        self._duties.flush_loggers()
        was_stopped = not self._is_over()
        run.finish(functools.partial(self._conclude, was_stopped))
        self._duties.follow_leader()
        self._results.refresh(run)
        position = self._position
        self._epochs.end_if_open(position)
        self._seat.is_training = False
        if position.steps_in_epoch and not self._was_stopped_early(was_stopped):
            position.epoch += 1
        position.show(trainer, begun=False)
        trainer.should_stop |= was_stopped

    def _was_stopped_early(self, was_stopped: bool) -> bool:
        """By a duty, after which the few steps that the word took to spread count for nothing."""
        return (was_stopped or self._has_asked_to_stop) and self._results.has_stopped

    def _conclude(self, was_stopped: bool) -> dict[str, Any]:
        self._duties.conclude()
        position, duties = self._position, self._state.duties
        if not self._was_stopped_early(was_stopped):
            if position.job_step and position.steps_in_epoch:
                validates = was_stopped and validates_in(self._trainer, position.epoch)
                add_duty(duties, position, validates, ends_epoch=True)
            self._duties.drop_done(duties)
            end = functools.partial(self._epochs.end_if_open, position)
            for duty in duties:
                self._duties.perform(duty, end if duty.is_at(position) else None)
        self._duties.end_training()
        metrics = self._results.metrics
        return {
            score: metrics[name]
            for score, names in _SCORES.items()
            for name in names
            if name in metrics
        }
