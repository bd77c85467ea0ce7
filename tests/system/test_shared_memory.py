"""Workers on one machine."""

from support.processes import wait_until
from support.scripted import ScriptedJob, behind

# More than a ring holds.
MODEL_BYTES = 3 << 20


def measured_routes(job):
    edges = job.coordinator.call("GET", f"/v1/jobs/{job.name}/topology")["traffic"]
    is_known = all(edge.get("bytesPerSecond") and edge.get("roundTripSeconds") for edge in edges)
    return is_known and {edge["route"] for edge in edges}


def test_rounds_heals_and_the_final_mean_pass_tcp_by_and_outlive_a_kill(coordinator, proxy):
    job = ScriptedJob(coordinator, 3, f"size={MODEL_BYTES // 4}", "pace=50", device="cpu")
    job.start(1, env=behind(proxy))
    job.start_rest().mixes()
    assert wait_until(lambda: measured_routes(job), "the edges' figures") == {"shm"}

    job.kill(2)
    job.mixes()
    job.start(2)
    job.mixes()
    assert job.events("heal")
    job.finish()
    assert job.lost_ranks() == [2]
    assert 0 < sum(flow.received for flow in proxy.inward + proxy.outward) < MODEL_BYTES / 10
