"""A name in an in-memory store, for tests that drive the protocol directly."""

from snapshots.layout import Layout
from snapshots.lease import Claim
from snapshots.remote import Remote
from tests.support.memory import FakeClock, MemoryStore


def memory_remote(clock=None):
    clock = clock or FakeClock()
    return Remote(MemoryStore(clock), Layout("team/app"), clock, 2, b"password")


def claim(owner, holder="0"):
    return Claim(owner, holder * 16, ttl_s=60, window_s=30)
