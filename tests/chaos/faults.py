"""The kinds of fault. Each strikes and yields the ranks it took; resumed later, it repairs.

One that finds no safe target ends without yielding.
"""

import signal
from collections.abc import Callable

import state_faults
from victims import Fault, Victims

Kind = Callable[[Victims], Fault]


def kill(job: Victims) -> Fault:
    if ranks := job.pick(job.random.choice([1, 1, 2, 3])):
        job.send(ranks, signal.SIGKILL)
        yield ranks


def terminate(job: Victims) -> Fault:
    if ranks := job.pick(1):
        job.send(ranks, signal.SIGTERM)
        yield ranks


def freeze(job: Victims) -> Fault:
    if ranks := job.pick(1):
        job.workers[ranks[0]].freeze()
        yield ranks
        job.workers[ranks[0]].thaw()


def cut_off(job: Victims) -> Fault:
    if ranks := job.pick(1):
        job.gateways[ranks[0]].block()
        yield ranks
        job.gateways[ranks[0]].unblock()


def cut_off_all(job: Victims) -> Fault:
    for gateway in job.gateways:
        gateway.block()
    job.sleep()
    for gateway in job.gateways:
        gateway.unblock()
    yield []


def cut_long_polls(job: Victims) -> Fault:
    for gateway in job.gateways:
        gateway.cut()
    yield []


def block_link(job: Victims) -> Fault:
    if job.can_spare([1]):
        job.link.block()
        yield [1]
        job.link.unblock()


def kill_coordinator(job: Victims) -> Fault:
    ranks = job.pick(job.random.choice([0, 1]))
    job.coordinator.process.kill()
    job.send(ranks, signal.SIGKILL)
    job.sleep()
    job.coordinator.start()
    yield ranks


def freeze_coordinator(job: Victims) -> Fault:
    job.coordinator.process.freeze()
    job.sleep()
    job.coordinator.process.thaw()
    yield []


def change_graph(job: Victims) -> Fault:
    graph = job.random.choice(["exponential", "ring", "exact"])
    job.coordinator.patch(job.name, topology={"graph": graph})
    yield []


def shrink(job: Victims) -> Fault:
    ranks = list(range(job.size // 2, job.size))
    if not job.can_spare(ranks):
        return
    reply = job.coordinator.request("PATCH", f"/v1/jobs/{job.name}", {"workers": job.size // 2})
    if b"would discard the last copy" not in reply.body:
        assert reply.status == 200, reply.body
        job.dismissed.update(job.workers[rank] for rank in ranks)
        yield ranks
        # Refused if the job has ended meanwhile.
        job.coordinator.request("PATCH", f"/v1/jobs/{job.name}", {"workers": job.size})


def end_all(job: Victims) -> Fault:
    if job.coordinator.events(job.name, "checkpoint"):
        job.send(list(range(job.size)), job.random.choice([signal.SIGKILL, signal.SIGTERM]))
        yield []


# These wait for their effect, so they need steps to spare.
SLOW_WEIGHTS: dict[Kind, float] = {
    state_faults.full_disk: 0.5,
    state_faults.full_disk_at_stop: 0.25,
    state_faults.flip_bits: 0.5,
    state_faults.huge_weight: 1,
    state_faults.nan_weight: 0.5,
    state_faults.huge_weight_at_stop: 0.25,
    state_faults.cancel: 0.5,
    state_faults.lose_and_restore_database: 0.25,
    state_faults.lose_database_for_good: 0.25,
}
NEED_HOST_MEMORY = (
    state_faults.huge_weight,
    state_faults.nan_weight,
    state_faults.huge_weight_at_stop,
)

WEIGHTS: dict[Kind, float] = {
    kill: 10,
    terminate: 3,
    freeze: 4,
    cut_off: 3,
    cut_off_all: 1,
    cut_long_polls: 1,
    block_link: 2,
    kill_coordinator: 2,
    freeze_coordinator: 1,
    change_graph: 1,
    shrink: 3,
    end_all: 1,
    **SLOW_WEIGHTS,
}
