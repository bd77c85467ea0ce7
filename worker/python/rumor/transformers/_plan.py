"""How a Trainer's steps and epochs lie on the job's steps."""

import math
from dataclasses import dataclass, replace

from transformers import TrainingArguments


@dataclass(frozen=True)
class Plan:
    """Steps are the Trainer's: `global_step`, the number of updates that have been made."""

    # The job's step 0 begins here, after this many batches. A Trainer's checkpoint moves both.
    first_step: int
    first_batch: int = 0
    total: int = 0
    epoch_steps: int = 1
    # Where epoch 0 would begin if all had that length. A resume with other workers moves it.
    origin: int = 0

    def fitted(
        self, args: TrainingArguments, batches: int | None, replicas: int, step: int, epoch: float
    ) -> "Plan":
        """For what is left from here on. `batches` is the loader's length, if it has one."""
        if batches is None:
            return replace(self, total=args.max_steps, epoch_steps=args.max_steps, origin=0)
        epoch_steps = max(math.ceil(batches / (replicas * args.gradient_accumulation_steps)), 1)
        origin = step - math.floor(round(epoch * epoch_steps, 3))
        by_epochs = origin + math.ceil(args.num_train_epochs * epoch_steps)
        total = args.max_steps if args.max_steps > 0 else by_epochs
        return replace(self, total=total, epoch_steps=epoch_steps, origin=origin)

    def epoch_at(self, step: int) -> float:
        return (step - self.origin) / self.epoch_steps

    def ends_epoch(self, before: int, step: int) -> int | None:
        """The last step after `before`, and up to `step`, with which an epoch is complete."""
        end = step - (step - self.origin) % self.epoch_steps
        return end if end > before else None
