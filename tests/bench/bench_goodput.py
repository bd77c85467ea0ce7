"""Goodput: the samples trained while workers are replaced, against the same job's without faults.

One of 8 PyTorch workers gets SIGKILL every three heal times, and its replacement starts at once. A
heal time is what the weights and moments take on one link. The systems run side by side, each on
links of its own.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from faults.hosts import MBIT, Hosts, hosts_with, side_by_side
from faults.jobs import STATE_BYTES_A_PARAMETER, SYNCS, Job, RumorJob
from faults.torch_jobs import PaddedModel, RumorTorchJob, TorchftJob, TorchrunJob
from rivals import links, peers
from support import bench

TARGET_PERCENT = 85
RUMOR = "Rumor's default"


class Scenario(NamedTuple):
    workers: int
    parameters: int
    step_seconds: float
    heal_seconds: float
    calm_seconds: float
    faults: int
    syncs: Sequence[str]
    checkpoint_intervals: Sequence[int]

    @property
    def bytes_a_second(self) -> float:
        return STATE_BYTES_A_PARAMETER * self.parameters / self.heal_seconds


FULL = Scenario(8, 1_000_000, 0.5, 3, 25, 8, ("stream", "gossip"), (1, 2))
QUICK = Scenario(3, 100_000, 0.1, 0.7, 1, 1, (), (1,))


class Outcome(NamedTuple):
    """The rates are batches a second, of all workers together."""

    calm_rate: float
    faulty_rate: float
    sync: str


def sync_of(job: Job) -> str:
    return job.sync() if isinstance(job, RumorJob) else ""


def run(create: Callable[[Hosts], Job], scenario: Scenario, phase: float) -> Outcome:
    """Systems whose faults come at different phases of the period do not compete for the cores."""
    period = 3 * scenario.heal_seconds
    with hosts_with([scenario.bytes_a_second] * scenario.workers) as hosts:
        job = create(hosts)
        job.start_all()
        job.await_steps(job.ranks, 1)
        steady = job.await_steps(job.ranks, 4, scenario.calm_seconds / 3)
        time.sleep(scenario.calm_seconds)
        calm_rate = job.timeline.pace(job.ranks, steady, job.await_steps(job.ranks, 1))
        calm_sync = sync_of(job)
        time.sleep((phase * period - time.monotonic()) % period)
        start = time.monotonic()
        job.replace_oldest(scenario.faults, period)
        end = time.monotonic()
        job.await_steps(job.ranks, 1)
        sync = " → ".join(dict.fromkeys([calm_sync, sync_of(job)]))
        return Outcome(calm_rate, job.timeline.pace(job.ranks, start, end), sync)


def systems(scenario: Scenario) -> dict[str, Callable[[Hosts], Job]]:
    build = functools.partial(PaddedModel, scenario.parameters, scenario.step_seconds)

    def job(kind: Callable[..., Job], **settings: object) -> Callable[[Hosts], Job]:
        return functools.partial(kind, workers=scenario.workers, build=build, **settings)

    found = {RUMOR: job(RumorTorchJob)}
    found |= {
        f"Rumor, set to {name}": job(RumorTorchJob, sync=SYNCS[name]) for name in scenario.syncs
    }
    if why := peers.why_missing(TorchftJob.MODULE):
        print(f"\ntorchft {why}")
    else:
        found["torchft, bf16 gradients"] = job(TorchftJob)
    for every in scenario.checkpoint_intervals:
        name = f"torchrun, bf16 gradients, a checkpoint every {every}"
        found[name] = job(TorchrunJob, checkpoint_every=every)
    return found


def main() -> None:
    scenario = QUICK if bench.is_quick(__doc__) else FULL
    links.isolate()
    jobs = systems(scenario)
    outcomes = side_by_side(
        {
            name: functools.partial(run, job, scenario, index / len(jobs))
            for index, (name, job) in enumerate(jobs.items())
        }
    )
    rows = []
    for name, (calm_rate, faulty_rate, sync) in outcomes.items():
        percent = 100 * faulty_rate / calm_rate
        target = bench.at_least(percent, TARGET_PERCENT) if name == RUMOR else ""
        rows.append((f"{name} ({sync})" if sync else name, calm_rate, faulty_rate, percent, target))
    bench.print_table(
        f"One of {scenario.workers} workers replaced every {3 * scenario.heal_seconds:g} s, "
        f"{scenario.faults} times ({scenario.parameters / 1e6:g}M parameters on "
        f"{scenario.bytes_a_second / MBIT:.0f} Mbit/s, steps padded to {scenario.step_seconds} s)",
        ["System", "Batches a second without faults", "With faults", "Goodput, %", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
