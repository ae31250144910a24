"""The objects that a migration makes. No I/O."""

import hashlib
from collections.abc import Mapping

from cluster import stand_in
from cluster.claims import names
from cluster.inject.containers import SECRET_PATH
from cluster.inject.workload import Workload
from cluster.migrate.record import LABELS, ClaimMove, ClaimsPlan, Replica
from cluster.objects import SIDECAR, Object, entries, mapping, named, unshared
from cluster.pods import Pod
from cluster.relay.session import COMMAND

OLD, NEW = "/ridealong/old", "/ridealong/new"
SECRET_FILE = "SECRET_FILE_"  # the start of a variable that stands for a file of the Secret
SAVER = "ridealong-migrate-"  # the start of an ephemeral container's name
STOPPED = "@stopped-by-ridealong-migrate"  # no image can be called so, and so none is started

_OLD_CLASS = "volume.beta.kubernetes.io/storage-class"
_OF_THE_OLD_VOLUME = ("pv.kubernetes.io/", "volume.kubernetes.io/", "volume.beta.kubernetes.io/")
_ROOT_NEEDS = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"]  # all `baseline`
_FROM_THE_APP = ("imagePullSecrets", "tolerations", "priorityClassName", "nodeSelector")
# What the clouds' webhooks give to a pod's containers, but not to one that is added later.
_IDENTITY = (
    *("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_", "AWS_STS_REGIONAL"),
    *("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_AUTHORITY_HOST"),
)


def again(found: Object) -> Object:
    """An object that was read, as it can be created."""
    metadata = found["metadata"]
    kept = {key: metadata[key] for key in ("name", "labels", "annotations") if key in metadata}
    return {"metadata": unshared(kept), "spec": unshared(found["spec"])}


def class_of(claim: Object) -> str | None:
    annotated = mapping(claim, "metadata", "annotations").get(_OLD_CLASS)
    return annotated or mapping(claim, "spec").get("storageClassName")


def old_claim(move: ClaimMove) -> Object:
    claim = again(move.old)
    claim["metadata"]["annotations"] = {
        key: value
        for key, value in mapping(claim, "metadata", "annotations").items()
        if not key.startswith("pv.kubernetes.io/")  # they say that it is bound already
    }
    return claim


def _in_the_class(claim: Object, plan: ClaimsPlan) -> Object:
    """With the old size, since the chart will ask for that again."""
    annotations = {
        key: value
        for key, value in mapping(claim, "metadata", "annotations").items()
        if not key.startswith(_OF_THE_OLD_VOLUME)
    }
    spec = {
        k: v for k, v in claim["spec"].items() if k in ("accessModes", "resources", "volumeMode")
    }
    metadata = claim["metadata"] | {"annotations": annotations}
    return claim | {"metadata": metadata, "spec": spec | {"storageClassName": plan.storage_class}}


def new_claim(move: ClaimMove, plan: ClaimsPlan) -> Object:
    claim = _in_the_class(again(move.old), plan)
    claim["metadata"]["annotations"] |= plan.annotations | {names.PROVISIONER: names.DRIVER}
    claim["spec"]["volumeName"] = move.new_volume
    return claim


def staging_claim(move: ClaimMove, plan: ClaimsPlan) -> Object:
    claim = _in_the_class(move.old, plan)
    settings = {k: v for k, v in claim["metadata"]["annotations"].items() if "ridealong.dev/" in k}
    annotations = settings | plan.annotations | {names.STANDS_IN_FOR: move.name}
    return {
        "metadata": {"name": move.staging, "labels": LABELS, "annotations": annotations},
        "spec": claim["spec"] | {"resources": {"requests": {"storage": move.size}}},
    }


def claim_templates(workload: Object, plan: ClaimsPlan) -> list[Object]:
    """Those that the StatefulSet is to have."""
    changing = {old["metadata"]["name"]: old for old in plan.old_templates}
    wanted = {k: old if plan.undoing else _in_the_class(old, plan) for k, old in changing.items()}
    return [
        wanted.get(each["metadata"]["name"], each) for each in Workload(workload).claim_templates
    ]


def copier_name(replica: Replica) -> str:
    return f"ridealong-migrate-{hashlib.sha256(replica.names[0].encode()).hexdigest()[:10]}"


def copier(
    replica: Replica, workload: Object, image: str, user: int | None, node: str | None
) -> Object:
    """A pod with the old claims and the new, and no keys. It ends soon after the command does."""
    app = Workload(workload).pod
    volumes, mounts = [], []
    for number, move in enumerate(replica.claims):
        # Read-only also keeps the kubelet from changing groups under the running app.
        for side, folder, claim in (("old", OLD, move.name), ("new", NEW, move.staging)):
            own = {"name": f"{side}-{number}"}
            source = {"claimName": claim, "readOnly": side == "old"}
            volumes.append(own | {"persistentVolumeClaim": source})
            mounts.append(own | {"mountPath": f"{folder}/{move.name}", "readOnly": side == "old"})
    of_the_pod = mapping(app, "securityContext")
    context: Object = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]} | ({"add": _ROOT_NEEDS} if user == 0 else {}),
        "seccompProfile": {"type": "RuntimeDefault"},
        "runAsNonRoot": user != 0,
    }
    container = {
        "name": SIDECAR,
        "image": image,
        "command": [*COMMAND, "--await"],
        "volumeMounts": [*mounts, {"name": "scratch", "mountPath": "/tmp"}],
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"memory": "2Gi"}},
        "securityContext": context | ({} if user is None else {"runAsUser": user}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {key: app[key] for key in _FROM_THE_APP if key in app} | {
        "containers": [container],
        "volumes": [*volumes, {"name": "scratch", "emptyDir": {}}],
        "securityContext": {k: v for k, v in of_the_pod.items() if k != "sysctls"},
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
    }
    if node:
        terms = {"nodeSelectorTerms": [stand_in.on_node(node)]}
        spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
        spec["tolerations"] = [{"operator": "Exists"}]  # the app runs there, whatever the taints
    no_mesh = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
    metadata = {"name": copier_name(replica), "labels": LABELS | no_mesh, "annotations": no_mesh}
    return {"metadata": metadata, "spec": spec}


def saver(pod: Pod, sidecar: Object, volumes: list[str]) -> Object:
    """An ephemeral container with the sidecar's settings. It cannot be given a new volume."""
    app = entries(pod.whole["spec"], "containers")[0]
    tokens = [v for v in entries(pod.whole["spec"], "volumes") if "projected" in v]
    identity = [each for each in entries(app, "env") if each["name"].startswith(_IDENTITY)]
    places = [str(variable.get("value")) for variable in identity]
    mounts = [m | {"readOnly": True} for m in sidecar["volumeMounts"] if m["name"] in volumes] + [
        mount
        for mount in entries(app, "volumeMounts")
        if named(tokens, mount["name"]) and any(p.startswith(mount["mountPath"]) for p in places)
    ]
    secret = sidecar["envFrom"][0]
    capabilities = sidecar["securityContext"]["capabilities"]
    to_read = {"add": ["DAC_OVERRIDE"]} if "add" in capabilities else {}
    return {key: sidecar[key] for key in ("image", "imagePullPolicy") if key in sidecar} | {
        "name": f"{SAVER}{len(entries(pod.whole['spec'], 'ephemeralContainers'))}",
        "command": [*COMMAND, "--await"],
        "envFrom": [secret, secret | {"prefix": SECRET_FILE}],
        "env": [*identity, *sidecar["env"]],
        "volumeMounts": mounts,
        "securityContext": sidecar["securityContext"]
        | {"readOnlyRootFilesystem": False, "capabilities": capabilities | to_read},
    }


def secret_as_files(
    environ: Mapping[str, str], folder: str
) -> tuple[dict[str, str], dict[str, str]]:
    """In a `saver`: the files to write into `folder`, and the variables that then point there."""
    files = {
        k.removeprefix(SECRET_FILE): v for k, v in environ.items() if k.startswith(SECRET_FILE)
    }
    return files, {
        name: value.replace(SECRET_PATH, folder, 1)
        for name, value in environ.items()
        if f"{value}/".startswith(f"{SECRET_PATH}/") and name != "RIDEALONG_PASSWORD"
    }


def writers(pod: Pod, kind: str, volumes: list[str]) -> list[str]:
    """Of the pod's `containers` or `initContainers`, those that stay and write the volumes."""
    return [
        container["name"]
        for container in entries(pod.whole["spec"], kind)
        if kind == "containers" or container.get("restartPolicy") == "Always"
        if any(
            mount["name"] in volumes and not mount.get("readOnly")
            for mount in entries(container, "volumeMounts")
        )
    ]


def with_stopped(pod: Pod, kind: str, stopped: list[str]) -> Object:
    """A patch that stops those containers, and starts the others of that kind again."""
    containers = [
        each | {"image": each["image"].removesuffix(STOPPED) + STOPPED * (each["name"] in stopped)}
        for each in entries(pod.whole["spec"], kind)
    ]
    return {"metadata": {"uid": pod.uid}, "spec": {kind: containers}}
