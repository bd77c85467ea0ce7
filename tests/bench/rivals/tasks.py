"""What is trained: a model, its samples, and AdamW's settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import gpt
import torch
from torch import Tensor, nn

from rivals import corpus
from rivals.ranks import TIMEOUT_SECONDS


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
    # Each rank's passes sleep until they have taken this long.
    pace_seconds: tuple[float, ...] = ()
    timeout_seconds: float = TIMEOUT_SECONDS

    @property
    def joined(self) -> "Task":
        """One worker on all the samples, whose arithmetic is DDP's."""
        return replace(self, workers=1, batch=self.workers * self.batch)

    @property
    def model_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.build().parameters())


@torch.no_grad()
def mean_loss(model: nn.Module, samples: Tensor, batch: int) -> float:
    return sum(float(model(part)) * len(part) for part in samples.split(batch)) / len(samples)


def gpt_task(steps: int, workers: int = 4, layers: int = 2) -> Task:
    """examples/gpt.py at its default size, with DDP's best rate and betas for 600 steps.

    They were chosen on seed 0 for 4 and for 8 workers, so that seed is not measured."""
    context = 32
    alphabet, training, held_out = corpus.characters(context)
    return Task(
        build=lambda: gpt.GPT(alphabet, context, width=64, layers=layers),
        batch_of=training.__getitem__,
        samples=len(training),
        batch=8,
        steps=steps,
        lr=0.016,
        workers=workers,
        seed=1,
        betas=(0.7, 0.99),
        max_grad_norm=1.0,
        validation_loss=functools.partial(mean_loss, samples=held_out, batch=64),
    )
