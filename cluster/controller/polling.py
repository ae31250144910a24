"""Reading each sidecar's and plugin's /status over the pod network, which needs no RBAC."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Generic, TypeVar

import httpx2
import msgspec
from msgspec import Meta, Struct

from backends.clock import Clock
from cluster.claims.report import NodeReport
from cluster.controller.watched import WatchedPod

AT_ONCE = 32
_TIMEOUT_S = 3.0
_MOST_BYTES = 64 << 10


class ReportedCondition(Struct, frozen=True):
    type: Annotated[str, Meta(pattern=r"^[a-z]([a-z_]{0,48}[a-z])?\Z")]
    since: str
    message: str


class ReportedFlush(Struct, frozen=True):
    request: str
    error: str | None = None


class ReportedRestore(Struct, frozen=True):
    outcome: str
    at: str


class SidecarReport(Struct, frozen=True):
    """A sidecar's /status. A pod can send anything, so the fields are checked and bounded."""

    state: str
    conditions: Annotated[tuple[ReportedCondition, ...], Meta(max_length=32)] = ()
    reported_by: str | None = None
    requested_flush: ReportedFlush | None = None
    name: str = ""
    restore: ReportedRestore | None = None


PluginReport = NodeReport[SidecarReport]


@dataclass(frozen=True, slots=True)
class PollResult:
    at: datetime  # of the report, or of the first failure since the last one
    report: SidecarReport | None = None
    error: str = ""
    failures: int = 0
    volumes: Mapping[str, SidecarReport] | None = None  # a plugin's answer, by id
    plugin: PluginReport | None = None  # and the whole of it


@dataclass(frozen=True, slots=True)
class PluginTarget:
    uid: str  # its node's name
    address: tuple[str, int] | None
    in_use: frozenset[str]  # the volumes that running pods had there before the poll
    started: bool = True


_NOT_KNOWN = "Its node's plugin does not know it, so it is not saved. Replace the pod."
_UNKNOWN = SidecarReport("failing", (ReportedCondition("not_protected", "", _NOT_KNOWN),))

P = TypeVar("P", WatchedPod, PluginTarget)
T = TypeVar("T")


class _Poller(ABC, Generic[P]):
    def __init__(self, clock: Clock, period_s: float, pods: Callable[[], list[P]]) -> None:
        self._clock = clock
        self._period_s = period_s
        self._pods: Callable[[], list[P]] = pods
        self.answers: dict[str, PollResult] = {}

    def run(self) -> None:
        while True:
            began = self._clock.monotonic()
            self.sweep()
            self._clock.sleep(max(0.0, began + self._period_s - self._clock.monotonic()))

    def sweep(self) -> None:
        pods = [pod for pod in self._pods() if pod.address or isinstance(pod, PluginTarget)]
        self.answers = {pod.uid: self.answers[pod.uid] for pod in pods if pod.uid in self.answers}
        asyncio.run(self._ask_all(pods))

    async def _ask_all(self, pods: list[P]) -> None:
        """Spread the polls over most of the period, because a burst would delay admissions."""
        began, step_s = self._clock.monotonic(), min(0.05, 0.8 * self._period_s / (len(pods) or 1))

        async def work(
            transport: httpx2.AsyncHTTPTransport, waiting: Iterator[tuple[int, P]]
        ) -> None:
            for turn, pod in waiting:
                await asyncio.sleep(began + turn * step_s - self._clock.monotonic())
                self.answers[pod.uid] = await self._poll(transport, pod)

        async with httpx2.AsyncHTTPTransport(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # unused; the default one loads slowly
            limits=httpx2.Limits(max_connections=AT_ONCE, max_keepalive_connections=0),
        ) as transport:
            await asyncio.gather(*map(work, [transport] * AT_ONCE, [enumerate(pods)] * AT_ONCE))

    @abstractmethod
    async def _ask(self, transport: httpx2.AsyncHTTPTransport, pod: P) -> PollResult: ...

    async def _poll(self, transport: httpx2.AsyncHTTPTransport, pod: P) -> PollResult:
        try:
            return await asyncio.wait_for(self._ask(transport, pod), _TIMEOUT_S)
        except (OSError, ValueError, RecursionError, httpx2.InvalidURL) as error:
            last, cause = self.answers.get(pod.uid), str(error) or "no answer in time"
            if last and last.failures and pod.started:
                return PollResult(last.at, None, cause, last.failures + 1)
            return PollResult(self._clock.now(), None, cause, int(pod.started))


class Poller(_Poller[WatchedPod]):
    async def _ask(self, transport: httpx2.AsyncHTTPTransport, pod: WatchedPod) -> PollResult:
        assert pod.address
        report = await _get(transport, *pod.address, SidecarReport, _MOST_BYTES)
        if report.reported_by != pod.uid:
            raise ValueError("another pod has its address")
        return PollResult(self._clock.now(), report)


class PluginPoller(_Poller[PluginTarget]):
    async def _ask(self, transport: httpx2.AsyncHTTPTransport, pod: PluginTarget) -> PollResult:
        if not pod.address:
            raise ValueError("none runs there")
        report = await _get(transport, *pod.address, PluginReport, 32 * _MOST_BYTES)
        if report.node != pod.uid:
            raise ValueError("another pod has its address")
        found = dict.fromkeys(pod.in_use, _UNKNOWN) | {v.volume: v.status for v in report.volumes}
        return PollResult(self._clock.now(), volumes=found, plugin=report)


async def _get(
    transport: httpx2.AsyncHTTPTransport, host: str, port: int, kind: type[T], most_bytes: int
) -> T:
    """A bare transport, unlike a client, uses no proxy, redirect, cookie or decompression."""
    request = httpx2.Request("GET", httpx2.URL(scheme="http", host=host, port=port, path="/status"))
    try:
        async with aclosing(await transport.handle_async_request(request)) as response:
            room = most_bytes - sum(len(name + value) for name, value in response.headers.raw)
            body = b""
            async for more in response.aiter_raw():
                if len(body := body + more) > room:
                    raise ValueError("its answer is too long")
        return msgspec.json.decode(body, type=kind)
    except httpx2.NetworkError as error:
        raise OSError(_root_cause(error)) from None
    except (httpx2.ProtocolError, msgspec.DecodeError, UnicodeError):
        raise ValueError("its answer is not a sidecar's status") from None


def _root_cause(error: BaseException) -> str:
    """httpx2's own message does not say whether a connection was refused, reset or unroutable."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)
