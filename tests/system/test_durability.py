"""What the coordinator keeps through a crash, a full or slow disk, and a stop."""

import contextlib
import http.client
import resource
import signal
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

from support.processes import wait_until
from support.protocol import Talker, start_talkers


def everything(coordinator):
    paths = ("", "/workers", "/events", "/epochs", "/topology", "/plan")
    return [coordinator.call("GET", f"/v1/jobs/talk{path}") for path in paths]


@contextlib.contextmanager
def no_room(coordinator):
    """The coordinator can write only the first 4 KiB of a file, which is enough for its log."""
    pid = coordinator.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def test_a_running_job_is_the_same_after_a_crash(coordinator):
    talkers = start_talkers(coordinator, 3)
    coordinator.patch("talk", lrScale=0.5)
    before, directive = everything(coordinator), talkers[0].call("Report")
    coordinator.restart()
    assert everything(coordinator) == before
    assert talkers[0].call("Report") == directive


def test_whatever_was_acknowledged_before_a_crash_is_there(coordinator):
    coordinator.create({"name": "talk", "workers": 4000, "timeouts": {"leaseSeconds": 600}})
    created, deleted, joined = set(), set(), set()

    def work(lane):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for number in range(lane, 4000, 8):
                name = f"job-{number}"
                coordinator.create({"name": name, "workers": 1})
                if number % 3 == 0:
                    coordinator.call("DELETE", f"/v1/jobs/{name}")
                (created if number % 3 else deleted).add(name)
                Talker(coordinator, "talk", number).join()
                joined.add(number)
                # From here, so that the jobs fit on one page however late the main thread is.
                if len(joined) > 40:
                    coordinator.process.signal(signal.SIGKILL)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(joined) > 40
    coordinator.process.wait()
    coordinator.start()
    names = {job["name"] for job in coordinator.call("GET", "/v1/jobs")["jobs"]}
    assert created <= names
    assert not deleted & names
    assert joined <= {worker["rank"] for worker in coordinator.workers("talk")}


def test_a_full_disk_refuses_changes_loses_nothing_and_passes(coordinator):
    talkers = start_talkers(coordinator, 2)
    before = everything(coordinator)
    with no_room(coordinator):
        for reply in (
            coordinator.request("POST", "/v1/jobs", {"name": "new", "workers": 1}),
            coordinator.request("PATCH", "/v1/jobs/talk", {"workers": 3}),
            coordinator.request("POST", "/v1/jobs/talk:cancel"),
            coordinator.request("DELETE", "/v1/jobs/talk"),
            talkers[1].request("Leave"),
        ):
            assert (reply.status, reply.json["code"]) == (503, "unavailable")
            assert str(coordinator.db) in reply.json["message"]
        assert everything(coordinator) == before
        assert len(coordinator.call("GET", "/v1/jobs")["jobs"]) == 1
        assert talkers[0].beat()["epoch"] == 1
        assert b"rumor_database_writable 0" in coordinator.request("GET", "/metrics").body
    coordinator.create({"name": "new", "workers": 1})
    assert coordinator.process.stderr.count("cannot record changes") == 1
    coordinator.restart()
    assert everything(coordinator) == before
    assert coordinator.job("new")["state"] == "pending"


def test_neither_a_slow_disk_nor_a_frozen_coordinator_costs_a_lease(coordinator):
    lease = 1.5
    (talker,) = start_talkers(coordinator, 1, timeouts={"leaseSeconds": lease})
    with contextlib.closing(sqlite3.connect(coordinator.db)) as db, ThreadPoolExecutor(1) as pool:
        db.execute("BEGIN IMMEDIATE")
        talker.standing["warning"] = "something to commit"
        report = pool.submit(talker.call, "Report")
        time.sleep(lease * 1.2)
        assert not report.done(), "it was acknowledged before it was committed"
        db.rollback()
        report.result()
    talker.call("Report")

    coordinator.process.freeze()
    time.sleep(lease * 1.2)
    coordinator.process.thaw()
    assert talker.call("Report")["directive"]["epoch"] == 1
    wait_until(lambda: coordinator.workers("talk")[0]["state"] == "lost", "its silence to count")


def test_a_second_coordinator_is_refused_and_harms_nothing(coordinator, rumor):
    job = coordinator.create({"name": "a", "workers": 1})
    second = rumor("serve", "--listen", "127.0.0.1:0", "--db", coordinator.db, expect=1)
    assert f"{coordinator.db} is in use by another coordinator" in second.stderr
    same_port = rumor("serve", "--listen", f"127.0.0.1:{coordinator.port}", expect=1)
    assert "Address already in use" in same_port.stderr
    coordinator.create({"name": "b", "workers": 1})
    coordinator.restart()
    assert coordinator.job("a") == job


def test_sigterm_answers_long_polls_and_leaves_one_file(coordinator):
    coordinator.create({"name": "a", "workers": 60000, "timeouts": {"leaseSeconds": 600}})
    talker = Talker(coordinator, "a", 0)
    talker.join()
    version = talker.call("Report")["directive"]["version"]
    talker.standing["progress"] = {"step": 7}
    with (
        ThreadPoolExecutor(1) as pool,
        socket.create_connection(("127.0.0.1", coordinator.port)) as unfinished,
    ):
        unfinished.sendall(
            b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        poll = pool.submit(talker.request, "Heartbeat", knownVersion=version)
        wait_until(lambda: coordinator.workers("a")[0]["step"] == 7, "the poll to arrive")
        assert coordinator.process.terminate() == 0
        assert poll.result().json["message"] == "the coordinator is stopping"
    assert list(coordinator.db.parent.glob(f"{coordinator.db.name}*")) == [coordinator.db]
