"""Jobs on a real API server and job controller, launched under the chart's role."""

import json
import sys

import pytest
from control_plane import ApiError
from kubelet import IMAGE

from support.cluster import Coordinator
from support.processes import BUILD, wait_until

KINDS = ("jobs", "secrets", "configmaps", "services", "pods")


def pods_job(name="pods", workers=1, **pod):
    pod = {"image": IMAGE, "command": ["sleep", "600"], **pod}
    return {"name": name, "workers": workers, "device": "cpu", "launch": {"kubernetes": pod}}


@pytest.fixture
def gate(tmp_path):
    """The workers of `training_job` go on until this file exists."""
    return tmp_path / "gate"


@pytest.fixture
def training_job(gate):
    command = [str(BUILD / "tests/system/paced_loop"), str(gate)]
    return lambda workers, **pod: pods_job("train", workers, command=command, **pod)


def events(coordinator, name, kind, words=""):
    return [e["message"] for e in coordinator.events(name, kind) if words in e["message"]]


def wait_for_event(coordinator, name, kind, words=""):
    return wait_until(lambda: events(coordinator, name, kind, words), f"{kind} event '{words}'")


def wait_for_objects(namespace, other_than=()):
    """The name of the one Job and its Secret."""

    def find():
        jobs = namespace.names("jobs")
        return len(jobs) == 1 and jobs == namespace.names("secrets") and jobs[0]

    return wait_until(lambda: (name := find()) not in other_than and name, "a Job and its Secret")


def wait_for_nothing(namespace):
    def is_empty():
        return not any(namespace.names(kind) for kind in KINDS)

    wait_until(is_empty, "the job's objects to go")


def test_a_job_trains_heals_resizes_and_is_cleaned_up(
    launcher, namespace, kubelet, training_job, gate
):
    launcher.create(training_job(3))
    launcher.wait_for_step("train", 2, active=3)
    [job] = namespace.list("jobs")
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert {"name": "RUMOR_PIN", "value": launcher.pin} in container["env"]

    [(victim, process)] = kubelet.started(1)
    process.kill()
    wait_for_event(launcher, "train", "pod-failed", f"pod {victim} failed with status 137")
    wait_for_event(launcher, "train", "heal")
    launcher.wait_for_step("train", 2, active=3)
    assert [len(kubelet.started(index)) for index in range(3)] == [1, 2, 1]
    assert launcher.workers("train")[1]["pid"] in kubelet.started(1)[1][1].family()

    for workers in (4, 2, 3):
        launcher.patch("train", workers=workers)
        launcher.wait_for_step("train", 2, active=workers)

    launcher.restart()
    step = launcher.wait_for_step("train", 2, active=3)["progress"]["step"]
    launcher.wait_for_step("train", step + 5, active=3)
    assert [j["metadata"]["uid"] for j in namespace.list("jobs")] == [job["metadata"]["uid"]]

    gate.touch()
    assert launcher.wait_for_state("train", "succeeded", 180)["result"]["steps"] == 3000
    wait_for_nothing(namespace)
    assert [process.returncode for _, process in kubelet.started(0)] == [0]
    wait_for_event(launcher, "train", "launch", "removed")
    assert not events(launcher, "train", "launch-error")


def test_a_pod_runs_one_worker_for_each_gpu(launcher, namespace, kubelet, small_job, tmp_path):
    volumes = [{"claim": "runs", "path": str(tmp_path)}]
    launch = {"kubernetes": {"image": IMAGE, "gpus": 2, "volumes": volumes}}
    job = launcher.create(small_job(workers=4, device="cpu", launch=launch))
    assert job["spec"]["sync"]["group"]["size"] == 2
    assert launcher.wait_for_state("small", "succeeded")["result"]["accuracy"] > 0.9
    wait_for_nothing(namespace)
    [(_, second)] = kubelet.started(1)
    assert "rank 2 of 4" in second.stderr and "rank 3 of 4" in second.stderr
    assert second.returncode == 0


def test_a_script_may_go_on_after_the_job_has_succeeded(launcher, namespace, kubelet, tmp_path):
    # Longer than the launcher takes to notice.
    script = f"{BUILD}/tests/system/paced_loop && sleep 5 && touch saved"
    launcher.create(pods_job(command=["sh", "-c", script]))
    launcher.wait_for_state("pods", "succeeded")
    wait_for_nothing(namespace)
    assert (tmp_path / "saved").exists()


def test_an_eviction_uses_no_retry_and_a_failure_does(launcher, namespace, kubelet):
    launcher.create(pods_job(retries=0))
    [(first, _)] = wait_until(lambda: kubelet.started(0), "a pod")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first}}
    namespace.call("POST", f"pods/{first}/eviction", eviction)
    [(second, process)] = wait_until(lambda: kubelet.started(0)[1:], "a replacement")
    assert events(launcher, "pods", "pod-evicted", first)

    process.kill()
    assert "all of its pods have ended" in launcher.wait_for_state("pods", "failed")["reason"]
    assert events(launcher, "pods", "pod-failed", "index 0 have used up their retries")
    assert second in namespace.names("pods")
    launcher.call("DELETE", "/v1/jobs/pods")
    wait_for_nothing(namespace)


def test_a_failed_job_starts_no_more_pods(launcher, namespace, kubelet, small_job, tmp_path):
    job = small_job(workers=1, device="cpu", output="", launch={"kubernetes": {"image": IMAGE}})
    job["data"]["train"]["y"] = str(tmp_path / "missing.npy")
    launcher.create(job)
    assert "missing.npy" in launcher.wait_for_state("small", "failed")["reason"]
    wait_for_event(launcher, "small", "launch", "suspended")
    assert namespace.list("jobs")[0]["spec"]["suspend"]
    assert kubelet.started(0)[0][0] in namespace.names("pods")


def test_cancelling_removes_everything(launcher, namespace, kubelet):
    launcher.create(pods_job("n" * 63, workers=11))
    [(_, process)] = wait_until(lambda: kubelet.started(10), "a pod")
    launcher.call("POST", f"/v1/jobs/{'n' * 63}:cancel")
    wait_for_nothing(namespace)
    assert process.returncode is not None


def test_text_reaches_the_pod_as_written(launcher, kubelet):
    text = '$(RUMOR_TOKEN) $$ $ "a": \\ \n- {{ é }} $(X'
    show = "import json, os, sys; print(json.dumps([sys.argv[1], os.environ['TEXT']]))"
    launcher.create(pods_job(command=[sys.executable, "-c", show, text], env={"TEXT": text}))
    [(_, process)] = wait_until(lambda: kubelet.started(0), "a pod")
    assert process.wait() == 0
    assert json.loads(process.stdout) == [text, text]


def test_restarted_and_added_pods_get_torchruns_variables(launcher, kubelet):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"]
    script = f"echo {' '.join(f'${name}' for name in names)}; exec sleep 600"

    def told(index, attempt):
        pods = wait_until(lambda: kubelet.started(index)[attempt:], "a pod")
        return wait_until(lambda: pods[0][1].stdout, "its variables")

    launcher.create(pods_job(workers=2, command=["sh", "-c", script]))
    assert [told(0, 0), told(1, 0)] == ["0 0 2 2 0\n", "1 0 2 2 0\n"]
    launcher.patch("pods", workers=3)
    assert told(2, 0) == "2 0 3 3 0\n"
    kubelet.started(1)[0][1].kill()
    assert told(1, 1) == "1 0 3 3 1\n"


def test_pods_that_cannot_run_are_events_once(launcher, kubelet):
    launcher.create(pods_job("image", workers=3, image="nowhere:1"))
    wait_for_event(launcher, "image", "pod-waiting", "cannot pull its image (ErrImagePull)")
    launcher.create(pods_job("node", workers=3, nodeSelector={"pool": "none"}))
    wait_for_event(launcher, "node", "pod-waiting", "cannot be scheduled (Unschedulable): 0/1")
    assert len(events(launcher, "image", "pod-waiting")) == 1


def test_an_invalid_job_fails_with_the_servers_words(launcher, namespace):
    launcher.create(pods_job(tolerations=[{"key": "spot", "effect": "Sometimes"}]))
    assert 'Unsupported value: "Sometimes"' in launcher.wait_for_state("pods", "failed")["reason"]
    assert events(launcher, "pods", "launch-error", "(422)")
    wait_for_nothing(namespace)


def test_a_refused_pod_is_an_event(launcher, namespace):
    launcher.create(pods_job(podSecurity="baseline"))
    [event] = wait_for_event(launcher, "pods", "launch-error", "violates PodSecurity")
    assert "`podSecurity: restricted`" in event
    assert "violates PodSecurity" in launcher.job("pods")["reason"]


def test_an_image_keeps_its_user_where_the_namespace_admits_that(launcher, namespace):
    def pod_of(name, **asked):
        launcher.create(pods_job(name, volumes=[{"claim": "runs", "path": "/runs"}], **asked))
        [pod] = wait_until(lambda: namespace.list(f"pods?labelSelector=rumor/job={name}"), "a pod")
        assert not events(launcher, name, "launch-error")
        return pod["spec"]

    context = pod_of("given")["securityContext"]
    assert (context["runAsUser"], context["fsGroup"]) == (65532, 65532)
    wait_for_event(launcher, "given", "launch", "as user 65532")
    assert pod_of("named", runAsUser=1000)["securityContext"]["runAsUser"] == 1000

    namespace.enforce("baseline")
    pod = pod_of("own")
    assert pod["securityContext"] == {}
    assert "securityContext" not in pod["containers"][0]
    assert "HOME" not in [entry["name"] for entry in pod["containers"][0]["env"]]
    assert pod_of("asked", podSecurity="restricted")["securityContext"]["runAsNonRoot"]


def test_a_pod_gets_what_was_allowed_once_its_volumes_mount(
    launcher, namespace, kubelet, plane, rumor
):
    namespace.call("POST", "serviceaccounts", {"metadata": {"name": "trainer"}})
    runtime = {"metadata": {"name": namespace.name}, "handler": "runc"}
    plane.request("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    note = {"example.com/note": '$(RUMOR_TOKEN) "}\n- {{ é }}'}
    asked = {
        "command": ["sh", "-c", "echo $HF_TOKEN $token $USER; exec sleep 600"],
        "serviceAccount": "trainer",
        "runtimeClass": namespace.name,
        "labels": {"team": "vision"},
        "annotations": note,
        "imagePullSecrets": ["registry"],
        "volumes": [{"claim": "data", "path": "/data", "readOnly": True}],
        "secrets": [
            {"name": "hub", "key": "token", "env": "HF_TOKEN"},
            {"name": "hub"},
            {"name": "hub", "path": "/etc/hub"},
        ],
        "stopSeconds": 7,
    }
    launcher.create(pods_job(workers=2, **asked))
    words = 'cannot mount a volume (FailedMount): MountVolume.SetUp failed: secret "hub" not found'
    wait_for_event(launcher, "pods", "pod-waiting", words)
    status = rumor("status", "pods", "--coordinator", launcher.url, env=launcher.env)
    assert words in status.stdout

    namespace.call("POST", "secrets", {"metadata": {"name": "hub"}, "stringData": {"token": "abc"}})
    [(name, process)] = wait_until(lambda: kubelet.started(0), "a pod")
    assert wait_until(lambda: process.stdout, "its variables") == "abc abc rumor\n"
    launcher.wait_for("pods", lambda job: "mount" not in job["reason"], "the holdup to pass")
    assert len(events(launcher, "pods", "pod-waiting")) == 1
    pod = namespace.call("GET", f"pods/{name}")
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert note.items() <= pod["metadata"]["annotations"].items()
    assert pod["spec"]["serviceAccountName"] == "trainer"
    assert pod["spec"]["runtimeClassName"] == namespace.name
    assert pod["spec"]["terminationGracePeriodSeconds"] == 7


def test_a_stored_job_gets_no_more_than_is_allowed_now(launcher, namespace, processes):
    launcher.process.kill()
    offline = Coordinator(processes, db=launcher.db)
    offline.create(pods_job(secrets=[{"name": "rumor"}]))
    offline.process.kill()
    launcher.start()
    wait_for_event(launcher, "pods", "launch-error", "does not allow 'rumor'")
    assert not namespace.names("jobs")


def test_a_refusal_is_an_event_until_the_token_is_renewed(launcher, namespace):
    (launcher.account / "token").write_text("expired")
    launcher.create(pods_job())
    wait_for_event(launcher, "pods", "launch-error", "(401)")
    namespace.write_account(launcher.account)
    wait_for_objects(namespace)


def test_a_crash_between_two_steps_leaves_no_orphan_or_duplicate(launcher, namespace, processes):
    launcher.create(pods_job())
    launcher.restart()
    first = wait_for_objects(namespace)

    # As after a crash between the Job and its Secret.
    launcher.process.kill()
    namespace.call("DELETE", f"secrets/{first}")
    launcher.start()
    assert wait_for_objects(namespace) == first

    # As after a crash between a commit and what it asks of Kubernetes.
    launcher.process.kill()
    offline = Coordinator(processes, db=launcher.db)
    offline.call("DELETE", "/v1/jobs/pods")
    token = offline.create(pods_job())["token"]
    offline.process.kill()
    launcher.start()
    second = wait_for_objects(namespace, other_than=[first])
    assert namespace.secret(second, "token") == token


def test_another_coordinators_manifest_is_accepted_and_left_alone(
    launcher, namespace, processes, rumor
):
    other = Coordinator(processes)
    pod = {
        "gpus": 1,
        "volumes": [{"claim": "data", "path": "/data"}, {"claim": "data", "path": "/runs"}],
        "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi"}},
        "tolerations": [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}],
        "fsGroup": 65532,
    }
    other.create(pods_job(**pod))
    for item in json.loads(rumor("manifest", "pods", "--coordinator", other.url).stdout)["items"]:
        namespace.call("POST", f"{item['kind'].lower()}s?fieldValidation=Strict", item)
    theirs = wait_for_objects(namespace)
    wait_until(lambda: namespace.names("pods"), "its pod to be admitted")

    launcher.create(pods_job(resources={"limits": {"cpu": "2"}}))
    wait_for_event(launcher, "pods", "launch", "created")
    launcher.call("DELETE", "/v1/jobs/pods")
    assert wait_for_objects(namespace) == theirs


def test_a_job_removed_by_hand_comes_back(launcher, namespace, kubelet):
    launcher.create(pods_job())
    wait_until(lambda: kubelet.started(0), "a pod")
    namespace.call("DELETE", f"jobs/{wait_for_objects(namespace)}?propagationPolicy=Background")
    wait_until(lambda: kubelet.started(0)[1:], "a pod of the new Job")
    with pytest.raises(ApiError, match="404"):
        wait_until(lambda: not namespace.call("GET", f"pods/{kubelet.started(0)[0][0]}"), "its end")


def test_changes_during_an_outage_are_made_up_for(
    launcher, namespace, kubelet, plane, training_job
):
    launcher.create(training_job(3))
    launcher.create(pods_job("gone"))
    launcher.wait_for_step("train", 2, active=3)
    wait_for_event(launcher, "gone", "launch", "created")

    plane.api_server.kill()
    try:
        launcher.call("DELETE", "/v1/jobs/gone")
        launcher.patch("train", workers=2)
        # Kubernetes will count this pod as complete, and yet it must run again.
        assert kubelet.started(2)[0][1].wait() == 0
        launcher.patch("train", workers=3)
        wait_for_event(launcher, "train", "launch-error", f"cannot reach Kubernetes at {plane.url}")
        launcher.process.kill()
    finally:
        plane.start_api_server()
    wait_until(
        lambda: any(j["status"].get("completedIndexes") == "2" for j in namespace.list("jobs")),
        "the pod to be counted",
        180,
    )
    launcher.start()
    launcher.wait_for_step("train", 2, active=3, timeout=120)
    assert wait_for_objects(namespace).startswith("train-")
    assert len(kubelet.started(1)) == 1
