"""`sync.algorithm: auto`, and changing the sync of a job that runs."""

import json
import math

from support.cluster import SAFE_SECONDS
from support.jobs import mlp
from support.scripted import behind, trace

AUTO = {"algorithm": "auto"}


def await_sync(job, what, condition):
    return job.coordinator.wait_for(job.name, lambda view: condition(view["sync"]), what)["sync"]


def await_choice(job, *algorithms):
    def is_chosen(sync):
        return sync["expectedStepSeconds"] > 0 and sync["inForce"]["algorithm"] in algorithms

    return await_sync(job, f"a choice of {algorithms}", is_chosen)


def test_a_job_with_no_settings_trains_as_under_an_all_reduce(run_job, small_job):
    job = small_job(model=mlp(8))
    del job["sync"]
    automatic = run_job(job)
    pinned = run_job(small_job("pinned", model=mlp(8), sync={"algorithm": "allreduce"}))

    assert automatic["spec"]["sync"]["algorithm"] == "auto"
    assert automatic["sync"]["automatic"] and not pinned["sync"]["automatic"]
    assert automatic["sync"]["inForce"] == pinned["spec"]["sync"]
    assert automatic["result"]["loss"] == pinned["result"]["loss"]


def test_a_slow_link_is_never_used_in_fp32_and_a_fast_one_is_noticed(scripted_job, proxy):
    proxy.bytes_a_second = 400e3
    timeouts = {"leaseSeconds": SAFE_SECONDS}
    job = scripted_job(2, "size=400000", "pace=20", sync=AUTO, timeouts=timeouts)
    job.start(1, env=behind(proxy))
    job.start_rest()

    sync = await_choice(job, "stream", "gossip")
    assert sync["inForce"]["every"] > 8
    assert 200e3 < sync["links"][0]["bytesPerSecond"] < 2e6
    assert "an exact all-reduce of 1.6 MB takes" in sync["reason"]
    first = job.events("sync")[0]
    assert "no step has been timed yet" in first["message"] and first["epoch"] == 1
    assert "To pin this, set sync: {algorithm: " in first["message"]

    proxy.bytes_a_second = math.inf
    for flow in proxy.inward + proxy.outward:
        flow.bytes_a_second = math.inf
    await_sync(job, "a shorter interval", lambda sync: sync["inForce"]["every"] <= 8)
    job.mixes()
    job.finish()


def test_nobody_waits_for_a_worker_that_stays_slow(scripted_job):
    job = scripted_job(3, sync=AUTO)
    job.start(2, "pace=150")
    job.start_rest("pace=20")

    sync = await_choice(job, "stream", "gossip")
    assert sync["inForce"]["staleness"] > 1
    assert "on the slowest worker" in sync["reason"]
    times = [worker["ownStepSeconds"] for worker in job.coordinator.workers(job.name)]
    assert times[2] >= 0.15 and min(times) >= 0.02
    job.mixes()
    job.finish()


def test_patch_takes_a_job_through_every_method(scripted_job):
    job = scripted_job(4, "pace=2").start_rest()
    syncs = [
        {"algorithm": "stream", "every": 3},
        {"algorithm": "stream", "every": 2, "wire": "int8"},
        {"algorithm": "average", "every": 2, "outer": {"kind": "nesterov"}},
        {"algorithm": "gossip", "group": {"size": 2}},
        {"algorithm": "allreduce", "wire": "int4"},
    ]
    for count, sync in enumerate(syncs, 1):
        job.mixes()
        asked = job.coordinator.patch(job.name, sync=sync)["spec"]["sync"]
        await_sync(job, json.dumps(sync), lambda now, asked=asked: now["inForce"] == asked)
        assert len(job.events("sync")) == count
    job.coordinator.restart()
    epoch = job.coordinator.job(job.name)["epoch"]
    job.coordinator.wait_for(job.name, lambda _: trace(job.workers[0])[-1]["epoch"] == epoch, "it")
    job.mixes()
    job.finish()

    lines = [line for worker in job.workers.values() for line in trace(worker)]
    in_lock_step = [line for line in lines if line["epoch"] == epoch]
    steps = {line["step"] for line in in_lock_step}
    assert len({(line["step"], line["bits"]) for line in in_lock_step}) == len(steps) > 3
    assert job.events("heal") == []
