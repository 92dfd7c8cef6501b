"""Checks of how chats reach the proxy: OLLAMA_HOST, a port taken over from Ollama, and the start at login."""

from __future__ import annotations

import asyncio
import contextlib
import sys

import aiohttp

from ...config.addresses import base_url, endpoint, is_local, listen_url
from ...config.config_file import config_path
from ...config.environment import variable
from ...config.schema import Config
from ...servers.discovery import is_proxy
from ...servers.kinds import KINDS
from ...system import invocation, login
from ...system.shells import command_line
from .doctor import Finding

RESERVED_BY_THE_APP = 11435
UNSET_IT = "Remove OLLAMA_HOST from your environment variables. The ollama command works without it."
MOVING_BACK = {
    "win32": 'run "setx OLLAMA_HOST 127.0.0.1:11434", and start it again',
    "darwin": 'run "launchctl unsetenv OLLAMA_HOST", and start it again',
    "linux": 'and start it without OLLAMA_HOST; for its service, remove that line with "sudo systemctl edit ollama"',
}


def ways_back(config: Config) -> list[str]:
    """Say how to move back each server whose usual port has been given to the proxy."""
    ways = []
    for name, server in (config.servers or {}).items():
        if server.listen and server.listen[1] in KINDS[server.kind].ports:
            how = f"and start it on port {server.listen[1]} again"
            if server.kind == "ollama":
                how = MOVING_BACK.get(sys.platform, MOVING_BACK["linux"])
            ways.append(
                f"{name} has been moved off port {server.listen[1]}, so chats there work only while VRAM Broker runs. "
                f"To move it back, delete url and listen under [servers.{name}] in {config_path()}. Quit {name}, {how}."
            )
    return ways


async def _ollama_host(config: Config, http: aiohttp.ClientSession) -> list[Finding]:
    """Ollama's server reads the variable too, and on Windows any `ollama` command may start that server."""
    value = variable("OLLAMA_HOST")
    if not value:
        return []
    try:
        url = base_url(value, KINDS["ollama"].port)
    except ValueError as error:
        return [Finding("ollama", "warning", f"OLLAMA_HOST is wrong: {error}.", "Correct it, or remove it.")]
    own = [endpoint(listen_url(address)) for address in config.addresses()]
    if endpoint(url) in own or (is_local(url) and await is_proxy(http, url)):
        text = f"OLLAMA_HOST names VRAM Broker's address. The next Ollama to start will take port {endpoint(url)[1]}."
        return [Finding("ollama", "warning", text, UNSET_IT)]
    return []


async def _is_ollama_itself(http: aiohttp.ClientSession, url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
        async with http.get(url, timeout=aiohttp.ClientTimeout(1), allow_redirects=False) as reply:
            return await reply.content.read(100) == b"Ollama is running" and not await is_proxy(http, url)
    return False


async def _ports(config: Config, http: aiohttp.ClientSession) -> list[Finding]:
    findings = []
    if await _is_ollama_itself(http, listen_url(config.listen)):
        text = f"Ollama has taken VRAM Broker's port, {config.listen[1]}."
        findings.append(Finding("ollama", "error", text, f"{UNSET_IT} Then restart Ollama."))
    for name, server in (config.servers or {}).items():
        if server.kind != "ollama" or not server.listen:
            continue
        if endpoint(server.url)[1] == RESERVED_BY_THE_APP:
            text = f"[servers.{name}] has Ollama on port {RESERVED_BY_THE_APP}, which its desktop app reserves."
            findings.append(Finding("ollama", "warning", text, "With the app, use 11436, here and in its OLLAMA_HOST."))
        if await _is_ollama_itself(http, listen_url(server.listen)):
            text = f"Ollama itself answers on port {server.listen[1]}, which [servers.{name}] gives to VRAM Broker."
            host = server.url.partition("://")[2]
            cure = (
                'In the desktop app, turn off "Expose Ollama to the network", which puts it back on 11434. Then '
                f"restart Ollama with OLLAMA_HOST set to {host}, which this does"
            )
            if sys.platform == "win32":
                cure = f"{cure} for its next start:"
                line = command_line(["setx", "OLLAMA_HOST", host])
            else:
                cure = f"{cure} in a terminal:"
                line = command_line(["ollama", "serve"], {"OLLAMA_HOST": host})
            findings.append(Finding("ollama", "error", text, cure, line))
    return findings


def _login(*, is_relied_on: bool) -> list[Finding]:
    if login.for_this_system().is_installed():
        return [Finding("service", "ok", "VRAM Broker starts at login.")]
    if not is_relied_on:
        return []
    text = "Chats go through VRAM Broker, but it does not start at login. After a reboot they fail until it runs."
    return [Finding("service", "warning", text, "Run:", invocation.as_typed("service", "install"))]


async def examine(config: Config, http: aiohttp.ClientSession, *, is_relied_on: bool) -> list[Finding]:
    moved = [Finding("port", "ok", way) for way in ways_back(config)]
    return [*await _ollama_host(config, http), *await _ports(config, http), *moved, *_login(is_relied_on=is_relied_on)]
