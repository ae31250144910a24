"""The chart's mirror, and a claim that goes on from its copy."""

import json
import re

from tests.cluster import chart, kube, volume_type
from tests.cluster.kube import kubectl, until
from tests.cluster.volume_type import on_a_claim


def test_a_grown_claim_is_mirrored_by_the_chart_and_outlives_its_bucket(space):
    space.enforce("restricted")
    values = {
        "name": "offsite",
        "namespace": space.name,
        "secret": "source",
        "toSecret": "ridealong",
    }
    with volume_type.installed() as settings:
        space.apply(on_a_claim("app", claim=volume_type.claim_spec("100Mi")))
        (pod := space.ready("app-0")).run("echo kept > /data/note")
        larger = {"spec": {"resources": {"requests": {"storage": "1Gi"}}}}
        space.kubectl("patch", "pvc", "data-app-0", "-p", json.dumps(larger))
        until(lambda: "Resize" in str(space.get("pvc", "data-app-0")["status"]), "the growth")
        space.kubectl("scale", "statefulset/app", "--replicas=0")
        until(lambda: not space.pods(), "the pod to go")

        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "source"}}
        space.apply(secret | {"stringData": settings})
        flags = [f"--set=mirrors[0].{key}={value}" for key, value in values.items()]
        release = ("ridealong", chart.MANIFESTS / "chart", "-n", chart.HOME)
        kube.call("helm", "upgrade", *release, "--reuse-values", *flags, "--wait")
        path = f"/api/v1/namespaces/{space.name}/pods/{space.ready('ridealong-mirror').name}"
        until(
            lambda: re.search(
                rf'copy_age_seconds{{name="{space.name}/volume/',
                kubectl("get", "--raw", f"{path}:9479/proxy/metrics"),
            ),
            "the first copy",
        )

        space.kubectl("scale", "deployment/ridealong-mirror-offsite", "--replicas=0")
        bucket = settings["RIDEALONG_STORE"].removeprefix("s3://")
        for found in kube.store().list_objects_v2(Bucket=bucket)["Contents"]:
            kube.store().delete_object(Bucket=bucket, Key=found["Key"])
        volume_type.set_secret("store", space.settings)
        kubectl("cordon", pod.node)
        space.kubectl("scale", "statefulset/app", "--replicas=1")

        moved = space.ready("app-0")
        assert moved.run("cat /data/note") == "kept\n"
        assert int(moved.run("df -m --output=size /data").split()[1]) > 900
        space.kubectl("delete", "statefulset/app", "--cascade=foreground")
