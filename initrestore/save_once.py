"""Saving folders that have no sidecar, for `migrate`. Unlike `restore`, it never writes them."""

import hashlib
import tempfile
from dataclasses import replace as with_fields
from pathlib import Path

from msgspec.structs import replace

from initrestore.findings import inspect_disk
from snapshots.config import Config
from snapshots.errors import LeaseHeld, NameTaken
from snapshots.history.catalog import Commit
from snapshots.history.head import Head
from snapshots.history.history import History
from snapshots.history.lease import Lease, LeaseRequest, wait_left_s
from snapshots.history.remote import Remote
from snapshots.progress import Progress
from snapshots.save.engine import EngineSetup
from snapshots.save.factory import open_engine
from snapshots.save.reason import Reason
from volumes.state import StateFolder


def save_once(config: Config, remote: Remote, progress: Progress, *, last: bool) -> Commit:
    """Read every file, and send what the history lacks. The `last` save fails if any changes."""
    settings = with_fields(
        config.saving, engine="native", allow_empty=True, consistency="strict" if last else "off"
    )
    remote.require_window(config.window_s)
    lease, history = _take(config, remote)
    with (
        lease.released_on_failure(),
        lease.kept(),
        tempfile.TemporaryDirectory() as folder,
        StateFolder(Path(folder), remote.clock) as state,
    ):
        history = history or History.create(remote, lease.head.history)
        found, term = inspect_disk(config, state.record), lease.head
        state.update(
            owner=term.owner, history=term.history, epoch=term.epoch, volumes=found.identities
        )
        engine = open_engine(EngineSetup(settings, remote, state, progress))
        engine.find_changes(history, lease, Reason.RESTORE)

        def describe(head: Head, commit: Commit) -> Head:
            return replace(head, clean=last, fallback=None, safe_as_of=commit.time)

        commit = engine.commit(history, lease, describe, Reason.RESTORE).commit
    lease.release(remote.patience_s)
    return commit


def _take(config: Config, remote: Remote) -> tuple[Lease, History | None]:
    """A repeated save is the same holder, so it does not wait for one that was killed."""
    owner, where = config.owner or "", remote.url(remote.layout.name)
    holder = hashlib.sha256(owner.encode()).hexdigest()[:16]
    request = LeaseRequest(owner, holder, config.lease_ttl_s, config.window_s)
    remote.probe()
    while True:
        seen, history = remote.read_head(), None
        if seen and seen.head.has_history:
            if seen.head.lease.holder != holder:
                raise NameTaken(
                    f"{where} already has a history, which this pod did not write. Run `migrate "
                    "--abort`. Then migrate with another --name to keep this pod's files, or apply "
                    "the workload through `inject` to start from that history instead."
                )
            history = History.open(remote, seen.head.history)
        elif seen and (left_s := wait_left_s(seen, request, 0)):
            raise LeaseHeld(f"{seen.head.owner} is starting {where}. Try in {left_s:.0f} s.")
        if lease := Lease.take(remote, seen, request):
            return lease, history
