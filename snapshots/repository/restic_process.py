"""Running restic: streamed output, a deadline, and a way to stop it."""

import json
import os
import re
import selectors
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.errors import DiskFull, RidealongError
from backends.throttle import throttle_of
from snapshots.errors import Damaged, ResticFailed
from snapshots.repository.gateway import Gateway
from snapshots.repository.staging import StagedRepository
from volumes.errors import shown
from volumes.host.launcher import dying_with_parent
from volumes.host.serving import serving

Message = dict[str, Any]

OLDEST = (0, 17, 1)
STALL_S = 600.0
_INSTALL = "Install restic 0.17.1 or later on PATH (https://restic.net)."
_ROOM_TO_WORK = 128 << 20  # a few packs in flight
_PASSED_ON = ("GOMAXPROCS", "GOGC", "GOMEMLIMIT", "RESTIC_COMPRESSION", "PATH", "TZ")
_DAMAGE = re.compile(
    "ciphertext verification failed|invalid data returned|wrong data returned|decompress"
    "|not found in (repository|index)|[Uu]nknown blob|repository contains errors"
    "|packs from index missing|index is not complete|pack size does not match"
)


@dataclass
class ResticResult:
    code: int = 0
    summary: Message = field(default_factory=dict)
    errors: list[tuple[str, str]] = field(default_factory=list)  # item, message
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Restic:
    binary: str
    version: tuple[int, ...]
    scratch: Path | None = None
    cache: Path | None = None
    stall_s: float = STALL_S
    nice: bool = False  # leave the cores to the app and its saves

    @classmethod
    def find(cls, scratch: Path | None = None, cache: Path | None = None) -> "Restic":
        binary = shutil.which("restic")
        if not binary:
            raise ResticFailed(f"restic was not found. {_INSTALL}")
        try:
            said = subprocess.run([binary, "version"], capture_output=True, timeout=60).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ResticFailed(f"{binary} does not run ({error}). {_INSTALL}") from None
        match = re.match(rb"restic (\d+)\.(\d+)\.(\d+)", said)
        version = tuple(map(int, match.groups())) if match else ()
        if version < OLDEST:
            found = ".".join(map(str, version)) or "unknown"
            raise ResticFailed(f"{binary} is version {found}. {_INSTALL}")
        return cls(binary, version, scratch, cache)

    @contextmanager
    def session(
        self, transaction: StagedRepository, check: Callable[[], None] = lambda: None
    ) -> Iterator["Session"]:
        """`check` is called several times a second, and stops restic by raising."""
        parent, cache = self._work_folders()
        with (
            tempfile.TemporaryDirectory(prefix="ridealong-", dir=parent) as folder,
            Gateway(transaction, folder) as gateway,
            serving(gateway),
        ):
            yield Session(self, gateway, cache or Path(folder, "cache"), check)

    def _work_folders(self) -> tuple[Path | None, Path | None]:
        """Choose the scratch and cache folders. Use /dev/shm if the state folder's disk is full."""
        if self.scratch is None:
            return None, None
        free = shutil.disk_usage(self.scratch.parent).free
        with suppress(OSError):
            roomier = free < _ROOM_TO_WORK and shutil.disk_usage("/dev/shm").free > free
            if roomier and os.access("/dev/shm", os.W_OK):
                return Path("/dev/shm"), None
        self.scratch.mkdir(mode=0o700, exist_ok=True)
        return self.scratch, self.cache


@dataclass(frozen=True)
class Session:
    """Runs of restic that share one transaction."""

    restic: Restic
    gateway: Gateway
    cache: Path
    check: Callable[[], None]

    def run(
        self, *args: str | bytes, on_message: Callable[[Message], None] = lambda _: None
    ) -> ResticResult:
        """Run to the end, whatever the exit code. Raises if the store failed it."""
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {
            "RESTIC_REPOSITORY": self.gateway.url,
            "RESTIC_PASSWORD": self.gateway.transaction.password,
            "RESTIC_CACHE_DIR": str(self.cache),
            "RESTIC_PROGRESS_FPS": "5",
            "TMPDIR": self.gateway.folder,
        }
        command = [self.restic.binary, "--json", *args]
        if throttle_of(self.gateway.transaction.remote.store).bytes_s:
            # restic would send a pack again while the gateway is still passing it on.
            command.insert(1, "--stuck-request-timeout=720h")
        with subprocess.Popen(
            # An orphaned restic could write into the next restore.
            dying_with_parent(command, niceness=10 if self.restic.nice else 0),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self.gateway.folder_fd],
            start_new_session=True,  # a terminal's Ctrl-C must not end the last save
        ) as child:
            try:
                outcome = self._follow(child, on_message)
            finally:
                child.kill()  # no gentler signal is needed: it holds no lock and commits nothing
        if self.gateway.failure:
            raise self.gateway.failure
        return outcome

    def require(
        self, *args: str | bytes, on_message: Callable[[Message], None] = lambda _: None
    ) -> ResticResult:
        outcome = self.run(*args, on_message=on_message)
        if outcome.code != 0:
            raise self.failure(outcome, outcome.errors)
        return outcome

    def _follow(
        self, child: "subprocess.Popen[bytes]", on_message: Callable[[Message], None]
    ) -> ResticResult:
        clock = self.gateway.transaction.remote.clock
        outcome = ResticResult()
        done: object = None
        throttle = throttle_of(self.gateway.transaction.remote.store)
        mark, marked_at = None, clock.monotonic()
        for lines in _output(child):
            for message in filter(None, (_parse(line, outcome) for line in lines)):
                on_message(message)
                done = [v for k, v in message.items() if not k.startswith("seconds_")]
            if self.gateway.failure:
                raise self.gateway.failure
            self.check()
            if mark != (now := (done, self.gateway.traffic, throttle.waited_s)):
                mark, marked_at = now, clock.monotonic()
            elif clock.monotonic() - marked_at > self.restic.stall_s:
                raise ResticFailed(
                    f"restic made no progress for {self.restic.stall_s:g} s and was stopped. "
                    "Check the node's disk and the link to the store."
                )
        outcome.code = child.wait()
        return outcome

    def failure(self, outcome: ResticResult, errors: Sequence[tuple[str, str]]) -> RidealongError:
        said = [f"{item}: {text}" if item not in text else text for item, text in errors]
        said = [shown(line) for line in [*said, *reversed(outcome.remarks)]]
        transaction = self.gateway.transaction
        for line in said:
            if re.search("no space left on device|disk quota exceeded", line):
                return DiskFull(f"The disk is full ({line}). Free some space or enlarge it.")
        for line in filter(_DAMAGE.search, said):
            return Damaged(
                f"{transaction.remote.url(transaction.root)} is damaged ({line}). "
                "Try an older commit with `ridealong export --at`."
            )
        if outcome.code < 0:
            return ResticFailed(
                f"restic was killed by signal {-outcome.code}. Check the memory limit."
            )
        return ResticFailed(f"restic exited with {outcome.code}: {said[0] if said else 'no cause'}")


def _output(child: "subprocess.Popen[bytes]") -> Iterator[list[bytes]]:
    """Batches of lines from both pipes, and an empty batch whenever they are quiet."""
    with selectors.DefaultSelector() as selector:
        for pipe in (child.stdout, child.stderr):
            assert pipe
            selector.register(pipe, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            lines: list[bytes] = []
            for ready, _ in selector.select(0.1):
                block = os.read(ready.fd, 1 << 16)
                if not block:
                    selector.unregister(ready.fileobj)
                ready.data.extend(block or b"\n")
                end = ready.data.rfind(b"\n") + 1
                lines += bytes(ready.data[:end]).split(b"\n")
                del ready.data[:end]
            yield lines


def _parse(line: bytes, outcome: ResticResult) -> Message | None:
    """Record a summary or an error in `outcome`, and return any other JSON message."""
    text = line.decode(errors="backslashreplace").strip()
    try:
        message = json.loads(text)
    except ValueError:
        message = None
    if not isinstance(message, dict):
        message = {"message_type": "exit_error", "message": text}
    match message.get("message_type"):
        case "summary":
            outcome.summary = message
        case "error" if "error" in message:
            outcome.errors.append((message.get("item", ""), message["error"].get("message", "")))
        case "error" | "exit_error":
            if said := str(message.get("message") or "").strip():
                outcome.remarks = [*outcome.remarks[-20:], said]
        case _:
            return message
    return None
