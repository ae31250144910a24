"""The same owners and gc, with an archive that they thin while someone pins its commits."""

from contextlib import suppress

from msgspec.structs import replace

from backends.errors import RidealongError
from snapshots.errors import Damaged
from snapshots.history import reader, records
from snapshots.history.archive import in_order
from snapshots.history.head import Keep, Pin
from snapshots.history.head_edits import edit_head
from snapshots.history.history import History
from snapshots.history.journal import Journal
from snapshots.maintenance.thinning import thin
from tests.simulation.protocol import KEYRING, Simulation, nothing, remote_of

POLICIES = (
    Keep(0, 0, 0, 0),
    Keep(1, 0, 0, 0),
    Keep(300, 0, 0, 0),
    Keep(recent_multiple=0, recent_bytes=2500),
)


class ArchiveSimulation(Simulation):
    KEEP = Keep()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.read_archived = self.pinned = 0
        self.world.add("operator", self._pin)

    def policy(self):
        return self.world.chance.choice(POLICIES)

    def after_a_checkpoint(self, history, lease):
        thin(history, lease, self.policy(), nothing)

    def _prune_between_saves(self, lease):
        """A stock prune takes the archive's packs."""

    def _pin(self, actor):
        remote = remote_of(actor, actor)

        def pin(head):
            history = History(remote, head.history, KEYRING)
            catalog = history.catalog(head)
            commits = [*in_order(catalog, history.archive.listings(catalog.archived))]
            if not (archived := [commit for commit in commits if commit.kind == "journal"]):
                return head
            chosen = self.world.chance.choice(archived)
            return replace(head, pins=head.pins | {chosen.id: Pin(chosen.id, chosen.time)})

        for _ in range(30):
            with suppress(RidealongError):
                actor.sleep(self.world.chance.choice([0.1, 1, 5, 100]))
                self.pinned = len(edit_head(remote, pin).pins)

    def _check_restorable(self):
        super()._check_restorable()
        head = self._plain.read_head().head
        history = History(self._plain, head.history, KEYRING)
        catalog = history.catalog(head)
        try:
            chains = [
                history.archive.journal(
                    catalog, each, history.archive.listing(each).commits
                ).whole()
                for each in catalog.archived
            ]
            chains += [Journal(commit) for commit in catalog.commits if commit.id in head.pins]
            for chain in chains:
                found = reader.open_commit(history.begin(catalog), chain, nothing)
                files = found.file_list.folders[b"data"].values()
                list(found.locator.opened([records.chunk_ids(file)[0] for file in files]))
        except Damaged as error:
            raise AssertionError(f"the archive is not restorable: {error}") from None
        self.read_archived += len(catalog.archived)
        assert head.pins.keys() <= history.commit_ids(head), "a pinned commit was lost"
