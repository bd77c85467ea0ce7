"""What `rumor run` and `rumor join` tell their workers, and how they stop them."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support.cluster import pod_env
from support.processes import RUMOR, WORKER, wait_until

# Stands for a script with a DataLoader. On SIGTERM it writes for so many seconds, and it counts as
# saved only if its helper has lived through that.
SAVER = """
import os, pathlib, signal, subprocess, sys, time
helper = subprocess.Popen(["sleep", "600"])
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(time.monotonic()))
pathlib.Path("up").touch()
while not stops:
    time.sleep(0.01)
while time.monotonic() < stops[0] + float(sys.argv[1]):
    pathlib.Path("part").write_bytes(bytes(1 << 20))
    time.sleep(0.05)
if helper.poll() is None:
    pathlib.Path("saved").touch()
"""

WRAPPERS = {
    "none": [],
    "shell": ["sh", "-c", '"$@"; true', "sh"],
    "trap": ["bash", "-c", 'trap "echo told" TERM; "$@"; true', "bash"],
    "own group": ["sh", "-c", 'timeout --foreground 600 setsid "$@"; true', "sh"],
    "python": [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"],
}


def start_saver(processes, launcher, wrapper=(), seconds=0.3):
    command = [RUMOR, *launcher, "--", *wrapper, sys.executable, "-c", SAVER, seconds]
    process = processes.start(command, env=pod_env(processes, 0))
    wait_until((processes.folder / "up").exists, "the worker")
    return process


def has_left_nothing(processes):
    """No process works in the test's folder, whatever session it has made for itself."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{name}/cwd").samefile(processes.folder):
                return False
    return True


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("launcher", ["run", "join --pod"])
def test_a_worker_is_stopped_before_its_helpers(processes, tmp_path, launcher, wrapper):
    start_saver(processes, [*launcher.split(), "--workers", 1], wrapper).terminate()
    assert (tmp_path / "saved").exists()
    wait_until(lambda: has_left_nothing(processes), "every process to end", 5)


def test_a_worker_is_waited_for_while_it_writes(processes, tmp_path):
    run = start_saver(processes, ["run", "-n", 1, "--stop-seconds", 2], seconds=4)
    assert run.terminate() == 1
    assert (tmp_path / "saved").exists()
    assert "is killed" not in run.stderr


def test_workers_get_to_save_when_their_launcher_is_killed(processes, tmp_path):
    start_saver(processes, ["run", "-n", 1], WRAPPERS["shell"]).kill()
    wait_until(lambda: has_left_nothing(processes), "every process to end")
    assert (tmp_path / "saved").exists()


def test_a_worker_saves_behind_a_pipe_and_a_wrapper_that_passes_nothing_on(processes, small_job):
    spec = small_job(workers=1, steps=10**9)
    (processes.folder / "job.json").write_text(json.dumps(spec))
    deaf = "import signal, subprocess, sys; signal.signal(15, print); subprocess.run(sys.argv[1:])"
    command = ["sh", "-c", '"$@" 2>&1 | tee log', "sh", sys.executable, "-c", deaf, WORKER]
    run = processes.start([RUMOR, "run", "job.json", "--", *command])
    run.wait_for_log(r"step [1-9]\d*/")
    run.signal(signal.SIGTERM)
    assert run.wait() == 1
    assert list(Path(spec["output"]).rglob("*.safetensors"))
    assert "is killed" not in run.stderr


def test_restarted_workers_get_torchruns_variables_and_no_stale_ones(rumor, tmp_path):
    script = 'env > "env-$RANK-$TORCHELASTIC_RESTART_COUNT"; test $RANK = 0 && exec sleep 600; '
    script += "until test -s env-0-0; do sleep 0.01; done; exit 3"
    stale = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"], 9)
    rumor("run", "-n", 2, "--max-restarts", 1, "--", "sh", "-c", script, env=stale, expect=1)
    first, again = (
        dict(line.partition("=")[::2] for line in (tmp_path / name).read_text().splitlines())
        for name in ("env-0-0", "env-1-1")
    )
    wanted = {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE"], "1"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2"),
        "GROUP_RANK": "0",
        "MASTER_PORT": first["MASTER_PORT"],
        "TORCHELASTIC_RUN_ID": "local",
        "TORCHELASTIC_MAX_RESTARTS": "1",
        "TORCHELASTIC_ERROR_FILE": None,
    }
    assert {name: again.get(name) for name in wanted} == wanted
    assert first["MASTER_PORT"] != "9"


def test_a_script_can_open_a_process_group(rumor, tmp_path):
    pytest.importorskip("torch")
    script = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
os.write(1, f"total {total.item()}\\n".encode())  # in one piece, since both ranks write at once
dist.destroy_process_group()
os.execv(sys.argv[1], sys.argv[1:])
"""
    command = [sys.executable, "-c", script, WORKER.parents[1] / "examples/regression", 5]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    result = rumor("run", "-n", 2, "--device", "cpu", "--", *command, env=env)
    assert result.stdout.count("total 3") == 2
