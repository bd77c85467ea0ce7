"""Keeping schedulers at the job's step, although step numbers jump and repeat."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, OneCycleLR, ReduceLROnPlateau

from rumor.torch.optimizer import group_options, set_group_options

# How sure it is that the script steps a scheduler at every step. Each step in which it does adds
# one, and one in which it does not is forgiven only from the top.
_NOT_STEPPED, _UNKNOWN, _STEPPED, _SURE = range(4)


def position(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, ChainedScheduler):
        return position(scheduler._schedulers[0])
    return int(scheduler.last_epoch)


def _parts(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    for part in getattr(scheduler, "_schedulers", ()):
        yield part
        yield from _parts(part)


def outermost(state: Mapping[str, Any]) -> dict[str, LRScheduler]:
    """The schedulers in `state`, without those that another one steps."""
    found = {name: value for name, value in state.items() if isinstance(value, LRScheduler)}
    parts = {id(part) for scheduler in found.values() for part in _parts(scheduler)}
    return {name: scheduler for name, scheduler in found.items() if id(scheduler) not in parts}


def has_ended(scheduler: LRScheduler) -> bool:
    """OneCycleLR raises when it is stepped past its end."""
    if parts := getattr(scheduler, "_schedulers", None):
        return any(map(has_ended, parts if isinstance(scheduler, ChainedScheduler) else parts[-1:]))
    return isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps


def _advance(moves: list[tuple[LRScheduler, int]]) -> None:
    """In turns, as a script would, and so that they all arrive together."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of")
        for left in range(max((count for _, count in moves), default=0), 0, -1):
            for scheduler, count in moves:
                if count >= left and not has_ended(scheduler):
                    scheduler.step()


@dataclass
class _Followed:
    scheduler: LRScheduler
    position: int
    habit: int = _UNKNOWN
    ready_for: int = 0


class Schedules:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._followed = {
            name: _Followed(scheduler, position(scheduler))
            for name, scheduler in outermost(state).items()
            if not isinstance(scheduler, ReduceLROnPlateau)
        }
        self._has_stepped = False
        self._rewind_to: Any = None
        self._held: Any = None
        # The caller moves them through jumps itself. Their habits then stay unknown.
        self.are_left_to_caller = False

    def state_dict(self) -> dict[str, Any]:
        return {name: (each.habit, each.ready_for) for name, each in self._followed.items()}

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """After the schedulers' own states. Where `state` is silent, `step` is theirs."""
        self._has_stepped, self._rewind_to = False, None
        for name, each in self._followed.items():
            each.position = position(each.scheduler)
            guess = _SURE if 2 * each.position > step else _NOT_STEPPED
            each.habit, each.ready_for = state.get(name, (guess, step))

    def _snapshot(self) -> Any:
        schedulers = [each.scheduler for each in self._followed.values()]
        return copy.deepcopy(
            [(each.state_dict(), group_options(each.optimizer)) for each in schedulers]
        )

    def hold(self) -> None:
        """As a step begins in which the caller may step its schedulers before `count_step`."""
        self._held = self._snapshot()

    def accept_moves(self) -> None:
        """Those since this step began are no part of it: they show no habit, and are not undone."""
        for each in self._followed.values():
            each.position = position(each.scheduler)
        self.hold()

    def seldom_stepped(self) -> dict[str, int]:
        """The positions of those that are not moved through jumps."""
        followed = self._followed.items()
        return {name: position(each.scheduler) for name, each in followed if each.habit < _STEPPED}

    def count_step(self, was_taken: bool) -> None:
        """The caller is about to step its schedulers, whether or not the step was taken."""
        if self.are_left_to_caller:
            return
        self._has_stepped = was_taken
        held, self._held = self._held, None
        if not was_taken:
            self._rewind_to = held or self._snapshot()

    def end_step(self, was_cut_short: bool = False) -> None:
        """Note what the caller did to its schedulers, or undo it if the step was not taken."""
        if self._rewind_to:
            before, self._rewind_to = self._rewind_to, None
            for each, (state, options) in zip(self._followed.values(), before, strict=True):
                each.scheduler.load_state_dict(state)
                set_group_options(each.scheduler.optimizer, options)
        if self._has_stepped:
            self._has_stepped = False
            self._observe(was_cut_short)

    def _observe(self, was_cut_short: bool) -> None:
        started, stopped = [], []
        for each in self._followed.values():
            before, each.position = each.position, position(each.scheduler)
            if each.position != before:
                each.ready_for += 1
                if each.habit < _SURE:
                    each.habit += 1
                    started.append(each)
            elif not was_cut_short:
                each.ready_for += 1
                if each.habit != _NOT_STEPPED:
                    stopped += [each] if each.habit == _SURE else []
                    each.habit = _STEPPED if each.habit == _SURE else _NOT_STEPPED
        # One has taken over from another, as SWALR does.
        if started and stopped:
            for each in started:
                each.habit = _STEPPED
            for each in stopped:
                each.habit = _NOT_STEPPED

    def catch_up(self, step: int) -> None:
        """One whose habit is unknown owes the steps until that is known."""
        moves = []
        for each in self._followed.values():
            if each.ready_for != step and each.habit != _UNKNOWN:
                if each.habit != _NOT_STEPPED:
                    moves.append((each.scheduler, step - each.ready_for))
                each.ready_for = step
        if moves:
            self._move(moves)

    def _move(self, moves: list[tuple[LRScheduler, int]]) -> None:
        _advance(moves)
        for each in self._followed.values():
            each.position = position(each.scheduler)

    def replay(self, counts: Mapping[str, int]) -> None:
        """Step schedulers by name. Those that the script no longer steps had their turn first."""
        together = []
        for name, count in counts.items():
            each = self._followed[name]
            if each.habit == _NOT_STEPPED:
                self._move([(each.scheduler, count)])
            else:
                together.append((each.scheduler, count))
        self._move(together)
