"""A whole run as one `for` loop."""

import dis
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from rumor.torch.run import Run, join

_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")


def steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    total: int,
    loader: Iterable[Any],
    *,
    state: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Iterable[tuple[int, Any]]:
    """`with join(...) as run` around `run.steps(total, loader)`.

    The last step, a `break` or a `return` finishes the run. An exception leaves the job at once.
    """
    return _Loop(lambda: join(model, optimizer, state=state, seed=seed), total, loader)


@dataclass
class _Loop:
    """Only the `for` holds the generator, so it closes with the loop, also under a progress bar."""

    join: Callable[[], Run]
    total: int
    loader: Iterable[Any]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        with self.join() as run:
            try:
                yield from run.steps(self.total, self.loader)
            except GeneratorExit:
                _end_early(run, _frame_that_breaks(sys._getframe().f_back))
                raise


def _frame_that_breaks(frame: FrameType | None) -> FrameType | None:
    """A generator is closed alike by `break` and by an exception, after which a job must not
    succeed. Only the loop's instruction tells them apart: one that drops a value never raises."""
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS_ITERATOR:
            return frame
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return None


def _end_early(run: Run, loop: FrameType | None) -> None:
    if loop:
        try:
            run.finish()
        except BaseException as raised:
            _raise_in(loop, raised)
    elif run._membership:
        logging.getLogger("rumor").warning(
            "rumor: the loop over rt.steps ended at step %d without a break, so this worker leaves "
            "the job unfinished, with weights of its own",
            run.step,
        )


def _raise_in(frame: FrameType, raised: BaseException) -> None:
    """At its next line. Python ignores what a closing generator raises, and the script would go on
    to save weights that are not final."""

    def trace(*_: Any) -> None:
        raise raised

    frame.f_trace = trace
    sys.settrace(lambda *_: None)
