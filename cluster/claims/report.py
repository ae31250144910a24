"""A node plugin's /status."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, field

S = TypeVar("S")  # each reader takes as much of a volume's status as it needs
StandbyState = Literal["waiting", "starting", "following", "behind", "failing", "no_room", "in_use"]


class VolumeReport(Struct, Generic[S], frozen=True):
    volume: str
    claim: str | None  # NAMESPACE/NAME
    status: S


class PoolReport(Struct, frozen=True):
    room_bytes: int  # free, beyond what is kept free
    cache_bytes: int
    unsaved_images: int  # which no pod uses, and whose work the store does not have yet
    set_aside_images: int
    low: bool
    standby_room_bytes: int = 0  # what more standbys could take, once caches are evicted


class StandbyReport(Struct, frozen=True):
    claim: str | None
    state: StandbyState
    lag_s: float | None = None  # as a follower's
    ready: bool = False  # a pod that started here would have little to fetch
    needed_bytes: int = 0
    error: str | None = None


class NodeReport(Struct, Generic[S], frozen=True):
    node: str
    pool: PoolReport
    volumes: list[VolumeReport[S]]
    standbys: dict[str, StandbyReport] = field(default_factory=dict)  # by volume
    images: dict[str, int] = field(default_factory=dict)  # the bytes that each volume's takes
    version: str | None = None
