"""A training run: `with join(model, optimizer) as run`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import c_void_p
from types import TracebackType
from typing import Any, overload

import torch
from torch import nn

from rumor import _abi
from rumor._worker import Worker, is_in_job
from rumor.errors import Error
from rumor.grid import Grid
from rumor.torch._averaged import averaged, end_averaged
from rumor.torch._ddp import refuse_ddp
from rumor.torch._group import note_healed
from rumor.torch._kept import Kept
from rumor.torch._membership import Evaluate, Membership
from rumor.torch._several import unite
from rumor.torch._tensors import parameters_of
from rumor.torch._tracks import Context, Options, is_map_style
from rumor.torch._turns import Turns
from rumor.torch.batches import Batch, Batches, Order, Position, Sampler
from rumor.torch.loaders import Shard

# Reading a figure from a GPU waits for it, so figures are read together, this often.
_LOG_SECONDS = 0.25


def device() -> torch.device:
    """Where this worker's model belongs. In a job it takes a rank, so call it early."""
    has_gpu = torch.cuda.is_available()
    if not is_in_job():
        return torch.device("cuda" if has_gpu else "cpu")
    found = torch.device((Worker.latest() or Worker(None if has_gpu else "cpu")).device)
    if found.type == "cuda":
        torch.cuda.set_device(found)
    return found


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    state: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> "Run":
    """Enter the job, and return once the model holds its state. Outside a job, train alone.

    optimizer: any of PyTorch's, which is converted in place, or a list of several.
    state: schedulers, scalers, other modules, random generators and dicts, which travel
        with heals and checkpoints.
    seed: of the order of samples, the same on all workers.
    """
    refuse_ddp(model)
    note_healed([model, *(state or {}).values()])
    optimizer, state = unite(optimizer, state or {})
    order = Order(seed)
    if not is_in_job():
        return Run(None, order)
    if Worker.current and Worker.current.has_joined:
        raise Error("this process has already joined a job", "precondition")
    worker = Worker.current or Worker(str(parameters_of(optimizer)[0].device))
    try:
        membership = Membership(worker, model, optimizer, state, order)
        membership.join()
    except BaseException:
        worker.abandon()
        raise
    return Run(membership, order)


class Run:
    """Leaving its `with` block finishes it, or after an exception leaves the job at once."""

    def __init__(self, membership: Membership | None, order: Order) -> None:
        self._membership = membership
        self._info = membership.info if membership else _abi.Info(live=1, replicas=1, is_leader=1)
        self._order = order
        self._is_open = True
        self._grid = Grid({"data": 1})
        self._expected = (0, 0)
        self._logged: list[tuple[str, torch.Tensor]] = []
        self._log_at: dict[str, float] = {}
        self._kept = membership.kept if membership else Kept()
        self._turns = Turns(membership.worker if membership else None, order)
        self._has_sampler = False
        # By the identity of a loader, which the entry keeps alive.
        self._shards: dict[int, tuple[object, Shard[Any]]] = {}
        self._shard_names: set[str] = set()
        self._read_grid()

    @property
    def rank(self) -> int:
        return int(self._info.rank)

    @property
    def live(self) -> int:
        """How many ranks are training together now."""
        return int(self._info.live)

    @property
    def step(self) -> int:
        return int(self._info.step)

    @property
    def is_leader(self) -> bool:
        """True on one live rank. It passes on when that one dies or is away."""
        return bool(self._info.is_leader)

    @property
    def is_first(self) -> bool:
        """Like is_leader, but it does not pass on while that rank is away: for a logger."""
        return bool(self._info.is_first) if self._membership and self._is_open else self.is_leader

    @property
    def grid(self) -> Grid:
        if self._is_open and len(self._grid) != self._info.workers:
            self._read_grid()
        return self._grid

    def _read_grid(self) -> None:
        if self._membership:
            handle = _abi.function("worker_grid")(self._membership.worker.handle)
            self._grid = Grid._copy(c_void_p(handle))

    def _position(self) -> Position:
        info, membership = self._info, self._membership
        part = (membership.shard, membership.shards) if membership else ()
        return Position(info.step, info.batches, info.replica, info.replicas, *part)

    def _loop_step(self) -> int:
        return self._membership.loop_step if self._membership else self.step

    def _expect(self, total: int, batch: int) -> None:
        if self._membership and self._is_open and self._expected != (total, batch):
            _abi.function("worker_expect")(self._membership.worker.handle, total, batch)
        self._expected = (total, batch)

    @overload
    def steps(self, total: int | None) -> Iterator[int]: ...

    @overload
    def steps(
        self, total: int | None, loader: Iterable[Batch] | Shard[Batch]
    ) -> Iterator[tuple[int, Batch]]: ...

    def steps(self, total: int | None, loader: Any = None) -> Iterator[Any]:
        """The numbers of the steps to take, from where the job is, until `total` or `stop()`. After
        a fault they can jump or repeat. With a loader, each comes with this worker's batch."""
        _abi.count(total or 0, "total")
        shard = self._shard_of(loader)
        batches = None if shard or loader is None else Batches(loader)
        self._expect(total or 0, self._expected[1])
        membership = self._membership
        end = math.inf if total is None else total
        while (step := self._begin_step()) < end and not self.stopped:
            with membership.loop_body if membership else contextlib.nullcontext():
                if batches:
                    yield step, self._load(lambda: batches.at(self._position())[0])
                else:
                    yield (step, shard.take()) if shard else step
            if not membership:
                self._info.step += 1
                self._info.batches += 1
            elif membership.is_in_step:
                membership.step_without_gradients()
        if shard:
            shard._rest()

    def _begin_step(self) -> int:
        if self._membership:
            return self._membership.begin_step()
        self._kept.apply(math.inf)
        return self.step

    def _load(self, load: Callable[[], Any]) -> Any:
        if not self._membership:
            return load()
        worker = self._membership.worker
        try:
            worker.waits_for_children = True
            try:
                return load()
            finally:
                worker.waits_for_children = False
        except Exception:
            # The signal has killed the loader's processes too. This saves and raises Stopped.
            if worker.stops:
                self._membership.begin_step()
            raise

    def _shard_of(self, loader: Any) -> Shard[Any] | None:
        """None for a loader that takes its samples from `sampler()`, or may wrap one that does."""
        if loader is None or isinstance(loader, Shard):
            return loader
        if is_map_style(loader):
            samplers = (loader.batch_sampler, loader.sampler)
            if any(isinstance(each, Sampler) for each in samplers):
                return None
        elif self._has_sampler:
            return None
        known = self._shards.get(id(loader))
        return known[1] if known else self.shard(loader)

    def shard(
        self,
        loader: Any,
        *,
        micro_batches: int | None = None,
        sharded: bool | None = None,
        skip: int = 0,
        name: str | None = None,
    ) -> Shard[Any]:
        """This worker's part of a loader, for `steps`, which otherwise calls this itself.

        loader: a DataLoader, any iterable of batches, or a dict or a list of DataLoaders.
        micro_batches: give each step a list of so many batches.
        sharded: whether the script has already given each rank a loader of its own. Unless told,
            Rumor finds that out from its sampler or its first batch.
        skip: how many of its batches were read before the job's first step.
        name: of its position in the job's state. Without one, their order tells loaders apart.
        """
        if (micro_batches is not None and micro_batches < 1) or skip < 0:
            raise ValueError("micro_batches must be at least 1, and skip at least 0")
        if name in self._shard_names:
            raise ValueError(f"this run already has a loader named '{name}'")
        name = name or f"loader {len(self._shard_names)}"
        shards = self._position().shards
        context = Context(
            self._order, self._kept, self._position, self._loop_step, lambda: self.live > 1
        )
        # After an earlier loop, it begins where that one ends.
        options = Options(name, micro_batches or 1, sharded, skip, self._expected[0])
        shard: Shard[Any] = Shard(context, options, loader, micro_batches is not None, self._load)
        self._shard_names.add(name)
        self._shards[id(loader)] = (loader, shard)
        if shard._is_dealt and self._membership and self._membership.first_steps.is_watching:
            self._membership.first_steps.stop()
        self._expect(self._expected[0], shard._samples * shards)
        return shard

    def _forget(self, shard: Shard[Any]) -> None:
        """Let go of a loader that another has replaced."""
        shard._rest(for_good=True)
        self._shards = {key: each for key, each in self._shards.items() if each[1] is not shard}
        self._shard_names.remove(shard._name)

    def indices(self, samples: int, batch: int, *, shuffle: bool = True) -> torch.Tensor:
        """This replica's samples for this step. No two replicas share one within a pass."""
        indices = self._order.indices(self._position(), samples, batch, shuffle)
        if self._membership and self._membership.first_steps.is_watching:
            self._membership.first_steps.stop()
        self._expect(self._expected[0], batch * self._position().shards)
        return indices

    def sampler(self, samples: int, batch: int, *, shuffle: bool = True) -> Sampler:
        """The same samples, as a DataLoader's `batch_sampler`. Pass the loader to `steps`."""
        self.indices(samples, batch)
        self._has_sampler = True
        return Sampler(self._position, self._order, samples, batch, shuffle)

    def stop(self) -> None:
        """End `steps` on all workers, who then finish as usual. Those that share gradients end at
        one step, so this worker may be given another first."""
        if self._membership and self._is_open:
            self._membership.worker.call("worker_stop_training")
        else:
            self._info.has_stopped = 1

    @property
    def stopped(self) -> bool:
        """Whether some worker's `stop()` has ended this one's loop."""
        return bool(self._info.has_stopped)

    def every(
        self, n: int, *, first: int = 0, name: str | None = None, whole_replica: bool = True
    ) -> bool:
        """True on one worker once in each `n` steps: at step `first`, `first + n` and so on, or at
        the next that it takes. Call it on all workers at every step.

        name: of this use. Without one, each call in the script is a use of its own.
        whole_replica: under FSDP, be true on all ranks of that worker's replica.
        """
        if n < 1 or first < 0:
            raise ValueError(f"every({n}, first={first}) needs n from 1 and first from 0")
        if name is None:
            begun = self._membership.steps_begun if self._membership else self.step
            name = self._turns.name_call(sys._getframe(1), begun, (int(n), int(first)))
        due = first + (self._loop_step() - first) // n * n
        return due >= first and self.turn(name, due, whole_replica=whole_replica)

    def turn(self, name: str, due: int, *, whole_replica: bool = True) -> bool:
        """As `every`, for what falls due at steps of your choosing: true once in the job for each
        higher `due`. Keep asking at later steps, in case that worker is lost."""
        is_taken = self._turns.take(name, int(due), self._loop_step())
        membership = self._membership
        return membership.muster.any(is_taken) if membership and whole_replica else is_taken

    def keep(self, name: str, value: Any) -> None:
        """Give all workers a small value, which outlives this one and goes into checkpoints."""
        self._kept.keep(name, value)

    def kept(self, name: str, default: Any = None) -> Any:
        """A copy of the newest value of that name that has reached this worker."""
        return self._kept.get(name, default)

    def all_kept(self) -> dict[str, Any]:
        """All of those, the newest last."""
        return self._kept.all()

    def on_kept(self, name: str, apply: Callable[[Any], object]) -> None:
        """Have each new value of that name applied as a step begins, or at the finish. Workers that
        share gradients do so at one step, so `apply` may change the learning rate."""
        self._kept.follow(name, apply)

    def log(self, **figures: float | torch.Tensor) -> None:
        """Record figures such as `loss` for the progress bar and the dashboard."""
        if not self._membership or not self._is_open:
            return
        for name, figure in figures.items():
            self._logged.append((name, torch.as_tensor(figure).detach()))
        # By name, so that a rare figure never waits for the next one.
        if any(time.monotonic() >= self._log_at.get(name, 0) for name in figures):
            self._flush_log(self._membership)

    def _flush_log(self, membership: Membership) -> None:
        logged, self._logged = self._logged, []
        for name, figure in logged:
            self._log_at[name] = time.monotonic() + _LOG_SECONDS
            membership.worker.call("worker_log", _abi.text(name), float(figure))

    def allreduce(self, values: torch.Tensor, axis: str | None = "data") -> int:
        """Sum float32 values in place over the live ranks along an axis, and return their number.

        All of them call it at the same steps, before optimizer.step(). After rumor.Interrupted the
        values are undefined: `continue` with the loop. With no axis, the ranks are those that share
        this step's gradients, under any method.
        """
        if not self._membership:
            return 1
        wanted = torch.device(self._membership.worker.device)
        if values.dtype != torch.float32 or values.device != wanted or not values.is_contiguous():
            raise ValueError(f"allreduce needs a contiguous float32 tensor on {wanted}")
        return self._membership.allreduce(values, axis)

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Let the others train on during something long. The next step catches up with them."""
        if self._membership and self._is_open:
            self._membership.step_out()
        yield

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Hold the replicas' mean model, for an evaluation or a save, while the others train on.
        Afterwards this worker has its own weights back."""
        if self._membership and self._is_open:
            return averaged(self._membership)
        return contextlib.nullcontext()

    def finish(self, evaluate: Evaluate | None = None) -> None:
        """Wait for the others. The weights are then their exact mean, and all have one model.

        evaluate: called on the leader with that model, for the job's "loss" and "accuracy".
        """
        if not self._is_open:
            return
        try:
            if self._membership:
                end_averaged(self._membership)
                self._flush_log(self._membership)
                self._membership.finish(evaluate)
            elif evaluate:
                with torch.no_grad():
                    evaluate()
            self._kept.apply(math.inf)
        except BaseException:
            self.close()
            raise
        self._end(Worker.close)

    def close(self) -> None:
        """Leave the job at once, if it still runs. The last workers save the state first."""
        self._end(Worker.abandon)

    def _end(self, leave: Callable[[Worker], None]) -> None:
        was_open, self._is_open = self._is_open, False
        if self._membership and was_open and self._membership.worker.handle:
            self._read_grid()
            leave(self._membership.worker)
        for _, shard in self._shards.values():
            shard._rest(for_good=True)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if raised is None:
            self.finish()
        was_open = self._is_open
        self.close()
        # SIGTERM to the process group kills a script's children, and the script trips over that.
        worker = self._membership.worker if self._membership and was_open else None
        if worker and worker.stops and isinstance(raised, Exception):
            raise worker.explain_stop() from raised
