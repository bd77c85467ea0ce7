"""What `prepare` does within a job, for Trainer and Accelerator alike."""

import functools
from collections.abc import Iterable
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer

import rumor.torch as rt
from rumor._worker import is_in_job
from rumor.errors import Error
from rumor.torch._tensors import parameters_of

# An optimizer must know of clipping when it joins, and a script names its limit only in a step.
NO_LIMIT = 1e30


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def stock_loader(loader: Any) -> Any:
    """The loader as the script made it, which Rumor shards."""
    return getattr(loader, "_rumor_stock", loader)


class Preparing(accelerate.Accelerator):
    """It has no attributes of its own, so a Trainer's accelerator can be given this class."""

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if is_in_job():
            own_limit = unwrapped(optimizer).defaults.get("max_grad_norm")
            rt.convert(unwrapped(optimizer), max_grad_norm=None if own_limit else NO_LIMIT)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        if not is_in_job():
            return super().prepare_data_loader(data_loader, *args, **options)
        # Otherwise only the main process would read a stream, also for an evaluation.
        self.dataloader_config.dispatch_batches = False
        prepared = super().prepare_data_loader(data_loader, *args, **options)
        prepared._rumor_stock = stock_loader(data_loader)
        return prepared

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """The mean gradient exists only within the step, so the optimizer clips it there."""
        parameters = list(parameters)
        optimizer = self._find_optimizer(parameters) if is_in_job() and norm_type == 2 else None
        if not optimizer:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        for group in optimizer.param_groups:
            group["max_grad_norm"] = min(float(max_norm), NO_LIMIT)
        return self._measure(parameters)

    def _find_optimizer(self, parameters: list[torch.Tensor]) -> Any:
        """The only one that has any of these parameters, if they are all that it trains."""
        clipped = set(map(id, parameters))
        found = []
        for optimizer in self._optimizers:
            trained = {id(p) for p in parameters_of(optimizer) if p.requires_grad}
            if trained & clipped:
                found.append(optimizer if trained <= clipped else None)
        return found[0] if len(found) == 1 else None

    def _measure(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """What clip_grad_norm_ returns. A Trainer logs the mean's norm instead."""
        return torch.zeros(())


def _refuse_stock_classes() -> None:
    """Since each worker seems alone to them, they would train as that many separate jobs."""
    stock = accelerate.Accelerator.prepare_optimizer

    @functools.wraps(stock)
    def prepare_optimizer(accelerator: Any, *args: Any, **options: Any) -> Any:
        if is_in_job() and not isinstance(accelerator, Preparing):
            raise Error(
                "a stock Trainer or Accelerator would train alone on each worker of this job; use "
                "rumor.transformers.Trainer, rumor.transformers.adapt(YourTrainer) or "
                "rumor.accelerate.Accelerator",
                "precondition",
            )
        return stock(accelerator, *args, **options)

    accelerate.Accelerator.prepare_optimizer = prepare_optimizer


_refuse_stock_classes()
