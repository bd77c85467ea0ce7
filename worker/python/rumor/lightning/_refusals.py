"""What cannot train in a job, and what to do about it."""

import torch.distributed as dist

from rumor._worker import Worker
from rumor.errors import Error
from rumor.lightning._framework import Trainer, pl

_TUNER = "run the Tuner in a script of its own, and give this one the result"
_CALLBACKS = {
    pl.callbacks.BatchSizeFinder: _TUNER,
    pl.callbacks.LearningRateFinder: _TUNER,
    pl.callbacks.GradientAccumulationScheduler: "set accumulate_grad_batches",
    pl.callbacks.StochasticWeightAveraging: "use WeightAveraging",
}


def refuse(what: str, remedy: str) -> Error:
    return Error(f"{what} cannot be used in a Rumor job; {remedy}", "precondition")


def check_fit(trainer: Trainer) -> None:
    for kind, remedy in _CALLBACKS.items():
        if any(isinstance(callback, kind) for callback in trainer.callbacks):
            raise refuse(kind.__name__, remedy)
    if trainer._accelerator_connector._layer_sync:
        raise refuse("sync_batchnorm", "leave it out, and the statistics follow the first worker's")
    if trainer.overfit_batches:
        raise refuse("overfit_batches", "debug with plain `python`")
    if "dataloader_iter" in trainer.lightning_module.training_step.__code__.co_varnames[:2]:
        raise refuse("training_step(dataloader_iter)", "let it take the batch")
    # Lightning and torchmetrics would call it in a validation, which one worker runs alone.
    if dist.is_initialized():
        raise refuse("A process group beside RumorStrategy", "remove init_process_group")


class RequireStrategy(pl.Callback):
    """In every Trainer of a job. Any other strategy would train beside the job, and not in it."""

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # A script that is in the job may well fit some other model, such as a probe.
        if stage == "fit" and not Worker.latest():
            raise Error(
                "this Trainer would train on its own in each worker of the job; give it "
                "strategy=RumorStrategy(), from rumor.lightning",
                "precondition",
            )
