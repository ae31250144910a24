"""docs/upgrading.md, followed from earlier releases under pods that write all the while."""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.cluster import chart, kube, volume_type
from tests.cluster.chart import HOME, NAME
from tests.cluster.harness import hosts, images
from tests.cluster.harness.layout import NODES, RELEASES, RIDEALONG_IMAGE
from tests.cluster.kube import call, kubectl, other, ridealong, until
from tests.cluster.volume_type import listed, on_a_claim, plugin_on
from tests.cluster.workloads import MANIFESTS, lines_of, stateful_set
from tests.support import releases
from volumes.host.version import version

OLD, NEW = "0.1.0", version()
# A line in the log acknowledges the same line in the volume.
COUNT = """say() { echo "$UID_ $1" >> /data/lines && echo "$1"; }
trap 'say stopped; exit' TERM
n=0; while true; do n=`expr $n + 1`; say $n; sleep 0.1; done"""


def release(commit):
    """Loads its image into the nodes. Returns that, and its source."""
    archive = RELEASES / commit / "image.tar"
    assert archive.exists(), f"{commit} was not built. Run `git fetch --unshallow`, then `up`."
    for node in NODES:
        hosts.run_on(node, "ctr", "--namespace=k8s.io", "images", "import", archive)
    return images.of_release(commit), RELEASES / commit / "source"


@pytest.fixture
def no_chart():
    """Helm would keep a CRD that another test has left."""

    def remove():
        chart.uninstall()
        kubectl("delete", "crd", "snapshotpolicies.ridealong.dev", "--ignore-not-found")

    remove()
    yield
    print(volume_type.logs())
    remove()


class Writer:
    """A StatefulSet's pods, one after another, and what each has acknowledged."""

    def __init__(self, space, name, folder, stack):
        self.space, self.name, self._folder, self._stack = space, f"{name}-0", folder, stack
        self._logs, self.pod = {}, None
        self._follow()

    def _follow(self):
        self.pod = pod = self.space.ready(self.name, after=self.pod)
        command = ("kubectl", "-n", pod.namespace, "logs", "--follow", pod.name, "-c", "app")
        with open(self._folder / pod.uid, "w") as log:
            self._logs[pod] = self._stack.enter_context(subprocess.Popen(command, stdout=log))
        self._stack.callback(self._logs[pod].kill)
        until(lambda: self._acknowledged(pod), f"a write of {self.name}")

    def _acknowledged(self, pod):
        return (self._folder / pod.uid).read_text().split("\n")[:-1]

    def is_replaced_with_no_loss(self):
        earlier = dict(self._logs)
        self._follow()
        for pod, log in earlier.items():
            log.wait(60)
            kept, acknowledged = lines_of(self.pod, pod), self._acknowledged(pod)
            assert kept == [*map(str, range(1, len(kept))), "stopped"]
            assert kept[: len(acknowledged)] == acknowledged

    def runs_on_and_is_saved(self):
        def newest():
            return ((listed(self.space)[self.name]["status"] or {}).get("commit") or {}).get("id")

        before = until(newest, f"a status of {self.name}")
        until(lambda: newest() not in (None, before), f"a new commit of {self.name}")
        now = self.space.ready(self.name)
        assert (now.uid, now.container("app")["restartCount"]) == (self.pod.uid, 0)

    def shows(self, *, sidecar=None, plugin=None):
        def versions():
            found = listed(self.space)[self.name]
            return found["sidecar_version"], found["plugin_version"]

        until(lambda: versions() == (sidecar, plugin), f"{self.name} to show {sidecar or plugin}")
        title, *rows = ridealong("status", "-A").stdout.splitlines()
        (row,) = (row for row in rows if row.split()[:2] == [self.space.name, self.name])
        assert row[title.index("VERSION") :].split()[0] == (sidecar or plugin)


@contextmanager
def writers(space, folder, *names):
    with ExitStack() as stack:
        yield [Writer(space, name, folder, stack) for name in names]


def build_info(pod, port):
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}:{port}/proxy/metrics"
    pattern = r'^ridealong_build_info\{component="(.*)",version="(.*)"\} 1'
    return re.findall(pattern, kubectl("get", "--raw", path), re.MULTILINE)


def upgrade_the_chart():
    kubectl("apply", "-f", MANIFESTS / "chart/crds")
    flags = ("--reset-then-reuse-values", f"--set=image={RIDEALONG_IMAGE}", "--wait")
    call("helm", "upgrade", "ridealong", MANIFESTS / "chart", "-n", HOME, *flags)
    kubectl("-n", HOME, "rollout", "status", f"deployment/{NAME}", "--timeout=3m")

    def controllers():
        return chart.replicas(f"-lapp.kubernetes.io/name={NAME}")

    until(lambda: [pod.ready for pod in controllers()] == [True] * 2, "the old replicas to go")
    assert [build_info(pod, 9478) for pod in controllers()] == [[("controller", NEW)]] * 2


def await_plugins():
    kubectl("-n", HOME, "rollout", "status", "daemonset/ridealong-node", "--timeout=4m")


def stored_format(space, name):
    head = kube.store().get_object(Bucket=space.name, Key=f"{space.name}/{name}/head.json")
    return json.load(head["Body"])["format"]


@pytest.mark.timeout(1200)
def test_the_controller_and_sidecars_from_the_first_release(no_chart, space, tmp_path):
    image, source = release(releases.FORMAT_1)
    chart.install(source / "manifests/chart", image=image, pollInterval="1s")
    chart.adopt(space, chart.policy("adopted", window="2s"))
    space.apply(chart.plain(stateful_set("adopted", COUNT)))
    plain = json.dumps(stateful_set("injected", COUNT, settings={"window": "2s"}))
    old = call(*releases.command(source), "inject", "-", "--image", image, input=plain).stdout
    space.kubectl("apply", "-f", "-", input=old)

    with writers(space, tmp_path, "adopted", "injected") as (adopted, injected):
        for each in (adopted, injected):
            each.shows(sidecar=OLD)
            each.runs_on_and_is_saved()

        upgrade_the_chart()
        for each in (adopted, injected):
            each.runs_on_and_is_saved()
            each.shows(sidecar=OLD)
        until(
            lambda: space.get("snapshotpolicy", "adopted")["status"].get("protected") == 1,
            "the new controller to count the old pod",
        )

        chart.adopt(space, chart.policy("adopted", window="2s", uploadLimit="1MB"))  # a new field
        space.kubectl("rollout", "restart", "statefulset/adopted")
        space.protect(old, "--keep", "recent-size=0")
        for each in (adopted, injected):
            each.is_replaced_with_no_loss()
            each.shows(sidecar=NEW)
            each.runs_on_and_is_saved()
            assert each.pod.status()["version"] == NEW
            assert build_info(each.pod, 9477) == [("sidecar", NEW)]

        assert adopted.pod.status()["upload_limit_bytes_s"] == 10**6

        # With no archive, the history is still one that the first release reads.
        space.kubectl("apply", "-f", "-", input=old)
        injected.is_replaced_with_no_loss()
        injected.shows(sidecar=OLD)
        assert stored_format(space, injected.name) == 1

        space.protect(old)
        injected.is_replaced_with_no_loss()
        injected.shows(sidecar=NEW)
        injected.runs_on_and_is_saved()
        injected.runs_on_and_is_saved()  # the checkpoint at its stop then has commits to archive

        # With one, the first release refuses to start, and going forward again loses nothing.
        space.kubectl("apply", "-f", "-", input=old)

        def refusal():
            found = space.get("pod", injected.name)
            restore = kube.Pod(found).container("ridealong-restore") if found else {}
            return restore.get("lastState", {}).get("terminated", {}).get("exitCode")

        assert until(refusal, "the old restore to fail") == 16
        assert stored_format(space, injected.name) == 2
        space.protect(old)
        space.kubectl("delete", "pod", injected.name, "--ignore-not-found")
        injected.is_replaced_with_no_loss()
        injected.shows(sidecar=NEW)


@pytest.fixture
def old_driver(no_chart):
    image, source = release(releases.FORMAT_2)
    # A pool of its own, since another test may have left a raw block claim's work in the usual one.
    values = {"folder": source / "manifests/chart", "image": image, "csi.poolDir": "/var/lib/old"}
    with volume_type.installed(values, window="2s"):
        await_plugins()
        yield
        print(volume_type.logs())


@pytest.mark.timeout(1200)
def test_the_driver_there_and_back_under_a_running_pod(old_driver, space, tmp_path):
    space.apply(on_a_claim("app", COUNT))
    with writers(space, tmp_path, "app") as (app,):
        app.shows(plugin=OLD)
        app.runs_on_and_is_saved()
        epoch, first_node = listed(space)[app.name]["status"]["epoch"], app.pod.node

        def go_back():
            call("helm", "rollback", "ridealong", "-n", HOME, "--wait")

        for step, plugin in ((upgrade_the_chart, NEW), (go_back, OLD), (upgrade_the_chart, NEW)):
            step()
            await_plugins()
            app.shows(plugin=plugin)
            app.runs_on_and_is_saved()
            assert listed(space)[app.name]["status"]["epoch"] == epoch
        for node in NODES:
            assert build_info(plugin_on(node), 9477) == [("plugin", NEW)]

        kubectl("cordon", first_node)  # so that the next pod has only what the store has
        app.pod.delete()
        app.is_replaced_with_no_loss()
        assert app.pod.node == other(first_node)
        app.shows(plugin=NEW)
