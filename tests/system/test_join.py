"""`rumor join`, and the line that `rumor submit` prints for it."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from support.cluster import SAFE_SECONDS, Coordinator
from support.processes import BUILD, ROOT, RUMOR, wait_until
from support.scripted import SCRIPTED_LOOP

LOOP = BUILD / "tests/system/paced_loop"
STANDIN = BUILD / "tests/standin/librumor-cuda.so"
PATH = {"PATH": f"{RUMOR.parent}:{os.environ['PATH']}"}
# Says what it was told, and never joins.
TELL = 'echo "$RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $WORLD_SIZE $MASTER_PORT"; exec sleep 600'


@pytest.fixture
def join(processes, coordinator):
    def start(*words, env=None):
        command = [RUMOR, "join", "job", "--coordinator", coordinator.url, *words]
        return processes.start(command, "join", env)

    return start


def told(machine, count):
    """The variables of TELL, by local rank."""
    wait_until(lambda: machine.stdout.count("\n") >= count, f"{count} workers")
    rows = [[int(word) for word in line.split()] for line in machine.stdout.splitlines()]
    return sorted(rows, key=lambda row: row[1])


def test_the_printed_line_trains_a_job(rumor, processes, small_job, tmp_path):
    coordinator = Coordinator(processes, token="the-admins-token")
    admin = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_TOKEN": coordinator.token}
    (tmp_path / "job.json").write_text(json.dumps(small_job(workers=2)))
    line = rumor("submit", "job.json", env=admin).stdout.splitlines()[-1].strip()
    assert coordinator.token not in line
    assert rumor("invite", "small", env=admin).stdout == f"{line}\n"
    machines = [processes.start(["sh", "-c", f"{line} -n 1"], env=PATH) for _ in range(2)]
    assert [machine.wait() for machine in machines] == [0, 0]
    assert coordinator.job("small")["result"]["workersFinished"] == 2
    assert not any(machine.family() for machine in machines)
    assert "has succeeded" in processes.run(["sh", "-c", line], env=PATH).stderr


def test_the_line_keeps_a_command_as_it_was_typed(rumor, processes, coordinator):
    coordinator.create({"name": "job", "workers": 1})
    words = ["it's", "$HOME `x` \\", "", "~", "a\nb", "*", "é;"]
    show = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    line = rumor("invite", "job", "--coordinator", coordinator.url, "--", *show, *words).stdout
    machine = processes.run(["sh", "-c", line], env=PATH, expect=1)
    assert json.loads(machine.stdout) == words
    assert "a script joins with" in machine.stderr


def test_machines_that_come_at_once_get_neighbouring_ranks(coordinator, join):
    coordinator.create({"name": "job", "workers": 8, "sync": {"group": {"size": 4}}})
    sizes = [3, 4, 1]
    machines = [join("-n", size, "--", "sh", "-c", TELL) for size in sizes]
    rows = [told(machine, size) for machine, size in zip(machines, sizes, strict=True)]
    assert sorted(row[0] for machine in rows for row in machine) == list(range(8))
    port = rows[0][0][4]
    for size, machine in zip(sizes, rows, strict=True):
        first = machine[0][0]
        assert machine == [[first + i, i, size, 8, port] for i in range(size)]
        assert first // 4 == machine[-1][0] // 4


def test_a_spare_takes_what_a_resize_or_a_stop_leaves(coordinator, join):
    coordinator.create({"name": "job", "workers": 1})
    first = join("-n", 1, "--", "sh", "-c", TELL)
    told(first, 1)
    spare = join("-n", 2, "--", "sh", "-c", TELL)
    spare.wait_for_log("Job job is full")
    coordinator.patch("job", workers=2)
    assert told(spare, 1)[0][:4] == [1, 0, 1, 2]
    assert first.terminate() == 1
    assert told(spare, 2)[1][:4] == [0, 1, 2, 2]
    coordinator.call("POST", "/v1/jobs/job:cancel")
    assert spare.wait() == 1
    assert "the job was cancelled" in spare.stderr
    assert not first.family() and not spare.family()


def test_a_machine_lasts_through_a_death_a_new_coordinator_and_resizes(coordinator, join, tmp_path):
    coordinator.create({"name": "job", "workers": 3, "minWorkers": 1, "device": "cpu"})
    machine = join("-n", 3, "--", LOOP, tmp_path / "gate")
    coordinator.wait_for_step("job", 1, active=3)
    os.kill(coordinator.workers("job")[1]["pid"], signal.SIGKILL)
    machine.wait_for_log(r"worker 1 was ended by signal 9.*; restart 1 of at most 3")
    coordinator.await_events("job", "heal")
    coordinator.restart()
    for workers in (2, 3):
        coordinator.patch("job", workers=workers)
        coordinator.wait_for_step("job", 1, active=workers)
    (tmp_path / "gate").touch()
    assert machine.wait() == 0
    assert machine.stderr.count("signal 9") == 1


def test_a_machine_gives_up_on_a_worker_that_keeps_dying(coordinator, join):
    coordinator.create({"name": "job", "workers": 1})
    script = "echo $TORCHELASTIC_RESTART_COUNT; exit 7"
    machine = join("-n", 2, "--max-restarts", 1, "--", "sh", "-c", script)
    assert machine.wait() == 1
    assert machine.stdout.split() == ["0", "1"]
    assert "worker 0 exited with status 7" in machine.stderr.splitlines()[-1]


def test_a_script_that_never_joins_is_not_run_again_on_spare_gpus(coordinator, join):
    coordinator.create({"name": "job", "workers": 1})
    machine = join("-n", 3, "--", "echo", "ran")
    assert machine.wait() == 1
    assert machine.stdout == "ran\n"


def test_a_frozen_worker_is_replaced(coordinator, join, tmp_path):
    timeouts = {"leaseSeconds": SAFE_SECONDS, "stallSeconds": SAFE_SECONDS}
    coordinator.create({"name": "job", "workers": 2, "device": "cpu", "timeouts": timeouts})
    machine = join("-n", 2, "--", LOOP, tmp_path / "gate")
    coordinator.wait_for_step("job", 1, active=2)
    os.kill(coordinator.workers("job")[1]["pid"], signal.SIGSTOP)
    machine.wait_for_log(r"(?s)worker 1 has been lost for .*restart 1 of")
    coordinator.wait_for_step("job", 1, active=2)


def test_a_newcomer_gets_no_rank_that_was_claimed_before_a_restart(coordinator, join):
    coordinator.create({"name": "job", "workers": 2})
    first = join("-n", 1, "--", "sh", "-c", TELL)
    told(first, 1)
    first.freeze()
    coordinator.restart()
    second = join("-n", 1, "--", "sh", "-c", TELL)
    wait_until(lambda: second.stderr, "its first answers")
    first.thaw()
    assert told(second, 1)[0][0] == 1


def test_a_deleted_job_stops_workers_that_have_yet_to_join(coordinator, join):
    coordinator.create({"name": "job", "workers": 1})
    machine = join("-n", 1, "--", "sh", "-c", TELL)
    told(machine, 1)
    coordinator.call("DELETE", "/v1/jobs/job")
    assert machine.wait() == 1
    assert "deleted" in machine.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["absent"], 1, "there is no job 'absent'"),
        (["job"], 2, "add -- python train.py"),
        (["job", "--", "no-such-program"], 2, "cannot run 'no-such-program'"),
        (["job", "-n", 0], 2, "must be from 1"),
        ([], 2, "name the job"),
    ],
)
def test_mistakes_are_named(rumor, coordinator, words, status, message):
    coordinator.create({"name": "job", "workers": 1})
    env = {"RUMOR_COORDINATOR": coordinator.url}
    assert message in rumor("join", *words, env=env, expect=status).stderr


def logs(coordinator):
    return coordinator.call("GET", "/v1/jobs/job/logs")["logs"]


def test_last_lines_and_endings_reach_the_coordinator(coordinator, join, tmp_path):
    coordinator.create({"name": "job", "workers": 1})
    script = """
import os, sys, time
print("to stdout", flush=True)
print("10%\\r20%", end="", file=sys.stderr, flush=True)
while not os.path.exists("gate"):
    time.sleep(0.01)
print(file=sys.stderr)
1 / 0
"""
    machine = join("-n", 1, "--max-restarts", 0, "--", sys.executable, "-c", script)
    wait_until(lambda: any("20%" in log["output"] for log in logs(coordinator)), "a running log")
    assert machine.stdout == "to stdout\n"
    (tmp_path / "gate").touch()
    assert machine.wait() == 1
    assert "ZeroDivisionError: division by zero" in machine.stderr.splitlines()[-1]
    [log] = logs(coordinator)
    assert (log["rank"], log["exited"], log["failed"]) == (0, True, True)
    assert "to stdout" in log["output"] and "Traceback" in log["output"]
    assert "ZeroDivisionError" in coordinator.events("job", "crashed")[0]["message"]


# Prints more than a pipe holds when it is told to.
CHATTY = "trap 'seq 100000 && touch saved; exit' TERM USR1; echo $$; while :; do sleep 0.05; done"


def test_a_frozen_coordinator_holds_up_no_output_and_no_stop(coordinator, join, tmp_path):
    coordinator.create({"name": "job", "workers": 1})
    machine = join("-n", 1, "--", "sh", "-c", CHATTY)
    [[pid]] = [wait_until(lambda: machine.stdout.split(), "the worker")]
    coordinator.process.freeze()
    machine.signal(signal.SIGTERM)
    wait_until((tmp_path / "saved").exists, "the worker to print", 8)
    coordinator.process.thaw()
    assert machine.wait() == 1
    assert machine.stdout.split() == [pid, *map(str, range(1, 100001))]


def test_a_worker_can_print_and_save_after_its_launcher_is_killed(coordinator, join, tmp_path):
    coordinator.create({"name": "job", "workers": 1})
    machine = join("-n", 1, "--", "sh", "-c", CHATTY)
    wait_until(lambda: machine.stdout, "the worker")
    machine.kill()
    wait_until((tmp_path / "saved").exists, "the worker to save")
    wait_until(lambda: machine.stdout.endswith("\n100000\n"), "its last line")


def test_a_worker_saves_although_nobody_reads_the_output(coordinator, processes, tmp_path):
    coordinator.create({"name": "job", "workers": 1})
    os.mkfifo(tmp_path / "session")
    script = "trap 'seq 100000 && touch saved; exit' TERM; yes & touch up; wait"
    words = [RUMOR, "join", "job", "--coordinator", coordinator.url, "--", "sh", "-c", script]
    machine = processes.start(["sh", "-c", 'exec "$@" 1<>session 2>&1', "sh", *words])
    wait_until(lambda: logs(coordinator), "the pipe to fill")
    machine.signal(signal.SIGTERM)
    wait_until((tmp_path / "saved").exists, "the worker to save")


@pytest.mark.parametrize(
    ("second", "saves"), [(signal.SIGHUP, True), (signal.SIGTERM, True), (signal.SIGINT, False)]
)
def test_only_ctrl_c_cuts_a_save_short(coordinator, join, tmp_path, second, saves):
    coordinator.create({"name": "job", "workers": 1})
    save = "until [ -e gate ]; do sleep 0.1; done; touch saved; exit"
    machine = join("--", "sh", "-c", f"trap '{save}' TERM; echo $$; sleep 600 & wait")
    pid = int(wait_until(lambda: machine.stdout, "the worker"))
    machine.signal(signal.SIGTERM)
    machine.wait_for_log("Stopping the workers")
    os.kill(pid, signal.SIGHUP)
    # Each pause outlasts the time in which a signal counts as an echo of the first.
    time.sleep(0.6)
    machine.signal(second)
    time.sleep(0.6)
    if saves:
        (tmp_path / "gate").touch()
    assert machine.wait() == 1
    assert (tmp_path / "saved").exists() == saves


def test_a_stop_lets_a_finished_script_write_its_model(coordinator, join, tmp_path):
    coordinator.create({"name": "job", "workers": 1, "device": "cpu"})
    (tmp_path / "gate").touch()
    write = "head -c 2000000 /dev/zero >model; sleep 0.1"
    script = f'"$0" gate; until [ -e enough ]; do {write}; done; touch saved'
    machine = join("--", "sh", "-c", script, LOOP)
    wait_until((tmp_path / "model").exists, "the script to write")
    machine.signal(signal.SIGHUP)
    for _ in range(10):
        (tmp_path / "model").unlink()
        wait_until((tmp_path / "model").exists, "it to go on", 10)
    (tmp_path / "enough").touch()
    assert machine.wait() == 0
    assert (tmp_path / "saved").exists()


@pytest.mark.skipif(not STANDIN.exists(), reason="the stand-in for CUDA is not built")
@pytest.mark.parametrize(("visible", "workers"), [("0,2,3", 3), ("", 1)])
def test_there_is_a_worker_for_each_visible_gpu(coordinator, join, visible, workers):
    coordinator.create({"name": "job", "workers": 8})
    env = {"RUMOR_CUDA_LIBRARY": STANDIN, "RUMOR_STANDIN_GPUS": 4, "CUDA_VISIBLE_DEVICES": visible}
    machine = join("--", "sh", "-c", TELL, env=env)
    assert [row[1:3] for row in told(machine, workers)] == [[i, workers] for i in range(workers)]


def test_reuse_keeps_only_the_same_job(rumor, coordinator, small_job, tmp_path):
    def submit(expect=0, **changes):
        (tmp_path / "job.json").write_text(json.dumps(small_job(workers=2) | changes))
        words = ["job.json", "--reuse", "--coordinator", coordinator.url]
        return rumor("submit", *words, expect=expect)

    submit()
    again = submit()
    assert "Kept" in again.stdout and "the file's" not in again.stderr
    assert "`output` is not the file's" in submit(2, output=str(tmp_path / "other")).stderr
    coordinator.patch("small", workers=3)
    assert "keeps its own `workers`" in submit().stderr


def test_reuse_does_not_forget_where_a_failed_job_was_saved(rumor, coordinator, join, tmp_path):
    spec = {"name": "job", "workers": 1, "device": "cpu", "timeouts": {"joinSeconds": SAFE_SECONDS}}
    coordinator.create(spec)
    machine = join("--", SCRIPTED_LOOP, "steps=100000", "pace=10")
    coordinator.wait_for_step("job", 1, active=1)
    machine.terminate()
    coordinator.wait_for_state("job", "failed")
    words = ["submit", "job.json", "--reuse", "--coordinator", coordinator.url]
    (tmp_path / "job.json").write_text(json.dumps(spec))
    assert "would start afresh" in rumor(*words, expect=1).stderr
    (tmp_path / "job.json").write_text(json.dumps(spec | {"output": "out"}))
    assert "rumor-rescue" in rumor(*words).stderr


def slurm(job_id, task=0):
    return {"SLURM_JOB_ID": job_id, "SLURM_PROCID": task, "SLURM_LOCALID": 0}


def test_a_replacement_from_another_allocation_takes_the_free_rank(coordinator, join, processes):
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    spec = {"name": "job", "workers": 2, "minWorkers": 1, "device": "cpu", "timeouts": timeouts}
    coordinator.create(spec)
    loop = [LOOP, processes.folder / "gate"]
    join("-n", 1, "--", *loop, env=slurm(1)).wait_for_log("for rank 0")
    second = join("-n", 1, "--", *loop, env=slurm(1, task=1))
    for replace in (
        lambda: join("-n", 1, "--", *loop, env=slurm(2)),
        lambda: processes.start(
            loop, env=slurm(3) | {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
        ),
    ):
        coordinator.wait_for_step("job", 1, active=2)
        second.terminate()
        coordinator.wait_for_step("job", 1, active=1)
        second = replace()
    coordinator.wait_for_step("job", 1, active=2)
    assert not coordinator.events("job", "refused")


def test_the_manuals_slurm_script_goes_on_when_requeued(processes, small_job, tmp_path):
    coordinator = Coordinator(processes, token="the-admins-token")
    (tmp_path / ".rumor-token").write_text(coordinator.token)
    spec = small_job(workers=1, steps=10**9, timeouts={"joinSeconds": SAFE_SECONDS})
    (tmp_path / "job.yaml").write_text(json.dumps(spec))
    manual = (ROOT / "docs/reference/workers.md").read_text()
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", manual, re.DOTALL)[1]
    script = script.replace("https://head:7460", coordinator.url)
    script = re.sub(r"RUMOR_PIN=\S+", "", script).replace("-- python train.py", "-n 1")
    (tmp_path / "srun").write_text('#!/bin/sh\nuntil [ "$1" = rumor ]; do shift; done\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = slurm(7) | {"HOME": tmp_path, "PATH": f"{tmp_path}:{PATH['PATH']}"}

    def train_beyond(step):
        allocation = processes.start(["bash", "-c", script], env=env)
        allocation.wait_for_log("starting")
        coordinator.wait_for_step("gpt-7", step + 1, active=1)
        assert allocation.terminate() == 1
        return max(int(path.name.split("-")[1]) for path in Path(spec["output"]).rglob("step-*"))

    first = train_beyond(0)
    second = train_beyond(first)
    coordinator.wait_for_state("gpt-7", "failed")
    train_beyond(second)
    assert coordinator.job("gpt-7")["result"]["resumedStep"] == second
