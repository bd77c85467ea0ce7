"""Jobs whose workers are Python functions, each in a process of its own."""

import multiprocessing

import pytest
import torch

import torch_workers
from support.jobs import gossiping
from support.processes import DEVICE, TIMEOUT, wait_until

# Importing PyTorch once, instead of in every worker, saves most of these tests' time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo"])


class Job:
    def __init__(self, coordinator, folder):
        self.coordinator = coordinator
        self.folder = folder
        self.started = []

    def create(self, name="job", workers=2, **fields):
        self.name = name
        self.coordinator.create(
            {"name": name, "workers": workers, "device": DEVICE, **gossiping(fields)}
        )

    def start(self, rank, script=torch_workers.until_told, **options):
        environment = {"RUMOR_COORDINATOR": self.coordinator.url, "RUMOR_JOB": self.name}
        arguments = (self.folder, rank, environment, script, options)
        self.started.append(CONTEXT.Process(target=torch_workers.main, args=arguments))
        self.started[-1].start()
        return self.started[-1]

    def run(self, script, workers=2, fields=None, **options):
        """A whole job under a new name, and what its ranks returned."""
        self.create(f"job-{len(self.started)}", workers, **(fields or {}))
        started = [self.start(rank, script, **options) for rank in range(workers)]
        return [self.result(worker) for worker in started]

    def result(self, worker):
        worker.join(TIMEOUT)
        assert worker.exitcode == 0
        return torch.load(self.folder / f"result-{worker.pid}.pt")

    def step_of(self, rank):
        workers = self.coordinator.workers(self.name)
        return max((w["step"] for w in workers if w["rank"] == rank), default=0)

    def wait_for_more_steps(self, rank, steps=50):
        goal = self.step_of(rank) + steps
        self.coordinator.wait_for(self.name, lambda _: self.step_of(rank) >= goal, f"step {goal}")

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, f"the file '{name}'")


@pytest.fixture
def job(coordinator, tmp_path):
    job = Job(coordinator, tmp_path)
    yield job
    for worker in job.started:
        worker.kill()
        worker.join(TIMEOUT)
