"""Optimizers that a script steps without having told `join` of them."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rumor._abi import Info, Role
from rumor.errors import Error
from rumor.torch._tensors import ModelTensors, parameters_of
from rumor.torch._weight_copies import WeightCopies
from rumor.torch.fused import Fused
from rumor.torch.optimizer import load_exactly, scaled_rates

# One that lives for fewer steps belongs to an inner loop or to an evaluation.
_LASTING_STEPS = 3


def key_of(optimizer: torch.optim.Optimizer, tensors: ModelTensors) -> str:
    """What its state is saved under. Empty if it trains none of the tensors."""
    parameters = parameters_of(optimizer)
    entries = (tensors.by_id.get(id(parameter)) for parameter in parameters)
    first = next((entry for entry in entries if entry and entry.role == Role.TRAINABLE), None)
    kind = type(optimizer).__name__
    return f"{kind} of {first.name} and {len(parameters) - 1} more" if first else ""


class OtherOptimizers:
    """Finds them as they step. Their state travels too, and their updates are scaled alike."""

    def __init__(self, joined: Sequence[torch.optim.Optimizer], tensors: ModelTensors) -> None:
        self._joined = set(map(id, joined))
        self._tensors = tensors
        self._found: dict[str, torch.optim.Optimizer] = {}
        # The job's states for those that have not stepped here yet.
        self._waiting: dict[str, Any] = {}
        self._steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]]()
        self._copies: dict[int, WeightCopies] = {}
        self._scaled = weakref.WeakSet[torch.optim.Optimizer]()
        # The outermost of those that are stepping, whose rates are scaled until it has.
        self._stepping: torch.optim.Optimizer | None = None
        self._scaling = contextlib.ExitStack()

    def before_step(self, optimizer: torch.optim.Optimizer, info: Info) -> None:
        if id(optimizer) in self._joined or self._stepping:
            return
        steps = self._steps.setdefault(optimizer, set())
        if len(steps) < _LASTING_STEPS and info.step not in steps:
            steps.add(info.step)
            self._examine(optimizer, info, is_lasting=len(steps) == _LASTING_STEPS)
        if optimizer in self._scaled:
            self._stepping = optimizer
            self._scaling.enter_context(scaled_rates(optimizer, info.lr_scale))

    def restore_rates(self) -> None:
        """Also for a step that has raised."""
        self._stepping = None
        self._scaling.close()

    def _examine(self, optimizer: torch.optim.Optimizer, info: Info, is_lasting: bool) -> None:
        parameters = parameters_of(optimizer)
        kind = type(optimizer).__name__
        strangers = (p for p in parameters if id(p) not in self._tensors.by_id)
        if (
            info.replicas > 1
            and is_lasting
            and any(isinstance(p, nn.Parameter) and p.requires_grad for p in strangers)
        ):
            raise Error(
                f"a {kind} trains parameters that join() was not given, so every worker would have "
                "its own; give join() a list of all the optimizers, and an nn.ModuleDict of all "
                "the models"
            )
        key = key_of(optimizer, self._tensors)
        if key and not isinstance(optimizer, Fused):
            own_class = getattr(optimizer, "_own_class", type(optimizer))
            self._copies.setdefault(id(optimizer), WeightCopies(optimizer, own_class))
        if key:
            # One that is made anew for every step is an inner loop's, whose rate is its own.
            if key not in self._found or is_lasting:
                self._scaled.add(optimizer)
            self._found[key] = optimizer
            self._load(key)

    def after_step(self, optimizer: torch.optim.Optimizer, info: Info) -> None:
        if optimizer is self._stepping:
            self.restore_rates()
        copies = self._copies.get(id(optimizer))
        if info.replicas > 1 and copies and copies.updates_left and copies.are_kept():
            raise Error(
                f"{type(optimizer).__name__} keeps its own copy of the weights and would write it "
                "over every average; give its parameters to one of rumor.torch's optimizers, or "
                "give it to join() under the algorithm allreduce"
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

    def load_own_states(self, states: Mapping[str, Any]) -> None:
        """They come of this worker's own gradients, even where the joined optimizers' do not."""
        for key in states.keys() & {*self._waiting, *self._found}:
            self._waiting[key] = states[key]
            if key in self._found:
                self._load(key)
