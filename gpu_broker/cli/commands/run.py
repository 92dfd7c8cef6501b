"""vram-broker run"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from pathlib import Path

from ...client import BrokerError, Client, Json, Lease, new_id
from ...errors import UserError
from ...system import invocation
from ...system.terminal import plain
from ...system.windows_job import children_end_with_us
from ..summary import waiting_text

PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
RETRY_S = 5


def _say(text: str) -> None:
    print(f"vram-broker: {plain(text)}", file=sys.stderr, flush=True)


def _terminal_sends(number: int) -> bool:
    """Whether the program gets this signal from the terminal too. A second Ctrl-C would cut its clean-up short."""
    if sys.platform == "win32":
        return number != signal.SIGTERM
    if number in (signal.SIGINT, signal.SIGQUIT):
        for descriptor in range(3):
            with contextlib.suppress(OSError):
                return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _run(program: list[str], env: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []  # signals that came while the program was being started

    def pass_on(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not _terminal_sends(number):
            child.send_signal(number)

    for name in PASSED_ON:
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), pass_on)
    with children_end_with_us() as is_arranged:
        if sys.platform == "win32" and not is_arranged:
            _say("Windows would not tie the program to this process. If you end this one, end the program too.")
        child = subprocess.Popen(program, env=env)
        for number in early:
            child.send_signal(signal.SIGTERM if sys.platform == "win32" else number)
        status = child.wait()
    if sys.platform == "win32":
        return ctypes.c_int32(status).value  # a crash's status is too large for Python to exit with, unless signed
    return 128 - status if status < 0 else status


class _Holder:
    """Holds a lease for the program, and a new one whenever that is lost, as after a long suspension."""

    def __init__(self, name: str, arguments: Namespace) -> None:
        self._client = Client()
        self._name = name
        self._arguments = arguments
        self._changed = threading.Event()
        self._ended = threading.Event()
        self._said = ""
        self._process = f"run-{new_id()}"  # not this process, since the program may outlive it
        self.lease = self._acquire()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _on_wait(self, job: Json | None) -> None:
        if self._ended.is_set():
            raise InterruptedError
        if job and job.get("waiting_for", self._said) != self._said:
            self._said = job["waiting_for"]
            _say(waiting_text(job))

    def _acquire(self) -> Lease:
        lease = self._client.acquire(
            self._name,
            device=self._arguments.device,
            need_mib=self._arguments.need,
            priority=self._arguments.priority,
            wait_s=self._arguments.wait,
            estimate_s=self._arguments.estimate,
            on_wait=self._on_wait,
            on_change=self._changed.set,
            process=self._process,
        )
        for warning in lease.warnings:
            _say(warning)
        return lease

    def _watch(self) -> None:
        while self._changed.wait() and not self._ended.is_set():
            self._changed.clear()
            if self.lease.lost:
                _say("The lease has expired, so models may have been loaded beside the program. Asking again.")
            while self.lease.lost and not self._ended.is_set():
                try:
                    self.lease = self._acquire()
                    _say("The program has the GPU again.")
                except InterruptedError:
                    return
                except BrokerError as error:
                    _say(f"The program runs on, sharing the GPU. {error}")
                    self._ended.wait(RETRY_S)

    def release(self) -> None:
        self._ended.set()
        self._changed.set()
        self._watcher.join(RETRY_S)
        self.lease.release()


def main(arguments: Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        example = invocation.as_typed("run", "--need", "8G", "--", *invocation.python_to_type(), "train.py")
        raise UserError(f"name the program to run, like: {example}")
    found = shutil.which(program[0])
    if found is None:
        _say(f"{program[0]} was not found, or cannot be run.")
        return 127
    holder = _Holder(arguments.client or Path(program[0]).stem, arguments)
    try:
        return _run([found, *program[1:]], os.environ | {"VRAM_BROKER_LEASE": holder.lease.id})
    except OSError as error:
        _say(f"{program[0]} cannot be run: {error.strerror}.")
        return 126
    finally:
        holder.release()
