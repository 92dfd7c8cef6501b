"""A broker that is forked from a process which has imported it, since importing is three quarters of its start.

One with a command or an interpreter's settings of its own is started in the usual way, as all are on Windows.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys

from rig.running import Broker

READ_AT_THE_START = ("PYTHON", "LANG", "LC_", "SSL_", "TZ")
PRELOADED = ["gpu_broker.cli.commands.serve", "pynvml", "pytest", "rig.running"]


def _serve(env, folder, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if drivers := env.get("LD_LIBRARY_PATH"):  # it is too late for the variable to count
        ctypes.CDLL(f"{drivers}/libnvidia-ml.so.1")
    sys.argv[1:] = ["serve"]
    sys.exit(sys.modules["gpu_broker.cli"].main())


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("the broker", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _settings(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_THE_START)}


class ForkedBroker(Broker):
    may_fork = sys.platform == "linux"  # turn it off where the process must be known by its command line

    def __init__(self, folder, config):
        super().__init__(folder, config)
        self._usual = self.command, _settings(self.env)

    def spawn(self):
        if not self.may_fork or (self.command, _settings(self.env)) != self._usual:
            return super().spawn()
        return _Forked(self.env, self.folder, self.log)
