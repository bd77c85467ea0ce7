"""A Trainer that hands its steps, its data and its intervals to the job."""

import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

from rumor import _figures
from rumor._worker import Worker, is_in_job
from rumor.accelerate import _process
from rumor.accelerate._preparing import Preparing, stock_loader
from rumor.errors import Error, Stopped
from rumor.transformers import _arguments, _checkpoints
from rumor.transformers._losses import shared_mean
from rumor.transformers._training import Training

Subclass = TypeVar("Subclass", bound=type)

_logger = logging.getLogger("rumor")
_ENDLESS = 1 << 40
# In the library's last words, if this worker had the last copy of the state and has saved it.
_SAVED = "run the job again with --output"


class Trainer(transformers.Trainer):
    """Outside a job it is the stock class."""

    _training: Training | None = None
    # While train() runs in a job: what _checkpoints.find has said, and the keys to ignore.
    _request: tuple[str | None, int, list[str] | None] | None = None

    def create_accelerator_and_postprocess(self) -> None:
        if is_in_job():
            _arguments.check(self.args)
            _process.seat()
        super().create_accelerator_and_postprocess()
        if is_in_job():
            self.accelerator.__class__ = Preparing

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        if not is_in_job():
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)
        if trial is not None or not Worker.current or Worker.current.has_joined:
            raise Error("a job is one call of train(); start a job for each", "precondition")
        _arguments.check_output_dir(self.args, Worker.current)
        if self.is_model_parallel or self.is_distributed_loading_by_transformers:
            raise Error(
                f"the model must be whole on this worker's device, {self.args.device}; load it "
                'with device_map={"": rumor.torch.device()}, or with no device_map'
            )
        checkpoint, least_step = _checkpoints.find(self.args.output_dir, resume_from_checkpoint)
        self._request = (checkpoint, least_step, ignore_keys_for_eval)
        try:
            return self._train_in_job(checkpoint, ignore_keys_for_eval)
        except Stopped as stopped:
            self._save_on_leaving(stopped)
            raise
        finally:
            if self._training:
                self._training.callbacks.release()
                self.remove_callback(self._training)
            self._training = self._request = None

    def _train_in_job(self, checkpoint: str | None, ignored_keys: list[str] | None) -> Any:
        try:
            return super().train(checkpoint, None, ignored_keys)
        except BaseException:
            if self._training and hasattr(self._training, "run"):
                self._training.run.__exit__(*sys.exc_info())
            raise

    def _save_on_leaving(self, stopped: Stopped) -> None:
        """Rumor has saved the state in its own form. This is where a Trainer's user looks."""
        is_wanted = self.args.save_strategy != "no" and self.state.global_step > 0
        if (
            is_wanted
            and _SAVED in str(stopped)
            and (folder := _checkpoints.save_unless_taken(self))
        ):
            _logger.warning("rumor: %s is saved too, for resume_from_checkpoint", folder)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not self._request:
            return values
        checkpoint, least_step, ignored_keys = self._request
        start = transformers.TrainerState()
        if checkpoint:
            start = start.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
        loader = stock_loader(dataloader)
        self._training = Training(self, loader, start, least_step, ignored_keys)
        self.callback_handler.callbacks.insert(0, self._training)
        total, examples = self._training.plan.total, values[2]
        batch = values[4] * _process.seat().replicas
        batches = _ENDLESS * args.gradient_accumulation_steps
        return 1, _ENDLESS, examples, total * batch, batch, batches, total

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._training:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> Any:
        if not self._training:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = self._training.begin_step()
        batches, items = super().get_batch_samples(iter(batches), len(batches), device)
        if items is None:
            return batches, None
        # Gradients are averaged, so the joined batch's loss divides by the replicas' mean count.
        items = torch.as_tensor(items, device=device)
        if self.args.average_tokens_across_devices:
            items = shared_mean(self._training.run, items)
        # A batch without labels has no gradient, rather than NaN.
        return batches, items.where(items > 0, 1)

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        super().log(logs, *args, **options)
        _figures.pass_on(logs)

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        if self._training:
            self._training.end_step(options.get("learning_rate"))
        else:
            super()._maybe_log_save_evaluate(*args, **options)


def adapt(subclass: Subclass) -> Subclass:
    """A subclass of the stock Trainer, such as SFTTrainer, as if it were derived from Rumor's."""
    if not (isinstance(subclass, type) and issubclass(subclass, transformers.Trainer)):
        raise TypeError(f"adapt takes a subclass of transformers.Trainer, not {subclass!r}")
    if issubclass(subclass, Trainer):
        return subclass
    bases = (Trainer,) if subclass is transformers.Trainer else (subclass, Trainer)
    fields = {"__module__": subclass.__module__, "__doc__": subclass.__doc__}
    return type(subclass.__name__, bases, fields)  # type: ignore[return-value]
