"""The command line: usage, job files, and the clients of a coordinator."""

import json
import socket

import pytest

from support.cluster import Coordinator
from support.processes import ROOT, RUMOR

COMMANDS = ["run", "serve", "submit", "jobs", "status", "cancel", "plan", "topology", "grid"]
COMMANDS += ["join", "invite"]
COMMANDS += ["manifest", "doctor", "backup", "events", "wait", "resize", "delete"]


def test_every_command_has_help(rumor):
    overview = rumor("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert rumor(command, "--help").stdout.startswith(f"Usage: rumor {command} ")
    assert rumor("help", "run").stdout == rumor("run", "-h").stdout
    assert rumor("--version").stdout.startswith("rumor 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage: rumor COMMAND"),
        (["stauts"], "did you mean 'status'?"),
        (["status"], "NAME is missing"),
        (["status", "a", "b"], "unexpected argument 'b'"),
        (["jobs", "--jsno"], "did you mean 'json'?"),
        (["jobs", "--json=yes"], "--json takes no value"),
        (["jobs", "--coordinator"], "--coordinator needs a value"),
        (["jobs", "--coordinator", "ftp://localhost"], "no coordinator's URL"),
        (["run"], "give a job file, or a command"),
        (["run", "missing.yaml", "--json"], "missing.yaml"),
        (["run", "-n", "2", "python", "train.py"], "put -- before a command"),
        (["run", "--", "true"], "as in -n 4"),
        (["run", "-n", "two", "--", "true"], "workers: expected a whole number"),
        (["run", "-n", "2000", "--", "true"], "at most 1024"),
        (["run", "-n", "2", "--max-restarts", "-1", "--", "true"], "not a whole number"),
        (["run", "-n", "2", "--graph", "rign", "--", "true"], "did you mean 'ring'?"),
        (["run", "-n", "2", "--json", "--", "./absent"], "cannot run './absent'"),
    ],
)
def test_bad_usage_is_status_2_with_the_cause(rumor, arguments, message):
    result = rumor(*arguments, expect=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_output_that_cannot_be_written_is_a_failure(processes):
    result = processes.run(["sh", "-c", '"$0" --version > /dev/full', RUMOR], expect=1)
    assert "cannot write to standard output" in result.stderr


@pytest.mark.parametrize("name", ["fashion.json", "hybrid.yaml"])
def test_the_examples_are_valid(rumor, name):
    assert json.loads(rumor("plan", ROOT / "examples" / name, "--json").stdout)


def test_a_file_past_the_size_limit_is_refused(rumor, tmp_path):
    (tmp_path / "big.yaml").write_text("name: a\nworkers: 1\n" + "#" * (16 << 20))
    assert "big.yaml" in rumor("plan", "big.yaml", expect=2).stderr


def test_submit_resolves_paths_against_the_file(rumor, coordinator, small_job, tmp_path):
    spec = small_job(output="out")
    spec["data"] = {"train": {"x": "../small-data/train-x.npy", "y": "./y.npy"}}
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.json").write_text(json.dumps(spec), encoding="utf-16")
    result = rumor("submit", "jobs/job.json", "--coordinator", coordinator.url, "--json")
    stored = json.loads(result.stdout)["spec"]
    assert stored == coordinator.job("small")["spec"]
    assert stored["output"] == str(tmp_path / "jobs/out")
    assert stored["data"]["train"]["y"] == str(tmp_path / "jobs/y.npy")
    assert stored["data"]["features"] == 12


def test_a_job_from_submit_to_cancel(rumor, processes, coordinator):
    env = {"RUMOR_COORDINATOR": coordinator.url}
    submit = ["sh", "-c", 'echo "{name: piped, workers: 3}" | "$0" submit -', RUMOR]
    assert "RUMOR_JOB=piped" in processes.run(submit, env=env).stdout
    assert "piped" in processes.run(submit, env=env, expect=2).stderr
    assert rumor("jobs", env=env).stdout.splitlines()[1].split()[:2] == ["piped", "pending"]
    assert json.loads(rumor("status", "piped", "--json", env=env).stdout)["state"] == "pending"
    assert rumor("cancel", "piped", env=env).stdout.startswith("piped: cancelled")
    assert coordinator.job("piped")["state"] == "cancelled"
    assert "absent" in rumor("status", "absent", env=env, expect=1).stderr


def test_jobs_lists_every_page(rumor, coordinator):
    names = {f"job-{i}" for i in range(110)}
    for name in names:
        coordinator.create({"name": name, "workers": 1})
    listed = json.loads(rumor("jobs", "--coordinator", coordinator.url, "--json").stdout)
    assert sorted(job["name"] for job in listed["jobs"]) == sorted(names)


def test_status_names_late_and_lost_workers(rumor, coordinator, small_job):
    def status():
        return rumor("status", "small", "--coordinator", coordinator.url).stdout

    coordinator.create(small_job(workers=4, steps=10**9))
    coordinator.start_worker("small", 1)
    coordinator.wait_for("small", lambda _: coordinator.workers("small"), "a worker")
    assert "Ranks that have not joined: 0, 2-3\n" in status()

    others = [coordinator.start_worker("small", rank) for rank in (0, 2, 3)]
    coordinator.wait_for_step("small", 1, active=4)
    others[1].kill()
    coordinator.wait_for_step("small", 1, active=3)
    assert ["2", "lost"] in [line.split()[:2] for line in status().splitlines()]


def test_the_token_comes_from_the_environment(rumor, processes):
    guarded = Coordinator(processes, token="a-token-of-this-test-only")
    rumor("jobs", "--coordinator", guarded.url, env={"RUMOR_TOKEN": guarded.token})
    assert "token" in rumor("jobs", "--coordinator", guarded.url, expect=1).stderr


def test_an_absent_coordinator_is_named(rumor):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        assert url in rumor("jobs", "--coordinator", url, expect=1).stderr
