"""`rumor plan`, `POST /v1/plans`, and what `rumor-worker` does with a job that it cannot run."""

import json
import re

import numpy as np
import pytest

from support.processes import ROOT, WORKER

HYBRID = ROOT / "examples/hybrid.yaml"


@pytest.fixture
def plan(rumor, tmp_path):
    def show(spec, *flags, expect=0):
        path = tmp_path / "job.json"
        path.write_text(json.dumps(spec))
        return rumor("plan", path, *flags, expect=expect)

    return show


def test_the_text_has_every_section(rumor):
    text = rumor("plan", HYBRID).stdout
    assert re.search(r"fc2 +linear +255 +32895 +0 +model +act1", text)
    assert re.search(r"concat-batch +split-features +gradient of fc3", text)
    assert "F0 F1 B0 F2 B1 F3 B2 B3, holding 2 at a time" in text
    for heading in ("Chains", "Tasks of rank 5", "Memory", "Traffic", "Optimizer", "all-reduce"):
        assert heading in text


def test_the_command_and_the_route_agree(plan, coordinator, small_job):
    spec = small_job(workers=4)
    spec["data"]["features"] = 12
    planned = json.loads(plan(spec, "--json").stdout)
    assert planned == coordinator.call("POST", "/v1/plans", spec)
    assert planned["parameters"] == 13 * 16 + 17 * 4
    assert planned["nodeBytes"] == 4 * planned["parameters"]
    assert planned["allreduceBytes"] == 6 * planned["parameters"]
    assert planned["ranks"][0]["memory"]["weights"] == 4 * planned["parameters"]
    assert [each["name"] for each in planned["optimizer"]["passes"]] == ["update"]


def test_a_job_without_a_model_shows_bytes_a_parameter(plan):
    text = plan({"name": "own", "workers": 8, "sync": {"wire": "bf16"}}).stdout
    assert re.search(r"to other nodes +2 a parameter\n.*all-reduce +7 a parameter", text)


def test_names_stay_text_in_a_drawing(plan, small_job):
    spec = small_job()
    name = 'a"]; x -> y [label="\\N&lt;é\\'
    spec["model"]["ops"][1]["name"] = spec["model"]["ops"][2]["inputs"][0] = name
    drawing = plan(spec, "--dot").stdout
    assert 'label="a\\"]; x -> y [label=\\"\\\\N&amp;lt;é\\\\\\nrelu' in drawing
    structure = re.sub(r'"(\\.|[^"\\])*"', "", drawing)
    assert '"' not in structure
    assert re.findall(r"(\w+) -> (o\d)", structure) == [
        ("x", "o0"),
        ("o0", "o1"),
        ("o1", "o2"),
        ("o2", "o3"),
        ("y", "o3"),
    ]


def test_a_cycle_is_refused_by_name(plan, coordinator, small_job):
    spec = small_job()
    spec["model"]["ops"][0]["inputs"] = ["fc2"]
    cycle = "model.ops: the operators form a cycle: fc1 -> act -> fc2 -> fc1"
    refused = plan(spec, "--json", expect=2)
    assert cycle in refused.stderr
    assert refused.stdout == ""
    for route in ("/v1/plans", "/v1/jobs"):
        reply = coordinator.request("POST", route, spec)
        assert (reply.status, reply.json["message"]) == (400, cycle)
    assert coordinator.call("GET", "/v1/jobs")["jobs"] == []


def spoil_labels(spec):
    np.save(spec["data"]["test"]["y"], np.full(128, 4))
    return "test-y.npy"


def lose_samples(spec):
    spec["data"]["train"]["x"] += ".gone"
    return "train-x.npy.gone"


def misfit_samples(spec):
    spec["model"]["ops"][1] = {"name": "act", "kind": "add", "inputs": ["fc1", "x"]}
    return "operator 'act' needs inputs of one shape"


@pytest.mark.parametrize("spoil", [spoil_labels, lose_samples, misfit_samples])
def test_bad_data_fails_the_job_with_its_cause(coordinator, small_job, spoil):
    spec = small_job(workers=1)
    cause = spoil(spec)
    (worker,) = coordinator.launch(spec)
    assert cause in coordinator.wait_for_state("small", "failed")["reason"]
    assert worker.wait() != 0
    assert cause in worker.stderr


def test_a_worker_needs_a_declared_model(coordinator):
    (worker,) = coordinator.launch({"name": "own", "workers": 1})
    assert worker.wait() == 2
    assert "declares no model" in worker.stderr


def test_a_worker_names_its_device_and_leaves_when_asked(coordinator, small_job):
    (worker,) = coordinator.launch(small_job(workers=1, steps=10**9, device="cpu"))
    coordinator.wait_for_state("small", "running")
    assert worker.terminate() == 1
    assert "rank 0 of 1 trains on cpu" in worker.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--rank", "-1"], "--rank"), (["--jab"], "--help"), (["job"], "'job'"), ([], "RUMOR_")],
)
def test_a_worker_refuses_bad_usage(processes, flags, words):
    assert words in processes.run([WORKER, *flags], expect=2).stderr


def test_a_forecast_needs_no_job(rumor):
    flags = ["plan", "--parameters", "124M", "-n", 8, "--step-time", "0.5", "--bandwidth"]
    text = rumor(*flags, "1Gbit").stdout
    assert "an exact all-reduce of 496 MB takes" in text and "at 1 Gbit/s" in text
    assert "Expected time a step: 50" in text

    def forecast(*more):
        return json.loads(rumor(*flags, *more, "--json").stdout)["forecast"]

    assert forecast("125 MB/s") == forecast("1gbps")
    assert forecast("400Gbit")["choice"]["sync"]["algorithm"] == "allreduce"
    slow = forecast("100Mbit", "--host-workers", 2)
    assert (slow["choice"]["sync"]["algorithm"], slow["choice"]["sync"]["group"]["size"]) == (
        "stream",
        2,
    )
    methods = {rival["sync"]["algorithm"]: rival for rival in slow["rivals"]}
    assert methods["stream"]["memoryBytes"] > 12 > methods["allreduce"]["memoryBytes"] > 4
    assert methods["stream"]["sentBytes"] < 0.1 < methods["allreduce"]["sentBytes"]


def test_a_forecast_sets_a_declared_jobs_own_sync_beside_the_choice(rumor, small_job, tmp_path):
    path = tmp_path / "job.json"
    job = small_job(workers=4, sync={"every": 3})
    job["data"]["features"] = 16
    path.write_text(json.dumps(job))
    text = rumor("plan", path, "--bandwidth", "100kbit", "--step-time", "50ms").stdout
    assert "`auto` would choose {algorithm: " in text
    assert "the job's own: {algorithm: gossip, wire: fp32, every: 3, staleness: 1}" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bandwidth 1Gbit", "needs both --bandwidth and --step-time"),
        ("--bandwidth 1000 --step-time 1", "--bandwidth: give an amount above 0 such as 1Gbit"),
        ("--bandwidth 1G --step-time 1", "without one, give --parameters and --workers"),
        ("--bandwidth 1G --step-time 1 --parameters 1M -n 2 --host-workers 4", "only 2 workers"),
    ],
)
def test_a_forecast_names_what_it_lacks(rumor, flags, message):
    assert message in rumor("plan", *flags.split(), expect=2).stderr
