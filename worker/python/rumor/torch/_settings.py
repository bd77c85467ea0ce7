"""Applying what a script has changed for a resume: rates, other options and schedules.

A checkpoint has both the settings that its run had reached and those that the script had given at
the start. Only what differs from the latter is a change.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from rumor.torch._packing import plain
from rumor.torch._schedules import Schedules, outermost, position
from rumor.torch.optimizer import group_options, set_group_options


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return torch.equal(left.cpu(), right.cpu())
    return (left == right) is True


def _merge(reached: Any, old: Any, new: Any) -> Any:
    """What was reached, but for the parts in which `new` differs from `old`."""
    if _same(old, new):
        return reached
    if type(reached) is type(old) is type(new) is dict:
        return reached | {key: _merge(reached.get(key), old.get(key), new[key]) for key in new}
    versions = (reached, old, new)
    if all(type(each) in (list, tuple) and len(each) == len(new) for each in versions):
        return type(new)(map(_merge, *versions))
    return copy.deepcopy(new)


def _scaled_rate(reached: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> Any:
    """The new rate, lowered as far as the run had lowered the old one."""
    key = "initial_lr" if "initial_lr" in old and "initial_lr" in new else "lr"
    if _same(old[key], new[key]) or _same(reached["lr"], new["lr"]):
        return reached["lr"]
    if _same(reached["lr"], old[key]) or not old[key]:
        return new[key]
    return reached["lr"] * float(new[key]) / float(old[key])


def _has_other_function(scheduler: LRScheduler) -> bool:
    """A function is in no state_dict."""
    if type(scheduler) is not LambdaLR:
        return False
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [rate * function(scheduler.last_epoch) for rate, function in pairs]
    return not _same(plain(rates), scheduler.get_last_lr())


class _Settings:
    """Those of one optimizer and its schedulers."""

    def __init__(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._schedulers = {
            name: scheduler
            for name, scheduler in outermost(state).items()
            if scheduler.optimizer.param_groups is optimizer.param_groups
        }
        self.given = self._now()

    def _now(self) -> dict[str, Any]:
        now = {
            "groups": group_options(self._optimizer),
            "schedulers": {name: each.state_dict() for name, each in self._schedulers.items()},
            "positions": {name: position(each) for name, each in self._schedulers.items()},
        }
        return copy.deepcopy(plain(now))  # type: ignore[no-any-return]

    def guess_given(self) -> dict[str, Any]:
        """For a checkpoint that does not say. Only a scheduler's first rate tells an edit from
        progress."""
        if not self._schedulers:
            return self.given
        pairs = zip(self.given["groups"], group_options(self._optimizer), strict=True)
        groups = [
            own | {key: old[key] for key in old.keys() & {"initial_lr"}} for own, old in pairs
        ]
        return self.given | {"groups": groups}

    def apply_changes(self, old: dict[str, Any], schedules: Schedules) -> None:
        new, reached = self.given, self._now()
        groups = _merge(reached["groups"], old["groups"], new["groups"])
        set_group_options(self._optimizer, groups)
        if not any("lr" in group for group in groups):
            return
        if not self._schedule_differs(old):
            self._set_rates([group["lr"] for group in reached["groups"]])
            return
        counts = {name: reached["positions"][name] - at for name, at in new["positions"].items()}
        follows_scores = any(isinstance(s, ReduceLROnPlateau) for s in self._schedulers.values())
        if (counts or old["schedulers"]) and not follows_scores and min([0, *counts.values()]) == 0:
            self._set_rates([group["lr"] for group in new["groups"]])
            self._load_schedulers(new["schedulers"])
            schedules.replay(counts)
        elif old["positions"] == new["positions"]:
            self._set_rates(
                list(map(_scaled_rate, reached["groups"], old["groups"], new["groups"]))
            )
            self._load_schedulers(_merge(*(each["schedulers"] for each in (reached, old, new))))
        else:
            # The script has loaded schedulers of its own, so its rates are progress and no choice.
            self._set_rates([group["lr"] for group in reached["groups"]])

    def _schedule_differs(self, old: dict[str, Any]) -> bool:
        def schedule(given: dict[str, Any]) -> Any:
            rates = [(group["lr"], group.get("initial_lr")) for group in given["groups"]]
            return rates, given["schedulers"]

        differs = not _same(schedule(old), schedule(self.given))
        is_alone = len(self._schedulers) == 1
        return differs or (is_alone and _has_other_function(*self._schedulers.values()))

    def _set_rates(self, rates: list[Any]) -> None:
        set_group_options(self._optimizer, [{"lr": rate} for rate in rates])

    def _load_schedulers(self, states: Mapping[str, Any]) -> None:
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(states[name]))


class Settings:
    def __init__(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        others = {k: v for k, v in state.items() if isinstance(v, torch.optim.Optimizer)}
        self._each = {
            name: _Settings(each, state) for name, each in {"": optimizer, **others}.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: each.given for name, each in self._each.items()}

    def heal(self, given: Mapping[str, Any]) -> None:
        """A newcomer trains as the job does, whatever its script has worked out for itself."""
        for name, each in self._each.items():
            each.given = given.get(name, each.given)

    def resume(self, given: Mapping[str, Any], schedules: Schedules) -> None:
        """After the optimizers and the schedulers have been loaded."""
        for name, each in self._each.items():
            each.apply_changes(given.get(name) or each.guess_given(), schedules)
