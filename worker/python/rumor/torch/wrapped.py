"""Gossip and recovery around any other optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from rumor._abi import Info
from rumor.errors import Error
from rumor.torch._engine import Engine
from rumor.torch._entry import Entry
from rumor.torch._tensors import parameters_of
from rumor.torch._weight_copies import WeightCopies, may_keep_copies
from rumor.torch.optimizer import Optimizer, load_exactly


class Wrapped(Optimizer):
    """The inner optimizer updates and keeps the groups and state. A second pass mixes."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self._overflowed = False
        self._info = Info()
        # By a parameter's id: how many dimensions of its gradients are sparse.
        self._sparse_dims: dict[int, int] = {}
        self._copies: WeightCopies | None = None
        self._keeps_copies = False
        # Sets up the hooks of torch.optim without taking over the parameters.
        self.__setstate__({"defaults": inner.defaults})

    # load_state_dict replaces these, so they are looked up each time.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.inner.state

    def __reduce__(self) -> tuple[type["Wrapped"], tuple[torch.optim.Optimizer]]:
        return type(self), (self.inner,)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_in_job("add_param_group")
        self._engine = None
        self.inner.add_param_group(param_group)

    def _describe(self) -> dict[str, Any]:
        return {"kind": "none"}

    def _extra_state(self) -> dict[str, Any]:
        return self.state_dict()

    def _load_extra_state(self, extra: dict[str, Any]) -> None:
        load_exactly(self, extra)

    def _enter_job(self, step: Callable[[], None], info: Info) -> None:
        super()._enter_job(step, info)
        self._info, self._copies = info, WeightCopies(self.inner)

    def _leave_job(self) -> None:
        super()._leave_job()
        self._info, self._copies = Info(), None

    def _doubt_mixing(self) -> str:
        # Not every copy can be noticed, and none before some steps.
        if may_keep_copies(self.inner):
            return f"the optimizer {type(self.inner).__name__} may keep its own copy of the weights"
        return ""

    def _check_mixable(self) -> None:
        if self._keeps_copies:
            raise Error(
                f"{type(self.inner).__name__} keeps its own copy of the weights and would write it "
                "over every mix; use the algorithm allreduce, or one of rumor.torch's optimizers, "
                "whose fp32 masters are mixed"
            )

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in parameters_of(self) if p.grad is not None]

    def _tune(self, engine: Engine) -> None:
        # SlowMo needs to know the rate.
        for index, group in enumerate(self.param_groups):
            engine.tune(index, {"lr": float(group.get("lr") or 1)})

    def _prepare(self, engine: Engine) -> None:
        scale = getattr(self, "grad_scale", None)
        if scale is not None and (gradients := self._gradients()):
            torch._foreach_div_(gradients, scale.reshape(()))
        self._overflowed = bool(getattr(self, "found_inf", False))
        # The library reads gradients only to average them, for which it makes them dense.
        if self._info.shares_gradients:
            for parameter in engine.updated:
                if (gradient := parameter.grad) is not None and gradient.is_sparse:
                    self._sparse_dims[id(parameter)] = gradient.sparse_dim()
            engine.bind_gradients()

    def add_gradient(self, entry: Entry) -> None:
        """Room for the mean of a gradient that only peers have."""
        if entry.is_sparse or isinstance(self.inner, torch.optim.SparseAdam):
            self._sparse_dims.setdefault(id(entry.tensor), 1)
        entry.tensor.grad = torch.zeros_like(entry.tensor)

    def _restore_sparsity(self) -> None:
        for parameter in parameters_of(self):
            if parameter.grad is not None and (dims := self._sparse_dims.get(id(parameter))):
                parameter.grad = parameter.grad.to_sparse(dims)

    def _step_alone(self, engine: Engine) -> None:
        self.update()

    def update(self, lr_scale: float = 1) -> None:
        """The inner step. Replicas that share gradients must all decide on it from their mean."""
        if self._info.shares_gradients:
            norms = torch._foreach_norm(self._gradients() or [torch.zeros(1)], float("inf"))
            if not torch.stack([norm.float() for norm in norms]).isfinite().all():
                return
            if self._sparse_dims:
                self._restore_sparsity()
        elif self._overflowed:
            return
        scaled = [group for group in self.param_groups if lr_scale != 1 and group.get("lr")]
        rates = [group["lr"] for group in scaled]
        try:
            for group in scaled:
                group["lr"] = group["lr"] * lr_scale
            self.inner.step()
        finally:
            for group, rate in zip(scaled, rates, strict=True):
                group["lr"] = rate
        if self._copies and self._copies.updates_left and self._gradients():
            self._keeps_copies |= self._copies.are_kept()


def wrap(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Let any optimizer join a job. From then on, step the one that this returns."""
    return optimizer if isinstance(optimizer, Optimizer) else Wrapped(optimizer)
