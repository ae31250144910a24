"""`names` and `destroy` as processes, beside a stand-in API server."""

import re
import shlex
import socket
import subprocess

import pytest

from backends.errors import BadSettings
from snapshots.errors import LeaseHeld, MayBeInUse
from tests.cluster import workloads
from tests.e2e.conftest import on
from tests.e2e.test_health import ROOT
from tests.e2e.test_history import destroy_on_a_terminal
from tests.kubernetes.test_usage import injected, placed
from tests.support.cluster_objects import cluster_of, secret, thing, write_kubeconfig
from tests.support.pods import NAME
from tests.support.waiting import until

SCRIPT = re.search(r"```bash\n(.*?)```", (ROOT / "docs/cleaning-up.md").read_text(), re.DOTALL)[1]
SCALED_TO_ZERO = injected(placed(workloads.stateful_set("app"), replicas=0))


@pytest.fixture
def cluster(site):
    with cluster_of(site.folder) as server:
        server.objects.append(secret(site.settings["store"]))
        site.env["KUBECONFIG"] = server.kubeconfig
        yield server


def saved(site, name):
    pod = site.pod(name.replace("/", "-"), name=name).write({"file": name})
    pod.cycle()
    return pod


def abandon(pod):
    pod.settings["lease_ttl"] = "1s"
    pod.up().kill()
    until(lambda: pod.json("status")["state"] == "abandoned", "the lease to expire")


def stored(site):
    return {file: file.read_bytes() for file in site.bucket.rglob("[!.]*") if file.is_file()}


@on("file")
def test_the_docs_script_destroys_only_what_is_unused_and_idle(site, cluster):
    pod, *_, crashed = (saved(site, name) for name in (NAME, "team/back-0", "team/gone", "team/x"))
    abandon(crashed)
    cluster.objects.append(SCALED_TO_ZERO)

    listed = pod.json("names", password=None)
    rows = {row["name"]: row for row in listed["names"]}
    assert [row["use"] for row in rows.values()] == ["used", "unused", "unused", "unknown"]
    assert rows[NAME]["used_by"] == ["StatefulSet team/app"]
    total = sum(map(len, stored(site).values()))
    assert (listed["totals"]["names"], listed["totals"]["bytes"]) == (4, total)
    unused = rows["team/back-0"]["bytes"] + rows["team/gone"]["bytes"]
    assert listed["totals"]["unused"] == {"names": 2, "bytes": unused}
    text = pod.run("names").stdout
    assert re.search(rf"{NAME} .* {rows[NAME]['commit']['id']} +used: StatefulSet team/app\n", text)
    assert re.search(rf"4 names .* 1 used .* 2 unused .* 1 unknown .*{cluster.address}", text)

    def clean_up(between="", fails=False, **variables):
        program = shlex.join(site.program)
        script = f'ridealong() {{ {program} "$@" || return; {between or ":"}; }}\n{SCRIPT}'
        env = pod.environment(name=None, password=None) | variables
        done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    assert "since no cluster is configured" in clean_up(fails=True, KUBECONFIG="/none")
    assert clean_up() == ""
    # After the listing, the commands meet a cluster in which one workload has come back.
    (site.folder / "later").mkdir()
    with cluster_of(site.folder / "later") as later:
        later.objects = [*cluster.objects, placed(workloads.stateful_set("back"))]
        said = clean_up(f"cp {later.kubeconfig} {cluster.kubeconfig}", IDLE="0 days")
    assert re.fullmatch(r"Kept team/back-0.\nDestroyed team/gone, .*\n", said)
    assert [file.name for file in stored(site) if "team/gone" in str(file)] == ["head.json"]
    states = [row["state"] for row in pod.json("names", "--no-cluster")["names"]]
    assert states == ["released", "released", "destroyed", "abandoned"]


@on("file")
def test_if_unused_refuses_what_destroy_only_warns_of(site, cluster):
    pod = saved(site, NAME)
    before, refused = stored(site), ("destroy", "--yes", "--if-unused")
    cluster.failing["cronjobs"] = 403
    pod.start(*refused).fails(MayBeInUse, "unknown", "cronjobs", "ridealong-names")
    assert pod.run("names", "--json").said("No name counts as unused")
    cluster.failing.clear()
    cluster.objects.append(SCALED_TO_ZERO)
    pod.start(*refused).fails(MayBeInUse, "StatefulSet team/app", "Nothing was deleted")
    asked = destroy_on_a_terminal(pod, "no").stderr.decode()
    assert asked.index("still used by StatefulSet team/app") < asked.index("Type team/app-0")
    assert stored(site) == before

    done = pod.json("destroy", "--yes")
    assert done["warnings"] == [f"{NAME} is still used by StatefulSet team/app."]
    assert done["deleted_bytes"] > 0


@on("minio")
def test_a_live_pod_that_is_cut_off_from_the_store_is_warned_of(site, cluster, faulty):
    operator, pod = saved(site, NAME), site.pod("live", lease_ttl="1s")
    proxy = faulty(pod)
    sidecar = pod.up()
    proxy.down()
    until(lambda: operator.json("status")["state"] == "abandoned", "the lease to expire")
    objects = site.objects()

    operator.start("destroy", "--yes", "--if-unused").fails(MayBeInUse, "did not stop cleanly")
    assert site.objects() == objects
    done = operator.run("destroy", "--yes", "--no-cluster")
    (warning,) = (line["message"] for line in done.log if line["level"] == "warning")
    assert "did not stop cleanly. Its owner live may still be running" in warning
    assert (site.objects(), sidecar.popen.poll()) == ([site.head_key], None)


@on("file")
def test_with_no_cluster_nothing_is_unused_and_destroy_is_as_quiet_as_ever(site):
    pod = saved(site, NAME)
    sidecar = pod.up()
    assert pod.json("names")["names"][0]["used_by"] == ["its owner team-app-0"]
    pod.start("destroy", "--yes", "--if-unused").fails(LeaseHeld)
    sidecar.terminate().wait()
    assert "None counts as unused, since no cluster is configured" in pod.run("names").stdout
    pod.start("destroy", "--yes", "--if-unused").fails(MayBeInUse, "no cluster is configured")
    pod.start("names", "--context", "typo").fails(BadSettings, "--context")
    assert re.fullmatch(
        r"There are no names under file://.*/tema\.\n", pod.run("names", "tema").stdout
    )
    assert pod.run("destroy", "--yes").log == []


@on("file")
def test_a_cluster_that_is_silent_refuses_or_wants_a_login_holds_nothing_up(site):
    pod, running = saved(site, NAME), []
    login = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sleep", "args": ["999"]}
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for n, (end, user) in enumerate([(silent, {}), (closed, {}), (closed, {"exec": login})]):
            server = f"http://127.0.0.1:{end.getsockname()[1]}"
            pod.env["KUBECONFIG"] = write_kubeconfig(site.folder / f"config-{n}", server, user)
            running.append(pod.start("names"))
        said = [process.wait().stdout for process in running]
        pod.env["KUBECONFIG"] = str(site.folder / "config-1")
        pod.start("destroy", "--yes", "--if-unused").fails(MayBeInUse, "was not read")
        assert pod.run("destroy", "--yes").said("is in use is unknown")
    assert all("1 unknown" in text for text in said)
    assert "did not answer in time" in said[0]


@on("file")
def test_a_pod_that_leads_to_a_history_is_a_user_of_it(site, cluster, monkeypatch):
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    monkeypatch.setattr("tests.support.cluster_objects._RULES", [rule])
    cluster.objects.append(thing("Pod", "app-0", spec=SCALED_TO_ZERO["spec"]["template"]["spec"]))
    laptop, it = site.pod("laptop"), ("--pod", "app-0", "-n", "team")
    laptop.start("destroy", "--yes", "--if-unused", *it).fails(MayBeInUse, "pod app-0 still uses")
    assert laptop.start("destroy", *it).fails(BadSettings, "--yes").said("pod app-0 still uses")
