"""`migrate`, with Redis as the app and a client that writes throughout."""

import json
import signal
import sys

import pytest

from tests.cluster import chart, kube, volume_type
from tests.cluster.claims import on_a_local_claim
from tests.cluster.harness.layout import RIDEALONG_IMAGE
from tests.cluster.kube import call, kubectl, until
from tests.cluster.redis_client import REDIS, Client
from tests.cluster.workloads import IDLE, container, deployment, stateful_set

DESCRIBE = "cd /data; find odd -printf '%p %y %U:%G %m %n %T@\\n' | sort; cat odd/file"
# With the modes that the kubelet gives to an old claim's files at each start.
FILL = "umask 2; cd /data; mkdir odd; cd odd; echo text > file; ln file twin; ln -s /none link"
FOR_EMPTY_DIRS = ("--volumes", "data", "--secret", "ridealong", "--image", RIDEALONG_IMAGE)


@pytest.fixture(scope="module")
def driver():
    with volume_type.installed(naming="claim") as settings:
        yield settings


def migrate(space, *arguments, **options):
    return kube.ridealong("migrate", *arguments, "-n", space.name, **options)


def killed_at_each_step(space, tmp_path, *arguments):
    """Returns the steps at which it died, once a run has ended by itself."""
    (seen := tmp_path / "seen").write_text("")
    command = (sys.executable, "-m", "tests.cluster.killed", seen, "migrate", *arguments)
    while (done := call(*command, "-n", space.name, check=False)).returncode:
        assert done.returncode == -signal.SIGKILL, f"{done.stderr}{seen.read_text()}"
    return seen.read_text()


def redis_on_claims(space, replicas=1):
    app = chart.plain(on_a_local_claim(space, replicas))
    app["spec"]["template"]["spec"]["containers"] = [REDIS]
    return app


def client_of(space, pod):
    return Client(space, pod, {"statefulset.kubernetes.io/pod-name": pod})


def volume_of(space, claim):
    name = space.get("pvc", claim)["spec"]["volumeName"]
    return json.loads(kubectl("get", "pv", name, "-ojson"))


def versions(space):
    template = "-ojsonpath={.items[*].metadata.uid} {.items[*].metadata.generation}"
    return space.kubectl("get", "statefulsets,deployments,pods,pvc,configmaps", template)


def helm(space, folder, *objects):
    (folder / "templates").mkdir(exist_ok=True)
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: app, version: 1.0.0}")
    (folder / "templates/all.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
    call("helm", "upgrade", "--install", "app", folder, "-n", space.name, "--wait", "--timeout=3m")


def test_a_charts_stateful_set_moves_pod_by_pod_upgrades_and_goes_back(space, driver, tmp_path):
    app = redis_on_claims(space, replicas=3)
    app["spec"]["persistentVolumeClaimRetentionPolicy"] = {"whenDeleted": "Delete"}
    helm(space, tmp_path, app)
    space.ready("app-2").run("echo scaled away > /data/note")
    app["spec"]["replicas"] = 2
    helm(space, tmp_path, app)
    until(lambda: len(space.pods()) == 2, "the third pod to go")
    (first := space.ready("app-0")).run(FILL)
    described, old = first.run(DESCRIBE), volume_of(space, "data-app-0")["metadata"]["name"]
    kubectl("patch", "pv", old, "-p", '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}')

    before = versions(space)
    plan = migrate(space, "statefulset/app", "--dry-run").stdout
    assert f"Set the PersistentVolume {old} to Retain" in plan and "data-app-2" in plan
    assert versions(space) == before

    with client_of(space, "app-0") as zero, client_of(space, "app-1") as one:
        said = migrate(space, "sts/app", "--window", "5s").stdout
        assert f"ridealong migrate statefulset/app -n {space.name} --undo" in said
        moved = space.ready("app-0")
        assert not zero.lost(moved) and not one.lost(space.ready("app-1"))
        assert (moved.run(DESCRIBE), moved.node) == (described, first.node)
        context = volume_of(space, "data-app-0")["spec"]["csi"]["volumeAttributes"]
        assert (context["name"], context["window"]) == (f"{space.name}/claim/data-app-0", "5s")
        assert volume_of(space, "data-app-0")["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        assert "Nothing" in migrate(space, "app").stdout

        app["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] = "ridealong"
        app["spec"]["template"]["metadata"]["labels"]["version"] = "2"
        app["spec"]["replicas"] = 3
        kubectl("cordon", first.node)
        helm(space, tmp_path, app)
        upgraded = space.ready("app-0", after=moved)
        assert not zero.lost(upgraded)
        assert upgraded.node != first.node
        assert space.ready("app-2").run("cat /data/note") == "scaled away\n"
    kubectl("uncordon", first.node)

    upgraded.run("touch /data/later")
    kept = json.loads(migrate(space, "app", "--undo", "--json").stdout)["kept_volumes"]
    assert (back := space.ready("app-0")).run(f"{DESCRIBE}; ls later || true") == described
    assert back.whole["metadata"]["labels"]["version"] == "2"
    volume = volume_of(space, "data-app-0")
    assert volume["metadata"]["name"] == old
    assert volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
    assert kubectl("get", "pv", kept["data-app-0"], "-ojsonpath={.status.phase}") == "Released"
    template = space.get("statefulset", "app")["spec"]["volumeClaimTemplates"][0]
    assert template["spec"]["storageClassName"] == space.name


@pytest.mark.timeout(1200)
def test_a_claims_migration_is_killed_at_each_step_and_loses_nothing(space, driver, tmp_path):
    space.apply(redis_on_claims(space))
    with client_of(space, "app-0") as client:
        steps = killed_at_each_step(space, tmp_path, "statefulset/app")
        assert "--last" in steps and f"POST /apis/apps/v1/namespaces/{space.name}" in steps
        assert not client.lost(space.ready("app-0"))
    assert space.kubectl("get", "pods,pvc", "-oname").split() == [
        *("pod/app-0", "persistentvolumeclaim/data-app-0")
    ]
    assert volume_of(space, "data-app-0")["spec"]["storageClassName"] == "ridealong"


def test_a_restricted_deployment_is_refused_then_fails_safely_and_then_moves(
    space, driver, tmp_path
):
    space.enforce("restricted")
    template = redis_on_claims(space)["spec"]["volumeClaimTemplates"][0]
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | template
    source = {"persistentVolumeClaim": {"claimName": "data"}}
    app = chart.plain(deployment("app", volume=source, containers=[REDIS]))
    app["spec"]["template"]["spec"]["securityContext"]["fsGroup"] = 1000
    helm(space, tmp_path, claim, app)
    space.ready("app-").run(FILL)
    described = space.ready("app-").run(DESCRIBE)

    spec = app["spec"]["template"]["spec"] | {"containers": [container(IDLE)]}
    space.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "backup"}, "spec": spec})
    refused = migrate(space, "deploy/app", check=False)
    assert refused.returncode == 34 and "the pod backup has it too" in refused.stderr
    space.kubectl("delete", "pod", "backup")

    with Client(space, "app", {"app": "app"}) as client:
        # As it stops, the app leaves a file that nobody can read.
        hook = {"preStop": {"exec": {"command": ["sh", "-c", "cd /data; date > bad; chmod 0 bad"]}}}
        app["spec"]["template"]["spec"]["containers"] = [REDIS | {"lifecycle": hook}]
        helm(space, tmp_path, claim, app)
        failed = migrate(space, "deploy/app", check=False)
        assert failed.returncode == 27 and "bad" in failed.stderr.splitlines()[-1]
        pod = space.ready("app-")
        assert not client.lost(pod)
        assert volume_of(space, "data")["spec"]["storageClassName"] == space.name

        app["spec"]["template"]["spec"]["containers"] = [REDIS]
        helm(space, tmp_path, claim, app)
        space.ready("app-", after=pod).run("rm -f /data/bad")
        assert json.loads(migrate(space, "deploy/app", "--json").stdout)["downtime_s"]["data"] > 0

        claim["spec"]["storageClassName"] = "ridealong"
        app["spec"]["template"]["metadata"]["labels"]["version"] = "2"
        helm(space, tmp_path, claim, app)
        pod = space.ready("app-")
        assert not client.lost(pod)
    assert pod.run(DESCRIBE) == described
    assert volume_type.listed(space)[pod.name]["risk"] is None


@pytest.mark.timeout(1200)
def test_empty_dirs_are_kept_through_a_kill_at_each_step(space, tmp_path):
    app = chart.plain(stateful_set("app", containers=[REDIS]))
    app["spec"]["replicas"] = 2
    space.apply(app)
    with client_of(space, "app-0") as zero, client_of(space, "app-1") as one:
        space.ready("app-0").run(FILL)
        described = space.ready("app-0").run(DESCRIBE)

        steps = killed_at_each_step(space, tmp_path, "statefulset/app", *FOR_EMPTY_DIRS)

        assert "--last" in steps and f"DELETE /api/v1/namespaces/{space.name}/pods/app-0" in steps
        pod = space.ready("app-0")
        assert not zero.lost(pod) and not one.lost(space.ready("app-1"))
    assert pod.run(DESCRIBE) == described
    assert (pod.status()["restore"]["outcome"], pod.status()["restore"]["lost_after"]) == (
        *("restored", None),
    )
    assert space.get("statefulset", "app")["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    kube.ridealong("status", "-n", space.name, "--check")


def test_a_deployments_empty_dir_outlives_a_failed_last_save(space):
    space.enforce("restricted")
    password = {"RIDEALONG_PASSWORD_FILE": "/ridealong/secret/password", "password": kube.PASSWORD}
    space.set_secret(**space.settings | password | {"RIDEALONG_PASSWORD": ""})
    once = "cd /data; test -e stopped || (date > stopped; chmod 0 stopped)"
    hook = {"preStop": {"exec": {"command": ["sh", "-c", once]}}}
    app = chart.plain(deployment("app", containers=[REDIS | {"lifecycle": hook}]))
    del app["spec"]["strategy"]
    space.apply(app)
    with Client(space, "app", {"app": "app"}) as client:
        old = space.ready("app-")
        assert "it has: data" in migrate(space, "app", check=False).stderr

        failed = migrate(space, "app", *FOR_EMPTY_DIRS, check=False)
        assert failed.returncode == 27 and "stopped" in failed.stderr.splitlines()[-1]
        assert not client.lost(old)

        old.run("chmod 600 /data/stopped")
        assert "Migrated." in migrate(space, "app").stdout
        new = space.ready("app-", after=old)
        assert not client.lost(new)
    assert new.status()["restore"]["outcome"] == "restored"
    assert "Nothing" in migrate(space, "app", *FOR_EMPTY_DIRS).stdout


def test_with_the_documented_rights_root_copies_an_exclusive_claim_and_a_native_sidecars_folder(
    space, driver, tmp_path
):
    app = redis_on_claims(space)
    app["spec"]["volumeClaimTemplates"][0]["spec"]["accessModes"] = ["ReadWriteOncePod"]
    for name in kubectl("get", "pv", "-oname").split():
        if space.name in name:
            kubectl("patch", name, "-p", '{"spec": {"accessModes": ["ReadWriteOncePod"]}}')
    logs = [{"name": "logs", "mountPath": "/logs"}]
    bulk = "head -c 12M /dev/urandom > bulk"  # which takes 20 minutes, unless the limit is lifted
    limit = "--upload-limit", "10kB"
    farewell = f"trap 'cd /logs; {bulk}; echo bye >> last; exit' TERM; sleep 10000 & wait"
    beside = container(farewell, "beside", volumeMounts=logs, restartPolicy="Always")
    app["spec"]["template"]["spec"] = {
        "initContainers": [beside],
        "containers": [container(IDLE, securityContext={})],
        "volumes": [{"name": "logs", "emptyDir": {}}],
    }
    space.apply(app)
    space.ready("app-0").run(
        f"{FILL}; (cd ..; {bulk}); chown -hR 1234:4321 .; chmod 0 file; chmod 2700 ."
    )
    described = space.ready("app-0").run(DESCRIBE)

    def grant(where, name, verbs, resources):
        kubectl("create", "clusterrole", f"{space.name}-{name}", verbs, f"--resource={resources}")
        kind = ("rolebinding", "-n", where) if where else ("clusterrolebinding",)
        role = f"--clusterrole={space.name}-{name}"
        kubectl("create", *kind, f"{space.name}-{name}", role, account)

    account = f"--serviceaccount={space.name}:default"
    space.kubectl("create", "rolebinding", "admin", "--clusterrole=admin", account)
    grant(None, "classes", "--verb=list", "storageclasses")
    as_user = ("--kubeconfig", kube.kubeconfig_for(space.name, "default", tmp_path))
    denied = migrate(space, "app", *as_user, "--image", RIDEALONG_IMAGE, check=False)
    assert denied.returncode == 36 and "patch persistentvolumes" in denied.stderr
    grant(None, "volumes", "--verb=get,list,patch", "persistentvolumes")
    grant(None, "drivers", "--verb=get", "csidrivers")
    grant(chart.HOME, "image", "--verb=get", "deployments")
    grant(chart.HOME, "pods", "--verb=list", "pods")
    grant(chart.HOME, "exec", "--verb=get,create", "pods/exec")
    grant(space.name, "inside", "--verb=patch", "pods/ephemeralcontainers")

    assert "once its pod has stopped" in migrate(space, "app", *as_user, *limit).stdout
    assert space.ready("app-0").run(DESCRIBE) == described

    migrate(space, "app", *as_user, *limit, "--volumes", "logs", "--secret", "ridealong")
    assert space.ready("app-0").run("cat /logs/last", "beside") == "bye\n"
    assert space.ready("app-0").run(DESCRIBE) == described


def killed_at(text, space, tmp_path, *arguments):
    (seen := tmp_path / "seen").write_text("")
    command = (sys.executable, "-m", "tests.cluster.killed", seen, "migrate", *arguments)
    done = call(*command, "-n", space.name, check=False, env={"ONLY_AT": text})
    assert done.returncode == -signal.SIGKILL, done.stderr


def test_meddling_between_runs_loses_nothing_of_a_claim(space, driver, tmp_path):
    space.apply(app := redis_on_claims(space))
    with client_of(space, "app-0") as client:
        killed_at("migrate-copy", space, tmp_path, "app")
        assert "use --abort" in migrate(space, "app", "--undo", check=False).stderr
        assert "stays in the volume" in migrate(space, "app", "--abort").stdout
        assert migrate(space, "app", "--abort", check=False).returncode == 2

        # The copy is verified, and then the old manifest is applied again, with one more pod.
        killed_at("Deleting the old", space, tmp_path, "app")
        app["spec"]["replicas"] = 2
        space.apply(app)
        space.ready("app-1").run("echo newcomer > /data/note")
        client.await_service()
        space.kubectl("delete", "pvc", "data-app-0", "--wait=false")

        migrate(space, "app")
        assert not client.lost(space.ready("app-0"))
    assert space.ready("app-1").run("cat /data/note") == "newcomer\n"
    classes = space.kubectl("get", "pvc", "-ojsonpath={.items[*].spec.storageClassName}")
    assert classes == "ridealong ridealong"


def test_a_pod_that_something_else_ends_is_never_called_migrated(space, tmp_path):
    app = chart.plain(stateful_set("app"))
    app["spec"]["replicas"] = 2
    space.apply(app)
    (last := space.ready("app-1")).run("echo saved > /data/note")
    killed_at("Replacing app-1", space, tmp_path, "app", *FOR_EMPTY_DIRS)
    last.delete()
    empty = space.ready("app-1", after=last)

    refused = migrate(space, "app", check=False)
    assert refused.returncode == 37 and "it started empty" in refused.stderr
    empty.delete()
    assert space.ready("app-1", after=empty).run("cat /data/note") == "saved\n"

    (first := space.ready("app-0")).delete()
    space.ready("app-0", after=first)
    finished = migrate(space, "app", check=False)
    assert finished.returncode == 37 and "ended app-0 before the last save" in finished.stderr
    assert space.get("statefulset", "app")["spec"]["updateStrategy"]["type"] == "RollingUpdate"
