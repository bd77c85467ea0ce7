"""A stand-in for the scheduler and the kubelet, which runs each pod's command as a local process.

It mounts nothing, limits nothing and keeps its own user. Its one node has no labels, and the only
image it can pull is IMAGE, which stands for the programs under test.
"""

import base64
import contextlib
import http.client
import os
import re
import signal
import threading

from control_plane import ApiError

from support.processes import BUILD

IMAGE = "rumor:test"
INDEX = "batch.kubernetes.io/job-completion-index"


def expand(text, variables):
    """$(NAME) and $$, as Kubernetes reads them."""

    def replace(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replace, text)


class Kubelet(contextlib.AbstractContextManager):
    def __init__(self, processes, namespace):
        self.processes, self.namespace = processes, namespace
        self._started = {}  # by pod name: its index and its process
        self._stopped = set()
        self._lock = threading.Lock()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def __exit__(self, *failure):
        self._ending.set()
        self._thread.join()

    def started(self, index):
        """The pods that have run with this index, oldest first, as (name, process)."""
        with self._lock:
            return [(name, run) for name, (at, run) in self._started.items() if at == index]

    def _watch(self):
        while not self._ending.wait(0.2):
            # The API server may be down, or a pod may have changed since the list.
            with self._lock, contextlib.suppress(OSError, http.client.HTTPException, ApiError):
                for pod in self.namespace.list("pods"):
                    self._tend(pod)

    def _tend(self, pod):
        name = pod["metadata"]["name"]
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if is_deleted:
                self.namespace.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
        elif name in self._started:
            self._follow(pod, is_deleted)
        elif is_deleted:
            self._set_status(pod, phase="Failed")
        elif "nodeName" not in pod["spec"]:
            self._schedule(pod)
        else:
            self._start(pod)

    def _set_status(self, pod, state=None, **status):
        if state:
            container = pod["spec"]["containers"][0]
            about = {"name": container["name"], "image": container["image"], "state": state}
            status["containerStatuses"] = [about]
        self.namespace.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})

    def _schedule(self, pod):
        name = pod["metadata"]["name"]
        if pod["spec"].get("nodeSelector"):
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            self._set_status(pod, conditions=[condition | {"message": "0/1 nodes are available"}])
        else:
            binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "stand-in"}}
            self.namespace.call("POST", f"pods/{name}/binding", binding)

    def _environment(self, pod):
        variables = {}
        for source in pod["spec"]["containers"][0].get("envFrom", []):
            data = self.namespace.call("GET", f"secrets/{source['secretRef']['name']}")["data"]
            variables |= {key: base64.b64decode(value).decode() for key, value in data.items()}
        for entry in pod["spec"]["containers"][0]["env"]:
            source = entry.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                value = self.namespace.secret(reference["name"], reference["key"])
            elif "fieldRef" in source:
                key = re.fullmatch(r"metadata\.\w+\['(.*)'\]", source["fieldRef"]["fieldPath"])[1]
                value = pod["metadata"]["annotations"][key]
            elif reference := source.get("configMapKeyRef"):
                config = self.namespace.call("GET", f"configmaps/{reference['name']}")
                value = config["data"][reference["key"]]
            elif "resourceFieldRef" in source:
                value = "1"
            else:
                value = expand(entry.get("value", ""), variables)
            variables[entry["name"]] = value
        return variables

    def _finds_secret_volumes(self, pod):
        """A kubelet tells of one that is missing only in an event."""
        present = {secret["metadata"]["name"] for secret in self.namespace.list("secrets")}
        wanted = {v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v}
        if (missing := wanted - present) and "containerStatuses" not in pod["status"]:
            about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
            event = {
                "metadata": {"generateName": "mount-"},
                "involvedObject": about | {"kind": "Pod"},
                "type": "Warning",
                "reason": "FailedMount",
                "message": f'MountVolume.SetUp failed: secret "{min(missing)}" not found',
            }
            self.namespace.call("POST", "events", event)
            self._set_status(pod, {"waiting": {"reason": "ContainerCreating"}})
        return not missing

    def _start(self, pod):
        container = pod["spec"]["containers"][0]
        if not self._finds_secret_volumes(pod):
            return
        if container["image"] != IMAGE:
            waiting = {"reason": "ErrImagePull", "message": f"{container['image']}: not found"}
            self._set_status(pod, {"waiting": waiting})
            return
        try:
            variables = self._environment(pod)
        except ApiError:
            waiting = {"reason": "CreateContainerConfigError", "message": "secret not found"}
            self._set_status(pod, {"waiting": waiting})
            return
        self._set_status(pod, {"running": {}, "waiting": None}, phase="Running")
        name, index = pod["metadata"]["name"], int(pod["metadata"]["annotations"][INDEX])
        command = [expand(word, variables) for word in container["command"]]
        variables |= {"PATH": f"{BUILD}/bin:{os.environ['PATH']}"}
        variables |= {"HOME": self.processes.folder}
        self._started[name] = index, self.processes.start(command, name, variables)

    def _follow(self, pod, is_deleted):
        name = pod["metadata"]["name"]
        process = self._started[name][1]
        if (code := process.returncode) is not None:
            end = {"exitCode": code if code >= 0 else 128 - code, "reason": "Completed"}
            if code:
                end |= {"reason": "Error", "message": process.stderr[-2048:]}
            self._set_status(pod, {"terminated": end}, phase="Failed" if code else "Succeeded")
        elif is_deleted and name not in self._stopped:
            self._stopped.add(name)
            process.signal(signal.SIGTERM)
