"""The strategy. Outside a job it is Lightning's own for one device, with the fused optimizers."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

import rumor.torch as rt
from rumor._worker import is_in_job
from rumor.errors import Error
from rumor.lightning import _loggers
from rumor.lightning._clipping import Clipping
from rumor.lightning._data import Share, whole
from rumor.lightning._fit import fit
from rumor.lightning._framework import Trainer, pl, replaced
from rumor.lightning._refusals import check_fit, refuse
from rumor.lightning._seat import Seat, take_seat

Value = TypeVar("Value")

# Lightning's wrapper derives from the optimizer's class, and would run these on its empty self.
_OPTIMIZERS_OWN = ("state_dict", "load_state_dict", "add_param_group", "zero_grad", "grad_norm")


class RumorStrategy(pl.strategies.Strategy):
    """`Trainer(strategy=RumorStrategy())`, in a script that `rumor run` starts."""

    strategy_name = "rumor"

    def __init__(self) -> None:
        super().__init__()
        # The Trainer fills these in.
        self.parallel_devices: list[torch.device] = []
        self._seat: Seat | None = None
        self._clipping: Clipping | None = None
        self._seed = 0
        self._shards_data = True
        self._default_folders: list[Any] = []
        self._until_teardown = contextlib.ExitStack()

    def __repr__(self) -> str:
        """Shown when the other package's Trainer refuses it."""
        return (
            f"<RumorStrategy for {pl.__name__}, the Lightning last imported before rumor.lightning>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A module that is copied or pickled may bring its Trainer along."""
        return super().__getstate__() | {
            "_seat": None,
            "_clipping": None,
            "_until_teardown": contextlib.ExitStack(),
        }

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module
        return cast(Trainer, self.lightning_module.trainer)

    # Where this worker is.

    def set_world_ranks(self) -> None:
        """The Trainer calls this as it is made."""
        if is_in_job():
            wanted = self.parallel_devices[0].type
            self._seat = take_seat(wanted == "cuda")
            if self._seat.device.type != wanted:
                raise Error(
                    f"the job trains on {self._seat.device}, and the Trainer on {wanted}; change "
                    "the job's device or the Trainer's accelerator"
                )

    @property
    def root_device(self) -> torch.device:
        return self._seat.device if self._seat else self.parallel_devices[0]

    @property
    def _is_alone(self) -> bool:
        """An evaluation is one worker's, and covers all of its data."""
        trainer = self.lightning_module._trainer if self.lightning_module else None
        return bool(
            trainer and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
        )

    @property
    def is_distributed(self) -> bool:
        return self._seat is not None

    @property
    def is_global_zero(self) -> bool:
        return not self._seat or self._seat.is_first

    @property
    def world_size(self) -> int:
        return int(self._seat.info.workers) if self._seat and not self._is_alone else 1

    @property
    def global_rank(self) -> int:
        return int(self._seat.info.rank) if self._seat and not self._is_alone else 0

    @property
    def local_rank(self) -> int:
        return self._seat.local_rank if self._seat else 0

    @property
    def node_rank(self) -> int:
        return self._seat.node_rank if self._seat else 0

    # Setting up.

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer, seat = self._trainer, self._seat
        if not seat:
            return
        if trainer.state.fn == "fit":
            if seat.run:
                raise refuse("A second `fit`", "start a job for each")
            check_fit(trainer)
        if seat.is_training:
            return
        connector = trainer._accelerator_connector
        self._shards_data = connector.use_distributed_sampler
        self._until_teardown.enter_context(replaced(connector, "use_distributed_sampler", False))
        own = (int(os.environ.get("PL_GLOBAL_SEED") or 0), _loggers.versions(trainer))
        self._seed, versions = seat.broadcast(own, 0)
        _loggers.set_versions(trainer, versions)
        seat.find_neighbours()
        checkpoints = trainer.checkpoint_callbacks
        self._default_folders = [each for each in checkpoints if not getattr(each, "dirpath", True)]

    def model_to_device(self) -> None:
        assert self.model
        self.model.to(self.root_device)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        if any(isinstance(each, pl.core.optimizer._MockOptimizer) for each in self.optimizers):
            raise Error("RumorStrategy needs configure_optimizers to return an optimizer")
        self.optimizers = [rt.convert(each) for each in self.optimizers]
        self._clipping = Clipping(self._trainer, self.optimizers)

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        trainer = self._trainer
        until_teardown = self._until_teardown.enter_context
        if trainer.state.fn == "fit" and self._clipping:
            until_teardown(
                replaced(self.precision_plugin, "clip_gradients", self._clipping.clip_gradients)
            )
            for wrapper in self._lightning_optimizers:
                vars(wrapper).update(
                    {name: getattr(wrapper.optimizer, name) for name in _OPTIMIZERS_OWN}
                )
            if self._seat:
                in_job = functools.partial(
                    fit, trainer, self._seat, self._seed, self._default_folders
                )
                until_teardown(replaced(trainer.fit_loop, "run", in_job))
        elif trainer.state.fn == "predict" and not self.is_global_zero:
            writer = pl.callbacks.BasePredictionWriter
            others = [each for each in trainer.callbacks if not isinstance(each, writer)]
            until_teardown(replaced(trainer, "callbacks", others))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._clipping:
            self._clipping.set_limits()

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._trainer
        if not self._seat:
            return dataloader
        if not trainer.training:
            return whole(dataloader)
        return Share(
            dataloader, self._seat.info, trainer.accumulate_grad_batches, not self._shards_data
        )

    def teardown(self) -> None:
        self._until_teardown.close()
        super().teardown()

    # Steps and checkpoints.

    def optimizer_step(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any],
        model: Any = None,
        **kwargs: Any,
    ) -> Any:
        assert self._clipping and self.lightning_module
        is_automatic = self.lightning_module.automatic_optimization
        closure = self._clipping.with_unscaling(optimizer, closure, is_automatic)
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._clipping.end_step(optimizer)
        return output

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        run = self._seat.run if self._seat and self.is_global_zero else None
        # The checkpoint's tensors are the model's own, so they hold the mean here.
        with run.averaged() if run else contextlib.nullcontext():
            super().save_checkpoint(checkpoint, filepath, storage_options)

    # Workers meet before and after the training. During it they are at different steps.

    def _meeting_seat(self) -> Seat | None:
        return self._seat if self._seat and not self._seat.is_training else None

    def barrier(self, name: str | None = None) -> None:
        # Lightning has others around its loaders, which a worker may never ask for.
        if (seat := self._meeting_seat()) and not (name or "").endswith("_dataloader()"):
            seat.barrier()

    def broadcast(self, obj: Value, src: int = 0) -> Value:
        seat = self._meeting_seat()
        return seat.broadcast(obj, src) if seat else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """This worker's value stands for each one's."""
        is_sum = reduce_op is None or str(getattr(reduce_op, "name", reduce_op)).lower() == "sum"
        return tensor * self.world_size if is_sum and self.world_size > 1 else tensor

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        if self.world_size > 1:
            raise refuse("all_gather outside an evaluation", "use this worker's own values")
        return tensor.unsqueeze(0) if self._seat else tensor
