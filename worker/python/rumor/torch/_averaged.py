"""`with run.averaged()`: the mean model in place of this worker's own."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rumor import _abi
from rumor._worker import Worker
from rumor.torch._membership import Membership
from rumor.torch.optimizer import Optimizer

# Enough to end a save. SIGKILL often follows after 30 s, and the state is saved before that.
_STOP_SECONDS = 10.0


class _Overdue(BaseException):
    """A stop has waited long enough for the block to end."""


@contextlib.contextmanager
def _cut_short_by_stop(worker: Worker) -> Iterator[None]:
    """A stop waits for the end of a step, but cannot wait for that of a long evaluation."""
    handler = signal.getsignal(signal.SIGTERM)
    main = threading.main_thread()
    if handler != worker._on_signal or threading.current_thread() is not main:
        yield
        return
    is_overdue = threading.Event()

    def remind() -> None:
        is_overdue.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    timer = threading.Timer(_STOP_SECONDS, remind)
    timer.daemon = True

    def on_signal(number: int, frame: FrameType | None) -> None:
        worker._on_signal(number, frame)
        if is_overdue.is_set() and not worker.is_in_call:
            is_overdue.clear()
            raise _Overdue
        if timer.ident is None:
            timer.start()

    signal.signal(signal.SIGTERM, on_signal)
    try:
        if worker.stops and timer.ident is None:
            timer.start()
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        timer.cancel()
        if timer.ident is not None:
            timer.join()
        if not worker.handle:
            worker.release_signals()


@contextlib.contextmanager
def _keeping_modes(optimizer: Optimizer) -> Iterator[None]:
    """A schedule-free optimizer's eval() and train() move the weights, and note where they are.
    The weights come back after the block, so the note must too."""
    modes = [group.get("train_mode") for group in optimizer.param_groups]
    try:
        yield
    finally:
        for group, mode in zip(optimizer.param_groups, modes, strict=True):
            if mode is not None:
                group["train_mode"] = mode


@contextlib.contextmanager
def averaged(membership: Membership) -> Iterator[None]:
    worker = membership.worker
    # In the hook that scores it, the model is the final mean.
    if membership.is_averaged or worker.is_in_call:
        yield
        return
    membership.end_step()
    membership._follow_model()
    membership.is_averaged = True
    try:
        membership.muster.call(
            lambda: membership._call("worker_begin_averaged", membership._engine.stream),
            again=lambda: None,
        )
        with _cut_short_by_stop(worker), _keeping_modes(membership._optimizer):
            yield
    except _Overdue:
        end_averaged(membership)
        # This saves and raises Stopped.
        membership.begin_step()
    finally:
        end_averaged(membership)
    # The ranks of a replica go on with their step together, or catch up together.
    if membership.shards > 1 and worker.handle and membership.muster.any(_has_left(worker)):
        membership.step_out()


def _has_left(worker: Worker) -> bool:
    return bool(_abi.function("worker_is_interrupted")(worker.handle))


def end_averaged(membership: Membership) -> None:
    was_averaged, membership.is_averaged = membership.is_averaged, False
    if was_averaged and membership.worker.handle:
        try:
            membership._follow_model()
        finally:
            membership._call("worker_end_averaged", membership._engine.stream)
        if membership.shards == 1 and _has_left(membership.worker):
            membership.leave_step()
