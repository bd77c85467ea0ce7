"""What workers print and why they crash, in the events, the job's reason and `rumor logs`."""

import json
import sqlite3
import sys

import pytest

from support import binding
from support.logs import send_log
from support.processes import RUMOR, wait_until
from support.protocol import Talker

JOINED = """
import os, rumor._worker
rumor._worker.Worker("cpu")
raise KeyError(os.environ["RUMOR_TOKEN"])
"""


@pytest.fixture
def env(coordinator):
    job = coordinator.create({"name": "job", "workers": 1, "device": "cpu"})
    return {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job", "RUMOR_TOKEN": job["token"]}


@pytest.fixture
def show(coordinator, rumor):
    return lambda *words: rumor(*words, "job", "--coordinator", coordinator.url).stdout


def test_an_exception_is_why_the_worker_left_and_why_the_job_waits(
    coordinator, processes, env, show
):
    binding.require()
    processes.run([sys.executable, "-c", JOINED], env=env | binding.ENV, expect=1)
    coordinator.wait_for("job", lambda job: "crashed: KeyError: '****" in job["reason"], "why")
    (crash,) = coordinator.events("job", "crashed")
    assert crash["ranks"] == [0]
    assert 'File "<string>", line 4' in crash["detail"]
    assert "left: KeyError: '****" in coordinator.events("job", "left")[0]["message"]
    shown = show("events") + show("logs")
    assert shown.count("Traceback (most recent call last):") == 2
    assert env["RUMOR_TOKEN"][-12:] not in shown


def test_a_script_that_dies_before_joining_says_why_but_one_that_exits_does_not(
    coordinator, processes, env
):
    binding.require()
    for ending in ("sys.exit(1)", "raise ZeroDivisionError('\\udcff\\0\\x1b[2J' + 'x\\n' * 99999)"):
        script = f"import sys, rumor; sys.excepthook = lambda *_: None; {ending}"
        processes.run([sys.executable, "-c", script], env=env | binding.ENV, expect=1)
    (crash,) = coordinator.events("job", "crashed")
    assert "crashed: ZeroDivisionError: \\udcff?x x x" in crash["message"]
    coordinator.wait_for(
        "job", lambda job: "crashed: ZeroDivisionError" in job["reason"], "the crash"
    )


def test_rumor_join_sends_the_output_of_a_script_that_never_imports_rumor(
    coordinator, processes, env, show
):
    script = "import os; os.write(1, b'1%\\r9% \\xff<b>\\n'); print(os.environ, flush=True); 1 / 0"
    command = [RUMOR, "join", "job", "--max-restarts", "0", "--", sys.executable, "-c", script]
    launcher = processes.start(command, "join", env)
    (crash,) = coordinator.await_events("job", "crashed")
    assert crash["message"].endswith("crashed: ZeroDivisionError: division by zero")
    assert launcher.wait() == 1
    coordinator.restart()
    shown = show("logs")
    assert "<==\n9% ?<b>\n" in shown
    assert shown.endswith("[crashed: ZeroDivisionError: division by zero]\n")
    assert "'RUMOR_TOKEN': 'job.****" in shown

    show("delete", "--force")
    coordinator.process.terminate()
    assert sqlite3.connect(coordinator.db).execute("SELECT * FROM logs").fetchall() == []


def test_an_ending_frees_the_rank_and_is_told_once(coordinator, show):
    coordinator.create({"name": "job", "workers": 2, "timeouts": {"leaseSeconds": 600}})
    process = 2**64 - 1
    fields = {"rank": 1, "host": "box", "backends": ["cpu"], "processId": str(process)}
    Talker(coordinator, "job", 1).call("Join", **fields)
    for _ in range(2):
        send_log(coordinator, "job", process, tail=b"last\n", signalNumber=9)
    send_log(coordinator, "job", process, tail=b"overtaken\n")
    send_log(coordinator, "job", 5, signalNumber=15, wasStopped=True)
    (crash,) = coordinator.events("job", "crashed")
    assert (crash["ranks"], crash["detail"]) == ([1], "last\n")
    assert coordinator.workers("job")[0]["detail"] == "it was ended by signal 9 (Killed)"
    found = coordinator.call("GET", f"/v1/jobs/job/logs?processId={process}")["logs"]
    assert found == json.loads(show("logs", "--rank", "1", "--json"))["logs"]
    assert [log["output"] for log in found] == ["last\n"]
    assert send_log(coordinator, "job", 6, tail=bytes(16385)).status == 400


def test_following_prints_each_line_once(coordinator, processes, env):
    follower = processes.start(
        [RUMOR, "logs", "job", "--follow"], "logs", env | {"RUMOR_TOKEN": ""}
    )
    send_log(coordinator, "job", 1, rank=0, tail=b"one\ntw", newlines=1)
    wait_until(lambda: "one" in follower.stdout, "the first line")
    send_log(coordinator, "job", 1, tail=b"one\ntwo\n", newlines=2)
    wait_until(lambda: "two" in follower.stdout, "the second line")
    coordinator.call("POST", "/v1/jobs/job:cancel")
    send_log(coordinator, "job", 1, tail=b"five\nsix", newlines=5, exitStatus=0)
    assert follower.wait() == 0
    assert follower.stdout.splitlines() == [
        *("==> rank 0 on box (pid 7) <==", "one", "two", "[2 lines are not kept]", "five", "six"),
        "[ended: it exited with status 0]",
    ]
