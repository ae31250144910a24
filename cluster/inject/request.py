"""What a pod asks for, in its annotations. docs/inject.md describes each."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from backends.errors import BadSettings
from cluster.errors import BadManifest
from cluster.objects import PREFIX, Object, text

MARK = "injected"  # written by inject, so that it knows the containers for its own
ASSIGNED = "assigned"  # as run-as-user: the cluster chooses, as OpenShift does

# Name: its form and its help.
OWN = {
    "volumes": ("NAMES", "The pod's volumes to protect, separated by commas."),
    "secret": ("NAME", "The Secret with RIDEALONG_STORE, RIDEALONG_PASSWORD and credentials."),
    "name": ("NAME", "May use $(POD_NAMESPACE), $(POD_NAME) and $(POD_INDEX)."),
    "image": ("IMAGE", "The ridealong image. Or set RIDEALONG_IMAGE."),
    "image-pull-policy": ("POLICY", "Always, IfNotPresent or Never."),
    "state-volume": ("NAME", "A volume of the pod to hold the state folder."),
    "run-as-user": ("UID", f"ridealong's user, if not the app's. On OpenShift: {ASSIGNED}."),
    "port": ("PORT", "The sidecar's port, for probes and /status; 9477 if not given."),
    "report": ("true|false", "Give the app /ridealong/report/restore.json."),
    "share-processes": ("true|false", "false if the app must be PID 1; it then cannot be paused."),
    "ptrace": ("true|false", "false withholds SYS_PTRACE from a root sidecar, for baseline."),
    "cpu-request": ("CPU", "For each of ridealong's containers; 50m if not given."),
    "cpu-limit": ("CPU", "None if not given."),
    "memory-request": ("BYTES", "128Mi if not given."),
    "memory-limit": ("BYTES", "1Gi if not given, or none."),
}
# These become the RIDEALONG_ variables of the same names.
SETTINGS = (
    *("store", "window", "exclude", "lease-ttl", "wait", "store-timeout", "stop-timeout"),
    *("on-empty", "on-unknown-data", "on-fenced", "drop-volumes", "allow-empty", "consistency"),
    *("on-breach", "keep", "gc-schedule", "verify-schedule", "verify-share", "verify-restore"),
    *(
        "seed-from",
        "seed-at",
        "seed-store",
        "engine",
        "upload-limit",
        "checkpoint-interval",
        "max-pause",
        "long-pause",
        "before-hook",
        "after-hook",
        "hook-timeout",
        "log-level",
    ),
)

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)([eE]\d\d?|[KMGTPE]i|[mkMGTPE])?", re.ASCII)
_FORMS = {
    "secret": (r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "the name of a Secret"),
    "image": (r"[\w][\w.:/@\[\]-]*", "an image, such as registry.example/ridealong:1"),
    "image-pull-policy": ("Always|IfNotPresent|Never", "Always, IfNotPresent or Never"),
    "run-as-user": (rf"\d{{1,10}}|{ASSIGNED}", f"a numeric user id, or {ASSIGNED}"),
    "port": (r"\d{4,5}", "a port from 1024 to 65535"),
    **dict.fromkeys(("report", "share-processes", "ptrace"), ("true|false", "true or false")),
    "cpu-request": (_QUANTITY.pattern, "a quantity, such as 100m"),
    "cpu-limit": (f"none|{_QUANTITY.pattern}", "a quantity, such as 2, or none"),
    "memory-request": (_QUANTITY.pattern, "a quantity, such as 256Mi"),
    "memory-limit": (f"none|{_QUANTITY.pattern}", "a quantity, such as 2Gi, or none"),
}


@dataclass(frozen=True)
class Defaults:
    """Values and checks that the caller supplies, because a manifest does not have them."""

    image: str | None
    fallback_image: str
    check: Callable[[Mapping[str, str]], None]  # raises BadSettings for bad RIDEALONG_ variables
    seconds: Callable[[str], float]  # reads a duration


def variable(setting: str) -> str:
    return "RIDEALONG_" + setting.upper().replace("-", "_")


def ours(annotations: Object) -> dict[str, str]:
    """Return our annotations without their prefix. An empty value counts as unset."""
    keys = [key for key in annotations if key.lower().startswith(PREFIX)]
    found = {key.removeprefix(PREFIX): text(annotations, key).strip() for key in keys}
    for name in found:
        if name not in (*OWN, *SETTINGS, MARK):
            close = difflib.get_close_matches(name.lower().removeprefix(PREFIX), [*OWN, *SETTINGS])
            remedy = f"Did you mean {PREFIX}{close[0]}?" if close else "Remove it."
            key = name if "/" in name else PREFIX + name
            raise BadManifest(f"{key} is not an annotation that ridealong knows. {remedy}")
    return {name: value for name, value in found.items() if value}


def check(request: Mapping[str, str], defaults: Defaults) -> None:
    for needed in ("volumes", "secret"):
        if needed not in request or (needed == "volumes" and not volume_names(request)):
            raise BadManifest(
                f"{PREFIX}{needed} is not set. Add it to the pod's annotations, or pass "
                f"--{needed}: {OWN[needed][1]}"
            )
    for name, (pattern, wanted) in _FORMS.items():
        if name in request and not (re.fullmatch(pattern, request[name], re.ASCII)):
            raise BadManifest(f"{PREFIX}{name}: {request[name]!r} is not {wanted}.")
    if not 1024 <= port(request) <= 65535:
        raise BadManifest(f"{PREFIX}port: {port(request)} is not {_FORMS['port'][1]}.")
    try:
        defaults.check({variable(name): request[name] for name in SETTINGS if name in request})
    except BadSettings as error:
        message = str(error)
        for name in SETTINGS:
            message = re.sub(rf"{variable(name)}\b", PREFIX + name, message)
        raise BadManifest(message) from None


def volume_names(request: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(request.get("volumes", "").replace(",", " ").split()))


def port(request: Mapping[str, str]) -> int:
    return int(request.get("port", 9477))


def quantity(value: object) -> Decimal:
    match = _QUANTITY.fullmatch(str(value))
    if not match:
        raise BadManifest(f"{value!r} is not a quantity, such as 256Mi.")
    amount, unit = Decimal(match[1]), match[2] or "e0"
    if unit[1:].isdigit():
        return amount.scaleb(int(unit[1:]))
    if unit.endswith("i"):
        return amount * Decimal(1024) ** ("KMGTPE".index(unit[0]) + 1)
    return amount.scaleb(3 * ("m_kMGTPE".index(unit) - 1))
