"""A short-lived pod that reaches a store as another pod does. No I/O."""

import re

from cluster.objects import SIDECAR, Object, entries, mapping, named
from cluster.pods import Pod

_FROM_SPEC = (
    *("serviceAccountName", "imagePullSecrets", "securityContext", "nodeSelector", "tolerations"),
    *("priorityClassName", "runtimeClassName", "hostNetwork", "hostAliases"),
    *("dnsPolicy", "dnsConfig"),
)
_CREDENTIALS = {"secret", "configMap", "projected", "csi"}
_FIELD = re.compile(r"metadata\.(?:(name|uid)|(labels|annotations)\['(.+)'\])")


def of(pod: Pod, image: str | None, command: list[str], arguments: list[str]) -> Object:
    """Give it none of the pod's labels, or Services would select it."""
    spec = pod.whole["spec"]
    ours = pod.sidecar or named(entries(spec, "containers"), SIDECAR) or {}
    volumes = [volume for volume in entries(spec, "volumes") if volume.keys() & _CREDENTIALS]
    mounts = [mount for mount in entries(ours, "volumeMounts") if named(volumes, mount["name"])]
    container = {
        "name": SIDECAR,
        "image": image or ours["image"],
        "command": command,
        "args": arguments,
        "envFrom": entries(ours, "envFrom"),
        "env": [_as_the_pod_has_it(variable, pod) for variable in entries(ours, "env")],
        "volumeMounts": mounts,
        "resources": mapping(ours, "resources"),
        "securityContext": mapping(ours, "securityContext") | {"capabilities": {"drop": ["ALL"]}},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {key: spec[key] for key in _FROM_SPEC if key in spec}
        | {
            "containers": [container],
            "volumes": [volume for volume in volumes if named(mounts, volume["name"])],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": spec.get("enableServiceLinks", True),
        },
    }


def on_node(node: str) -> Object:
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}


def away_from(nodes: list[str]) -> Object:
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    return {"matchFields": fields}


def _as_the_pod_has_it(variable: Object, pod: Pod) -> Object:
    field = _FIELD.fullmatch(mapping(variable, "valueFrom", "fieldRef").get("fieldPath", ""))
    if not field:
        return variable
    value = pod.metadata[field[1]] if field[1] else mapping(pod.metadata, field[2]).get(field[3])
    return {"name": variable["name"], "value": str(value or "").replace("$", "$$")}
