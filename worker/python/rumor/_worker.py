"""This process's place in a job: one native worker, and the signals that concern it."""

import atexit
import contextlib
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from types import FrameType
from typing import Any

from rumor import _abi, _crashes
from rumor._environment import Variables
from rumor.errors import Error, Stopped

_logger = logging.getLogger("rumor")
# The library's lines that a user must see: where the state went, and what puts it at risk.
_WHEREABOUTS = re.compile(r"\b(saved|rescued|written)\b")
_RISK = re.compile(r"at step \d+ the weights|going on without the coordinator")
_USUAL_HANDLERS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Worker:
    """An exception cannot cross the library, so one from within a call is raised after it."""

    current: "Worker | None" = None
    _last: "Worker | None" = None

    def __init__(self, device: str | None) -> None:
        self.handle = c_void_p()
        self.info = _abi.Info()
        self.has_joined = False
        self.is_in_call = False
        self.stops = False
        self.waits_for_children = False
        self.before_close: Callable[[], None] | None = None
        self.after_close = contextlib.ExitStack()
        self._is_closing = False
        self._child_handler: Any = None
        self._whereabouts = ""
        self._stop_cause = ""
        self._raised: BaseException | None = None
        self._variables = Variables()
        self._take_signals()
        self._options = _abi.WorkerOptions(
            rank=-1,
            device=device and _abi.text(device),
            should_stop=_abi.ShouldStop(lambda _: self.stops),
            log=_abi.Log(lambda _, line: self._log(line.decode(errors="replace"))),
        )
        try:
            self._call("worker_open", byref(self._options), byref(self.handle))
        except BaseException:
            self.release_signals()
            self._variables.remove()
            raise
        self.device: str = _abi.function("worker_device")(self.handle).decode()
        self.look()
        self._variables.fill(self.info, self.device)
        self._job = _job_named()
        Worker.current = Worker._last = self

    @classmethod
    def latest(cls) -> "Worker | None":
        """The current one, or else the one that has had its run in this job."""
        last = cls._last
        return cls.current or (
            last if last and last.has_joined and last._job == _job_named() else None
        )

    @property
    def is_leaving(self) -> bool:
        return self.stops or self._is_closing

    def look(self) -> None:
        if self.handle:
            _abi.function("worker_get_info")(self.handle, byref(self.info))

    def note_joined(self) -> None:
        self.has_joined = True
        self._variables.fill(self.info, self.device)

    def fail(self, reason: str) -> None:
        """Fail the whole job, for a fault that a replacement would meet too."""
        _abi.function("worker_fail")(self.handle, _abi.text(reason))

    def _log(self, line: str) -> None:
        if _WHEREABOUTS.search(line):
            self._whereabouts = line
        if line is self._whereabouts or _RISK.match(line):
            _logger.warning("rumor: %s", line)
        else:
            _logger.info("%s", line)

    def call(self, name: str, *arguments: Any) -> None:
        if not self.handle:
            raise Error("this run has ended", "precondition")
        self._call(name, self.handle, *arguments)

    def call_beside(self, name: str, *arguments: Any) -> None:
        """A call on something that may outlive the native worker, which signals still stop."""
        if self.handle:
            self._call(name, *arguments)
            return
        had_stopped = self.stops
        self._take_signals()
        try:
            self._call(name, *arguments)
        finally:
            self.release_signals()
        if self.stops and not had_stopped:
            raise Stopped("stopped on request after the run")

    def _call(self, name: str, *arguments: Any) -> None:
        was_in_call, self.is_in_call = self.is_in_call, True
        try:
            self._guard_children()
            _abi.call(name, *arguments)
        except Stopped as stopped:
            # Whatever else went wrong on the way out came of the stop.
            if isinstance(self._raised, Exception):
                _logger.warning("rumor: while stopping: %r", self._raised)
                self._raised = None
            if self._stop_cause:
                raise Stopped(f"{self._stop_cause}; {stopped}") from None
            raise
        finally:
            self.is_in_call = was_in_call
            raised, self._raised = self._raised, None
            if raised:
                raise raised from None

    def hook(self, body: Callable[..., None]) -> Callable[..., int]:
        """Wrap the body of a hook, which gets neither the context nor the error."""

        def guarded(_context: int, *arguments: Any) -> int:
            try:
                body(*arguments[:-1])
            except BaseException as raised:
                self._raised = self._raised or raised
                failure = _abi.Failure.from_address(arguments[-1])
                failure.message = ascii(raised).encode()[: _abi.Failure.message.size - 1]
                return _abi.Status.ABORTED
            return _abi.Status.OK

        return guarded

    def close(self) -> None:
        """Leave, which saves the state if this worker is among its last holders."""
        if not self.handle or self._is_closing:
            return
        self.is_in_call = self._is_closing = True
        try:
            self._guard_children()
            if self.before_close:
                self.before_close()
        except Exception as raised:
            self._raised = raised
        finally:
            handle, self.handle = self.handle, c_void_p()
            _abi.function("worker_close")(handle)
            self.before_close = Worker.current = None
            self.after_close.close()
            self.release_signals()
            self.is_in_call = False
        raised_within, self._raised = self._raised, None
        if isinstance(raised_within, KeyboardInterrupt):
            raise raised_within
        # It must not take the place of the exception that ended the script.
        if raised_within:
            _logger.warning("rumor: while leaving: %r", raised_within)

    def abandon(self) -> None:
        """Close before the end. An exception that is being handled is taken for the cause."""
        if self.handle and not self.is_leaving:
            _crashes.report(sys.exc_info()[1], self.handle)
        self.close()

    def stop_because(self, cause: str) -> None:
        """As SIGTERM does, from any thread."""
        self._stop_cause = cause
        self.stops = True

    def explain_stop(self) -> Stopped:
        """For a stop that reached the script as some other exception."""
        parts = (
            self._stop_cause,
            f"stopped on request at step {self.info.step}",
            self._whereabouts,
        )
        return Stopped("; ".join(filter(None, parts)))

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if not self.is_in_call:
                raise KeyboardInterrupt
            self._raised = KeyboardInterrupt()
        elif not self.is_in_call and not self.has_joined:
            raise Stopped("stopped on request before joining")
        self.stops = True
        self._guard_children()
        if self.handle:
            _abi.function("worker_request_stop")(self.handle)

    def _guard_children(self) -> None:
        """A DataLoader's handler of SIGCHLD raises wherever the program is when a child dies, as
        they all do when SIGTERM goes to the process group. It must not cut a step or a save short.
        """
        handler = signal.getsignal(signal.SIGCHLD)
        if handler is self._child_handler or not callable(handler) or not _on_main_thread():
            return

        def guarded(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except Exception as raised:
                if self.stops and not self.waits_for_children:
                    return
                if not self.is_in_call:
                    raise
                self._raised = self._raised or raised

        self._child_handler = guarded
        signal.signal(signal.SIGCHLD, guarded)

    def _take_signals(self) -> None:
        # A handler of the program's own stays.
        for number, usual in _USUAL_HANDLERS.items():
            if _on_main_thread() and signal.getsignal(number) == usual:
                signal.signal(number, self._on_signal)

    def release_signals(self) -> None:
        for number, usual in _USUAL_HANDLERS.items():
            if _on_main_thread() and signal.getsignal(number) == self._on_signal:
                signal.signal(number, usual)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _job_named() -> tuple[str | None, str | None]:
    return os.environ.get("RUMOR_COORDINATOR"), os.environ.get("RUMOR_JOB")


def is_in_job() -> bool:
    return any(_job_named())


@atexit.register
def _close_at_exit() -> None:
    if Worker.current:
        _crashes.report_uncaught(Worker.current.handle)
        Worker.current.close()


def _leave_child_alone() -> None:
    if Worker.current:
        Worker.current.release_signals()


os.register_at_fork(after_in_child=_leave_child_alone)
