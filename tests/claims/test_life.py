"""Adoption, seeds and deletion, on MinIO. tests/root/csi has the same volumes mounted."""

import dataclasses
import json
import re
import shlex
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.claims import deletion, provision, sources
from cluster.claims.errors import BadSize, UnknownVolume
from cluster.claims.secrets import Secrets
from cluster.claims.stores import Stores
from ridealong.volume_type import PARSERS
from snapshots.errors import NameTaken
from tests.support import quick
from tests.support.pods import PASSWORD, Site
from tests.support.waiting import until

OLD = "team/web-0"


class Driver:
    def __init__(self, site):
        self.site = site
        store = {"RIDEALONG_STORE": site.settings["store"], "RIDEALONG_PASSWORD": PASSWORD}
        self.stores = Stores(Secrets(None, "", Path("/dev/shm"), site.env | store), PARSERS)
        self.contexts = {}

    def create(self, uid, megabytes=64, *, retained=False, **settings):
        given = {key.replace("_", "-"): value for key, value in settings.items()}
        request = provision.Request(f"team/volume/{uid}", given, megabytes << 20)
        request = dataclasses.replace(request, after_a_deleted_claim=retained)
        made = provision.made_before(self.stores, request)
        made = made or provision.provision(self.stores, request, lambda name: True)
        self.contexts[uid] = made.context
        return made.context

    def delete(self, uid):
        return deletion.delete(self.stores, f"team/volume/{uid}", self.contexts[uid])

    def head(self, name):
        return json.loads(self.site.read(f"pre/{name}/head.json"))

    def destroy_due(self, days_ahead=0):
        class Ahead(Clock):
            def now(self):
                return super().now() + timedelta(days=days_ahead)

        return deletion.destroy_due(dataclasses.replace(self.stores.home(None), clock=Ahead()))

    def settle(self):
        until(lambda: self.destroy_due() and not self.site.objects(".csi/deleted/"), "the notes")


@pytest.fixture
def driver(tmp_path, minio):
    with closing(Site(tmp_path, minio, "s3")) as site:
        site.program = quick.PROGRAM
        yield Driver(site)


def suggested(error):
    return shlex.split(re.search("`ridealong (clone [^`]*)`", str(error.value))[1])


def test_a_history_serves_only_its_own_volume_mode(driver):
    for name in ("raw-block", "files"):
        (home := driver.site.folder / name).mkdir()
        with (home / "disk.img").open("wb") as file:
            file.truncate(32 << 20)
        driver.site.pod(f"{name}-pod", name=f"team/{name}", volumes=f"data={home}").cycle()
    for how in ("name", "seed_from"):
        with pytest.raises(BadSettings, match="holds files, so its claim needs volumeMode: Files"):
            driver.create("a", mode="block", **{how: "team/files"})
        with pytest.raises(BadSettings, match="needs volumeMode: Block"):
            driver.create("a", **{how: "team/raw-block"})
        with pytest.raises(BadSize):  # though it has no data
            driver.create("a", 31, mode="block", **{how: "team/raw-block"})
    assert driver.create("a", 32, mode="block", name="team/raw-block")["mode"] == "block"


def test_a_sidecars_history_is_adopted_as_it_is(driver):
    site = driver.site
    (home := site.folder / "repos").mkdir()
    (home / "note").write_text("mine")
    site.pod("old", name=OLD, volumes=f"repos={home}").cycle()
    before = driver.head(OLD)
    context = driver.create("a", name=OLD)
    assert (context["name"], context["volume"]) == (OLD, "repos")
    after = driver.head(OLD)
    assert (after["user"], after["format"]) == ("team/volume/a", 1)
    assert after["commit"] == before["commit"]


def test_each_refusal_gives_a_clone_command_that_works(driver):
    site, password = driver.site, driver.site.folder / "password"
    password.write_text(PASSWORD)
    site.server.client.create_bucket(Bucket=(elsewhere := f"{site.bucket}-old"))
    for folder in ("one", "two"):
        (site.folder / folder).mkdir()
        (site.folder / folder / "note").write_text(folder)
    two = f"one={site.folder}/one,two={site.folder}/two"
    cases = {
        "team/several": {"volumes": two},
        "team/locked": {"password": "another one"},
        "team/away": {"store": f"s3://{elsewhere}"},
        "others/theirs": {},
    }
    for number, (name, settings) in enumerate(cases.items()):
        old = site.pod(f"old{number}", name=name, **settings).write({"note": "one"})
        old.cycle()
        with pytest.raises((BadSettings, UnknownVolume)) as refusal:
            driver.create(str(number), name=name)
        command = suggested(refusal)
        old.run(*(password if word.startswith("FILE") else word for word in command))
        assert driver.create(str(number), name=command[1])["name"] == command[1]
        exported = site.pod(f"new{number}", name=command[1]).export()
        assert {p.name: p.read_text() for p in exported.iterdir()} == {"note": "one"}


def test_what_cannot_be_made_is_refused_and_changes_nothing(driver):
    driver.site.seed({f"f{n}": "x" for n in range(8000)}, name=OLD)
    before = driver.head(OLD), driver.site.objects()
    for error, mention, settings in [
        (BadSize, "Ask for more", {"name": OLD, "megabytes": 16}),
        (BadSize, "Ask for more", {"seed_from": OLD, "megabytes": 16}),
        (BadSettings, "must start with team/", {"seed_from": "teamwork/web-0"}),
        (BadSettings, "only one of", {"name": OLD, "seed_from": OLD}),
        (BadSettings, "needs ridealong.dev/seed-from", {"seed_at": "1h ago"}),
        (UnknownVolume, "no history called team/typo", {"seed_from": "team/typo"}),
        (Exception, "Nothing was saved by", {"seed_from": OLD, "seed_at": "2d ago"}),
    ]:
        with pytest.raises(error, match=mention):
            driver.create("a", **settings)
    assert (driver.head(OLD), driver.site.objects()) == before


def test_a_seed_at_a_time_is_pinned_until_the_copy_is_deleted(driver):
    pod = driver.site.seed({"note": "early"}, name=OLD)
    early, then = driver.head(OLD)["commit"]["id"], datetime.now(UTC).isoformat()
    pod.write({"note": "late"}).cycle()
    context = driver.create("a", seed_from=OLD, seed_at=then)
    pod.run("gc", "--keep", "recent=0,hourly=0,daily=0,weekly=0")
    assert sources.pinned_seed(driver.stores.home(None), "team/volume/a", context) == early
    assert (pod.export("--at", early) / "note").read_text() == "early"
    driver.delete("a")
    assert driver.head(OLD)["pins"] == {}


BY_CLAIM, NAME = {"naming": "claim", "claim": "team/data", "destroy_after": "0s"}, "team/claim/data"


def test_a_history_is_destroyed_only_after_its_grace_period_by_both_clocks(driver):
    week, now = (driver.create("a"), driver.create("b", destroy_after="0s"))
    first = driver.delete("a")
    assert timedelta(days=6.99) < first.until - datetime.now(UTC) <= timedelta(days=7)
    assert driver.delete("a") == first
    driver.delete("b")
    until(lambda: driver.destroy_due() and driver.head(now["name"])["destroyed"], "the end")
    assert driver.site.objects(now["name"]) == [f"pre/{now['name']}/head.json"]
    driver.destroy_due(days_ahead=8)  # the store knows better
    assert not driver.head(week["name"])["destroyed"]
    driver.create("c", name=week["name"])
    assert driver.head(week["name"])["deleted"] is None


@pytest.mark.parametrize("deleted_first", [True, False])
def test_no_delete_touches_a_name_that_another_volume_has_taken(driver, deleted_first):
    history = driver.create("old", **BY_CLAIM)["history"]
    if deleted_first:
        driver.delete("old")
    assert driver.create("new", **BY_CLAIM)["history"] == history
    if not deleted_first:
        driver.create("old", **BY_CLAIM)  # a late repeat
    assert [driver.delete("old"), driver.delete("old")] == [None, None]
    driver.settle()
    head = driver.head(NAME)
    assert (head["user"], head["destroyed"], head["deleted"]) == ("team/volume/new", False, None)
    driver.delete("new")
    driver.settle()
    assert driver.head(NAME)["destroyed"]
    assert driver.create("newer", **BY_CLAIM)["history"] != history


def test_a_sidecar_that_uses_a_marked_name_saves_it(driver):
    driver.create("a", **BY_CLAIM)
    driver.delete("a")
    driver.site.pod("later", name=NAME).cycle()
    driver.settle()
    assert not driver.head(NAME)["destroyed"]


def test_a_copy_never_replaces_a_history_but_a_rebuilt_cluster_gets_its_own(driver):
    driver.site.seed({"note": "seed"}, name=OLD)
    driver.create("a", seed_from=OLD, **BY_CLAIM)
    staged = driver.site.pod("node", name=NAME, seed_from=OLD, volume_id="team/volume/a")
    staged.cycle()
    with pytest.raises(NameTaken, match="which a copy would replace"):
        driver.create("b", seed_from=OLD, seed_at="now", **BY_CLAIM)
    with pytest.raises(NameTaken, match="which a copy would replace"):
        driver.create("b", retained=True, seed_from=OLD, **BY_CLAIM)
    assert "source" not in driver.create("c", seed_from=OLD, **BY_CLAIM)
    staged.start("restore").fails(NameTaken, "team/volume/c")
    driver.site.delete("pre/.csi/volumes/team/volume/c")  # as if that call had been interrupted
    assert "source" not in driver.create("c", seed_from=OLD, **BY_CLAIM)


def test_the_grace_period_of_a_volume_that_stayed_in_use_runs_from_its_last_use(driver):
    driver.create("a", **BY_CLAIM)
    driver.delete("a")
    head, tomorrow = driver.head(NAME), datetime.now(UTC) + timedelta(days=1)
    used = json.dumps(head | {"alive_at": tomorrow.isoformat()}).encode()
    driver.site.put(f"pre/{NAME}/head.json", used)
    driver.destroy_due(days_ahead=0.9)
    assert not driver.head(NAME)["destroyed"]
    driver.destroy_due(days_ahead=1.1)
    assert driver.head(NAME)["destroyed"]
