"""Which names a cluster uses, read through the shipped role from a stand-in API server."""

import json
import subprocess
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import yaml
from msgspec.structs import replace

from backends.url import parse_store_url
from cluster.api import connect
from cluster.claims.names import DRIVER, HOME
from cluster.inject.pod import inject
from cluster.migrate.record import LABELS, ClaimMove, ClaimsPlan, EmptyDirsPlan, Record, Replica
from cluster.usage.references import Usage
from cluster.usage.survey import Survey
from ridealong import injection
from snapshots.history.head import Deleted, Mirrored, Pin
from snapshots.history.lease import LeaseRequest, taken_over
from tests.cluster import workloads
from tests.support.cluster_objects import cluster_of, secret, thing

STORE, NOW = "s3://apps/pre", datetime(2030, 1, 1, tzinfo=UTC)
HEAD = taken_over(None, LeaseRequest("owner", "0" * 16, 1, 1))
SECRET = {"envFrom": [{"secretRef": {"name": "ridealong"}}]}
DRIVER_AND_CLASSES = [
    thing("CSIDriver", DRIVER, None, {"annotations": {HOME: "home"}}),
    secret(STORE, namespace="home"),
    thing("StorageClass", "disk", None, provisioner="other"),
    *(
        thing("StorageClass", f"by-{naming}", None, provisioner=DRIVER, parameters=parameters)
        for naming in ("claim", "volume")
        for parameters in [{"secret": "ridealong", "naming": naming}]
    ),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with cluster_of(tmp_path_factory.mktemp("cluster")) as server:
        server.api = connect(server.kubeconfig, None, {})
        yield server


@pytest.fixture
def cluster(served):
    served.objects, served.failing, served.asked = [secret(STORE), *DRIVER_AND_CLASSES], {}, []
    return served


def usage_of(cluster):
    return Survey(cluster.api).run()


def expect(cluster, used="", unknown="", unused="", store=STORE):
    usage, url = usage_of(cluster), parse_store_url(store)
    lists = {"used": used, "unknown": unknown, "unused": unused}
    wanted = {name: verdict for verdict, names in lists.items() for name in names.split()}
    assert {name: usage.of(url, name, HEAD, NOW).verdict for name in wanted} == wanted
    return usage


def placed(workload, **spec):
    metadata = workload["metadata"] | {"namespace": "team"}
    return workload | {"metadata": metadata, "spec": workload["spec"] | spec}


def injected(workload):
    return inject(workload, {}, injection.defaults("ridealong:1"), [], lambda _: None).workload


def running(kind="Deployment", labels=None, volumes=(), **container):
    spec = {"containers": [{"name": "app", "image": "app"} | container], "volumes": list(volumes)}
    template = {"metadata": {"labels": labels or {}}, "spec": spec}
    return thing(kind, "app", spec=spec if kind == "Pod" else {"template": template})


def env(**values):
    return [
        {"name": name, "value" if isinstance(value, str) else "valueFrom": value}
        for name, value in values.items()
    ]


def field(path):
    return {"fieldRef": {"fieldPath": path}}


def policy(labels, **settings):
    spec = {"volumes": ["data"], "secret": "ridealong", "settings": settings}
    return thing("SnapshotPolicy", "policy", spec=spec | {"selector": {"matchLabels": labels}})


@pytest.mark.parametrize("protect", [injected, dict], ids=["by inject", "by the webhook"])
def test_each_kind_of_workload_uses_its_names_with_no_pod(cluster, protect):
    indexed = placed(workloads.job("shards", "true"), completionMode="Indexed", completions=2)
    cluster.objects += map(
        protect,
        [
            placed(workloads.stateful_set("db"), replicas=0),
            placed(workloads.deployment("web", settings={"seed-from": "prod/web"}), replicas=0),
            placed(workloads.deployment("own", settings={"name": "$(POD_NAMESPACE)/mine"})),
            placed(workloads.job("once", "true")),
            indexed,
            placed(workloads.cron_job("nightly", "true"), suspend=True),
            placed(workloads.bare_pod("lone")),
        ],
    )
    usage = expect(
        cluster,
        used="team/db-0 team/db-17 team/deployment/web prod/web team/mine team/job/once "
        "team/job/shards/5 team/cronjob/nightly team/lone",
        unused="team/db team/db-old-0 other/db-0 team/deployment/own team/db-0/x team/job/shards",
    )
    found = usage.of(parse_store_url(STORE), "team/db-3", HEAD, NOW)
    assert found.users == ("StatefulSet team/db",)


def test_a_policy_makes_users_of_the_workloads_that_it_selects(cluster):
    owner = {"ownerReferences": [{"kind": "Deployment", "name": "web", "controller": True}]}
    replicas = running("ReplicaSet", {"tier": "gold"})
    replicas["metadata"] |= owner
    cluster.objects += [running("StatefulSet", {"tier": "gold"}), replicas, running("Job")]
    expect(cluster, unused="team/app-0 team/deployment/web")
    cluster.objects.append(policy({"tier": "gold"}))
    expect(cluster, used="team/app-0 team/deployment/web", unused="team/job/app")
    cluster.objects[-1] = policy({"statefulset.kubernetes.io/pod-name": "app-2"})
    expect(cluster, used="team/app-2")
    cluster.objects[-1] = policy({"tier": "none"}, **{"seed-from": "golden"})
    expect(cluster, used="golden", unused="team/app-0")
    cluster.objects[-1] = policy({}, name="all/$(POD_NAME)", store=f"{STORE}/deep")
    expect(cluster, used="deep/all/app-1", unused="all/app-1 team/app-1")


@pytest.mark.parametrize(
    "kind", ["Pod", "Deployment", "ReplicaSet", "DaemonSet", "Job", "ReplicationController"]
)
def test_each_kind_may_be_written_by_hand(cluster, kind):
    cluster.objects.append(running(kind, env=env(RIDEALONG_NAME=" /mine/ "), **SECRET))
    expect(cluster, used="mine", unused="other")


def shell(script):
    return {"command": ["sh", "-ec", script]}


CONTAINERS = [
    ({"command": ["/bin/ridealong", "run", "--allow-empty", "--name", "a", "--", "x"]}, "a", ""),
    ({"args": ["sidecar", "--name=a", "--seed-from=b/1"]}, "a b/1", ""),
    ({"args": ["run", "app", "--name=c"], "env": env(RIDEALONG_NAME="a")}, "a c", ""),
    ({"args": ["verify", "--name=$(N)"], "env": env(N="a")}, "a", ""),
    (shell("cd /; exec ridealong run \\\n --name 'a' -- app --name c"), "a", ""),
    (shell("# it's a\nexport RIDEALONG_NAME=a\nridealong sidecar"), "a", ""),
    (shell("ridealong export x --name a && ridealong clone --name c new"), "a c", ""),
    (shell('ridealong run --name "b/$HOSTNAME" app'), "", "b/1"),
    (shell("ridealong run --name $(hostname) app"), "", "a b/1 c"),
    (shell('for n in $(ridealong names); do ridealong destroy --name "$n"; done'), "", ""),
    ({"env": env(N=field("spec.nodeName"), RIDEALONG_NAME="b/$(N)")}, "", "b/1"),
    ({"env": env(RIDEALONG_NAME={"configMapKeyRef": {"name": "it", "key": "k"}})}, "c", ""),
    ({"env": env(RIDEALONG_NAME={"secretKeyRef": {"name": "no", "key": "k"}})}, "", "a b/1 c"),
    ({"command": ["/start.sh"], "image": "app-with-ridealong"}, "", "a b/1 c"),
    ({"args": ["sidecar", "--name=1", f"--store={STORE}/b/"]}, "b/1", ""),
    ({"args": ["sidecar", "--name=pre/a", "--store=gs://apps"]}, "a", ""),
    ({"args": ["sidecar", "--name=a", "--store=s3://apps/pre2"]}, "", ""),
    ({"args": ["migrate"], "env": env(RIDEALONG_NAME="a")}, "a", ""),
    ({"args": ["destroy"], "env": env(RIDEALONG_NAME="a"), "image": "x/ridealong:1"}, "", ""),
    ({}, "", "a b/1 c"),
    ({"args": ["sidecar", "--name=a", "--store=apps"]}, "", "a"),
    ({"args": ["sidecar", "--name=a", "--seed-from=c", "--seed-store=s3://other"]}, "a", ""),
]


@pytest.mark.parametrize(("container", "used", "unknown"), CONTAINERS)
def test_a_name_is_found_however_a_container_gives_it(cluster, container, used, unknown):
    cluster.objects += [running(**SECRET, **container), thing("ConfigMap", "it", data={"k": "c"})]
    unused = {"a", "b/1", "c"} - {*used.split(), *unknown.split()}
    expect(cluster, used, unknown, " ".join(unused))


def test_the_shipped_manifests_leave_no_doubt(cluster):
    files = (
        workloads.MANIFESTS / name for name in ("minio.yaml", "statefulset.yaml", "policy.yaml")
    )
    found = (each for file in files for each in yaml.safe_load_all(file.read_text()))
    cluster.objects += [placed(each) for each in found if "spec" in each]
    expect(cluster, used="team/notes-0 team/diary-0", unused="team/other-0")


def test_no_other_containers_secret_is_read(cluster):
    cluster.objects.append(running(envFrom=[{"secretRef": {"name": "database"}}], args=["serve"]))
    cluster.objects.append(running(envFrom=[{"secretRef": {"name": "database"}}], args=["run"]))
    expect(cluster, unused="a")
    assert ("secrets", "database") not in cluster.asked


def test_a_secret_that_cannot_be_read_leaves_doubt(cluster):
    cluster.objects = [injected(placed(workloads.stateful_set("db")))]
    expect(cluster, unknown="team/db-0 deeper/team/db-0", unused="team/other-0")
    cluster.failing["secrets"] = 403
    usage = expect(cluster, unknown="team/db-0 team/other-0")
    assert usage.unchecked == ("Kubernetes denied reading the Secret team/ridealong",)


@pytest.mark.parametrize("code", [403, 500])
def test_no_name_is_unused_if_any_one_list_fails(cluster, code):
    cluster.objects.append(running(env=env(RIDEALONG_NAME="a"), **SECRET))
    expect(cluster, used="a", unused="b")
    listed = {plural for plural, name in cluster.asked if not name}
    assert len(listed) == 13
    for plural in listed:
        cluster.failing = {plural: code}
        usage = expect(cluster, used="a" * (plural != "deployments"), unknown="b")
        assert plural in usage.unchecked[0]


def test_a_cluster_without_the_chart_leaves_no_doubt_and_may_not_know_the_store(cluster):
    cluster.objects, cluster.failing = [], {"snapshotpolicies": 404}
    assert not expect(cluster, unused="a").knows(parse_store_url(STORE))
    cluster.objects = DRIVER_AND_CLASSES
    assert usage_of(cluster).knows(parse_store_url(STORE))
    assert not usage_of(cluster).knows(parse_store_url("s3://apps/prefix"))


def volume(handle, phase, driver=DRIVER, **attributes):
    attributes |= {"secret": "ridealong"}
    csi = {"driver": driver, "volumeHandle": handle, "volumeAttributes": attributes}
    return thing("PersistentVolume", "pv", None, spec={"csi": csi}, status={"phase": phase})


def claim(name, storage_class, /, **annotations):
    asked = {f"ridealong.dev/{k.replace('_', '-')}": value for k, value in annotations.items()}
    metadata = {"annotations": asked, "uid": f"uid-{name}"}
    spec = {"storageClassName": storage_class}
    return thing("PersistentVolumeClaim", name, metadata=metadata, spec=spec)


def test_volumes_in_any_phase_and_claims_to_come_use_names(cluster):
    scaled = running("StatefulSet")
    scaled["spec"]["volumeClaimTemplates"] = [claim("data", "by-claim", seed_from="team/golden")]
    cluster.objects += [
        volume("team/volume/1", "Bound", name="team/adopted"),
        volume("team/volume/2", "Released", source="team/origin"),
        volume("team/volume/3", "Available"),
        volume("team/volume/4", "Bound", driver="other"),
        claim("new", "by-volume"),
        claim("named", None),
        claim("adopting", "by-volume", name="team/old"),
        claim("foreign", "disk"),
        scaled,
        running(volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "deleted"}}]),
        running(volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "foreign"}}]),
    ]
    used = (
        "team/adopted team/volume/2 team/origin team/volume/3 team/volume/uid-new team/claim/named "
        "team/old team/claim/data-app-9 team/golden team/claim/deleted"
    )
    unused = "team/volume/1 team/volume/4 team/claim/new team/claim/foreign"
    expect(cluster, used=used, unused=unused)
    expect(cluster, unused=used, store="s3://other")
    for plural in ("secrets", "csidrivers"):
        cluster.failing = {plural: 403}
        expect(cluster, unknown=used, unused=unused)


def test_a_migration_uses_the_names_of_a_workload_that_it_has_deleted(cluster):
    def recorded(text):
        data = {"record": text if isinstance(text, str) else msgspec.json.encode(text).decode()}
        cluster.objects[-1] = thing("ConfigMap", "record", metadata={"labels": LABELS}, data=data)

    cluster.objects.append(None)
    workload, flags = running("StatefulSet"), {"volumes": "data", "secret": "ridealong"}
    recorded(Record("", workload, empty_dirs=EmptyDirsPlan(flags, {}, {})))
    expect(cluster, used="team/app-0", unused="team/claim/data")
    replica = Replica([ClaimMove(claim("data", "disk"), "Delete", "1Gi")])
    recorded(record := Record("", workload, ClaimsPlan("by-claim", "", 0, {}, [], [replica])))
    expect(cluster, used="team/claim/data", unused="team/app-0")
    replica.stage = "done"
    recorded(record)
    expect(cluster, unused="team/claim/data")
    recorded(json.dumps({"format": 9}))
    expect(cluster, unknown="team/claim/data")


def test_the_charts_own_pods_use_nothing(cluster):
    mirror = {"name": "m", "namespace": "team", "secret": "ridealong", "toSecret": "to"}
    values = {"image": "ridealong:1", "mirrors": [mirror]}
    values["csi"] = {"secret": "ridealong", "snapshotterImage": "stock"}
    command = ["helm", "template", "-n", "home", workloads.MANIFESTS / "chart", "-f", "-"]
    text = subprocess.check_output(command, input=json.dumps(values), text=True)
    made = [each for each in yaml.safe_load_all(text) if each]
    for each in made:
        each["metadata"].setdefault("namespace", "home")
    cluster.objects += [each for each in made if each["kind"] in ("Deployment", "DaemonSet")]

    expect(cluster, unused="team team/a/b")


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"pins": {"snapshot-1": Pin(None, NOW)}}, "used"),
        ({"deleted": Deleted("v", NOW + timedelta(days=1), 1)}, "used"),
        ({"deleted": Deleted("v", NOW - timedelta(days=1), 1)}, "unused"),
        ({"mirror": Mirrored("source", NOW, set())}, "unknown"),
        ({"rollback": "0" * 16}, "unknown"),
        (None, "unknown"),
    ],
)
def test_the_head_has_a_say(changes, verdict):
    head = changes and replace(HEAD, **changes)
    assert Usage((), ()).of(parse_store_url(STORE), "a", head, NOW).verdict == verdict
