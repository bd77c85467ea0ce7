"""The Helm chart, as Helm and a real API server judge it."""

import json

import pytest
import yaml
from control_plane import CHART

from support.processes import RUMOR

EVERYTHING = [
    "--set=launch.enabled=true,tls.existingSecret=tls,token.existingSecret=123",
    "--set=storage.className=fast,nodeSelector.pool=system,extraArgs={--verbose}",
    "--set=tolerations[0].operator=Exists,image.pullSecrets[0].name=registry",
    "--set=launch.allow.secret={hub,7},launch.allow.label={example.com/*}",
]
COLLECTIONS = {
    "StatefulSet": "apis/apps/v1",
    "Role": "apis/rbac.authorization.k8s.io/v1",
    "RoleBinding": "apis/rbac.authorization.k8s.io/v1",
}


def render(namespace, *values):
    return {item["kind"]: item for item in yaml.safe_load_all(namespace.helm("template", *values))}


@pytest.mark.parametrize("values", [[], EVERYTHING], ids=["defaults", "everything"])
def test_it_passes_lint_and_a_server_side_dry_run(plane, namespace, values):
    assert "0 chart(s) failed" in plane.helm("lint", "--strict", CHART, *values)
    namespace.helm("install", "--dry-run=server", *values)
    for kind, item in render(namespace, *values).items():
        path = f"/{COLLECTIONS.get(kind, 'api/v1')}/namespaces/{namespace.name}/{kind.lower()}s"
        reply = plane.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", item)
        assert json.loads(reply)["kind"] == kind


@pytest.mark.parametrize("values", [[], EVERYTHING], ids=["defaults", "everything"])
def test_its_pod_meets_the_restricted_standard(namespace, values):
    spec = render(namespace, *values)["StatefulSet"]["spec"]["template"]["spec"]
    spec["serviceAccountName"] = "default"
    spec["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": "data"}})
    pod = namespace.call("POST", "pods?dryRun=All", {"metadata": {"name": "p"}, "spec": spec})
    assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_rumor_knows_its_flags(processes, namespace):
    pod = render(namespace, *EVERYTHING)["StatefulSet"]["spec"]["template"]["spec"]
    container = pod["containers"][0]
    assert f"--advertise=https://rumor.{namespace.name}.svc:7460" in container["args"]
    assert "--kubernetes-allow=label=example.com/*,secret=hub,secret=7" in container["args"]
    usage = processes.run([RUMOR, *container["command"][1:], "--help"]).stdout
    assert all(f"{word.split('=')[0]} " in usage for word in container["args"])


def test_it_listens_on_both_kinds_of_address(namespace):
    objects = render(namespace)
    [container] = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert "--listen=[::]:7460" in container["args"]
    assert objects["Service"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"


@pytest.mark.parametrize("plain", [False, True])
def test_it_serves_https_unless_told_not_to(namespace, plain):
    scheme = "http" if plain else "https"
    objects = render(namespace, *["--set=tls.plainHttp=true"] * plain)
    [container] = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert ("--plain-http" in container["args"]) == plain
    assert f"--advertise={scheme}://rumor.{namespace.name}.svc:7460" in container["args"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    assert {probe["httpGet"]["scheme"] for probe in probes} == {scheme.upper()}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("advertise=http://rumor.test", "tls.plainHttp=true"),
        ("tls.plainHttp=true,tls.existingSecret=tls", "not both"),
    ],
)
def test_values_that_contradict_each_other_are_refused(namespace, values, words):
    with pytest.raises(AssertionError, match=words):
        render(namespace, f"--set={values}")


@pytest.mark.parametrize("grant", ["secret={123}", "secret={tls}", "serviceAccount={rumor}"])
def test_it_gives_jobs_nothing_of_the_coordinators_own(namespace, grant):
    with pytest.raises(AssertionError, match="is the coordinator's own"):
        render(namespace, *EVERYTHING, f"--set=launch.allow.{grant}")


def test_it_has_no_rights_until_launching_is_turned_on(namespace):
    objects = render(namespace)
    assert "Role" not in objects
    assert not objects["ServiceAccount"]["automountServiceAccountToken"]
    assert "--kubernetes" not in json.dumps(objects["StatefulSet"])


def test_an_upgrade_keeps_the_token(namespace):
    namespace.helm("install")
    token = namespace.secret("rumor", "token")
    namespace.helm("upgrade", "--set", "launch.enabled=true")
    assert len(token) == 48
    assert namespace.secret("rumor", "token") == token
