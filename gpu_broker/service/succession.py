"""One broker following another on the same ports, which stay open or close for a moment at most.

Where there is `exec`, a broker runs its own files again and keeps its sockets. Otherwise the next one gets ready
first, asks the last to stop, and takes the ports the moment that they are free.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

from ..config.addresses import listen_url
from ..config.schema import Config
from ..system import invocation
from ..system.ports import Address, PortTaken, bind
from ..system.processes import start_detached

SOCKETS = "VRAM_BROKER_SOCKETS"
TRY_S = 0.005
ASK_S = 1.0
GONE_S = 3.0
CHECK_S = 60

Sockets = dict[Address, socket.socket]


@dataclass(frozen=True, kw_only=True)
class Start:
    """How this broker was started."""

    autostarted: bool = False
    at_login: bool = False
    replaces: int | None = None  # a process id

    def command(self, *more: str) -> list[str]:
        flags = {"--autostarted": self.autostarted, "--at-login": self.at_login}
        return [*invocation.arguments(), "serve", *filter(flags.get, flags), *more]


def _bind_all(config: Config, path: Path, inherited: Sockets) -> Sockets:
    with contextlib.ExitStack() as undo:
        missing = [address for address in config.addresses() if address not in inherited]
        sockets = {address: undo.enter_context(bind(address, path)) for address in missing}
        undo.pop_all()
    return inherited | sockets


async def _is_leaving(http: aiohttp.ClientSession, config: Config, token: str | None, start: Start) -> bool:
    """Whether a broker has the port and will give it up, which it is asked to if this one is to replace it."""
    url = listen_url(config.listen)
    terms: dict[str, Any] = {
        "headers": {"Authorization": f"Bearer {token}"} if token else {},
        "timeout": aiohttp.ClientTimeout(ASK_S),
        "allow_redirects": False,
    }
    with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError, LookupError, TypeError):
        async with http.get(f"{url}/v1/status", **terms) as reply:
            status = await reply.json()
        if status["pid"] == start.replaces or (start.at_login and status["autostarted"]) or status["stopping"]:
            async with http.post(f"{url}/v1/stop?successor=1", **terms) as reply:
                return reply.ok
    return False


async def take_ports(
    http: aiohttp.ClientSession, config: Config, path: Path, token: str | None, start: Start
) -> Sockets:
    """This comes before the journal is read, so it also keeps a second broker out."""
    handed_on = json.loads(os.environ.pop(SOCKETS, "[]"))
    inherited = {(host, port): socket.socket(fileno=number) for host, port, number in handed_on}
    for one in inherited.values():
        one.set_inheritable(False)
    deadline = ask_at = 0.0
    while True:
        try:
            return _bind_all(config, path, inherited)
        except PortTaken:
            if not inherited and time.monotonic() >= ask_at:
                if await _is_leaving(http, config, token, start):
                    deadline = time.monotonic() + GONE_S
                ask_at = time.monotonic() + ASK_S
            elif time.monotonic() >= deadline:
                raise
        await asyncio.sleep(TRY_S)


def obstacle_to_restart(start: Start) -> str:
    """Return why the files, as they are now, would not give a broker."""
    try:
        with tempfile.TemporaryFile() as output:
            status = start_detached(start.command("--check"), log=output).wait(CHECK_S)
            output.seek(0)
            said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (said.removeprefix("vram-broker: ") or f"It ended with status {status}.") if status else ""


def start_successor(start: Start) -> None:
    start_detached(start.command("--replace", str(os.getpid())), log=sys.__stderr__)


def run_again(start: Start, sockets: Mapping[Address, socket.socket]) -> NoReturn:
    for one in sockets.values():
        one.set_inheritable(True)
    handed_on = json.dumps([[*address, one.fileno()] for address, one in sockets.items()])
    os.execve(sys.executable, start.command(), os.environ | {SOCKETS: handed_on})
