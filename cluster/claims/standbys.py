"""Which nodes keep a standby of a volume. The controller writes that on its PersistentVolume."""

import hashlib

import msgspec
from msgspec import Struct

from backends.errors import BadSettings
from cluster.claims.names import STANDBY_LABEL

_MOST = 5


class Standbys(Struct, frozen=True, omit_defaults=True):
    owner: str = ""  # the last node on which a pod ran with the volume
    nodes: tuple[str, ...] = ()  # the freshest first
    wanted: int = 0  # leaving aside one that `evacuate` asked for
    problem: str = ""  # why there are too few
    least_bytes: int = 0  # for all the pod's claims, as a node with too little room has said


def read(annotation: str) -> Standbys:
    try:
        return msgspec.json.decode(annotation, type=Standbys)
    except ValueError:
        return Standbys()


def label(node: str) -> str:
    """A plugin watches only the volumes with its node's label. A node's name may be too long."""
    return STANDBY_LABEL + hashlib.sha256(node.encode()).hexdigest()[:20]


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 9 and int(text) <= _MOST):
        raise BadSettings(f"{text[:63]!r} is not a number of copies; write 0 to {_MOST}")
    return int(text)
