"""Faults that threaten the model itself. Each checks that it had its effect and was survived.

They strike and yield as those of faults.py do.
"""

import math
import re
import shutil
import signal
import time
from pathlib import Path

import checkpoints
import memory
import numpy as np
from victims import SPARED, Fault, Logs, Victims

from support.processes import RUMOR

FEW_STEPS = 3  # that a job may lose when its workers have the time to save
HUGE_VALUES = (1e6, -1e12, 1e30)
LARGEST_SOUND_WEIGHT = 1e3
SOLO_STEPS = 16  # that a worker takes without its peers
NO_SPACE = "No space left on device"
GAVE_UP = r"at step (\d+) the weights (?:ran away|are not finite)"


def _regain(job: Victims, count: int) -> int:
    """End all outages and wait until so many train in the latest epoch. Returns their step."""

    def steps() -> list[int] | None:
        workers, epoch = job.training().values(), job.coordinator.job(job.name)["epoch"]
        found = [worker["step"] for worker in workers if worker["epoch"] == epoch]
        return found if len(found) >= count and max(found) > 0 else None

    job.repair()
    return max(job.wait_until(steps, f"{count} workers to train"))


def _await_checkpoint(job: Victims, after: int) -> checkpoints.File:
    old = checkpoints.files(job.output)

    def written() -> checkpoints.File | None:
        new = checkpoints.files(job.output) - old
        return next((file for file in new if file.step > after), None)

    return job.wait_until(written, f"a checkpoint after step {after}")


def _await_resume(job: Victims, logs: Logs) -> tuple[int, Path]:
    step, folder = job.wait_until(
        lambda: logs.find(r"resumed at step (\d+) from (\S+)"), "a resume"
    )[0]
    return int(step), Path(folder)


def _stop_all(job: Victims) -> None:
    job.send(list(range(job.size)), signal.SIGTERM)
    job.await_exits()


def _cancel(job: Victims) -> None:
    job.coordinator.processes.run([RUMOR, "cancel", job.name, "--coordinator", job.coordinator.url])
    job.await_exits()
    job.count_events()


def _resume_as(job: Victims, name: str, logs: Logs, reached: int) -> None:
    """`logs` has the last words of the old workers, which know better how far they came."""
    reached = max([reached, *map(int, logs.find(r"(?:saving|on request at) step (\d+)"))])
    job.submit(name)
    step, folder = _await_resume(job, logs)
    assert folder.is_relative_to(job.output), f"{name} resumed from {folder}"
    assert step >= reached - FEW_STEPS, f"{name} resumed at step {step}, after step {reached}"


def _new_name(job: Victims) -> str:
    return f"{job.spec['name']}-{job.jobs + 1}"


def _fill_disk(job: Victims) -> None:
    """Return once all that train have failed to save, so that none is about to prune."""
    logs = Logs(job)

    def all_have_failed() -> bool:
        job.disk.fill()
        failed = [NO_SPACE in logs.of(job.workers[rank]) for rank in job.training()]
        return bool(failed) and all(failed)

    job.wait_until(all_have_failed, "the workers to find the disk full")


def full_disk(job: Victims) -> Fault:
    if any(outage.fault.__name__ == "full_disk" for outage in job.outages):
        return
    _fill_disk(job)
    yield []
    job.disk.make_room()
    old = checkpoints.files(job.output)
    job.wait_until(
        lambda: checkpoints.files(job.output) - old or (job.output / "model.safetensors").exists(),
        "a save once there is room",
    )


def full_disk_at_stop(job: Victims) -> Fault:
    _regain(job, SPARED)
    _fill_disk(job)
    reached, logs = _regain(job, SPARED), Logs(job)
    _stop_all(job)
    rescues = logs.find(r"is rescued on .*? --output (/[^\s;]+)")
    assert rescues, "no worker named a rescue folder"
    _cancel(job)
    job.disk.make_room()
    shutil.rmtree(job.output)
    job.output, job.disk, job.rescue_disk = Path(rescues[0]), job.rescue_disk, job.disk
    _resume_as(job, _new_name(job), logs, reached)
    yield []


def _flip_bit(job: Victims, path: Path) -> None:
    """In the header as often as among the values."""
    contents = bytearray(path.read_bytes())
    header_size = 8 + int.from_bytes(contents[:8], "little")
    offset = job.random.randrange(job.random.choice([header_size, len(contents)]))
    contents[offset] ^= 1 << job.random.randrange(8)
    path.write_bytes(contents)


def _newest_files(job: Victims) -> set[checkpoints.File]:
    """From the checkpoint that the coordinator knows on; none unless a sound one lies before."""
    sound = checkpoints.files(job.output) - job.flipped
    known = [e["message"].split()[-1] for e in job.coordinator.events(job.name, "checkpoint")]
    if not sound or not known:
        return set()
    first = min(int(known[-1]), max(file.step for file in sound))
    newest = {file for file in sound if file.step >= first}
    return newest if newest != sound else set()


def flip_bits(job: Victims) -> Fault:
    _regain(job, SPARED)
    for worker in job.workers:
        worker.freeze()
    if not (newest := _newest_files(job)):
        for worker in job.workers:
            worker.thaw()
        return
    paths = sorted(file.path for file in newest)
    for path in paths:
        _flip_bit(job, path)
    job.flipped |= {file for file in checkpoints.files(job.output) if file.path in paths}
    logs = Logs(job)
    job.send(list(range(job.size)), signal.SIGKILL)
    job.await_exits()
    _, folder = _await_resume(job, logs)
    assert folder not in {path.parent for path in paths}, f"the job resumed from damaged {folder}"
    assert logs.find("skipped a checkpoint file"), f"no worker spoke of the damage in {paths}"
    yield []


def _weight_names(job: Victims) -> set[str]:
    """None before the first checkpoint."""
    return {name for file in checkpoints.files(job.output) - job.flipped for name in file.weights()}


def _require_sound_checkpoints(job: Victims) -> None:
    for file in checkpoints.files(job.output) - job.flipped:
        for name, weights in file.weights().items():
            assert np.abs(weights).max() < LARGEST_SOUND_WEIGHT, f"{name} is bad in {file.path}"


def _spoil_weight(job: Victims, value: float) -> Fault:
    training, names = job.training(), _weight_names(job)
    if len(training) <= SPARED or not names:
        return
    rank = job.random.choice(sorted(training))
    victim, logs = job.workers[rank], Logs(job)
    address = memory.find_weight(victim.pid, names, job.random)
    next_write = 0.0

    def noticed() -> re.Match[str] | None:
        nonlocal next_write
        match = re.search(GAVE_UP, logs.of(victim))
        # An update that is under way may overwrite it, and so may a heal.
        if not match and time.monotonic() > next_write:
            memory.write_weight(victim.pid, address, value)
            next_write = time.monotonic() + job.lease
        return match

    gave_up = job.wait_until(noticed, f"rank {rank} to notice a weight of {value}")
    job.wait_until(lambda: "took rank" in logs.of(victim)[gave_up.end() :], f"rank {rank} to heal")
    for peer in job.workers:
        shares_state = peer is victim or f"took rank {rank}'s state" in logs.of(peer)
        assert shares_state or not re.search(GAVE_UP, logs.of(peer)), f"{value} reached {peer.name}"
    _await_checkpoint(job, int(gave_up[1]))
    _require_sound_checkpoints(job)
    yield []


def huge_weight(job: Victims) -> Fault:
    yield from _spoil_weight(job, job.random.choice(HUGE_VALUES))


def nan_weight(job: Victims) -> Fault:
    yield from _spoil_weight(job, math.nan)


def huge_weight_at_stop(job: Victims) -> Fault:
    """The victim is stopped before any peer can tell it."""
    if not (names := _weight_names(job)):
        return
    _regain(job, SPARED)
    victim, logs = job.workers[job.random.choice(sorted(job.training()))], Logs(job)
    address = memory.find_weight(victim.pid, names, job.random)
    peers = [worker for worker in job.workers if worker is not victim]
    for peer in peers:
        peer.freeze()
    time.sleep(job.lease / 10)
    memory.write_weight(victim.pid, address, job.random.choice(HUGE_VALUES))
    job.send(list(range(job.size)), signal.SIGTERM)
    for peer in peers:
        peer.thaw()
    job.await_exits()
    assert re.search(f"a hundredfold|{GAVE_UP}", logs.of(victim)), f"{victim.name} noticed nothing"
    _require_sound_checkpoints(job)
    _await_resume(job, logs)
    yield []


def cancel(job: Victims) -> Fault:
    reached, logs = _regain(job, SPARED), Logs(job)
    _cancel(job)
    _resume_as(job, _new_name(job), logs, reached)
    yield []


def _await_calm(job: Victims) -> None:
    """The coordinator's view may be old, so all must be seen to go on within one epoch."""
    first_seen: dict[tuple[int, int], int] = {}

    def all_go_on() -> bool:
        epoch = job.coordinator.job(job.name)["epoch"]
        gains = [
            worker["step"] - first_seen.setdefault((epoch, rank), worker["step"])
            for rank, worker in job.training().items()
            if worker["epoch"] == epoch
        ]
        return len(gains) == job.size and min(gains) > SOLO_STEPS

    job.repair()
    job.wait_until(all_go_on, "all workers to train in one epoch")


def _lose_database(job: Victims) -> int:
    """Return a step that the workers have trained to since, after each of them has saved."""
    # No epoch can open without the job's record, so none must be needed.
    _await_calm(job)
    old = checkpoints.files(job.output)
    coordinator = job.coordinator
    coordinator.db = coordinator.db.with_name(f"empty-{len(coordinator.processes.started)}.db")
    coordinator.restart()
    saved: dict[str, int] = {}

    def all_have_saved() -> bool:
        new = checkpoints.files(job.output) - old
        saved.update({file.path.stem: file.step for file in new if file.is_parting()})
        return len(saved) == job.size

    job.wait_until(all_have_saved, "every worker to save")
    return _await_checkpoint(job, max(saved.values()) + SOLO_STEPS).step


def lose_and_restore_database(job: Victims) -> Fault:
    database = job.coordinator.db
    reached = _lose_database(job)
    logs = Logs(job)
    job.coordinator.db = database
    job.coordinator.restart()
    job.wait_until(
        lambda: any(worker["step"] >= reached for worker in job.training().values()),
        f"the coordinator to hear of step {reached}",
    )
    job.wait_until(
        lambda: all("answers again" in logs.of(worker) for worker in job.workers),
        "the coordinator to answer every worker",
    )
    yield []


def lose_database_for_good(job: Victims) -> Fault:
    job.count_events()
    reached, logs = _lose_database(job), Logs(job)
    _stop_all(job)
    _resume_as(job, job.random.choice([job.name, _new_name(job)]), logs, reached)
    yield []
