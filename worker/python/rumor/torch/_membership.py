"""A model and its optimizer within a job: the calls to the worker, and the hooks that it calls."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import byref
from typing import Any

import torch
from torch import nn

from rumor import _abi
from rumor._worker import Worker
from rumor.torch._extra import Extra
from rumor.torch._tensors import ModelTensors
from rumor.torch.optimizer import Optimizer
from rumor.torch.wrapped import Wrapped

Evaluate = Callable[[], Mapping[str, Any]]


class Membership:
    def __init__(
        self, worker: Worker, model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any]
    ) -> None:
        self.worker = worker
        self.info = _abi.Info()
        self.is_in_step = False
        self._optimizer = optimizer
        self._extra = Extra(optimizer, state)
        self._model = ModelTensors(model, optimizer.param_groups)
        self._engine = optimizer._build(self._model.entries)
        sync = worker.job["sync"]
        self._shares_gradients = sync["algorithm"] == "allreduce" or sync["group"]["size"] > 1
        self._evaluate: Evaluate | None = None
        self._packed = b""
        self._hooks = _abi.Hooks(
            # A first step may compile, tune kernels or fill a loader's queue.
            slow_first_step=1,
            save=_abi.Save(worker.hook(self._save)),
            restore=_abi.Restore(worker.hook(self._restore)),
            update=_abi.Update(worker.hook(self._update)),
            add_gradient=_abi.AddGradient(worker.hook(self._add_gradient)),
            evaluate=_abi.Evaluate(worker.hook(self._score)),
        )

    def _call(self, name: str, *arguments: Any) -> None:
        try:
            self.worker.call(name, *arguments)
        finally:
            self._packed = b""
        self._look()

    def _look(self) -> None:
        _abi.function("worker_get_info")(self.worker.handle, byref(self.info))

    def _follow_model(self) -> None:
        self._model.check_parameters()
        self._follow_storage()

    def _follow_storage(self) -> None:
        self._engine.bind_weights(self._model.follow_buffers())

    def join(self) -> None:
        self._call("worker_join", self._engine.handle, byref(self._hooks), self._engine.stream)
        self.worker.has_joined = True
        self._extra.catch_up(self.info.step)
        self._optimizer._step_in_job = self.step

    def begin_step(self) -> int:
        self._extra.rewind()
        self._follow_model()
        self._call("worker_next", self._engine.stream, None)
        self._extra.catch_up(self.info.step)
        self.is_in_step = True
        return int(self.info.step)

    def step(self) -> None:
        heals = self.info.heals
        if self.is_in_step:
            # A parameter that was replaced since is noticed by the next step or the finish.
            self._follow_storage()
        else:
            self.begin_step()
        step = self.info.step
        # A heal outdates the gradients.
        if self.info.heals == heals:
            self._optimizer._take_step(lambda engine: self._call("worker_step", engine.stream))
        self.is_in_step = False
        self._extra.count_step(was_taken=self.info.step != step)

    def step_without_gradients(self) -> None:
        """Peers wait for this step's round, although the caller has skipped the step."""
        gradients = [(tensor, tensor.grad) for tensor in self._engine.tensors]
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            self.step()
        finally:
            for tensor, gradient in gradients:
                tensor.grad = gradient

    def allreduce(self, values: torch.Tensor, axis: str) -> int:
        ranks = ctypes.c_uint32()
        place = (values.data_ptr(), values.numel(), self._engine.stream)
        self._call("worker_allreduce", _abi.text(axis), *place, byref(ranks))
        return ranks.value

    def step_out(self) -> None:
        self._call("worker_away")
        self.is_in_step = False

    def finish(self, evaluate: Evaluate | None) -> None:
        self._evaluate = evaluate
        self._extra.rewind()
        self._follow_model()
        # They would be taken for this worker's part in the steps that others still take.
        for tensor in self._engine.tensors:
            tensor.grad = None
        self._call("worker_finish", self._engine.stream)

    def close(self) -> None:
        self.worker.close()
        self._optimizer._step_in_job = None

    def _save(self, data: Any, size: Any) -> None:
        self._packed = self._extra.pack()
        data[0], size[0] = self._packed, len(self._packed)

    def _restore(self, data: int, size: int) -> None:
        self._extra.load(bytes((ctypes.c_char * size).from_address(data)))

    def _update(self) -> None:
        assert isinstance(self._optimizer, Wrapped)
        self._look()
        self._optimizer.update(self.info.lr_scale, self._shares_gradients)
        # Some optimizers give a parameter new storage.
        self._engine.bind_weights()

    def _add_gradient(self, index: int) -> None:
        tensor = self._engine.tensors[index]
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
            self._engine.bind_gradients()

    def _score(self, evaluation: Any) -> None:
        with torch.no_grad():
            scores = self._evaluate() if self._evaluate else {}
        evaluation[0].loss = float(scores.get("loss", 0))
        evaluation[0].accuracy = float(scores.get("accuracy", 0))
        self._follow_model()
