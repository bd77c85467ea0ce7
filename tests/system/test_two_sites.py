"""Jobs across machines that are network namespaces: behind NAT, on a slow link, and overheard."""

import contextlib
import errno
import itertools
import json
import os
import socket
import sqlite3

import numpy as np
import pytest

from support.capture import Capture, is_tls
from support.cluster import SAFE_SECONDS
from support.processes import BUILD, RUMOR, wait_until
from support.scripted import SCRIPTED_LOOP, held, trace
from support.sites import HostedCoordinator, Link, Sites

TOKEN = "the-token-of-the-coordinators-admin"
PATH = {"PATH": f"{RUMOR.parent}:{os.environ['PATH']}"}
SLOW = Link(bytes_a_second=1e6, round_trip_seconds=0.05)
FROZEN = 40_000
STEPS = 300


@pytest.fixture
def sites(processes):
    with Sites(processes) as made:
        yield made


def link_secret(coordinator):
    with contextlib.closing(sqlite3.connect(coordinator.db)) as db:
        return db.execute("SELECT link_secret FROM jobs").fetchone()[0]


def send_in_the_clear(sender, receiver, data):
    with receiver.open_socket() as listener, sender.open_socket() as caller:
        listener.bind((receiver.address, 0))
        listener.listen()
        caller.connect(listener.getsockname())
        caller.sendall(data)
        caller.close()
        with listener.accept()[0] as callee, callee.makefile("rb") as stream:
            assert stream.read() == data


def test_a_job_trains_across_two_sites_in_private_and_outlives_a_host(sites, tmp_path):
    head, doomed = sites.host("head"), sites.host("doomed")
    far = sites.host("far", nat=True, link=SLOW)
    coordinator = HostedCoordinator(head, token=TOKEN)
    job = {"name": "job", "workers": 3, "device": "cpu"}
    (tmp_path / "job.json").write_text(json.dumps(job))
    loop = f"exec {SCRIPTED_LOOP} steps={STEPS} size=4000 frozen={FROZEN} base=1 $OWN_WORDS"
    submit = [RUMOR, "submit", "job.json", "--", "sh", "-c", loop]
    line = head.run(submit, env={"RUMOR_TOKEN": TOKEN}).stdout.splitlines()[-1]
    assert f"https://{head.address}:" in line

    def paste(host, own_words=""):
        return host.start(["sh", "-c", line], "join", PATH | {"OWN_WORDS": own_words})

    with Capture(sites, far) as capture:
        survivors = [paste(head)]
        coordinator.wait_for("job", lambda _: coordinator.workers("job"), "the first worker")
        # It starts with other weights, so the known ones of the first must cross its link.
        survivors.append(paste(far, "base=0"))
        held(paste(doomed, "step=100"), "step=100")
        doomed.kill()
        ended = coordinator.wait_for_state("job", "succeeded")
        assert [machine.wait() for machine in survivors] == [0, 0]

    reports = [trace(machine) for machine in survivors]
    assert all(max(report["live"] for report in own) == 3 for own in reports)
    finals = [own[-1] for own in reports]
    assert [final["step"] for final in finals] == [STEPS] * 2
    assert ended["result"]["workersFinished"] == 2
    assert finals[0]["bits"] == finals[1]["bits"]
    assert 0 <= finals[0]["loss"] < 1e-3
    assert len(coordinator.lost_ranks("job")) == 1
    assert coordinator.events("job", "sync")
    assert not coordinator.events("job", "link") + coordinator.events("job", "benched")

    weights = np.arange(1, 1 + FROZEN, dtype=np.float32).tobytes()
    secrets = [text.encode() for text in (TOKEN, ended["token"], link_secret(coordinator))]
    needles = secrets + [weights[at : at + 16] for at in range(0, len(weights), 1000)]
    streams = capture.streams()
    from_peers = [data for flow, data in streams.items() if flow[1] != coordinator.port]
    assert capture.missed == 0
    assert sum(map(len, from_peers)) > len(weights)
    assert capture.holds(needles) == []
    assert [flow for flow, data in streams.items() if not is_tls(data)] == []

    with Capture(sites, far) as control:
        send_in_the_clear(far, head, b" ".join(secrets) + weights[:40_000])
    assert control.holds(needles) == needles[: len(secrets) + 40]
    assert not any(map(is_tls, control.streams().values()))


def start(host, coordinator, rank, url, *command):
    seat = {"RUMOR_COORDINATOR": url, "RUMOR_JOB": "job", "RUMOR_RANK": rank}
    return host.start(command, env=seat | coordinator.env)


def create_job(coordinator, workers):
    sync = {"algorithm": "allreduce"}
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    coordinator.create(
        {"name": "job", "workers": workers, "device": "cpu", "sync": sync, "timeouts": timeouts}
    )


@pytest.mark.parametrize("heads_rank", [0, 1])
def test_a_worker_that_reaches_the_coordinator_by_loopback_is_reached(sites, heads_rank):
    """Only the other can call, for the job's link and for the one of the script's collectives."""
    head, other = sites.host("head"), sites.host("other", nat=True)
    coordinator = HostedCoordinator(head, token=TOKEN)
    create_job(coordinator, 2)
    loop = BUILD / "tests/system/meeting_loop"
    workers = [
        start(head, coordinator, heads_rank, "http://127.0.1.1:7460", loop),
        start(other, coordinator, 1 - heads_rank, f"https://{head.address}:7460", loop),
    ]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert coordinator.job("job")["result"]["workersFinished"] == 2
    assert not coordinator.events("job", "link")


def test_hosts_in_two_clouds_meet_at_the_addresses_that_the_coordinator_sees(sites):
    head = sites.host("head")
    clouds = [sites.host(name, nat=True, forwards=True) for name in ("east", "west")]
    coordinator = HostedCoordinator(head, token=TOKEN)
    create_job(coordinator, 2)
    url = f"https://{head.address}:7460"
    workers = [
        start(host, coordinator, rank, url, SCRIPTED_LOOP, "steps=5")
        for rank, host in enumerate(clouds)
    ]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert [trace(worker)[-2]["live"] for worker in workers] == [2, 2]
    assert not coordinator.events("job", "link")


@pytest.mark.parametrize("network", ["192.168.7.{}/24", "fd00::{}/64 nodad"])
def test_a_private_network_that_both_are_on_is_preferred(sites, network):
    if ":" in network and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    hosts = [sites.host("first"), sites.host("second")]
    # Bridges for containers come before it, and are more than a worker offers.
    for host, n in itertools.product(hosts, range(8)):
        host.configure(
            f"ip link add br-{n} up type veth peer name veth{n} && ip link set veth{n} up",
            f"ip address add 172.{17 + n}.0.1/16 dev br-{n}",
            f"ip address add fd0{1 + n}::1/64 nodad dev br-{n}" if ":" in network else "",
        )
    hosts[0].configure(f"ip link add lan type veth peer name lan netns {hosts[1].pid}")
    for number, host in enumerate(hosts, 1):
        host.configure(f"ip address add {network.format(number)} dev lan", "ip link set lan up")

    def is_lan_ready():
        with hosts[0].open_socket(socket.AF_INET6 if ":" in network else socket.AF_INET) as caller:
            caller.settimeout(0.2)
            return caller.connect_ex((network.format(2).partition("/")[0], 1)) == errno.ECONNREFUSED

    wait_until(is_lan_ready, "the private network")
    coordinator = HostedCoordinator(hosts[0], token=TOKEN)
    create_job(coordinator, 2)
    url = f"https://{hosts[0].address}:7460"
    for rank, host in enumerate(hosts):
        start(host, coordinator, rank, url, SCRIPTED_LOOP, "step=1")
    coordinator.wait_for_step("job", 1, active=2)
    connections = hosts[1].run(["ss", "-Htn", "state", "established"]).stdout
    assert network.partition("{")[0] in connections
