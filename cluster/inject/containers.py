"""Building the `restore` init container and the sidecar container."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.errors import BadManifest
from cluster.inject import security, state
from cluster.inject.request import SETTINGS, port, quantity, variable
from cluster.inject.volumes import HOME, ProtectedVolume
from cluster.objects import PORT_NAME, PREFIX, RESTORE, SIDECAR, Object

SECRET_PATH = f"{HOME}/secret"
SECRET_MOUNT = {"name": "ridealong-secret", "mountPath": SECRET_PATH, "readOnly": True}
REQUESTS_MOUNT = {"name": "ridealong-requests", "mountPath": f"{HOME}/requests", "readOnly": True}
REPORT_MOUNT = {"name": "ridealong-report", "mountPath": f"{HOME}/report"}


@dataclass(frozen=True)
class ContainerSettings:
    request: Mapping[str, str]
    image: str
    name: str
    index_field: str | None
    data: list[ProtectedVolume]
    state_mount: Object
    who: Object
    grace_s: int
    shares_processes: bool

    @property
    def reads_maps(self) -> bool:
        return self.shares_processes and self.request.get("ptrace") != "false"

    @property
    def reports(self) -> bool:
        return self.request.get("report") == "true"


def restore(settings: ContainerSettings) -> Object:
    container = _common(settings, RESTORE, "restore")
    if settings.reports:
        container["env"] += _values(RIDEALONG_REPORT_FILE=f"{HOME}/report/restore.json")
        container["volumeMounts"].append(REPORT_MOUNT)
    # Files in memory are charged to the container that writes them.
    sizes = [v.source.get("sizeLimit") for v in settings.data if v.source.get("medium") == "Memory"]
    limits = container["resources"].get("limits", {})
    if sizes and "memory" in limits:
        if all(sizes):
            total = sum(map(quantity, [limits["memory"], *sizes]))
            limits["memory"] = f"{math.ceil(total / 2**20)}Mi"
        elif "memory-limit" not in settings.request:
            del limits["memory"]
    return container


def sidecar(settings: ContainerSettings) -> Object:
    def probe(path: str, period_s: int, failures: int) -> Object:
        return {
            "httpGet": {"path": path, "port": port(settings.request)},
            "periodSeconds": period_s,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    container = _common(settings, SIDECAR, "sidecar")
    container["env"] += _values(RIDEALONG_LISTEN=f":{port(settings.request)}")
    container["env"] += _values(RIDEALONG_FLUSH_FILE=f"{HOME}/requests/flush")
    container["volumeMounts"].append(REQUESTS_MOUNT)
    if "stop-timeout" not in settings.request:
        container["env"] += _values(RIDEALONG_STOP_TIMEOUT=f"{settings.grace_s}s")
    # This flush runs while the app is still stopping, which leaves little for the last save.
    # SIGTERM waits for the flush, so the flush may not use the whole grace period.
    # An earlier image knows neither `upload-limit` nor `--unlimited`.
    hurry = ["--unlimited"] if "upload-limit" in settings.request else []
    early = ["ridealong", "flush", *hurry, "--timeout", f"{max(1, settings.grace_s // 2)}s"]
    return container | {
        "restartPolicy": "Always",
        "ports": [{"name": PORT_NAME, "containerPort": port(settings.request)}],
        "startupProbe": probe("/readyz", 1, 3600),  # the first scan of a large volume is slow
        "readinessProbe": probe("/readyz", 2, 3),
        "livenessProbe": probe("/healthz", 10, 6),
        "lifecycle": {"preStop": {"exec": {"command": early}}},
    }


def _common(settings: ContainerSettings, name: str, command: str) -> Object:
    pull = settings.request.get("image-pull-policy")
    mounts = [
        {"name": volume.name, "mountPath": part.path} | part.selector
        for volume in settings.data
        for part in volume.parts
    ]
    return {
        "name": name,
        "image": settings.image,
        **({"imagePullPolicy": pull} if pull else {}),
        "command": ["ridealong", command],
        "envFrom": [{"secretRef": {"name": settings.request["secret"]}}],
        "env": _env(settings),
        "volumeMounts": [*mounts, settings.state_mount, SECRET_MOUNT],
        "resources": _resources(settings.request),
        "securityContext": security.context(settings.who, name, reads_maps=settings.reads_maps),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _values(**values: str) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _env(settings: ContainerSettings) -> list[Object]:
    fields = {
        "POD_NAMESPACE": "metadata.namespace",
        "POD_NAME": "metadata.name",
        "POD_INDEX": settings.index_field,
    }
    used = settings.name + settings.state_mount.get("subPathExpr", "")
    fields = {name: path for name, path in fields.items() if f"$({name})" in used}
    fields["RIDEALONG_OWNER"] = "metadata.uid"
    sources: dict[str, Object] = {n: {"fieldRef": {"fieldPath": p}} for n, p in fields.items()}
    parts = [part for volume in settings.data for part in volume.parts]
    for part in parts:
        for name, source in part.env.items():
            if sources.setdefault(name, source) != source:
                raise BadManifest(
                    f"Two containers give {name.removeprefix('APP_')} different meanings in a "
                    "subPathExpr. Rename one."
                )
    asked = {
        variable(n): settings.request[n].replace("$", "$$")
        for n in SETTINGS
        if n in settings.request
    }
    return [
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
        *_values(
            RIDEALONG_NAME=settings.name,
            RIDEALONG_VOLUMES=",".join(f"{part.name}={part.path}" for part in parts),
            RIDEALONG_STATE_DIR=state.PATH,
            RIDEALONG_SECRET_DIR=SECRET_PATH,
            **asked,
        ),
    ]


def _resources(request: Mapping[str, str]) -> Object:
    requests, limits = {}, {}
    for kind, usual_request, usual_limit in (("cpu", "50m", "none"), ("memory", "128Mi", "1Gi")):
        least, most = request.get(f"{kind}-request"), request.get(f"{kind}-limit")
        if least and most and most != "none" and quantity(least) > quantity(most):
            raise BadManifest(f"{PREFIX}{kind}-request is above {PREFIX}{kind}-limit. Lower it.")
        requests[kind] = least or usual_request
        if (limit := most or usual_limit) != "none":
            # A default gives way to what was asked for.
            limits[kind] = most or max(limit, requests[kind], key=quantity)
            requests[kind] = min(requests[kind], limits[kind], key=quantity)
    return {"requests": requests, "limits": limits}
