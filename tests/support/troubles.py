"""Jobs that stay in a state that the dashboard and `rumor status` have to show."""

from support.cluster import Coordinator, Json
from support.jobs import OVER_TLS
from support.processes import wait_until
from support.protocol import Talker, enter_together
from support.proxy import Proxy
from support.scripted import ScriptedJob, behind


def report_a_slow_link(coordinator: Coordinator, slow_host: str) -> None:
    """The job `talk` on 4 hosts. Rank 2's has 20 Mbit/s, and the others have 1 Gbit/s."""
    fields = {"sync": {"algorithm": "gossip", "every": 4}, "timeouts": {"leaseSeconds": 600}}
    coordinator.create({"name": "talk", "workers": 4, **fields})
    talkers = [Talker(coordinator, "talk", rank) for rank in range(4)]
    for talker in talkers:
        host = slow_host if talker.rank == 2 else f"n{talker.rank}"
        joined = talker.call("Join", rank=talker.rank, host=host, backends=["cpu"])
        talker.identity["jobId"] = joined["jobId"]
    enter_together(talkers, 1)
    for talker in talkers:
        talker.standing["figures"] = {"parameters": 25e6, "stepSeconds": 1}
        rate = 2.5e6 if talker.rank == 2 else 125e6
        edge = {"peer": (talker.rank + 1) % 4, "sentBytes": 1e8, "roundTripSeconds": 0.012}
        for seconds in (10, 20):
            totals = {"seconds": seconds, "steps": seconds / 10, "waitSeconds": 0.9 * seconds}
            metrics = {"epoch": 1, "edges": [edge | {"bytesPerSecond": rate}], **totals}
            talker.call("Heartbeat", knownVersion=0, metrics=metrics)


def start_a_long_heal(coordinator: Coordinator, proxy: Proxy) -> ScriptedJob:
    """Rank 2 of 3 lacks 16.8 MB, and has received the first tenth."""
    job = ScriptedJob(coordinator, 3, f"frozen={1 << 22}", "pace=20", device="cpu", **OVER_TLS)
    job.start_rest()
    job.mixes()
    job.kill(2)
    job.mixes()
    proxy.bytes_a_second = 1e6
    job.start(2, "base=1", env=behind(proxy))

    def has_begun() -> Json:
        heal = coordinator.workers(job.name)[2].get("heal", {})
        return "secondsLeft" in heal and heal["doneBytes"] > heal["totalBytes"] / 10

    wait_until(has_begun, "a tenth of the heal")
    limit_flows(proxy, 5e4)
    return job


def limit_flows(proxy: Proxy, bytes_a_second: float) -> None:
    proxy.bytes_a_second = bytes_a_second
    for flow in proxy.inward + proxy.outward:
        flow.bytes_a_second = bytes_a_second
