"""However a job's workers come to stop, the last copy of their state is saved."""

import http.server
import json
import re
import resource
import threading
import zlib
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from support.processes import BUILD, DEVICE, wait_until
from support.proxy import Proxy
from support.scripted import ALGORITHMS, release, trace


def saved_steps(folder):
    files = Path(folder).rglob("checkpoints/step-*/rank-*.safetensors")
    return sorted({int(file.parent.name.removeprefix("step-")) for file in files})


def assert_resumes(scripted_job, output, step):
    job = scripted_job(2, f"steps={step + 20}", name="resumed", output=str(output)).start_rest()
    job.succeeds()
    first = trace(job.workers[0])[0]
    assert first["step"] >= step
    assert first["loss"] < 0.01


@pytest.fixture
def forbidder():
    """The port of a server that answers as a proxy does that wants a login."""

    class Forbidden(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(403)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forbidden) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["gossip", "allreduce"])
def test_a_cancelled_job_is_saved(scripted_job, coordinator, rumor, tmp_path, algorithm):
    job = scripted_job(3, output=str(tmp_path / "out"), sync=ALGORITHMS[algorithm])
    job.start_rest().mixes(rounds=40)
    rumor("cancel", "job", "--coordinator", coordinator.url)
    assert [worker.wait() for worker in job.workers.values()] == [1, 1, 1]
    assert_resumes(
        scripted_job, tmp_path / "out", max(trace(w)[-1]["step"] for w in job.workers.values())
    )


def test_without_an_output_the_last_words_say_where_the_state_is(scripted_job, coordinator, rumor):
    job = scripted_job(2)
    job.start_rest().mixes(rounds=40)
    rumor("cancel", "job", "--coordinator", coordinator.url)
    job.workers[1].wait()
    job.workers[0].wait()
    last_words = job.workers[0].stderr.splitlines()[-1]
    assert "was cancelled" in last_words
    assert_resumes(scripted_job, re.search(r"--output '?(/[^\s',;]+)", last_words)[1], 40)


def test_a_program_that_closes_early_on_every_worker_is_saved(scripted_job, tmp_path):
    job = scripted_job(2, "quit=40", output=str(tmp_path / "out")).start_rest()
    assert [worker.wait() for worker in job.workers.values()] == [1, 1]
    assert_resumes(scripted_job, tmp_path / "out", 40)


def test_a_worker_that_closes_while_others_hold_the_state_saves_nothing(scripted_job, tmp_path):
    job = scripted_job(2, output=str(tmp_path / "out"))
    quitter = job.start(1, "quit=10")
    job.start(0)
    assert quitter.wait() == 1
    del job.workers[1]
    assert saved_steps(tmp_path) == []
    job.finish()


def test_workers_save_and_train_on_when_the_database_is_lost(scripted_job, coordinator, tmp_path):
    job = scripted_job(3, output=str(tmp_path / "out"))
    job.start_rest().mixes(rounds=40)
    coordinator.process.kill()
    kept, coordinator.db = coordinator.db, tmp_path / "empty.db"
    coordinator.start()
    assert wait_until(lambda: saved_steps(tmp_path / "out"), "a checkpoint")[0] >= 40
    job.mixes(rounds=20)
    coordinator.db = kept
    coordinator.restart()
    for worker in job.workers.values():
        worker.wait_for_log("the coordinator answers again")
    job.finish()
    assert job.lost_ranks() == []


def test_workers_save_and_train_on_when_a_proxy_refuses_them(
    scripted_job, coordinator, forbidder, tmp_path
):
    job = scripted_job(2, output=str(tmp_path / "out"))
    with Proxy(coordinator.port) as gateway:
        job.url = f"http://127.0.0.1:{gateway.port}"
        job.start_rest().mixes(rounds=40)
        gateway.target = forbidder
        gateway.cut()
        first = wait_until(lambda: saved_steps(tmp_path / "out"), "a checkpoint")[0]
        job.mixes(rounds=first + 20)
        assert [worker.terminate() for worker in job.workers.values()] == [1, 1]
    assert "HTTP status 403" in job.workers[0].stderr
    assert_resumes(scripted_job, tmp_path / "out", 2 * first + 20)


def test_the_shards_of_a_refused_job_save_one_step(coordinator, small_job, tmp_path):
    spec = small_job(steps=10**8, grid={"axes": ["data", "model"], "dims": [1, 2]})
    spec["model"]["ops"][0]["parallel"] = "model"
    coordinator.launch(spec)
    coordinator.wait_for_step("small", 10, active=2)
    coordinator.db = tmp_path / "empty.db"
    coordinator.restart()
    folders = Path(spec["output"], "checkpoints")
    wait_until(
        lambda: any(len(list(f.glob("rank-*.safetensors"))) == 2 for f in folders.glob("*")),
        "a checkpoint of both shards",
    )


@pytest.mark.skipif(
    DEVICE != "cpu" or BUILD.name.endswith("san"), reason="limits the address space"
)
def test_the_finish_needs_no_more_memory_than_training(scripted_job):
    model_bytes = 64 << 20
    job = scripted_job(2, f"size={model_bytes // 4}", "steps=3", "pace=0", "step=2")
    for worker in job.start_rest().all_held("step=2"):
        pages = int(Path(f"/proc/{worker.pid}/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + model_bytes // 4
        resource.prlimit(worker.pid, resource.RLIMIT_AS, (limit, limit))
    release(*job.workers.values())
    assert job.succeeds()["step"] == 3


@pytest.mark.parametrize(
    ("missing", "sources", "warning"),
    [
        (["20/rank-0", "20/rank-2"], [(0, 20), (2, 20)], None),
        (["20/rank-0", "20/rank-1"], [(0, 15), (2, 20)], "an older checkpoint"),
        (["20/rank-0", "20/rank-1", "15/rank-0", "15/rank-1"], [(2, 20)] * 2, "another group's"),
    ],
    ids=["one of each", "a whole group", "all of its files"],
)
def test_each_replica_group_resumes_with_its_own_tensors(
    scripted_job, tmp_path, missing, sources, warning
):
    overrides = [{"match": "weight", "group": {"size": 2}}]
    word = f"optimizer={json.dumps({'kind': 'sgd', 'lr': 0.05, 'overrides': overrides})}"
    fields = {"output": str(tmp_path / "out"), "sync": {"algorithm": "allreduce"}}
    first = scripted_job(4, word, "quitting=20", "quit=20", checkpoint={"every": 15}, **fields)
    # One that quit at once could cut another's last step short, and their files would differ.
    release(*first.start_rest().all_held("quitting=20"))
    assert [worker.wait() for worker in first.workers.values()] == [1] * 4
    path = str(tmp_path / "out/checkpoints/step-{1}/rank-{0}.safetensors")
    bits = [zlib.crc32(load_file(path.format(*source))["weight"]) for source in sources]
    for name in missing:
        (tmp_path / f"out/checkpoints/step-{name}.safetensors").unlink()

    job = scripted_job(4, word, "step=0", name="resumed", **fields).start_rest()
    resumed = [trace(worker)[0]["bits"] for worker in job.all_held("step=0")]
    assert resumed == [bits[0], bits[0], bits[1], bits[1]]
    assert ("no good file" in job.workers[0].stderr) == bool(warning)
    assert (warning or "") in job.workers[0].stderr
