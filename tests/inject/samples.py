"""Small workloads, and inject without its process."""

import json

import yaml

from cluster.inject.documents import inject_all
from cluster.manifest.files import rewrite
from ridealong.injection import defaults

ASKED = {"ridealong.dev/volumes": "data", "ridealong.dev/secret": "store"}


def app(name="app", mounts=({},), **more):
    listed = [{"name": "data", "mountPath": f"/m{i}"} | mount for i, mount in enumerate(mounts)]
    return {"name": name, "image": "app", "volumeMounts": listed} | more


def workload(kind="StatefulSet", name="web", volume=None, asked=None, spec=None, **pod):
    annotations = ASKED | {f"ridealong.dev/{key}": value for key, value in (asked or {}).items()}
    volumes = [{"name": "data"} | (volume or {"emptyDir": {}})]
    template = {
        "metadata": {"annotations": annotations},
        "spec": {"containers": [app()], "volumes": volumes} | pod,
    }
    if kind == "Pod":
        metadata = {"name": name} | template["metadata"]
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": template["spec"]}
    usual = {"strategy": {"type": "Recreate"}} if kind == "Deployment" and spec is None else {}
    inner = usual | (spec or {}) | {"template": template}
    if kind == "CronJob":
        inner = {"concurrencyPolicy": "Forbid", "jobTemplate": {"spec": inner}}
    version = "batch/v1" if "Job" in kind else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": inner}


def inject_bytes(data, warnings=None, **flags):
    warn = (warnings if warnings is not None else []).append
    flags = {name.replace("_", "-"): value for name, value in flags.items()}
    result = rewrite(data, lambda found: inject_all(found, flags, defaults("image:1"), warn))
    again = rewrite(result, lambda found: inject_all(found, flags, defaults("image:1"), [].append))
    assert again == result, "a second run changed it"
    return result


def inject_text(text, warnings=None, **flags):
    return inject_bytes(text.encode(), warnings, **flags).decode()


def inject(*objects, warnings=None, **flags):
    """Through YAML, and read back by another library."""
    text = yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)
    results = list(yaml.safe_load_all(inject_text(text, warnings, **flags)))
    return results[0] if len(results) == 1 else results


def template_of(result):
    for key in ("jobTemplate", "template"):
        result = result["spec"].get(key, result)
    return result


def pod_of(result):
    return template_of(result)["spec"]


def ours(result):
    restore, sidecar, *_ = pod_of(result)["initContainers"]
    return restore, sidecar


def env_of(container):
    return {e["name"]: e.get("value") or e["valueFrom"] for e in container["env"]}


def by_name(items):
    return {item["name"]: item for item in items}
