"""A route whose round trip holds more than a socket's buffer does."""

import pytest

from support.cluster import SAFE_SECONDS
from support.processes import wait_until
from support.scripted import SCRIPTED_LOOP, held, release, trace
from support.sites import HostedCoordinator, Link, Sites

# Small buffers stand for a fast wire, which would take a whole core.
LONG = Link(bytes_a_second=3e6, round_trip_seconds=0.1)
SMALL_BUFFER, DEFAULT_BUFFER = 64 << 10, 4 << 20
STEPS, HELD_AT = 5, 3


def connections_with_peers(host, coordinator):
    lines = host.run(["ss", "-Htn", "state", "established"]).stdout.splitlines()
    return sum(f":{coordinator.port} " not in f"{line} " for line in lines)


@pytest.mark.parametrize("small_at", ["head", "far", None])
def test_a_route_gets_stripes_only_if_a_buffer_holds_it_back(processes, small_at):
    """Only the host behind NAT can dial them, whichever wants them."""
    with Sites(processes) as sites:
        hosts = [sites.host("head"), sites.host("far", nat=True, link=LONG)]
        for host in hosts:
            most = SMALL_BUFFER if host.name == small_at else DEFAULT_BUFFER
            host.configure(f"echo 4096 16384 {most} > /proc/sys/net/ipv4/tcp_wmem")
        coordinator = HostedCoordinator(hosts[0], token="the-token-of-the-coordinators-admin")
        job = {"name": "job", "workers": 2, "device": "cpu", "sync": {"algorithm": "allreduce"}}
        coordinator.create(job | {"timeouts": {"leaseSeconds": SAFE_SECONDS}})
        seat = {"RUMOR_COORDINATOR": f"https://{hosts[0].address}:7460", "RUMOR_JOB": "job"}
        loop = [SCRIPTED_LOOP, f"steps={STEPS}", "size=150000", f"step={HELD_AT}"]
        workers = [
            host.start(loop, env=seat | coordinator.env | {"RUMOR_RANK": rank})
            for rank, host in enumerate(hosts)
        ]
        for worker in workers:
            held(worker, f"step={HELD_AT}")
        if small_at:
            wait_until(lambda: connections_with_peers(hosts[1], coordinator) >= 5, "stripes")
        else:
            assert connections_with_peers(hosts[1], coordinator) == 2
        release(*workers)
        assert [worker.wait() for worker in workers] == [0, 0]
        finals = [trace(worker)[-1] for worker in workers]
        assert [final["step"] for final in finals] == [STEPS] * 2
        assert finals[0]["bits"] == finals[1]["bits"]
        assert not coordinator.events("job", "link")
