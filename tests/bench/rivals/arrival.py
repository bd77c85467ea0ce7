"""How many steps a method takes to reach DDP's final validation loss.

The learning rate decays to the end of a run, so a loss from the middle of one says little. Each
try is a whole run with a schedule of its own length. One that ends more than 1.5% from the goal
is repeated at a better length, and the rest is corrected by DDP's own gain from more steps.
"""

import functools
import hashlib
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rivals import links
from rivals.methods import Alone, Method, PowerSGD
from rivals.tasks import Task
from rivals.training import Outcome, train
from support.processes import BUILD, ROOT

# Rounding alone can move a loss by this much, so a run of DDP's length that ends so near is even.
EVEN = 0.005
_NEAR = 0.015
_MOST_TRIES = 3
# In multiples of DDP's steps.
_LONGEST = 8
_SOURCES = ("examples/gpt.py", "tests/bench/rivals/corpus.py")


@dataclass(frozen=True)
class Goal:
    steps: int
    loss: float
    # Near the goal, the steps go as the loss to minus this power.
    power: float

    def gap(self, loss: float) -> float:
        return loss / self.loss - 1

    def steps_for(self, steps: int, loss: float) -> float:
        if steps == self.steps and abs(self.gap(loss)) <= EVEN:
            return steps
        return steps * (loss / self.loss) ** self.power if math.isfinite(loss) else math.inf


class Arrival(NamedTuple):
    steps: float
    last_try: Outcome


def seconds_for(steps: float, run: Outcome) -> float:
    """The run's time, had it gone on or stopped so as to take these steps."""
    return run.seconds + (steps - run.steps) * run.step_seconds


def remembered(method: Method, task: Task) -> Outcome:
    """A rival's run for its loss, which depends on neither Rumor nor the network. It is kept."""
    numbers = [value for value in vars(task).values() if not callable(value)]
    sources = [(ROOT / path).read_text("utf-8") for path in _SOURCES]
    key = hashlib.sha256(repr((method, numbers, sources, torch.__version__)).encode()).hexdigest()
    path = BUILD / "rivals" / key[:16]
    if not path.exists():
        # These are linear in the gradients, so one process on the joined batch computes the same.
        own = task.joined if isinstance(method, Alone | PowerSGD) else task
        outcome = train(method, own, links.Network((math.inf,) * own.workers))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(outcome))
    kept: Outcome = pickle.loads(path.read_bytes())
    return kept


def ddps_goal(task: Task) -> Goal:
    shorter = replace(task, steps=task.steps * 2 // 3)
    loss, earlier = (remembered(Alone(), each).loss for each in (task, shorter))
    return Goal(task.steps, loss, math.log(task.steps / shorter.steps) / math.log(earlier / loss))


def _search(run: Callable[[Task], Outcome], task: Task, goal: Goal, period: int) -> Arrival:
    steps: float = task.steps
    for _ in range(_MOST_TRIES):
        length = period * math.ceil(min(steps, _LONGEST * goal.steps) / period)
        outcome = run(replace(task, steps=length))
        steps = goal.steps_for(length, outcome.loss)
        # The losses of a quick run mean nothing.
        if abs(goal.gap(outcome.loss)) <= _NEAR or goal.steps < 100:
            return Arrival(steps, outcome)
        print(f"    {length} steps ended {goal.gap(outcome.loss):+.2%} from the goal", flush=True)
        if min(steps, length) >= _LONGEST * goal.steps:
            break
    return Arrival(math.inf, outcome)


def reach(method: Method, task: Task, goal: Goal, network: links.Network) -> Arrival:
    """In real runs on this network. The task's steps are the first guess."""
    return _search(functools.partial(train, method, network=network), task, goal, method.period)


def rivals_steps(method: Method, task: Task, goal: Goal) -> float:
    """For a rival whose arithmetic does not depend on the network."""
    return _search(functools.partial(remembered, method), task, goal, method.period).steps
