"""An Accelerator whose training loop takes the job's steps."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

import rumor.torch as rt
from rumor import _figures
from rumor._worker import is_in_job
from rumor.accelerate import _process
from rumor.accelerate._preparing import Preparing, stock_loader, unwrapped
from rumor.accelerate._reports import Report, Reports, portable
from rumor.accelerate._schedulers import Scheduler
from rumor.errors import Error
from rumor.torch._tracks import said_by_sampler

_PLUGINS = (
    *("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin"),
    *("torch_tp_plugin", "parallelism_config"),
)


def _sharded_class(kind: type[Any]) -> type[Any]:
    class Sharded(kind):
        """Scripts count their steps by its length, so that is one replica's share. A loader that a
        script reads itself, as for an evaluation, is whole. So is its length, once known."""

        _is_whole = False
        # Whether the script has read it since the training loop's last batch.
        _was_read = False

        def __len__(self) -> int:
            length: int = super().__len__()
            return length if self._is_whole else math.ceil(length / _process.seat().replicas)

        def __iter__(self) -> Iterator[Any]:
            was_whole, self._is_whole = self._is_whole, True
            self._was_read = True
            try:
                yield from super().__iter__()
            except GeneratorExit:
                # It was only a look at a batch.
                self._is_whole = was_whole
                raise

    return Sharded


class Accelerator(Preparing):
    """Loop with `for step, batch in accelerator.steps(total, loader)`. Outside a job it is the
    stock class, and that loop reads the loader again and again."""

    def __init__(self, *args: Any, **options: Any) -> None:
        for name in _PLUGINS:
            if is_in_job() and options.get(name) is not None:
                _process.refuse_parallelism(f"`{name}`")
        self._seat: _process.Seat | None = None
        super().__init__(*args, **options)
        self._seat = _process.seat() if is_in_job() else None
        self.run: rt.Run | None = None
        self._reports: Reports | None = None
        self._heard: set[str] = set()
        self._tracker_arguments: tuple[Any, Any] | None = None
        self._start = self._step = 0
        self._is_looping = self._stops = self._has_turn = False
        if self._seat and self.split_batches:
            raise Error("a job does not split batches; give the loader one worker's batch size")

    @property
    def num_processes(self) -> int:
        return self._seat.replicas if self._seat else int(super().num_processes)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        if not self._seat or hasattr(data_loader, "_rumor_stock"):
            return super().prepare_data_loader(data_loader, *args, **options)
        # It stays whole, as for one process, since steps() shards the one that is trained on.
        seat, self._seat = self._seat, None
        try:
            prepared = super().prepare_data_loader(data_loader, *args, **options)
        finally:
            self._seat = seat
        # Its own `__class__` is a property, by which it passes for a DataLoader.
        vars(object)["__class__"].__set__(prepared, _sharded_class(type(prepared)))
        prepared._is_whole = self.run is not None
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if self._seat and self.run:
            raise Error("prepare every optimizer before accelerator.steps()", "precondition")
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        is_new = not getattr(scheduler, "_is_accelerate_prepared", False)
        prepared = super().prepare_scheduler(scheduler)
        is_strided = prepared.step_with_optimizer and not isinstance(scheduler, ReduceLROnPlateau)
        if self._seat and is_new and is_strided:
            self._schedulers[-1] = Scheduler(scheduler, prepared.optimizers, self._seat.replicas)
            return self._schedulers[-1]
        return prepared

    def _measure(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        norm: torch.Tensor = torch.nn.utils.get_total_norm(
            [parameter.grad for parameter in parameters if parameter.grad is not None]
        )
        return norm / self.scaler.get_scale() if self.scaler else norm

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if self._seat and not self.run:
            raise Error(
                "this loop would train alone on each worker; write it as "
                "`for step, batch in accelerator.steps(total, loader)`",
                "precondition",
            )
        if self.run and self.sync_gradients and loss.numel() == 1:
            self.run.log(loss=loss)
        super().backward(loss, **options)

    def _stands_for(self) -> int:
        """For how many processes this worker's figures count. Those of a training batch are a
        share, which scripts set against num_processes. Those of an evaluation are all there are."""
        membership = self.run._membership if self.run and self._is_looping else None
        if not membership or membership.is_averaged:
            return 1
        has_evaluated = any(getattr(each, "_was_read", False) for each in self._dataloaders)
        return 1 if has_evaluated else self.num_processes

    def gather(self, tensor: Any) -> Any:
        """Only single values are repeated. Copies of samples would pass for other samples."""
        count = self._stands_for()

        def repeat(own: torch.Tensor) -> torch.Tensor:
            return torch.cat([own if own.dim() else own[None]] * count) if own.numel() == 1 else own

        gathered = super().gather(tensor)
        return recursively_apply(repeat, gathered) if count > 1 else gathered

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        count = self._stands_for() if reduction == "sum" else 1
        reduced = super().reduce(tensor, reduction, scale)
        return recursively_apply(lambda own: own * count, reduced) if count > 1 else reduced

    def steps(
        self, total: int, loader: Iterable[Any], *, start: int = 0, seed: int = 0
    ) -> Iterator[tuple[int, Any]]:
        """Each batch with the number of the optimizer's step that it is part of.

        In a job it joins with all that was prepared, and ends with the mean model on every worker.
        start: the steps that were taken before, after load_state().
        seed: of the order of samples, the same on all workers.
        """
        if not 0 <= start <= total:
            raise ValueError(f"cannot start at step {start} of {total}")
        if not self._seat:
            return self._deal(self._read_alone(total, loader, start))
        for each in self._dataloaders:
            each._is_whole = stock_loader(each) is not stock_loader(loader)
        return self._deal(self._read_in_job(total, loader, start, seed))

    def _deal(self, steps: Iterator[tuple[int, Iterable[Any]]]) -> Iterator[tuple[int, Any]]:
        self._is_looping = True
        try:
            for self._step, batches in steps:
                for index, batch in enumerate(batches):
                    # By this count accumulate() comes to the same decision.
                    self.step = index
                    self.sync_gradients = index + 1 == self.gradient_accumulation_steps
                    for each in self._dataloaders if self._seat else ():
                        each._was_read = False
                    yield self._step, batch
        finally:
            self._is_looping = False

    def _read_alone(
        self, total: int, loader: Iterable[Any], start: int
    ) -> Iterator[tuple[int, Iterable[Any]]]:
        def read_for_ever() -> Iterator[Any]:
            while True:
                batch = nothing = object()
                for batch in loader:
                    yield batch
                if batch is nothing:
                    raise ValueError("the loader has no batches")

        count = self.gradient_accumulation_steps
        self.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
        batches = itertools.islice(read_for_ever(), start * count, None)
        for step in itertools.takewhile(lambda _: not self._stops, range(start, total)):
            yield step, itertools.islice(batches, count)

    def _join(self, course: dict[str, Any], seed: int) -> rt.Run:
        if self.run:
            raise Error("a job has one training loop, and this one has had it", "precondition")
        if not self._models or not self._optimizers:
            raise Error("prepare the model and the optimizer before steps()", "precondition")
        state: dict[str, Any] = {"course": course}
        for index, scheduler in enumerate(self._schedulers):
            state[f"scheduler {index}"] = getattr(scheduler, "strided", scheduler.scheduler)
        prepared = {id(part) for each in self._schedulers for part in (each, each.scheduler)}
        for index, each in enumerate(self._custom_objects):
            if id(each) not in prepared:
                state[f"object {index}"] = each
        has_schedule = any("initial_lr" in each.param_groups[0] for each in self._optimizers)
        if has_schedule and not self._schedulers and not self._custom_objects:
            raise Error(
                "a replacement would start the schedule again; pass the scheduler to "
                "accelerator.register_for_checkpointing(), or to prepare()"
            )
        if self.scaler:
            state["scaler"] = self.scaler
        model = self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)
        optimizers = list(map(unwrapped, self._optimizers))
        joined = optimizers[0] if len(optimizers) == 1 else optimizers
        self.run = rt.join(model, joined, state=state, seed=seed)
        self._reports = Reports(self.run, "tracked", self._hear)
        return self.run

    def _sample_schedules(self, total: int) -> list[float]:
        """A LambdaLR's functions are in no state, so a heal cannot bring them."""
        schedulers = [each.scheduler for each in self._schedulers] + self._custom_objects
        steps = sorted({min(1, total // 2), total // 2, max(total - 1, 0)})
        return [
            float(function(step))
            for each in schedulers
            if isinstance(each, LambdaLR)
            for function in each.lr_lambdas
            for step in steps
        ]

    def _follow_resized_job(self, run: rt.Run, course: dict[str, Any]) -> int:
        """Its total. The script may have worked out another, from num_processes."""
        if self._sample_schedules(course["total"]) != course["rates"]:
            run.close()
            raise Error(
                f"the job began with {course['processes']} workers, and with {self.num_processes} "
                "this script works out another schedule; derive it from neither num_processes nor "
                "len(loader), or stop the job and resume it at the new size",
                "precondition",
            )
        return int(course["total"])

    def _read_in_job(
        self, total: int, loader: Iterable[Any], start: int, seed: int
    ) -> Iterator[tuple[int, Iterable[Any]]]:
        count = self.gradient_accumulation_steps
        rates = self._sample_schedules(total)
        own = {"processes": self.num_processes, "total": total, "rates": rates}
        course: dict[str, Any] = {"start": start, "skip": start * count * self.num_processes, **own}
        run = self._join(course, seed)
        if run._info.resumes:
            course.update(own)
        elif course.get("processes", self.num_processes) != self.num_processes:
            total = self._follow_resized_job(run, course)
        self._start = course["start"]
        self._heard = {report["id"] for report in self._known_reports()}
        stock = stock_loader(loader)
        data = run.shard(
            stock, micro_batches=count, sharded=said_by_sampler(stock), skip=course["skip"]
        )
        places = getattr(loader, "device", None) is not None
        heals = 0
        for step, batches in run.steps(max(total - self._start, 0), data):
            self._has_turn = False
            self._appoint(run.is_first)
            # A heal brings a state that has had the reports which came meanwhile.
            if heals != (heals := run._info.heals):
                self._hear_all()
            if places:
                batches = (send_to_device(each, self.device, self.non_blocking) for each in batches)
            yield self._start + step, batches
        self._finish()

    def _finish(self, after_break: bool = False) -> None:
        # In a `finally` block, an exception must not pass for the end of the training.
        if self.run and self.run._is_open and not (after_break and sys.exc_info()[1]):
            if after_break:
                # The others may not have come to the same decision.
                self.run.stop()
            self.run.finish()
            self._has_turn = False
            self._appoint(self.run.is_leader, self.project_configuration.save_on_each_node)
            self._hear_all()

    def _appoint(self, is_main: bool, on_each_host: bool = False) -> None:
        _process.appoint(is_main, on_each_host=on_each_host)
        if is_main and self._tracker_arguments:
            (args, options), self._tracker_arguments = self._tracker_arguments, None
            super().init_trackers(*args, **options)

    def every(self, steps: int) -> bool:
        """True after every so many steps, on one worker of a job. Ask on all, with every batch."""
        if not self.sync_gradients:
            return False
        if not self.run:
            return (self._step + 1) % steps == 0
        caller = sys._getframe(1)
        name = f"{caller.f_code.co_name}:{caller.f_lineno} every {steps}"
        is_due = self.run.every(steps, first=(-self._start - 1) % steps, name=name)
        self._has_turn |= is_due
        return is_due

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Hold the mean model while the others train on. Who has a turn may save in here."""
        with contextlib.ExitStack() as stack:
            if self.run:
                stack.enter_context(self.run.averaged())
            if self._has_turn:
                stack.enter_context(_process.as_main())
            yield

    def stop(self) -> None:
        """End the loop on all workers of a job. Go on with it, since a step may still come."""
        self._stops = True
        if self.run:
            self.run.stop()

    def wait_for_everyone(self) -> None:
        """Within the loop of a job it waits for nobody. After a `break` it finishes the run."""
        if not self._is_looping:
            self._finish(after_break=True)
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._finish(after_break=True)
        super().end_training()

    def save_state(self, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        """Scripts call it on all processes. Those that write no model must make no folder, which
        would pass for the newest checkpoint and push a real one out."""
        if not self._seat:
            return super().save_state(output_dir, *args, **options)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            # Other workers have had turns too.
            root = Path(self.project_dir, "checkpoints")
            taken = (int(each.name.rpartition("_")[2]) for each in root.glob("checkpoint_[0-9]*"))
            project.iteration = max(project.iteration, max(taken, default=-1) + 1)
            output_dir = root / f"checkpoint_{project.iteration}"
        if not (self.is_local_main_process if project.save_on_each_node else self.is_main_process):
            return Path(output_dir)
        with _process.without_barriers():
            return super().save_state(output_dir, *args, **options)

    def init_trackers(self, *args: Any, **options: Any) -> None:
        if self._seat and not self.is_main_process:
            self._tracker_arguments = (args, options)
        else:
            super().init_trackers(*args, **options)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        """What a worker logs in its turn reaches the trackers of the one that logs."""
        # The job's own loss is the one given to backward(), and this may be an evaluation's.
        _figures.pass_on({"tracked_loss" if k == "loss" else k: v for k, v in values.items()})
        if self.run and self._reports and self._has_turn and not self.run.is_first:
            name = f"{self.run.rank} {self._step} {len(self._heard)}"
            self._heard.add(name)
            self._reports.post([{"id": name, "values": portable(values), "step": step}])
        else:
            super().log(values, step, log_kwargs)

    def _known_reports(self) -> list[Report]:
        return self._reports.known() if self._reports else []

    def _hear_all(self) -> None:
        for report in self._known_reports():
            self._hear(report)

    def _hear(self, report: Report) -> None:
        if report["id"] not in self._heard:
            self._heard.add(report["id"])
            super().log(report["values"], report["step"])
