"""ReduceLROnPlateau in a job: one worker decides on a cut, and all then apply it."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from rumor.torch.optimizer import set_group_options

# For each scheduler and parameter group, the product of all cuts so far.
Cuts = list[list[float]]


def _rates(scheduler: ReduceLROnPlateau) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]


def _set_rates(scheduler: ReduceLROnPlateau, rates: list[float]) -> None:
    set_group_options(scheduler.optimizer, [{"lr": rate} for rate in rates])


class Plateaus:
    def __init__(self, schedulers: list[Any], decides: Callable[[], bool]) -> None:
        self.schedulers = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self.decided: Cuts = [[1.0] * len(_rates(each)) for each in self.schedulers]
        self.applied: Cuts = [[1.0] * len(_rates(each)) for each in self.schedulers]
        self.has_news = False
        self._decides = decides
        self._kinds = [type(each) for each in self.schedulers]

    def __enter__(self) -> "Plateaus":
        # An attribute `step` would end up in the scheduler's state_dict.
        for index, (scheduler, kind) in enumerate(zip(self.schedulers, self._kinds, strict=True)):
            scheduler.__class__ = type(kind.__name__, (kind,), {"step": self._make_step(index)})
        return self

    def __exit__(self, *_: object) -> None:
        for scheduler, kind in zip(self.schedulers, self._kinds, strict=True):
            scheduler.__class__ = kind

    def _make_step(self, index: int) -> Callable[..., None]:
        def step(scheduler: ReduceLROnPlateau, *args: Any, **kwargs: Any) -> None:
            if not self._decides():
                return
            own, before = _rates(scheduler), self._rates_after(index, self.decided)
            _set_rates(scheduler, before)
            self._kinds[index].step(scheduler, *args, **kwargs)
            for group, (old, new) in enumerate(zip(before, _rates(scheduler), strict=True)):
                if new != old:
                    self.decided[index][group] *= new / old
                    self.has_news = True
            _set_rates(scheduler, own)

        return step

    def _rates_after(self, index: int, cuts: Cuts) -> list[float]:
        groups = zip(_rates(self.schedulers[index]), cuts[index], self.applied[index], strict=True)
        return [rate * (cut / had) if cut != had else rate for rate, cut, had in groups]

    def apply(self, cuts: Cuts) -> None:
        for index, scheduler in enumerate(self.schedulers):
            _set_rates(scheduler, self._rates_after(index, cuts))
        self.applied = [list(each) for each in cuts]
