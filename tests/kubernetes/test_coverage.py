"""What `status -A` makes of a cluster, here one in memory."""

import json

import pytest

from cluster.controller import names
from cluster.coverage import Coverage
from cluster.errors import ApiError, AtRisk, ClusterDenied, ClusterUnavailable
from cluster.pods import Pod
from cluster.protected import merged
from ridealong import kubernetes
from tests.controller.samples import metadata, owned_by, policy_object
from tests.inject.samples import inject, template_of, workload

INJECTED = template_of(inject(workload()))
ASKING = template_of(workload())
PLAIN = {"metadata": {}, "spec": ASKING["spec"]}
CONTROLLER = {
    "metadata": {},
    "spec": {"containers": [{"name": "ridealong", "command": ["ridealong", "controller"]}]},
}
SAVED = {"name": "team/web-0", "state": "saved", "conditions": []}
RUNNING = {"running": {}}
WAITING = {"waiting": {"reason": "PodInitializing"}}
FAILED = {"terminated": {"exitCode": 14, "message": "Wrong password.\n"}}


def pod(template=INJECTED, says=SAVED, owner=("StatefulSet", "web"), restore=None, **status):
    containers = [{"name": "ridealong", "state": RUNNING}] if template is INJECTED else []
    if restore:
        containers = [
            {"name": "ridealong-restore"} | restore,
            {"name": "ridealong", "state": WAITING},
        ]
    usual = {"phase": "Pending" if restore else "Running", "initContainerStatuses": containers}
    own = template["metadata"] | metadata("web-0", **owned_by(*owner))
    return {"metadata": own, "spec": template["spec"], "status": usual | status, "says": says}


def owner(template=INJECTED, name="web", status=None, above=None, **spec):
    own = metadata(name, **(owned_by(*above) if above else {}))
    return {"metadata": own, "spec": {"template": template} | spec, "status": status or {}}


def event(name, reason, message, at="1"):
    about = {"involvedObject": {"uid": f"uid-{name}"}}
    return about | {"reason": reason, "message": message, "lastTimestamp": at}


class Cluster:
    def __init__(self, denied=(), **kinds):
        self.kinds, self.denied = kinds, denied

    def items(self, path, **selectors):
        if (kind := path.rpartition("/")[2]) in self.denied:
            raise ClusterDenied("No.")
        return self.kinds.get(kind, [])

    def get(self, path):
        if path == names.POLICIES and "snapshotpolicies" not in self.kinds:
            raise ApiError(404, "no such group")
        return {} if path == names.POLICIES else self.kinds["pods"][0]["says"]

    def execute(self, *arguments):
        raise ClusterUnavailable("The node is silent.")


def stuck(events=(), **restore):
    return Cluster(pods=[pod(restore=restore)], events=events)


def answering(**says):
    return Cluster(pods=[pod(says=SAVED | says)])


def by_policy(installed=True, **spec):
    made = pod()
    controllers = [owner(CONTROLLER, "ridealong-controller", replicas=0)] * installed
    made["metadata"]["annotations"] = {names.ORIGIN: '{"secret": "store"}'}
    return Cluster(
        pods=[made],
        deployments=controllers,
        statefulsets=[owner(PLAIN)],
        snapshotpolicies=[policy_object(**spec)],
    )


def true(kind, message=""):
    return {"conditions": [{"type": kind, "status": "True", "message": message}]}


UNSCHEDULED = [{"type": "PodScheduled", "status": "False", "message": "0/2 nodes are available."}]
PULL = {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling x:1"}}
NO_SECRET = [event("web-0", "FailedMount", 'secret "store" not found')]
REFUSALS = [event("web", "FailedCreate", "over quota", "2"), event("web", "FailedCreate", "older")]
SCC = "unable to validate against any security context constraint"
FUZZY = [{"type": "polling", "message": "Slow."}, {"type": "fuzzy", "message": "Not paused."}]

# The cluster, the risk in its one row, and what the note says.
AT_RISK = {
    "crash loop": (
        stuck(state={"waiting": {"reason": "CrashLoopBackOff"}}, lastState=FAILED),
        "not_running",
        "exited with 14: Wrong password.",
    ),
    "mid-restart": (
        stuck(state=RUNNING, lastState=FAILED),
        "not_running",
        "exited with 14, and is running again: Wrong password.",
    ),
    "forgotten failure": (stuck(state=RUNNING, restartCount=2), "not_running", "on try 3"),
    "restoring": (stuck(NO_SECRET, state=RUNNING), "not_running", "waiting for the last owner"),
    "image": (stuck(state=PULL), "not_running", "ImagePullBackOff: Back-off pulling x:1"),
    "secret": (stuck(NO_SECRET, state=WAITING), "not_running", 'secret "store" not found'),
    "pending": (
        Cluster(pods=[pod(phase="Pending", initContainerStatuses=[], conditions=UNSCHEDULED)]),
        "not_running",
        "0/2 nodes",
    ),
    "evicted": (
        Cluster(
            pods=[
                pod(
                    phase="Failed", initContainerStatuses=[], reason="Evicted", message="Disk full."
                )
            ]
        ),
        "not_running",
        "Evicted: Disk full.",
    ),
    "silent": (Cluster(pods=[pod(says={})]), "unreachable", "The node is silent."),
    "behind": (answering(state="behind", conditions=FUZZY), "behind", "polling, fuzzy"),
    "fuzzy": (answering(conditions=FUZZY), "fuzzy", "Not paused."),
    "never replaced": (
        Cluster(pods=[pod(PLAIN)], statefulsets=[owner()]),
        "unprotected",
        "StatefulSet web has ridealong",
    ),
    "old replica set": (
        Cluster(
            pods=[pod(PLAIN, owner=("ReplicaSet", "web-1a"))],
            replicasets=[
                owner(PLAIN, "web-1a", above=("Deployment",)),
                owner(name="web-2b", above=("Deployment",)),
            ],
            deployments=[owner()],
        ),
        "unprotected",
        "Deployment web has ridealong",
    ),
    "annotated": (Cluster(pods=[pod(ASKING)]), "unprotected", "was not injected"),
    "selected": (
        Cluster(pods=[pod(PLAIN)], snapshotpolicies=[policy_object()]),
        "unprotected",
        "SnapshotPolicy rule selects it",
    ),
    "reverted": (
        Cluster(pods=[pod()], statefulsets=[owner(PLAIN)]),
        "next_pod_unprotected",
        "Inject it again",
    ),
    "policy changed": (by_policy(secret="another"), "policy_changed", "may start empty"),
    "refused": (Cluster(statefulsets=[owner()], events=REFUSALS), None, "0 of 1 pods: over quota."),
    "refused job": (Cluster(jobs=[owner(ASKING)], events=REFUSALS), None, "over quota"),
    "openshift": (
        Cluster(deployments=[owner(status=true("ReplicaFailure", SCC))]),
        None,
        "--run-as-user assigned",
    ),
}
SOUND = {
    "saved": Cluster(pods=[pod()], statefulsets=[owner()]),
    "by policy": by_policy(),
    "strangers": Cluster(pods=[pod(PLAIN)], statefulsets=[owner(PLAIN, replicas=3)]),
    "scaled down": Cluster(statefulsets=[owner(replicas=0)]),
    "done": Cluster(
        pods=[pod(ASKING, phase="Succeeded")], jobs=[owner(name="a", status=true("Complete"))]
    ),
    "the controller": Cluster(pods=[pod(CONTROLLER)], snapshotpolicies=[policy_object()]),
    "no rights to a kind that is not installed": Cluster(["snapshotpolicies", "events"]),
}


@pytest.mark.parametrize("case", AT_RISK)
def test_each_risk_has_a_row_with_its_cause_and_fails_the_check(case, capsys):
    cluster, risk, said = AT_RISK[case]
    kubernetes.status(cluster, None, as_json=False, check=False)
    _, line = capsys.readouterr().out.splitlines()
    assert said in line
    with pytest.raises(AtRisk, match=r"team/.*web"):
        kubernetes.status(cluster, "team", as_json=True, check=True)
    found = json.loads(capsys.readouterr().out)
    assert [row.get("risk") for row in found["pods"] + found["workloads"]] == [risk]


@pytest.mark.parametrize("case", SOUND)
def test_what_is_sound_passes_the_check(case, capsys):
    kubernetes.status(SOUND[case], None, as_json=True, check=True)
    found = json.loads(capsys.readouterr().out)
    assert ([row for row in found["pods"] if row["note"]], found["workloads"]) == ([], [])


def test_a_role_for_pods_alone_gets_an_answer_but_no_clean_check(capsys):
    cluster = Cluster(["statefulsets", "snapshotpolicies"], pods=[pod()], snapshotpolicies=[])
    kubernetes.status(cluster, None, as_json=True, check=False)
    found = json.loads(capsys.readouterr().out)
    assert (found["pods"][0]["status"], found["unchecked"]) == (SAVED, cluster.denied)
    with pytest.raises(ClusterDenied, match="statefulsets, snapshotpolicies"):
        kubernetes.status(cluster, None, as_json=True, check=True)


def test_a_pod_that_an_uninstalled_controller_protected_is_at_risk(capsys):
    kubernetes.status(by_policy(installed=False), "team", as_json=False, check=True)
    with pytest.raises(AtRisk):
        kubernetes.status(by_policy(installed=False), None, as_json=False, check=True)
    assert capsys.readouterr().out.count("the controller is gone") == 1


def test_a_new_history_has_a_line_and_a_pods_text_stays_text(capsys):
    cluster = answering(
        name="a\x1b[2J\nb", restore={"outcome": "new", "at": "2030-01-01T00:00:00Z"}
    )
    kubernetes.status(cluster, None, as_json=False, check=True)
    _, line = capsys.readouterr().out.splitlines()
    assert "Started empty at 2030-01-01T00:00:00Z" in line
    assert r"a\x1b[2J\nb had no history" in line


def test_a_container_that_has_recovered_does_not_hide_the_one_in_trouble():
    recovered = {"name": "ridealong", "state": RUNNING, "ready": True, "lastState": FAILED}
    given = pod(
        initContainerStatuses=[recovered], containerStatuses=[{"name": "app", "state": PULL}]
    )
    assert Pod(given).trouble.startswith("app is in ImagePullBackOff")


@pytest.mark.parametrize(
    ("cluster", "version"),
    [
        (answering(version="0.3.1"), "0.3.1"),
        (answering(), "0.1.0"),  # which reports none
        (answering(source="store", version=None), None),
        (stuck(state=RUNNING), None),
    ],
)
def test_each_pods_version_is_shown(cluster, version, capsys):
    kubernetes.status(cluster, None, as_json=True, check=False)
    [found] = json.loads(capsys.readouterr().out)["pods"]
    assert (found["sidecar_version"], found["plugin_version"]) == (version, None)
    assert shown_version(cluster, capsys) == (version or "-")


@pytest.mark.parametrize(
    ("sidecar", "plugin", "shown"),
    [
        (None, {"version": "0.2.0"}, "0.2.0"),
        (None, {}, "0.1.0"),
        ({"version": "0.2.0"}, {"version": "0.2.0"}, "0.2.0"),
        ({}, {"version": "0.2.0", "state": "behind"}, "0.1.0 (plugin 0.2.0)"),
    ],
)
def test_a_claims_version_is_its_plugins(sidecar, plugin, shown):
    answer = merged(None if sidecar is None else SAVED | sidecar, {"data": SAVED | plugin})
    one = Pod(pod(PLAIN if sidecar is None else INJECTED))
    found = Coverage([one], [], [], whole_cluster=False).describe(one, answer, ())
    assert shown in kubernetes._listed(found)


def shown_version(cluster, capsys):
    kubernetes.status(cluster, None, as_json=False, check=False)
    titles, row = capsys.readouterr().out.splitlines()
    return row[titles.index("VERSION") : titles.index("NOTE")].strip()
