"""Fixtures for tests on real processes. The helpers behind them are in tests/support."""

import functools
import signal

import pytest

from support import cluster, jobs
from support.processes import ROOT, RUMOR, Processes
from support.proxy import Proxy
from support.scripted import ScriptedJob


def pytest_configure():
    # So that being terminated also ends the children.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and hasattr(item, "processes"):
        report.sections.append(("logs of the child processes", item.processes.logs()))
    return report


@pytest.fixture
def processes(request, tmp_path):
    with Processes(tmp_path) as request.node.processes:
        yield request.node.processes


@pytest.fixture
def coordinator(processes):
    return cluster.Coordinator(processes)


@pytest.fixture
def rumor(processes):
    """rumor("jobs", "--json", expect=0) runs the program to its end."""
    return lambda *arguments, **options: processes.run([RUMOR, *arguments], **options)


@pytest.fixture
def run_job(processes):
    return functools.partial(cluster.run_job, processes)


@pytest.fixture
def small_job(tmp_path):
    return functools.partial(jobs.small_job, tmp_path)


@pytest.fixture
def shared():
    """The folder of conformance cases and sample jobs beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("no conformance cases beside the checkout")
    return folder


@pytest.fixture
def proxy():
    """For a worker to be `behind`."""
    with Proxy() as started:
        yield started


@pytest.fixture
def scripted_job(coordinator, request):
    fields = jobs.OVER_TLS if "proxy" in request.fixturenames else {}
    return functools.partial(ScriptedJob, coordinator, **fields)
