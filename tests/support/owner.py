"""An owner that a test drives step by step, with real restic."""

import os
import random
import subprocess
import tempfile
from pathlib import Path

from ridealong.logs import progress_lines
from snapshots.history.catalog import Commit
from snapshots.history.history import History
from snapshots.history.lease import Lease
from snapshots.maintenance.collect import collect
from snapshots.maintenance.context import MaintenanceContext
from snapshots.repository.layout import new_id
from snapshots.repository.restic_process import Restic
from snapshots.save.restic.backup import backup
from tests.support import trees
from tests.support.remotes import claim
from volumes.excludes import Excludes
from volumes.scan import scan
from volumes.volume import Volume


def content_of(seed):
    return random.Random(seed).randbytes(100_000)


def stock_restic(remote, root, *arguments):
    """On a copy of everything in the store, whether the head reaches it or not."""
    with tempfile.TemporaryDirectory() as folder:
        for entry in remote.store.list(root):
            file = Path(folder, entry.key.removeprefix(root))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(remote.store.get(entry.key).read())
        done = subprocess.run(
            ["restic", "--repo", folder, "--no-lock", "--no-cache", *arguments],
            env=os.environ | {"RESTIC_PASSWORD": remote.password.decode()},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Owner:
    def __init__(self, remote, folder, name="first", keyring=None):
        self.remote, self.folder, self.restic = remote, folder, Restic.find()
        self.lease = Lease.take(remote, remote.read_head(), claim(name))
        if keyring:  # which spares stretching the password
            self.history = History(remote, self.lease.head.history, keyring)
        else:
            opener = History.open if self.lease.head.commit else History.create
            self.history = opener(remote, self.lease.head.history)

    def successor(self, remote=None):
        return Owner(remote or self.remote, self.folder, "next", self.history.keyring)

    @property
    def catalog(self):
        return self.history.current(self.lease)

    def worker(self, check=lambda: None):
        return MaintenanceContext(self.history, None, progress_lines, check)

    def collect(self, keep, check=lambda: None):
        return collect(self.worker(check), self.lease, keep)

    def content(self, commit):
        with tempfile.TemporaryDirectory() as folder, self.restic.session(self.begin()) as session:
            session.require(
                "restore", "--no-lock", f"{commit.restic_id}:{self.folder}", "-t", folder
            )
            return Path(folder, "file").read_bytes()

    def stock_restic(self, *arguments, root=None):
        return stock_restic(self.remote, root or self.history.root, *arguments)

    def begin(self):
        return self.history.begin(self.history.catalog(self.lease.head))

    def run(self, *arguments):
        transaction, messages = self.begin(), []
        with self.restic.session(transaction) as session:
            session.require(*arguments, on_message=messages.append)
        return transaction, messages

    def back_up(self, patterns=()):
        transaction, excludes = self.begin(), Excludes(patterns)
        listing = scan([Volume("data", str(self.folder))], excludes)
        with self.restic.session(transaction) as session:
            restic_id = backup(session, listing, excludes, None, lambda _: None).restic_id
        volumes, now = tuple(listing.volumes.values()), self.remote.clock.now()
        commit = Commit(new_id(), now, "checkpoint", "consistent", restic_id, "o", 1, volumes)
        return transaction, commit

    def commit(self, seed):
        trees.write(self.folder, {"file": content_of(seed)})
        transaction, commit = self.back_up()
        self.history.publish(self.lease, transaction, commit)
        return commit

    def publish(self, transaction):
        self.history.publish(self.lease, transaction, None)
