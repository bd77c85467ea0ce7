"""How long a method takes to reach a given validation loss.

The learning rate decays to the end of a run, so a method that falls short trains again from the
start for more steps. The steps are interpolated between the last miss and the first hit.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from rivals.methods import Method
from rivals.tasks import Task
from rivals.training import Outcome, train

# In multiples of the task's steps. A method that needs more has lost.
LENGTHS = (1, 1.3, 1.7, 2.2)
# Rounding alone moves a loss by this much.
TOLERANCE = 1.001


class Arrival(NamedTuple):
    steps: float
    seconds: float
    step_seconds: float


def reach(
    method: Method, task: Task, loss: float, link_bytes_a_second: float | None = None
) -> Arrival:
    missed: tuple[Outcome, int] | None = None
    for length in LENGTHS:
        steps = 10 * round(task.steps * length / 10)
        outcome = train(method, replace(task, steps=steps), link_bytes_a_second)
        if outcome.loss > loss * TOLERANCE:
            missed = outcome, steps
            continue
        before, steps_before = missed or (outcome, steps)
        spare = max(0, loss - outcome.loss) / (before.loss - outcome.loss) if missed else 0
        share = 1 - spare * (1 - steps_before / steps)
        return Arrival(share * steps, share * outcome.seconds, outcome.step_seconds)
    return Arrival(math.inf, math.inf, outcome.step_seconds)
