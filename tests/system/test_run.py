"""`rumor run`: what its workers get, what it shows, and how it ends."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.processes import BUILD, RUMOR, TIMEOUT, WORKER, wait_until
from support.scripted import SCRIPTED_LOOP

FOREVER = 10**9
# A worker with a child of its own, which says when it is there.
IDLER = ["sh", "-c", 'sleep 600 & touch "up-$RUMOR_RANK"; wait']


class Run:
    """A `rumor run` in the background, and its coordinator's job."""

    def __init__(self, processes, spec, *arguments):
        (processes.folder / "job.json").write_text(json.dumps(spec))
        self.process = processes.start([RUMOR, "run", "job.json", "--json", *arguments])
        dashboard = self.process.wait_for_log(r"Dashboard: (http://127\.0\.0\.1:\d+)/")[1]
        self.url = f"{dashboard}/v1/jobs/{spec['name']}"

    def call(self, path="", method="GET", body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=TIMEOUT) as reply:
            return json.load(reply)

    def wait_for_pids(self, count, without=()):
        def training():
            workers = self.call("/workers")["workers"]
            pids = [w["pid"] for w in workers if w["state"] == "active" and w["step"] > 0]
            return len(pids) == count and not set(pids) & set(without) and pids

        return wait_until(training, f"{count} workers to train")

    def end(self, status):
        assert self.process.wait() == status
        wait_until(lambda: not self.process.family(), "every process to end", 5)
        return json.loads(self.process.stdout)


def start_idlers(processes, *arguments, command=IDLER):
    run = Run(processes, {"name": "idle", "workers": 2}, *arguments, "--", *command)
    wait_until(lambda: len(list(processes.folder.glob("up-*"))) == 2, "both workers")
    return run


def test_flags_override_the_file_and_the_result_is_printed(rumor, small_job, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.json").write_text(json.dumps(small_job(workers=1)))
    result = rumor("run", "jobs/job.json", "-n", 2, "--output", "here", "--name", "other")
    assert result.stdout.startswith("other: succeeded")
    assert re.search(r"test accuracy \d+\.\d\d%", result.stdout)
    assert f"{tmp_path}/here/model.safetensors" in result.stdout
    assert (tmp_path / "here/model.safetensors").is_file()
    assert re.search(r"^Device: (cpu|cuda)$", result.stderr, re.M)
    assert "\x1b" not in result.stderr


def test_flags_set_the_fields_of_a_job_without_a_file(rumor, tmp_path):
    flags = "--graph ring --peers 2 --every 3 --staleness 0 --wire bf16 --group 2 --outer nesterov"
    flags += " --outer-every 5 --output out --checkpoint-every 7 --device cpu --min-workers 2"
    result = rumor("run", "-n", 6, *flags.split(), "--json", "--", "true", expect=1)
    spec = json.loads(result.stdout)["spec"]
    assert spec["topology"] == {"graph": "ring", "peers": 2, "rounds": []}
    assert spec["sync"] == {
        "algorithm": "gossip",
        "every": 3,
        "staleness": 0,
        "wire": "bf16",
        "fragments": 1,
        "group": {"size": 2, "stride": 1},
        "outer": {"kind": "nesterov", "every": 5, "momentum": 0.9, "lr": 0.7},
    }
    assert (spec["name"], spec["minWorkers"], spec["device"]) == ("local", 2, "cpu")
    assert (spec["output"], spec["checkpoint"]) == (str(tmp_path / "out"), {"every": 7})


@pytest.mark.parametrize("threads", ["", "3"])
def test_workers_get_their_environment_and_json_stays_alone(rumor, small_job, tmp_path, threads):
    (tmp_path / "job.json").write_text(json.dumps(small_job()))
    script = 'echo "I am $RUMOR_JOB $RUMOR_RANK $LOCAL_RANK $RUMOR_LOCAL_WORKERS $OMP_NUM_THREADS"'
    command = ["sh", "-c", f'{script}; exec "$0"', WORKER]
    env = {"RUMOR_RANK": 7, "RUMOR_TOKEN": "stale", "OMP_NUM_THREADS": "", "RUMOR_THREADS": threads}
    result = rumor("run", "job.json", "--json", "--", *command, env=env)
    job = json.loads(result.stdout)
    assert (job["state"], job["result"]["steps"], job["token"]) == ("succeeded", 60, "")
    share = threads or max(len(os.sched_getaffinity(0)) // 2, 1)
    for rank in range(2):
        assert f"I am small {rank} {rank} 2 {share}\n" in result.stderr


def test_a_script_that_fails_after_the_finish_fails_the_run(rumor, small_job, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(small_job()))
    result = rumor("run", "job.json", "--", "sh", "-c", '"$0"; exit 3', WORKER, expect=1)
    assert re.search("succeeded, but then worker . exited with status 3", result.stderr)


def test_missing_data_is_refused_before_any_worker_starts(rumor, small_job, tmp_path):
    spec = small_job()
    Path(spec["data"]["test"]["y"]).unlink()
    (tmp_path / "job.json").write_text(json.dumps(spec))
    assert "data.test.y: cannot read" in rumor("run", "job.json", expect=2).stderr


@pytest.mark.parametrize("status", [0, 5])
def test_workers_that_exit_without_joining_fail_the_run(rumor, status):
    result = rumor("run", "-n", 3, "--json", "--", "sh", "-c", f"exit {status}", expect=1)
    job = json.loads(result.stdout)
    assert job["state"] == "failed"
    assert f"exited with status {status} before the job had started" in job["reason"]
    assert ("a script joins with" in job["reason"]) == (status == 0)


def test_restarts_are_bounded(rumor, tmp_path):
    command = ["sh", "-c", "echo >> starts; kill -KILL $$"]
    result = rumor("run", "-n", 1, "--max-restarts", 2, "--", *command, expect=1)
    assert (tmp_path / "starts").read_text() == "\n" * 3
    assert "signal 9" in result.stderr


def test_a_killed_worker_is_replaced_and_a_resize_is_followed(processes, small_job):
    run = Run(processes, small_job(steps=FOREVER))
    first = run.wait_for_pids(2)
    os.kill(first[1], signal.SIGKILL)
    assert run.wait_for_pids(2, without=first[1:])[0] == first[0]
    run.call(method="PATCH", body={"workers": 3})
    run.wait_for_pids(3)
    run.call(method="PATCH", body={"workers": 1})
    assert run.wait_for_pids(1) == first[:1]
    run.call(":cancel", "POST", {})
    assert run.end(1)["state"] == "cancelled"
    assert run.process.stderr.count("; restart ") == 1


def test_too_few_workers_with_no_restart_left_end_the_run(processes, small_job):
    run = Run(processes, small_job(steps=FOREVER, minWorkers=2), "--max-restarts", 0)
    os.kill(run.wait_for_pids(2)[0], signal.SIGKILL)
    assert "minWorkers is 2" in run.end(1)["reason"]


def test_scores_on_the_training_data_are_not_called_test_scores(rumor, small_job, tmp_path):
    spec = small_job(workers=1)
    del spec["data"]["test"]
    path = tmp_path / "job.json"
    path.write_text(json.dumps(spec))
    printed = rumor("run", path).stdout
    assert re.search(r"accuracy +[\d.]+% on data.train", printed)
    assert "test accuracy" not in printed


def test_a_job_that_does_not_classify_shows_no_accuracy(rumor):
    command = [BUILD / "examples/regression", 50]
    printed = rumor("run", "-n", 1, "--device", "cpu", "--", *command).stdout
    assert re.search(r"^  loss +[\d.]+ as the script reported it$", printed, re.M)
    assert "accuracy" not in printed


def test_kill_one_strikes_once_halfway_and_the_job_succeeds(processes):
    # Rank 0 is held just past the middle, so the job cannot end before the strike.
    script = 'test "$RUMOR_RANK" = 0 && hold=step=70; exec "$0" steps=120 pace=10 $hold'
    spec = {"name": "struck", "workers": 3, "device": "cpu"}
    run = Run(processes, spec, "--kill-one", "--", "sh", "-c", script, SCRIPTED_LOOP)
    run.process.wait_for_log("worker 2 was ended by signal 9")
    os.kill(run.call("/workers")["workers"][0]["pid"], signal.SIGUSR1)
    assert run.end(0)["result"]["steps"] == 120
    (step,) = re.findall(r"Killing worker 2 at about step (\d+)", run.process.stderr)
    assert 60 <= int(step) < 120


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_and_resumes(processes, small_job, number):
    spec = small_job(steps=FOREVER, checkpoint={"every": 0})
    run = Run(processes, spec)
    run.wait_for_pids(2)
    os.killpg(run.process.pid, number)
    assert run.end(1)["state"] == "cancelled"
    assert list(Path(spec["output"]).rglob("*.safetensors"))
    Run(processes, spec).process.wait_for_log("checkpoint")


def test_workers_that_ignore_the_request_to_stop_are_killed(processes):
    deaf = [*IDLER[:2], f"trap '' TERM; {IDLER[2]}"]
    run = start_idlers(processes, "--stop-seconds", 0, command=deaf)
    run.process.signal(signal.SIGTERM)
    run.end(1)
    assert "worker 1 has not stopped, and is killed" in run.process.stderr


def test_nothing_is_left_when_rumor_itself_is_killed(processes):
    run = start_idlers(processes)
    assert len(run.process.family()) >= 5
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_until(lambda: not run.process.family(), "the workers and their children to end")


def test_a_terminal_gets_a_bar_below_the_workers_lines(small_job, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(small_job(steps=FOREVER)))
    worker = ["sh", "-c", 'test -t 1 && echo on a terminal; exec "$0"', WORKER]
    bar = rb"\r\[ +\] step \d+/\d+  loss \S+  [\d.]+ steps/s  [\d:]+ left"
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows_the_bar():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return re.search(bar, shown)

    command = [RUMOR, "run", tmp_path / "job.json", "--", *worker]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process:
        try:
            wait_until(shows_the_bar, "the progress bar")
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)
    assert len(re.findall(rb"(?:\n|\r\x1b\[K)on a terminal(?=\r\n)", shown)) == 2
