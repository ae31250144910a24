"""Link the named programs into .tools/bin: from PATH if recent enough, else from a package.

A link is made only after its program is wholly installed, so an interrupted run is just repeated.
"""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
BIN = TOOLS / "bin"


@dataclass(frozen=True)
class Tool:
    package: str
    version_argument: str
    version_pattern: str
    oldest: tuple[int, ...]
    broken: tuple[tuple[int, ...], ...] = ()
    debian: tuple[str, ...] = ()  # packages to try instead, for what conda-forge lacks
    whole: bool = False  # it needs all of those packages, and the libraries that they depend on
    npm: bool = False  # the package is npm's


KNOWN = {
    "restic": Tool("restic 0.18.1.*", "version", r"restic (\d+)\.(\d+)\.(\d+)", (0, 17, 1)),
    "git": Tool("git", "--version", r"git version (\d+)\.(\d+)", (2, 28)),
    "rclone": Tool("rclone", "version", r"rclone v(\d+)\.(\d+)", (1, 60)),
    "jq": Tool("jq", "--version", r"jq-(\d+)\.(\d+)", (1, 6)),
    "sqlite3": Tool("sqlite", "--version", r"(\d+)\.(\d+)", (3, 30)),
    "rsync": Tool(
        "rsync",
        "--version",
        r"(?s)version (\d+)\.(\d+).*(?<!no )ACLs",  # which conda-forge's lacks
        (3, 2),
        debian=("rsync",),
        whole=True,
    ),
    "promtool": Tool(
        "promtool",
        "--version",
        r"promtool, version (\d+)\.(\d+)",
        (2, 34),
        debian=("promtool", "prometheus"),
    ),
    "prometheus": Tool(
        "prometheus",
        "--version",
        r"prometheus, version (\d+)\.(\d+)",
        (2, 34),
        debian=("prometheus",),  # conda-forge's does not tell its version
    ),
    "litestream": Tool("litestream", "version", r"(\d+)\.(\d+)\.(\d+)", (0, 5)),
    "redis-server": Tool("redis-server", "--version", r"v=(\d+)\.(\d+)", (7, 0)),
    "pg_amcheck": Tool("postgresql", "--version", r"PostgreSQL\) (\d+)", (14,)),
    "gitea": Tool("gitea", "--version", r"[Gg]itea version (\d+)\.(\d+)", (1, 22)),
    "mariadbd": Tool(
        "mariadb",
        "--version",
        r"Ver (\d+)\.(\d+)",
        (10, 11),
        debian=("mariadb-server-core", "mariadb-client-core"),
        whole=True,
    ),
    "mkfs.xfs": Tool("xfsprogs", "-V", r"version (\d+)", (5,), debian=("xfsprogs",), whole=True),
    "mkfs.ext4": Tool("e2fsprogs", "-V", r"mke2fs (\d+)\.(\d+)", (1, 44)),
    "helm": Tool("kubernetes-helm", "version", r'Version:"v(\d+)\.(\d+)', (3, 14)),
    # Later ones need a newer Node.
    "azurite-blob": Tool("azurite@3.35.0", "--version", r"(\d+)\.(\d+)", (3, 35), npm=True),
    "minio": Tool(
        "minio-server 2025.01.20.*",
        "--version",
        r"RELEASE\.(\d+)-(\d+)-(\d+)",
        oldest=(2025, 1, 20),  # The oldest whose conditional writes we have tried.
        broken=((2025, 9, 6),),  # It refuses every conditional create.
    ),
}
NODE = Tool("nodejs 22.*", "--version", r"v(\d+)", (20,))


def main(names):
    BIN.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(TOOLS, os.O_RDONLY), fcntl.LOCK_EX)  # Two makes may run at once.
    for name in names:
        link, tool = BIN / name, KNOWN[name]
        if is_fit(link, tool):
            continue
        link.unlink(missing_ok=True)
        found = shutil.which(name)
        if found and is_fit(found, tool):
            link.symlink_to(Path(found).absolute())
        else:
            link.symlink_to(os.path.relpath(install(name, tool), BIN))


def is_fit(program, tool):
    try:
        result = subprocess.run(
            [program, tool.version_argument], capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    match = re.search(tool.version_pattern, result.stdout + result.stderr)
    version = tuple(map(int, match.groups())) if match else ()
    return version >= tool.oldest and version not in tool.broken


def install(name, tool):
    source = "Debian" if tool.debian else "npm" if tool.npm else "conda-forge"
    print(f"Installing {name} from {source} into .tools", file=sys.stderr, flush=True)
    prefix, cache = TOOLS / name, TOOLS / "cache"
    for leftover in (prefix, cache):
        shutil.rmtree(leftover, ignore_errors=True)
    remedy = f"run make again, or put {name} {'.'.join(map(str, tool.oldest))} or later on PATH"
    try:
        if tool.whole:
            unpack_whole(tool.debian, prefix, cache)
        elif tool.debian:
            unpack(name, tool.debian, prefix, cache)
        elif tool.npm:
            install_from_npm(name, tool.package, prefix, cache)
        else:
            asyncio.run(fetch([tool.package], prefix, cache))
    except Exception as error:  # rattler's errors share no base class.
        sys.exit(f"Installing {name} failed: {error}; {remedy}")
    shutil.rmtree(cache, ignore_errors=True)
    program = prefix / "bin" / name
    if not is_fit(program, tool):
        sys.exit(f"The {name} from {source} does not run here; {remedy}")
    return program


def install_from_npm(name, package, prefix, cache):
    """Node comes from PATH, or else from conda-forge. A script in bin/ runs the program with it."""
    programs = prefix / "bin"
    if is_fit("node", NODE) and shutil.which("npm"):
        programs.mkdir(parents=True)
        (programs / "node").symlink_to(Path(shutil.which("node")).absolute())
    else:
        asyncio.run(fetch([NODE.package], prefix, cache))
    npm = ["npm", "install", "--prefix", prefix / "npm", "--cache", cache / "npm", package]
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    subprocess.run([*npm, "--ignore-scripts", *quiet], env=env, check=True, stdout=sys.stderr)
    (programs / name).write_text(
        '#!/bin/sh\nbin=$(dirname "$(readlink -f "$0")")\n'
        f'exec "$bin/node" "$bin/../npm/node_modules/.bin/{name}" "$@"\n'
    )
    (programs / name).chmod(0o755)


def own_apt(cache):
    """With package lists of its own, so that it needs no root and changes nothing."""
    (cache / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::lists={cache}", "-o", f"Dir::Cache={cache}"]
    subprocess.run([*apt, "update"], capture_output=True)  # one stale source must not stop us
    return apt


def unpack_whole(packages, prefix, cache):
    """Each program gets a script in bin/ that tells it where its libraries are."""
    apt, tree = own_apt(cache), prefix / "tree"
    plan = [*apt, "--simulate", "--no-install-recommends", "install", *packages]
    lacking = re.findall(r"^Inst (\S+)", subprocess.check_output(plan, text=True), re.MULTILINE)
    download = [*apt, "download", *{*packages, *lacking}]
    subprocess.run(download, cwd=cache, check=True, capture_output=True)
    (prefix / "bin").mkdir(parents=True)
    for package in cache.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, tree], check=True)
    libraries = ":".join(f"$tree/{path.relative_to(tree)}" for path in tree.glob("**/*-linux-gnu"))
    for program in (*tree.glob("*bin/*"), *tree.glob("usr/*bin/*")):
        script = prefix / "bin" / program.name
        script.write_text(
            '#!/bin/sh\ntree=$(dirname "$(readlink -f "$0")")/../tree\n'
            f'LD_LIBRARY_PATH="{libraries}" exec "$tree/{program.relative_to(tree)}" "$@"\n'
        )
        script.chmod(0o755)


def unpack(name, packages, prefix, cache):
    apt = own_apt(cache)
    for package in packages:
        if (
            subprocess.run([*apt, "download", package], cwd=cache, capture_output=True).returncode
            == 0
        ):
            subprocess.run(["dpkg", "-x", next(cache.glob("*.deb")), cache / "tree"], check=True)
            (prefix / "bin").mkdir(parents=True)
            shutil.move(cache / "tree/usr/bin" / name, prefix / "bin")
            return
    raise LookupError(f"apt has no {' or '.join(packages)}")


async def fetch(packages, prefix, cache):
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    main(sys.argv[1:])
