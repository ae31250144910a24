"""What a live pod's object says about it. No I/O."""

from dataclasses import dataclass

from cluster.objects import PORT_NAME, SIDECAR, Object, entries, mapping, named

_INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass(frozen=True)
class Pod:
    whole: Object

    @property
    def metadata(self) -> Object:
        return mapping(self.whole, "metadata")

    @property
    def _spec(self) -> Object:
        return mapping(self.whole, "spec")

    @property
    def _status(self) -> Object:
        return mapping(self.whole, "status")

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def namespace(self) -> str:
        return str(self.metadata["namespace"])

    @property
    def uid(self) -> str:
        return str(self.metadata["uid"])

    @property
    def node(self) -> str | None:
        return self._spec.get("nodeName")

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    @property
    def sidecar(self) -> Object | None:
        containers = [*entries(self._spec, "initContainers"), *entries(self._spec, "containers")]
        return named(containers, SIDECAR) if len(containers) > 1 else None

    @property
    def port(self) -> int | None:
        return (named(entries(self.sidecar or {}, "ports"), PORT_NAME) or {}).get("containerPort")

    @property
    def controller(self) -> Object | None:
        owners = entries(self.metadata, "ownerReferences")
        return next((owner for owner in owners if owner.get("controller")), None)

    @property
    def finished(self) -> bool:
        return self._status.get("phase") in ("Succeeded", "Failed")

    @property
    def leaving(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def serving(self) -> bool:
        conditions = {c["type"]: c["status"] for c in entries(self._status, "conditions")}
        return conditions.get("Ready") == "True" or self._status.get("phase") == "Succeeded"

    @property
    def _containers(self) -> list[Object]:
        kinds = ("initContainerStatuses", "containerStatuses")
        return [status for kind in kinds for status in entries(self._status, kind)]

    @property
    def sidecar_runs(self) -> bool:
        return "running" in mapping(named(self._containers, SIDECAR) or {}, "state")

    @property
    def sidecar_exit_code(self) -> int | None:
        status = named(self._containers, SIDECAR) or {}
        return mapping(status, "state", "terminated").get("exitCode")

    @property
    def holds_nothing(self) -> bool:
        """Its app never ran, and it has no disk on which an earlier pod's may have."""
        status = named(self._containers, SIDECAR) or {}
        ran = status.get("containerID") or status.get("restartCount") or status.get("lastState")
        return self._status.get("phase") == "Pending" and not ran and not self._has_lasting_disk

    @property
    def left_data_behind(self) -> bool:
        """Its last save failed, so its disk may hold the only copy."""
        return self.finished and bool(self.sidecar_exit_code) and self._has_lasting_disk

    @property
    def _has_lasting_disk(self) -> bool:
        mounted = {mount["name"] for mount in entries(self.sidecar or {}, "volumeMounts")}
        return any(
            volume["name"] in mounted and volume.keys() & {"hostPath", "persistentVolumeClaim"}
            for volume in entries(self._spec, "volumes")
        )

    @property
    def trouble(self) -> str:
        """Why it is not running, as far as Kubernetes says."""
        for status in self._containers:
            state = mapping(status, "state")
            ended = mapping(state, "terminated") or mapping(status, "lastState", "terminated")
            if ended.get("exitCode") and "running" not in state:
                cause = " ".join(str(ended.get("message") or ended.get("reason")).split())
                return f"{status['name']} exited with {ended['exitCode']}: {cause.rstrip('.')}"
            if (reason := mapping(state, "waiting").get("reason")) not in (None, "PodInitializing"):
                return f"{status['name']} is in {reason}"
        failing = [c for c in entries(self._status, "conditions") if c["status"] != "True"]
        messages = [str(c["message"]).rstrip(".") for c in failing if c.get("message")]
        return messages[0] if messages else f"the pod is {self._status.get('phase', 'new')}"

    def replaces(self, other: "Pod") -> bool:
        def role(pod: Pod) -> tuple[object, ...]:
            owner = pod.controller or {}
            name = pod.name if owner.get("kind") == "StatefulSet" else None
            return owner.get("uid"), name, mapping(pod.metadata, "annotations").get(_INDEX)

        failed = self._status.get("phase") == "Failed"
        return self.uid != other.uid and role(self) == role(other) and not (self.leaving or failed)
