"""`rumor join`, and the line that `rumor submit` prints for it."""

import json
import os
import signal
import sys

import pytest

from support.cluster import Coordinator
from support.processes import BUILD, RUMOR, wait_until

LOOP = BUILD / "tests/system/paced_loop"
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
    assert machine.stderr.count("; restart") == 1


def test_a_machine_gives_up_on_a_worker_that_keeps_dying(coordinator, join):
    coordinator.create({"name": "job", "workers": 1})
    script = "echo $TORCHELASTIC_RESTART_COUNT; exit 7"
    machine = join("-n", 2, "--max-restarts", 1, "--", "sh", "-c", script)
    assert machine.wait() == 1
    assert machine.stdout.split() == ["0", "1"]
    assert "worker 0 exited with status 7" in machine.stderr.splitlines()[-1]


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
