"""Lightning's clipping by norm, moved into the optimizer, where it sees the mean gradient."""

from collections.abc import Callable
from typing import Any

import torch

import rumor.torch as rt
from rumor.lightning._framework import Trainer, pl

# An optimizer that is to clip at some steps must have a limit at all of them.
_NO_LIMIT = 1e30
is_overridden = pl.utilities.model_helpers.is_overridden


class Clipping:
    def __init__(self, trainer: Trainer, optimizers: list[torch.optim.Optimizer]) -> None:
        module = trainer.lightning_module
        self._plugin = trainer.precision_plugin
        self._is_custom = not module.automatic_optimization or is_overridden(
            "configure_gradient_clipping", module
        )
        by_value = trainer.gradient_clip_algorithm == "value"
        self._limit = _NO_LIMIT if self._is_custom else 0 if by_value else trainer.gradient_clip_val
        self._reads_gradients = (
            self._is_custom
            or by_value
            or is_overridden("on_before_optimizer_step", module)
            or any(
                is_overridden("on_before_optimizer_step", c, pl.Callback) for c in trainer.callbacks
            )
        )
        # One with a limit of its own keeps it.
        self._managed = [
            o for o in optimizers if self._limit and not o.defaults.get("max_grad_norm")
        ]
        # It is clipped here instead, which a scale would spoil.
        self._reads_gradients |= bool(self._limit) and len(self._managed) < len(optimizers)
        self.set_limits()

    def set_limits(self) -> None:
        """Also after a checkpoint has brought other options."""
        for optimizer in self._managed:
            rt.convert(optimizer, max_grad_norm=self._limit)

    def _set_limit(self, optimizer: torch.optim.Optimizer, limit: Any) -> bool:
        is_managed = any(each.param_groups is optimizer.param_groups for each in self._managed)
        for group in optimizer.param_groups if is_managed else ():
            group["max_grad_norm"] = float(limit)
        return is_managed

    def clip_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        clip_val: float = 0,
        gradient_clip_algorithm: Any = "norm",
    ) -> None:
        """In place of the precision plugin's."""
        if clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            self._plugin.clip_grad_by_value(optimizer, clip_val)
        elif not self._set_limit(optimizer, clip_val):
            self._plugin.clip_grad_by_norm(optimizer, clip_val)

    def with_unscaling(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any], is_automatic: bool
    ) -> Callable[[], Any]:
        """Rumor's optimizers unscale as they step, which is too late for a hook that looks."""
        scaler = getattr(self._plugin, "scaler", None)
        if scaler is None or not self._reads_gradients:
            return closure

        def unscaling() -> Any:
            loss = closure()
            if loss is not None or not is_automatic:
                scaler.unscale_(optimizer)
            return loss

        return unscaling

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_custom:
            self._set_limit(optimizer, _NO_LIMIT)
