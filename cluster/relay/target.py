"""What `--pod` or `--claim` names, and the containers that know its store."""

import re
from dataclasses import dataclass
from functools import cached_property

from backends.errors import BadSettings
from cluster.api import Api
from cluster.claims import names
from cluster.controller.names import NAME as CONTROLLER
from cluster.controller.names import core
from cluster.errors import ApiError, ClusterDenied
from cluster.objects import Object, entries, mapping
from cluster.pods import Pod

_USUAL_NAMESPACE = "ridealong-system"
_OF_THE_HISTORY = re.compile(r"--(store|name|password-file|secret-dir|state-dir)(?![\w-])")


def _get(api: Api, namespace: str, kind: str, name: str) -> Object:
    try:
        return api.get(f"{core(namespace, kind + 's')}/{name}")
    except ApiError as error:
        if error.code != 404:
            raise
        raise BadSettings(
            f"There is no {kind} {name} in the namespace {namespace}. Check -n and --context."
        ) from None


@dataclass(frozen=True)
class SidecarTarget:
    pod: Pod
    claim = None

    @property
    def title(self) -> str:
        return f"pod {self.pod.name}"

    @property
    def name(self) -> str:
        return self.pod.name

    @property
    def users(self) -> list[Pod]:
        return [self.pod]

    @property
    def owner(self) -> Pod | None:
        return self.pod if self.pod.sidecar_runs else None

    @property
    def model(self) -> Pod:
        return self.pod

    @property
    def outlasts_its_pod(self) -> bool:
        """Whether a replacement would have the same name for its history."""
        variables = {each["name"]: each for each in entries(self.pod.sidecar or {}, "env")}
        name = variables.get("RIDEALONG_NAME", {})
        used = [each for key, each in variables.items() if f"$({key})" in name.get("value", "")]
        fields = {mapping(each, "valueFrom", "fieldRef").get("fieldPath") for each in (name, *used)}
        keeps_its_name = (self.pod.controller or {}).get("kind") == "StatefulSet"
        return not fields & {"metadata.uid", *["metadata.name"] * (not keeps_its_name)}


@dataclass(frozen=True)
class ClaimTarget:
    api: Api
    namespace: str
    whole: Object
    driver_namespace: str | None

    @property
    def name(self) -> str:
        return str(self.whole["metadata"]["name"])

    @property
    def title(self) -> str:
        return f"claim {self.name}"

    @property
    def claim(self) -> str:
        return str(self.whole["metadata"]["uid"])

    @property
    def outlasts_its_pod(self) -> bool:
        owners = entries(self.whole["metadata"], "ownerReferences")
        return not any(owner["kind"] == "Pod" for owner in owners)

    @cached_property
    def users(self) -> list[Pod]:
        pods = map(Pod, self.api.items(core(self.namespace, "pods")))
        return [pod for pod in pods if self.name in pod.claims() and not pod.finished]

    @cached_property
    def owner(self) -> Pod | None:
        """The plugin of the node where a pod has the claim."""
        if not (started := [pod for pod in self.users if pod.has_started_a_container]):
            return None
        node = min(started, key=lambda pod: pod.leaving).node
        plugins = self._ours(names.PLUGIN, fieldSelector=f"spec.nodeName={node}")
        return next((pod for pod in plugins if pod.is_plugin and pod.sidecar_runs), None)

    @cached_property
    def model(self) -> Pod:
        if not (controllers := self._ours(CONTROLLER)):
            raise BadSettings(
                f"No ridealong controller runs in {self.driver_namespace or _USUAL_NAMESPACE}. "
                "Pass --driver-namespace with the namespace of its chart."
            )
        return min(controllers, key=lambda pod: (pod.leaving, not pod.serving))

    def _ours(self, app: str, **selectors: str) -> list[Pod]:
        selectors["labelSelector"] = f"app.kubernetes.io/name={app}"
        return list(map(Pod, self.api.items(core(self._home, "pods"), **selectors)))

    @cached_property
    def _home(self) -> str:
        return self.driver_namespace or home_of_driver(self.api)


def home_of_driver(api: Api) -> str:
    """Its namespace. That is never searched for, since anyone can make a look-alike."""
    try:
        driver = api.get(f"/apis/storage.k8s.io/v1/csidrivers/{names.DRIVER}")
    except ClusterDenied:
        return _USUAL_NAMESPACE
    return str(mapping(driver, "metadata", "annotations").get(names.HOME, _USUAL_NAMESPACE))


Target = SidecarTarget | ClaimTarget


def of_claim(api: Api, namespace: str, name: str, driver_namespace: str | None) -> ClaimTarget:
    if not _may_be_ours(found := _get(api, namespace, "persistentvolumeclaim", name)):
        class_name = mapping(found, "spec").get("storageClassName")
        raise BadSettings(
            f"The claim {name} is of the class {class_name}, which is not ridealong's. If a "
            "sidecar protects its pod, use --pod."
        )
    return ClaimTarget(api, namespace, found, driver_namespace)


def of_pod(api: Api, namespace: str, name: str, driver_namespace: str | None) -> Target:
    """Its sidecar, or else its one claim of ours."""
    if sidecar := (pod := Pod(_get(api, namespace, "pod", name))).sidecar:
        words = " ".join([*sidecar.get("command", ()), *sidecar.get("args", ())])
        if flag := _OF_THE_HISTORY.search(words):
            raise BadSettings(
                f"The sidecar of {name} is given {flag[0]} as a flag, and --pod sees only its "
                "variables. Set a variable instead, or use `kubectl exec` with the same flags."
            )
        return SidecarTarget(pod)
    listed = (_get(api, namespace, "persistentvolumeclaim", claim) for claim in pod.claims())
    claims = {found["metadata"]["name"]: found for found in listed if _may_be_ours(found)}
    if not claims:
        raise BadSettings(f"The pod {name} has neither a ridealong sidecar nor a claim of ours.")
    if len(claims) > 1:
        raise BadSettings(f"The pod {name} has the claims {', '.join(claims)}. Use --claim.")
    return ClaimTarget(api, namespace, claims.popitem()[1], driver_namespace)


def _may_be_ours(claim: Object) -> bool:
    """Only its PersistentVolume could say for sure, which few may read."""
    return mapping(claim, "metadata", "annotations").get(names.PROVISIONER) in (None, names.DRIVER)
