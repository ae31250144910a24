"""Building a sidecar's parts. Each part is given only parts that were built before it."""

import dataclasses
import threading
from collections.abc import Callable
from functools import partial

from backends.metered import MeteredStore
from sidecar import liveness
from sidecar.app_control import AppControl
from sidecar.attempts import Attempts
from sidecar.audit import Audit
from sidecar.breach import hold_when_behind
from sidecar.checkpoints import Checkpoints
from sidecar.checks import ChangeChecks
from sidecar.commit_report import CommitReport
from sidecar.conditions import Conditions
from sidecar.flush_file import FlushFile
from sidecar.flushes import Flushes
from sidecar.head_report import HeadReport
from sidecar.health import Health
from sidecar.heartbeat import Heartbeat
from sidecar.hooks import Hooks, HookSettings
from sidecar.loop import SaveLoop
from sidecar.maintenance import Maintenance, Schedule
from sidecar.metrics import Counters, Metrics
from sidecar.ownership import Ownership
from sidecar.pin_requests import PinRequests
from sidecar.save_progress import SaveProgress
from sidecar.saver import Saver
from sidecar.shutdown import Shutdown
from sidecar.status_report import StatusReport
from sidecar.tracing import Tracing
from sidecar.unsaved import UnsavedWrites
from snapshots.config import Config
from snapshots.history.remote import Remote
from snapshots.progress import Progress
from snapshots.save.engine import Engine, EngineSetup
from snapshots.save.factory import open_engine
from volumes.device import Device
from volumes.inotify import Inotify
from volumes.pausing.device_freezer import DeviceFreezer
from volumes.pausing.freezer import Freezer
from volumes.pausing.processes import ProcessFinder
from volumes.pausing.timed import TimedPauser
from volumes.state import StateFolder

_SHARED_POLL_S = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """The parts that the Protector starts, stops or queries."""

    loop: SaveLoop
    saver: Saver
    shutdown: Shutdown
    flushes: Flushes
    app: AppControl
    hooks: Hooks
    checks: ChangeChecks
    engine: Engine
    freezer: TimedPauser
    maintenance: Maintenance
    checkpoints: Checkpoints
    progress: SaveProgress
    report: StatusReport
    metrics: Metrics
    liveness: liveness.Liveness
    threads: dict[str, Callable[[], None]]  # by name
    ended: threading.Event  # ends those threads


def assemble(
    config: Config,
    remote: Remote,
    state: StateFolder,
    show_progress: Progress,
    schedule: Schedule,
    hook_settings: HookSettings,
    finder: ProcessFinder,
    stop_app: Callable[[], None] | None,
    device: Device | None,
) -> Parts:
    store = MeteredStore(remote.store)
    remote = dataclasses.replace(remote, store=store)
    clock, window_s = remote.clock, config.window_s

    # A node's plugin runs these threads for each of many volumes.
    poll_s = _SHARED_POLL_S if device else None

    # State that the parts share.
    wake, ended = threading.Event(), threading.Event()
    conditions, counters = Conditions(clock), Counters()
    unsaved = UnsavedWrites(clock, wake.set)
    flushes = Flushes(clock, remote.patience_s, wake.set)
    attempts = Attempts(window_s, clock, conditions, counters.failures.inc)
    pause_s = max(config.max_pause_s, config.long_pause_s)
    stuck_s = liveness.STUCK_S + 2 * (remote.patience_s + hook_settings.timeout_s + pause_s)
    alive = liveness.Liveness(clock, conditions, stuck_s, lambda: store.sending_s)

    # The volumes and the app.
    pausing = clock, config.max_pause_s, counters.paused, config.long_pause_s
    freezer = DeviceFreezer(device, *pausing) if device else Freezer(finder, state.path, *pausing)
    progress = SaveProgress(
        clock, store, show_progress, lambda: clock.monotonic() < freezer.rested_at
    )
    engine = open_engine(
        EngineSetup(
            config.saving,
            remote,
            state,
            progress.progress,
            changes=Inotify(config.excludes, unsaved.on_event, alive.start, poll_s),
            on_change=unsaved.on_event,
            pauser=freezer,
            device=device,
        )
    )
    tracing = Tracing(clock, engine, unsaved, conditions) if device else None
    if tracing:
        counters.registry.register(tracing)
    checks = ChangeChecks(window_s, clock, engine, unsaved, conditions, bool(device), tracing)
    hooks = Hooks(hook_settings, state.path, conditions)
    health = Health(config.volumes, lambda: state.record.volumes, clock, conditions)
    app = AppControl(remote.layout.name, config.on_fenced, clock, finder, stop_app, engine, unsaved)

    # The name and its history.
    may_fall_back = config.consistency == "auto"
    head_report = HeadReport(
        window_s, clock, state, unsaved, conditions, may_fall_back, config.volume_id
    )
    ownership = Ownership(config.lease_ttl_s, config.keep, remote, state, head_report, conditions)
    audit = Audit(clock, conditions, wake.set)
    checkpoints = Checkpoints(config.keep, ownership, engine, conditions, audit, flushes)
    maintenance = Maintenance(
        schedule, config.keep, clock, ownership, state, show_progress, conditions, flushes
    )

    # Saving.
    commit_report = CommitReport(config.saving, freezer, progress, counters, conditions)
    pins = PinRequests(ownership, flushes)
    saver = Saver(
        window_s,
        clock,
        ownership=ownership,
        engine=engine,
        unsaved=unsaved,
        checks=checks,
        audit=audit,
        hooks=hooks,
        freezer=freezer,
        app=app,
        head_report=head_report,
        commit_report=commit_report,
        pins=pins,
    )
    loop = SaveLoop(clock, wake, saver, ownership, flushes, attempts, app)
    flush_file = None
    if config.flush_file:  # which announces a drain
        flush_file = FlushFile(config.flush_file, lambda: store.throttle.lift_until(flushes.ask()))

    # Reporting.
    report = StatusReport(
        window_s=window_s,
        unready_when_behind=config.on_breach == "unready",
        state=state,
        ownership=ownership,
        unsaved=unsaved,
        attempts=attempts,
        app=app,
        finder=finder,
        checks=checks,
        progress=progress,
        conditions=conditions,
        head_report=head_report,
        commit_report=commit_report,
        flush_file=flush_file,
    )
    heartbeat = Heartbeat(
        window_s=window_s,
        lease_ttl_s=config.lease_ttl_s,
        clock=clock,
        ownership=ownership,
        unsaved=unsaved,
        attempts=attempts,
        conditions=conditions,
        wake=wake,
        checks=(
            report.check_window,
            health.check_for_hang,
            alive.problem,
            head_report.retry_state_folder,
            pins.flush_if_asked,
        ),
    )

    threads: dict[str, Callable[[], None]] = {
        "renew": partial(heartbeat.run, ended, poll_s),
        "health": partial(health.run, ended, poll_s),
        "upkeep": partial(maintenance.run, poll_s),
        "checkpoints": partial(checkpoints.run, poll_s),
    }
    if flush_file:
        threads["requests"] = partial(flush_file.run, ended)
    if config.on_breach == "pause" and isinstance(freezer, Freezer):
        threads["hold"] = partial(
            hold_when_behind, freezer, unsaved, window_s, clock, conditions, app.let_go
        )
    return Parts(
        loop=loop,
        saver=saver,
        shutdown=Shutdown(
            config.stop_timeout_s, clock, loop, saver, ownership, flushes, attempts, app
        ),
        flushes=flushes,
        app=app,
        hooks=hooks,
        checks=checks,
        engine=engine,
        freezer=freezer,
        maintenance=maintenance,
        checkpoints=checkpoints,
        progress=progress,
        report=report,
        metrics=Metrics(counters, report.status, store, health.readings),
        liveness=alive,
        threads=threads,
        ended=ended,
    )
