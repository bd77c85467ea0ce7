"""Which GPUs NCCL joins, and what those that it does not join compute."""

import pytest

from support.processes import BUILD, DEVICE, WORKER, wait_until
from support.sites import HostedCoordinator, Sites

STANDIN = str(BUILD / "tests/standin/librumor-cuda.so")
LONG = 1_000_000


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sync", [{"algorithm": "allreduce"}, {"algorithm": "gossip", "wire": "bf16", "staleness": 1}]
)
def test_forced_tls_gives_nccls_model(run_job, small_job, tmp_path, monkeypatch, sync):
    if DEVICE == "cpu":
        monkeypatch.setenv("RUMOR_CUDA_LIBRARY", STANDIN)
    models = []
    for routes in ("auto", "tls"):
        run_job(small_job(routes, steps=12, device="cuda", sync=sync, network={"routes": routes}))
        models.append((tmp_path / routes / "model.safetensors").read_bytes())
    assert models[0] == models[1]


def test_nccl_joins_machines_only_on_their_private_network(processes, small_job):
    with Sites(processes) as sites:
        hosts = [sites.host(name) for name in ("near0", "near1", "exposed", "public")]
        for number, host in enumerate(hosts[:3], 1):
            host.configure(
                "ip address flush dev eth0", f"ip address add 10.1.0.{number}/24 dev eth0"
            )
        for host in hosts:
            host.configure("ip route add default dev eth0")
        # Rumor reaches it privately, but NCCL could pick this.
        hosts[2].configure(
            "ip link add eth1 type bridge",
            "ip address add 203.0.113.1/24 dev eth1",
            "ip link set eth1 up",
        )
        coordinator = HostedCoordinator(hosts[0], token="a-token-of-the-admin")
        job = small_job(workers=4, steps=LONG, device="cuda", topology={"graph": "complete"})
        coordinator.create(job)
        for rank, host in enumerate(hosts):
            flags = ["--coordinator", "https://10.1.0.1:7460", "--job", "small", "--rank", rank]
            gpu = {"RUMOR_CUDA_LIBRARY": STANDIN, "RUMOR_STANDIN_HOST": host.name}
            own = {"RUMOR_ADVERTISE": f"10.1.0.{rank + 1}"} if rank < 3 else {}
            host.start([WORKER, *flags], env=coordinator.env | gpu | own)
        coordinator.wait_for_step("small", 5, active=4)

        def all_routes():
            traffic = coordinator.call("GET", "/v1/jobs/small/topology")["traffic"]
            return len(traffic) == 12 and {(e["src"], e["dst"]): e["route"] for e in traffic}

        for pair, route in wait_until(all_routes, "traffic on every edge").items():
            assert route == ("nccl" if set(pair) == {0, 1} else "tls"), pair
