"""The controller, installed as a user installs it."""

import json
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.harness.layout import RIDEALONG_IMAGE
from tests.cluster.kube import Pod, call, kubectl, until
from tests.cluster.workloads import MANIFESTS

HOME = "ridealong-system"
NAME = "ridealong-controller"
CONFINED = {"nodeSelector.controller": "here"}


def install(folder=MANIFESTS / "chart", **values):
    flags = [f"--set={key}={value}" for key, value in ({"image": RIDEALONG_IMAGE} | values).items()]
    chart = ("ridealong", folder, "-n", HOME, "--create-namespace")
    call("helm", "upgrade", "--install", *chart, *flags, "--wait", "--timeout=3m")


def uninstall():
    call("helm", "uninstall", "ridealong", "-n", HOME, "--ignore-not-found", "--wait")
    until(lambda: not replicas(), "the controller to be gone")


def replicas(*flags):
    listed = kubectl("-n", HOME, "get", "pods", *flags, "-ojson")
    return [Pod(pod) for pod in json.loads(listed)["items"]]


def await_replicas():
    until(lambda: [pod.ready for pod in replicas()] == [True, True], "both replicas")


def spread():
    """A replica made while one node was down shares the other with its twin, and stays there."""

    def apart():
        ready = [pod for pod in replicas(f"-lapp.kubernetes.io/name={NAME}") if pod.ready]
        if len(ready) == 2 and ready[0].node == ready[1].node:
            ready[0].delete()
        return len({pod.node for pod in ready}) == 2

    until(apart, "a replica on each node")


def keep_on(*nodes):
    """For a chart that was installed with CONFINED. The leader is on the first node."""
    kubectl("label", "nodes", "--all", "controller-")
    kubectl("label", "nodes", *nodes, "controller=here")

    def placed():
        found = [pod for pod in replicas(f"-lapp.kubernetes.io/name={NAME}") if pod.ready]
        if len(found) == 2 and {pod.node for pod in found} != set(nodes):
            min(found, key=lambda pod: pod.node in nodes).delete()
        elif len(found) == 2 and (first := leader()).node != nodes[0]:
            first.delete()
        else:
            return len(found) == 2
        return False

    until(placed, f"the controller to be on {nodes}")


def leader():
    def holder():
        held = kubectl("-n", HOME, "get", "lease", NAME, "-ojsonpath={.spec.holderIdentity}")
        return next((pod for pod in replicas() if held.startswith(f"{pod.name}_")), None)

    return until(holder, "a leader")


def metrics(pod):
    text = kubectl("get", "--raw", f"/api/v1/namespaces/{HOME}/pods/{pod.name}:9478/proxy/metrics")
    return {
        " ".join([s.name.removeprefix("ridealong_controller_"), *s.labels.values()]): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


@contextmanager
def stopped():
    kubectl("-n", HOME, "scale", "deployment", NAME, "--replicas=0")
    try:
        until(lambda: not replicas(), "the controller to stop")
        yield
    finally:
        kubectl("-n", HOME, "scale", "deployment", NAME, "--replicas=2")
        await_replicas()


def policy(name, apps=None, **spec):
    """For the pods whose label `app` is one of `apps`, or else its own name."""
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": apps or [name]}]}
    usual = {"selector": selector, "volumes": ["data"], "secret": "ridealong"}
    settings = {"lease-ttl": "10s"} | spec.pop("settings", {})
    return {
        "apiVersion": "ridealong.dev/v1alpha1",
        "kind": "SnapshotPolicy",
        "metadata": {"name": name},
        "spec": usual | spec | {"settings": settings},
    }


def adopt(space, *policies):
    space.apply(*policies)
    space.kubectl("wait", "--for=condition=Ready", "snapshotpolicies", "--all", "--timeout=90s")


def plain(workload):
    """With nothing of ridealong's."""
    spec = workload["spec"].get("jobTemplate", workload)["spec"]
    del spec.get("template", workload)["metadata"]["annotations"]
    return workload
