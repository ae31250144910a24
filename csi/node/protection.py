"""The sidecar's Protector, on a thread of the plugin."""

import logging
import threading
from collections.abc import Callable, Hashable, Set
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from contextvars import copy_context

from backends.errors import RidealongError
from cluster.claims.parameters import VolumeSettings
from sidecar.control import serve_control
from sidecar.groups import Groups
from sidecar.hooks import HookSettings
from sidecar.protector import Protector
from sidecar.status import RequestedFlush
from snapshots.history.head import CommitRef
from snapshots.history.remote import Remote
from snapshots.progress import Advance
from volumes.device import Device
from volumes.errors import from_os_error
from volumes.pausing.thaw import Process
from volumes.state import StateFolder

log = logging.getLogger(__name__)

_NO_HOOKS = HookSettings(None, None, 0, {})


def no_progress(label: str, total: int) -> nullcontext[Advance]:
    return nullcontext(lambda done: None)


class _NoProcesses:
    """The kubelet unpublishes a volume only once its pod's processes have ended."""

    def find(self) -> list[Process]:
        return []

    def obstacle(self) -> str | None:
        return None


class Protection:
    """Raises NotRestored if the state folder does not allow saving."""

    def __init__(
        self, settings: VolumeSettings, remote: Remote, device: Device, fence: Callable[[], None]
    ) -> None:
        config = settings.config()
        self.error: RidealongError | None = None  # why it ended
        self.requested_flush: RequestedFlush | None = None
        self._flush: Future[CommitRef | None] | None = None
        with ExitStack() as stack:
            self._state = state = stack.enter_context(StateFolder(config.state_dir, remote.clock))
            parts = config, remote, state, no_progress, settings.schedule(), _NO_HOOKS
            self.protector = Protector(*parts, _NoProcesses(), fence, device=device)
            stack.enter_context(serve_control(self.protector, config.state_dir))
            arguments = self._run, stack.pop_all()
        self._thread = threading.Thread(
            target=copy_context().run, args=arguments, name="save", daemon=True
        )

    def start(self, groups: Groups, links: Callable[[], Set[Hashable]]) -> None:
        self.protector.join(groups, links)
        self._thread.start()

    def _run(self, stack: ExitStack) -> None:
        try:
            with stack:
                self.protector.run()
        except RidealongError as error:
            self.error = error
        except OSError as error:
            self.error = from_os_error(error)
        except Exception as error:  # a bug in one volume's saving must not end the others'
            log.debug("The protector failed", exc_info=True)
            self.error = RidealongError(f"Unexpected {error!r}. This is a bug.")

    @property
    def runs(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> bool:
        """Save and release the lease. True if everything was saved."""
        self.protector.stop()
        self._thread.join()
        return self._state.record.clean

    def hand_over(self) -> None:
        self.protector.hand_over()
        self._thread.join()

    def answer(self, request: str | None) -> None:
        """Flush once for each new notice of a drain, and again while that fails. Never waits."""
        last = self.requested_flush
        if request is None:
            self.requested_flush = None
        elif (not last or last.request != request or last.error) and not self._flush:

            def note(done: Future[CommitRef | None]) -> None:
                commit = None if (error := done.exception()) else done.result()
                text = str(error) if error else None
                self.requested_flush = RequestedFlush(request, commit.id if commit else None, text)
                self._flush = None
                if not last:
                    self.protector.expect_stop()

            self._flush = flush = self.protector.flush(unlimited=True)
            flush.add_done_callback(note)
