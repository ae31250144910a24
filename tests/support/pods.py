"""Real ridealong processes, each pod with a disk of its own, sharing one bucket."""

import fcntl
import itertools
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

from tests.support import trees, warm
from tests.support.waiting import PATIENCE_S, until

RIDEALONG = [sys.executable, "-m", "ridealong"]
NAME = "team/app-0"
PASSWORD = "correct horse"
_NO_CLUSTER = {"KUBECONFIG": "/nonexistent"}  # or `names` would ask the developer's own


def as_user(uid):
    """With no capabilities, and the test's files as its own. Needs no root."""
    return ["unshare", f"--map-user={uid}", f"--map-group={uid}"]


def in_own_mounts(script):
    """Run a shell script that may mount things, then the command. Needs no root."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


class Process:
    def __init__(self, command, env, stem):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = warm.popen(command, env, stem.parent, out, err)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def log(self):
        """Parsing it also shows that there is no traceback."""
        return [json.loads(line) for line in self.stderr.split("\n")[:-1]]

    def said(self, text):
        return any(text in line["message"] for line in self.log)

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, code=0):
        assert self.popen.wait(PATIENCE_S) == code, self.stderr
        return self

    def fails(self, error, *mentions):
        self.wait(error.exit_code)
        [line] = [line for line in self.log if line["level"] == "error"]
        assert line["exit_code"] == error.exit_code
        assert "\n" not in line["message"]
        for mention in mentions:
            assert mention in line["message"]
        return self

    def terminate(self):
        self.signal(signal.SIGTERM)
        return self

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def get(self, path):
        def address():
            assert self.popen.poll() is None, self.stderr
            return next((line["listen"] for line in self.log if "listen" in line), None)

        try:
            with urllib.request.urlopen(f"http://{until(address)}{path}", timeout=30) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def status(self):
        return json.loads(self.get("/status")[1])

    def until_ready(self):
        until(lambda: self.get("/readyz")[0] == 200, "readiness")
        return self

    def until_state(self, state):
        return until(lambda: (s := self.status())["state"] == state and s, f"state {state}")

    def until_condition(self, kind):
        def found():
            return next((c for c in self.status()["conditions"] if c["type"] == kind), None)

        return until(found, f"condition {kind}")

    def until_commit_after(self, status):
        until(lambda: self.status()["commit"] != status["commit"], "a new commit")
        return self.until_state("saved")


class Pod:
    def __init__(self, site, name, settings):
        self._site = site
        self.home = site.folder / name
        self.data, self.state = self.home / "data", self.home / "state"
        self.data.mkdir(parents=True)
        own = {"owner": name, "volumes": self.data, "state_dir": self.state}
        self.settings = site.settings | own | settings
        self.env = dict(site.env)
        self.wrapper = []
        self._count = itertools.count()

    def environment(self, **settings):
        chosen = self.settings | settings
        ours = {f"RIDEALONG_{k.upper()}": str(v) for k, v in chosen.items() if v is not None}
        return os.environ | _NO_CLUSTER | self.env | ours

    def start(self, *arguments, **settings):
        command = [*self.wrapper, *self._site.program, *map(str, arguments)]
        stem = self.home / f"{next(self._count)}-{arguments[0]}"
        process = Process(command, self.environment(**settings), stem)
        self._site.processes.append(process)
        return process

    def run(self, *arguments, **settings):
        return self.start(*arguments, **settings).wait()

    def json(self, *arguments, **settings):
        return json.loads(self.run(*arguments, "--json", **settings).stdout)

    def sidecar(self, **settings):
        return self.start("sidecar", **settings).until_ready()

    def up(self):
        self.run("restore")
        return self.sidecar()

    def cycle(self, **settings):
        """Restore, save and release."""
        return self.run("run", "true", **settings)

    def snapshots(self, kind=None):
        return [s for s in self.json("snapshots")["snapshots"] if kind in (None, s["kind"])]

    def export(self, *arguments):
        folder = self.home / f"export-{next(self._count)}"
        self.run("export", folder, *arguments)
        return folder

    def write(self, files):
        trees.write(self.data, files)
        return self

    def texts(self):
        return trees.texts(self.data)

    def edit_record(self, **changes):
        file = self.state / "state.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))


class Site:
    """`server` is None for a file:// store."""

    def __init__(self, folder, server, scheme):
        self.folder, self.server, self.scheme = folder, server, scheme
        self.env = dict(server.env) if server else {}
        self.bucket = server.new_bucket() if server else folder / "bucket"
        if not server:
            (self.bucket / "pre").mkdir(parents=True)
        self.settings = {
            "store": f"{scheme}://{self.bucket}/pre",
            "name": NAME,
            "password": PASSWORD,
            "window": "1h",  # nothing is saved unasked, unless a test sets it
            "lease_ttl": "1h",  # and no takeover comes from expiry
            "listen": "127.0.0.1:0",
            "gc_schedule": "off",  # the clock must not decide what a test sees
            "verify_schedule": "off",
        }
        self.processes = []
        self.program = RIDEALONG

    def pod(self, owner, **settings):
        return Pod(self, owner, settings)

    def patch(self, code):
        """Have each process from now on run this first, to stage what cannot be had otherwise."""
        program = self.folder / "patched.py"
        run = f"runpy.run_path({self.program[-1]!r}, run_name='__main__')"
        program.write_text(f"{code}\nimport runpy; {run}")
        self.program = [*self.program[:-1], str(program)]

    def seed(self, files, **settings):
        """A released history whose newest commit holds `files`."""
        pod = self.pod("seed", **settings).write(files)
        pod.cycle()
        return pod

    def close(self):
        for process in self.processes:
            process.kill()

    @contextmanager
    def between_swaps(self):
        """A process stopped inside a file:// swap would hold its lock against everyone."""
        with (self.bucket / "pre" / NAME / ".ridealong-lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def objects(self, part=""):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [o["Key"] for page in pages for o in page.get("Contents", ()) if part in o["Key"]]

    def read(self, key):
        return self.server.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def put(self, key, data):
        self.server.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def delete(self, key):
        self.server.client.delete_object(Bucket=self.bucket, Key=key)

    head_key = f"pre/{NAME}/head.json"

    def head(self):
        return json.loads(self.read(self.head_key))

    def restic(self, history, *arguments, env=None, name=NAME):
        """Stock restic, straight at the bucket."""
        path = f"pre/{name}/history-{history}/restic"
        repository = {
            "file": f"{self.bucket}/{path}",
            "s3": f"s3:{self.env.get('AWS_ENDPOINT_URL')}/{self.bucket}/{path}",
        }[self.scheme]
        lock = [] if arguments[0] in ("forget", "prune") else ["--no-lock"]
        done = subprocess.run(
            ["restic", "--repo", repository, *lock, "--no-cache", *map(str, arguments)],
            env=os.environ | self.env | (env or {"RESTIC_PASSWORD": PASSWORD}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
