"""`--pod` with a real relay process. A stand-in for the API starts it, as a kubelet would."""

import os
import queue
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from backends.errors import BadSettings
from cluster.errors import ApiError, ClusterUnavailable
from cluster.pods import Pod
from cluster.relay import connection, restart, target
from ridealong import forwarding
from ridealong.cli import invoke
from snapshots.errors import NoSuchSnapshot
from tests.support import trees
from tests.support.pods import Site


class Stream:
    def __init__(self, process):
        self.process, self._received, self.exit_code = process, queue.Queue(), None
        for channel, pipe in ((1, process.stdout), (2, process.stderr)):
            threading.Thread(target=self._read, args=(channel, pipe), daemon=True).start()
        self._open = 2

    def _read(self, channel, pipe):
        while data := pipe.read(32 << 10):
            self._received.put((channel, data))
        self._received.put(None)

    def send(self, data):
        self.process.stdin.write(data)

    def receive(self, timeout_s):
        while self._open:
            if received := self._received.get(timeout=timeout_s):
                return received
            self._open -= 1
        self.exit_code = self.process.wait()
        return None


def pod_object(name="app-0"):
    env = [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
    mounts = [{"name": each, "mountPath": f"/{each}"} for each in ("data", "secret")]
    sidecar = {"name": "ridealong", "image": "ours", "env": env, "volumeMounts": mounts}
    volumes = [{"name": "data", "emptyDir": {}}, {"name": "secret", "secret": {"secretName": "s"}}]
    return {
        "metadata": {"name": name, "namespace": "shop", "uid": "1", "labels": {"app": "app"}},
        "spec": {"containers": [{"name": "app"}, sidecar], "volumes": volumes, "nodeName": "n1"},
        "status": {"containerStatuses": [{"name": "ridealong", "state": {"running": {}}}]},
    }


class Cluster:
    namespace = "shop"

    def __init__(self, pod):
        self.pod, self.program = pod, [sys.executable, "-m", "ridealong"]

    def get(self, path):
        if path != "/api/v1/namespaces/shop/pods/app-0":
            raise ApiError(404, "not found")
        return pod_object()

    @contextmanager
    def stream(self, namespace, pod, container, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = self.pod.environment() | {"TZ": "UTC"}
        process = subprocess.Popen([*self.program, *command[1:]], env=env, bufsize=0, **pipes)
        try:
            yield Stream(process)
        finally:
            process.stdin.close()
            process.wait()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with closing(Site(tmp_path, None, "file")) as site:
        cluster = Cluster(site.pod("pod"))
        monkeypatch.setattr(forwarding, "connect", lambda *_: cluster)
        monkeypatch.setattr("ridealong.logs.set_up", lambda level: None)
        monkeypatch.setattr("ridealong.signals.raise_on_stop", lambda: None)
        yield cluster


def test_an_export_is_exact_and_bytes_and_names_cross_unchanged(cluster, tmp_path, capfdbinary):
    trees.fill_awkwardly(data := cluster.pod.data)
    cluster.pod.cycle()
    assert invoke(["export", str(tmp_path / "out"), "--pod", "app-0"]) == 0
    assert trees.describe(tmp_path / "out") == trees.describe(data)
    odd = os.fsdecode(trees.ODD_NAMES[0])
    for path in ("a/b/random", f"{odd}/{odd}", "-dash/-dash"):
        assert invoke(["cat", "--pod", "app-0", "--", path]) == 0
        assert capfdbinary.readouterr().out == (data / path).read_bytes()
    assert invoke(["cat", "nothing", "--pod", "app-0"]) == NoSuchSnapshot.exit_code


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ls --pod app-0 --claim data", "not both"),
        ("ls --pod app-0 --store s3://other", "Leave out --store"),
        ("ls -n shop", "goes with --pod"),
        ("ls --pod=", "not the name of a pod"),
        ("ls --pod ../secrets/x", "not the name of a pod"),
        ("ls --pod other", "no pod other in the namespace shop"),
        ("ls --pod app-0 --at 25:00", "neither a commit's id"),
        ("status --pod app-0 -A", "are for a list"),
        ("clone copy --pod app-0 --to-store file:///tmp/x", "would be a pod's"),
        ("destroy --pod app-0", "Confirm with --yes"),
        ("rollback --pod app-0 --cancel --restart", "goes with --to"),
        ("rollback --pod app-0 --undo --restart", "Nothing would start"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(cluster, caplog, words, cause):
    cluster.stream = None
    assert invoke(words.split()) == BadSettings.exit_code
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo \"No such command 'relay'.\" >&2; exit 2", "pass --image"),
        ("echo >&2; read line; echo half; exit 137", "memory limit"),
    ],
)
def test_an_earlier_image_and_a_killed_relay_are_failures(cluster, caplog, script, cause):
    cluster.program = ["sh", "-c", script]
    assert invoke(["cat", "file", "--pod", "app-0"]) == ClusterUnavailable.exit_code
    assert cause in caplog.text


def test_a_pod_of_our_own_has_the_credentials_and_name_but_no_data_or_labels():
    pod = connection.manifest(target.SidecarTarget(Pod(pod_object())), None)
    [container] = pod["spec"]["containers"]
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["secret", "ridealong-scratch"]
    assert (container["image"], container["env"]) == ("ours", [{"name": "POD", "value": "app-0"}])
    assert "app" not in pod["metadata"]["labels"]


@pytest.mark.parametrize(
    ("kind", "field", "lasts"),
    [
        ("StatefulSet", "name", True),
        ("StatefulSet", "uid", False),
        ("ReplicaSet", "name", False),
        ("ReplicaSet", "namespace", True),
    ],
)
def test_a_restart_is_refused_if_the_new_pod_would_have_another_history(kind, field, lasts):
    pod = pod_object()
    pod["metadata"]["ownerReferences"] = [{"kind": kind, "controller": True}]
    [variable] = env = pod["spec"]["containers"][1]["env"]
    variable["valueFrom"]["fieldRef"]["fieldPath"] = f"metadata.{field}"
    env.append({"name": "RIDEALONG_NAME", "value": "shop/$(POD)"})
    assert target.SidecarTarget(Pod(pod)).outlasts_its_pod == lasts

    ephemeral = {"metadata": {"name": "app-0-data", "ownerReferences": [{"kind": "Pod"}]}}
    api = SimpleNamespace(items=lambda path: [pod])
    pod["spec"]["volumes"][0] = {"name": "data", "ephemeral": {}}
    with pytest.raises(BadSettings, match="would start empty"):
        restart.require_replaceable(api, target.ClaimTarget(api, "shop", ephemeral, None))


def test_a_sidecar_whose_name_is_a_flag_is_not_taken_for_another():
    pod = pod_object()
    pod["spec"]["containers"][1]["args"] = ["--store-timeout=5s", "--name=other"]
    with pytest.raises(BadSettings, match="given --name as a flag"):
        target.of_pod(SimpleNamespace(get=lambda path: pod), "shop", "app-0", None)


def test_kubectl_gets_candidates_and_then_a_directive():
    def completed(*words):
        command = [sys.executable, "-c", "from ridealong.kubectl import complete; complete()"]
        return subprocess.check_output([*command, *words], text=True).split()

    assert completed("roll") == ["rollback", ":0"]
    assert completed("rollback", "--res") == ["--restart", ":0"]
    assert "relay" not in completed("")
