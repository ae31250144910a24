"""The names that the volume type's PersistentVolumes and claims use, or would use."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cluster.claims.names import DRIVER, STANDS_IN_FOR
from cluster.claims.parameters import annotated
from cluster.objects import Object, entries, mapping
from cluster.usage.containers import ReadData, Unreadable
from cluster.usage.references import NO_NAME, ORDINAL, UNKNOWN, Reference
from cluster.usage.workloads import PodSource


@dataclass(frozen=True)
class Claims:
    classes: Sequence[Object]
    home: str | None  # the driver's namespace, if it is known
    read: ReadData

    def _refer(self, user: str, secret: str | None, names: Iterable[str]) -> Iterator[Reference]:
        store, doubt = UNKNOWN, "its class's Secret is not known"
        if secret and self.home:
            try:
                found = self.read("secrets", self.home, secret.strip())
                store = found.get("RIDEALONG_STORE", UNKNOWN)
            except Unreadable as error:
                doubt = str(error)
        yield from (Reference(user, store, name, doubt) for name in names)

    def of_volume(self, volume: Object) -> Iterator[Reference]:
        """In any phase, since one that is released or was never bound can be bound again."""
        csi, claim = mapping(volume, "spec", "csi"), mapping(volume, "spec", "claimRef")
        if csi.get("driver") != DRIVER:
            return
        context, phase = mapping(csi, "volumeAttributes"), mapping(volume, "status").get("phase")
        user = f"PersistentVolume {volume['metadata']['name']}"
        if phase == "Bound" and claim:
            user = f"PersistentVolumeClaim {claim.get('namespace')}/{claim.get('name')}"
        elif phase:
            user += f" ({phase})"
        secret = context.get("secret")
        yield from self._refer(user, secret, [context.get("name") or csi["volumeHandle"]])
        if source := context.get("source"):
            yield from self._refer(f"{user}, as a seed", secret, [source])

    def of_class(self, storage_class: Object) -> Iterator[Reference]:
        """It uses no name, but shows that the cluster knows the store."""
        if storage_class.get("provisioner") == DRIVER:
            secret = mapping(storage_class, "parameters").get("secret")
            yield from self._refer("", secret, [NO_NAME])

    def of_claim(self, claim: Object) -> Iterator[Reference]:
        if mapping(claim, "status").get("phase") != "Bound":  # else its volume says it all
            metadata = claim["metadata"]
            namespace, name = metadata["namespace"], metadata["name"]
            yield from self.to_come(
                f"PersistentVolumeClaim {namespace}/{name}", namespace, name, claim
            )

    def of_pods(
        self, source: PodSource, existing: Container[tuple[str, str]]
    ) -> Iterator[Reference]:
        """A claim that is made again finds its history by its annotations or by its name."""
        user, namespace = source.title, source.namespace
        for template in entries(mapping(source.whole, "spec"), "volumeClaimTemplates"):
            name = f"{template['metadata']['name']}-{source.name}-{ORDINAL}"
            yield from self.to_come(user, namespace, name, template)
        for volume in entries(mapping(source.pod.whole, "spec"), "volumes"):
            if template := mapping(volume, "ephemeral", "volumeClaimTemplate"):
                name = f"{source.pod_name}-{volume['name']}"
                yield from self.to_come(user, namespace, name, template)
            name = mapping(volume, "persistentVolumeClaim").get("claimName", "")
            if name and (namespace, name) not in existing:
                yield from self.to_come(user, namespace, name, {})

    def to_come(self, user: str, namespace: str, name: str, claim: Object) -> Iterator[Reference]:
        """For a claim that has no volume yet."""
        annotations = mapping(claim, "metadata", "annotations")
        asked, uid = annotated(annotations), mapping(claim, "metadata").get("uid")
        for parameters in self._parameters(mapping(claim, "spec").get("storageClassName")):
            names = [asked.get("name"), uid and f"{namespace}/volume/{uid}"]
            if parameters.get("naming", "").strip().lower() == "claim" and not asked.get("name"):
                names.append(f"{namespace}/claim/{annotations.get(STANDS_IN_FOR, name)}")
            secret = parameters.get("secret")
            yield from self._refer(user, secret, filter(None, names))
            if seed := asked.get("seed-from"):
                yield from self._refer(f"{user}, as a seed", secret, [seed])

    def _parameters(self, class_name: str | None) -> list[Mapping[str, str]]:
        """Of each of our classes that it may get. One that is missing may come back as any."""
        named = [each for each in self.classes if class_name in (None, each["metadata"]["name"])]
        if class_name and not named:
            return [{"naming": "claim"}]
        return [mapping(each, "parameters") for each in named if each.get("provisioner") == DRIVER]
