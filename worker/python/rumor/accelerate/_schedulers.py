"""Accelerate steps a prepared scheduler once for each process, and scripts count on that."""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from rumor.torch._schedules import position


class Strided(LRScheduler):
    """A scheduler as the job follows it: one step of this is `stride` steps of that."""

    def __init__(self, scheduler: LRScheduler, stride: int) -> None:
        self.optimizer = scheduler.optimizer
        self._scheduler = scheduler
        self._stride = stride

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return position(self._scheduler) // self._stride

    def step(self, epoch: int | None = None) -> None:
        scheduler = self._scheduler
        for _ in range(self._stride):
            if not (
                isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps
            ):
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict(), "stride": self._stride}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state_dict["scheduler"])
        self._stride = state_dict["stride"]


class Scheduler(AcceleratedScheduler):
    """What the script steps."""

    def __init__(self, scheduler: LRScheduler, optimizers: Any, stride: int) -> None:
        super().__init__(scheduler, optimizers)
        self.strided = Strided(scheduler, stride)

    def step(self) -> None:
        if self.gradient_state.sync_gradients:
            self.strided.step()
