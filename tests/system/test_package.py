"""The wheel, used outside the checkout."""

import json
import sys

import pytest

from support import binding
from support.processes import BUILD, ROOT

binding.require()
pytest.importorskip("setuptools", "70.1")


def test_the_wheel_has_the_package_the_library_and_the_commands(processes, small_job, tmp_path):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    build = ["wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path]
    processes.run([*pip, *build, ROOT], env={"RUMOR_BUILD": BUILD}, timeout=280)
    (wheel,) = tmp_path.glob("rumor-*-py3-none-linux_*.whl")
    site = tmp_path / "site"
    processes.run([*pip, "install", "--no-index", "--target", site, wheel])

    installed = {"PYTHONPATH": site, "RUMOR_HOME": ""}
    script = "import rumor; print(rumor.__file__, rumor.Grid.pipe_data(6).dims)"
    printed = processes.run([sys.executable, "-c", script], env=installed).stdout
    assert printed == f"{site}/rumor/__init__.py {{'pipe': 2, 'data': 3}}\n"

    (tmp_path / "job.json").write_text(json.dumps(small_job()))
    run = processes.run([site / "bin/rumor", "run", "job.json", "--json"], env=installed)
    assert json.loads(run.stdout)["state"] == "succeeded"
