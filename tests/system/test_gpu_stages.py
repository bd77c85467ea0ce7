"""What runs the stages of `make gpu-bundle`, and what packs them. None of this needs a GPU."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from gpu import outcomes, stages
from support.processes import BUILD, ROOT, wait_until

SCRIPT = """
import sys
from pathlib import Path
from gpu import runner
from gpu.attempt import Skipped

def shell(line):
    return lambda attempt: attempt.run(["sh", "-c", line])

def skip(attempt):
    raise Skipped("it is Sunday")

# Its child leaves its session and its parent, and both ignore what can be ignored.
HANG = "trap '' INT TERM; (setsid sleep 600 & echo $! > ../orphan); echo stuck here; sleep 600"
STAGES = {
    "hangs": (2, shell(HANG)),
    "waits": (600, shell(HANG)),
    "fails": (60, shell("echo the cause >&2; exit 3")),
    "breaks": (60, lambda attempt: {}["figure"]),
    "misses": (60, lambda attempt: attempt.judge("Speed 1, at least 2", False)),
    "skips": (60, skip),
    "passes": (60, shell("echo not worth showing")),
}
chosen = [runner.Stage(name, "a test", *STAGES[name]) for name in sys.argv[2:]]
where = {"report": Path("report.md"), "folder": Path.cwd()}
sys.exit(runner.run(chosen, heading="# Test", env={}, total_seconds=float(sys.argv[1]), **where))
"""


@pytest.fixture
def start(processes):
    def start_stages(*names, total_seconds=600):
        command = [sys.executable, "-c", SCRIPT, total_seconds, *names]
        return processes.start(command, env={"PYTHONPATH": ROOT / "tests"})

    return start_stages


def verdicts(report):
    return dict(re.findall(r"^\| (\w+) \| ([^|]+) \| \d", report.read_text(), re.MULTILINE))


def is_running(pid_file):
    return Path("/proc", pid_file.read_text().strip()).exists()


def test_no_stage_stops_the_next_and_the_report_has_them_all(start, tmp_path):
    assert start("hangs", "fails", "breaks", "misses", "skips", "passes").wait() == 1
    assert verdicts(tmp_path / "report.md") == {
        "hangs": "TIMED OUT",
        "fails": "FAILED",
        "breaks": "FAILED",
        "misses": "MISSED A TARGET",
        "skips": "skipped",
        "passes": "passed",
    }
    assert not is_running(tmp_path / "orphan")
    report = (tmp_path / "report.md").read_text()
    for words in ("\nstuck here", "\nthe cause", "status 3", "KeyError", "2: MISSED", "Sunday"):
        assert words in report
    assert "not worth showing" not in report


def test_a_skipped_stage_is_no_failure(start):
    assert start("skips", "passes").wait() == 0


def test_the_whole_run_has_a_limit(start, tmp_path):
    assert start("waits", "passes", total_seconds=1).wait() == 1
    assert verdicts(tmp_path / "report.md") == {"waits": "TIMED OUT", "passes": "not run"}


def test_a_run_that_is_ended_leaves_a_report_and_no_process(start, tmp_path):
    run, orphan = start("passes", "waits", "fails"), tmp_path / "orphan"
    wait_until(lambda: orphan.exists() and orphan.read_text(), "the stage to start")
    so_far = {"passes": "passed", "waits": "UNFINISHED", "fails": "not run"}
    assert verdicts(tmp_path / "report.md") == so_far
    assert run.terminate() == 1
    assert verdicts(tmp_path / "report.md") == so_far | {"waits": "INTERRUPTED"}
    assert not is_running(orphan)


def test_a_killed_pytest_has_told_its_failures(processes, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os\n"
        "def test_good(): pass\n"
        "def test_bad(): raise ValueError('the cause')\n"
        "def test_killed(): os.kill(os.getpid(), 9)\n"
    )
    env = {"PYTHONPATH": ROOT / "tests", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    env[outcomes.VARIABLE] = tmp_path / "outcomes"
    pytest_ = ["env", "-u", "PYTEST_XDIST_WORKER", sys.executable, "-m", "pytest"]
    processes.run([*pytest_, "-p", "gpu.outcomes", "test_it.py"], expect=-9, env=env)
    summary = "\n".join(outcomes.summarize(tmp_path / "outcomes"))
    assert "1 passed, 1 failed, 1 unfinished" in summary
    assert "unfinished: `test_it.py::test_killed`" in summary
    assert "ValueError: the cause" in summary


def test_the_named_stages_fit_in_eight_minutes():
    named = stages.stages_of(stages.Machine(on_host=False))[:7]
    assert " ".join(stage.name for stage in named) == "doctor contract demo kill gpt fused ranks"
    assert sum(stage.seconds for stage in named) <= 8 * 60


@pytest.fixture
def bundle(tmp_path):
    """With the build under test, one contract suite, and no backend but the host's."""
    folder = tmp_path / "bundle"
    for part in ("tests/gpu", "tests/support"):
        shutil.copytree(ROOT / part, folder / part)
    shutil.copy(ROOT / "tests/gpu/run", folder)
    (folder / "COMMIT").write_text("abc\n")
    (folder / "build/tests/unit/optim").mkdir(parents=True)
    for part in ("bin", "tests/standin", "tests/unit/optim/test_allocation"):
        (folder / "build" / part).symlink_to(BUILD / part)
    return folder


def test_a_stage_runs_by_name_on_the_hosts_kernels(processes, bundle):
    if not (BUILD / "tests/unit/optim/test_allocation").exists():
        pytest.skip("the unit tests are not built")
    processes.run([sys.executable, bundle / "run", "--host", "--scale", 2, "contract"])
    report = bundle / "results/report.md"
    assert verdicts(report) == {"doctor": "passed", "contract": "passed"}
    assert "THIS IS NO GPU RESULT" in report.read_text()
    assert re.search(r"test_allocation: [1-9]\d* passed, 0 failed", report.read_text())

    refusal = processes.run([sys.executable, bundle / "run", "contrcat"], expect=2)
    assert "there is no stage 'contrcat'" in refusal.stderr


def test_without_a_gpu_nothing_passes(processes, bundle, tmp_path):
    processes.run([sys.executable, bundle / "run", "--report", "out/report.md"], expect=1)
    found = verdicts(tmp_path / "out/report.md")
    assert found.pop("doctor") == "FAILED"
    assert set(found.values()) == {"skipped"}


def test_an_archive_past_the_limit_is_refused(processes, tmp_path):
    if not shutil.which("xz"):
        pytest.skip("xz is not installed")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/noise").write_bytes(os.urandom(1 << 20))
    pack = [ROOT / "tests/gpu/pack", tmp_path / "folder"]
    processes.run([*pack, 2])
    assert (tmp_path / "folder.tar.xz").exists()
    assert "the limit is 1 MiB" in processes.run([*pack, 1], expect=1).stderr
    assert not list(tmp_path.glob("folder.*"))
