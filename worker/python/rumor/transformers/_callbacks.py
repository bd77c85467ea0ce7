"""What a Trainer's callbacks hear within a job, and when."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import ExportableState

from rumor.accelerate import _process
from rumor.accelerate._reports import portable

# The stock loop knows neither whether a step was taken nor where the job's epochs end.
_TOLD_BY_THE_JOB = ("on_step_end", "on_epoch_begin", "on_epoch_end")
_RESULTS = {"on_log": "logs", "on_evaluate": "metrics"}

Event = tuple[str, dict[str, Any]]


class Callbacks:
    """It stands between the Trainer and its CallbackHandler for the length of a training."""

    def __init__(self, trainer: Any) -> None:
        self.want_stop = False
        self._trainer = trainer
        self._handler = trainer.callback_handler
        self._dispatch = self._handler.call_event
        self._handler.call_event = self._intercept
        self._recorded: list[Event] | None = None
        self._has_been_main = trainer.is_world_process_zero()

    def release(self) -> None:
        del self._handler.call_event

    def _intercept(self, event: str, args: Any, state: Any, control: Any, **values: Any) -> Any:
        if self._recorded is not None and event in _RESULTS:
            self._recorded.append((event, portable(values[_RESULTS[event]])))
        elif event not in _TOLD_BY_THE_JOB:
            return self._call(event, control, values)
        return control

    def _call(self, event: str, control: Any, values: dict[str, Any]) -> Any:
        control = self._dispatch(event, self._trainer.args, self._trainer.state, control, **values)
        # The loop is left only when the job's steps end, and all workers share the epochs.
        self.want_stop |= control.should_training_stop
        control.should_training_stop = control.should_epoch_stop = False
        return control

    def tell(self, event: str, **values: Any) -> None:
        self._trainer.control = self._call(event, self._trainer.control, values)

    def replay(self, event: Event, *, to_stateful: bool, to_others: bool) -> None:
        """A heal replaces what stateful callbacks know, and leaves the others as they are."""
        name, figures = event
        everyone = self._handler.callbacks
        self._handler.callbacks = [
            callback
            for callback in everyone
            if (to_stateful if isinstance(callback, ExportableState) else to_others)
        ]
        try:
            self.tell(name, **({_RESULTS[name]: figures} if name in _RESULTS else {}))
        finally:
            self._handler.callbacks = everyone

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Event]]:
        """Hold results back, so that every worker can hear them alike."""
        history = self._trainer.state.log_history
        length = len(history)
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None
            del history[length:]

    def appoint(self, is_main: bool, *, on_each_host: bool = False) -> None:
        _process.appoint(is_main, on_each_host=on_each_host)
        state = self._trainer.state
        state.is_world_process_zero = is_main
        state.is_local_process_zero = self._trainer.is_local_process_zero()
        if is_main and not self._has_been_main:
            self._has_been_main = True
            self._take_over()

    def _take_over(self) -> None:
        """Bars, writers and trackers are opened in on_train_begin, on the main process alone."""
        states = copy.deepcopy(self.state_dict())
        for callback in self._handler.callbacks:
            # Weights & Biases, MLflow and the like note that they were set up on the others too.
            if type(callback).__module__.startswith("transformers.integrations"):
                callback._initialized = False
        self.tell("on_train_begin")
        self.load_state_dict(states)

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        names: list[str] = []
        for callback in self._handler.callbacks:
            if isinstance(callback, ExportableState):
                names.append(type(callback).__name__)
                yield f"{names[-1]} {names.count(names[-1])}", callback

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state().get("attributes", {}) for name, each in self._stateful()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, callback in self._stateful():
            for attribute, value in state.get(name, {}).items():
                setattr(callback, attribute, value)
