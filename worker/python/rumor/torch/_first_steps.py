"""Hashes of a script's first steps, by which the job learns that all replicas read one batch."""

import contextlib
import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from rumor.torch._shards import local

_HASHED_STEPS = 3
# A gradient scaler may overflow for this long.
_MOST_STEPS = 32
_MOST_INPUTS = 256
_MOST_WHOLE_ELEMENTS = 1 << 16


def _condense(tensor: torch.Tensor) -> list[torch.Tensor]:
    """On the host. A large one's sums by row and by column tell batches apart as well."""
    tensor = local(tensor).detach().to_dense()
    parts = [tensor]
    if tensor.numel() > _MOST_WHOLE_ELEMENTS and tensor.dim() > 1:
        parts = [tensor.sum(0), tensor.sum(list(range(1, tensor.dim())))]
    return [part.cpu().resolve_conj().contiguous() for part in parts]


def _digest(values: list[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for value in values:
        if isinstance(value, torch.Tensor):
            digest.update(ctypes.string_at(value.data_ptr(), value.nbytes))
        else:
            digest.update(repr(value).encode())
    return digest.digest()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _callable_modules(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        for child in module.children():
            yield from _callable_modules(child)
    elif not isinstance(module, torch.jit.ScriptModule):
        yield module


def _before_forward(_module: nn.Module, args: Any, kwargs: Any) -> None:
    # A plain function, so that a model can be copied or pickled while it has the hook.
    if watcher := FirstSteps.current:
        if torch.compiler.is_compiling():
            watcher.was_compiled = True
        elif torch.is_grad_enabled():
            watcher.note_inputs((args, kwargs))


class FirstSteps:
    """Equal gradients prove equal batches. Equal inputs do not, since the targets may differ, so
    they count only where gradients cannot be expected to agree."""

    current: ClassVar["FirstSteps | None"] = None

    def __init__(self, models: list[nn.Module], trained: list[torch.Tensor]) -> None:
        self.is_watching = True
        self.was_compiled = False
        self._models = models
        self._trained = trained
        self._gradients_can_differ = trained[0].is_cuda if trained else False
        self._hooks: list[RemovableHandle] = []
        self._steps = 0
        self._inputs: list[Any] = []
        self._random_state = torch.empty(0)
        self._input_digests: list[bytes] = []
        self._gradient_digests: list[bytes] = []

    def begin_step(self, step: int) -> None:
        if self._hooks or self._steps:
            return
        # After a resume their weights differ.
        self._gradients_can_differ |= step > 0
        FirstSteps.current = self
        self._hooks = [
            module.register_forward_pre_hook(_before_forward, with_kwargs=True)
            for model in self._models
            for module in _callable_modules(model)
        ]

    def note_inputs(self, inputs: Any) -> None:
        if self.is_watching and len(self._inputs) <= _MOST_INPUTS:
            if not self._inputs:
                self._random_state = torch.get_rng_state()
            self._inputs += _leaves(inputs)

    def _hash_inputs(self, inputs: list[Any]) -> None:
        # Dropout hides equal batches from the gradients.
        self._gradients_can_differ |= not torch.equal(self._random_state, torch.get_rng_state())
        tensors = [value for value in inputs if type(value) is torch.Tensor]
        plain = [value for value in inputs if isinstance(value, int | float | str | None)]
        if tensors and len(tensors) + len(plain) == len(inputs):
            # Those of torch.func's transforms cannot be read afterwards.
            with contextlib.suppress(RuntimeError):
                parts = [part for tensor in tensors for part in _condense(tensor)]
                self._input_digests.append(_digest(parts + plain))

    def _hash_gradients(self) -> None:
        gradients = (tensor.grad for tensor in self._trained)
        parts = [part for each in gradients if each is not None for part in _condense(each)]
        if any(part.any() for part in parts) and all(part.isfinite().all() for part in parts):
            self._gradient_digests.append(_digest(parts))

    def end_step(self) -> bool:
        """Before the update. Says whether it has seen enough."""
        inputs, self._inputs = self._inputs, []
        if inputs and len(self._input_digests) < _HASHED_STEPS:
            self._hash_inputs(inputs)
        self._hash_gradients()
        self._steps += 1
        return len(self._gradient_digests) == _HASHED_STEPS or self._steps == _MOST_STEPS

    def hashes(self, runs_ahead: bool) -> tuple[int, int]:
        """Of the batches and of the gradients, or 0."""
        inputs = self._input_digests
        # An input that stays the same is no batch.
        counts = self._gradients_can_differ and 1 < len(set(inputs)) == len(inputs)
        # Replicas that run ahead of their rounds have the same weights at the first step only.
        gradient_steps = 1 if runs_ahead else _HASHED_STEPS
        both = (inputs if counts else [], self._gradient_digests[:gradient_steps])
        batches, gradients = (int.from_bytes(_digest(d), "little") if d else 0 for d in both)
        return batches, gradients

    def stop(self) -> None:
        self.is_watching, self._inputs = False, []
        # Compiled code would be compiled again without the hook.
        if not self.was_compiled:
            self.release()

    def release(self) -> None:
        FirstSteps.current = None
        for hook in self._hooks:
            hook.remove()
