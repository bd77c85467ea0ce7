"""Giving a checkpoint's optimizer state to optimizers that are not arranged as its own were.

A fused optimizer that joins alone has its state in the file's slots. Any other's is in the extra
state, under a label: its name in `state`, its place in the list, or "" for the first.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rumor.errors import Error
from rumor.torch._entry import Entry
from rumor.torch._other_optimizers import key_of
from rumor.torch._several import SCHEDULED
from rumor.torch._shards import local
from rumor.torch._tensors import ModelTensors, parameters_of
from rumor.torch.conversion import stock_class_of
from rumor.torch.fused import Fused
from rumor.torch.optimizer import Optimizer

_State = dict[str, Any]
_REMEDY = "resume with the optimizers that it had, or start from its weights with `rumor export`"


@dataclass(eq=False)
class _Saved:
    """One optimizer of a checkpoint. Earlier releases stored nothing but its contents."""

    label: str
    contents: Any
    kind: str = ""
    is_fused: bool = False
    names: list[str] | None = None

    @property
    def has_slots(self) -> bool:
        return isinstance(self.contents, dict) and self.contents.keys() == {"param_groups"}

    def states(self) -> list[_State]:
        keys = (key for group in self.contents["param_groups"] for key in group["params"])
        return [self.contents["state"].get(key, {}) for key in keys]

    def has_form_of(self, optimizer: Optimizer) -> bool:
        if not _is_state_dict(self.contents):
            return False
        groups = (self.contents["param_groups"], optimizer.param_groups)
        theirs, own = ([len(group["params"]) for group in each] for each in groups)
        return theirs == own and all(
            not state or any(state[name].shape == p.shape for name in _moments(state))
            for state, p in zip(self.states(), parameters_of(optimizer), strict=True)
        )


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"state", "param_groups"}


def _moments(state: _State) -> set[str]:
    return {name for name, value in state.items() if torch.is_tensor(value)} - {"step", "master"}


def _stock_state(optimizer: Optimizer, group: dict[str, Any]) -> _State | None:
    """What the class of torch.optim that it is or extends keeps for a parameter of this group."""
    if not (kind := stock_class_of(optimizer)):
        return None
    parameter = torch.zeros(1, device=group["params"][0].device)
    parameter.grad = torch.zeros_like(parameter)
    probe = kind([group | {"params": [parameter]}])
    probe.step()
    return dict(probe.state[parameter])


class Succession:
    def __init__(self, optimizers: Mapping[str, Optimizer], tensors: ModelTensors) -> None:
        self._optimizers = optimizers
        self._names = {
            label: [tensors.by_id[id(parameter)].name for parameter in parameters_of(optimizer)]
            for label, optimizer in optimizers.items()
        }
        self._owners = {
            id(parameter): optimizer
            for optimizer in reversed(list(optimizers.values()))
            for parameter in parameters_of(optimizer)
        }
        self._tensors = tensors
        # Those of the checkpoint that is being loaded, by their tensor's name.
        self._slots: dict[str, _State] = {}

    def describe(self) -> dict[str, Any]:
        return {
            label: (type(optimizer).__name__, isinstance(optimizer, Fused), self._names[label])
            for label, optimizer in self._optimizers.items()
        }

    def place_slot(self, entry: Entry, name: str, dtype: torch.dtype) -> torch.Tensor | None:
        """Where to load it: if possible where it will stay."""
        owner = self._owners.get(id(entry.tensor))
        if not owner or (name == "master" and not isinstance(owner, Fused)):
            return None
        if isinstance(owner, Fused):
            room = owner._slots_of(entry.tensor).get(name)
        else:
            owner.state.pop(entry.tensor, None)
            room, dtype = None, entry.tensor.dtype if dtype.is_floating_point else dtype
        if room is None and name == "step":
            room = torch.zeros((), dtype=dtype, device=entry.local.device)
        elif room is None:
            room = torch.empty_like(entry.tensor, dtype=dtype)
        self._slots.setdefault(entry.name, {})[name] = room
        return local(room)

    def rearrange(self, state: Mapping[str, Any], other_labels: set[str]) -> dict[str, Any]:
        """The extra state as these optimizers would have saved it."""
        try:
            saved = self._list_saved(state, other_labels)
            heirs = self._pair(saved, state.get("other_optimizers", {}))
            contents = {
                label: self._inherit(label, heirs.get(label), saved) for label in self._names
            }
        finally:
            self._slots = {}
        self._warn_of_unused([each for each in saved if each not in heirs.values()], heirs)
        settings = state.get("settings", {})
        taken = {each.label for each in heirs.values()}
        return {
            **state,
            "optimizer": contents.pop(""),
            "objects": state["objects"] | contents,
            "settings": {label: settings.get(each.label) for label, each in heirs.items()},
            "other_optimizers": {
                key: each
                for key, each in state.get("other_optimizers", {}).items()
                if key not in taken
            },
        }

    def _list_saved(self, state: Mapping[str, Any], other_labels: set[str]) -> list[_Saved]:
        contents = {"": state["optimizer"], **state["objects"]}
        if "optimizers" in state:
            return [_Saved(k, contents[k], *facts) for k, facts in state["optimizers"].items()]
        return [
            _Saved(label, each)
            for label, each in contents.items()
            if label in self._names or (label not in other_labels and _is_state_dict(each))
        ]

    def _pair(self, saved: list[_Saved], untold: Mapping[str, Any]) -> dict[str, _Saved]:
        """By their parameters where those are known, and else by their labels or their forms."""

        def likeness(label: str, other: _Saved) -> int:
            names, has_label = self._names[label], other.label == label
            if other.names is None:
                # An earlier release did not save an optimizer for its scheduler's sake.
                is_renamed = not label.endswith(SCHEDULED) and other.label not in self._names
                return 2 if has_label else is_renamed and other.has_form_of(self._optimizers[label])
            if other.names == names:
                return 3 + has_label
            return has_label and not set(names).isdisjoint(other.names)

        heirs: dict[str, _Saved] = {}
        pairs = [(likeness(label, each), label, each) for label in self._names for each in saved]
        for score, label, each in sorted(pairs, key=lambda pair: -pair[0]):
            if score and label not in heirs and each not in heirs.values():
                heirs[label] = each
        for label in self._names.keys() - heirs.keys():
            if (key := key_of(self._optimizers[label], self._tensors)) in untold:
                heirs[label] = _Saved(key, untold[key])
        return heirs

    def _inherit(self, label: str, own: _Saved | None, saved: list[_Saved]) -> Any:
        optimizer, names = self._optimizers[label], self._names[label]
        is_fused = isinstance(optimizer, Fused)
        if own and own.has_slots:
            if is_fused and len(self._optimizers) == 1:
                return own.contents
        elif own and own.names in (None, names):
            is_same = is_fused == own.is_fused and own.kind == type(optimizer).__name__
            # An earlier release did not store the class.
            if is_same or not (is_fused or own.kind):
                return own.contents
        sources = [own] if own else []
        if not own or own.names not in (None, names):
            sources += [each for each in saved if each.names is not None or not own]
        if label.endswith(SCHEDULED):
            sources = [each for each in sources if each is own or each.names is not None]
        found: dict[str, tuple[_Saved, _State]] = {}
        for source in reversed(sources):
            states = self._states_of(source, label if source is own else None)
            found |= {name: (source, state) for name, state in states.items() if state}
        return self._assemble(label, own, found)

    def _states_of(self, source: _Saved, heir: str | None) -> dict[str, _State]:
        if source.has_slots:
            return {name: slots for name, slots in self._slots.items() if slots.get("step")}
        names = source.names if heir is None else source.names or self._names[heir]
        if names is None:
            return {}
        if not _is_state_dict(source.contents) or len(source.states()) != len(names):
            raise Error(
                f"the checkpoint's optimizer has another form than this one; {_REMEDY}",
                "precondition",
            )
        pairs = zip(names, source.states(), strict=True)
        return {name: state for name, state in pairs if not source.is_fused or state.get("step")}

    def _assemble(
        self, label: str, own: _Saved | None, found: dict[str, tuple[_Saved, _State]]
    ) -> dict[str, Any]:
        optimizer, names = self._optimizers[label], iter(enumerate(self._names[label]))
        options = own.contents["param_groups"] if own else optimizer.param_groups
        if len(options) != len(optimizer.param_groups):
            raise Error(
                f"the checkpoint's optimizer has {len(options)} parameter groups, and this one has "
                f"{len(optimizer.param_groups)}; {_REMEDY}",
                "precondition",
            )
        states, groups = {}, []
        for group, theirs in zip(optimizer.param_groups, options, strict=True):
            members = [(parameter, *next(names)) for parameter in group["params"]]
            stock = _stock_state(optimizer, group) if members else None
            for parameter, index, name in members:
                if name in found and (
                    state := _fit(optimizer, stock, parameter, name, *found[name])
                ):
                    states[index] = state
            kept = {key: value for key, value in theirs.items() if key != "param_names"}
            groups.append(group | kept | {"params": [index for _, index, _ in members]})
        return {"state": states, "param_groups": groups}

    def _warn_of_unused(self, unused: list[_Saved], heirs: Mapping[str, _Saved]) -> None:
        trained = {name for names in self._names.values() for name in names}
        for each in unused:
            # An earlier release's may be the first one again, under its name in `state`.
            if not trained.issuperset(each.names) if each.names else len(heirs) < len(self._names):
                logging.getLogger("rumor").warning(
                    "rumor: join() was not given the checkpoint's %s, whose state is left behind",
                    f"{each.kind} of '{each.names[0]}'" if each.names else f"'{each.label}'",
                )


def _fit(
    optimizer: Optimizer,
    stock: _State | None,
    parameter: torch.Tensor,
    name: str,
    source: _Saved,
    state: _State,
) -> _State:
    """One parameter's saved state, as this optimizer keeps it."""
    kind, saved = type(optimizer).__name__, _moments(state)
    if isinstance(optimizer, Fused):
        wanted = _moments(optimizer._slots_of(parameter))
        if saved and (saved <= wanted or wanted <= saved):
            return state
        if not saved:
            return {} if wanted else state
    elif source.kind == kind and not source.is_fused:
        return state
    elif not saved:
        return {}
    elif stock is not None and _moments(stock) <= saved:
        step = {"step": torch.tensor(float(state["step"]))} if "step" in stock else {}
        return step | {moment: state[moment].to(parameter.dtype) for moment in _moments(stock)}
    raise Error(
        f"the checkpoint has {' and '.join(sorted(saved))} for '{name}', which this {kind} cannot "
        f"take up; {_REMEDY}",
        "precondition",
    )
