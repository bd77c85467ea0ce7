"""The gradients of an update that the library does not make: unscaling, checking and clipping."""

import math

import torch

from rumor.torch._entry import Entry
from rumor.torch._tensors import parameters_of


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    values = list(map(_values, gradients)) or [torch.zeros(1)]
    norms: list[torch.Tensor] = []
    if narrow := [each for each in values if each.element_size() < 4]:
        norms += torch._foreach_norm(narrow, 2, torch.float32)
    if wide := [each for each in values if each.element_size() >= 4]:
        norms += torch._foreach_norm(wide, 2)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).square().sum().sqrt()


class Gradients:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.norm = torch.tensor(math.nan)
        self.are_usable = True
        # By a parameter's id: how many dimensions of its gradients are sparse.
        self._sparse_dims: dict[int, int] = {}

    def present(self) -> list[torch.Tensor]:
        return [p.grad for p in parameters_of(self._optimizer) if p.grad is not None]

    def unscale(self) -> None:
        """As a GradScaler asks. Each replica has a scale of its own, so it comes before a mean."""
        scale = getattr(self._optimizer, "grad_scale", None)
        if scale is not None and (gradients := self.present()):
            torch._foreach_div_(gradients, scale.reshape(()))
        self.are_usable = not getattr(self._optimizer, "found_inf", False)

    def note_sparsity(self) -> None:
        """Before they are made dense for a mean."""
        for parameter in parameters_of(self._optimizer):
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                self._sparse_dims[id(parameter)] = gradient.sparse_dim()

    def add(self, entry: Entry) -> None:
        """Room for the mean of a gradient that only peers have."""
        if entry.is_sparse or isinstance(self._optimizer, torch.optim.SparseAdam):
            self._sparse_dims.setdefault(id(entry.tensor), 1)
        entry.tensor.grad = torch.zeros_like(entry.tensor)

    def restore_sparsity(self) -> None:
        for parameter in parameters_of(self._optimizer) if self._sparse_dims else ():
            if parameter.grad is not None and (dims := self._sparse_dims.get(id(parameter))):
                parameter.grad = parameter.grad.to_sparse(dims)

    def measure(self) -> None:
        """Replicas that share gradients must all decide on the update from their mean."""
        self.norm = _norm(self.present())
        self.are_usable = bool(self.norm.isfinite())

    def clip(self, limits: list[float | None]) -> None:
        """By the norm that was measured, with a limit for each group."""
        norm = float(self.norm)
        for group, limit in zip(self._optimizer.param_groups, limits, strict=True):
            if limit and norm > limit:
                gradients = [p.grad for p in group["params"] if p.grad is not None]
                if gradients:
                    torch._foreach_mul_(gradients, limit / norm)
