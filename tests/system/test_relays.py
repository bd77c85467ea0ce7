"""Hosts behind different NATs, which cannot connect to each other."""

import pytest

from support.cluster import SAFE_SECONDS
from support.processes import BUILD
from support.scripted import SCRIPTED_LOOP, trace
from support.sites import HostedCoordinator, Sites

MEETING_LOOP = BUILD / "tests/system/meeting_loop"
REMEDY = "open a port to one of them (RUMOR_PORTS), or forward one (RUMOR_ADVERTISE)"


@pytest.fixture
def star(processes):
    """An open host with the coordinator, and two that can only call out."""
    with Sites(processes) as sites:
        head = sites.host("head")
        coordinator = HostedCoordinator(head, token="the-token-of-the-coordinators-admin")
        yield coordinator, head, sites.host("east", nat=True), sites.host("west", nat=True)


def launch(coordinator, head, name, hosts, *command):
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    coordinator.create({"name": name, "workers": len(hosts), "device": "cpu", "timeouts": timeouts})
    seat = {"RUMOR_COORDINATOR": f"https://{head.address}:7460", "RUMOR_JOB": name}
    return [
        host.start(command, f"{name}{rank}", seat | coordinator.env | {"RUMOR_RANK": rank})
        for rank, host in enumerate(hosts)
    ]


def test_an_open_host_relays_and_without_one_the_job_names_the_remedy(star):
    """Three jobs at once, since each begins by waiting for a timeout."""
    coordinator, head, east, west = star
    loop = [SCRIPTED_LOOP, "steps=100", "size=20000"]
    trained = launch(coordinator, head, "star", [east, east, west, west, head], *loop)
    met = launch(coordinator, head, "meetings", [east, west, head], MEETING_LOOP)
    split = launch(coordinator, head, "split", [east, west, west], *loop)

    assert [worker.wait() for worker in trained + met] == [0] * 8
    finals = [trace(worker)[-1] for worker in trained]
    assert len({final["bits"] for final in finals}) == 1
    assert {report["live"] for worker in trained for report in trace(worker)[:-1]} == {5}
    assert 0 <= finals[0]["loss"] < 1e-2
    assert {ranks for worker in met for ranks in worker.stdout.split()} == {"012"}
    for name, workers in (("star", 5), ("meetings", 3)):
        job = coordinator.job(name)
        assert (job["reason"], job["result"]["workersFinished"]) == ("", workers)
        assert not coordinator.events(name, "benched") + coordinator.events(name, "lost")
        (event,) = coordinator.events(name, "link")
        assert f"cannot connect, so rank {workers - 1} on head relays" in event["message"]

    assert [worker.wait() for worker in split[1:]] == [0, 0]
    reason = coordinator.job("split")["reason"]
    assert reason.startswith("rank 0 is cut off: rank 0 on east (")
    for part in (" on west (", east.public_address, west.public_address, REMEDY):
        assert part in reason
    assert split[0].wait() == 1
    assert reason in split[0].stderr
