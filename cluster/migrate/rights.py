"""The rights that a migration needs. They are checked first, so that none is missed halfway."""

from collections.abc import Iterable

from cluster.errors import ClusterDenied
from cluster.migrate.namespace import CLAIMS, Namespace
from cluster.migrate.workload import STATEFUL_SET, Subject

Right = tuple[str, str, str]  # the API group, the resource, and verbs
_CLUSTER_WIDE = ("persistentvolumes",)
_OF_BOTH = (
    ("", "configmaps", "create patch delete"),
    ("", "pods", "create delete"),
    ("", "pods/exec", "get create"),
    ("", "events", "list"),
)


def of_claims(subject: Subject) -> list[Right]:
    verbs = "create patch delete" if subject.kind == STATEFUL_SET else "patch"
    return [
        *_OF_BOTH,
        ("apps", f"{subject.kind.lower()}s", verbs),
        ("", CLAIMS, "create patch delete"),
        ("", "persistentvolumes", "get patch"),
    ]


def of_empty_dirs(subject: Subject) -> list[Right]:
    changed = ("", "pods"), ("", "pods/ephemeralcontainers"), ("apps", f"{subject.kind.lower()}s")
    return [*_OF_BOTH, *((group, resource, "patch") for group, resource in changed)]


def of_the_driver() -> list[Right]:
    """In its namespace, for a flush."""
    return [("", "pods", "list"), ("", "pods/exec", "get create")]


def require(space: Namespace, needed: Iterable[Right]) -> None:
    missing = []
    for group, name, verbs in needed:
        resource, _, part = name.partition("/")
        asked = {"group": group, "resource": resource, "subresource": part}
        asked["namespace"] = "" if resource in _CLUSTER_WIDE else space.name
        for verb in verbs.split():
            review = {"spec": {"resourceAttributes": asked | {"verb": verb}}}
            answer = space.api.post(
                "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review
            )
            missing += [f"{verb} {name}"] * (not answer["status"]["allowed"])
    if missing:
        raise ClusterDenied(
            f"To migrate, you also need these rights for {space.name}: {', '.join(missing)}."
        )
