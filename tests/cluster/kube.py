"""The cluster as a test sees it: kubectl, ridealong, and a namespace with a bucket of its own."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

import boto3

from tests.cluster.harness import hosts, network, pki
from tests.cluster.harness.layout import ADDRESS, NODES, RIDEALONG_IMAGE, SPARE, STORE_ENV
from tests.support import waiting

PASSWORD = "test-password"
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
LOST = "ridealong.dev/node-lost"


def until(condition, what, timeout_s=180):
    """Asks seldom, since most questions start a process."""

    def slowly():
        return condition() or time.sleep(0.4)

    return waiting.until(slowly, what, timeout_s)


def call(*command, input=None, check=True, env=None):
    done = subprocess.run(
        list(map(str, command)),
        input=input,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
    )
    assert not (check and done.returncode), f"{command}:\n{done.stdout}{done.stderr}"
    return done


def kubectl(*arguments, **options):
    return call("kubectl", *arguments, **options).stdout


def ridealong(*arguments, **options):
    return call("ridealong", *arguments, **options)


def other(node):
    return next(name for name in NODES if name != node)


def node_is_ready(node):
    ready = '{.status.conditions[?(@.type=="Ready")].status}'
    return kubectl("get", "node", node, "-o", f"jsonpath={ready}", check=False) == "True"


def kill_node(node):
    hosts.kill(node)
    network.remove(node)


def give_up_on(node):
    """What an operator does about a dead node."""
    until(lambda: not node_is_ready(node), f"{node} to be missed")
    kubectl("taint", "node", node, OUT_OF_SERVICE)


def heartbeat(node):
    renewed = "-ojsonpath={.spec.renewTime}"
    return kubectl("-n", "kube-node-lease", "get", "lease", node, renewed, check=False)


def taints(node):
    return kubectl("get", "node", node, "-ojsonpath={.spec.taints[*].key}").split()


def revive(node):
    """Its Ready condition may still be the one from before it was lost."""
    last, was_killed = heartbeat(node), not hosts.first_process(node)
    if was_killed:
        network.add(node)
        hosts.start(node)
    network.heal(node)
    if was_killed or LOST in taints(node):
        until(lambda: heartbeat(node) != last, f"a heartbeat of {node}")
    until(lambda: node_is_ready(node), f"{node} to be ready")


def mend_nodes():
    for node in (*NODES, *[SPARE] * bool(heartbeat(SPARE))):
        revive(node)
        for taint in (OUT_OF_SERVICE, LOST):
            kubectl("taint", "node", node, f"{taint}-", check=False)
        kubectl("uncordon", node)


@contextmanager
def third_node():
    revive(SPARE)
    try:
        yield SPARE
    finally:
        kill_node(SPARE)
        kubectl("delete", "node", SPARE)
        kubectl("-n", "kube-node-lease", "delete", "lease", SPARE, "--ignore-not-found")
        on_it = f"--field-selector=spec.nodeName={SPARE}"
        kubectl("delete", "pods", "-A", on_it, "--force", "--grace-period=0")


@contextmanager
def unable_to_reach(host, node):
    hosts.run_on(node, "ip", "route", "add", "blackhole", ADDRESS[host])
    try:
        yield
    finally:
        hosts.run_on(node, "ip", "route", "del", "blackhole", ADDRESS[host])


def store():
    return boto3.client(
        "s3",
        endpoint_url=STORE_ENV["AWS_ENDPOINT_URL"],
        aws_access_key_id=STORE_ENV["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=STORE_ENV["AWS_SECRET_ACCESS_KEY"],
        region_name=STORE_ENV["AWS_REGION"],
    )


def await_store():
    def answers():
        try:
            return store().list_buckets()
        except Exception:  # refused, reset or still starting
            return False

    until(answers, "the store")


@contextmanager
def store_down():
    hosts.kill("store")
    try:
        yield
    finally:
        hosts.start("store")
        await_store()


def kubeconfig_for(namespace, account, folder):
    token = kubectl("-n", namespace, "create", "token", account).strip()
    return pki.write_kubeconfig(folder / f"{account}.conf", {"token": token})


class Namespace:
    def __init__(self, name):
        self.name = name
        self.settings = STORE_ENV | {
            "RIDEALONG_STORE": f"s3://{name}",
            "RIDEALONG_PASSWORD": PASSWORD,
        }
        store().create_bucket(Bucket=name)
        kubectl("create", "namespace", name)
        self.set_secret(**self.settings)
        until(lambda: self.get("serviceaccount", "default"), "the default account")

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.name, *arguments, **options)

    def enforce(self, level):
        kubectl("label", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def set_secret(self, **values):
        metadata = {"name": "ridealong"}
        self.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}
        )

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, objects)))

    def protect(self, manifest, *flags):
        """As a user does it."""
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        injected = ridealong("inject", "-", "--image", RIDEALONG_IMAGE, *flags, input=text).stdout
        self.kubectl("apply", "-f", "-", input=injected)

    def get(self, kind, name):
        found = self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json")
        return json.loads(found) if found else None

    def pods(self):
        return json.loads(self.kubectl("get", "pods", "-o", "json"))["items"]

    def ready(self, prefix, after=None):
        """Wait for a ready pod whose name starts so, and which is not `after`."""

        def found():
            for pod in map(Pod, self.pods()):
                if (
                    pod.name.startswith(prefix)
                    and pod.ready
                    and not (after and after.uid == pod.uid)
                ):
                    return pod
            return None

        return until(found, f"a ready {prefix}")

    def ask_store(self, pod_name, *arguments):
        """From outside the pod."""
        env = self.settings | {"RIDEALONG_NAME": f"{self.name}/{pod_name}"}
        return ridealong(*arguments, env=env).stdout

    def story(self):
        """For the report of a failed test."""
        logs = ("--all-containers", "--prefix", "--tail=30", "--ignore-errors")
        return self.kubectl("get", "events,pods", "-o", "wide") + "".join(
            self.kubectl(
                "logs", pod["metadata"]["name"], *logs, "--request-timeout=5s", check=False
            )
            for pod in self.pods()
        )

    def remove(self):
        kinds = "statefulsets,deployments,jobs,cronjobs,poddisruptionbudgets"
        self.kubectl("delete", kinds, "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")
        kubectl("delete", "namespace", self.name, "--wait=false")


class Pod:
    def __init__(self, whole):
        self.whole = whole
        self.name = whole["metadata"]["name"]
        self.namespace = whole["metadata"]["namespace"]
        self.uid = whole["metadata"]["uid"]
        self.node = whole["spec"].get("nodeName")
        self.ip = whole["status"].get("podIP")
        conditions = {c["type"]: c["status"] for c in whole["status"].get("conditions", [])}
        leaving = "deletionTimestamp" in whole["metadata"]
        self.ready = conditions.get("Ready") == "True" and not leaving

    def container(self, name):
        kinds = ("initContainerStatuses", "containerStatuses")
        statuses = [status for kind in kinds for status in self.whole["status"].get(kind, [])]
        return next((status for status in statuses if status["name"] == name), {})

    def run(self, script, container="app"):
        target = ("-n", self.namespace, self.name, "-c", container)
        return kubectl("exec", *target, "--", "sh", "-c", script)

    def flush(self):
        self.run("ridealong flush", "ridealong")

    def status(self):
        path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}:9477/proxy/status"
        return json.loads(kubectl("get", "--raw", path))

    def delete(self, *flags):
        kubectl("-n", self.namespace, "delete", "pod", self.name, "--wait=false", *flags)
