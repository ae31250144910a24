"""`names` and `destroy --if-unused` under the shipped role, and the docs' drill as a CronJob."""

import json

from tests.cluster import kube, volume_type, workloads
from tests.cluster.harness.layout import KUBECONFIG, RIDEALONG_IMAGE
from tests.cluster.kube import kubectl, ridealong, until
from tests.e2e.test_cleaning_up import SCRIPT
from tests.e2e.test_drill import cron_job


def uses(env):
    patiently = "--kubeconfig", env.get("KUBECONFIG", KUBECONFIG)
    listed = json.loads(ridealong("names", "--json", *patiently, env=env).stdout)
    return {row["name"]: row["use"] for row in listed["names"] if row["state"] != "destroyed"}


def test_the_docs_script_keeps_what_is_scaled_to_zero_and_destroys_what_was_deleted(
    space, tmp_path
):
    kept, gone = f"{space.name}/kept-0", f"{space.name}/gone-0"
    for name in ("kept", "gone"):
        space.protect(workloads.stateful_set(name))
    space.ready("kept-0"), space.ready("gone-0")
    space.kubectl("scale", "statefulset/kept", "--replicas=0")
    space.kubectl("delete", "statefulset/gone")
    until(lambda: not space.pods(), "the pods to go")
    space.kubectl("create", "serviceaccount", "cleaner")
    env = space.settings | {"KUBECONFIG": str(kube.kubeconfig_for(space.name, "cleaner", tmp_path))}

    assert uses(env) == {kept: "unknown", gone: "unknown"}
    refused = ridealong("destroy", "--name", gone, "--if-unused", "--yes", env=env, check=False)
    assert refused.returncode == 43, refused.stderr

    roles = workloads.parsed(workloads.shipped("rbac.yaml"))
    role = next(each for each in roles if each["metadata"]["name"] == "ridealong-names")
    space.apply(role | {"metadata": {"name": space.name}})
    binding = f"--clusterrole={space.name}", f"--serviceaccount={space.name}:cleaner"
    kubectl("create", "clusterrolebinding", space.name, *binding)
    try:
        # Another test's pods may still be going, with Secrets that this role cannot read.
        until(lambda: uses(env) == {kept: "used", gone: "unused"}, "the role to work")
        kube.call("bash", "-c", SCRIPT, env=env | {"IDLE": "0 days"})
        assert uses(env) == {kept: "used"}
    finally:
        kubectl("delete", "clusterrolebinding,clusterrole", space.name)


def test_a_claims_drill_reaches_its_plugin_and_its_released_volume_keeps_the_name(space):
    space.enforce("restricted")
    with volume_type.installed() as settings:
        space.apply(volume_type.on_a_claim("app"))
        (pod := space.ready("app-0")).run("echo kept > /data/note")
        ridealong("flush", "--claim", "data-app-0", "-n", space.name)
        (name,) = uses(settings)

        space.set_secret(**settings)
        drill = cron_job()
        (container,) = drill["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
        # The test cluster's image has no sqlite3.
        container |= {"image": RIDEALONG_IMAGE, "args": [f"--name={name}", "--run=grep kept note"]}
        space.apply(drill)
        space.kubectl("create", "job", "now", "--from=cronjob/notes-drill")
        space.kubectl("wait", "job/now", "--for=condition=Complete", "--timeout=100s")
        plugin = volume_type.plugin_on(pod.node)
        path = f"/api/v1/namespaces/{plugin.namespace}/pods/{plugin.name}:9477/proxy/metrics"
        metric = f'ridealong_last_drill_success{{claim="{space.name}/data-app-0"'
        until(lambda: metric in kubectl("get", "--raw", path), "the drill's metric")

        volume = space.get("pvc", "data-app-0")["spec"]["volumeName"]
        retain = {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}
        kubectl("patch", "pv", volume, "-p", json.dumps(retain))
        space.kubectl("delete", "jobs,cronjobs,statefulsets", "--all", "--cascade=foreground")
        space.kubectl("delete", "pvc", "data-app-0")
        assert uses(settings) == {name: "used"}
        kubectl("delete", "pv", volume)
        until(lambda: uses(settings) == {name: "unused"}, "the name to be unused")
