"""Workloads for the tests, before they are injected."""

import re

from ruamel.yaml import YAML

from tests.cluster.harness.layout import APPS_IMAGE, RIDEALONG_IMAGE, ROOT

MANIFESTS = ROOT / "manifests"
IDLE = "trap exit TERM; sleep 10000 & wait"
# A line every 50 ms: which pod wrote it, and when.
WRITE = 'while true; do echo "$UID_ $(date +%s.%N)" >> /data/lines; sleep 0.05; done'
WRITE_UNTIL_STOPPED = f"""trap 'echo "$UID_ stopped" >> /data/lines; exit' TERM; {WRITE}"""
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def shipped(name):
    """A file of manifests/, with the images that the test cluster has."""
    text = (MANIFESTS / name).read_text()
    text = re.sub(r"(?<=\s)ridealong:\d\S*", RIDEALONG_IMAGE, text)
    return re.sub(r"image: (?![&*])\S+", f"image: {APPS_IMAGE}", text)


def parsed(text):
    return list(YAML(typ="safe").load_all(text))


def container(script, name="app", **more):
    return {
        "name": name,
        "image": APPS_IMAGE,
        "command": ["sh", "-c", script.replace("$$", "$$$$")],
        "env": [{"name": "UID_", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "securityContext": RESTRICTED,
    } | more


def template(name, script=IDLE, volume=None, settings=None, **spec):
    asked = {"volumes": "data", "secret": "ridealong", "lease-ttl": "10s"} | (settings or {})
    user = {"runAsUser": 1000, "runAsGroup": 1000, "runAsNonRoot": True}
    return {
        "metadata": {
            "labels": {"app": name},
            "annotations": {f"ridealong.dev/{key}": value for key, value in asked.items()},
        },
        "spec": {
            "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container(script)],
            "volumes": [{"name": "data"} | (volume or {"emptyDir": {}})],
        }
        | spec,
    }


def _workload(version, kind, name, spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def stateful_set(name, *arguments, **options):
    selector = {"matchLabels": {"app": name}}
    spec = {"selector": selector, "template": template(name, *arguments, **options)}
    return _workload("apps/v1", "StatefulSet", name, spec)


def deployment(name, *arguments, **options):
    spec = stateful_set(name, *arguments, **options)["spec"] | {"strategy": {"type": "Recreate"}}
    return _workload("apps/v1", "Deployment", name, spec)


def job(name, script, **options):
    spec = {"template": template(name, script, restartPolicy="Never", **options)}
    return _workload("batch/v1", "Job", name, spec | {"backoffLimit": 0})


def cron_job(name, script):
    spec = {"schedule": "@yearly", "concurrencyPolicy": "Forbid"}
    return _workload(
        "batch/v1", "CronJob", name, spec | {"jobTemplate": {"spec": job(name, script)["spec"]}}
    )


def bare_pod(name):
    pod = template(name)
    return pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}}


def lines_of(pod, writer):
    """What `writer` wrote, as `pod` has it."""
    lines = map(str.split, pod.run("cat /data/lines").splitlines())
    return [line[1] for line in lines if line[0] == writer.uid]
