"""The end of `--pod` and `--claim` that runs where the command was typed."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from backends.clock import Clock
from backends.errors import BadSettings, RidealongError
from backends.url import parse_store_url
from cluster.api import connect
from cluster.relay import connection, restart, target
from cluster.relay.session import NoRelay, Request, Session
from cluster.relay.store import RelayedStore
from ridealong import options, render, terminal, values
from ridealong.kubernetes import checked_name
from ridealong.place import Place
from ridealong.settings import Settings
from snapshots.errors import MayBeInUse, NoSidecar
from snapshots.history.head import CommitRef
from snapshots.history.remote import Remote

log = logging.getLogger(__name__)

_RIGHTS = "docs/bad-day.md lists the rights that --pod and --claim need."
_HEAVY = ("clone", "verify")
_TAKE_A_NEW_PASSWORD = ("clone", "rotate-password")
_TIMES = ("at", "to", "old", "new")
_FROM_THE_CLUSTER = [o for o in (*options.STORE, *options.NODE) if o.name != "store_timeout"]

Values = dict[str, Any]


class Forwarder:
    def __init__(self, settings: Settings, place: Place) -> None:
        if place.pod is not None and place.claim is not None:
            raise BadSettings("Give --pod or --claim, not both.")
        for option in (o for o in _FROM_THE_CLUSTER if settings.is_flag(o.name)):
            raise BadSettings(
                f"Leave out {option.flag}: --pod and --claim take it from the cluster."
            )
        self._settings = settings
        self._api = connect(place.kubeconfig, place.context, settings.environ, _RIGHTS)
        self._place = place
        self._target = self._find(place)

    def _find(self, place: Place) -> target.Target:
        namespace = checked_name(place.namespace or self._api.namespace, "namespace")
        home = place.driver_namespace and checked_name(place.driver_namespace, "namespace")
        if place.pod is not None:
            return target.of_pod(self._api, namespace, checked_name(place.pod, "pod"), home)
        return target.of_claim(self._api, namespace, checked_name(place.claim or "", "pvc"), home)

    @contextmanager
    def _session(self, command: str) -> Iterator[Session]:
        opening: AbstractContextManager[Session]
        if command != "flush":
            image, is_heavy = self._place.image, command in _HEAVY
            opening = connection.anywhere(
                self._api, Clock(), self._target, image, is_heavy=is_heavy
            )
        elif owner := self._target.owner:
            opening = connection.in_owner(self._api, owner)
        else:
            raise NoSidecar(f"Nothing is saving the {self._target.title} now. {self._trouble()}")
        try:
            with opening as session:
                yield session
        except NoRelay as error:
            beside = f"use `kubectl exec -c ridealong POD -- ridealong {command}`"
            remedy = beside if command == "flush" else "pass --image with a later one"
            raise NoRelay(f"{error} Upgrade it, or {remedy}.") from None

    def _trouble(self) -> str:
        unready = (pod for pod in self._target.users if not pod.serving)
        said = " ".join(f"{pod.name} is not ready: {pod.trouble}." for pod in unready)
        return said if self._target.users else "No pod has it."

    @contextmanager
    def remote(self) -> Iterator[Remote]:
        """The history, to be read from here."""
        with self._session("export") as session:
            yield RelayedStore(session, Request(None, self._target.claim)).remote

    def run(self, command: str, given: Values, arguments: Callable[[Values], list[str]]) -> None:
        """`arguments` turns the command's values back into words."""
        if given.get("check") or given.get("everywhere"):
            raise BadSettings("-A and --check are for a list. Leave out --pod and --claim.")
        given, variables = self._as_meant_here(command, given)
        if command == "status" and not self._target.owner:
            log.warning("This is only what the store knows. %s", self._trouble())
        if given.pop("restart", False):
            self._roll_back_and_restart(given, arguments, variables)
            return
        for output in self._output([command, *arguments(given)], variables):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()

    def _output(self, arguments: list[str], variables: dict[str, str]) -> Iterator[bytes]:
        with self._session(arguments[0]) as session:
            yield from session.run(Request(arguments, self._target.claim, variables))

    def _as_meant_here(self, command: str, given: Values) -> tuple[Values, dict[str, str]]:
        """The cluster has another zone, other files and no terminal."""
        settings, given = self._settings, dict(given)
        times = {name: settings.when(given[name]) for name in _TIMES if name in given}
        times |= {
            name: settings.moment(given[name])
            for name in ("since", "until", "as_of")
            if name in given
        }
        given |= {name: at.isoformat() for name, at in times.items() if isinstance(at, datetime)}
        offset = Clock().now().astimezone().isoformat()[-6:]
        sign = "-" if offset[0] == "+" else "+"  # POSIX counts westward
        variables = {"TZ": f"LOCAL{sign}{offset[1:]}"}
        if command in _TAKE_A_NEW_PASSWORD:
            password = settings.new_password(given.pop("new_password_file", None))
            variables["RIDEALONG_NEW_PASSWORD"] = os.fsdecode(password)
        if (store := given.get("to_store")) and parse_store_url(store).scheme == "file":
            raise BadSettings("That folder would be a pod's. Use `ridealong export` for one here.")
        if given.get("metrics_file") is not None:
            raise BadSettings("That file would be a pod's. Leave out --metrics-file.")
        if command == "destroy":
            self._before_destroying(given)
            given["yes"] = True
        return given, variables

    def _before_destroying(self, given: Values) -> None:
        """The pod or the claim that leads to a history is itself a user of it."""
        title = self._target.title
        if given["if_unused"]:
            raise MayBeInUse(f"The {title} still uses this history, so nothing was deleted.")
        log.warning("The %s still uses this history.", title)
        if given["yes"]:
            return
        if sys.stdin.isatty():  # the command's own warning would come after the answer
            status = msgspec.json.decode(b"".join(self._output(["status", "--json"], {})))
            if status["state"] == "abandoned":
                log.warning("%s", render.unclean_stop(status["name"], status["owner"]))
        terminal.confirm(f"the history of the {title}", self._target.name)

    def _roll_back_and_restart(
        self, given: Values, arguments: Callable[[Values], list[str]], variables: dict[str, str]
    ) -> None:
        if given["cancel"]:
            raise BadSettings("--restart goes with --to or --undo.")
        timeout_s, pods = values.duration(given.pop("timeout"), 1), self._target.users
        restart.require_replaceable(self._api, self._target)

        def ask(*words: str) -> Any:
            return msgspec.json.decode(b"".join(self._output(list(words), variables)))

        history = ask("status", "--json")["history"]
        answer = ask("rollback", *arguments(given | {"as_json": True}))
        new = [pod.name for pod in restart.restart(self._api, Clock(), pods, timeout_s)]
        self._target = self._find(replace(self._place, pod=self._place.pod and new[0]))
        status = ask("status", "--json")
        if status["rollback"] or status["history"] != history:
            raise RidealongError(
                f"{new[0]} is ready, but did not roll back. See `ridealong status`."
            )
        commit = render.commit_text(msgspec.convert(answer["rollback"], CommitRef))
        said = f"Rolled back to {commit}. Ready: {', '.join(new)}."
        print(render.as_json(answer | {"pods": new}) if given["as_json"] else said)
