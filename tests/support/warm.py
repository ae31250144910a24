"""Start ridealong as a fork of a process that has done its imports, which are most of its time.

It is still a process of its own, with real signals and a real exit code.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from tests.support import quick

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.warm_imports"])
# Starting one process reads the exit codes of the others, and each can be read only once.
_LOCK = threading.Lock()


def popen(command, env, cwd, stdout, stderr):
    """Only the plain `quick` program is forked. A wrapper or a patch needs a fresh interpreter."""
    if command[: len(quick.PROGRAM)] == quick.PROGRAM:
        return _Fork(command[len(quick.PROGRAM) :], env, cwd, stdout.name, stderr.name)
    return subprocess.Popen(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
    )


class _Fork:
    """The part of Popen that tests use."""

    def __init__(self, arguments, env, cwd, *outputs):
        self.args = arguments
        env = {name: os.fsdecode(value) for name, value in env.items()}
        self._process = _CONTEXT.Process(target=_become, args=(arguments, env, cwd, outputs))
        with _LOCK:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _LOCK:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(arguments, env, cwd, outputs):
    for target, path in enumerate([os.devnull, *outputs]):
        with open(path, "ab" if target else "rb") as file:
            os.dup2(file.fileno(), target)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = [quick.__file__, *arguments]
    try:
        quick.main()
    finally:  # as an interpreter ends, which multiprocessing does only in part
        threading._shutdown()
        atexit._run_exitfuncs()
