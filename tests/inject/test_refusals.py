"""What cannot work is refused, with its remedy."""

import random

import pytest

from cluster.errors import BadManifest
from cluster.inject.documents import inject_all
from cluster.objects import unshared
from ridealong.injection import defaults
from tests.inject.samples import ASKED, app, inject, inject_bytes, pod_of, workload

BLOCK = {"metadata": {"name": "data"}, "spec": {"volumeMode": "Block"}}
CLAIM = {"persistentVolumeClaim": {"claimName": "disk"}}
BLOCK_CLAIM = BLOCK | {"kind": "PersistentVolumeClaim", "metadata": {"name": "disk"}}
RECREATE = {"strategy": {"type": "Recreate"}}
DEVICE = {"name": "app", "volumeDevices": [{"name": "data"}]}
OWNED = [{"kind": "ReplicaSet", "controller": True}]
BY_NAMESPACE = app(
    mounts=[{"subPathExpr": "$(NS)"}],
    env=[{"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}],
)
UNASKED = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {}}


def on_claim(*mounts):
    return workload(volume=CLAIM, containers=[app(mounts=mounts)])


REFUSED = {
    "Deployment web: Its 2 replicas.*StatefulSet": [
        workload("Deployment", spec=RECREATE | {"replicas": 2})
    ],
    "3 replicas.*Indexed": [workload("CronJob", spec={"parallelism": 3})],
    "2 replicas.*POD_INDEX": [workload(asked={"name": "fixed"}, spec={"replicas": 2})],
    "deadlock.*Recreate": [workload("Deployment", spec={})],
    "each would start empty": [workload("Deployment", asked={"name": "$(POD_NAME)"})],
    "no index": [workload("Pod", asked={"name": "$(POD_INDEX)"})],
    "no fixed name": [workload("Job") | {"metadata": {"generateName": "a-"}}],
    "is not a name": [workload(asked={"name": "../up"})],
    "share the name x with Pod a": [workload("Pod", n, asked={"name": "x"}) for n in "ab"],
    "share the name .*web-0": [workload(), workload("Pod", "web-0")],
    "no volume named 'dta'.*Did you mean data": [workload(asked={"volumes": "dta"})],
    "not its path": [workload(asked={"volumes": "/var/lib/mysql"})],
    "raw block.*storageClassName: ridealong.*volumeMounts": [
        workload(volume=CLAIM, containers=[DEVICE])
    ],
    "Volume data is a raw block": [workload(spec={"volumeClaimTemplates": [BLOCK]})],
    "Claim disk is a raw block": [BLOCK_CLAIM, workload(volume=CLAIM)],
    "type configMap": [workload(volume={"configMap": {"name": "a"}})],
    "is a File": [workload(volume={"hostPath": {"path": "/a", "type": "File"}})],
    "folder of its own": [workload(volume={"hostPath": {"path": "/"}})],
    "read-only": [workload(volume={"persistentVolumeClaim": {"claimName": "a", "readOnly": True}})],
    "share data. Use volumeClaimTemplates": [workload(volume=CLAIM, spec={"replicas": 2})],
    "replicas would share data": [
        workload(volume=CLAIM, spec={"replicas": 2}, containers=[BY_NAMESPACE])
    ],
    "share the claim disk with StatefulSet web": [
        on_claim({"subPath": "a"}),
        workload("Job", volume=CLAIM),
    ],
    "belongs to a ReplicaSet": [
        workload("Pod")
        | {"metadata": {"name": "a", "annotations": ASKED, "ownerReferences": OWNED}}
    ],
    "not in that container's `env`": [on_claim({"subPathExpr": "$(A)"})],
    "no name of its own": [on_claim({"subPath": "a/b"}, {"subPath": "a-b"})],
    "the app uses data": [workload(asked={"state-volume": "data"})],
    "ridealong.dev/secret is not set": [workload(asked={"secret": ""})],
    "ridealong.dev/volumes is not set": [workload(asked={"volumes": ","})],
    "Did you mean ridealong.dev/window": [workload(asked={"windw": "5s"})],
    "ridealong.dev/window: 'soon' is not a duration": [workload(asked={"window": "soon"})],
    "in quotes": [workload(asked={"window": 30})],
    "a folder cannot follow": [workload(asked={"store": "file:///backup"})],
    "not a port": [workload(asked={"port": "70000"})],
    "is above": [workload(asked={"memory-request": "2Gi", "memory-limit": "1Gi"})],
    "uses port 9477": [workload(containers=[app(ports=[{"containerPort": 9477}])])],
    "container named ridealong that": [workload(initContainers=[app("ridealong")])],
    "Move it to spec.template.metadata": [
        workload(spec={}) | {"metadata": {"name": "a", "annotations": {"ridealong.dev/wait": "1s"}}}
    ],
    "DaemonSet web: .* not supported": [workload("DaemonSet")],
    "Nothing here asks": [UNASKED],
    "no workload here": [{"kind": "ConfigMap", "metadata": {"annotations": ASKED}}],
    "`containers` must be a list": [workload(containers={"name": "a"})],
    "`replicas` must be a whole number": [workload(spec={"replicas": "two"})],
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused(message):
    with pytest.raises(BadManifest, match=message):
        inject(*REFUSED[message])


@pytest.mark.parametrize("surge", [0, "0%"])
def test_a_rolling_update_that_stops_the_old_pod_first_is_allowed(surge):
    strategy = {"strategy": {"rollingUpdate": {"maxSurge": surge}}}
    assert "initContainers" in pod_of(inject(workload("Deployment", spec=strategy)))


def test_renaming_an_injected_workload_does_not_start_it_empty():
    renamed = inject(workload("Deployment")) | {"metadata": {"name": "other"}}
    with pytest.raises(BadManifest, match=r"from .*/web to .*/other"):
        inject(renamed)
    assert inject(renamed, name="$(POD_NAMESPACE)/deployment/web")


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no workload"),
        (b"just words", "no workload"),
        (b"a: 1\nb: [\n", "Line 3 is not valid YAML"),
        (b"a: 1\nb: {{ .Values.b }}\n", "Line 2 .* render it first"),
        (b"a: *missing\n", "not defined"),
        (b"a: &a [*a]\n", "not defined"),
        (b"a: \xff\n", "byte 3"),
        (b"a: \x00\n", "not valid YAML"),
        (b"[" * 5000, "nested"),
        (BOMB.encode(), "expands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_manifest_gets_a_clear_error(data, message):
    with pytest.raises(BadManifest, match=message):
        inject_bytes(data)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_value_of_the_wrong_type_anywhere_is_never_a_crash():
    chance, outcomes = random.Random(3), set()
    claims = {"volumeClaimTemplates": [{"metadata": {"name": "data"}}]}
    sound = [
        inject(workload("CronJob", asked={"report": "true"})),
        workload(volume={"hostPath": {"path": "/a"}}, securityContext={"runAsUser": 1}),
        workload(spec=claims, containers=[app(ports=[{"name": "a"}])]),
        on_claim({"subPath": "a"}),
    ]
    for _ in range(4000):
        broken = unshared(chance.choice(sound))
        parent, key = chance.choice(list(places(broken)))
        parent[key] = chance.choice([None, 1, -1.5, True, "", "x", [], [1], [{}], {}, {"a": None}])
        try:
            outcomes.add(bool(inject_all([broken], {}, defaults("image"), [].append)))
        except BadManifest:
            outcomes.add(False)
    assert outcomes == {True, False}
