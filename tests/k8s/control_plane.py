"""etcd, kube-apiserver and the controllers of Jobs, on loopback, with no nodes."""

import base64
import contextlib
import http.client
import json
import secrets
import socket
import ssl
from pathlib import Path

from support.processes import ROOT, TIMEOUT, wait_until

CHART = ROOT / "deploy/chart"
CONTROLLERS = "job-controller,serviceaccount-controller,garbage-collector-controller"
GROUPS = {"jobs": "apis/batch/v1", "rolebindings": "apis/rbac.authorization.k8s.io/v1"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class ApiError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body!r}")
        self.status = status


class ControlPlane:
    def __init__(self, processes, programs: Path):
        self.processes, self.programs = processes, programs
        folder = processes.folder
        self.port, client_port, peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.etcd, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
        self.certificate, self.key = folder / "ca.crt", folder / "server.key"
        self.kubeconfig = folder / "kubeconfig"
        self.token = secrets.token_hex()
        self._write_credentials()
        processes.start(
            [
                programs / "etcd",
                "--unsafe-no-fsync",
                f"--listen-client-urls={self.etcd}",
                f"--advertise-client-urls={self.etcd}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ]
        )
        self.start_api_server()
        processes.start(
            [
                programs / "kube-controller-manager",
                f"--kubeconfig={self.kubeconfig}",
                f"--controllers={CONTROLLERS}",
                "--leader-elect=false",
                "--secure-port=0",
            ]
        )

    def _write_credentials(self):
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
        files = ["-keyout", self.key, "-out", self.certificate]
        self.processes.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files])
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (self.processes.folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def start_api_server(self):
        self.api_server = self.processes.start(
            [
                self.programs / "kube-apiserver",
                f"--etcd-servers={self.etcd}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                f"--secure-port={self.port}",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.0.0.0/24",
                "--authorization-mode=RBAC",
                "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
                "--token-auth-file=tokens",
                f"--tls-cert-file={self.certificate}",
                f"--tls-private-key-file={self.key}",
                f"--service-account-issuer={self.url}",
                f"--service-account-key-file={self.key}",
                f"--service-account-signing-key-file={self.key}",
            ]
        )

        def is_ready():
            assert self.api_server.returncode is None, self.api_server.stderr[-2000:]
            with contextlib.suppress(OSError, ApiError):
                return self.request("GET", "/readyz") == b"ok"

        wait_until(is_ready, "kube-apiserver", 3 * TIMEOUT)

    def request(self, method, path, body=None):
        """As the cluster's administrator."""
        patch = "merge-patch+" if method == "PATCH" else ""
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": f"application/{patch}json",
        }
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=TIMEOUT, context=self._tls
        )
        with contextlib.closing(connection):
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read()
        if reply.status >= 300:
            raise ApiError(reply.status, text)
        return text

    def helm(self, *arguments):
        folder = self.processes.folder / "helm"
        env = {f"HELM_{kind}_HOME": folder for kind in ("CACHE", "CONFIG", "DATA")}
        env |= {"HELM_KUBEAPISERVER": self.url, "HELM_KUBETOKEN": self.token}
        env |= {"HELM_KUBECONTEXT": "test", "KUBECACHEDIR": folder}
        command = [self.programs / "helm", *arguments, "--kubeconfig", self.kubeconfig]
        return self.processes.run(command, env=env).stdout


class Namespace:
    """A new namespace that enforces `restricted`. Paths are like "pods" or "pods/NAME/status"."""

    def __init__(self, plane):
        self.plane = plane
        self.name = f"test-{secrets.token_hex(4)}"
        plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.enforce("restricted")

    def enforce(self, standard):
        labels = {"pod-security.kubernetes.io/enforce": standard}
        path = f"/api/v1/namespaces/{self.name}"
        self.plane.request("PATCH", path, {"metadata": {"labels": labels}})

        # Admission reads namespaces from a cache.
        def is_enforced():
            pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
            try:
                self.call("POST", "pods?dryRun=All", pod)
            except ApiError as refusal:
                return standard == "restricted" and "violates PodSecurity" in str(refusal)
            return standard != "restricted"

        wait_until(is_enforced, f"the standard {standard}")

    def call(self, method, path, body=None):
        group = GROUPS.get(path.split("/")[0].split("?")[0], "api/v1")
        path = f"/{group}/namespaces/{self.name}/{path}"
        return json.loads(self.plane.request(method, path, body))

    def list(self, kind):
        return self.call("GET", kind)["items"]

    def names(self, kind):
        return [item["metadata"]["name"] for item in self.list(f"{kind}?labelSelector=rumor/job")]

    def secret(self, name, key):
        return base64.b64decode(self.call("GET", f"secrets/{name}")["data"][key]).decode()

    def helm(self, verb, *arguments):
        return self.plane.helm(verb, "rumor", CHART, "--namespace", self.name, *arguments)

    def write_account(self, folder: Path):
        """What the kubelet would mount in the chart's coordinator."""
        token = self.call("POST", "serviceaccounts/rumor/token", {"spec": {}})["status"]["token"]
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(self.name)
        (folder / "ca.crt").write_bytes(self.plane.certificate.read_bytes())
        return folder
