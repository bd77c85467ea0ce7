"""The training loaders: Lightning sees a worker's share of each, and the job deals the batches."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

import rumor.torch as rt
from rumor._abi import Info
from rumor.lightning._framework import Trainer, pl
from rumor.lightning._position import Position
from rumor.torch._tracks import said_by_sampler


def whole(loader: object) -> object:
    """An evaluation covers all samples, also those that the script has dealt to other ranks."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if type(sampler := getattr(owner, "sampler", None)) is DistributedSampler:
            sampler.rank, sampler.num_replicas = 0, 1
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return loader


class Share:
    """Stands in for a loader as `trainer.train_dataloader`. Its length is this worker's."""

    # Lightning starts a loader to set it up, which would take a stream's first batch.
    is_being_set_up = True

    def __init__(self, loader: Any, info: Info, micro_batches: int, is_divided: bool) -> None:
        self.loader = loader
        self.is_divided = is_divided
        self._info = info
        self._micro_batches = micro_batches

    @property
    def width(self) -> int:
        """How many of the loader's batches a step uses up."""
        is_own = self.is_divided or said_by_sampler(self.loader)
        return self._micro_batches * (1 if is_own else int(self._info.replicas))

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self.width) * self._micro_batches

    def __iter__(self) -> Iterator[Any]:
        if not self.is_being_set_up:
            yield from self.loader

    def __getattr__(self, name: str) -> Any:
        # One worker's state of a loader is no place for all to go on from.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)


class Fetcher:
    """Hands Lightning's loop the batches of one step."""

    def __init__(self, batches: list[Any], ends_epoch: bool) -> None:
        self.batches = batches
        self.done = False
        self._ends_epoch = ends_epoch

    def __next__(self) -> tuple[Any, int, int]:
        batch = self.batches.pop(0)
        self.done = self._ends_epoch and not self.batches
        return batch, 0, 0


class Data:
    def __init__(self, trainer: Trainer, info: Info, run: rt.Run) -> None:
        self._trainer = trainer
        self._info = info
        self._run = run
        self._micro_batches = trainer.accumulate_grad_batches
        self._shards: list[rt.Shard[Any]] = []
        # The epoch for which the loaders were made.
        self._first_epoch = 0
        self._taken: list[Any] | None = None

    @property
    def _combined(self) -> pl.utilities.CombinedLoader:
        assert self._trainer.fit_loop._combined_loader is not None
        return self._trainer.fit_loop._combined_loader

    def load(self, position: Position) -> None:
        """For the position's epoch, whose length is then known unless it is a stream's."""
        every = self._trainer.reload_dataloaders_every_n_epochs
        first_epoch = position.epoch // every * every if every else 0
        if not self._shards or first_epoch != self._first_epoch:
            self._first_epoch = first_epoch
            if self._trainer.fit_loop._last_train_dl_reload_epoch < first_epoch or self._shards:
                position.show(self._trainer)
                self._trainer.fit_loop._combined_loader = None
                self._trainer.fit_loop.setup_data()
            self._shard(position)
        length = self._count_steps([shard.steps_per_pass for shard in self._shards])
        position.resize_epoch(length)
        self._trainer.fit_loop.max_batches = length * self._micro_batches or math.inf

    def _shard(self, position: Position) -> None:
        length = self._trainer.num_training_batches / self._micro_batches
        read = position.steps_in_epoch
        if length < math.inf:
            read += (position.epoch - self._first_epoch) * math.ceil(length)
        elif self._first_epoch == 0:
            read = position.steps
        for shard in self._shards:
            self._run._forget(shard)
        self._shards, self._taken = [], None
        # A loader that is new to the job begins at the step that the run expects to end with.
        self._run._expect(position.job_step, 0)
        for index, share in enumerate(self._combined.flattened):
            share.is_being_set_up = False
            # From seed_everything(workers=True).
            if seeding := vars(share).get("worker_init_fn"):
                share.loader.worker_init_fn = seeding
            shard = self._run.shard(
                share.loader,
                micro_batches=self._micro_batches,
                sharded=share.is_divided or said_by_sampler(share.loader),
                skip=read * share.width,
                name=f"train {index} from epoch {self._first_epoch}",
            )
            self._shards.append(shard)

    @property
    def samples(self) -> int:
        """Of this worker in a step, or 0."""
        return self._shards[0]._samples

    def _count_steps(self, passes: list[int | None]) -> int:
        choose = min if self._combined._mode == "min_size" else max
        batches = (
            choose(math.inf if each is None else each for each in passes) * self._micro_batches
        )
        limit = self._trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else batches * limit
        return 0 if batches == math.inf else max(math.ceil(int(batches) / self._micro_batches), 1)

    def begin_step(self) -> None:
        self._taken = None

    def take(self) -> list[Any]:
        """This step's batches, each in the shape in which the script gave its loaders."""
        if self._taken is None:
            shaped = copy.copy(self._combined)
            self._taken = []
            for batches in zip(*(shard.take() for shard in self._shards), strict=True):
                shaped.flattened = list(batches)
                self._taken.append(shaped.iterables)
        return self._taken

    def has_stream_ended(self, position: Position, step: int) -> bool:
        """Whether the epoch's pass ends at the position. Only a read at the job's step tells."""
        self.take()
        choose = max if self._combined._mode == "min_size" else min
        number, steps_before = choose(shard.place for shard in self._shards)
        passes = number - (position.epoch - self._first_epoch)
        # Where a jump has passed several ends, the passes are taken to be of one length.
        start = position.job_step - position.steps_in_epoch
        return passes > 0 and position.steps_in_epoch * passes >= step - steps_before - start
