"""Fixtures for `make test-k8s`. Every request goes to the control plane that they start."""

import os
import secrets
from pathlib import Path

import pytest
from control_plane import ControlPlane, Namespace
from kubelet import Kubelet

from support.cluster import Coordinator
from support.processes import Processes

GRANTS = "secret=hub,imagePullSecret=registry,serviceAccount=trainer,runtimeClass=*"
GRANTS += ",label=team,annotation=example.com/*"


class Launcher(Coordinator):
    """A coordinator that launches, with nothing but the chart's service account.

    It listens as the chart's does, so it has a certificate of its own, which pods must trust.
    """

    def __init__(self, processes, namespace):
        port = processes.port("0.0.0.0")
        self.account = namespace.write_account(processes.folder / "account")
        flags = ["--kubernetes", namespace.plane.url, "--kubernetes-account", self.account]
        flags += ["--advertise", f"https://127.0.0.1:{port}", "--kubernetes-allow", GRANTS]
        super().__init__(processes, *flags, token=secrets.token_hex(), host="0.0.0.0", port=port)


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("plane")) as servers:
        yield ControlPlane(servers, Path(os.environ["RUMOR_K8S_BIN"]))


@pytest.fixture
def namespace(plane):
    return Namespace(plane)


@pytest.fixture
def kubelet(processes, namespace):
    with Kubelet(processes, namespace) as stand_in:
        yield stand_in


@pytest.fixture
def launcher(processes, namespace):
    # No controller of StatefulSets runs, so the chart's own pod is never made.
    namespace.helm("install", "--set", "launch.enabled=true")
    coordinator = Launcher(processes, namespace)
    yield coordinator
    assert coordinator.process.terminate() == 0
