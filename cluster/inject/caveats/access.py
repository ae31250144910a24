"""Users, admission policies and credentials."""

from collections.abc import Iterator

from cluster.inject import openshift, security
from cluster.inject.caveats.subject import Subject, name_of
from cluster.inject.request import ASSIGNED
from cluster.objects import OURS, PREFIX, Object, entries, mapping, number, text

_SKIPPED = "eks.amazonaws.com/skip-containers"
_AKS = "azure.workload.identity/"
_PASSWORDS = (
    "RIDEALONG_PASSWORD",
    "RIDEALONG_PASSWORD_FILE",
    "RESTIC_PASSWORD",
    "RESTIC_PASSWORD_FILE",
)
_UNSEEN = "so each commit scans the volumes, and a write that raises no event may be found late"


def users(subject: Subject) -> Iterator[str]:
    settings, who = subject.settings, subject.settings.who
    if security.is_root(who):
        if settings.shares_processes and not settings.reads_maps:
            yield (
                f"Without SYS_PTRACE the sidecar cannot see the app's open files, {_UNSEEN}. Set "
                "runAsUser and runAsGroup to the image's, which needs no capability."
            )
        return
    contexts = security.writer_contexts(subject.workload, settings.data)
    theirs = {number(context, "runAsUser") for context in contexts}
    if "run-as-user" in settings.request and theirs - {who.get("runAsUser"), None}:
        yield (
            f"The app's user is not {PREFIX}run-as-user, so ridealong cannot pause it, read its "
            "private files or give them back their owner. Remove that annotation."
        )
    elif "runAsUser" in who and "runAsGroup" not in who and not subject.injected.constraint:
        yield (
            "No runAsGroup is set, so restored files may change group and the sidecar may not see "
            "the app's open files. Set runAsGroup to the image's group."
        )


def pod_security(subject: Subject) -> Iterator[str]:
    if not security.is_root(subject.settings.who):
        return
    level = mapping(subject.namespace, "labels").get("pod-security.kubernetes.io/enforce")
    if (constraint := subject.injected.constraint) and constraint != "privileged":
        remedy = "Let its service account use a constraint that allows them."
        if openshift.assigns_users(constraint):
            remedy = f"Use no hostPath, and set {PREFIX}run-as-user to {ASSIGNED}."
        yield (
            "ridealong runs as root with added capabilities, which OpenShift may reject under "
            f"{constraint}. {remedy}"
        )
    elif level == "restricted":
        yield (
            "Its namespace enforces the restricted level, and will reject ridealong as root. Set "
            f"runAsUser to the image's user, and remove any {PREFIX}run-as-user."
        )
    elif level == "baseline" and subject.settings.reads_maps:
        yield (
            "Its namespace enforces the baseline level, and will reject the sidecar's SYS_PTRACE. "
            f'Set runAsUser to the image\'s user, or {PREFIX}ptrace: "false".'
        )


def secret(subject: Subject) -> Iterator[str]:
    name = subject.settings.request["secret"]
    if found := subject.find("Secret", name):
        keys = {*mapping(found, "data"), *mapping(found, "stringData")}
        if "RIDEALONG_STORE" not in keys and not subject.setting("store"):
            yield f"Secret {name} names no store, so the restore fails. Add RIDEALONG_STORE."
        if keys.isdisjoint(_PASSWORDS):
            yield f"Secret {name} has no password, so the restore fails. Add RIDEALONG_PASSWORD."
    volumes = entries(subject.workload.pod, "volumes")
    holding = [v.get("name") for v in volumes if mapping(v, "secret").get("secretName") == name]
    for app in subject.workload.apps:
        sources = [mapping(source, "secretRef").get("name") for source in entries(app, "envFrom")]
        if name in sources or any(m.get("name") in holding for m in entries(app, "volumeMounts")):
            yield (
                f"Container {app.get('name')} also gets Secret {name}, and so can read or destroy "
                "the history. Give ridealong a Secret of its own."
            )


def workload_identity(subject: Subject, other: Object) -> Iterator[str]:
    account = text(subject.workload.pod, "serviceAccountName") or "default"
    if not subject.is_beside(other, "ServiceAccount") or name_of(other) != account:
        return
    annotations = mapping(other, "metadata", "annotations")
    if "eks.amazonaws.com/role-arn" in annotations:
        yield from _shared_role(subject, account, _SKIPPED, ",")
    if f"{_AKS}client-id" not in annotations:
        return
    if subject.labels.get(f"{_AKS}use") == "true":
        yield from _shared_role(subject, account, f"{_AKS}skip-containers", ";")
    else:
        yield (
            f"AKS does not give the pod the identity of service account {account}. If the store "
            f'needs it, add the label {_AKS}use: "true" to the pod.'
        )


def _shared_role(subject: Subject, account: str, skip: str, separator: str) -> Iterator[str]:
    skipped = text(subject.annotations, skip).replace(separator, " ").split()
    if set(skipped) & set(OURS):
        yield f"{skip} keeps the role from ridealong. List only the app's containers."
    elif not skipped:
        yield (
            f"The app gets the role of service account {account} too, and with it any rights "
            f"to the store. If it needs none, list its containers in {skip}."
        )
