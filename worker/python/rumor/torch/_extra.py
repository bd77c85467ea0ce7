"""The Python side of a worker's state: parameter groups, schedulers, scalers and the like."""

import copy
import io
import numbers
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rumor.errors import Error
from rumor.torch.optimizer import Optimizer, group_options, set_group_options


def _plain(value: Any) -> Any:
    """NumPy's numbers, which schedules often return, would be refused on loading."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _unpack(packed: bytes) -> Any:
    try:
        # These bytes come from peers and files, so they may not run code.
        return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as refusal:
        raise Error(
            "the state given to join() must hold only tensors, numbers, text and containers of "
            f"them: {refusal}"
        ) from refusal


class Extra:
    def __init__(self, optimizer: Optimizer, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if not isinstance(value, dict) and not hasattr(value, "load_state_dict"):
                raise TypeError(f"state['{name}'] must be a dict or have load_state_dict")
        self._optimizer = optimizer
        self._objects = dict(objects)
        self._schedulers = [
            value
            for value in objects.values()
            if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)
        ]
        # The step that the schedulers are ready for.
        self._step = 0
        self._rewind_to: Any = None
        # Now, and not on the day that a worker dies.
        _unpack(self.pack())

    def pack(self) -> bytes:
        objects = {
            name: value if isinstance(value, dict) else value.state_dict()
            for name, value in self._objects.items()
        }
        state = {
            "step": self._step,
            "optimizer": self._optimizer._extra_state(),
            "objects": objects,
        }
        packed = io.BytesIO()
        torch.save(_plain(state), packed)
        return packed.getvalue()

    def load(self, packed: bytes) -> None:
        state = _unpack(packed)
        if missing := self._objects.keys() - state["objects"].keys():
            raise Error(f"the job's state has no '{min(missing)}', which was given to join()")
        for name, value in self._objects.items():
            if isinstance(value, dict):
                value.clear()
                value.update(state["objects"][name])
            else:
                value.load_state_dict(state["objects"][name])
        self._optimizer._load_extra_state(state["optimizer"])
        self._step = state["step"]

    def count_step(self, was_taken: bool) -> None:
        """The caller is about to step its schedulers, whether or not the step was taken."""
        if was_taken:
            self._step += 1
        else:
            states = [scheduler.state_dict() for scheduler in self._schedulers]
            self._rewind_to = copy.deepcopy((states, group_options(self._optimizer)))

    def rewind(self) -> None:
        """Undo what the caller did to its schedulers for a step that was not taken."""
        if self._rewind_to:
            (states, options), self._rewind_to = self._rewind_to, None
            for scheduler, state in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            set_group_options(self._optimizer, options)

    def catch_up(self, step: int) -> None:
        """After a jump, advance the schedulers that the caller steps at every step."""
        if step > self._step:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of")
                for scheduler in self._schedulers:
                    if 2 * scheduler.last_epoch > self._step:
                        for _ in range(step - self._step):
                            scheduler.step()
        self._step = step
