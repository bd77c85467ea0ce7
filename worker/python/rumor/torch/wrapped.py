"""Gossip and recovery around any other optimizer."""

from typing import Any

import torch

from rumor.torch._engine import Engine
from rumor.torch.optimizer import Optimizer


class Wrapped(Optimizer):
    """The inner optimizer updates and keeps the groups and state. A second pass mixes."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self._overflowed = False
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
        self.load_state_dict(extra)

    def _gradients(self) -> list[torch.Tensor]:
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def _prepare(self, engine: Engine) -> None:
        # SlowMo needs to know the rate.
        for index, group in enumerate(self.param_groups):
            engine.tune(index, {"lr": float(group.get("lr") or 1)})
        scale = getattr(self, "grad_scale", None)
        if scale is not None and (gradients := self._gradients()):
            torch._foreach_div_(gradients, scale.reshape(()))
        self._overflowed = bool(getattr(self, "found_inf", False))

    def _step_alone(self, engine: Engine) -> None:
        self.update()

    def update(self, lr_scale: float = 1, is_shared: bool = False) -> None:
        """The inner step. Replicas that share gradients must all decide on it from their mean."""
        if is_shared:
            norms = torch._foreach_norm(self._gradients() or [torch.zeros(1)], float("inf"))
            if not torch.stack([norm.float() for norm in norms]).isfinite().all():
                return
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


def wrap(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Let any optimizer join a job. From then on, step the one that this returns."""
    return optimizer if isinstance(optimizer, Optimizer) else Wrapped(optimizer)
