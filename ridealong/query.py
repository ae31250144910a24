"""`flush` and `status`: the commands that ask a sidecar. They start fast and need no password."""

from contextlib import ExitStack

from backends.clock import Clock
from backends.errors import RidealongError
from ridealong import logs
from ridealong.settings import Settings
from sidecar.control import ask_flush, ask_status
from sidecar.status import Status, from_head, merge, with_store_failure
from snapshots.history.head import CommitRef
from snapshots.progress import Advance

_STORE_PATIENCE_S = 1.0  # when a sidecar has already answered


def flush(
    settings: Settings, force: bool, timeout_s: float | None, *, unlimited: bool
) -> CommitRef | None:
    with ExitStack() as stack:
        advance: Advance | None = None

        def show(done: int, total: int) -> None:
            nonlocal advance
            advance = advance or stack.enter_context(logs.progress("Saving", total))
            advance(done)

        state_dir = settings.state_dir()
        return ask_flush(
            state_dir,
            Clock(),
            force=force,
            unlimited=unlimited,
            timeout_s=timeout_s,
            on_progress=show,
        )


def status(settings: Settings) -> Status:
    local = None
    if settings.given("state_dir") or (settings.given("volumes") and not settings.in_pod):
        local = ask_status(settings.state_dir())
    if local and not settings.given("store"):
        return local
    name, store = settings.name(), str(settings.store_url())
    if local is None or (local.name, local.store) != (name, store):
        remote = settings.remote(head_only=True)
        return from_head(name, remote.store, remote.read_head())

    remote = settings.remote(head_only=True, most_patience_s=_STORE_PATIENCE_S)
    try:
        return merge(local, from_head(name, remote.store, remote.read_head()))
    except RidealongError as error:
        return with_store_failure(local, error, remote.clock.now())
