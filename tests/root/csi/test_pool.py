"""A pool on a small disk of its own."""

import errno
import os
import random
from contextlib import suppress

from csi.node.image import Image
from tests.support import trees
from tests.support.plugins import refused
from tests.support.waiting import until

MIB = 1 << 20


def noise(megabytes, seed=0):
    return random.Random(seed).randbytes(megabytes * MIB)


def take_all_but(node, megabytes):
    def has_taken():
        with (node.pool / "filler").open("ab") as file:
            disk = os.statvfs(node.pool)
            try:
                if (more := disk.f_bavail * disk.f_frsize - megabytes * MIB) > 0:
                    os.posix_fallocate(file.fileno(), file.tell(), more)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                return False  # the plugin has used some of it meanwhile
        return True

    until(has_taken, "the pool to fill")


def test_caches_go_first_and_unsaved_work_never(nodes):
    node = nodes(pool_megabytes=300, store_timeout="1s").start()
    old, recent, unsaved = (node.create(name) for name in ("old", "recent", "unsaved"))
    for volume in (unsaved, old, recent):
        (node.up(volume) / "data").write_bytes(noise(40))
        if volume is unsaved:
            node.link.fault(503, times=None, path=volume.volume_id)
            refused("UNAVAILABLE", node.unpublish, volume)
        else:
            node.down(volume)
    disk = os.statvfs(node.pool)
    free = disk.f_bavail * disk.f_frsize // MIB

    node.stage(fits := node.create("fits", free + 10, reserve="true"))
    assert Image(node.folder(fits)).allocated >= fits.capacity_bytes
    assert [node.folder(v).exists() for v in (old, recent, unsaved)] == [False, True, True]

    large = node.create("large", 100, reserve="true")
    assert "has room for" in refused("RESOURCE_EXHAUSTED", node.stage, large)
    node.until_condition(large, "pool_full")
    assert [node.folder(v).exists() for v in (recent, unsaved, large)] == [True, True, False]


def test_a_low_pool_is_trimmed_and_then_warned_of(nodes):
    node = nodes(pool_megabytes=300, pool_keep_free="15%").start()
    volume = node.create(megabytes=128)
    here, image = node.up(volume), Image(node.folder(volume))
    trees.write(here, {"junk": noise(40), "note": "stays"})
    node.flush(volume)
    (here / "junk").unlink()
    node.flush(volume)
    assert image.allocated > 40 * MIB
    take_all_but(node, 5)
    assert "no cache left" in node.until_condition(volume, "pool_low")
    assert image.allocated < 20 * MIB
    assert b"ridealong_pool_low 1" in node.plugin.get("/metrics")[1]
    (node.pool / "filler").unlink()
    until(lambda: not node.status(volume)["conditions"])


def test_a_file_system_that_met_a_full_pool_is_not_saved_over_its_history(nodes):
    node = nodes(pool_megabytes=200).start()
    volume = node.create(megabytes=256, window="1s")
    here, pod = node.up(volume), node.outside(volume)
    (here / "note").write_text("saved")
    node.flush(volume)
    node.plugin.kill()  # the failure must be found even if no plugin saw it happen
    take_all_but(node, 10)
    with suppress(OSError):
        (here / "large").write_bytes(noise(30))
    node.start()
    assert "Replace the pod" in node.until_condition(volume, "volume_io_error")
    assert trees.texts(pod.export()) == {"note": "saved"}
    node.down(volume)
    (node.pool / "filler").unlink()
    assert trees.texts(node.up(volume)) == {"note": "saved"}
    (here / "more").write_text("works again")
    node.flush(volume)
