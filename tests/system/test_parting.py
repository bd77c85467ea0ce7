"""A C program that gives up early: tests/system/parting_worker.c."""

import signal

import pytest

from support.processes import BUILD


@pytest.fixture
def start(coordinator, processes):
    coordinator.create({"name": "job", "workers": 1, "device": "cpu"})
    seat = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
    return lambda how: processes.start([BUILD / "tests/system/parting_worker", how], how, seat)


@pytest.mark.parametrize(("how", "status"), [("fail", "aborted"), ("hook", "io")])
def test_a_reason_that_is_not_utf8_reaches_the_job(start, coordinator, how, status):
    worker = start(how)
    assert (worker.wait(), worker.stdout) == (0, f"{status}\n")
    assert any("cannot read caf?.npy" in event["message"] for event in coordinator.events("job"))


def test_a_request_to_stop_ends_the_wait_for_the_coordinator(start, coordinator):
    worker = start("stop")
    worker.wait_for_log("seated")
    coordinator.process.kill()
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), worker.stdout) == (0, "cancelled\n")
