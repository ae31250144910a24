"""Whether the scheduler would allow a pod on a node, leaving resources aside. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from cluster.objects import Object, entries, mapping
from cluster.selectors import Selector

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Node(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def taints(self) -> tuple[Object, ...]: ...


@dataclass(frozen=True, slots=True)
class PodTerm:
    """One required term of a pod's affinity or anti-affinity."""

    selector: Selector
    namespaces: frozenset[str] | None  # None for all, also if they are chosen by label
    topology: str

    def selects(self, namespace: str, labels: Mapping[str, str]) -> bool:
        in_scope = self.namespaces is None or namespace in self.namespaces
        return in_scope and self.selector.matches(labels)

    def joins(self, one: Node, other: Node) -> bool:
        return self.topology in one.labels and one.labels[self.topology] == other.labels.get(
            self.topology
        )


@dataclass(frozen=True, slots=True)
class Constraints:
    node_selector: Mapping[str, str]
    node_terms: tuple[Object, ...]  # of which one must match, if there are any
    preferences: tuple[Object, ...]
    tolerations: tuple[Object, ...]
    near: tuple[PodTerm, ...]
    apart: tuple[PodTerm, ...]

    def allow(self, node: Node) -> bool:
        """By the node alone."""
        barring = (taint for taint in node.taints if taint["effect"] != "PreferNoSchedule")
        return (
            self.node_selector.items() <= node.labels.items()
            and (not self.node_terms or any(_matches(term, node) for term in self.node_terms))
            and all(any(_tolerates(each, taint) for each in self.tolerations) for taint in barring)
        )

    def liking(self, node: Node) -> int:
        return sum(
            each["weight"] for each in self.preferences if _matches(each["preference"], node)
        )


UNCONSTRAINED = Constraints({}, (), (), (), (), ())


class Pod(Protocol):
    @property
    def namespace(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def constraints(self) -> Constraints: ...


def read(spec: Object, namespace: str) -> Constraints:
    def pod_terms(kind: str) -> tuple[PodTerm, ...]:
        return tuple(
            PodTerm(
                Selector.parse(term["labelSelector"]),
                None
                if "namespaceSelector" in term
                else frozenset(term.get("namespaces") or [namespace]),
                term["topologyKey"],
            )
            for term in entries(mapping(spec, "affinity", kind), REQUIRED)
            if "labelSelector" in term
        )

    of_nodes = mapping(spec, "affinity", "nodeAffinity")
    return Constraints(
        mapping(spec, "nodeSelector"),
        tuple(entries(mapping(of_nodes, REQUIRED), "nodeSelectorTerms")),
        # Those that name a node are our webhook's, and were for this pod alone.
        tuple(p for p in entries(of_nodes, PREFERRED) if "matchFields" not in p["preference"]),
        tuple(entries(spec, "tolerations")),
        pod_terms("podAffinity"),
        pod_terms("podAntiAffinity"),
    )


class Neighbours:
    """Where the other pods draw `pod` to, and keep it from."""

    def __init__(self, pod: Pod, others: Iterable[tuple[Pod, Node]]) -> None:
        own = pod.constraints
        self._barred: list[tuple[PodTerm, Node]] = []
        wanted: list[tuple[PodTerm, list[Node]]] = [(term, []) for term in own.near]
        for other, node in others:
            for term, nodes in wanted:
                if term.selects(other.namespace, other.labels):
                    nodes.append(node)
            for terms, about in ((own.apart, other), (other.constraints.apart, pod)):
                self._barred += [
                    (t, node) for t in terms if t.selects(about.namespace, about.labels)
                ]
        # The first of pods that want to be together may go anywhere.
        self._wanted = [(t, n) for t, n in wanted if n or not t.selects(pod.namespace, pod.labels)]

    def allow(self, node: Node) -> bool:
        return not any(term.joins(node, other) for term, other in self._barred) and all(
            any(term.joins(node, other) for other in others) for term, others in self._wanted
        )


def _matches(term: Object, node: Node) -> bool:
    tests = [(each, node.labels) for each in entries(term, "matchExpressions")]
    tests += [(each, {"metadata.name": node.name}) for each in entries(term, "matchFields")]
    return bool(tests) and all(_holds(*test) for test in tests)


def _holds(test: Object, values: Mapping[str, str]) -> bool:
    if test["operator"] not in ("Gt", "Lt"):
        return Selector.parse({"matchExpressions": [test]}).matches(values)
    try:
        excess = int(values[test["key"]]) - int(test["values"][0])
    except (LookupError, ValueError):
        return False
    return excess > 0 if test["operator"] == "Gt" else excess < 0


def _tolerates(toleration: Object, taint: Object) -> bool:
    same_value = toleration.get("value", "") == taint.get("value", "")
    return (
        toleration.get("key") in (None, taint["key"])
        and toleration.get("effect") in (None, taint["effect"])
        and (toleration.get("operator") == "Exists" or same_value)
    )
