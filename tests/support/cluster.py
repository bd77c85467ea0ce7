"""A real coordinator, its REST routes and its workers."""

import contextlib
import http.client
import json
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.processes import RUMOR, TIMEOUT, WORKER, Process, Processes, wait_until

Json = Any
FINAL_STATES = ("succeeded", "failed", "cancelled")
# For a job's timeout that a test waits out. A process on a busy machine can stand still for 3 s.
SAFE_SECONDS = 4
# Only for tests that also pass when such a worker is dropped by mistake and comes back.
SHORT_LEASE = {"leaseSeconds": 1.5}


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Json:
        return json.loads(self.body)


class Coordinator:
    """`rumor serve`. `start` after `process.kill()` keeps the port and the file."""

    def __init__(
        self,
        processes: Processes,
        *flags: object,
        token: str = "",
        db: Path | None = None,
        host: str = "127.0.0.1",
        port: int | None = None,
    ) -> None:
        self.processes = processes
        self.db = db or processes.folder / f"coordinator-{len(processes.started)}.db"
        self.token = token
        self.host = host
        self.port = port or processes.port(host)
        self._flags = flags
        self.start()

    def start(self) -> None:
        command = [RUMOR, "serve", "--listen", f"{self.host}:{self.port}", "--db", self.db]
        env = {"RUMOR_TOKEN": self.token} if self.token else {}
        self.process = self.processes.start([*command, *self._flags], "coordinator", env)
        self.url = self.process.wait_for_log(r"listening on (https?://[\d.]+:\d+)\D")[1]
        pin = re.search(r"RUMOR_PIN=(\S+)", self.process.stderr)
        self.pin = pin[1] if pin else ""

    @property
    def env(self) -> dict[str, str]:
        """What the admin's programs need beside the URL."""
        variables = {"RUMOR_TOKEN": self.token, "RUMOR_PIN": self.pin}
        return {name: value for name, value in variables.items() if value}

    def restart(self) -> None:
        """As after a crash."""
        self.process.kill()
        self.start()

    def _connect(self) -> http.client.HTTPConnection:
        if not self.url.startswith("https:"):
            return http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT)
        # The test started it, at an address of its own.
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(self.host, self.port, timeout=TIMEOUT, context=trust)

    def request(
        self, method: str, path: str, body: Json = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Any status is returned. A body that is not bytes is sent as JSON."""
        sent = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if body is not None:
            sent["Content-Type"] = "application/json"
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(self._connect()) as connection:
            connection.request(method, path, body, sent | dict(headers or {}))
            reply = connection.getresponse()
            return Response(reply.status, reply.headers, reply.read())

    def call(self, method: str, path: str, body: Json = None) -> Json:
        """The JSON of a request that must succeed."""
        reply = self.request(method, path, body)
        if reply.status >= 300:
            raise AssertionError(f"{method} {path} gave {reply.status}: {reply.body!r}")
        return reply.json if reply.body else None

    def create(self, spec: Json) -> Json:
        return self.call("POST", "/v1/jobs", spec)

    def patch(self, name: str, **fields: Json) -> Json:
        return self.call("PATCH", f"/v1/jobs/{name}", fields)

    def job(self, name: str) -> Json:
        return self.call("GET", f"/v1/jobs/{name}")

    def workers(self, name: str) -> Json:
        return self.call("GET", f"/v1/jobs/{name}/workers")["workers"]

    def events(self, name: str, kind: str | None = None) -> Json:
        pages = [self.call("GET", f"/v1/jobs/{name}/events")]
        while token := pages[-1].get("nextPageToken"):
            pages.append(self.call("GET", f"/v1/jobs/{name}/events?pageToken={token}"))
        return [e for page in pages for e in page["events"] if kind in (None, e["kind"])]

    def await_events(self, name: str, kind: str, count: int = 1) -> Json:
        wait_until(lambda: len(self.events(name, kind)) >= count, f"{count} '{kind}' events")
        return self.events(name, kind)

    def logged(self, name: str) -> dict[str, float]:
        """The latest of each logged value, and the highest learning rate."""
        points = self.call("GET", f"/v1/jobs/{name}/metrics")["points"]
        values = {each["name"]: each["value"] for point in points for each in point["values"]}
        return values | {"lr": max(point["lr"] for point in points)}

    def lost_ranks(self, name: str) -> list[int]:
        return sorted(rank for event in self.events(name, "lost") for rank in event["ranks"])

    def start_worker(
        self, name: str, rank: int | None = None, env: Mapping[str, object] | None = None
    ) -> Process:
        command = [WORKER, "--coordinator", self.url, "--job", name]
        if rank is not None:
            command += ["--rank", str(rank)]
        label = "worker" if rank is None else f"worker{rank}"
        return self.processes.start(command, label, {**self.env, **(env or {})})

    def launch(self, spec: Json) -> list[Process]:
        """Create a job and start its workers, in the order of their ranks."""
        self.create(spec)
        return [self.start_worker(spec["name"], rank) for rank in range(spec["workers"])]

    def wait_for(
        self, name: str, condition: Callable[[Json], object], what: str, timeout: float = TIMEOUT
    ) -> Json:
        """Return the job once `condition(job)` holds. Fails at once if it ends otherwise."""

        def check() -> Json:
            job = self.job(name)
            if condition(job):
                return job
            if job["state"] in FINAL_STATES:
                raise AssertionError(f"waiting for {what}, the job ended: {job | {'spec': ...}}")
            return None

        return wait_until(check, f"{what} in job {name}", timeout)

    def wait_for_state(self, name: str, state: str, timeout: float = TIMEOUT) -> Json:
        return self.wait_for(name, lambda job: job["state"] == state, f"state {state}", timeout)

    def wait_for_reason(self, name: str, reason: str) -> Json:
        return self.wait_for(name, lambda job: job["reason"] == reason, f"the reason '{reason}'")

    def wait_for_step(self, name: str, step: int, active: int, timeout: float = TIMEOUT) -> Json:
        """Return the job once exactly `active` workers are active, each at `step` or beyond."""

        def reached(_: Json) -> bool:
            steps = [w["step"] for w in self.workers(name) if w["state"] == "active"]
            return len(steps) == active and all(at >= step for at in steps)

        return self.wait_for(name, reached, f"{active} active workers at step {step}", timeout)


def run_job(processes: Processes, spec: Json, *flags: object, timeout: float = TIMEOUT) -> Json:
    """`rumor run --json` to its success; returns the finished job."""
    path = processes.folder / f"job-{len(processes.started)}.json"
    path.write_text(json.dumps(spec))
    command = [RUMOR, "run", path, "--json", *flags]
    return json.loads(processes.run(command, timeout=timeout).stdout)


def pod_env(processes: Processes, index: int) -> dict[str, object]:
    """The variables of a pod whose coordinator is away."""
    url = f"http://127.0.0.1:{processes.port()}"
    return {"JOB_COMPLETION_INDEX": index, "RUMOR_COORDINATOR": url, "RUMOR_JOB": "job"}
