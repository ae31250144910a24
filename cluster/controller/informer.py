"""A live copy of one kind of object, kept by list and watch, with only the fields we need."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from backends.clock import Clock
from backends.errors import RidealongError
from cluster.api import Api
from cluster.errors import ApiError
from cluster.objects import Object

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAGE = 100
_TOO_OLD = 410
_RETRY_S = 2.0


class Informer(Generic[T]):
    """One thread calls `run`. Any thread may call the other methods."""

    def __init__(
        self,
        api: Api,
        clock: Clock,
        path: str,
        parse: Callable[[Object], T | None],
        name: str | None = None,
        label: str | None = None,
    ) -> None:
        self._api = api
        self._clock = clock
        self._path = path
        self._parse = parse
        self._selector = {"fieldSelector": f"metadata.name={name}"} if name else {}
        self._selector |= {"labelSelector": label} if label else {}
        self._items: dict[str, T] = {}
        self.fresh = False  # False while the copy may be out of date, so do not act on it

    def all(self) -> list[T]:
        return list(self._items.values())

    def only(self) -> T | None:
        return next(iter(self.all()), None)

    def run(self) -> None:
        while True:
            try:
                self._follow(self._list())
            except RidealongError as error:
                self.fresh = False
                if not (isinstance(error, ApiError) and error.code == _TOO_OLD):
                    log.warning("Cannot watch %s. %s", self._path, error)
                    self._clock.sleep(_RETRY_S)

    def _list(self) -> str:
        items: dict[str, T] = {}
        for page in self._api.pages(self._path, _PAGE, **self._selector):
            for found in page["items"]:
                self._keep(items, found)
        self._items, self.fresh = items, True
        return str(page["metadata"]["resourceVersion"])

    def _follow(self, version: str) -> None:
        while True:
            for change, found in self._api.watch(self._path, version, **self._selector):
                version = found["metadata"]["resourceVersion"]
                if change == "DELETED":
                    self._items.pop(found["metadata"]["uid"], None)
                elif change != "BOOKMARK":
                    self._keep(self._items, found)

    def _keep(self, items: dict[str, T], found: Object) -> None:
        if (item := self._parse(found)) is None:
            items.pop(found["metadata"]["uid"], None)
        else:
            items[found["metadata"]["uid"]] = item
