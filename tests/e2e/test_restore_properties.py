"""A restore equals its source and is no more open, or it names the entry and the cause.

These run in user namespaces, which have one user and no device nodes. tests/root has the rest.
"""

import os

import pytest

from tests.e2e.conftest import on
from tests.support import odd_volumes
from tests.support.odd_volumes import AS_INJECTED, TARGETS, WITHOUT_CAPABILITIES
from tests.support.pods import as_user

WHO = {
    "root": (0, []),
    "user": (1000, as_user(1000)),
    "injected": (0, AS_INJECTED),
    "powerless": (0, WITHOUT_CAPABILITIES),
}
# The first six have every target and every user, and 24 have every pair.
CASES = [
    (seed, TARGETS[seed % 6], list(WHO)[(seed + seed // 12) % 4])
    for seed in range(int(os.environ.get("SEEDS", 6)))
]


@on("file")
@pytest.mark.parametrize(("seed", "target", "who"), CASES)
def test_any_volume_comes_back_or_each_difference_is_named(site, seed, target, who):
    us, inner = WHO[who]
    told = odd_volumes.check_restore(
        *(site, seed, target, us),
        outer=["unshare", "--map-root-user", "--mount"],
        inner=inner,
        observer=[*as_user(us), "--keep-caps"],
    )
    assert any("CAP_MKNOD" in cause for _, _, cause in told)
