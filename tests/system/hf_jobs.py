"""Jobs whose workers are forked from a process that has imported Hugging Face's libraries."""

import multiprocessing.forkserver
from unittest import mock

import pytest

import torch_jobs
import torch_workers
from support.processes import TIMEOUT

# A server of its own, so that other tests' workers do not pay for these imports.
_SERVER = multiprocessing.forkserver.ForkServer()
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "peft", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
)


def run_script(name, **options):
    import hf_workers

    return getattr(hf_workers, name)(**options)


class Job(torch_jobs.Job):
    """Scripts go by their names in hf_workers.py, so that the tests' process need not import it."""

    def _fork(self, rank, environment, script, options):
        environment = environment | {"HF_HUB_OFFLINE": "1", "TQDM_MININTERVAL": "100"}
        arguments = (self.folder, rank, environment, run_script, {"name": script, **options})
        self.started.append(torch_jobs.CONTEXT.Process(target=torch_workers.main, args=arguments))
        connect = _SERVER.connect_to_new_process
        with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
            self.started[-1].start()
        return self.started[-1]

    def create(self, name="job", workers=2, **fields):
        self.workers = workers
        super().create(name, workers, **fields)

    def start(self, rank, script, **options):
        """With what a launcher sets, but for a place at which torch.distributed could meet."""
        environment = {"RUMOR_COORDINATOR": self.coordinator.url, "RUMOR_JOB": self.name}
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(self.workers)}
        return self._fork(rank, environment, script, options)

    def alone(self, script, **options):
        return self.result(self._fork(0, {}, script, options))


@pytest.fixture
def job(coordinator, tmp_path):
    job = Job(coordinator, tmp_path)
    yield job
    for worker in job.started:
        worker.kill()
        worker.join(TIMEOUT)
