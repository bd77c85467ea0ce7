"""Optimizers that a script steps beside the one that it joined with."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from rumor._abi import Info, Role
from rumor.errors import Error
from rumor.torch._tensors import ModelTensors, parameters_of
from rumor.torch._weight_copies import WeightCopies
from rumor.torch.optimizer import Optimizer, load_exactly

# One that lives for fewer steps belongs to an inner loop or to an evaluation.
_LASTING_STEPS = 3


def _optimizers(joined: torch.optim.Optimizer, state: Mapping[str, Any]) -> set[int]:
    given = (joined, *state.values())
    return {id(each) for each in given if isinstance(each, torch.optim.Optimizer)}


def scheduled(joined: torch.optim.Optimizer, state: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizers that `state` names only through their schedulers."""
    known, found = _optimizers(joined, state), {}
    for name, value in state.items():
        if isinstance(value, LRScheduler) and id(value.optimizer) not in known:
            known.add(id(value.optimizer))
            found[f"{name}.optimizer"] = value.optimizer
    return found


class OtherOptimizers:
    """Finds those that are not in `state` as they step, so that their state travels too."""

    def __init__(
        self, joined: torch.optim.Optimizer, state: Mapping[str, Any], tensors: ModelTensors
    ) -> None:
        self._named = _optimizers(joined, state)
        self._in_state = {k: v for k, v in state.items() if isinstance(v, torch.optim.Optimizer)}
        self._tensors = tensors
        self._found: dict[str, torch.optim.Optimizer] = {}
        # The job's states for those that have not stepped here yet.
        self._waiting: dict[str, Any] = {}
        self._steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]]()
        self._copies: dict[int, WeightCopies] = {}

    def before_step(self, optimizer: torch.optim.Optimizer, info: Info) -> None:
        steps = self._steps.setdefault(optimizer, set())
        if len(steps) < _LASTING_STEPS and info.step not in steps:
            steps.add(info.step)
            self._examine(optimizer, info, is_lasting=len(steps) == _LASTING_STEPS)

    def _examine(self, optimizer: torch.optim.Optimizer, info: Info, is_lasting: bool) -> None:
        parameters = parameters_of(optimizer)
        entries = [entry for p in parameters if (entry := self._tensors.by_id.get(id(p)))]
        kind = type(optimizer).__name__
        strangers = (p for p in parameters if id(p) not in self._tensors.by_id)
        if (
            info.replicas > 1
            and is_lasting
            and any(isinstance(p, nn.Parameter) and p.requires_grad for p in strangers)
        ):
            raise Error(
                f"a {kind} trains parameters that join() was not given, so every worker would have "
                "its own; name that optimizer and its module in join(state={...}), or join with "
                "an nn.ModuleDict of all the models"
            )
        names = [entry.name for entry in entries if entry.role == Role.TRAINABLE]
        if names and not isinstance(optimizer, Optimizer):
            self._copies.setdefault(id(optimizer), WeightCopies(optimizer, type(optimizer)))
        if names and id(optimizer) not in self._named:
            key = f"{kind} of {names[0]} and {len(parameters) - 1} more"
            self._found[key] = optimizer
            self._load(key)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        copies = self._copies.get(id(optimizer))
        if copies and copies.updates_left and copies.are_kept():
            raise Error(
                f"{type(optimizer).__name__} keeps its own copy of the weights and would write it "
                "over every average; give its parameters to one of rumor.torch's optimizers, or "
                "join with it alone under the algorithm allreduce"
            )

    def _load(self, key: str) -> None:
        if (saved := self._waiting.pop(key, None)) is None:
            return
        optimizer = self._found[key]
        # Its options are the script's to set, which may have done so for this step.
        groups = [
            theirs | {name: own[name] for name in own.keys() & optimizer.defaults.keys()}
            for theirs, own in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        ]
        load_exactly(optimizer, saved | {"param_groups": groups})

    def state_dict(self) -> dict[str, Any]:
        return self._waiting | {key: each.state_dict() for key, each in self._found.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = dict(state)
        for key in self._found:
            self._load(key)

    def own_states(self) -> dict[str, Any]:
        """They come of this worker's own gradients, even where the joined optimizer's do not."""
        return self.state_dict() | {
            name: each.state_dict() for name, each in self._in_state.items()
        }

    def load_own_states(self, states: Mapping[str, Any]) -> None:
        """In place of another worker's, but with the options as they have been loaded."""
        for key, saved in states.items():
            if optimizer := self._in_state.get(key) or self._found.get(key):
                groups = optimizer.state_dict()["param_groups"]
                load_exactly(optimizer, saved | {"param_groups": groups})
            else:
                self._waiting[key] = saved
