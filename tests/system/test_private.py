"""What a coordinator keeps from other machines and other users when nobody has asked it to."""

import json
import os
import re
import stat
from pathlib import Path

import pytest

from support.processes import RUMOR, WORKER, wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="other users and machines need root")

ADMIN = "the-admin-token-of-this-test"
HEAD = "10.77.0.1"
URL = f"https://{HEAD}:7460"
WRONG_PIN = f"sha256//{'A' * 43}="
OWNER, STRANGER = 54321, 54322


def as_user(uid, program=RUMOR):
    """By a descriptor, since that user may have no way to the program's folder."""
    become = f"setpriv --reuid {uid} --regid {uid} --clear-groups"
    return ["sh", "-c", f'exec {become} /proc/self/fd/3 "$@" 3<"$0"', program]


class Machine:
    """A network namespace, with none of the system's certificates."""

    def __init__(self, processes):
        self.processes = processes
        script = (
            "mount -t tmpfs none /etc/ssl && ip link set lo up && echo up >&2 && exec sleep inf"
        )
        self.holder = processes.start(["unshare", "--net", "--mount", "sh", "-c", script])
        self.holder.wait_for_log("up\n")
        self.enter = ["nsenter", "--target", self.holder.pid, "--net", "--mount"]
        self.enter.append(f"--wd={processes.folder}")

    def run(self, *command, expect=0, **env):
        return self.processes.run([*self.enter, *command], expect, env={"no_proxy": "*", **env})

    def jobs(self, url, *flags, expect=0, program=(RUMOR,), **env):
        command = [*program, "jobs", "--coordinator", url, *flags]
        return self.run(*command, expect=expect, **{"RUMOR_TOKEN": ADMIN, **env})

    def serve(self, *flags):
        """Returns the process, and its pin or None."""
        command = [*self.enter, RUMOR, "serve", "--listen", "[::]:7460", "--verbose", *flags]
        server = self.processes.start(command, "coordinator", {"RUMOR_TOKEN": ADMIN})
        server.wait_for_log("listening on")
        pin = re.search(r"RUMOR_PIN=(\S+)", server.stderr)
        return server, pin and pin[1]

    def get(self, path):
        curl = ["curl", "--silent", "--fail", "--header", f"Authorization: Bearer {ADMIN}"]
        return self.run(*curl, f"http://127.0.0.1:7460{path}").stdout


@pytest.fixture
def machines(processes):
    if processes.run(["unshare", "--net", "--mount", "true"], expect=None).returncode != 0:
        pytest.skip("namespaces are not allowed here")
    head, other = Machine(processes), Machine(processes)
    head.run("sh", "-c", f"ip link add wire type veth peer name wire netns {other.holder.pid}")
    for machine, address in [(head, HEAD), (other, "10.77.0.2")]:
        machine.run("sh", "-c", f"ip address add {address}/24 dev wire && ip link set wire up")
    wait_until(lambda: "state UP" in head.run("ip", "link", "show", "wire").stdout, "the link")
    return head, other


def test_another_machine_gets_in_by_the_pin_and_sends_nothing_without_it(machines):
    head, other = machines
    _, pin = head.serve()
    assert "set RUMOR_PIN" in other.jobs(URL, expect=1).stderr
    assert "does not have the key" in other.jobs(URL, "--pin", WRONG_PIN, expect=1).stderr
    assert "not a whole pin" in other.jobs(URL, RUMOR_PIN=pin[:-1], expect=2).stderr
    plain = URL.replace("https", "http")
    for proxy in ({}, {"http_proxy": "http://127.0.0.1:7460", "no_proxy": ""}):
        assert "token is not sent" in other.jobs(plain, RUMOR_PIN=pin, expect=2, **proxy).stderr
    # This request is the first that has arrived.
    assert re.findall(r"responses_total{(.*)", head.get("/metrics")) == ['status="200"} 1']

    assert f"use {URL}" in other.run("curl", "--silent", f"{plain}/v1/jobs").stdout
    assert f"use {URL}" in other.jobs(plain, RUMOR_PLAIN_HTTP=1, expect=2).stderr
    other.jobs(URL, "--pin", pin, RUMOR_PIN=WRONG_PIN)
    other.jobs(f"{HEAD}:7460", RUMOR_PIN=f"{pin}\r\n")
    assert other.run("curl", "-k", "--pinnedpubkey", pin, f"{URL}/healthz").stdout == "ok\n"
    contact = json.loads(head.get("/v1/contact"))
    assert contact == {"url": URL, "isGuess": True, "pin": pin, "plainHttp": False}


def test_its_own_machine_needs_no_pin(machines):
    head, other = machines
    head.serve()
    for url in ("http://127.0.0.1:7460", "https://localhost:7460", URL):
        head.jobs(url)
    head.jobs(URL, program=as_user(STRANGER))
    # The same port on another machine is not this coordinator.
    other.serve("--db", "other.db")
    assert "set RUMOR_PIN" in other.jobs(URL, expect=1).stderr


def test_another_users_word_for_a_pin_is_not_taken(machines, processes):
    head, _ = machines
    head.run("mount", "-t", "tmpfs", "none", "/run")
    serve = [*as_user(OWNER), "serve", "--listen", "0.0.0.0:7460", "--db", "/run/rumor.db"]
    processes.start([*head.enter, *serve], env={"RUMOR_TOKEN": ADMIN}).wait_for_log("listening")
    head.jobs(URL, program=as_user(OWNER))
    assert "set RUMOR_PIN" in head.jobs(URL, expect=1).stderr


def test_the_pin_outlives_a_crash_and_a_restore(machines, rumor, small_job, tmp_path):
    head, other = machines
    server, pin = head.serve()
    (tmp_path / "job.json").write_text(json.dumps(small_job(workers=1, steps=5)))
    created = head.run(RUMOR, "submit", "job.json", "--json", RUMOR_TOKEN=ADMIN)
    rumor("backup", "copy.db")
    server.kill()
    server, again = head.serve()
    assert (again, server.terminate()) == (pin, 0)

    (tmp_path / "copy.db").chmod(0o644)
    assert head.serve("--db", "copy.db")[1] == pin
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("copy.db*")] == [0o600] * 3
    worker = [WORKER, "--coordinator", URL, "--job", "small"]
    token = json.loads(created.stdout)["token"]
    refused = other.run(*worker, "--pin", WRONG_PIN, RUMOR_TOKEN=token, expect=1)
    assert "does not have the key" in refused.stderr
    other.run(*worker, "--pin", pin, RUMOR_TOKEN=token)


@pytest.mark.parametrize("flags", [[], ["--plain-http"]], ids=["https", "plain"])
def test_pods_are_told_how_to_get_in(machines, flags, tmp_path):
    head, _ = machines
    _, pin = head.serve(*flags)
    job = {"name": "a", "workers": 1, "launch": {"kubernetes": {"image": "i", "command": ["c"]}}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    head.run(RUMOR, "submit", "job.json", RUMOR_TOKEN=ADMIN)
    pod = json.loads(head.get("/v1/jobs/a/manifest"))["items"][-1]["spec"]["template"]["spec"]
    env = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    told = [env.get(f"RUMOR_{name}") for name in ("COORDINATOR", "PIN", "PLAIN_HTTP")]
    assert told == ([f"http://{HEAD}:7460", None, "1"] if flags else [URL, pin, None])


def test_plain_http_takes_the_word_of_both_ends(machines, rumor):
    head, other = machines
    plain = f"http://{HEAD}:7460"
    assert "--plain-http" in rumor("serve", "--advertise", plain, expect=2).stderr
    head.serve("--plain-http", "--advertise", plain)
    assert "RUMOR_PLAIN_HTTP=1" in other.jobs(plain, expect=2).stderr
    assert "write 1 or 0" in other.jobs(plain, RUMOR_PLAIN_HTTP="no", expect=2).stderr
    assert "takes http://" in other.jobs(URL, "--pin", WRONG_PIN, expect=1).stderr
    other.jobs(plain, RUMOR_PLAIN_HTTP=1)


def test_without_a_token_only_its_user_and_root_get_in(machines, processes):
    head, _ = machines
    head.run("mount", "-t", "tmpfs", "none", "/run")
    serve = [*head.enter, *as_user(OWNER), "serve", "--db", "/run/rumor.db"]
    processes.start(serve).wait_for_log("listening")
    for uid in (OWNER, 0):
        head.run(*as_user(uid), "jobs")
    guess = {"RUMOR_TOKEN": "a-guess", "RUMOR_PLAIN_HTTP": 1}
    refused = head.run(*as_user(STRANGER), "jobs", expect=1, **guess).stderr
    assert f"own user (uid {OWNER}) and root get in, and you are uid {STRANGER}" in refused


def test_nothing_is_sent_to_another_user_who_has_the_port(machines, processes):
    head, _ = machines
    head.run("mount", "-t", "tmpfs", "none", "/run")
    serve = [*as_user(STRANGER), "serve", "--listen", "[::]:7460", "--db", "/run/rumor.db"]
    processes.start([*head.enter, *serve], env={"RUMOR_TOKEN": ADMIN}).wait_for_log("listening")
    refusals = [
        head.jobs(f"http://{host}:7460", program=program, expect=1)
        for host in ("127.0.0.1", "localhost", "0.0.0.0")
        for program in ([RUMOR], as_user(OWNER))
    ]
    # Even with no token to lose, it would run the command that it is told.
    refusals.append(head.run(RUMOR, "join", "a", "-n", 1, expect=1))
    assert all(f"another user (uid {STRANGER}) listens" in one.stderr for one in refusals)
    assert re.findall(r"responses_total{(.*)", head.get("/metrics")) == ['status="200"} 1']
    head.jobs("http://127.0.0.1:7460", program=as_user(STRANGER))
    head.jobs("http://127.0.0.1:7460", RUMOR_PLAIN_HTTP=1)


def test_the_line_leaves_out_a_name_that_is_loopback_on_its_machine(machines, tmp_path):
    head, _ = machines
    (tmp_path / "hosts").write_text("127.0.1.1 head\n")
    head.run("mount", "--bind", "hosts", "/etc/hosts")
    _, pin = head.serve()
    (tmp_path / "job.json").write_text(json.dumps({"name": "a", "workers": 1}))
    submit = RUMOR, "submit", "job.json", "--coordinator", "http://head:7460"
    line = head.run(*submit, RUMOR_TOKEN=ADMIN).stdout.splitlines()[-1]
    assert {f"RUMOR_COORDINATOR={URL}", f"RUMOR_PIN={pin}"} <= set(line.split())


def test_a_restored_database_is_made_private_without_https_too(processes, tmp_path):
    (tmp_path / "rumor.db").touch()
    (tmp_path / "rumor.db").chmod(0o644)
    processes.start([RUMOR, "serve", "--listen", "127.0.0.1:0"]).wait_for_log("listening")
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("rumor.db*")] == [0o600] * 3


def test_another_user_can_neither_read_nor_cancel_a_run(processes, tmp_path):
    script = 'echo "$RUMOR_COORDINATOR $RUMOR_TOKEN" > told.new && mv told.new told; exec sleep inf'
    run = processes.start([RUMOR, "run", "-n", 1, "--", "sh", "-c", script])
    wait_until((tmp_path / "told").exists, "the worker")
    url, token = (tmp_path / "told").read_text().split()

    def status(uid, path, *flags):
        become = ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]
        curl = ["curl", "-q", "--silent", "--noproxy", "*", "--write-out", "%{http_code}"]
        return int(processes.run([*become, *curl, *flags, url + path]).stdout[-3:])

    call = ["--header", "Content-Type: application/json", "--data"]
    join = "/rumor.v1.Coordinator/Join", *call, '{"identity": {"job": "local"}}'
    cancel = "/v1/jobs/local:cancel", "--request", "POST"
    read = "/rumor.v1.Coordinator/GetJob", *call, '{"name": "local"}'
    for request in [("/v1/jobs/local",), ("/metrics",), read, cancel, join]:
        assert status(STRANGER, *request) == 403
    # The job's token lets a worker in, whoever runs it, and no more.
    bearer = "--header", f"Authorization: Bearer {token}"
    assert status(STRANGER, *join, *bearer) == status(0, *join) != 403
    assert status(STRANGER, *cancel, *bearer) == 403
    assert status(0, "/v1/jobs") == 200

    (tmp_path / "told").unlink()
    shown = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in run.family()]
    shown += [f.read_bytes() for f in tmp_path.rglob("*") if f.is_file()]
    assert not any(token.encode() in text for text in shown)
