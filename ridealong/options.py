"""Every setting, once: its variable, its flag, its default and its help."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from backends.errors import BadSettings

PREFIX = "RIDEALONG_"


@dataclass(frozen=True)
class Option:
    name: str
    form: str  # empty for a switch
    help: str
    default: str | None = None

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


STORE = (
    Option(
        "store",
        "URL",
        "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder. "
        "Required.",
    ),
    Option("name", "NAME", "The identity that follows the pod, such as team/gitea-0. Required."),
    Option(
        "password_file",
        "FILE",
        "A file with the password that encrypts the data. Or set RIDEALONG_PASSWORD.",
    ),
    Option("secret_dir", "DIR", "Where the Secret is mounted, so that new keys need no restart."),
    Option("store_timeout", "TIME", "How long to retry a store that does not answer.", "20s"),
)
NODE = (
    Option("volumes", "PATHS", "The folders to protect: /data, or db=/var/lib/db,files=/srv."),
    Option(
        "state_dir",
        "DIR",
        "A folder outside the volumes that lives as long as they do. Required in a pod.",
    ),
)
PROTECTION = (
    Option("window", "TIME", "The most that a crash may lose; 1s or more.", "30s"),
    Option("upload_limit", "RATE", "The most to send a second, such as 10MB or 80Mbit.", "off"),
    Option("exclude", "PATTERNS", "gitignore patterns not to save, separated by commas."),
    Option("owner", "ID", "This incarnation, such as the pod's UID. Made once if not set."),
    Option("volume_id", "ID", "The CSI volume, which the plugin sets for a claim's restore."),
    Option("lease_ttl", "TIME", "How long a silent owner keeps the volume.", "60s"),
    Option("wait", "TIME", "How long restore waits for another owner.", "10m"),
    Option("stop_timeout", "TIME", "How long a stop waits for the app and for the store.", "30s"),
    Option("on_empty", "start|fail", "What to do if the name has no history.", "start"),
    Option(
        "on_unknown_data",
        "CHOICE",
        "If both the history and the disk hold data that are not related: fail, disk or snapshot.",
        "fail",
    ),
    Option("on_fenced", "CHOICE", "stop or continue the app once it has lost the name.", "stop"),
    Option("drop_volumes", "NAMES", "Saved volumes that may be left out from now on."),
    Option("allow_empty", "", "Save a volume that has become empty.", "false"),
    Option(
        "consistency",
        "CHOICE",
        "auto pauses a busy app and warns if it cannot; strict then retries; off never pauses.",
        "auto",
    ),
    Option(
        "on_breach",
        "warn|unready|pause",
        "While writes are unsaved for longer than the window.",
        "warn",
    ),
    Option(
        "max_pause", "TIME", "How long a snapshot may hold the app. If set, never longer.", "1s"
    ),
    Option("long_pause", "TIME", "Otherwise, the most for a rare pause that needs more.", "10s"),
    Option("before_hook", "COMMAND|URL", "To run, or to POST to, before each snapshot."),
    Option("after_hook", "COMMAND|URL", "The same after it, whether or not it succeeded."),
    Option("hook_timeout", "TIME", "How long a hook may take.", "10s"),
    Option("keep", "POLICY", "Retention, as changes to recent=2h,hourly=48,daily=14,weekly=8."),
    Option("gc_schedule", "CRON", "When to apply retention, in UTC, or off.", "@hourly"),
    Option("verify_schedule", "CRON", "When to check the history, in UTC, or off.", "@daily"),
    Option("verify_share", "SHARE", "How much of the data each such check reads back.", "5%"),
    Option("verify_restore", "", "Have it also restore a trial copy.", "false"),
    Option("seed_from", "NAME", "Another name to copy, if this one has no history."),
    Option("seed_at", "ID|TIME", "Which of its commits. The newest if not set."),
    Option("seed_store", "URL", "Its store, if not this one."),
    Option("seed_password_file", "FILE", "Its password, if not ours. Or RIDEALONG_SEED_PASSWORD."),
    Option("engine", "native|restic", "What takes the snapshots.", "native"),
    Option("checkpoint_interval", "TIME", "How far stock restic's view may lag.", "5m"),
    Option("flush_file", "FILE", "A file whose every new content asks the sidecar for a flush."),
    Option("report_file", "FILE", "Where restore tells the app what it did, as JSON."),
    Option(
        "listen",
        "ADDRESS",
        "For /healthz, /readyz, /status and /metrics, or off.",
        "127.0.0.1:9477",
    ),
)
CONTROLLER = (
    Option("controller_namespace", "NAME", "Where its Lease, Secret and Service are. Required."),
    Option("max_failing", "COUNT", "With more nodes or pods failing alike, none moves.", "10"),
    Option("poll_interval", "TIME", "How often each sidecar is asked how it is.", "10s"),
    Option("drain_taints", "KEYS", "More taints that mean a node is going, separated by commas."),
    Option("certificate_life", "TIME", "Of each of the webhook's certificates.", "2160h"),
    Option("controller_listen", "ADDRESS", "For /healthz, /readyz and /metrics.", ":9478"),
    Option("webhook_listen", "ADDRESS", "For the webhook.", ":9443"),
    Option("volume_type", "", "Also make and watch the volumes of csi.ridealong.dev.", "false"),
    Option("memory_dir", "DIR", "A tmpfs, for the files of the classes' Secrets.", "/dev/shm"),
)
PLUGIN = (
    Option("csi_endpoint", "URL", "The socket to serve on, as unix:///PATH. Required."),
    Option("node_name", "NAME", "This node's name. Required."),
    Option("pool_dir", "DIR", "The folder for this node's images. Required."),
    Option("pool_keep_free", "SHARE", "How much of the pool's disk no restore may use.", "15%"),
    Option("trace_buffer", "SIZE", "Of the trace of written blocks, for each CPU, or off.", "1Mi"),
    Option("node_upload_limit", "RATE", "The most that all its volumes send a second.", "off"),
    Option("registry_dir", "DIR", "The kubelet's plugins_registry, to register there."),
    Option("guard_socket", "PATH", "Where the guard listens. If not set, the plugin starts one."),
    Option("controller_only", "BOOL", "Serve no node, and so need no privilege.", "false"),
    Option("driver_namespace", "NAME", "Where the classes' Secrets are. Needs Kubernetes."),
)
LOGGING = (Option("log_level", "LEVEL", "debug, info, warning or error.", "info"),)
ALL = {o.name: o for o in (*STORE, *NODE, *PROTECTION, *CONTROLLER, *PLUGIN, *LOGGING)}
SECRETS = {f"{PREFIX}{name}" for name in ("PASSWORD", "NEW_PASSWORD", "SEED_PASSWORD")}
VARIABLES = {*SECRETS, f"{PREFIX}IMAGE", *(option.variable for option in ALL.values())}

# What Kubernetes adds for a Service named ridealong, or ridealong-anything.
_SERVICE_LINK = re.compile(
    rf"{PREFIX}(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"
)


def refuse_unknown(environ: Mapping[str, str]) -> None:
    """A misspelt setting would otherwise fall back to its default in silence."""
    for name in sorted(environ):
        ours = name.upper().startswith(PREFIX)
        if ours and name not in VARIABLES and not _SERVICE_LINK.fullmatch(name):
            known = [variable.removeprefix(PREFIX) for variable in VARIABLES]
            close = difflib.get_close_matches(name.upper().removeprefix(PREFIX), known, 1)
            remedy = f"Did you mean {PREFIX}{close[0]}?" if close else "Unset it."
            raise BadSettings(f"{name} is not a setting. {remedy}")
