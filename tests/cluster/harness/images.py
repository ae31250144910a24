"""The images, built with no registry: the base is a fresh Debian, made by debootstrap."""

import hashlib
import os
import shlex
import tempfile
from functools import partial
from pathlib import Path

from tests.cluster.harness import layout
from tests.cluster.harness.layout import CONDA, DEBIAN, HOME, IMAGES, RELEASES, ROOT, run
from tests.cluster.harness.programs import made_once, script
from tests.support import releases

HERE = Path(__file__).parent
STORAGE = HOME / "buildah"
BASE = "localhost/base:test"
BASE_PACKAGES = "python3,python3-venv,ca-certificates"
POLICY = f"--signature-policy={CONDA}/etc/containers/policy.json"
# Lent to each build step and kept in no layer: a build reaches packages as this machine does.
LENT = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pip.conf")
BUILD_FLAGS = [
    POLICY,
    "--isolation=chroot",
    "--pull=never",
    "--layers",
    "--ulimit=nofile=4096:4096",  # its default is above what a sandbox may grant
    "--ulimit=nproc=4096:4096",
    *(f"--volume={path}:{path}:ro" for path in LENT if os.path.exists(path)),
]


def build():
    """Leave an archive of each image under IMAGES. Only what has changed is built again."""
    _wrap_buildah()
    made_once(STORAGE, BASE_PACKAGES, _base)
    made_once(IMAGES / "pause", _digest([HERE / "pause.c"]), _pause)
    made_once(IMAGES / "apps", _digest([HERE / "apps.Dockerfile"]), _apps)
    listed = run("git", "ls-files", "-co", "--exclude-standard", ":!tests", ":!docs", cwd=ROOT)
    sources = [ROOT / name for name in listed.splitlines()]
    made_once(IMAGES / "ridealong", _digest(filter(Path.is_file, sources)), _ridealong)
    for commit in filter(releases.is_in_history, releases.ALL):
        made_once(RELEASES / commit, BASE_PACKAGES, partial(_release, commit))


def of_release(commit):
    return f"localhost/ridealong:{commit}"


def archives():
    return sorted(IMAGES.glob("*/image.tar"))


def _digest(files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _wrap_buildah():
    """In a mount namespace of its own, or it would leave mounts and files on the machine."""
    inner = script(
        "buildah-inside",
        f'mkdir -p "{STORAGE}/lib" "{STORAGE}/run" "{STORAGE}/tmp"\n'
        f'mount --bind "{STORAGE}/lib" /var/lib\n'
        f'export TMPDIR="{STORAGE}/tmp" CONTAINERS_HELPER_BINARY_DIR="{DEBIAN}/usr/lib/podman"\n'
        f'exec "{CONDA}/bin/buildah" --root "{STORAGE}/root" --runroot "{STORAGE}/run" '
        '--storage-driver overlay "$@"',
    )
    script("buildah", f'exec unshare --mount "{inner}" "$@"')


def _from_folder(folder, image, *settings):
    container = run("buildah", "from", POLICY, "scratch").strip()
    run("buildah", "copy", container, folder, "/")
    run("buildah", "config", *settings, container)
    run("buildah", "commit", "--rm", POLICY, container, image)


def _export(image, folder):
    folder.mkdir(parents=True, exist_ok=True)
    run("buildah", "push", POLICY, image, f"docker-archive:{folder}/image.tar:{image}")


def _base():
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        tree = Path(folder) / "tree"
        run(
            *("unshare", "--mount", DEBIAN / "usr/sbin/debootstrap", "--variant=minbase"),
            *(f"--include={BASE_PACKAGES}", "bookworm", tree),
            env=os.environ | {"DEBOOTSTRAP_DIR": f"{DEBIAN}/usr/share/debootstrap"},
        )
        for spent in (*tree.glob("var/cache/apt/archives/*.deb"), *tree.glob("var/lib/apt/*/*_*")):
            spent.unlink()
        _from_folder(tree, BASE, "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")


def _pause():
    with tempfile.TemporaryDirectory() as folder:
        run("gcc", "-Os", "-static", "-o", f"{folder}/pause", HERE / "pause.c")
        _from_folder(folder, layout.PAUSE_IMAGE, '--entrypoint=["/pause"]', "--user=65535:65535")
    _export(layout.PAUSE_IMAGE, IMAGES / "pause")


def _apps():
    recipe = ("--file", HERE / "apps.Dockerfile", "--build-arg", f"BASE={BASE}")
    run("buildah", "build", *BUILD_FLAGS, *recipe, "--tag", layout.APPS_IMAGE, HERE)
    _export(layout.APPS_IMAGE, IMAGES / "apps")


def _ridealong():
    _make_image(ROOT, layout.RIDEALONG_IMAGE, IMAGES / "ridealong")


def _release(commit):
    """It is kept out of IMAGES, since only the test of upgrades loads it into the nodes."""
    source = releases.unpack(commit, RELEASES / commit / "source")
    _make_image(source, of_release(commit), RELEASES / commit)


def _make_image(source, image, folder):
    """The image that users get, by the command that they run."""
    settings = ("BUILDER=buildah", f"BASE={BASE}", f"ARGS={shlex.join(BUILD_FLAGS)}")
    run("make", "image", f"IMAGE={image}", *settings, cwd=source)
    _export(image, folder)
