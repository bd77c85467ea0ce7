"""Several optimizers in one job. Each of their steps is a substep of the job's."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from rumor._abi import Info, Role
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry
from rumor.torch._shards import local
from rumor.torch._tensors import parameters_of
from rumor.torch.conversion import convert
from rumor.torch.optimizer import Optimizer, tune_rates

# In `state`, before the index of an optimizer that was given in a list.
LISTED = "optimizer #"
# After the name of its scheduler.
SCHEDULED = ".optimizer"
# A critic takes about five updates in one step.
_MOST_MISSED = 20
_Stamp = list[tuple["weakref.ref[torch.Tensor]", int] | None]


def _version(gradient: torch.Tensor) -> int:
    return gradient._version + local(gradient)._version


def _stamp(parameters: list[torch.Tensor]) -> _Stamp:
    return [None if p.grad is None else (weakref.ref(p.grad), _version(p.grad)) for p in parameters]


def _is_unchanged(parameters: list[torch.Tensor], stamp: _Stamp) -> bool:
    return all(
        p.grad is None
        if mark is None
        else p.grad is not None and p.grad is mark[0]() and _version(p.grad) == mark[1]
        for p, mark in zip(parameters, stamp, strict=True)
    )


class LoopBody:
    """Entered while `run.steps` waits for the script, and so will end the step itself."""

    def __init__(self) -> None:
        self.depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class Several(Optimizer):
    """Stands for them all before the library, which averages their gradients and mixes."""

    def __init__(self, members: list[Optimizer], last: Optimizer) -> None:
        self.members = members
        # Outside run.steps, its step ends the job's.
        self.last = last
        self._parameters = list(map(parameters_of, members))
        self._ids = [set(map(id, parameters)) for parameters in self._parameters]
        # Within a substep: the parameters whose gradients are bound.
        self._chosen: set[int] | None = None
        self._is_stepping = False
        # By a member's index: its gradients as they were when they were averaged with another's.
        self._means: dict[int, _Stamp] = {}
        # By a member's index: its latest updates in a row that came after their step had ended.
        self._missed: dict[int, int] = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def _describe(self) -> dict[str, Any]:
        return {"kind": "none"}

    def _build_engine(self, entries: list[Entry]) -> Engine:
        engine = super()._build_engine(entries)
        trained = {id(entry.tensor): entry for entry in entries if entry.role == Role.TRAINABLE}
        for member in self.members:
            member._become_member(trained)
        return engine

    def enter_job(self, take_substep: Callable[[Optimizer], None], info: Info) -> None:
        for member in self.members:
            member._enter_job(functools.partial(take_substep, member), info)

    def _leave_job(self) -> None:
        for member in self.members:
            member._leave_job()

    def _follow_state(self) -> None:
        for member in self.members:
            member._follow_state()

    def _doubt_mixing(self) -> str:
        return next(filter(None, (member._doubt_mixing() for member in self.members)), "")

    def _check_mixable(self) -> None:
        for member in self.members:
            member._check_mixable()

    def _tune_engine(self, engine: Engine) -> None:
        tune_rates(self, engine)

    def _pass_gradients(self, engine: Engine) -> None:
        """The step itself has none."""
        self._means.clear()

    def miss_substep(self, member: Optimizer) -> None:
        """Now and then that is what being away costs. At every step it would never train."""
        index = self.members.index(member)
        self._missed[index] = self._missed.get(index, 0) + 1
        if self._missed[index] > _MOST_MISSED:
            raise Error(
                f"optimizer {index} keeps stepping after run.away() or run.averaged(), which end "
                "the step, so its updates are lost; call those after the last optimizer"
            )

    def take_substep(
        self, member: Optimizer, info: Info, is_first: bool, call: Callable[[int, bool], None]
    ) -> None:
        """A step's first substep averages every optimizer's gradients, which can so travel during
        the backward pass. That changes no later mean, whatever is added to them in between."""
        engine, index = self._need_engine(), self.members.index(member)
        self._missed.pop(index, None)
        stamp = self._means.pop(index, None)
        are_means = stamp is not None and _is_unchanged(self._parameters[index], stamp)
        # The others' are still multiplied by a scale, and each replica has its own.
        shares_all = is_first and info.shares_gradients and not member._own_gradients.have_scaler
        self._chosen, self._is_stepping = None if shares_all else self._ids[index], True
        try:
            engine.check_frozen()
            member._own_gradients.unscale()
            if info.shares_gradients:
                for each in self.members if shares_all else [member]:
                    each._own_gradients.note_sparsity()
                engine.bind_gradients(self._chosen)
            call(index + 1, are_means)
        finally:
            self._chosen, self._is_stepping = None, False
            engine.drop_gradients()
        if shares_all:
            self._means = {i: _stamp(p) for i, p in enumerate(self._parameters) if i != index}

    def _add_gradient(self, entry: Entry) -> None:
        owners = zip(self.members, self._ids, strict=True)
        next(member for member, ids in owners if id(entry.tensor) in ids)._own_gradients.add(entry)
        self._need_engine().bind_gradients(self._chosen)

    def _measure_gradients(self, info: Info) -> float:
        return self.members[info.substep - 1]._measure_gradients(info) if info.substep else 0

    def _update_weights(self, info: Info) -> None:
        if not info.substep:
            return
        self.members[info.substep - 1]._update_weights(info)
        # It has followed its peers' substep, and has no script to clear the gradients.
        if not self._is_stepping:
            engine = self._need_engine()
            engine.drop_gradients()
            for tensor in engine.updated:
                tensor.grad = None


def _named_in(state: Mapping[str, Any]) -> dict[str, torch.optim.Optimizer]:
    """Its optimizers, also those that it names only through their schedulers."""
    direct = {k: v for k, v in state.items() if isinstance(v, torch.optim.Optimizer)}
    return direct | {
        name + SCHEDULED: value.optimizer
        for name, value in state.items()
        if isinstance(value, LRScheduler)
    }


def unite(
    given: torch.optim.Optimizer | Sequence[torch.optim.Optimizer], state: Mapping[str, Any]
) -> tuple[Optimizer, dict[str, Any]]:
    """Convert all optimizers. Returns the one to join with, and `state` with all but the first."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    if not listed:
        raise Error("join needs an optimizer, and was given an empty list")
    members = list(map(convert, listed))
    if len(set(map(id, members))) < len(members):
        raise Error("join was given the same optimizer twice")
    last = members[-1]
    others = {f"{LISTED}{i}": member for i, member in enumerate(members) if i}
    for name, optimizer in _named_in(state).items():
        # A framework's wrapper has the groups of the optimizer within it.
        if not any(optimizer.param_groups is member.param_groups for member in members):
            others[name] = convert(optimizer)
            members.append(others[name])
    rest = {k: v for k, v in state.items() if not isinstance(v, torch.optim.Optimizer)}
    return Several(members, last) if others else last, rest | others
