"""This process's place in a job: one native worker, and the signals that concern it."""

import atexit
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from types import FrameType
from typing import Any

from rumor import _abi
from rumor.errors import Error, Stopped

_logger = logging.getLogger("rumor")
_USUAL_HANDLERS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Worker:
    """An exception cannot cross the library, so one from within a call is raised after it."""

    current: "Worker | None" = None

    def __init__(self, device: str | None) -> None:
        self.handle = c_void_p()
        self.has_joined = False
        self._in_call = False
        self._stops = False
        self._raised: BaseException | None = None
        self._take_signals()
        self._options = _abi.WorkerOptions(
            rank=-1,
            device=device and _abi.text(device),
            should_stop=_abi.ShouldStop(lambda _: self._stops),
            log=_abi.Log(lambda _, line: _logger.info("%s", line.decode(errors="replace"))),
        )
        try:
            self._call("worker_open", byref(self._options), byref(self.handle))
        except BaseException:
            self.release_signals()
            raise
        self.device: str = _abi.function("worker_device")(self.handle).decode()
        self.job: dict[str, Any] = json.loads(_abi.function("worker_job")(self.handle))
        Worker.current = self

    def call(self, name: str, *arguments: Any) -> None:
        if not self.handle:
            raise Error("this run has ended", "precondition")
        self._call(name, self.handle, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        was_in_call, self._in_call = self._in_call, True
        try:
            _abi.call(name, *arguments)
        finally:
            self._in_call = was_in_call
            raised, self._raised = self._raised, None
            if raised:
                raise raised from None

    def hook(self, body: Callable[..., None]) -> Callable[..., int]:
        """Wrap the body of a hook, which gets neither the context nor the error."""

        def guarded(_context: int, *arguments: Any) -> int:
            try:
                body(*arguments[:-1])
            except BaseException as raised:
                self._raised = raised
                failure = _abi.Failure.from_address(arguments[-1])
                failure.message = ascii(raised).encode()[: _abi.Failure.message.size - 1]
                return _abi.Status.ABORTED
            return _abi.Status.OK

        return guarded

    def close(self) -> None:
        handle, self.handle = self.handle, c_void_p()
        _abi.function("worker_close")(handle)
        self.release_signals()
        Worker.current = None

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if not self._in_call:
                raise KeyboardInterrupt
            self._raised = KeyboardInterrupt()
        elif not self._in_call and not self.has_joined:
            raise Stopped("stopped on request before joining")
        self._stops = True
        if self.handle:
            _abi.function("worker_request_stop")(self.handle)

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


def is_in_job() -> bool:
    return bool(os.environ.get("RUMOR_COORDINATOR") or os.environ.get("RUMOR_JOB"))


@atexit.register
def _close_at_exit() -> None:
    if Worker.current:
        Worker.current.close()


def _leave_child_alone() -> None:
    if Worker.current:
        Worker.current.release_signals()


os.register_at_fork(after_in_child=_leave_child_alone)
