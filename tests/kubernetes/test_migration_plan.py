"""What `migrate` decides, and the objects that it makes."""

import pytest

from cluster.errors import BadManifest
from cluster.migrate import claims_plan, manifests
from cluster.migrate.record import ClaimsPlan
from cluster.migrate.workload import is_own
from cluster.pods import Pod

VOLUMES = {"disk": {"spec": {"persistentVolumeReclaimPolicy": "Delete"}}}


def claim(name, capacity="8Gi", annotations=None, **spec):
    usual = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
    return {
        "metadata": {"name": name, "uid": "1", "annotations": annotations or {}},
        "spec": usual | {"volumeName": "disk", "storageClassName": "gp3"} | spec,
        "status": {"phase": "Bound", "capacity": {"storage": capacity}},
    }


def workload(replicas=1, shared=None):
    volumes = [{"name": "shared", "persistentVolumeClaim": {"claimName": shared}}] if shared else []
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": "db"}},
        "template": {"spec": {"volumes": volumes}},
        "volumeClaimTemplates": [claim("data"), claim("wal")],
    }
    return {"kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec}


def pod(name, owner, claim_name="data-db-0"):
    owners = [{"kind": owner, "controller": True}] if owner else []
    metadata = {"name": name, "labels": {"app": "db"}, "ownerReferences": owners}
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": claim_name}}
    return Pod({"metadata": metadata, "spec": {"volumes": [volume]}})


def replicas(subject, claims, pods=(), size=None):
    chosen = claims_plan.claims_by_volume(subject, claims)
    return claims_plan.replicas(subject, chosen, VOLUMES, pods, size)


def test_each_pods_claims_go_together_and_a_namesakes_are_left_alone():
    names = ("data-db-0", "wal-db-0", "data-db-10", "data-db-2", "data-db-replica-0", "extra")
    found = replicas(workload(shared="extra"), list(map(claim, names)))
    assert [replica.names for replica in found] == [
        *(["data-db-10"], ["data-db-2"], ["extra", "data-db-0", "wal-db-0"])
    ]


@pytest.mark.parametrize(
    ("subject", "found", "pods", "cause"),
    [
        (workload(), claim("data-db-0", volumeMode="Block"), [], "raw block"),
        (workload(), claim("data-db-0", accessModes=["ReadWriteMany"]), [], "is ReadWriteMany"),
        (workload(), claim("data-db-0") | {"status": {"phase": "Pending"}}, [], "not bound"),
        (workload(2, "extra"), claim("extra"), [], "several replicas share it"),
        (workload(), claim("data-db-0"), [pod("db-backup-x1", "Job")], "db-backup-x1 has it too"),
        (workload(), claim("data-db-0"), [pod("db-debug", None)], "db-debug has it too"),
    ],
)
def test_what_cannot_become_a_claim_of_ours_is_refused(subject, found, pods, cause):
    with pytest.raises(BadManifest, match=cause):
        replicas(subject, [found], pods)


def test_an_orphaned_pod_is_still_the_stateful_sets_and_a_namesakes_is_not():
    assert is_own(pod("db-0", None), workload())
    assert not is_own(pod("db-replica-0", "StatefulSet"), workload())


@pytest.mark.parametrize(("asked", "size"), [(None, "8Gi"), ("20Gi", "20Gi"), ("1Gi", "5Gi")])
def test_the_volume_has_the_old_ones_room_and_the_claim_asks_what_the_chart_does(asked, size):
    annotations = {
        "meta.helm.sh/release-name": "db",
        "pv.kubernetes.io/bind-completed": "yes",
        "volume.beta.kubernetes.io/storage-class": "gp2",
        "volume.kubernetes.io/selected-node": "n1",
    }
    old = claim("data-db-0", annotations=annotations, selector={"matchLabels": {"a": "b"}})
    (move,) = replicas(workload(), [old], size=asked)[0].claims
    plan, move.new_volume = ClaimsPlan("ridealong", "Delete", 0, {}, [], []), "new"

    assert manifests.staging_claim(move, plan)["spec"]["resources"]["requests"]["storage"] == size
    assert (new := manifests.new_claim(move, plan))["spec"] == {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "5Gi"}},
        "storageClassName": "ridealong",
        "volumeName": "new",
    }
    assert new["metadata"]["annotations"] == {
        "meta.helm.sh/release-name": "db",
        "volume.kubernetes.io/storage-provisioner": "csi.ridealong.dev",
    }


def test_only_lasting_writers_are_stopped_and_their_images_come_back():
    def container(name, read_only=False, **more):
        mounts = [{"name": "data", "readOnly": read_only}]
        return {"name": name, "image": f"{name}:1", "volumeMounts": mounts} | more

    spec = {
        "containers": [container("app"), container("viewer", read_only=True)],
        "initContainers": [container("setup"), container("logs", restartPolicy="Always")],
    }
    running = Pod({"metadata": {"uid": "1"}, "spec": spec})
    assert manifests.writers(running, "containers", ["data"]) == ["app"]
    assert manifests.writers(running, "initContainers", ["data"]) == ["logs"]

    stopped = Pod(manifests.with_stopped(running, "containers", ["app"]))
    assert manifests.with_stopped(stopped, "containers", ["app"]) == stopped.whole
    assert manifests.with_stopped(stopped, "containers", [])["spec"] == {
        "containers": spec["containers"]
    }


def test_the_saver_gets_the_apps_workload_identity_and_nothing_else_of_it():
    token = {"name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": "/run/eks/token"}
    mounts = [{"name": name, "mountPath": f"/run/{name}"} for name in ("eks", "api")]
    app = {"env": [token, {"name": "DB_PASSWORD", "value": "x"}], "volumeMounts": mounts}
    volumes = [{"name": name, "projected": {}} for name in ("eks", "api")]
    sidecar = {
        "envFrom": [{"secretRef": {"name": "store"}}],
        "env": [],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "ridealong-state"}],
        "securityContext": {"capabilities": {"drop": ["ALL"]}},
    }
    saver = manifests.saver(
        Pod({"spec": {"containers": [app], "volumes": volumes}}), sidecar, ["data"]
    )
    assert saver["env"] == [token]
    assert saver["volumeMounts"] == [
        *({"name": "data", "mountPath": "/data", "readOnly": True}, mounts[0])
    ]
