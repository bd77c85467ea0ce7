"""Telling the library of each gradient as the backward pass makes it, so that it travels early."""

import threading
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from rumor import _abi
from rumor._worker import Worker
from rumor.torch._engine import Engine
from rumor.torch._shards import local


class Announcer:
    """No result depends on it: the library notices what was left out, or edited afterwards."""

    def __init__(self, worker: Worker, engine: Engine) -> None:
        self._worker = worker
        self._engine = engine
        self._hooks: list[RemovableHandle] = []
        self._stream: int | None = None
        # The library may read them until the step, whatever the script does to .grad.
        self._announced: dict[int, torch.UntypedStorage] = {}
        self._lock = threading.Lock()

    def begin_step(self) -> None:
        self._stream = self._engine.stream
        if not self._worker.info.overlaps_backward:
            self._unhook()
        elif not self._hooks:
            self._hooks = [
                tensor.register_post_accumulate_grad_hook(self._make_hook(*layout))  # type: ignore[no-untyped-call]
                for tensor, layout in zip(self._engine.updated, self._engine.layouts, strict=True)
                if tensor.requires_grad
            ]

    def _is_on_the_steps_stream(self) -> bool:
        return self._engine.stream == self._stream and not torch.cuda.is_current_stream_capturing()

    def _make_hook(
        self, index: int, dtype: torch.dtype, strides: tuple[int, ...] | None
    ) -> Callable[[torch.Tensor], None]:
        announce, worker = _abi.function("worker_announce"), self._worker
        is_compiling = torch.compiler.is_compiling

        def hook(tensor: torch.Tensor) -> None:
            if is_compiling() or worker.is_in_call:
                return
            gradient = None if tensor.grad is None else local(tensor.grad)
            # As in Engine.bind_gradients. A sparse gradient fails either test of its order.
            if (
                gradient is not None
                and gradient.dtype is dtype
                and (gradient.stride() == strides if strides else gradient.is_contiguous())
                and (self._stream is None or self._is_on_the_steps_stream())
            ):
                with self._lock:
                    # A failure that matters ends the worker, and the step raises it.
                    if not announce(worker.handle, index, gradient.data_ptr(), self._stream, None):
                        self._announced[index] = gradient.untyped_storage()

        return hook

    def end_step(self) -> None:
        self._announced.clear()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def release(self) -> None:
        self._unhook()
        self.end_step()
