"""The volume type, installed as a user installs it, and workloads that name only its class."""

import json
import secrets
from contextlib import contextmanager

from tests.cluster import chart, kube
from tests.cluster.chart import HOME
from tests.cluster.harness.layout import STORE_ENV
from tests.cluster.kube import Pod, kubectl, until
from tests.cluster.workloads import IDLE, stateful_set

WINDOW_S = 5
PLUGINS = ("-n", HOME, "-l", "app.kubernetes.io/name=ridealong-node")


@contextmanager
def installed(chart_values=None, **parameters):
    """Yields the settings that reach the class's store."""
    kube.store().create_bucket(Bucket=(bucket := f"claims-{secrets.token_hex(4)}"))
    settings = STORE_ENV | {
        "RIDEALONG_STORE": f"s3://{bucket}",
        "RIDEALONG_PASSWORD": kube.PASSWORD,
    }
    kubectl("create", "namespace", HOME, check=False)
    set_secret("store", settings)
    values = {f"csi.parameters.{name}": value for name, value in parameters.items()}
    values |= {"csi.secret": "store", "csi.poolKeepFree": "0%", "pollInterval": "1s"}
    chart.install(**values | (chart_values or {}))
    try:
        yield settings
    finally:
        chart.uninstall()


def set_secret(name, values):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    kubectl("-n", HOME, "apply", "-f", "-", input=json.dumps(secret | {"stringData": values}))


def plugin_on(node, after=None):
    def found():
        pods = map(Pod, json.loads(kubectl("get", "pods", *PLUGINS, "-ojson"))["items"])
        ready = (pod for pod in pods if pod.node == node and pod.ready)
        return next((pod for pod in ready if not after or pod.uid != after.uid), None)

    return until(found, f"the plugin of {node}")


def logs():
    flags = ("-n", HOME, "--tail=40", "--prefix", "--request-timeout=5s", "--ignore-errors")
    labels = (f"-lapp.kubernetes.io/name={name}" for name in ("ridealong-node", chart.NAME))
    return "".join(kubectl("logs", label, *flags, check=False) for label in labels)


def listed(space):
    found = json.loads(kube.ridealong("status", "-n", space.name, "--json").stdout)
    return {pod["pod"]: pod for pod in found["pods"]}


def await_standby(space, pod, node=None, timeout_s=180):
    """Returns the node on which each of the pod's claims has its one standby, caught up."""

    def found():
        copies = listed(space).get(pod.name, {}).get("standbys", ())
        places = {(copy["node"], copy["state"]) for copy in copies}
        place, state = places.pop() if len(places) == 1 else (None, None)
        return state == "following" and place != pod.node and node in (None, place) and place

    return until(found, f"a standby of {pod.name}", timeout_s)


def claim_spec(size="1Gi", mode="ReadWriteOnce", **more):
    usual = {"storageClassName": "ridealong", "accessModes": [mode]}
    return usual | {"resources": {"requests": {"storage": size}}} | more


def claim(name, annotations=None, **spec):
    metadata = {"name": name, "annotations": annotations or {}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    return kind | {"metadata": metadata, "spec": claim_spec(**spec)}


def on_a_claim(name, script=IDLE, claim=None, **spec):
    app = chart.plain(stateful_set(name, script, volumes=[], **spec))
    app["spec"]["template"]["spec"]["securityContext"]["fsGroup"] = 1000
    app["spec"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": claim or claim_spec()}
    ]
    return app


def events(space, reason):
    found = space.kubectl("get", "events", f"--field-selector=reason={reason}", "-ojson")
    return {e["involvedObject"]["name"]: e["message"] for e in json.loads(found)["items"]}
