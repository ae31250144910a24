"""A rate as people type it, and each place where it can be set."""

import json
import subprocess

import pytest

from backends.errors import BadSettings
from cluster.api import ExecOutput
from cluster.claims import parameters
from cluster.errors import BadManifest
from cluster.pods import Pod
from cluster.sidecars import Sidecars
from ridealong import values
from ridealong.volume_type import PARSERS
from tests.claims.test_shipped import rendered
from tests.controller.samples import policy
from tests.inject.samples import env_of, inject, ours, workload
from tests.kubernetes.test_evacuate import pod


@pytest.mark.parametrize(
    ("bytes_s", "texts"),
    [
        (10**7, ["10MB", "10 MB/s", "10MBps", "10mB", "10 Mbytes/sec", "10000000B", "0.01GB"]),
        (10**7, ["80Mbit", "80 Mbit/s", "80Mbps", "80mbps", "80MBit/s", "80000 kbits / second"]),
        (10 << 20, ["10MiB", "10MiB/s", "80Mibit"]),
        (10_000, ["10kB", "10KB/s"]),
        (None, ["off", "OFF", "none", "unlimited", "0"]),
    ],
)
def test_a_rate_as_typed(bytes_s, texts):
    assert [values.rate(text) for text in texts] == [bytes_s] * len(texts)


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("bits or bytes", ["10", "1000000", "10M", "10Mi", "10mb", "10Mb/s", "10MBPS", "10M/s"]),
        ("out of range", ["0MB", "10B", "9kB", "64kbit", "1TB", "999999999999GB"]),
        ("not a rate", ["-1MB", "1,5MB", "10MB/min", "fast", "1e9B", "\uff11MB", "9" * 10**6]),
    ],
)
def test_an_ambiguous_or_absurd_rate_is_refused(cause, texts):
    for text in texts:
        with pytest.raises(BadSettings, match=cause):
            values.rate(text)


def test_an_annotation_reaches_both_containers_and_the_early_flush_ignores_it():
    restore, sidecar = ours(inject(workload(asked={"upload-limit": "10MB"})))
    assert [env_of(each)["RIDEALONG_UPLOAD_LIMIT"] for each in (restore, sidecar)] == ["10MB"] * 2
    assert "--unlimited" in sidecar["lifecycle"]["preStop"]["exec"]["command"]
    assert "--unlimited" not in json.dumps(inject(workload()))
    with pytest.raises(BadManifest, match=r"upload-limit: '10M' could be bits"):
        inject(workload(asked={"upload-limit": "10M"}))


def test_a_policy_a_class_and_a_claim_check_it():
    assert policy(uploadLimit="10MB").settings["upload-limit"] == "10MB"
    assert "bits or bytes" in policy(uploadLimit="10M").problem
    context = parameters.of_claim({"ridealong.dev/upload-limit": "10MB"}, PARSERS)
    assert parameters.variables(context) == {"RIDEALONG_UPLOAD_LIMIT": "10MB"}
    with pytest.raises(BadSettings, match=r"parameter upload-limit: .* bits or bytes"):
        parameters.of_class({"upload-limit": "10M"}, PARSERS)


def test_the_chart_passes_it_to_the_plugin_and_to_a_mirror():
    mirror = [f"mirrors[0].{key}=x" for key in ("name", "namespace", "secret", "toSecret")]
    made = rendered("csi.secret=s", "csi.uploadLimit=20MB", *mirror, "mirrors[0].uploadLimit=8Mbit")

    def container(*key):
        return made[key]["spec"]["template"]["spec"]["containers"][0]

    variable = {"name": "RIDEALONG_NODE_UPLOAD_LIMIT", "value": "20MB"}
    assert variable in container("DaemonSet", "ridealong-node")["env"]
    assert "--upload-limit=8Mbit" in container("Deployment", "ridealong-mirror-x")["args"]
    with pytest.raises(subprocess.CalledProcessError):  # or each plugin in turn would fail to start
        rendered("csi.secret=s", "csi.uploadLimit=20M")


@pytest.mark.parametrize("status", [{}, {"upload_limit_bytes_s": 10_000}])
def test_evacuate_lifts_it_only_for_a_sidecar_that_has_one(status):
    class Api:
        def execute(self, namespace, name, container, command, timeout_s):
            self.last = command
            return ExecOutput(0, json.dumps(status), "")

    Sidecars(api := Api()).flush(Pod(pod("one")), 10)
    assert ("flush" in api.last, "--unlimited" in api.last) == (True, bool(status))
