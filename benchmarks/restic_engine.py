"""ridealong beside stock restic, on MinIO on loopback: python -m benchmarks.restic_engine"""

import os
import random
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support import servers, trees
from tests.support.pods import PASSWORD, Site

SHAPES = [(8, 16 << 20), (64, 16 << 20), (20_000, 4096)]  # files, and bytes in each


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_mib(process):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def measure(site, count, size):
    old, new = site.pod("old"), site.pod("new")
    env = os.environ | site.env
    env |= {"RESTIC_PASSWORD": PASSWORD}
    env |= {"RESTIC_REPOSITORY": f"s3:{site.server.endpoint}/{site.bucket}/stock"}

    def restic(node, *arguments):
        command = ["restic", "--cache-dir", node.home / "stock-cache", *arguments]
        subprocess.run(command, env=env, check=True, capture_output=True)

    def save_both():
        os.sync()
        return seconds(lambda: old.run("flush")), seconds(lambda: restic(old, "backup", old.data))

    restic(old, "init")
    sidecar = old.up()
    generator = random.Random(0)
    for number in range(count):
        old.write({f"{number // 100}/{number}": generator.randbytes(size)})
    first = save_both()
    old.write({"changed": "x"})
    change = save_both()
    peak = peak_mib(sidecar)
    sidecar.terminate().wait()

    def stock_restore():
        restic(new, "restore", "latest", "--target", new.home / "stock")
        os.sync()  # as ridealong does

    os.sync()
    restore = seconds(lambda: new.run("restore")), seconds(stock_restore)
    assert trees.describe(new.data) == trees.describe(old.data)
    cells = [f"{ours:.1f} s ({ours / stock:.1f}x)" for ours, stock in (first, change, restore)]
    return f"| {count:,} files, {count * size >> 20} MiB | {' | '.join(cells)} | {peak:.0f} MiB |"


def main():
    print("| Volume | First save | Save one small file | Restore | Sidecar's peak memory |")
    print("| --- | --- | --- | --- | --- |")
    for shape in SHAPES:
        with (
            tempfile.TemporaryDirectory() as folder,
            servers.run_minio(Path(folder)) as minio,
            closing(Site(Path(folder), minio, "s3")) as site,
        ):
            print(measure(site, *shape), flush=True)


if __name__ == "__main__":
    main()
