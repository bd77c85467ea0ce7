"""Races Rumor and its rivals to DDP's loss, on several networks at once."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rivals import arrival, links, pool
from rivals.methods import Method, PowerSGD, Rumor
from rivals.tasks import Task
from rivals.training import Outcome, train, warm_up_steps

PACE_SECONDS = 0.1
# About what a rank's step of the GPT really takes, to plan how many runs fit on the cores.
_CPU_SECONDS = 0.009
# A rival's steps are timed for about so many paces.
_TIMED_PACES = 20


class Entrant(NamedTuple):
    # The quickest of a family stands for it.
    family: str
    name: str
    method: Method
    # The steps of its first try, in multiples of DDP's. With None it is granted DDP's steps.
    length: float | None = None
    # Its share of DDP's traffic, to plan with.
    traffic: float = 0


@dataclass(frozen=True)
class Course:
    name: str
    # How many steps of computation a ring all-reduce of fp32 takes at the limited links' rate.
    all_reduce_steps: float
    entrants: Sequence[Entrant]
    only_one_link: bool = False
    slowest_worker: float = 1
    round_trip_seconds: float = 0

    def bytes_a_second(self, task: Task) -> float:
        sent = 2 * (task.workers - 1) / task.workers * task.model_bytes
        return sent / (self.all_reduce_steps * PACE_SECONDS) if self.all_reduce_steps else math.inf

    def network(self, task: Task) -> links.Network:
        rate = self.bytes_a_second(task)
        others = (math.inf if self.only_one_link else rate,) * (task.workers - 1)
        return links.Network((*others, rate), self.round_trip_seconds)

    def paced(self, task: Task) -> Task:
        others = (PACE_SECONDS,) * (task.workers - 1)
        return replace(task, pace_seconds=(*others, self.slowest_worker * PACE_SECONDS))


class Result(NamedTuple):
    family: str
    name: str
    steps: float
    seconds: float
    run: Outcome


def _first_try(entrant: Entrant, task: Task) -> Task:
    length = entrant.length or 1
    if not isinstance(entrant.method, PowerSGD):
        # The guesses are for 4 workers, and local steps cost more on more of them.
        length = 1 + (length - 1) * (task.workers / 4) ** 0.9
    return replace(task, steps=round(task.steps * length))


def _count_steps(entrants: Sequence[Entrant], task: Task, goal: arrival.Goal) -> dict[str, float]:
    steps = {entrant.name: float(task.steps) for entrant in entrants if not entrant.length}
    works = {}
    for entrant in entrants:
        if entrant.length:
            own = _first_try(entrant, task)
            count = functools.partial(arrival.rivals_steps, entrant.method, own, goal)
            works[entrant.name] = pool.Work(count, cores=0.7)
    for name, needed in pool.results(works):
        if needed is None:
            raise RuntimeError(f"{name} failed")
        print(f"{name} needs {needed:.0f} steps", flush=True)
        steps[name] = needed
    return steps


def _real_run(entrant: Entrant, course: Course, task: Task, goal: arrival.Goal) -> Result:
    own = course.paced(_first_try(entrant, task))
    steps, run = arrival.reach(entrant.method, own, goal, course.network(task))
    return Result(entrant.family, entrant.name, steps, arrival.seconds_for(steps, run), run)


def _timed_run(entrant: Entrant, course: Course, task: Task, steps: float) -> Result:
    period = entrant.method.period
    timed = max(3, min(task.steps, _TIMED_PACES) / _paces(entrant, course))
    length = warm_up_steps(entrant.method) + period * math.ceil(timed / period)
    own = replace(course.paced(task), steps=length, validation_loss=None)
    run = train(entrant.method, own, course.network(task))
    return Result(entrant.family, entrant.name, steps, arrival.seconds_for(steps, run), run)


def _paces(entrant: Entrant, course: Course) -> float:
    return max(1, entrant.traffic * course.all_reduce_steps)


def _is_rival(entrant: Entrant) -> bool:
    return not isinstance(entrant.method, Rumor)


def _works(
    courses: Sequence[Course], task: Task, goal: arrival.Goal, steps: Mapping[str, float]
) -> Iterator[tuple[tuple[str, str], pool.Work]]:
    entries = [(course, entrant) for course in courses for entrant in course.entrants]
    # The longest runs start first, so that none is left to run alone.
    for course, entrant in sorted(entries, key=lambda e: (_is_rival(e[1]), -(e[1].length or 0))):
        if _is_rival(entrant):
            run = functools.partial(_timed_run, entrant, course, task, steps[entrant.name])
        else:
            run = functools.partial(_real_run, entrant, course, task, goal)
        cores = task.workers * _CPU_SECONDS / (PACE_SECONDS * _paces(entrant, course))
        yield (course.name, entrant.name), pool.Work(run, cores)


def race(courses: Sequence[Course], task: Task) -> tuple[arrival.Goal, dict[str, list[Result]]]:
    """Each course's results, soonest first.

    Rumor's are whole runs on the course. A rival's are a short run there, with its start and its
    finish, drawn out to the steps that it needs on any network."""
    goal = arrival.ddps_goal(task)
    rivals = {e.name: e for course in courses for e in course.entrants if _is_rival(e)}
    steps = _count_steps(list(rivals.values()), task, goal)
    results: dict[str, list[Result]] = {course.name: [] for course in courses}
    for (course, name), result in pool.results(dict(_works(courses, task, goal, steps))):
        if result is None:
            print(f"{course}: {name} FAILED", flush=True)
            continue
        run = result.run
        gap = "" if math.isnan(run.loss) else f", loss {goal.gap(run.loss):+.2%} ({run.account})"
        print(
            f"{course}: {name}: {result.seconds:.1f} s for {result.steps:.0f} steps. It ran "
            f"{run.steps} of {1000 * run.step_seconds:.0f} ms, started in "
            f"{run.start_seconds:.1f} s, finished in {run.finish_seconds:.1f} s and "
            f"used {run.link_use:.0%} of a link{gap}",
            flush=True,
        )
        results[course].append(result)
    return goal, {name: sorted(each, key=lambda r: r.seconds) for name, each in results.items()}


def fail_if_any_did(courses: Sequence[Course], results: Mapping[str, Sequence[Result]]) -> None:
    if failed := sum(len(course.entrants) - len(results[course.name]) for course in courses):
        raise SystemExit(f"{failed} runs failed")


def best(results: Sequence[Result], family: str) -> Result | None:
    return next((result for result in results if result.family == family), None)
