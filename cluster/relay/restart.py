"""`rollback --restart`: replacing the pods that have a volume, and waiting for the new ones."""

import logging

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import Api
from cluster.controller.names import core
from cluster.errors import ApiError
from cluster.pods import Pod
from cluster.relay.target import Target
from snapshots.errors import TimedOut

log = logging.getLogger(__name__)

_POLL_S = 0.5


def require_replaceable(api: Api, target: Target) -> None:
    if not target.users:
        raise BadSettings(f"No pod has the {target.title}. Leave out --restart, and start one.")
    for pod in target.users:
        if not pod.controller or pod.finished:
            raise BadSettings(
                f"Nothing would start {pod.name} again. Leave out --restart, then delete the pod "
                "and create it anew."
            )
    if not target.outlasts_its_pod:
        raise BadSettings(
            f"A new pod would start empty, and not from the history of the {target.title}. Take "
            "the files with `ridealong export`."
        )
    for pod in target.users:
        _delete(api, pod, dryRun=["All"])  # so that a missing right changes nothing


def _delete(api: Api, pod: Pod, **options: object) -> None:
    try:
        api.delete(pod.path, {"preconditions": {"uid": pod.uid}} | options)
    except ApiError as error:
        if error.code not in (404, 409):  # it has been replaced already
            raise


def restart(api: Api, clock: Clock, pods: list[Pod], timeout_s: float) -> list[Pod]:
    """Returns the new pods, once they are ready."""

    def present() -> list[Pod]:
        return list(map(Pod, api.items(core(pods[0].namespace, "pods"))))

    deadline, said = clock.monotonic() + timeout_s, ""
    elders = {pod.uid for pod in present()}
    for pod in pods:
        _delete(api, pod)
    log.info("Deleted %s.", ", ".join(pod.name for pod in pods))
    while True:
        new = [p for p in present() if p.uid not in elders and any(map(p.replaces, pods))]
        if sum(pod.serving for pod in new) >= max(1, sum(not pod.leaving for pod in pods)):
            return new
        troubles = (f"{pod.name} is not ready: {pod.trouble}" for pod in new if not pod.serving)
        trouble = next(troubles, "No new pod has been made yet")
        if clock.monotonic() > deadline:
            raise TimedOut(
                f"{trouble}. `ridealong status` shows whether the rollback is still waiting."
            )
        if trouble != said and " exited with " in trouble:
            log.warning("%s.", said := trouble)
        clock.sleep(_POLL_S)
