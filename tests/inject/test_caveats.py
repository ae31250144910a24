"""Each caveat is warned of when the input shows it, and not once its remedy is applied."""

import random

import pytest

from cluster.errors import BadManifest
from cluster.inject.documents import inject_all
from cluster.objects import unshared
from ridealong.injection import defaults
from tests.controller.samples import policy
from tests.controller.test_admission import family, review
from tests.inject.samples import app, template_of, workload
from tests.inject.test_refusals import places

USER = {"runAsUser": 7, "runAsGroup": 7, "fsGroup": 7}
CLAIM = {"persistentVolumeClaim": {"claimName": "disk"}}
FIXED = {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"cpu": "1000m", "memory": "1Gi"}}
NATIVE = {"sidecar.istio.io/nativeSidecar": "true"}
MESHED = {"sidecar.istio.io/inject": "true"}
OPT_OUT = {"share-processes": "false"}


def web(kind="StatefulSet", asked=None, notes=None, **pod):
    """With nothing to warn of, unless the arguments add it."""
    result = workload(
        kind, asked={"on-empty": "fail"} | (asked or {}), **{"securityContext": USER} | pod
    )
    template_of(result)["metadata"]["annotations"] |= notes or {}
    template_of(result)["metadata"]["labels"] = {"app": "web"}
    return result


def root(**asked):
    return web(asked={"run-as-user": "0"} | asked, securityContext={})


def running(asked=None, **container):
    return web(asked=asked, containers=[app(**container)])


def templated(storage="1Gi", **spec):
    spec |= {"resources": {"requests": {"storage": storage}}}
    return web(
        volumes=[], spec={"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": spec}]}
    )


def thing(kind, name="x", version="v1", metadata=None, **fields):
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name} | (metadata or {}),
    } | fields


def beside(volume, kind="CronJob", namespace=None, **mount):
    other = workload(kind, "other", volume, containers=[app(mounts=[mount])])
    template_of(other)["metadata"].pop("annotations")
    other["metadata"] |= {"namespace": namespace} if namespace else {}
    return other


def host(path, **more):
    return {"hostPath": {"path": path} | more}


def second(volume, path="/other", asked=None):
    mounts = [{}, {"name": "more", "mountPath": path}]
    volumes = [{"name": "data"} | CLAIM, {"name": "more"} | volume]
    return web(asked=asked, containers=[app(mounts=mounts)], volumes=volumes)


def level(name):
    return thing("Namespace", metadata={"labels": {"pod-security.kubernetes.io/enforce": name}})


def quota(**hard):
    return thing("ResourceQuota", spec={"hard": {k.replace("_", "."): v for k, v in hard.items()}})


def limits(kind="Container", **rule):
    return thing("LimitRange", spec={"limits": [{"type": kind} | rule]})


def network(selected="web", **spec):
    selector = {"podSelector": {"matchLabels": {"app": selected}}}
    return thing("NetworkPolicy", version="networking.k8s.io/v1", spec=selector | spec)


def scaler(kind):
    target = {"scaleTargetRef": {"kind": kind, "name": "web"}, "maxReplicas": 3}
    return [web(kind), thing("HorizontalPodAutoscaler", spec=target)]


def budget(**spec):
    return thing("PodDisruptionBudget", spec={"selector": {"matchLabels": {"app": "web"}}} | spec)


def storage_class(provisioner):
    return thing("StorageClass", "fast", provisioner=provisioner)


def in_team(given):
    return given | {"metadata": given["metadata"] | {"namespace": "team"}}


FAST = templated(storageClassName="fast")
HASTY = {"livenessProbe": {"periodSeconds": 2}}
ROLE = thing(
    "ServiceAccount", "default", metadata={"annotations": {"eks.amazonaws.com/role-arn": "r"}}
)
SKIP = "eks.amazonaws.com/skip-containers"
AKS = "azure.workload.identity/"
IDENTITY = thing("ServiceAccount", "default", metadata={"annotations": {f"{AKS}client-id": "c"}})
BY_FOLDER = web(volume=CLAIM, containers=[app(mounts=[{"subPath": "a"}])])
ON_NODE = thing(
    "PersistentVolume", spec={"claimRef": {"name": "disk"}, "local": {"path": "/srv/a"}}
)
ONE_NODE = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1"]}


def on_aks(skipped=""):
    workload = web(notes={f"{AKS}skip-containers": skipped})
    workload["spec"]["template"]["metadata"].setdefault("labels", {})[f"{AKS}use"] = "true"
    return [workload, IDENTITY]


def affinity(rule):
    required = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
    return web(
        affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    )


# What the warning says, an input that earns it, and a like one that does not.
CASES = [
    ("loses what is in data", [web(asked={"on-empty": "start"})], [web(volume=CLAIM)]),
    ("delete statefulset web --cascade=orphan", [FAST], [web(volume=CLAIM)]),
    ("Under OnDelete", [web(spec={"updateStrategy": {"type": "OnDelete"}})], [web()]),
    (
        "below the partition",
        [web(spec={"updateStrategy": {"rollingUpdate": {"partition": 1}}})],
        [web()],
    ),
    (
        "is paused",
        [web("Deployment", spec={"paused": True, "strategy": {"type": "Recreate"}})],
        [web("Deployment")],
    ),
    ("last save fails", [web("CronJob")], [web()]),
    ("a second pod", scaler("Deployment"), scaler("StatefulSet")),
    ("is on a local claim", [templated(storageClassName="local-path")], [FAST]),
    (
        "is on a local claim",
        [FAST, storage_class("topolvm.io")],
        [FAST, storage_class("ebs.csi.aws.com")],
    ),
    (
        "If the claim of volume data is local",
        [web(volume=CLAIM)],
        [FAST, storage_class("ebs.csi.aws.com")],
    ),
    ("provisioned by hand", [FAST, storage_class("kubernetes.io/no-provisioner")], [FAST]),
    (
        "pinned to node n1",
        [web(nodeSelector={"kubernetes.io/hostname": "n1"})],
        [web(nodeSelector={"a": "n1"})],
    ),
    ("pinned to node n1", [affinity(ONE_NODE)], [affinity(ONE_NODE | {"values": ["n1", "n2"]})]),
    ("bare Pod", [web("Pod")], [web()]),
    ("lacks the folder", [web(volume=host("/a", type="Directory"))], [web(volume=host("/a"))]),
    ("allows no eviction", [web(), budget(minAvailable=1)], [web(), budget(maxUnavailable=1)]),
    (
        "CronJob other can write",
        [web(volume=CLAIM), beside(CLAIM)],
        [web(), beside({"emptyDir": {}})],
    ),
    (
        "other can write",
        [in_team(web(volume=CLAIM)), beside(CLAIM)],
        [in_team(web(volume=CLAIM)), beside(CLAIM, namespace="far")],
    ),
    (
        "Job other reads",
        [web(volume=CLAIM), beside(CLAIM, "Job", readOnly=True)],
        [web(volume=CLAIM)],
    ),
    (
        "other can write",
        [BY_FOLDER, beside(CLAIM, subPath="a/b")],
        [BY_FOLDER, beside(CLAIM, subPath="ab")],
    ),
    (
        "other can write",
        [FAST, beside({"persistentVolumeClaim": {"claimName": "data-web-0"}})],
        [FAST, beside({"persistentVolumeClaim": {"claimName": "data-web-old-0"}})],
    ),
    (
        "DaemonSet other can write",
        [web(volume=host("/srv/a")), beside(host("/srv/"), "DaemonSet")],
        [web(volume=host("/srv/a")), beside(host("/srv/ab"), "DaemonSet")],
    ),
    (
        "Job twin can write",
        [web(volume=host("/a")), workload("Job", "twin", host("/a"))],
        [web(volume=host("/a"))],
    ),
    (
        "other can write",
        [web(volume=CLAIM), ON_NODE, beside(host("/srv"))],
        [web(volume=CLAIM), ON_NODE, beside(host("/var"))],
    ),
    (
        "Workflow x can write",
        [web(volume=CLAIM), thing("Workflow", spec={"volumes": [{"name": "v"} | CLAIM]})],
        [web(volume=CLAIM)],
    ),
    ("Volume more leads to", [second(CLAIM)], [second({"emptyDir": {}})]),
    ("Other nodes can write", [templated(accessModes=["ReadWriteMany"])], [FAST]),
    (
        "also writes the claim of volume more",
        [second({"persistentVolumeClaim": {"claimName": "b"}})],
        [second({"persistentVolumeClaim": {"claimName": "b"}}, asked={"volumes": "data,more"})],
    ),
    ("/m0/in is inside", [second({"emptyDir": {}}, "/m0/in")], [second({"emptyDir": {}}, "/m0in")]),
    (
        "looks like a file",
        [web(volume=CLAIM, containers=[app(mounts=[{"subPath": "a.db"}])])],
        [BY_FOLDER],
    ),
    ("data source", [templated(dataSource={"name": "seed"})], [FAST]),
    ("Set fsGroup", [web(volume=CLAIM, securityContext={"runAsUser": 7})], [web(volume=CLAIM)]),
    ("s6 or systemd", [running(command=["/init"])], [running(OPT_OUT, command=["/init"])]),
    ("s6 or systemd", [running(image="lscr.io/linuxserver/sonarr")], [running(image="sonarr")]),
    (
        "refers to PID 1",
        [running(lifecycle={"preStop": {"exec": {"command": ["kill", "-QUIT", "1"]}}})],
        [running(command=["sh", "-c", "kill -1 $pid; kill 12"])],
    ),
    ("may be corrupt", [web(shareProcessNamespace=False)], [web(hostPID=True)]),
    ("may be corrupt", [web(asked={"engine": "restic"})], [web(asked={"engine": "native"})]),
    (
        "nothing is saved",
        [web(asked=OPT_OUT | {"consistency": "strict"})],
        [web(asked={"consistency": "strict"})],
    ),
    ("can fail after 5 s", [running(**HASTY)], [running({"max-pause": "2s"}, **HASTY)]),
    ("into a hold", [running({"on-breach": "pause"}, **HASTY)], [running({"on-breach": "pause"})]),
    (
        "ignores SIGTERM",
        [running(args=["trap '' INT TERM; run"])],
        [running(args=["trap exit TERM"])],
    ),
    (
        "after one start",
        [web(asked={"on-unknown-data": "disk"})],
        [web(asked={"on-unknown-data": "fail"})],
    ),
    (
        "only turns unready",
        [web(asked={"on-fenced": "stop"})],
        [web(asked={"on-fenced": "continue"})],
    ),
    (
        "an outage of the app",
        [web(asked={"on-breach": "unready"})],
        [web(asked={"on-breach": "warn"})],
    ),
    (
        "calls the app",
        [web(asked={"before-hook": "http://localhost/x"})],
        [web(asked={"before-hook": "sync"})],
    ),
    ("runs as root", [web(securityContext={})], [root()]),
    (
        "runs as 65532",
        [web(securityContext={"runAsNonRoot": True})],
        [web(asked={"run-as-user": "assigned"}, securityContext={})],
    ),
    ("Without SYS_PTRACE", [root(ptrace="false")], [web(asked={"ptrace": "false"})]),
    ("No runAsGroup", [web(securityContext={"runAsUser": 7})], [web()]),
    ("cannot pause it", [web(asked={"run-as-user": "8"})], [web(asked={"run-as-user": "7"})]),
    ("the restricted level", [root(), level("restricted")], [web(), level("restricted")]),
    ("the baseline level", [root(), level("baseline")], [root(ptrace="false"), level("baseline")]),
    ("OpenShift may reject", [root(), thing("Route", version="route.openshift.io/v1")], [root()]),
    (
        "names no store",
        [web(), thing("Secret", "store")],
        [web(asked={"store": "s3://bucket"}), thing("Secret", "store")],
    ),
    (
        "has no password",
        [web(), thing("Secret", "store")],
        [web(), thing("Secret", "store", data={"RIDEALONG_PASSWORD": ""})],
    ),
    (
        "also gets Secret",
        [running(envFrom=[{"secretRef": {"name": "store"}}])],
        [running(envFrom=[{"secretRef": {"name": "own"}}])],
    ),
    ("gets the role", [web(), ROLE], [web(notes={SKIP: "app"}), ROLE]),
    (
        "keeps the role",
        [web(notes={SKIP: "app,ridealong"}), ROLE],
        [web(notes={SKIP: "app"}), ROLE],
    ),
    (f"add the label {AKS}use", [web(), IDENTITY], on_aks()),
    (f"its containers in {AKS}skip", on_aks(), on_aks("app")),
    (f"{AKS}skip-containers keeps", on_aks("app; ridealong"), on_aks("app")),
    ("With hostNetwork", [web(hostNetwork=True)], [web()]),
    (
        "mentions port 9477",
        [running(args=["--listen=:9477"])],
        [running(args=["http://localhost:9477/status"])],
    ),
    ("fail to reach the store", [web(notes=MESHED)], [web(notes=MESHED | NATIVE)]),
    (
        "fail to reach the store",
        [web(), thing("Namespace", metadata={"labels": {"istio-injection": "enabled"}})],
        [web(notes=MESHED | {"traffic.sidecar.istio.io/excludeOutboundPorts": "443"})],
    ),
    (
        "may never start",
        [web(), thing("PeerAuthentication", version="security.istio.io/v1")],
        [web(notes=MESHED | NATIVE)],
    ),
    (
        "Linkerd",
        [web(notes={"linkerd.io/inject": "enabled"})],
        [web(notes={"linkerd.io/inject": "disabled"})],
    ),
    (
        "limits its egress",
        [web(), network(policyTypes=["Egress"])],
        [web(), network(policyTypes=["Egress"]), network(egress=[{}])],
    ),
    (
        "closes port 9477",
        [web(), network()],
        [web(), network(ingress=[{"ports": [{"port": 9477}]}])],
    ),
    (
        "closes port 9477",
        [web(), network(ingress=[{"ports": [{"port": 80}]}])],
        [web(), network("db")],
    ),
    (
        "no longer Guaranteed",
        [running(resources=FIXED)],
        [running({"cpu-limit": "50m", "memory-request": "1Gi"}, resources=FIXED)],
    ),
    (
        "above the pod's own",
        [web(resources={"limits": {"memory": "512Mi"}})],
        [web(resources=FIXED)],
    ),
    ("can hold 50 GiB", [templated("50Gi")], [templated("10Gi")]),
    (
        "no sizeLimit",
        [web(volume={"emptyDir": {"medium": "Memory"}})],
        [web(volume={"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}})],
    ),
    (
        "counts limits.cpu",
        [web(), quota(limits_cpu=4)],
        [web(), quota(limits_cpu=4), limits(default={"cpu": 1})],
    ),
    (
        "more limits.memory",
        [web(spec={"replicas": 3}), quota(limits_memory="2Gi")],
        [web(), quota(limits_memory="2Gi")],
    ),
    (
        "gains a claim",
        [FAST, quota(persistentvolumeclaims=1)],
        [web(), quota(persistentvolumeclaims=1)],
    ),
    (
        "memory is outside",
        [web(), limits(max={"memory": "512Mi"})],
        [web(), limits(max={"memory": "1Gi"})],
    ),
    (
        "cpu is outside",
        [web(), limits(min={"cpu": "100m"})],
        [web(asked={"cpu-request": "100m"}), limits(min={"cpu": "100m"})],
    ),
    (
        "memory is outside",
        [running(resources=FIXED), limits("Pod", max={"memory": "1Gi"})],
        [web(), limits("Pod", max={"memory": "1Gi"})],
    ),
    ("no claim as small", [FAST, limits("PersistentVolumeClaim", min={"storage": "2Gi"})], [FAST]),
]


def warnings_of(objects):
    found = []
    inject_all(unshared(objects), {}, defaults("image"), found.append)
    return found


def test_a_sound_workload_gets_no_warning():
    assert warnings_of([web(), web("Deployment")]) == []


@pytest.mark.parametrize(("said", "shown", "mended"), CASES, ids=[case[0] for case in CASES])
def test_a_caveat_is_warned_of_where_it_applies(said, shown, mended):
    assert len([warning for warning in warnings_of(shown) if said in warning]) == 1
    assert [warning for warning in warnings_of(mended) if said in warning] == []


def test_a_second_run_warns_of_what_still_holds():
    [[result]] = inject_all([web(asked={"on-empty": "start"})], {}, defaults("image"), [].append)
    assert warnings_of([result]) == []
    template_of(result)["spec"]["terminationGracePeriodSeconds"] = 5
    assert "grace period of 5 s" in warnings_of([result])[0]


def test_the_webhook_returns_a_pods_warnings():
    response = review(*family("Pod", containers=[app(command=["/init"])]), policy())
    assert any("s6 or systemd" in warning for warning in response["warnings"])


def test_a_malformed_field_that_a_warning_reads_is_never_a_crash():
    chance, outcomes = random.Random(5), set()
    for _ in range(800):
        broken = unshared(chance.choice(CASES)[1])
        parent, key = chance.choice(list(places(broken)))
        parent[key] = chance.choice([None, 1, -1.5, True, "", "x", [], [1], [{}], {}, {"a": None}])
        try:
            warnings_of(broken)
            outcomes.add("injected")
        except BadManifest:
            outcomes.add("refused")
    assert outcomes == {"injected", "refused"}
