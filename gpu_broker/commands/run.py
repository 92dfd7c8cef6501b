"""vram-broker run"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from ..client import Client, Json
from ..errors import UserError
from ..summary import waiting_text

PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")


def _say(text: str) -> None:
    print(f"vram-broker: {text}", file=sys.stderr, flush=True)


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
    child = subprocess.Popen(program, env=env)
    for number in early:
        child.send_signal(signal.SIGTERM if sys.platform == "win32" else number)
    status = child.wait()
    return 128 - status if status < 0 else status


def main(arguments: Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise UserError("name the program to run, like: vram-broker run --need 8G -- python train.py")
    found = shutil.which(program[0])
    if found is None:
        _say(f"{program[0]} was not found, or cannot be run.")
        return 127
    said = ""

    def on_wait(job: Json | None) -> None:
        nonlocal said
        if job and job.get("waiting_for", said) != said:
            said = job["waiting_for"]
            _say(waiting_text(job))

    terms = {"device": arguments.device, "need_mib": arguments.need, "priority": arguments.priority}
    terms |= {"wait_s": arguments.wait, "estimate_s": arguments.estimate, "on_wait": on_wait}
    with Client().lease(arguments.client or Path(program[0]).stem, **terms) as lease:
        for warning in lease.warnings:
            _say(warning)
        try:
            return _run([found, *program[1:]], os.environ | {"VRAM_BROKER_LEASE": lease.id})
        except OSError as error:
            _say(f"{program[0]} cannot be run: {error.strerror}.")
            return 126
