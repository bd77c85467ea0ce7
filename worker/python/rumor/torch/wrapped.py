"""Averaging and recovery around any other optimizer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from rumor._abi import Info
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry
from rumor.torch._gradients import Gradients
from rumor.torch._weight_copies import WeightCopies, may_keep_copies
from rumor.torch.optimizer import Optimizer, foreign_step, load_exactly, scaled_rates

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


class _Wrapping:
    """All that wrapping adds to an optimizer's attributes."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.step = foreign_step(optimizer)
        self.gradients = Gradients(optimizer)
        self.clips = False
        self.info = Info()
        self.copies: WeightCopies | None = None
        self.keeps_copies = False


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

    def grad_norm(self) -> torch.Tensor:
        return self._wrapping.gradients.norm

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
        # SlowMo needs to know the rate.
        for index, group in enumerate(self.param_groups):
            engine.tune(index, {"lr": float(group.get("lr") or 1)})

    def _pass_gradients(self, engine: Engine) -> None:
        self._wrapping.gradients.unscale()
        # The library reads gradients only to average them, for which it makes them dense.
        if self._wrapping.info.shares_gradients:
            self._wrapping.gradients.note_sparsity()
            engine.bind_gradients()

    def _add_gradient(self, entry: Entry) -> None:
        self._wrapping.gradients.add(entry)

    def _step_alone(self) -> None:
        self._wrapping.gradients.unscale()
        self._update_weights(1)

    def _update_weights(self, lr_scale: float) -> None:
        own, gradients = self._wrapping, self._wrapping.gradients
        if own.clips or own.info.shares_gradients:
            gradients.measure()
        if not gradients.are_usable:
            return
        if own.clips:
            usual = self.defaults["max_grad_norm"]
            gradients.clip([group.get("max_grad_norm", usual) for group in self.param_groups])
        gradients.restore_sparsity()
        with scaled_rates(self, lr_scale), _scaler_hidden(self):
            own.step() if own.step else self._own_class.step(self)
        if own.copies and own.copies.updates_left and gradients.present():
            own.keeps_copies |= own.copies.are_kept()


# What an optimizer's own class must leave to the wrapping.
_OUR_NAMES = {
    name
    for name in (*vars(Optimizer), *vars(Wrapped), *Wrapped.__annotations__)
    if name.startswith("_") and not name.startswith("__")
} - {"_step_supports_amp_scaling"}


@contextlib.contextmanager
def _scaler_hidden(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Its own step would unscale the gradients again."""
    attributes = vars(optimizer)
    hidden = {name: attributes.pop(name) for name in _SCALER_ATTRIBUTES if name in attributes}
    try:
        yield
    finally:
        attributes.update(hidden)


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
    optimizer.__class__ = _wrapped_class(type(optimizer))
    assert isinstance(optimizer, Wrapped)
    optimizer._wrapping = wrapping
    optimizer._step_supports_amp_scaling = True
    return optimizer
