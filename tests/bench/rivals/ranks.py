"""Runs a function on several ranks. They are forked, so PyTorch and the data load only once."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import TypeVar

# Optimizers import it at their first use, which takes seconds.
import torch._dynamo  # noqa: F401

T = TypeVar("T")

_CONTEXT = multiprocessing.get_context("fork")
TIMEOUT_SECONDS = 1800


def run_ranks(
    count: int,
    body: Callable[[int, Callable[[], object]], T],
    timeout_seconds: float = TIMEOUT_SECONDS,
) -> list[T]:
    """Each rank's `body(rank, meet)`, where meet() waits for all the others."""
    barrier = _CONTEXT.Barrier(count, timeout=timeout_seconds)

    def answer(rank: int, pipe: Connection) -> None:
        pipe.send(body(rank, barrier.wait))
        # Peers may still need this rank's sockets.
        barrier.wait()

    children, waiting, results = [], {}, {}
    deadline = time.monotonic() + timeout_seconds
    try:
        for rank in range(count):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            children.append(_CONTEXT.Process(target=answer, args=(rank, theirs)))
            children[-1].start()
            theirs.close()
            waiting[ours] = rank
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank] = pipe.recv()
                except EOFError:
                    raise RuntimeError(f"rank {rank} failed") from None
    finally:
        for child in children:
            child.kill()
            child.join()
    return [results[rank] for rank in range(count)]
