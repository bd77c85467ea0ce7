"""Runs several trainings at once, each on a network of its own. Padded ones mostly sleep."""

import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

from rivals import links

Key = TypeVar("Key", bound=Hashable)

_CONTEXT = multiprocessing.get_context("fork")
# Beyond this share of the cores, ranks would no longer wake on time.
_BUSY_SHARE = 0.7
# Even ranks that only wait take memory.
_LEAST_CORES = 0.1


class Work(NamedTuple):
    run: Callable[[], Any]
    # About how many it keeps busy.
    cores: float


def _answer(work: Work, pipe: Connection) -> None:
    links.branch_off()
    pipe.send(work.run())


def results(works: Mapping[Key, Work]) -> Iterator[tuple[Key, Any]]:
    """As they come, after links.isolate(). One that fails has printed why, and gives None."""
    budget = _BUSY_SHARE * len(os.sched_getaffinity(0))
    waiting = dict(works)
    running: dict[Any, tuple[Key, multiprocessing.process.BaseProcess, float]] = {}
    while waiting or running:
        for key, work in list(waiting.items()):
            cores = max(work.cores, _LEAST_CORES)
            if running and cores + sum(used for *_, used in running.values()) > budget:
                continue
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            child = _CONTEXT.Process(target=_answer, args=(waiting.pop(key), theirs))
            child.start()
            theirs.close()
            running[ours] = key, child, cores
        for pipe in wait(list(running)):
            key, child, _ = running.pop(pipe)
            try:
                result = pipe.recv()
            except EOFError:
                result = None
            child.join()
            yield key, result
