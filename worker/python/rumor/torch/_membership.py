"""A model and its optimizer within a job: the calls to the worker, and the hooks that it calls."""

import contextlib
import ctypes
from collections.abc import Callable, Mapping
from ctypes import byref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rumor import _abi
from rumor._worker import Worker
from rumor.errors import Error
from rumor.torch import _packing
from rumor.torch._announcer import Announcer
from rumor.torch._buffers import Buffers
from rumor.torch._edit_watch import EditWatch
from rumor.torch._engine import Engine
from rumor.torch._entry import DTYPES, FILE_DTYPES, Entry
from rumor.torch._extra import Extra
from rumor.torch._first_steps import FirstSteps
from rumor.torch._generators import Generators
from rumor.torch._model_state import file_entries
from rumor.torch._muster import Muster
from rumor.torch._pieces import Assembly
from rumor.torch._several import LoopBody, Several
from rumor.torch.batches import Order
from rumor.torch.optimizer import Optimizer
from rumor.torch.wrapped import Wrapped, may_communicate

Evaluate = Callable[[], Mapping[str, Any]]


class Membership:
    def __init__(
        self,
        worker: Worker,
        model: nn.Module,
        optimizer: Optimizer,
        state: Mapping[str, Any],
        order: Order,
    ) -> None:
        self.worker = worker
        self.info = worker.info
        self.is_in_step = False
        self.is_averaged = False
        self._model = model
        self._optimizer = optimizer
        self._several = optimizer if isinstance(optimizer, Several) else None
        # Of several optimizers, in this step.
        self._substeps = 0
        # The step was begun by an update, and a heal or a jump has then outdated the gradients.
        self._is_outdated = False
        # The step that this worker stepped out of before its update.
        self._left_step: int | None = None
        # The step was ended before the loop's body, and has followed the peers' other substeps.
        self._has_ended_early = False
        self.loop_body = LoopBody()
        self._order = order
        self._extra = Extra(model, optimizer, state, order)
        self._tensors = self._extra.tensors
        self.kept = self._extra.kept
        self.kept.worker = worker
        # The last step that was begun, and how many were.
        self.loop_step = self.steps_begun = 0
        self._began_stopped = False
        sharding = self._tensors.sharding
        # This rank's part of its replica's samples.
        self.shard, self.shards = sharding.shard, sharding.shards
        self.muster = Muster(worker, sharding.host_group if self.shards > 1 else None)
        # An update with collectives of its own is made by all ranks of the replica or by none.
        members = self._several.members if self._several else [optimizer]
        communicates = any(map(may_communicate, members))
        self._update_muster = self.muster if communicates else Muster(worker, None)
        self._buffers = Buffers(self._tensors.buffers)
        self._schedules = self._extra.schedules
        self._engine = optimizer._build_engine(self._tensors.entries)
        self._generators = Generators(state, self._engine.device, self.info.rank)
        self._announcer = Announcer(worker, self._engine)
        trained = [e.tensor for e in self._tensors.entries if e.role == _abi.Role.TRAINABLE]
        self.first_steps = FirstSteps(self._tensors.models, trained)
        self._edits = EditWatch(self._engine.updated)
        self._steps_taken = 0
        self._resumes = 0
        self._evaluate: Evaluate | None = None
        # What each hook has handed to the library, until the call returns.
        self._lent: dict[str, Any] = {}
        self._hooks = _abi.Hooks(
            # A first step may compile, tune kernels or fill a loader's queue.
            slow_first_step=1,
            save=_abi.Save(worker.hook(self._save)),
            restore=_abi.Restore(worker.hook(self._restore)),
            update=_abi.Update(self._update_muster.hook(worker.hook(self._update), _abi.Status.OK)),
            measure=_abi.Measure(worker.hook(self._measure)),
            add_gradient=_abi.AddGradient(worker.hook(self._add_gradient)),
            evaluate=_abi.Evaluate(
                self.muster.hook(worker.hook(self._score), _abi.Status.INTERRUPTED)
            ),
            save_own=_abi.Save(worker.hook(self._save_own)),
            restore_own=_abi.RestoreOwn(worker.hook(self._restore_own)),
            list_model=_abi.ListModel(worker.hook(self._list_model)),
            restore_shards=_abi.RestoreShards(worker.hook(self._restore_shards)),
            list_shadows=_abi.ListModel(worker.hook(self._list_shadows)),
            place_slot=_abi.PlaceSlot(worker.hook(self._place_slot)),
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if self._edits.has_found_habit(self.steps_begun):
            self._keep_lock_step("the script changes the weights itself at every step")
        try:
            self.worker.call(name, *arguments)
        finally:
            self._lent.clear()
            self.worker.look()
        if not self.is_averaged:
            self._edits.after_call(self.steps_begun)

    def _keep_lock_step(self, reason: str) -> None:
        _abi.function("worker_keep_lock_step")(self.worker.handle, _abi.text(reason))

    def _call_with_buffers(self, name: str, *arguments: Any) -> None:
        try:
            self._call(name, *arguments)
        finally:
            self._buffers.update()

    def _follow_model(self) -> None:
        self._tensors.check_parameters()
        self._optimizer._follow_state()
        self._follow_storage()

    def _follow_storage(self) -> None:
        self._engine.bind_weights(self._buffers.follow())

    def _catch_up(self) -> None:
        self._schedules.catch_up(self.info.step)
        self._order.settle(self.info.step, self.info.batches)
        self.loop_step = self.info.step

    def join(self) -> None:
        self.worker.call("worker_declare", b"the seed", _abi.text(str(self._order.seed)))
        if doubt := self._optimizer._doubt_mixing():
            self._keep_lock_step(doubt)
        # This also keeps the hooks and the tensors alive until then.
        self.worker.before_close = self._before_close
        self.worker.after_close.callback(self._optimizer._leave_job)
        if self._several:
            self._several.enter_job(self._substep, self.info)
        else:
            self._optimizer._enter_job(self.step, self.info)
        stream = self._engine.stream
        self.muster.call(
            lambda: self._call_with_buffers(
                "worker_join", self._engine.handle, byref(self._hooks), stream
            ),
            lambda: self._call_with_buffers("worker_back", stream),
        )
        self.worker.note_joined()
        self._catch_up()
        self._tensors.watch_frozen()
        self.worker.after_close.enter_context(
            register_optimizer_step_pre_hook(self._before_any_step)
        )
        self.worker.after_close.enter_context(
            register_optimizer_step_post_hook(self._after_any_step)
        )
        for release in (
            self._tensors.release,
            self.first_steps.release,
            self._announcer.release,
        ):
            self.worker.after_close.callback(release)

    def begin_step(self) -> int:
        self.end_step()
        self.is_in_step = self._has_ended_early = self._is_outdated = False
        self._substeps, self._left_step = 0, None
        self._extra.other_optimizers.restore_rates()
        self._schedules.end_step()
        self._follow_model()
        self.muster.call(lambda: self._call_with_buffers("worker_next", self._engine.stream, None))
        self._catch_up()
        self._generators.begin_step()
        if self.first_steps.is_watching:
            self.first_steps.begin_step(self.info.step)
        self._extra.shadows.begin_step()
        self.steps_begun += 1
        self._began_stopped = bool(self.info.has_stopped)
        self.kept.apply(self.info.agreed_revision)
        self._announcer.begin_step()
        if self._several:
            self._schedules.hold()
        self.is_in_step = True
        return int(self.info.step)

    def _begin_for_update(self) -> None:
        """After a jump, the step that the gradients are for may lie beyond the loop's last."""
        heals, left_step = self.info.heals, self._left_step
        step = self.begin_step()
        self._is_outdated = self.info.heals != heals or left_step not in (None, step)

    def step(self) -> None:
        had_stopped = self._began_stopped
        if self.is_in_step:
            # A parameter that was replaced since is noticed by the next step or the finish.
            self._follow_storage()
        else:
            self._begin_for_update()
        self._watch_gradients()
        step = self.info.step
        try:
            # After a stop the others take no more.
            if not self._is_outdated and self._began_stopped == had_stopped:
                self._optimizer._take_step(self._exchange)
        finally:
            self.is_in_step, self._substeps = False, 0
            self._schedules.count_step(self.info.step != step)
        if self.info.step != step:
            self._check_optimizers()

    def _watch_gradients(self) -> None:
        """Once in a step, before any are averaged."""
        if not self._substeps and self.first_steps.is_watching and self.first_steps.end_step():
            self._compare_start()

    def _substep(self, member: Optimizer) -> None:
        assert self._several
        if self.is_in_step:
            self._follow_storage()
        elif self._has_ended_early and self.loop_body.depth and not self.is_averaged:
            self._several.miss_substep(member)
            return
        else:
            self._begin_for_update()
        self._watch_gradients()
        self._substeps += 1
        if not self._is_outdated:
            self._several.take_substep(member, self.info, self._substeps == 1, self._share)
        if member is self._several.last and not self.loop_body.depth:
            self.end_step()

    def _share(self, number: int, are_means: bool) -> None:
        self._call_to_update("worker_substep", number, are_means, self._engine.stream)

    def end_step(self) -> None:
        """If any of several optimizers has stepped in it."""
        if self._substeps and self.is_in_step and not self.worker.is_in_call:
            self.step_without_gradients()
            self._has_ended_early = True

    def _exchange(self, engine: Engine) -> None:
        self._call_to_update("worker_step", engine.stream)

    def _call_to_update(self, name: str, *arguments: Any) -> None:
        self._update_muster.call(lambda: self._call_with_buffers(name, *arguments), lambda: None)
        self._announcer.end_step()

    def _check_optimizers(self) -> None:
        self._steps_taken += 1
        try:
            # Optimizers make their state as they go.
            if self._steps_taken.bit_count() == 1:
                self._extra.check()
            if self.info.replicas > 1 and not self.info.lock_step:
                self._optimizer._check_mixable()
        except Error as refusal:
            self.worker.fail(str(refusal))
            raise

    def _compare_start(self) -> None:
        hashes = self.first_steps.hashes(bool(self.info.runs_ahead))
        _abi.function("worker_compare_start")(self.worker.handle, *hashes)
        self.first_steps.stop()

    def _before_any_step(self, optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        if isinstance(optimizer, Wrapped):
            optimizer._refuse_bypass()
        if optimizer is not self._optimizer:
            self._watch_other(optimizer, has_stepped=False)

    def _after_any_step(self, optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        if optimizer is not self._optimizer:
            self._watch_other(optimizer, has_stepped=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch_other(self, optimizer: torch.optim.Optimizer, has_stepped: bool) -> None:
        if self.worker.is_in_call or self.is_averaged:
            return
        if not has_stepped:
            self._extra.other_optimizers.before_step(optimizer, self.info)
        else:
            self._extra.other_optimizers.after_step(optimizer, self.info)

    def step_without_gradients(self) -> None:
        """Peers wait for this step's round, although the caller has skipped the step."""
        gradients = [(tensor, tensor.grad) for tensor in self._engine.updated]
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            self.step()
        finally:
            for tensor, gradient in gradients:
                tensor.grad = gradient

    def allreduce(self, values: torch.Tensor, axis: str | None) -> int:
        ranks = ctypes.c_uint32()
        place = (values.data_ptr(), values.numel(), self._engine.stream)
        self._call(
            "worker_allreduce", None if axis is None else _abi.text(axis), *place, byref(ranks)
        )
        return ranks.value

    def step_out(self) -> None:
        self.end_step()
        self._call("worker_away")
        self.leave_step()

    def leave_step(self) -> None:
        """Its update begins it again, and so learns where the job has gone meanwhile."""
        if self.is_in_step:
            self.is_in_step, self._left_step = False, self.loop_step

    def finish(self, evaluate: Evaluate | None) -> None:
        self._evaluate = evaluate
        self.end_step()
        self._schedules.end_step()
        self._follow_model()
        self._generators.begin_step()
        if self.first_steps.is_watching:
            self._compare_start()
        # They would be taken for this worker's part in the steps that others still take.
        for tensor in self._engine.updated:
            tensor.grad = None
        self._optimizer._tune_engine(self._engine)
        self._extra.shadows.begin_finish()
        self.muster.finish(lambda: self._call_with_buffers("worker_finish", self._engine.stream))

    def _before_close(self) -> None:
        """Closing may save the state, wherever in a step the script has stopped."""
        if self._substeps:
            self._schedules.count_step(was_taken=False)
        self._schedules.end_step(was_cut_short=True)
        self.kept.refresh()
        # The tensors of the last step are still bound if the model has been converted since.
        with contextlib.suppress(Error):
            self._follow_storage()

    def _lend(self, hook: str, packed: memoryview, data: Any, size: Any) -> None:
        self._lent[hook] = ctypes.c_char.from_buffer(packed)
        data[0], size[0] = ctypes.addressof(self._lent[hook]), len(packed)

    def _save(self, data: Any, size: Any) -> None:
        self._lent.pop("save", None)
        self._lend("save", _packing.pack(self._extra.state_dict()), data, size)

    def _unpack(self, parts: list[tuple[int, int]], borrows: bool, like: Any = None) -> Any:
        device = self._engine.device
        states = [_packing.unpack(*part, device, borrows) for part in parts]
        return Assembly(self._tensors.sharding, device, borrows).assemble(states, like)

    def _restore(self, data: int, size: int) -> None:
        self._restore_from([(data, size)], borrows=False)

    def _restore_shards(self, data: Any, sizes: Any, count: int) -> None:
        self._restore_from(list(zip(data[:count], sizes[:count], strict=True)), borrows=True)

    def _restore_from(self, parts: list[tuple[int, int]], borrows: bool) -> None:
        self.worker.look()
        is_resume, self._resumes = self.info.resumes != self._resumes, self.info.resumes
        self._buffers.update()
        self._extra.make_room()
        like = self._extra.state_dict() if self._tensors.sharding.mesh else None
        self._extra.load_state_dict(self._unpack(parts, borrows, like), is_resume)
        # A module's own way of loading may have replaced a buffer.
        self._follow_storage()

    def _place_slot(self, index: int, slot: Any, data: Any) -> None:
        entry, name = self._engine.entries[index], slot[0].name.decode()
        room = self._extra.succession.place_slot(entry, name, DTYPES[slot[0].dtype])
        if room is not None:
            slot[0].dtype, data[0] = DTYPES.index(room.dtype), room.data_ptr()

    def _save_own(self, data: Any, size: Any) -> None:
        self.worker.look()
        # Replicas that share gradients all resume from the first one's file. A worker that is
        # leaving may have no memory for the difference.
        info = self.info
        differs = info.shares_gradients and info.replica > 0 and not self.worker.is_leaving
        optimizers = self._extra.other_optimizers.state_dict() if differs else {}
        own = {"generators": self._generators.save(), "optimizers": optimizers}
        self._lend("save_own", _packing.pack(own), data, size)

    def _restore_own(self, data: int, size: int, is_own: int) -> None:
        self.worker.look()
        own = self._unpack([(data, size)], borrows=False)
        if is_own:
            self._generators.restore(own["generators"])
            self._extra.other_optimizers.load_own_states(own["optimizers"])
        else:
            self._generators.derive(own["generators"], self.info.step)

    def _list_model(self, tensors: Any, count: Any) -> None:
        self._buffers.update()
        self._lend_list(file_entries(self._model), tensors, count)

    def _list_shadows(self, tensors: Any, count: Any) -> None:
        self._lend_list(self._extra.shadows.entries(), tensors, count)

    def _lend_list(self, entries: list[Entry], tensors: Any, count: Any) -> None:
        described = (_abi.Tensor * len(entries))(
            *(entry.describe(FILE_DTYPES) for entry in entries)
        )
        self._lent["list"] = (entries, described)
        tensors[0], count[0] = ctypes.addressof(described), len(entries)

    def _update(self) -> None:
        self.worker.look()
        self._optimizer._update_weights(self.info)
        # Some optimizers give a parameter new storage.
        self._engine.bind_weights()

    def _add_gradient(self, index: int) -> None:
        entry = self._engine.entries[index]
        if entry.is_updated and entry.tensor.grad is None:
            self._optimizer._add_gradient(entry)

    def _measure(self, squares: Any) -> None:
        self.worker.look()
        squares[0] = self._optimizer._measure_gradients(self.info)

    def _score(self, evaluation: Any) -> None:
        self._buffers.update()
        with torch.no_grad():
            scores = self._evaluate() if self._evaluate else {}
        evaluation[0].loss = float(scores.get("loss", 0))
        evaluation[0].accuracy = float(scores.get("accuracy", 0))
        self._follow_model()
