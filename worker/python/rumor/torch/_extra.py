"""The Python side of a worker's state: parameter groups, schedulers, scalers and the like."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rumor.errors import Error
from rumor.torch._generators import is_generator
from rumor.torch._kept import Kept
from rumor.torch._model_state import Remainder
from rumor.torch._other_optimizers import OtherOptimizers
from rumor.torch._packing import check_loadable
from rumor.torch._schedules import Schedules
from rumor.torch._settings import Settings
from rumor.torch._several import LISTED, Several
from rumor.torch._shadows import Shadows, travelling
from rumor.torch._succession import Succession
from rumor.torch._tensors import ModelTensors
from rumor.torch.batches import Order
from rumor.torch.optimizer import Optimizer
from rumor.torch.wrapped import Wrapped


def _replaces_its_state(optimizer: Optimizer) -> bool:
    """One with its own way of loading may write into the tensors that it has."""
    return (
        isinstance(optimizer, Wrapped)
        and optimizer._own_class.load_state_dict is torch.optim.Optimizer.load_state_dict
        and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
    )


def _state_of(value: Any) -> Any:
    if isinstance(value, Optimizer):
        return value._extra_state()
    return value if isinstance(value, dict) else value.state_dict()


class Extra:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], order: Order
    ) -> None:
        self._named = {
            name: travelling(value) for name, value in state.items() if not is_generator(value)
        }
        for name, value in self._named.items():
            if not isinstance(value, dict) and not hasattr(value, "load_state_dict"):
                raise TypeError(
                    f"state['{name}'] must be a dict or a random generator, or have load_state_dict"
                )
        self._members = optimizer.members if isinstance(optimizer, Several) else [optimizer]
        self._optimizer = self._members[0]
        self._order = order
        self.kept = Kept()
        others = {k: v for k, v in self._named.items() if isinstance(v, Optimizer)}
        loose = {name: other for name, other in others.items() if not name.startswith(LISTED)}
        self.tensors = ModelTensors(model, self._members, self._named, loose)
        self.shadows = Shadows(self._named, self.tensors)
        self.succession = Succession({"": self._optimizer, **others}, self.tensors)
        self.schedules = Schedules(self._named)
        self.other_optimizers = OtherOptimizers(self._members, self.tensors)
        self._settings = Settings(self._optimizer, self._named)
        self._remainder = Remainder(model, self.tensors)
        # Now, and not on the day that a worker dies.
        self.check()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer._extra_state(),
            "optimizers": self.succession.describe(),
            "objects": {name: _state_of(value) for name, value in self._named.items()},
            "model": self._remainder.state_dict(),
            "other_optimizers": self.other_optimizers.state_dict(),
            "schedules": self.schedules.state_dict(),
            "settings": self._settings.state_dict(),
            "order": self._order.state_dict(),
            "kept": self.kept.state_dict(),
        }

    def check(self) -> None:
        """Refuse a state that could be saved but never loaded."""
        state = self.state_dict()
        check_loadable(state["optimizer"], "the optimizer's state")
        check_loadable(state["model"], "the model's state_dict")
        for name, value in state["objects"].items():
            check_loadable(value, f"state['{name}']")
        for name, value in state["other_optimizers"].items():
            check_loadable(value, f"the state of the {name}")

    def make_room(self) -> None:
        """Before a state is unpacked: drop the moments that it will replace."""
        for optimizer in self._members:
            if _replaces_its_state(optimizer):
                optimizer.state.clear()

    def load_state_dict(self, state: Mapping[str, Any], is_resume: bool) -> None:
        self.shadows.note_restore()
        if is_resume:
            state = self.succession.rearrange(state, set(self._named))
        saved = state["objects"]
        if missing := self._named.keys() - saved.keys():
            raise Error(f"the job's state has no '{min(missing)}', which was given to join()")
        for name, value in self._named.items():
            if isinstance(value, dict):
                value.clear()
                value.update(saved[name])
            elif isinstance(value, Optimizer):
                value._load_extra_state(saved[name])
            else:
                value.load_state_dict(saved[name])
        self._optimizer._load_extra_state(state["optimizer"])
        if "model" in state:
            self._remainder.load_state_dict(state["model"])
        self.other_optimizers.load_state_dict(state.get("other_optimizers", {}))
        self.schedules.load_state_dict(state.get("schedules", {}), state.get("step", 0))
        self._order.load_state_dict(state.get("order", {}), is_resume)
        self.kept.load_state_dict(state.get("kept", {}), is_resume)
        if is_resume:
            self._settings.resume(state.get("settings", {}), self.schedules)
        else:
            self._settings.heal(state.get("settings", {}))
