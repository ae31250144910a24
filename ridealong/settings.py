"""From flags and variables to checked settings. A command asks only for what it needs."""

import hashlib
import itertools
import os
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from backends.clock import Clock
from backends.credentials import Credentials
from backends.errors import BadSettings
from backends.rate_limit import RateLimit
from backends.throttle import Throttle, throttled
from backends.url import StoreUrl, open_store, parse_store_url
from ridealong import options, times, values
from snapshots.config import Config
from snapshots.history.head import Keep
from snapshots.history.remote import Remote, Source
from snapshots.repository.layout import Layout, check_name, refuse_reserved
from snapshots.repository.password import read_password, readings
from volumes.errors import shown
from volumes.excludes import Excludes
from volumes.volume import Volume

if TYPE_CHECKING:  # `flush` and `status` start sooner without these
    from sidecar.calendar import Schedule
    from sidecar.hooks import HookSettings

T = TypeVar("T")

_SECRET_IN_A_POD = Path("/ridealong/secret")  # where `inject` mounts it


class Settings:
    def __init__(self, flags: Mapping[str, str | None], environ: Mapping[str, str]) -> None:
        options.refuse_unknown(environ)
        self._flags = flags
        self.environ = environ
        self._remote: Remote | None = None
        self.in_pod = "KUBERNETES_SERVICE_HOST" in environ

    def given(self, name: str) -> str | None:
        """An empty value counts as unset, because an unset template variable gives one."""
        text = self._flags.get(name) or self.environ.get(options.ALL[name].variable, "")
        return text.strip() or None

    def is_flag(self, name: str) -> bool:
        return bool(self._flags.get(name))

    def get(self, name: str, parse: Callable[[str], T]) -> T:
        option = options.ALL[name]
        text = self.given(name) or option.default
        if text is None:
            raise BadSettings(
                f"{option.variable} is not set. Set it or pass {option.flag}: "
                f"{option.help.removesuffix(' Required.')}"
            )
        try:
            return parse(text)
        except BadSettings as error:
            source = option.flag if self._flags.get(name) else option.variable
            cause = str(error).removeprefix(f"{option.variable} ")
            raise BadSettings(f"{source}: {cause}.") from None

    def optional(self, name: str, parse: Callable[[str], T]) -> T | None:
        return self.get(name, parse) if self.given(name) else None

    def _duration(self, name: str, least_s: float) -> float:
        return self.get(name, lambda text: values.duration(text, least_s))

    def store_url(self) -> StoreUrl:
        return self.get("store", _store_url)

    def name(self) -> str:
        return self.get("name", _name)

    def _secret(self, variable: str) -> bytes:
        return os.fsencode(self.environ.get(variable, "")).rstrip(b"\r\n")

    def new_password(self, file: str | None) -> bytes:
        """Return the new password, which is empty if none is given."""
        return read_password(file) if file else self._secret("RIDEALONG_NEW_PASSWORD")

    def password(self) -> bytes:
        if password := self.password_if_any():
            return password
        raise BadSettings(
            "No password is set. Set RIDEALONG_PASSWORD or RIDEALONG_PASSWORD_FILE, and keep a "
            "copy: the data cannot be read without it."
        )

    def password_if_any(self) -> bytes:
        ours = self._secret("RIDEALONG_PASSWORD")
        from_file = self.optional("password_file", read_password)
        differ = ours and from_file and ours not in readings(from_file)
        if differ and not self._flags.get("password_file"):
            raise BadSettings("RIDEALONG_PASSWORD and RIDEALONG_PASSWORD_FILE differ. Set one.")
        if password := from_file or ours:
            return password
        if file := self.environ.get("RESTIC_PASSWORD_FILE"):
            try:
                return read_password(file)
            except BadSettings as error:
                raise BadSettings(f"RESTIC_PASSWORD_FILE: {error}.") from None
        return self._secret("RESTIC_PASSWORD")

    def log_level(self) -> str:
        return self.get("log_level", values.choice("debug", "info", "warning", "error"))

    def patience_s(self) -> float:
        return self._duration("store_timeout", 1)

    def throttle(self) -> Throttle:
        """A new one. A plugin shares the node's limit with its child processes through a file."""
        limits = [RateLimit(own)] if (own := self.get("upload_limit", values.rate)) else []
        if of_node := self.get("node_upload_limit", values.rate):
            folder = Path(self.get("memory_dir", values.path))
            limits.append(RateLimit(of_node, folder / f"ridealong-upload-turns-{os.geteuid()}"))
        return Throttle(Clock(), limits)

    def credentials(self) -> Credentials:
        if not (given := self.optional("secret_dir", values.path)):
            return Credentials(self.environ, _SECRET_IN_A_POD if self.in_pod else None)
        if not os.path.isdir(given):
            raise BadSettings(
                f"RIDEALONG_SECRET_DIR ({shown(given)}) is not a folder. Mount the Secret there."
            )
        return Credentials(self.environ, Path(given))

    def with_remote(self, remote: Remote) -> "Settings":
        settings = Settings(self._flags, self.environ)
        settings._remote = remote
        return settings

    def remote(self, *, head_only: bool = False, most_patience_s: float | None = None) -> Remote:
        if self._remote:
            return self._remote
        url, layout = self.store_url(), Layout(self.name())
        password = b"" if head_only else self.password()
        patience_s = self.patience_s()
        patience_s = min(patience_s, most_patience_s or patience_s)
        store = open_store(url, max(2.0, patience_s / 2), self.credentials())
        return Remote(throttled(store, self.throttle()), layout, Clock(), patience_s, password)

    def other_remote(
        self, name: str, store: str | None, password: bytes, credentials: Credentials | None = None
    ) -> Remote:
        """Open another name. The store, the password and the credentials default to our own."""
        url, patience_s = _store_url(store) if store else self.store_url(), self.patience_s()
        opened = open_store(url, max(2.0, patience_s / 2), credentials or self.credentials())
        opened = throttled(opened, self.throttle())
        return Remote(opened, Layout(_name(name)), Clock(), patience_s, password or self.password())

    def remote_at(self, text: str | None) -> tuple[Remote, str | datetime | None]:
        """To read a commit from. In a mirror's copy, that may be an earlier state."""
        from snapshots.load.past import holding

        return holding(self.remote(), when := self.when(text)), when

    def remote_as_of(self, text: str | None) -> Remote:
        from snapshots.history.kept_states import as_of

        return as_of(self.remote(), time) if (time := self.moment(text)) else self.remote()

    def when(self, text: str | None) -> str | datetime | None:
        return None if text is None else times.id_or_time(text, Clock().now())

    def moment(self, text: str | None) -> datetime | None:
        return None if text is None else times.moment(text, Clock().now())

    def seed(self) -> Source | None:
        name = self.optional("seed_from", _name)
        if name is None:
            for setting in filter(self.given, ("seed_at", "seed_store")):
                raise BadSettings(f"{options.ALL[setting].variable} needs RIDEALONG_SEED_FROM.")
            return None
        store = self.optional("seed_store", _store_url)
        password = self.optional("seed_password_file", read_password)
        password = password or self._secret("RIDEALONG_SEED_PASSWORD")
        remote = self.other_remote(name, str(store) if store else None, password)
        return Source(remote, self.optional("seed_at", self.when))

    def window_s(self) -> float:
        return self._duration("window", 1)

    def lease_ttl_s(self) -> float:
        return self._duration("lease_ttl", 1)

    def state_dir(self) -> Path:
        if given := self.optional("state_dir", values.path):
            return Path(given)
        if self.in_pod:
            raise BadSettings(
                "RIDEALONG_STATE_DIR must be set in a pod. Mount a volume there that lives as "
                "long as the data, in both ridealong containers."
            )
        volumes = sorted((v.name, v.path) for v in self.get("volumes", values.volumes))
        identity = repr((str(self.store_url()), self.name(), volumes)).encode()
        home = self.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return Path(home, "ridealong", hashlib.sha256(identity).hexdigest()[:16]).absolute()

    def report_file(self) -> Path | None:
        def parse(text: str) -> Path:
            file = Path(values.path(text))
            for volume in self.get("volumes", values.volumes):
                if file.resolve().is_relative_to(volume.real):
                    raise BadSettings(f"it is inside volume {volume.name}; pick a place outside")
            if file.is_dir() or not os.access(file.parent, os.W_OK):
                raise BadSettings(f"cannot write {shown(file)}; name a file in a writable folder")
            return file

        return self.optional("report_file", parse)

    def listen(self) -> tuple[str, int] | None:
        return self.get("listen", values.address)

    def keep(self, base: Keep) -> Keep:
        return self.optional("keep", lambda text: values.keep(text, base)) or base

    def schedule(self) -> "Schedule":
        from sidecar.calendar import Calendar, Schedule

        return Schedule(
            gc=self.get("gc_schedule", Calendar.parse),
            verify=self.get("verify_schedule", Calendar.parse),
            parts=self.get("verify_share", values.parts),
            trial=self.get("verify_restore", values.boolean),
        )

    def hooks(self) -> "HookSettings":
        from sidecar.hooks import HookSettings

        before, after = self.given("before_hook"), self.given("after_hook")
        timeout_s = self._duration("hook_timeout", 0.001)
        return HookSettings(before, after, timeout_s, self.environ_without_secrets())

    def environ_without_secrets(self) -> dict[str, str]:
        return {name: value for name, value in self.environ.items() if name not in options.SECRETS}

    def checked_config(self) -> Config:
        """Return `config()`, after checking the other settings of `restore` and `sidecar` too."""
        config = self.config()
        self.throttle()
        self.schedule()
        self.hooks()
        self.report_file()
        self.seed()
        return config

    def _long_pause_s(self) -> float:
        long_s = self._duration("long_pause", 0)
        if not self.given("max_pause"):
            return long_s
        if self.given("long_pause") and long_s > self._duration("max_pause", 0.001):
            raise BadSettings(
                "RIDEALONG_LONG_PAUSE is above RIDEALONG_MAX_PAUSE, which is never exceeded once "
                "it is set. Unset one."
            )
        return 0

    def config(self) -> Config:
        self.listen()
        url, _, volumes = self.store_url(), self.name(), self.get("volumes", values.volumes)
        config = Config(
            volumes=volumes,
            excludes=self.optional("exclude", lambda t: Excludes(values.items(t))) or Excludes(),
            state_dir=self.state_dir(),
            owner=self.optional("owner", shown),
            window_s=self.window_s(),
            lease_ttl_s=self.lease_ttl_s(),
            wait_s=self._duration("wait", 0),
            stop_timeout_s=self._duration("stop_timeout", 0),
            on_empty=self.get("on_empty", values.choice("start", "fail")),
            on_unknown_data=self.get("on_unknown_data", values.choice("fail", "disk", "snapshot")),
            on_fenced=self.get("on_fenced", values.choice("stop", "continue")),
            consistency=self.get("consistency", values.choice("auto", "strict", "off")),
            drop_volumes=frozenset(self.optional("drop_volumes", values.items) or ()),
            allow_empty=self.get("allow_empty", values.boolean),
            in_pod=self.in_pod,
            engine=self.get("engine", values.choice("native", "restic")),
            checkpoint_interval_s=self._duration("checkpoint_interval", 1),
            on_breach=self.get("on_breach", values.choice("warn", "unready", "pause")),
            max_pause_s=self._duration("max_pause", 0.001),
            long_pause_s=self._long_pause_s(),
            flush_file=self.optional("flush_file", lambda text: Path(values.path(text))),
            keep=self.keep(Keep()),
            volume_id=self.optional("volume_id", _name),
        )
        if both := config.drop_volumes & {volume.name for volume in volumes}:
            raise BadSettings(
                f"{min(both)} is in RIDEALONG_VOLUMES and RIDEALONG_DROP_VOLUMES. Pick one."
            )
        _refuse_overlaps(volumes, config.state_dir, url)
        return config


def _store_url(text: str) -> StoreUrl:
    url = parse_store_url(text)
    refuse_reserved(f"{url.bucket}/{url.prefix}")
    return url


def _name(text: str) -> str:
    return check_name(text.strip("/"))


def _refuse_overlaps(volumes: tuple[Volume, ...], state_dir: Path, url: StoreUrl) -> None:
    """A volume would save whatever lies inside it, and a restore would wipe that."""
    folders = [(f"volume {v.name} of RIDEALONG_VOLUMES", Path(v.real)) for v in volumes]
    others = [("the state folder, RIDEALONG_STATE_DIR", state_dir.resolve())]
    if url.scheme == "file":
        others.append(("the store, RIDEALONG_STORE", Path(url.bucket).resolve()))
    pairs = [*itertools.permutations(folders, 2), *itertools.product(others, folders)]
    for (inner, inner_path), (outer, outer_path) in pairs:
        if inner_path.is_relative_to(outer_path):
            raise BadSettings(
                f"{shown(inner_path)} ({inner}) is inside {shown(outer_path)} ({outer}). "
                "Give each a folder of its own."
            )
