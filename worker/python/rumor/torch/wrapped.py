"""Averaging and recovery around any other optimizer."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from rumor._abi import Info
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._weight_copies import WeightCopies, may_keep_copies
from rumor.torch.optimizer import (
    Optimizer,
    foreign_step,
    group_options,
    load_exactly,
    set_group_options,
    tune_rates,
)


class _Wrapping:
    """All that wrapping adds to an optimizer's attributes."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.step = foreign_step(optimizer)
        self.is_stepping = False
        self.clips = False
        self.info = Info()
        self.copies: WeightCopies | None = None
        self.keeps_copies = False
        # While its state is only for show: the versions of the tensors in that.
        self.blank_versions: list[int] | None = None


class Wrapped(Optimizer):
    """Comes before an optimizer's own class, which updates. A second pass mixes."""

    _own_class: ClassVar[type[torch.optim.Optimizer]]
    _wrapping: _Wrapping

    def __reduce__(self) -> tuple[Callable[..., Optimizer], tuple[Any, ...]]:
        plain = object.__new__(self._own_class)
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OUR_NAMES})
        return _wrap_again, (plain, self._wrapping.clips)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_in_job("add_param_group")
        self._engine = None
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._wrapping.blank_versions = None
        super().load_state_dict(state_dict)

    def _state_versions(self) -> list[int]:
        values = (value for state in self.state.values() for value in state.values())
        return [value._version for value in values if torch.is_tensor(value)]

    def _show_blank_state(self) -> None:
        """Only its own step knows the form. The rates are 0, so that changes no weight."""
        options = copy.deepcopy(group_options(self))
        self._take_own_step()
        set_group_options(self, options)
        for state in self.state.values():
            if "step" in state:
                state["step"] = state["step"] * 0
        self._wrapping.blank_versions = self._state_versions()

    def _follow_state(self) -> None:
        own = self._wrapping
        # Unless the script has loaded values into it.
        if own.blank_versions is not None and own.blank_versions == self._state_versions():
            self.state.clear()
        own.blank_versions = None

    def _clip_limits(self) -> list[float]:
        return super()._clip_limits() if self._wrapping.clips else []

    def _set_max_grad_norm(self, limit: float) -> None:
        super()._set_max_grad_norm(limit)
        self._wrapping.clips = True

    def _describe(self) -> dict[str, Any]:
        return {"kind": "none"}

    def _extra_state(self) -> dict[str, Any]:
        return self.state_dict()

    def _load_extra_state(self, extra: dict[str, Any]) -> None:
        load_exactly(self, extra)

    def _enter_job(self, step: Callable[[], None], info: Info) -> None:
        super()._enter_job(step, info)
        self._wrapping.info = info
        self._wrapping.copies = WeightCopies(self, self._own_class)

    def _leave_job(self) -> None:
        super()._leave_job()
        self._wrapping.info, self._wrapping.copies = Info(), None

    def _doubt_mixing(self) -> str:
        # Not every copy can be noticed, and none before some steps.
        if may_keep_copies(self._own_class):
            return f"the optimizer {type(self).__name__} may keep its own copy of the weights"
        return ""

    def _check_mixable(self) -> None:
        if self._wrapping.keeps_copies:
            raise Error(
                f"{type(self).__name__} keeps its own copy of the weights and would write it "
                "over every mix; use the algorithm allreduce, or one of rumor.torch's optimizers, "
                "whose fp32 masters are mixed"
            )

    def _tune_engine(self, engine: Engine) -> None:
        tune_rates(self, engine)

    def _pass_gradients(self, engine: Engine) -> None:
        self._own_gradients.unscale()
        # The library reads gradients only to average them, for which it makes them dense.
        if self._wrapping.info.shares_gradients:
            self._own_gradients.note_sparsity()
            engine.bind_gradients()

    def _step_alone(self) -> None:
        self._own_gradients.unscale()
        info = Info(lr_scale=1)
        info.gradient_norm = math.sqrt(self._measure_gradients(info))
        self._update_weights(info)

    def _take_own_step(self) -> None:
        own = self._wrapping
        own.is_stepping = True
        try:
            (own.step or functools.partial(self._own_class.step, self))()
        finally:
            own.is_stepping = False

    def _refuse_bypass(self) -> None:
        """As its own step begins."""
        if self._step_in_job and not self._wrapping.is_stepping:
            raise Error(
                f"this `step` of {type(self).__name__} was looked up before joining, and would "
                "update one worker alone; call rt.convert(optimizer) before keeping or compiling it"
            )

    def _apply_gradients(self) -> None:
        own = self._wrapping
        self._follow_state()
        self._own_gradients.restore_sparsity()
        self._take_own_step()
        if own.copies and own.copies.updates_left and self._own_gradients.present():
            own.keeps_copies |= own.copies.are_kept()


# What an optimizer's own class must leave to the wrapping.
_OUR_NAMES = {
    name
    for name in (*vars(Optimizer), *vars(Wrapped), *Wrapped.__annotations__)
    if name.startswith("_") and not name.startswith("__")
} - {"_step_supports_amp_scaling"}


@functools.cache
def _wrapped_class(own: type[torch.optim.Optimizer]) -> type[Wrapped]:
    @functools.wraps(Optimizer.step)
    def step(self: Wrapped, closure: Callable[[], Any] | None = None) -> Any:
        return Optimizer.step(self, closure)

    # The optimizer's own step runs the hooks, so they run once, and see the mean gradients.
    vars(step)["hooked"] = True
    return type(own.__name__, (Wrapped, own), {"_own_class": own, "step": step})


def _wrap_again(optimizer: torch.optim.Optimizer, clips: bool) -> Optimizer:
    wrapped = wrap(optimizer)
    assert isinstance(wrapped, Wrapped)
    wrapped._wrapping.clips = clips
    return wrapped


def may_communicate(optimizer: Optimizer) -> bool:
    """On DTensors, as one does that is not element-wise."""
    return isinstance(optimizer, Wrapped) and (
        may_keep_copies(optimizer._own_class)
        or optimizer._own_class.__name__ in ("Muon", "Adafactor")
    )


def wrap(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Let any optimizer join a job, with its own arithmetic. It is changed in place."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    kind = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"a {kind} is no torch.optim.Optimizer")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise Error("LBFGS evaluates its closure many times in a step, so it cannot join a job")
    if taken := sorted(_OUR_NAMES.intersection(dir(optimizer))):
        raise Error(f"{kind} has an attribute '{taken[0]}', which wrapping needs; rename it")
    wrapping = _Wrapping(optimizer)
    vars(optimizer).pop("step", None)
    own_class: Any = type(optimizer)
    optimizer.__class__ = _wrapped_class(own_class)
    assert isinstance(optimizer, Wrapped)
    optimizer._wrapping = wrapping
    optimizer._step_supports_amp_scaling = True
    return optimizer
