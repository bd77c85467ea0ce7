"""Clients and checkers that know only the protobuf files or /openapi.json."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.cluster import Coordinator
from support.processes import ROOT
from support.protocol import start_talkers

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

CLIENT = """
import sys
from connectrpc.errors import ConnectError
from rumor.v1.coordinator_connect import CoordinatorClientSync
from rumor.v1.coordinator_pb import JobName, ListJobsRequest
from rumor.v1.job_pb import JobSpec

with CoordinatorClientSync(sys.argv[1]) as client:
    print(client.create_job(JobSpec(name="a", workers=3)).state)
    print(client.list_jobs(ListJobsRequest()).jobs[0].spec.workers)
    client.delete_job(JobName(name="a"))
    try:
        client.get_job(JobName(name="a"))
    except ConnectError as error:
        print(error.code.value)
"""


def tool(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed")


def test_buf_curl(processes):
    buf = [tool("buf"), "curl", "--schema", ROOT / "proto", "-H", "Authorization: Bearer secret"]
    url = f"{Coordinator(processes, token='secret').url}/rumor.v1.Coordinator"
    create = [*buf, "-d", '{"name": "a", "workers": 3}', f"{url}/CreateJob"]
    assert json.loads(processes.run(create).stdout)["spec"]["workers"] == 3
    assert json.loads(processes.run(create, expect=None).stderr)["code"] == "already_exists"


def test_the_generated_python_client(processes, coordinator, tmp_path):
    plugins = [{"local": tool(f"protoc-gen-{name}"), "out": "."} for name in ("py", "connectrpc")]
    pytest.importorskip("connectrpc")
    template = json.dumps({"version": "v2", "plugins": plugins})
    processes.run([tool("buf"), "generate", ROOT / "proto", "--template", template])
    (tmp_path / "client.py").write_text(CLIENT)
    client = processes.run([sys.executable, "client.py", coordinator.url])
    assert client.stdout.split() == ["pending", "3", "not_found"]


@pytest.mark.timeout(3000)
def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(
    processes, coordinator, tmp_path
):
    """RUMOR_API_EXAMPLES=50 makes it thorough, and takes in the Connect routes."""
    command = [tool("schemathesis"), "run", f"{coordinator.url}/openapi.json", "--seed", 1]
    start_talkers(coordinator, 2)
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "talk"\n')
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command += ["--checks", checks, "--suppress-health-check", "all"]
    if examples := os.environ.get("RUMOR_API_EXAMPLES"):
        command += ["--phases", "fuzzing", "--max-examples", examples]
    else:
        command += ["--phases", "fuzzing", "--max-examples", 3, "--include-tag", "REST"]
    run = processes.run([*command, "--exclude-method", "DELETE"], expect=None, timeout=3000)
    assert run.returncode == 0, run.stdout
    assert coordinator.process.terminate() == 0
