"""The controller, from its chart, with 1,000 protected pods on the test cluster's API server.

The pods are real objects, admitted by the real webhook. Their nodes and sidecars are simulated.
Run it by `make cluster-bench`.
"""

import asyncio
import json
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.tables import heading, row
from cluster.api import connect
from tests.cluster import chart, kube
from tests.cluster.harness.layout import ADDRESS
from tests.cluster.kube import kubectl, until
from tests.cluster.workloads import stateful_set

NODES, PODS_EACH = 10, 100
QUIET_S = 30
ADMISSIONS = 1000
API = connect(None, None, os.environ)


class Sidecars(threading.Thread):
    """One server, which tells the pods apart by the address that was called."""

    def __init__(self):
        super().__init__(daemon=True)
        self.owners, self.conditions = {}, []
        self.polls = self.open = self.most_open = 0

    def run(self):
        asyncio.run(self.serve())

    async def serve(self):
        await (await asyncio.start_server(self.answer, "0.0.0.0", 9477)).serve_forever()

    async def answer(self, reader, writer):
        self.polls, self.open = self.polls + 1, self.open + 1
        self.most_open = max(self.most_open, self.open)
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.005)
        owner = self.owners[writer.get_extra_info("sockname")[0]]
        status = {"state": "saved", "reported_by": owner, "conditions": self.conditions}
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(status).encode())
        writer.close()
        self.open -= 1


@contextmanager
def simulated_nodes():
    names, ended = [f"simulated-{n}" for n in range(NODES)], threading.Event()

    def beat():
        while not ended.wait(3):
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
            for name in names:
                API.patch(f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready]}})

    taint = {"key": "simulated", "effect": "NoSchedule"}
    for name in names:
        API.post("/api/v1/nodes", {"metadata": {"name": name}, "spec": {"taints": [taint]}})
    (heart := threading.Thread(target=beat)).start()
    try:
        yield names
    finally:
        ended.set()
        heart.join()
        kubectl("delete", "node", *names)


def addresses():
    """This network takes 10.76.0.0/22 for its own, and the nodes send that to it."""
    kube.call("ip", "route", "replace", "local", "10.76.0.0/22", "dev", "lo")
    for node in kube.NODES:
        kube.hosts.run_on(node, "ip", "route", "replace", "10.76.0.0/22", "via", ADDRESS["control"])
    return (f"10.76.{n // 250}.{n % 250 + 1}" for n in range(NODES * PODS_EACH))


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def requests():
    """What the API server has answered, from anyone."""
    counts = Counter()
    for family in text_string_to_metric_families(kubectl("get", "--raw", "/metrics")):
        for sample in family.samples if family.name == "apiserver_request" else ():
            if sample.labels["resource"] in ("pods", "snapshotpolicies", "events"):
                counts[sample.labels["verb"]] += sample.value
    return counts


def start_fleet(space, nodes, sidecars):
    chart.adopt(space, chart.policy("fleet", nodes))
    for node in nodes:
        app = chart.plain(stateful_set(node, nodeName=node))
        app["spec"] |= {"replicas": PODS_EACH, "podManagementPolicy": "Parallel"}
        space.apply(app)
    until(lambda: tally(space)["protected"] == NODES * PODS_EACH, "the pods", 600)
    path = f"/api/v1/namespaces/{space.name}/pods"

    def start(pod, address):
        sidecars.owners[address] = pod["uid"]
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        API.patch(f"{path}/{pod['name']}/status", {"status": status})

    pods = [pod["metadata"] for pod in API.items(path)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start, pods, addresses()))
    until(lambda: sidecars.polls > 2 * len(pods) and tally(space)["atRisk"] == 0, "calm")
    return pods[0]


def tally(space):
    return space.get("snapshotpolicy", "fleet")["status"]


def admissions(space, sibling, labels):
    """Milliseconds for the API server to answer a dry run of one more pod, sorted."""
    template = chart.plain(stateful_set("any"))["spec"]["template"]
    metadata = {"name": "one-more", "labels": labels, "ownerReferences": sibling["ownerReferences"]}
    pod, times = {"metadata": metadata, "spec": template["spec"]}, []
    for _ in range(ADMISSIONS):
        began = time.perf_counter()
        made = API.post(f"/api/v1/namespaces/{space.name}/pods?dryRun=All", pod)
        times.append((time.perf_counter() - began) * 1000)
        assert ("initContainers" in made["spec"]) == bool(labels)
    return sorted(times)


def peak_mebibytes(pod):
    return int(pod.run("grep VmHWM /proc/1/status", "ridealong").split()[1]) / 1024


def measure(space, sibling, sidecars):
    heading("1,000 protected pods", "Measured")
    leader = chart.leader()
    before, polls, cpu = requests(), sidecars.polls, chart.metrics(leader)
    time.sleep(QUIET_S)
    cpu = chart.metrics(leader)["process_cpu_seconds_total"] - cpu["process_cpu_seconds_total"]
    polls, asked = sidecars.polls - polls, requests() - before
    counted = ", ".join(f"{n:.0f} {verb}" for verb, n in sorted(asked.items()) if n)
    row(f"Requests on pods, policies and Events in {QUIET_S} quiet seconds", counted or "none")
    row("The leader meanwhile", f"{polls:,} polls, {100 * cpu / QUIET_S:.0f}% of a core")
    for title, labels in (("a protected pod", sibling["labels"]), ("any other pod", {})):
        times = admissions(space, sibling, labels)
        shares = (f"{times[int(q * ADMISSIONS)]:.0f} ms" for q in (0.5, 0.99))
        row(f"The API server admits {title}: median and p99", " and ".join(shares))

    began, before = time.monotonic(), chart.metrics(leader).get("tasks_total annotate done", 0)
    sidecars.conditions = [{"type": "behind", "since": now(), "message": "Simulated."}]
    until(
        lambda: chart.metrics(leader).get("tasks_total annotate done", 0) - before >= 1000,
        "the annotations",
    )
    row("All fall behind at once: until each is annotated", f"{time.monotonic() - began:.0f} s")
    row("Most polls open at once", sidecars.most_open)
    follower = next(pod for pod in chart.replicas() if pod.uid != leader.uid)
    follower.delete()
    until(lambda: follower.uid not in {pod.uid for pod in chart.replicas()}, "its end")
    chart.await_replicas()
    late = next(pod for pod in chart.replicas() if pod.uid != leader.uid)
    row("Peak memory of the leader", f"{peak_mebibytes(leader):.0f} MiB")
    leader.delete()
    until(lambda: chart.metrics(late).get("conditions behind") == 1000, "the other to take over")
    row("Of one that started later and took over", f"{peak_mebibytes(late):.0f} MiB")


def main():
    kube.await_store()
    chart.install()
    space, sidecars = kube.Namespace(f"fleet-{int(time.time())}"), Sidecars()
    sidecars.start()
    try:
        with simulated_nodes() as nodes:
            try:
                measure(space, start_fleet(space, nodes, sidecars), sidecars)
            finally:
                kubectl("delete", "namespace", space.name, "--wait=false")
    finally:
        chart.uninstall()


if __name__ == "__main__":
    main()
