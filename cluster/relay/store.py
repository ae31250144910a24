"""Reading a store through a relay, so that `export` writes its files where it was typed.

Each message is a 4-byte length and MessagePack. A reply carries the number of its call.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import IO, Any, Literal, NoReturn

import msgspec
from msgspec import Struct

from backends import errors
from backends.clock import Clock
from backends.errors import NotFound, RidealongError
from backends.store import Download, Entry, Versioned
from cluster.errors import ClusterUnavailable
from cluster.relay.session import Request, Session
from snapshots.history.remote import Remote
from snapshots.repository.layout import Layout

_AT_ONCE = 8

Method = Literal["describe", "get", "get_versioned", "list"]


class _Call(Struct, array_like=True):
    number: int
    method: Method
    key: str = ""
    offset: int = 0
    length: int | None = None


class _Reply(Struct, array_like=True):
    number: int
    result: Any = None
    error: tuple[str, str] | None = None  # a class in backends.errors, and the message


def _framed(message: _Call | _Reply) -> bytes:
    packed = msgspec.msgpack.encode(message)
    return len(packed).to_bytes(4) + packed


def serve(remote: Remote, calls: IO[bytes], replies: IO[bytes]) -> None:
    store, lock = remote.store, threading.Lock()
    methods: dict[Method, Callable[[_Call], object]] = {
        "describe": lambda _: (store.url, remote.layout.name, remote.patience_s, remote.password),
        "get": lambda call: store.get(call.key, call.offset, call.length).read(),
        "get_versioned": lambda call: store.get_versioned(call.key),
        "list": lambda call: list(store.list(call.key)),
    }

    def answer(call: _Call) -> None:
        try:
            reply = _Reply(call.number, methods[call.method](call))
        except Exception as error:  # with no reply, the caller would wait for ever
            reply = _Reply(call.number, error=(type(error).__name__, str(error)))
        with lock:
            replies.write(_framed(reply))
            replies.flush()

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        while packed := calls.read(int.from_bytes(calls.read(4))):
            pool.submit(answer, msgspec.msgpack.decode(packed, type=_Call))


class RelayedStore:
    """A Store that only reads."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session = session
        self._numbers = count()
        self._lock = threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self._failure: BaseException | None = None
        threading.Thread(target=self._listen, args=[session.run(request)], daemon=True).start()
        self.url, name, patience_s, password = self._call("describe")
        self.remote = Remote(self, Layout(name), Clock(), patience_s, password)

    def _listen(self, output: Iterator[bytes]) -> None:
        unread = bytearray()
        try:
            for data in output:
                unread += data
                while len(unread) >= (end := 4 + int.from_bytes(unread[:4])):
                    self._settle(msgspec.msgpack.decode(unread[4:end], type=_Reply))
                    del unread[:end]
            raise ClusterUnavailable("The pod that relayed the store has ended. Try again.")
        except Exception as error:
            with self._lock:
                self._failure = error
                for waiting in self._waiting.values():
                    waiting.set_exception(error)

    def _settle(self, reply: _Reply) -> None:
        with self._lock:
            waiting = self._waiting.pop(reply.number)
        if reply.error:
            kind = getattr(errors, reply.error[0], RidealongError)
            is_ours = isinstance(kind, type) and issubclass(kind, RidealongError | NotFound)
            waiting.set_exception((kind if is_ours else RidealongError)(reply.error[1]))
        else:
            waiting.set_result(reply.result)

    def _call(self, method: Method, *arguments: Any) -> Any:
        with self._lock:
            if self._failure:
                raise self._failure
            self._waiting[number := next(self._numbers)] = reply = Future[Any]()
        self._session.send(_framed(_Call(number, method, *arguments)))
        return reply.result()

    def get(self, key: str, offset: int = 0, length: int | None = None) -> Download:
        return Download.of(self._call("get", key, offset, length))

    def get_versioned(self, key: str) -> Versioned:
        return msgspec.convert(self._call("get_versioned", key), Versioned)

    def list(self, prefix: str) -> Iterator[Entry]:
        return iter(msgspec.convert(self._call("list", prefix), tuple[Entry, ...]))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RidealongError("A relayed store can only be read.")

    restic_url = put = swap = delete = _refuse
