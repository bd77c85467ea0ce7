"""What launching does without a Kubernetes cluster. The rest is in tests/k8s."""

import json
import re
import signal
import socket

import pytest

from support.cluster import Coordinator, pod_env
from support.processes import RUMOR, wait_until


def join_words(workers, restarts):
    return f"rumor join --pod --workers {workers} --max-restarts {restarts} --".split()


def pods_job(name="pods", workers=4, **pod):
    pod = {"image": "trainer:1", "command": ["train"], **pod}
    return {"name": name, "workers": workers, "launch": {"kubernetes": pod}}


def objects(coordinator, name="pods"):
    """The Secret, the Job and the spec of its pods."""
    secret, _, _, job = coordinator.call("GET", f"/v1/jobs/{name}/manifest")["items"]
    return secret, job, job["spec"]["template"]["spec"]


def test_a_manifest_is_an_indexed_job_and_its_token(processes, rumor, small_job):
    coordinator = Coordinator(processes, "--advertise", "https://rumor.test:7460")
    created = coordinator.create(
        small_job("pods", 4, output="", launch={"kubernetes": {"image": "rumor"}})
    )
    secret, job, pod = objects(coordinator)
    printed = rumor("manifest", "pods", "--coordinator", coordinator.url).stdout
    assert json.loads(printed) == coordinator.call("GET", "/v1/jobs/pods/manifest")
    kinds = [item["kind"] for item in json.loads(printed)["items"]]
    assert kinds == ["Secret", "ConfigMap", "Service", "Job"]
    assert pod["terminationGracePeriodSeconds"] == 600

    assert secret["stringData"] == {"token": created["token"]}
    assert created["token"] not in json.dumps(job)
    assert job["spec"]["completionMode"] == "Indexed"
    assert [job["spec"][k] for k in ("completions", "parallelism")] == [4, 4]
    assert job["spec"]["backoffLimitPerIndex"] == 6
    [container] = pod["containers"]
    assert container["command"] == [*join_words(1, 3), "rumor-worker"]
    token = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": "token"}}
    assert container["env"][:3] == [
        {"name": "RUMOR_COORDINATOR", "value": "https://rumor.test:7460"},
        {"name": "RUMOR_JOB", "value": "pods"},
        {"name": "RUMOR_TOKEN", "valueFrom": token},
    ]


def test_a_pod_has_what_the_job_asks_for(coordinator):
    toleration = {"key": "spot", "operator": "Exists", "value": "", "effect": "NoSchedule"}
    asked = {
        "gpus": 2,
        "command": ["train", "$(HOME)", '"}'],
        "env": {"PRICE": "$5"},
        "volumes": [{"claim": "data", "path": "/in"}, {"claim": "data", "path": "/out"}],
        "resources": {"requests": {"cpu": "8"}, "limits": {"memory": "64Gi"}},
        "nodeSelector": {"node_pool": "gpu"},
        "tolerations": [toleration],
        "retries": 0,
        "stopSeconds": 45,
        "fsGroup": 100,
    }
    coordinator.create(pods_job(**asked))
    coordinator.patch("pods", workers=6)
    _, job, pod = objects(coordinator)
    [container] = pod["containers"]
    assert (job["spec"]["completions"], job["spec"]["backoffLimitPerIndex"]) == (3, 0)
    assert container["command"] == [*join_words(2, 0), "train", "$$(HOME)", '"}']
    assert container["env"][-1] == {"name": "PRICE", "value": "$$5"}
    assert container["resources"] == {
        "requests": {"cpu": "8"},
        "limits": {"memory": "64Gi", "nvidia.com/gpu": "2"},
    }
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    claim = {"persistentVolumeClaim": {"claimName": "data"}}
    assert len(volumes) == 3
    assert {m["mountPath"]: volumes[m["name"]] for m in container["volumeMounts"]} == {
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        "/run/rumor/home": {"emptyDir": {}},
        "/in": claim,
        "/out": claim,
    }
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"node_pool": "gpu"}, [toleration])
    assert pod["terminationGracePeriodSeconds"] == 45
    assert pod["securityContext"]["fsGroup"] == 100
    assert coordinator.request("PATCH", "/v1/jobs/pods", {"workers": 5}).status == 400


def test_a_manifest_is_restricted_unless_the_job_says_otherwise(coordinator):
    data = {"claim": "data", "path": "/data"}
    restricted = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    given = restricted | {"runAsUser": 65532, "runAsGroup": 65532}
    named = {"runAsUser": 1000, "runAsGroup": 50}

    def group(number):
        return {"fsGroup": number, "fsGroupChangePolicy": "OnRootMismatch"}

    cases = [
        ({}, given, "/run/rumor/home"),
        ({"env": {"HOME": "/data"}, "volumes": [data]}, given | group(65532), "/data"),
        ({"volumes": [data], "fsGroup": 0}, given, "/run/rumor/home"),
        ({"volumes": [data | {"readOnly": True}]}, given, "/run/rumor/home"),
        (named | {"volumes": [data]}, restricted | named | group(50), None),
        ({"podSecurity": "baseline", "volumes": [data]}, {}, None),
        ({"podSecurity": "baseline", "runAsUser": 0, "volumes": [data]}, {"runAsUser": 0}, None),
    ]
    for number, (asked, context, home) in enumerate(cases):
        coordinator.create(pods_job(f"job{number}", **asked))
        pod = objects(coordinator, f"job{number}")[2]
        [container] = pod["containers"]
        assert pod["securityContext"] == context, asked
        homes = [entry["value"] for entry in container["env"] if entry["name"] == "HOME"]
        assert homes == ([home] if home else [])
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        assert container.get("securityContext") == (None if "podSecurity" in asked else confined)
        assert pod["automountServiceAccountToken"] is False


GRANTED = {
    "serviceAccount": "trainer",
    "runtimeClass": "nvidia",
    "labels": {"team": "vision"},
    "annotations": {"example.com/note": '$(RUMOR_TOKEN) "}\n{{ é }}'},
    "secrets": [
        {"name": "hub", "key": "token", "env": "HF_TOKEN"},
        {"name": "hub"},
        {"name": "hub", "path": "/etc/hub"},
    ],
    "imagePullSecrets": ["registry"],
}


def test_a_pod_has_its_account_metadata_and_secrets(coordinator):
    coordinator.create(pods_job(**GRANTED))
    _, job, pod = objects(coordinator)
    [container] = pod["containers"]
    for about in (job["metadata"], job["spec"]["template"]["metadata"]):
        assert (about["labels"]["team"], about["labels"]["rumor/job"]) == ("vision", "pods")
        assert about["annotations"] == GRANTED["annotations"]
    assert (pod["serviceAccountName"], pod["runtimeClassName"]) == ("trainer", "nvidia")
    assert "automountServiceAccountToken" not in pod
    assert pod["imagePullSecrets"] == [{"name": "registry"}]
    source = {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert {"name": "HF_TOKEN", "valueFrom": source} in container["env"]
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]
    mount = container["volumeMounts"][-1]
    assert (mount["mountPath"], mount["readOnly"]) == ("/etc/hub", True)
    assert {"name": mount["name"], "secret": {"secretName": "hub"}} in pod["volumes"]


def test_master_addr_names_the_first_pod_and_the_size_follows_a_resize(coordinator):
    coordinator.create(pods_job("7up", gpus=2, env={"MASTER_PORT": "1234"}))
    coordinator.patch("7up", workers=6)
    _, size, service, job = coordinator.call("GET", "/v1/jobs/7up/manifest")["items"]
    pod = job["spec"]["template"]["spec"]
    env = pod["containers"][0]["env"]
    variables = {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in env}
    assert len(variables) == len(env)
    assert variables["MASTER_PORT"] == "1234"
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert (service["metadata"]["name"], service["spec"]["clusterIP"]) == (pod["subdomain"], "None")
    source = {"name": size["metadata"]["name"], "key": "workers"}
    assert variables["WORLD_SIZE"] == {"configMapKeyRef": source}
    assert size["data"] == {"workers": "6", "pods": "3"}


def test_an_output_must_be_on_a_volume(coordinator):
    cases = [
        ("/runs", ["/runs"], True),
        ("/runs/a/", ["/data", "/runs/"], True),
        ("//runs/./a/../b", ["/x/../runs"], True),
        ("/../runs/..a", ["/runs"], True),
        ("/dev/shm/a/b", ["/dev/shm/a"], True),
        ("/runs/a", [], False),
        ("/runs-x/a", ["/runs"], False),
        ("/runs/../tmp", ["/runs"], False),
        ("/runs/a/../..", ["/runs"], False),
        ("/runs", ["/runs/a"], False),
        ("/dev/shm/a", ["/dev"], False),
    ]
    for output, paths, is_kept in cases:
        job = pods_job(volumes=[{"claim": "runs", "path": path} for path in paths])
        reply = coordinator.request("POST", "/v1/plans", job | {"output": output})
        assert reply.status == (200 if is_kept else 400), output
        assert is_kept or reply.json["message"].startswith(f"output: {output} is on no volume")


def test_names_outlast_a_restart_but_not_a_deletion(coordinator):
    name = "n" * 63
    coordinator.create(pods_job(name))
    first = objects(coordinator, name)[1]["metadata"]
    assert re.fullmatch(r"[a-z0-9-]{1,63}", f"{first['name']}-65535")
    coordinator.restart()
    assert objects(coordinator, name)[1]["metadata"] == first

    coordinator.call("DELETE", f"/v1/jobs/{name}")
    coordinator.create(pods_job(name))
    second = objects(coordinator, name)[1]["metadata"]
    assert second["name"] != first["name"]
    assert second["labels"]["rumor/coordinator"] == first["labels"]["rumor/coordinator"]


def test_a_coordinator_that_does_not_launch_says_so(coordinator, rumor, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(pods_job()))
    assert "rumor manifest" in rumor("submit", "job.json", "--coordinator", coordinator.url).stdout
    assert "without --kubernetes" in coordinator.job("pods")["reason"]
    assert any("without --kubernetes" in event["message"] for event in coordinator.events("pods"))


def test_only_the_admin_gets_a_manifest_and_only_of_a_launch(processes):
    coordinator = Coordinator(processes, token="admin")
    token = coordinator.create({"name": "bare", "workers": 1})["token"]
    path = "/v1/jobs/bare/manifest"
    assert "has no `launch.kubernetes`" in coordinator.request("GET", path).json["message"]
    assert (
        coordinator.request("GET", path, None, {"Authorization": f"Bearer {token}"}).status == 403
    )


@pytest.fixture
def silent_server(tmp_path):
    """The flags for an API server that accepts connections and never answers, and its socket."""
    for name in ("token", "namespace", "ca.crt"):
        (tmp_path / name).write_text("test\r\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        yield ["--kubernetes", url, "--kubernetes-account", tmp_path], listener


def test_launching_is_refused_when_it_is_set_up_wrongly(rumor, silent_server, tmp_path):
    flags, _ = silent_server
    serve = ["serve", "--listen", "127.0.0.1:0"]
    assert "needs --advertise" in rumor(*serve, *flags, expect=2).stderr
    assert "--advertise: 'ftp://x'" in rumor(*serve, "--advertise=ftp://x", expect=2).stderr
    serve += ["--advertise", "https://rumor.test"]
    for grant, words in [
        ("secret=*", "one whole name"),
        ("serviceAccount=a*", "one whole name"),
        ("label=a*b", "its start and then *"),
        ("label=a,secrets=b", "did you mean 'secret'?"),
        ("secret=", "is not like secret=NAME"),
    ]:
        assert words in rumor(*serve, *flags, "--kubernetes-allow", grant, expect=2).stderr
    plain = [str(word).replace("https", "http") for word in flags]
    assert "must be like https://" in rumor(*serve, *plain, expect=2).stderr
    (tmp_path / "token").unlink()
    assert f"{tmp_path}/token" in rumor(*serve, *flags, expect=1).stderr


def test_a_launched_job_gets_only_what_the_operator_allows(processes, silent_server):
    flags = [*silent_server[0], "--advertise", "https://rumor.test"]
    strict = Coordinator(processes, *flags)
    for field, value in GRANTED.items():
        reply = strict.request("POST", "/v1/jobs", pods_job(**{field: value}))
        assert reply.status == 400
        assert reply.json["message"].startswith(f"launch.kubernetes.{field}: this coordinator does")

    grants = "secret=hub,imagePullSecret=registry,serviceAccount=trainer,runtimeClass=*"
    grants += ",label=team,annotation=example.com/*"
    coordinator = Coordinator(processes, *flags, "--kubernetes-allow", grants)
    coordinator.create(pods_job(**GRANTED))
    others_token = objects(coordinator)[0]["metadata"]["name"]
    refused = [{"secrets": [{"name": name}]} for name in (others_token, "registry", "hu", "hubs")]
    refused += [{"labels": {"example.com/note": ""}}, {"annotations": {"example.org/note": ""}}]
    for asked in refused:
        reply = coordinator.request("POST", "/v1/jobs", pods_job("more", **asked))
        assert "does not allow" in reply.json["message"], asked


def test_a_silent_api_server_holds_nothing_up(processes, silent_server, tmp_path):
    flags, listener = silent_server
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out ca.crt"
    processes.run(request.split())
    coordinator = Coordinator(processes, *flags, "--advertise", "https://rumor.test")
    listener.settimeout(60)
    with listener.accept()[0]:
        assert coordinator.create(pods_job())["state"] == "pending"
        coordinator.process.signal(signal.SIGTERM)
        # Sooner than the request would time out.
        assert coordinator.process.wait(10) == 0


def pod_command(script):
    return [RUMOR, "join", "--pod", "--max-restarts", 0, "--workers", 3, "--", "sh", "-c", script]


def test_a_pods_workers_get_their_ranks(processes):
    script = "echo $RUMOR_RANK $LOCAL_RANK $RUMOR_LOCAL_WORKERS"
    script += " $RANK $ROLE_RANK $GROUP_RANK $LOCAL_WORLD_SIZE $WORLD_SIZE $TORCHELASTIC_RUN_ID"
    env = {"RANK": 2, "LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 12, "TORCHELASTIC_RUN_ID": "job"}
    lines = processes.run(pod_command(script), env=pod_env(processes, 2) | env).stdout.splitlines()
    assert sorted(lines) == [f"{r} {r - 6} 3 {r} {r} 2 3 12 job" for r in (6, 7, 8)]
    assert "JOB_COMPLETION_INDEX" in processes.run(pod_command(script), expect=2).stderr


def test_one_workers_failure_ends_its_pod(processes):
    script = 'test "$LOCAL_RANK" = 1 && exit 7; exec sleep 600'
    pod = processes.run(pod_command(script), env=pod_env(processes, 2), expect=7)
    assert "rank 7 ended with status 7" in pod.stderr


def test_a_pod_ends_although_its_parent_ignored_sigchld(processes):
    command = ["env", "--ignore-signal=CHLD", *pod_command("exit 7")]
    processes.run(command, env=pod_env(processes, 2), expect=7)


def test_a_pod_passes_sigterm_on(processes):
    script = "trap 'echo left; exit 0' TERM; echo ready; while :; do sleep 1; done"
    pod = processes.start(pod_command(script), env=pod_env(processes, 2))
    wait_until(lambda: pod.stdout.count("ready") == 3, "three workers")
    assert pod.terminate() == 0
    assert pod.stdout.count("left") == 3
