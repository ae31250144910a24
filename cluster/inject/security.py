"""Who our containers run as: the app's user if that is known, else root with few powers."""

from cluster.inject.volumes import Protected
from cluster.inject.workload import Warn, Workload
from cluster.objects import PREFIX, RESTORE, SIDECAR, Object, mapping, number

# All are within the baseline Pod Security level, which DAC_READ_SEARCH is not.
_ROOT_NEEDS = {
    RESTORE: ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"],
    SIDECAR: ["DAC_OVERRIDE", "KILL"],
}


def identity(
    workload: Workload, data: list[Protected], asked: str | None, needs_root: bool, warn: Warn
) -> Object:
    """The part of a securityContext that says who."""
    writers = [app for app in workload.apps if any(app in volume.writers for volume in data)]
    of_pod = mapping(workload.pod, "securityContext")
    own = [mapping(app, "securityContext") for app in writers or workload.apps]
    contexts = [of_pod | {k: v for k, v in context.items() if v is not None} for context in own]
    users = [number(context, "runAsUser") for context in contexts]
    known = list(dict.fromkeys(user for user in users if user))
    may_be_root = any(
        user == 0 or (user is None and not context.get("runAsNonRoot"))
        for user, context in zip(users, contexts, strict=True)
    )
    if asked:
        user = int(asked)
        if user and needs_root:
            warn(f"Make its state folder on each node first, so that user {user} can write it.")
    elif needs_root or may_be_root or not known:
        user = 0
        if not needs_root and not may_be_root:
            warn(
                "No runAsUser is set, so ridealong runs as root, which the restricted Pod Security "
                "level forbids. Set runAsUser to the image's user."
            )
    else:
        user = known[0]
        if len(known) > 1:
            warn(
                f"Several users write its volumes, and ridealong runs as {user}. Make every file "
                f'readable to that user, or set {PREFIX}run-as-user: "0".'
            )
    like = contexts[users.index(user)] if user in users else contexts[0]
    who: Object = {"runAsUser": user, "runAsNonRoot": user != 0}
    if user and (group := number(like, "runAsGroup")) is not None:
        who["runAsGroup"] = group
    if like.get("seLinuxOptions") != of_pod.get("seLinuxOptions"):
        who["seLinuxOptions"] = like["seLinuxOptions"]
    return who


def context(who: Object, container: str, *, reads_maps: bool) -> Object:
    more = ["SYS_PTRACE"] if reads_maps and container == SIDECAR else []
    added = {} if who["runAsUser"] else {"add": [*_ROOT_NEEDS[container], *more]}
    return who | {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]} | added,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
