"""The rate that reaches the store under an upload limit, counted on the wire."""

import os
import time

from benchmarks.rig import site_on_minio

_SENDING_S, _SAMPLE_S = 20, 0.25


def measure(engine, bytes_s):
    """The bytes a second of a whole flush from its first data, and of its busiest second."""
    with site_on_minio() as site:
        link, pod = site.link, site.pod("pod", engine=engine, upload_limit=f"{bytes_s}B")
        pod.env["AWS_ENDPOINT_URL"] = link.endpoint
        pod.up()
        pod.write({"file": os.urandom(bytes_s * _SENDING_S)})
        before, flush, samples = link.uploaded, pod.start("flush"), []
        while flush.popen.poll() is None:
            if link.uploaded - before > bytes_s / 5:
                samples.append((time.monotonic(), link.uploaded))
            time.sleep(_SAMPLE_S)
        flush.wait()
        seconds = zip(samples, samples[round(1 / _SAMPLE_S) :], strict=False)
        return _rate(samples[0], samples[-1]), max(_rate(*pair) for pair in seconds)


def _rate(first, last):
    return (last[1] - first[1]) / (last[0] - first[0])
