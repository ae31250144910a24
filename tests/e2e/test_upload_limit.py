"""The upload limit, with real signals. No test depends on something being quick."""

import os
import signal
import time

import pytest

from backends.errors import BadSettings
from tests.e2e.conftest import on
from tests.e2e.test_health import metrics
from tests.support import trees
from tests.support.waiting import until

SLOWEST = "10kB"
HUGE = 12_000_000  # 20 minutes at that rate, which no test would outlast


def throttled_s(process):
    return metrics(process)["ridealong_upload_throttled_seconds_total"]


def held_up(pod, *arguments, **settings):
    """A process that is in the middle of sending a file, and the file."""
    process = pod.start(*arguments, upload_limit=SLOWEST, window="1s", **settings).until_ready()
    (pod.home / "new").write_bytes(data := os.urandom(HUGE))
    (pod.home / "new").rename(pod.data / "file")
    until(lambda: throttled_s(process) > 1.5, "the upload")
    return process, data


def saved(pod):
    return (pod.export() / "file").read_bytes()


def took_s(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


@pytest.mark.parametrize("engine", ["native", "restic"])
@on("minio")
def test_the_lease_is_renewed_behind_a_slow_upload_and_sigterm_frees_it(site, engine):
    pod = site.pod("pod", lease_ttl="1s", engine=engine)
    pod.run("restore")
    sidecar, data = held_up(pod, "sidecar")
    commit, nonces = site.head()["commit"], set()
    until(lambda: nonces.add(site.head()["nonce"]) or len(nonces) > 5, "renewals")
    until(lambda: "the upload limit of 10" in sidecar.until_condition("behind")["message"])
    status = sidecar.status()
    assert (status["state"], status["upload_limit_bytes_s"]) == ("behind", 10_000)
    assert metrics(sidecar)["ridealong_upload_limit_bytes_per_second"] == 10_000
    assert (sidecar.get("/healthz")[0], site.head()["commit"]) == (200, commit)
    sidecar.terminate().wait()
    assert site.head()["clean"] and saved(pod) == data


@on("minio")
def test_run_lifts_it_at_the_signal_and_not_only_once_the_app_has_gone(site):
    pod = site.pod("pod", stop_timeout="1h")
    app = f"trap '' TERM; touch {pod.home}/began; until test -e {pod.home}/end; do sleep 0.1; done"
    running, data = held_up(pod, "run", "--", "sh", "-c", app)
    until((pod.home / "began").exists)
    running.terminate().until_state("saved")
    assert saved(pod) == data
    (pod.home / "end").touch()
    running.wait()


@pytest.mark.parametrize("way", ["flag", "file"])
@on("minio")
def test_a_drains_flush_ignores_it_and_then_it_holds_again(site, way):
    pod = site.pod("pod")
    pod.run("restore")
    sidecar, data = held_up(pod, "sidecar", flush_file=pod.home / "request")
    if way == "flag":
        pod.run("flush", "--unlimited")
    else:
        (pod.home / "request").write_text("drain")
        until(lambda: sidecar.status()["requested_flush"])
    assert saved(pod) == data
    pod.write({"more": os.urandom(20_000)})
    before_s = throttled_s(sidecar)
    pod.run("flush")
    assert throttled_s(sidecar) > before_s


@on("minio")
def test_a_first_commit_a_clone_and_a_mirror_keep_to_it(site):
    pod, other = site.pod("pod"), f"s3://{site.server.new_bucket()}"
    pod.write({"file": os.urandom(300_000)})
    for arguments in (["restore"], ["clone", "copy"], ["mirror", "--to-store", other]):
        limited = (*arguments, "--upload-limit", "800 kbit/s")
        assert took_s(lambda limited=limited: pod.run(*limited)) > 2.85
    pod.start("clone", "x", "--upload-limit=10M").fails(BadSettings, "bits or bytes")
    copied = site.pod("reader", store=other).export()
    assert (copied / "file").read_bytes() == (pod.data / "file").read_bytes()


@pytest.mark.parametrize("command", ["restore", "clone", "mirror"])
@on("file")
def test_a_signal_ends_a_command_that_waits_for_it(site, command):
    pod = site.pod("pod")
    trees.write(pod.data, {"file": os.urandom(HUGE)})
    if command != "restore":
        pod.cycle()
    (other := site.bucket / "other").mkdir()
    arguments = {"restore": [], "clone": ["copy"], "mirror": ["--to-store", f"file://{other}"]}
    process = pod.start(command, *arguments[command], upload_limit=SLOWEST)

    def staged_bytes():
        try:
            return sum(file.stat().st_size for file in site.bucket.glob("*/.ridealong-tmp-*"))
        except FileNotFoundError:
            return 0

    until(lambda: staged_bytes() > 8000, "the upload")
    process.terminate().wait(128 + signal.SIGTERM)
