"""Starting a relay: in the container that saves the volume, or else in a pod made for it."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from backends.clock import Clock
from backends.errors import RidealongError
from cluster import stand_in
from cluster.api import Api
from cluster.controller.names import core
from cluster.controller.placement import prefer_other_nodes
from cluster.errors import ClusterUnavailable
from cluster.objects import SIDECAR, Object
from cluster.pods import Pod
from cluster.relay.session import COMMAND, NoRelay, Session
from cluster.relay.target import Target

log = logging.getLogger(__name__)

_START_S, _POLL_S = 180.0, 0.2
HOPELESS = ("ErrImage", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")


@contextmanager
def in_owner(api: Api, owner: Pod) -> Iterator[Session]:
    with api.stream(owner.namespace, owner.name, SIDECAR, COMMAND) as stream:
        yield Session(stream, owner.name)


@contextmanager
def anywhere(
    api: Api, clock: Clock, target: Target, image: str | None, *, is_heavy: bool
) -> Iterator[Session]:
    """Heavy work gets its own pod, since the owner's memory is for saving."""
    with ExitStack() as stack:
        session = None
        try:
            if not (is_heavy or image) and (owner := target.owner):
                session = stack.enter_context(in_owner(api, owner))
        except NoRelay:
            raise
        except ClusterUnavailable as error:  # its node may be dead
            log.info("Trying a pod of our own. %s", error)
            stack.close()
        if not session:
            pod = stack.enter_context(_own_pod(api, clock, manifest(target, image)))
            session = stack.enter_context(in_owner(api, pod))
        yield session


def manifest(target: Target, image: str | None) -> Object:
    """A pod that waits for a relay, and ends soon after the last one even if nobody deletes it."""
    model = target.model
    pod = stand_in.of(model, image, [*COMMAND], ["--await"])
    pod["metadata"] = {
        "name": f"ridealong-relay-{secrets.token_hex(4)}",
        "namespace": model.namespace,
        "labels": {"app.kubernetes.io/name": "ridealong-relay"},
    }
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    spec["volumes"].append({"name": "ridealong-scratch", "emptyDir": {}})
    container["volumeMounts"].append({"name": "ridealong-scratch", "mountPath": "/tmp"})
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    spec["terminationGracePeriodSeconds"] = 5
    if target.claim:  # it reads the claim's volume and its class's Secret, as the controller does
        spec.pop("priorityClassName", None)
        container["resources"] = {"requests": {"cpu": "50m", "memory": "128Mi"}}
    if nodes := sorted({user.node for user in target.users if user.node}):
        prefer_other_nodes(spec, nodes)
    return pod


def has_started(pod: Pod) -> bool:
    """Of a pod that waits for a relay. Raises if it never will."""
    if "No such command" in pod.trouble:
        raise NoRelay("That image has an earlier ridealong, which cannot be asked from here.")
    if pod.finished or any(reason in pod.trouble for reason in HOPELESS):
        raise _not_started(pod)
    return pod.sidecar_runs


def _not_started(pod: Pod) -> ClusterUnavailable:
    return ClusterUnavailable(f"The pod {pod.name} did not start: {pod.trouble}.")


@contextmanager
def _own_pod(api: Api, clock: Clock, wanted: Object) -> Iterator[Pod]:
    pod, deadline = Pod(wanted), clock.monotonic() + _START_S
    log.info("Starting the pod %s/%s to reach the store.", pod.namespace, pod.name)
    pod = Pod(api.post(core(pod.namespace, "pods"), wanted))
    try:
        while not has_started(pod):
            if clock.monotonic() > deadline:
                raise _not_started(pod)
            clock.sleep(_POLL_S)
            pod = Pod(api.get(pod.path))
        yield pod
    finally:
        try:
            api.delete(pod.path, {})
        except RidealongError as error:
            log.warning("Delete the pod %s/%s yourself. %s", pod.namespace, pod.name, error)
