"""SIGTERM ends a command though the store has gone silent and would be waited for an hour."""

from ridealong.signals import Interrupted
from tests.e2e.conftest import on
from tests.support.waiting import until


@on("minio")
def test_a_stalled_request_does_not_hold_a_command(site, faulty):
    site.seed({"file": "x"})
    (content,) = [key for key in site.objects("/data/") if len(site.read(key)) < 200]
    copy = site.folder / "copy"
    stalls = [
        (["export", copy], "GET", content),
        (["export", copy], "GET", "/index/"),
        (["restore"], "GET", content),
    ]
    for number, (command, method, path) in enumerate(stalls):
        pod = site.pod(f"pod-{number}", store_timeout="1h")
        proxy = faulty(pod)
        stall = proxy.fault("stall", method, path, times=None)
        process = pod.start(*command)
        until(lambda stall=stall: stall.hits, f"{command[0]} to ask for {path}")
        if command == ["restore"]:
            proxy.fault("stall", times=None)  # the release of its lease too

        process.terminate().fails(Interrupted(15))

        assert not copy.exists()
