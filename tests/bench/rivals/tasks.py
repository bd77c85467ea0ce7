"""What is trained: a model, its samples, and AdamW's settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import gpt
from torch import Tensor, nn

from rivals.ranks import TIMEOUT_SECONDS

# Long enough for four steps of the GPT on two cores, so padded workers do not crowd each other.
PACE_SECONDS = 0.05


@dataclass(frozen=True)
class Task:
    # The model takes a batch and returns its loss.
    build: Callable[[], nn.Module]
    batch_of: Callable[[Tensor], object]
    samples: int
    batch: int
    steps: int
    lr: float
    workers: int = 4
    seed: int = 0
    device: str = "cpu"
    betas: tuple[float, float] = (0.9, 0.999)
    max_grad_norm: float | None = None
    validation_loss: Callable[[nn.Module], float] | None = None
    # Emulates a device for each rank: its backward pass sleeps until the step has taken this long.
    pace_seconds: tuple[float, ...] = ()
    timeout_seconds: float = TIMEOUT_SECONDS

    @property
    def joined(self) -> "Task":
        """One worker on all the samples, whose arithmetic is DDP's."""
        return replace(self, workers=1, batch=self.workers * self.batch)

    @property
    def model_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.build().parameters())


def gpt_task(steps: int, validate: bool = False) -> Task:
    """examples/gpt.py at its default size."""
    context = 32
    text = gpt.Text(None, context)
    return Task(
        build=lambda: gpt.GPT(len(text.alphabet), context, width=64, layers=2),
        batch_of=text.train.__getitem__,
        samples=len(text.train),
        batch=8,
        steps=steps,
        lr=0.016,
        betas=(0.9, 0.99),
        max_grad_norm=1.0,
        validation_loss=functools.partial(gpt.validation_loss, text=text) if validate else None,
    )
