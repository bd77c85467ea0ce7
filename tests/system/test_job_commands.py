"""`rumor events`, `wait`, `resize`, `delete` and `backup`."""

import contextlib
import json
import re
import secrets
import shutil
import socket
import sqlite3

import pytest

from support.cluster import Coordinator
from support.processes import BUILD, ROOT, RUMOR, wait_until


@pytest.fixture
def command(rumor, coordinator):
    return lambda *words, **options: rumor(*words, "--coordinator", coordinator.url, **options)


@pytest.fixture
def watch(processes, coordinator):
    """Starts `rumor events --follow` on the job, and returns once it has seen an event."""

    def start(*flags):
        words = ["events", "job", "--follow", *flags, "--coordinator", coordinator.url]
        follower = processes.start([RUMOR, *words])
        wait_until(lambda: follower.stdout, "an event")
        return follower

    return start


def create_with_event(coordinator):
    coordinator.create({"name": "job", "workers": 2})
    coordinator.patch("job", workers=1)


def test_following_and_waiting_outlast_a_restart(processes, coordinator, command, watch):
    create_with_event(coordinator)
    follower = watch("--json")
    coordinator.process.kill()
    follower.wait_for_log("cannot reach the coordinator.*trying again")
    assert "cannot reach" in command("wait", "job", expect=1).stderr
    coordinator.start()
    follower.wait_for_log("answers again")

    waiter = processes.start([RUMOR, "wait", "job", "--json", "--coordinator", coordinator.url])
    env = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
    processes.run([BUILD / "tests/system/paced_loop"], env=env)
    assert (follower.wait(), waiter.wait()) == (0, 0)
    followed = [json.loads(line) for line in follower.stdout.splitlines()]
    assert followed == coordinator.events("job")[: len(followed)]
    assert "succeeded" in [event["kind"] for event in followed]
    ended = json.loads(waiter.stdout)
    assert (ended["state"], ended["token"]) == ("succeeded", "")
    assert command("wait", "job").stdout.startswith("job: succeeded")


def test_waiting_fails_unless_the_job_succeeds(coordinator, command):
    coordinator.create({"name": "job", "workers": 1})
    late = command("wait", "job", "--timeout", "10ms", expect=1)
    assert late.stdout.startswith("job: pending")
    assert "still pending after --timeout 10ms" in late.stderr
    assert "--timeout" in command("wait", "job", "--timeout", "soon", expect=2).stderr
    command("cancel", "job")
    assert "job 'job' was cancelled" in command("wait", "job", expect=1).stderr
    coordinator.create({"name": "lonely", "workers": 1, "timeouts": {"joinSeconds": 0.1}})
    failed = command("wait", "lonely", expect=1)
    assert "too few workers" in failed.stdout
    assert "job 'lonely' failed" in failed.stderr
    assert "absent" in command("wait", "absent", expect=1).stderr


def test_a_watcher_does_not_take_a_namesake_for_its_job(coordinator, command, watch):
    create_with_event(coordinator)
    first, second = watch(), watch()
    second.freeze()
    command("delete", "job", "--force")
    assert first.wait() == 1
    create_with_event(coordinator)
    second.thaw()
    assert second.wait() == 1
    assert "was deleted" in first.stderr and "was deleted" in second.stderr


def test_a_users_text_cannot_drive_the_terminal(processes, coordinator, command, tmp_path):
    (tmp_path / "file").touch()
    coordinator.create(
        {"name": "job", "workers": 1, "output": f"{tmp_path}/file/é\x1b[2J\x9b\r\nX"}
    )
    env = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
    processes.run([BUILD / "tests/system/paced_loop"], env=env, expect=None)
    for words in (["wait"], ["events"], ["events", "--follow"]):
        assert "é?[2J????X" in command(*words, "job", expect=None).stdout
        printed = command(*words, "job", "--json", expect=None).stdout
        assert r"\u001B[2J\u009B\r\nX" in printed and "\x9b" not in printed


def test_events_come_from_every_page(coordinator, command):
    coordinator.create({"name": "job", "workers": 1})
    for number in range(1001):
        coordinator.patch("job", lrScale=number + 2)
    lines = command("events", "job").stdout.splitlines()
    events = coordinator.events("job")
    assert len(lines) == len(events) > 1000
    assert re.fullmatch(
        r"[\d-]{10} [\d:]{8}  updated +" + re.escape(events[-1]["message"]), lines[-1]
    )
    assert json.loads(command("events", "job", "--json").stdout)["events"] == events
    assert "absent" in command("events", "absent", expect=1).stderr


def test_resize_says_what_follows(coordinator, command):
    coordinator.create({"name": "job", "workers": 3, "minWorkers": 2})
    assert "from 3 to 5 workers.\nStart 2 more" in command("resize", "job", "-n", 5).stdout
    assert "already has 5" in command("resize", "job", "-n", 5).stdout
    assert "from rank 4 on" in command("resize", "job", "--workers", 4).stdout
    assert json.loads(command("resize", "job", "-n", 2, "--json").stdout)["spec"]["workers"] == 2
    assert "minWorkers" in command("resize", "job", "-n", 1, expect=2).stderr
    assert "must be from 1" in command("resize", "job", "-n", 0, expect=2).stderr
    assert "--workers is missing" in command("resize", "job", expect=2).stderr
    assert coordinator.job("job")["spec"]["workers"] == 2
    command("cancel", "job")
    assert "has ended" in command("resize", "job", "-n", 3, expect=1).stderr


def test_delete_spares_a_job_that_has_not_ended(coordinator, command):
    coordinator.create({"name": "job", "workers": 1})
    assert "`rumor cancel job`, or give --force" in command("delete", "job", expect=1).stderr
    command("cancel", "job")
    assert json.loads(command("delete", "job", "--json").stdout) == {}
    assert coordinator.request("GET", "/v1/jobs/job").status == 404
    assert "job" in command("delete", "job", expect=1).stderr


def test_a_backup_of_a_running_coordinator_is_whole_and_private(
    processes, coordinator, rumor, tmp_path
):
    create_with_event(coordinator)
    copies = tmp_path / "copies"
    copies.mkdir()
    rumor("backup", "--db", coordinator.db, copies / "file.db")
    script = '"$0" backup --db "$1" - | cat > copies/piped.db'
    processes.run(["sh", "-c", script, RUMOR, coordinator.db], env={"TMPDIR": copies})
    assert sorted(path.name for path in copies.iterdir()) == ["file.db", "piped.db"]
    assert (copies / "file.db").stat().st_mode & 0o777 == 0o600
    for name in ("file.db", "piped.db"):
        restored = Coordinator(processes, db=copies / name)
        assert restored.job("job")["token"] == coordinator.job("job")["token"]
        assert restored.events("job", "updated") == coordinator.events("job", "updated")
    refusal = rumor("backup", "--db", coordinator.db, coordinator.db, expect=2)
    assert "is there already" in refusal.stderr


def test_a_backup_keeps_the_format_and_takes_only_a_database(rumor, tmp_path):
    shutil.copy(ROOT / "tests/system/database_format_1.db", tmp_path / "rumor.db")
    rumor("backup", "copy.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        assert copy.execute("PRAGMA user_version").fetchone() == (1,)
    (tmp_path / "empty").touch()
    before = set(tmp_path.iterdir())
    for source, words in [("absent", "No such file"), ("empty", "no coordinator's database")]:
        assert words in rumor("backup", "--db", source, "other.db", expect=1).stderr
    assert "nowhere/copy.db" in rumor("backup", "nowhere/copy.db", expect=1).stderr
    assert set(tmp_path.iterdir()) == before


def test_the_charts_address_takes_both_kinds_of_caller(processes, rumor):
    env = {"RUMOR_TOKEN": secrets.token_hex()}
    server = processes.start([RUMOR, "serve", "--listen", "[::]:0"], env=env)
    port = server.wait_for_log(r"listening on \S+:(\d+)\n")[1]
    hosts = ["127.0.0.1"]
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        hosts.append("[::1]")
    for host in hosts:
        rumor("jobs", "--coordinator", f"http://{host}:{port}", env=env)
