"""Accelerate's view of this process within a job: alone, on the worker's device.

So none of its collectives can wait for a worker that is dead, away or at another step. Its process
index says only whether this is the worker that logs and saves. Its barriers hold before and after
the training, when all workers are at one place in the script.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState

import rumor.torch as rt
from rumor._worker import Worker, is_in_job
from rumor._world import World
from rumor.errors import Error
from rumor.torch._meetings import Circle

# What Accelerate takes for a launch of several processes, and the values that say otherwise.
_ALONE = {"LOCAL_RANK": "-1"} | dict.fromkeys(
    ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"), "1"
)
_SWITCHES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "Accelerate's FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a ParallelismConfig",
}


@dataclass
class Seat:
    """It outlasts the worker, since a script may make more arguments after its training."""

    device: torch.device
    replica: int
    replicas: int
    local_rank: int
    index: int
    local_index: int
    world: World
    # Within a call that other workers need not make.
    acts_alone: bool = False

    @property
    def circle(self) -> Circle:
        return Circle.of_job(self.world)


_seat: Seat | None = None


def seat() -> Seat:
    if not _seat:
        raise Error(
            "Accelerate was set up before Rumor, and starts a process group that no replacement "
            "could join; import rumor.transformers or rumor.accelerate at the top of the script",
            "precondition",
        )
    return _seat


def refuse_parallelism(what: str) -> None:
    raise Error(
        f"{what} cannot run in a Rumor job, which does the averaging itself; remove it. For a "
        "model that is too large for one GPU, use fully_shard(model, mesh=rumor.torch.mesh()) in a "
        "loop of your own"
    )


def _take_seat(on_cpu: bool) -> Seat:
    for variable, what in _SWITCHES.items():
        if os.environ.get(variable, "").lower() == "true":
            refuse_parallelism(f"{what} (${variable})")
    if on_cpu and not Worker.current:
        Worker("cpu")
    device = rt.device()
    assert Worker.current
    info, local_rank = Worker.current.info, int(os.environ["LOCAL_RANK"])
    if info.workers != info.replicas:
        raise Error("Trainer and Accelerator need a job whose only axis is `data`")
    world = World.of(Worker.current)
    return Seat(device, info.replica, info.replicas, local_rank, info.rank, local_rank, world)


@contextlib.contextmanager
def _as_if_alone() -> Iterator[None]:
    given = {name: os.environ[name] for name in _ALONE if name in os.environ}
    os.environ.update({name: _ALONE[name] for name in given})
    try:
        yield
    finally:
        os.environ.update(given)


def _show_indices(index: int, local_index: int) -> None:
    seat().index, seat().local_index = index, local_index
    for kind in (PartialState, AcceleratorState):
        if kind._shared_state:
            kind._shared_state.update(process_index=index, local_process_index=local_index)


def appoint(is_main: bool, *, on_each_host: bool = False) -> None:
    """Make this the main process, or one of the others."""
    local_index = seat().local_rank if on_each_host else seat().local_rank or 1
    _show_indices(*((0, 0) if is_main else (seat().replica or 1, local_index)))


@contextlib.contextmanager
def as_main() -> Iterator[None]:
    """For a save that falls to this worker."""
    before = seat().index, seat().local_index
    appoint(True)
    try:
        yield
    finally:
        _show_indices(*before)


@contextlib.contextmanager
def without_barriers() -> Iterator[None]:
    before, seat().acts_alone = seat().acts_alone, True
    try:
        yield
    finally:
        seat().acts_alone = before


def _wait_for_everyone() -> None:
    is_training = Worker.current and Worker.current.has_joined
    if not is_training and not seat().acts_alone:
        seat().circle.meet("barrier", torch.empty(0, dtype=torch.uint8))


def _keep_state_alone() -> None:
    """Accelerate has no way to bring a backend, and its state is made by whoever asks first."""
    stock_init, stock_use_distributed = PartialState.__init__, PartialState.use_distributed
    stock_wait = PartialState.wait_for_everyone

    @functools.wraps(stock_init)
    def init(state: PartialState, cpu: bool = False, **options: Any) -> None:
        global _seat
        if PartialState._shared_state or not is_in_job():
            stock_init(state, cpu, **options)
            return
        _seat = _seat or _take_seat(cpu)
        with _as_if_alone():
            stock_init(state, cpu=True)
        state.device, state._cpu = _seat.device, _seat.device.type == "cpu"
        _show_indices(_seat.index, _seat.local_index)

    PartialState.__init__ = init
    PartialState.wait_for_everyone = lambda state: (
        _wait_for_everyone() if _seat else stock_wait(state)
    )
    # Without it, what is meant for the main process runs on all.
    PartialState.use_distributed = property(
        lambda state: _seat is not None or stock_use_distributed.fget(state)
    )


_keep_state_alone()
