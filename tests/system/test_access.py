"""Who gets in: tokens, TLS, the host and origin checks, and the stated limits."""

import contextlib
import gzip
import http.client
import json
import socket
import ssl

import pytest

from support.cluster import Coordinator
from support.processes import RUMOR, TIMEOUT, wait_until
from support.protocol import Talker

ADMIN = "the-admin-token-of-this-test"
BODY_LIMIT = 16 << 20


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def connect(coordinator):
    return socket.create_connection(("127.0.0.1", coordinator.port), TIMEOUT)


def test_without_a_token_other_sites_and_names_are_refused(coordinator):
    own = f"127.0.0.1:{coordinator.port}"
    for headers, status in [
        ({"Origin": f"http://{own}"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, 403),
        ({"Host": "127.0.0.1.elsewhere.example"}, 403),
        ({"Host": "localhost:9@elsewhere.example"}, 403),
    ]:
        reply = coordinator.request("POST", "/v1/plans", {"name": "a", "workers": 1}, headers)
        assert reply.status == status, headers


def test_an_address_beyond_loopback_needs_a_token(rumor, tmp_path):
    refused = rumor("serve", "--listen", "0.0.0.0:0", expect=2)
    assert "needs an admin token" in refused.stderr
    assert "HOST:PORT" in rumor("serve", "--listen", "7460", expect=2).stderr
    assert not list(tmp_path.glob("*.db"))


def test_the_admin_does_everything_and_a_job_token_only_lets_its_workers_in(processes):
    coordinator = Coordinator(processes, "--verbose", token=ADMIN)
    token, other = (coordinator.create({"name": name, "workers": 2})["token"] for name in "ab")
    for wrong in ("", ADMIN[:-1], ADMIN + ADMIN, "a.", token[:-1], "a" + other[1:]):
        reply = coordinator.request("GET", "/v1/jobs", headers=bearer(wrong))
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    for verb, path in [("GET", "/v1/jobs/a"), ("DELETE", "/v1/jobs/a"), ("GET", "/metrics")]:
        assert coordinator.request(verb, path, headers=bearer(token)).status == 403
    for path in ("/", "/healthz", "/openapi.json"):
        assert coordinator.request("GET", path, headers=bearer("")).status == 200
    assert coordinator.request("GET", "/v1/jobs", headers={"Host": "rumor.example"}).status == 200

    assert Talker(coordinator, "b", 0, token).try_join().status == 403
    assert Talker(coordinator, "nowhere", 0, token).try_join().status == 403
    coordinator.restart()
    assert Talker(coordinator, "a", 0, token).try_join().status == 200
    assert Talker(coordinator, "a", 1, ADMIN).try_join().status == 200
    coordinator.call("DELETE", "/v1/jobs/a")
    coordinator.create({"name": "a", "workers": 2})
    assert Talker(coordinator, "a", 0, token).try_join().status == 401

    shown = processes.logs(1000) + json.dumps(coordinator.call("GET", "/v1/jobs"))
    assert "401" in shown
    assert not any(secret[2:-1] in shown for secret in (ADMIN, token, other))


def test_a_token_file_is_read_as_editors_save_it(processes, rumor, tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbf" + ADMIN.encode() + b"\r\n")
    coordinator = Coordinator(processes, "--token-file", file)
    assert coordinator.request("GET", "/v1/jobs").status == 401
    assert coordinator.request("GET", "/v1/jobs", headers=bearer(ADMIN)).status == 200
    for text in (b"\n", b"two words", ADMIN.encode("utf-16-le")):
        file.write_bytes(text)
        refused = rumor("serve", "--listen", "127.0.0.1:0", "--token-file", file, expect=2)
        assert "must hold one token" in refused.stderr


def make_certificate(processes, folder):
    folder.mkdir(exist_ok=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    processes.run([*request.split(), *names, "-out", cert, "-keyout", key])
    return cert, key


@pytest.fixture
def certificate(processes, tmp_path):
    return make_certificate(processes, tmp_path)


def test_a_job_trains_over_tls_with_its_own_token(processes, rumor, small_job, certificate):
    cert, key = certificate
    coordinator = Coordinator(processes, "--tls-cert", cert, "--tls-key", key, token=ADMIN)
    assert coordinator.url.startswith("https://")
    admin = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_TOKEN": ADMIN}
    assert "certificate" in rumor("jobs", env=admin, expect=1).stderr

    file = processes.folder / "job.json"
    file.write_text(json.dumps(small_job(steps=10)))
    admin["RUMOR_CA_FILE"] = cert
    token = json.loads(rumor("submit", file, "--json", env=admin).stdout)["token"]
    own = {"RUMOR_TOKEN": token, "RUMOR_CA_FILE": cert}
    workers = [coordinator.start_worker("small", rank, own) for rank in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert "small" in rumor("jobs", env=admin | {"RUMOR_CA_FILE": ""} | coordinator.env).stdout
    assert json.loads(rumor("status", "small", "--json", env=admin).stdout)["state"] == "succeeded"


def test_a_renewed_certificate_is_taken_up_once_it_is_whole(processes, tmp_path):
    old, new = (make_certificate(processes, tmp_path / name) for name in ("old", "new"))
    # As the kubelet mounts a Secret, and renews it by turning one link.
    link = tmp_path / "..data"
    link.symlink_to("old")
    files = [tmp_path / file.name for file in old]
    for file in files:
        file.symlink_to(link / file.name)
    coordinator = Coordinator(processes, "--tls-cert", files[0], "--tls-key", files[1])
    assert coordinator.pin

    def mount(name, cert, key):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cert.pem").write_text(cert)
        (tmp_path / name / "key.pem").write_text(key)
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(link)

    def presented():
        return ssl.get_server_certificate(("127.0.0.1", coordinator.port))

    cert, key = (file.read_text() for file in new)
    trust = ssl.create_default_context(cafile=old[0])
    lasting = http.client.HTTPSConnection("127.0.0.1", coordinator.port, context=trust)
    with contextlib.closing(lasting):
        lasting.connect()
        broken = [(cert, old[1].read_text()), (cert + cert[:200], key), (cert, "")]
        for count, pair in enumerate(broken, 1):
            mount(f"broken-{count}", *pair)

            def is_noticed(count=count):
                assert presented() == old[0].read_text()
                return coordinator.process.stderr.count("earlier certificate stays") == count

            wait_until(is_noticed, "a warning")
        assert coordinator.call("GET", "/v1/contact")["pin"] == coordinator.pin
        mount("renewed", cert, key)
        wait_until(lambda: presented() == cert, "the renewed certificate")
        assert coordinator.call("GET", "/v1/contact")["pin"] not in ("", coordinator.pin)
        lasting.request("GET", "/healthz")
        assert lasting.getresponse().status == 200


def test_a_certificate_that_an_issuer_renews_is_not_pinned(processes, certificate):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=leaf"
    issuer = ["-CA", certificate[0], "-CAkey", certificate[1]]
    processes.run([*request.split(), *issuer, "-out", "leaf.pem", "-keyout", "leaf.key"])
    coordinator = Coordinator(processes, "--tls-cert", "leaf.pem", "--tls-key", "leaf.key")
    assert coordinator.call("GET", "/v1/contact")["pin"] == coordinator.pin == ""


def test_tls_files_that_cannot_work_are_named(rumor, certificate):
    cert, key = certificate
    serve = ("serve", "--listen", "127.0.0.1:0", "--tls-cert")
    assert "both" in rumor(*serve, cert, expect=2).stderr
    assert "not both" in rumor(*serve, cert, "--tls-key", key, "--plain-http", expect=2).stderr
    assert f"{key} and {cert} are not" in rumor(*serve, key, "--tls-key", cert, expect=2).stderr


def test_both_schemes_share_the_limits_of_one_port(processes, certificate):
    flags = ["--tls-cert", certificate[0], "--tls-key", certificate[1], "--max-connections", 1]
    coordinator = Coordinator(processes, *flags)
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(connect(coordinator)) for _ in range(40)]
        for caller in callers:
            caller.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert sorted(caller.recv(12)[-3:] for caller in callers) == [b"200"] + [b"503"] * 39
        assert coordinator.request("GET", "/healthz").status == 503
    wait_until(lambda: coordinator.request("GET", "/healthz").status == 200, "room")


def test_a_body_is_taken_up_to_its_limit(coordinator):
    def padded(size):
        return b'{"name": "a", "workers": 1}'.ljust(size)

    assert coordinator.request("POST", "/v1/plans", padded(BODY_LIMIT)).status == 200
    too_large = padded(BODY_LIMIT + 1)
    for body, headers in [
        (too_large, {}),
        (gzip.compress(too_large), {"Content-Encoding": "gzip"}),
    ]:
        reply = coordinator.request("POST", "/v1/plans", body, headers)
        assert (reply.status, "16 MiB" in reply.json["message"]) == (429, True)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", coordinator.port)) as chunked:
        chunked.request("POST", "/v1/plans", iter([too_large]))
        assert chunked.getresponse().status == 429
    with connect(coordinator) as unsent:
        unsent.sendall(
            b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
        )
        assert unsent.recv(100).startswith(b"HTTP/1.1 429")


def test_jobs_are_limited(processes):
    coordinator = Coordinator(processes, "--max-jobs", 1)
    coordinator.create({"name": "a", "workers": 1})
    reply = coordinator.request("POST", "/v1/jobs", {"name": "b", "workers": 1})
    assert (reply.status, "--max-jobs" in reply.json["message"]) == (429, True)
    coordinator.call("DELETE", "/v1/jobs/a")
    coordinator.create({"name": "b", "workers": 1})


def test_an_idle_connection_is_closed(processes):
    with connect(Coordinator(processes, "--idle-seconds", 1)) as idle:
        assert idle.recv(1) == b""


def test_a_connection_past_the_limit_is_told_so(processes):
    limited = ["bash", "-c", 'ulimit -n 128 && exec "$@"', "-"]
    process = processes.start([*limited, RUMOR, "serve", "--listen", "127.0.0.1:0"])
    port = int(process.wait_for_log(r"listening on \S+:(\d+)\n")[1])

    def ask(stack):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
        stack.enter_context(contextlib.closing(connection)).request("GET", "/healthz")
        return connection.getresponse().read()

    with contextlib.ExitStack() as stack:
        assert {ask(stack) for _ in range(64)} == {b"ok\n"}
        assert b"limit of 64 connections" in ask(stack)
    with contextlib.ExitStack() as stack:
        wait_until(lambda: ask(stack) == b"ok\n", "room for a connection")
