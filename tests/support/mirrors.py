"""A source and its copy, in two in-memory stores whose clock the test moves."""

import dataclasses
import itertools
import threading
from contextlib import closing

from cluster.claims.ledger import mirror_entries
from initrestore.export import Filter, export
from ridealong.logs import progress_lines
from snapshots.history.head import Keep
from snapshots.load.past import holding
from snapshots.maintenance.collect import collect
from snapshots.maintenance.context import MaintenanceContext
from snapshots.maintenance.mirror.run import Mirror
from snapshots.maintenance.verify import verify_now
from tests.support.hosts import Host
from tests.support.memory import MemoryStore
from tests.support.owner import stock_restic
from tests.support.remotes import memory_remote
from tests.support.trees import write

DAY_S = 86400
ONLY_NEWEST = Keep(0, 0, 0, 0)


class Watched:
    """A store that calls `before` ahead of each request, one at a time."""

    def __init__(self, store, before):
        self._store, self._before, self._lock = store, before, threading.Lock()
        self.url, self.restic_url = store.url, store.restic_url

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def call(*arguments, **options):
            with self._lock:
                self._before(name, arguments[0])
            return method(*arguments, **options)

        return call


class World:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.numbers = folder, stack, itertools.count()
        self.source = memory_remote()
        self.clock = self.source.clock
        self.copy = self.store("copy")

    def store(self, name):
        (store := MemoryStore(self.clock)).url = f"memory://{name}"
        return dataclasses.replace(self.source, store=store)

    def owner(self, remote=None):
        home = self.folder / f"pod-{next(self.numbers)}"
        host = self.stack.enter_context(closing(Host(remote or self.source, home)))
        host.report = host.own()
        return host

    def save(self, host, text):
        self.clock.advance(1)
        write(host.data, {"file": text})
        return host.save()

    def prune(self, host):
        host.checkpoint()
        collect(MaintenanceContext(host.history, None, progress_lines), host.lease, ONLY_NEWEST)

    def mirror(self, source=None, target=None, password=None, as_of=None):
        self.clock.advance(1)
        ends = (source or self.source, target or self.copy)
        ends = (
            dataclasses.replace(r, password=r.password if password is None else password)
            for r in ends
        )
        return Mirror(*ends, 30 * DAY_S, progress_lines, as_of, mirror_entries).run(
            "", only_it=False
        )

    def text(self, at=None, remote=None):
        folder = self.folder / f"export-{next(self.numbers)}"
        export(holding(remote or self.copy, at), folder, at, progress_lines, Filter())
        return (folder / "file").read_text()

    def check_copy(self):
        verify_now(self.copy, 1, progress_lines, lambda: None)
        root = self.copy.layout.repository(self.copy.read_head().head.history)
        stock_restic(self.copy, root, "check")


def results(outcomes):
    return [outcome.result for outcome in outcomes]
