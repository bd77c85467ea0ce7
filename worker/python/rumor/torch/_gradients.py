"""The gradients of an update that is made from Python: unscaling, checking and clipping."""

import contextlib
import math
from collections.abc import Iterator

import torch

from rumor._abi import Info
from rumor.torch._entry import Entry
from rumor.torch._shards import local
from rumor.torch._tensors import parameters_of

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


def _present(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [local(p.grad) for p in parameters if p.grad is not None]


def _sum_squares(gradients: list[torch.Tensor]) -> float:
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms: list[torch.Tensor] = []
    if narrow := [each for each in values if each.element_size() < 4]:
        norms += torch._foreach_norm(narrow, 2, torch.float32)
    if wide := [each for each in values if each.element_size() >= 4]:
        norms += torch._foreach_norm(wide, 2)
    if not norms:
        return 0
    return float(torch.stack([norm.to(norms[0].device) for norm in norms]).square().sum())


def _is_common_update(info: Info) -> bool:
    """Other ranks make it too, or a part of it, so all must decide on it from one figure."""
    return bool(info.shares_gradients or info.workers > info.replicas)


class Gradients:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.norm = math.nan
        self._overflowed = False
        # By a parameter's id: how many dimensions of its gradients are sparse.
        self._sparse_dims: dict[int, int] = {}

    def present(self) -> list[torch.Tensor]:
        return _present(parameters_of(self._optimizer))

    @property
    def have_scaler(self) -> bool:
        return any(hasattr(self._optimizer, name) for name in _SCALER_ATTRIBUTES)

    def unscale(self) -> None:
        """As a GradScaler asks. Each replica has a scale of its own, so it comes before a mean."""
        scale = getattr(self._optimizer, "grad_scale", None)
        if scale is not None and (gradients := self.present()):
            torch._foreach_div_(gradients, scale.reshape(()))
        self._overflowed = bool(getattr(self._optimizer, "found_inf", False))

    @contextlib.contextmanager
    def scaler_hidden(self) -> Iterator[None]:
        """The optimizer's own arithmetic would unscale them again."""
        attributes = vars(self._optimizer)
        hidden = {name: attributes.pop(name) for name in _SCALER_ATTRIBUTES if name in attributes}
        try:
            yield
        finally:
            attributes.update(hidden)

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

    def measure(self, info: Info, limits: list[float]) -> float:
        """This rank's part of the squared norm, or 0 if nothing needs it."""
        return _sum_squares(self.present()) if any(limits) or _is_common_update(info) else 0

    def admit(self, info: Info, limits: list[float]) -> bool:
        """Clip them, with a limit or 0 for each group, and say whether they may be applied."""
        is_common = _is_common_update(info)
        if is_common or any(limits):
            self.norm = info.gradient_norm
        if not math.isfinite(info.gradient_norm) or (self._overflowed and not is_common):
            return False
        for group, limit in zip(self._optimizer.param_groups, limits, strict=False):
            if 0 < limit < self.norm and (gradients := _present(group["params"])):
                torch._foreach_mul_(gradients, limit / self.norm)
        return True
