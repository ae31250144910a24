"""The controller as a whole. Every replica watches and admits; the leader also polls and acts."""

import json
import logging
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from backends.clock import Clock
from cluster.api import Api
from cluster.claims.stores import Stores
from cluster.controller import certificates, names, policy, registration, watched, witness
from cluster.controller.admission import Admission, replacing
from cluster.controller.certificates import KeyPair
from cluster.controller.heartbeats import Heartbeats
from cluster.controller.informer import Informer
from cluster.controller.leader import Election
from cluster.controller.metrics import ControllerMetrics
from cluster.controller.names import NAME
from cluster.controller.plan import ClaimState, ClusterState, Plan
from cluster.controller.polling import Poller
from cluster.controller.task_runner import TaskRunner
from cluster.controller.tasks import Patch, Task, TaskKey
from cluster.controller.volume_type import VolumeType
from cluster.controller.watched import WatchedNode, WatchedPlugin, WatchedPod, WatchedReplica
from cluster.controller.witness import Witness
from cluster.inject.request import Defaults
from cluster.objects import Object
from volumes.host.http_server import HttpOptions, Reply, serve

log = logging.getLogger(__name__)

_TICK_S = 1.0
_HURRIED_TICK_S = 0.2  # a failover takes several plans, each after the last one's tasks
_HUNG_S = 60.0
_LINGER_S = 5.0  # until no API server sends reviews here
HTTP = HttpOptions(
    methods=("GET", "POST"),
    idle_s=120,  # longer than the API server keeps a connection, so that it closes first
    keep_alive=True,
    max_body_bytes=4 << 20,
    max_connections=256,
    max_running_routes=16,
)

_AnyPod = WatchedPod | WatchedPlugin | WatchedReplica | Witness


@dataclass(frozen=True)
class ControllerConfig:
    namespace: str
    identity: str
    image: str
    defaults: Defaults
    listen: tuple[str, int]
    webhook: tuple[str, int]
    most_failing: int
    poll_s: float
    taints: frozenset[str]
    certificate_life: timedelta


class Controller:
    """With `stores`, it also serves the volume type."""

    def __init__(
        self, api: Api, clock: Clock, config: ControllerConfig, stores: Stores | None = None
    ) -> None:
        self._clock = clock
        self._config = config
        self._secret_path = names.core(config.namespace, "secrets")
        read_policy = partial(policy.read, defaults=config.defaults)
        self._policies = Informer(api, clock, f"{names.POLICIES}/snapshotpolicies", read_policy)
        self._pods = Informer(api, clock, "/api/v1/pods", self._read_pod)
        self._nodes = Informer(
            api, clock, "/api/v1/nodes", partial(watched.read_node, taints=config.taints)
        )
        self._certificates = Informer(api, clock, self._secret_path, certificates.read, NAME)
        self._webhooks: Informer[Object] = Informer(api, clock, names.WEBHOOKS, dict, NAME)
        self._informers: list[Informer[Any]] = [
            *(self._policies, self._pods, self._nodes, self._certificates, self._webhooks)
        ]
        self._heartbeats = Heartbeats(api, clock)  # without them, a node is lost once NotReady
        self._election = Election(api, clock, config.namespace, config.identity)
        self._poller = Poller(clock, config.poll_s, self._pods_to_poll)
        self._admission = Admission(api, clock, self._policies, config.defaults)
        self._metrics = ControllerMetrics()
        runner = partial(TaskRunner, api, clock, self._may_act, self._count_task)
        self._task_runner = runner()
        self._volumes = stores and VolumeType(api, clock, stores, config.poll_s, self._led, runner)
        self._informers += self._volumes.informers if self._volumes else []
        self._context = lru_cache(1)(KeyPair.context)
        self._stopping = threading.Event()
        self._crash: Exception | None = None
        self._ticked_at = clock.monotonic()

    def _read_pod(self, found: Object) -> _AnyPod | None:
        namespace = self._config.namespace
        own = watched.read_plugin(found, namespace) or watched.read_replica(found, namespace)
        return own or witness.read(found) or watched.read_pod(found)

    def _nodes_now(self) -> list[WatchedNode]:
        return self._heartbeats.applied_to(self._nodes.all())

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        probes = {
            ("GET", "/healthz"): lambda _: _probe_reply(self._is_alive()),
            ("GET", "/readyz"): lambda _: _probe_reply(self._is_ready()),
            ("GET", "/metrics"): self._metrics.reply,
        }
        webhook = {
            ("POST", registration.PATH): partial(self._review, self._inject),
            ("POST", registration.PLACEMENT_PATH): partial(self._review, self._place),
        }
        pollers = [self._poller.run, *([self._volumes.poller.run] if self._volumes else [])]
        pollers += self._heartbeats.informer.run, self._heartbeats.run
        with (
            serve(self._config.listen, probes, HTTP),
            serve(self._config.webhook, webhook, HTTP, self._tls),
        ):
            for work in (*(m.run for m in self._informers), self._election.run, *pollers):
                threading.Thread(target=self._supervise, args=[work], daemon=True).start()
            log.info("Started as %s.", self._config.identity)
            while not self._stopping.wait(
                _HURRIED_TICK_S if self._heartbeats.has_news else _TICK_S
            ):
                self._tick()
            self._task_runner.close()
            for runner in self._volumes.runners if self._volumes else ():
                runner.close()
            self._election.resign()
            if self._crash:
                raise self._crash
            self._clock.sleep(_LINGER_S)

    def _supervise(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # the controller must not run on without one of its threads
            self._crash = error
            self.stop()

    def _may_act(self) -> bool:
        return self._election.leading and all(informer.fresh for informer in self._informers)

    def _count_task(self, kind: str, done: bool) -> None:
        self._metrics.tasks.labels(kind, "done" if done else "failed").inc()

    def _led(self) -> list[_AnyPod]:
        return self._pods.all() if self._election.leading else []

    def _pods_to_poll(self) -> list[WatchedPod]:
        return [pod for pod in self._led() if isinstance(pod, WatchedPod)]

    def _tick(self) -> None:
        self._ticked_at, acting, pair = self._clock.monotonic(), self._may_act(), self._serving()
        self._metrics.leading.set(acting)
        self._metrics.expiry.set(pair.ends.timestamp() if pair else 0)
        if not acting:
            self._metrics.show({})
            self._task_runner.work_on({})
            for runner in self._volumes.runners if self._volumes else ():
                runner.work_on({})
            return
        pods, policies = self._pods.all(), self._policies.all()
        state = ClusterState(
            self._clock.now(),
            [pod for pod in pods if isinstance(pod, WatchedPod)],
            [pod for pod in pods if isinstance(pod, Witness)],
            self._nodes_now(),
            policies,
            registration.registered(policies, (self._webhooks.only() or {}).get("webhooks", [])),
            self._poller.answers,
            self._task_runner.failures,
            self._volumes.state() if self._volumes else ClaimState(),
            [pod for pod in pods if isinstance(pod, WatchedReplica) and not self._is_this(pod)],
        )
        plan = Plan(state, self._config.image, self._config.most_failing)
        self._metrics.show(plan.counts)
        self._task_runner.work_on(plan.tasks | self._housekeeping(state))
        if self._volumes:
            self._volumes.work(plan.to_ask, state.now)

    def _is_this(self, replica: WatchedReplica) -> bool:
        return self._config.identity.startswith(f"{replica.path.rpartition('/')[2]}_")

    def _housekeeping(self, state: ClusterState) -> dict[TaskKey, Task]:
        """Patch the Secret and the webhooks. The chart owns both, so neither is ever created."""
        config, certs, held = self._config, self._certificates.only(), self._webhooks.only()
        tasks: dict[TaskKey, Task] = {}
        if certs is None:
            return tasks
        if renewal := certs.renewal(config.namespace, config.certificate_life, state.now):
            tasks["certificates", NAME] = Patch(f"{self._secret_path}/{NAME}", renewal)
        if held and (bundle := certs.bundle(state.now)):
            wanted = registration.entries(
                state.policies, config.namespace, bundle, placing=bool(self._volumes)
            )
            if not registration.is_up_to_date(wanted, held.get("webhooks", [])):
                version = {"resourceVersion": held["metadata"]["resourceVersion"]}
                changes = {"metadata": version, "webhooks": wanted}
                tasks["webhooks", NAME] = Patch(f"{names.WEBHOOKS}/{NAME}", changes)
        return tasks

    def _serving(self) -> KeyPair | None:
        certs = self._certificates.only()
        return certs.serving(self._clock.now()) if certs else None

    def _tls(self) -> ssl.SSLContext:
        if (pair := self._serving()) is None:
            raise OSError("there is no certificate yet")
        return self._context(pair)

    def _is_alive(self) -> bool:
        return self._clock.monotonic() - self._ticked_at < _HUNG_S

    def _is_ready(self) -> bool:
        registered = (self._webhooks.only() or {}).get("webhooks")
        return bool(self._serving() and registered) and not self._stopping.is_set()

    def _inject(self, request: Object) -> Object:
        began, response = self._clock.monotonic(), self._admission.review(request)
        result = "injected" if "patch" in response else "passed"
        admissions = self._metrics.admissions.labels(result if response["allowed"] else "refused")
        admissions.observe(self._clock.monotonic() - began)
        return response

    def _place(self, request: Object) -> Object:
        pods = (pod for pod in self._pods.all() if isinstance(pod, WatchedPod))
        new = request["object"], request["namespace"]
        spec = self._volumes and self._volumes.place(
            *new, pods, self._nodes_now(), self._policies.all()
        )
        return {"uid": request["uid"], "allowed": True} | (replacing(spec=spec) if spec else {})

    def _review(self, answer: Callable[[Object], Object], body: bytes) -> Reply:
        try:
            response = answer(json.loads(body)["request"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            log.warning("Could not read an AdmissionReview: %r", error)
            return 400, "text/plain", b"ridealong could not read this AdmissionReview\n"
        kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return 200, "application/json", json.dumps(kind | {"response": response}).encode()


def _probe_reply(good: bool) -> Reply:
    return (200, "text/plain", b"ok\n") if good else (503, "text/plain", b"not now\n")
