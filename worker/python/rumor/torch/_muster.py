"""Letting the ranks of a sharded replica out of the library only all together.

FSDP's collectives know nothing of epochs. A rank that had its step would wait in one for a rank
that has seen the epoch end, and that one would wait in the library for the first to enter the next.
So a rank that is ready votes, and goes back in unless all are. A thread votes for one that waits.
"""

import enum
import logging
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from rumor import _abi
from rumor._worker import Worker
from rumor.errors import Ended, Error

# A rank that has been in the library for this long says so.
_PATIENCE_SECONDS = 0.05
# A rank that is leaving waits for this long for the others' votes.
_FAREWELL_SECONDS = 5


class _Vote(enum.IntEnum):
    """The highest one carries."""

    READY = 0
    READY_AND_YES = 1
    IN_HOOK = 2
    WAITING = 3
    FINISHING = 4
    ENDED = 5
    GONE = 6


class Muster:
    """Without a group the replica is one rank, and nobody is waited for."""

    def __init__(self, worker: Worker, group: "dist.ProcessGroup | None") -> None:
        self._worker = worker
        self._group = group
        self._changed = threading.Condition()
        # None while the script runs.
        self._own: _Vote | None = None
        # Of the last vote in which this rank was ready, or of the one that ended the voting.
        self._outcome = _Vote.READY
        self._thread = threading.Thread(target=self._keep_voting, name="rumor-muster", daemon=True)
        if group:
            self._thread.start()

    def _cast(self, vote: _Vote) -> _Vote:
        ballot = torch.tensor([vote, -vote], dtype=torch.int32, device="cpu")
        try:
            dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group)
        except RuntimeError:
            return _Vote.GONE
        highest, lowest = _Vote(int(ballot[0])), _Vote(-int(ballot[1]))
        if highest == _Vote.IN_HOOK:
            # Those in it learn that a rank will not come, and that one waits for them.
            return lowest if vote == _Vote.IN_HOOK else _Vote.WAITING
        return highest

    def _is_ready(self) -> bool:
        return self._own in (_Vote.READY, _Vote.READY_AND_YES, _Vote.IN_HOOK)

    def _keep_voting(self) -> None:
        while self._outcome < _Vote.ENDED:
            with self._changed:
                self._changed.wait_for(lambda: self._own is not None)
                self._changed.wait_for(
                    lambda: self._own not in (_Vote.WAITING, _Vote.FINISHING), _PATIENCE_SECONDS
                )
                own, was_ready = self._own, self._is_ready()
            assert own is not None
            outcome = self._cast(own)
            with self._changed:
                if was_ready or outcome >= _Vote.ENDED:
                    self._outcome = outcome
                if was_ready and self._is_ready():
                    self._own = None
                if outcome == _Vote.GONE and (self._own or 0) < _Vote.ENDED:
                    self._stop()
                self._changed.notify_all()

    def _stop(self) -> None:
        if not self._worker.stops:
            logging.getLogger("rumor").warning(
                "rumor: another rank of this replica has left, and its ranks start again together"
            )
        self._worker.stops = True

    def _declare(self, vote: _Vote | None) -> None:
        with self._changed:
            self._own = vote
            self._changed.notify_all()

    def _vote(self, vote: _Vote) -> _Vote:
        self._declare(vote)
        with self._changed:
            while self._own is not None and self._outcome < _Vote.ENDED:
                was_stopping = self._worker.stops
                if not self._changed.wait(_FAREWELL_SECONDS) and was_stopping:
                    return _Vote.GONE
            return self._outcome

    def _leave(self, vote: _Vote) -> None:
        self._declare(vote)
        self._thread.join(_FAREWELL_SECONDS)

    def call(self, first: Callable[[], None], again: Callable[[], None] | None = None) -> None:
        """`again`, which is `first` unless given, follows the job for a rank that was ready."""
        if not self._group:
            return first()
        try:
            self._declare(_Vote.WAITING)
            first()
            while (outcome := self._vote(_Vote.READY)) != _Vote.READY:
                self._heed(outcome)
                self._declare(_Vote.WAITING)
                (again or first)()
                if outcome == _Vote.GONE:
                    # The next call that can stop this worker does.
                    return self._leave(_Vote.GONE)
        except BaseException as raised:
            self._leave(_Vote.ENDED if isinstance(raised, Ended) else _Vote.GONE)
            raise

    def _heed(self, outcome: _Vote) -> None:
        if outcome == _Vote.GONE:
            _abi.function("worker_request_stop")(self._worker.handle)
        elif outcome == _Vote.ENDED:
            raise Ended("the job has ended for this replica")
        elif outcome != _Vote.WAITING:
            raise Error(
                "the ranks of a sharded replica must take the same steps, and another has left "
                "its loop; end it with run.stop(), or on a condition that is the same for all"
            )

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank of the replica. All call it, outside the library."""
        if not self._group:
            return flag
        outcome = self._vote(_Vote.READY_AND_YES if flag else _Vote.READY)
        if outcome > _Vote.READY_AND_YES:
            raise Error("another rank of this replica has left, or did not make the same call")
        return outcome == _Vote.READY_AND_YES

    def finish(self, finish: Callable[[], None]) -> None:
        if not self._group:
            return finish()
        vote = _Vote.ENDED
        try:
            self._declare(_Vote.FINISHING)
            finish()
        except BaseException as raised:
            vote = _Vote.ENDED if isinstance(raised, Ended) else _Vote.GONE
            raise
        finally:
            self._leave(vote)

    def hook(self, hook: Callable[..., int], otherwise: int) -> Callable[..., int]:
        """A hook with collectives, within `call` or `finish`. It begins once all ranks are in it.
        If the epoch's end keeps one from coming, the others only return the status `otherwise`."""

        def together(*arguments: object) -> int:
            around = self._own
            try:
                while (outcome := self._vote(_Vote.IN_HOOK)) != _Vote.IN_HOOK:
                    is_over = _abi.function("worker_is_interrupted")(self._worker.handle)
                    if outcome != _Vote.WAITING and (outcome != _Vote.FINISHING or is_over):
                        return otherwise
                return hook(*arguments)
            finally:
                self._declare(around)

        return together if self._group else hook
