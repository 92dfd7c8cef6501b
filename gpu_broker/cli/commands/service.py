"""vram-broker service install, uninstall and status"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable

from ...client import BrokerError, Client, Json
from ...config.addresses import listen_url
from ...config.config_file import config_path, last_good_config, load_config, log_path, token, token_in_file, token_path
from ...config.environment import variable
from ...config.schema import Config
from ...errors import UserError
from ...system import invocation, login
from ...system.closed_ports import is_closed
from ...system.ports import check_exposure
from ..advice.proxy_checks import ways_back

START_S = 20
STOP_S = 10
PASSED_ON = ("PATH", "OLLAMA_HOST", "XDG_CONFIG_HOME", "XDG_STATE_HOME")


def _status(config: Config) -> Json:
    with contextlib.suppress(BrokerError):
        return Client(listen_url(config.listen)).status()
    return {}


def _wait(config: Config, seconds: float, is_done: Callable[[Json], object]) -> Json:
    deadline = time.monotonic() + seconds
    while not is_done(status := _status(config)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return status


def _new_error(config: Config, known_bytes: int) -> str:
    with contextlib.suppress(OSError):
        return log_path(config).read_bytes()[known_bytes:].decode(errors="replace").partition(" ERROR ")[2].strip()
    return ""


def is_installed() -> bool:
    return login.for_this_system().is_installed()


def install() -> list[str]:
    """Make the broker start at login, and start it. Return the outcome in sentences, or raise UserError."""
    entry = login.for_this_system()
    config = load_config()
    path = config_path()
    if token() != token_in_file():
        raise UserError(f"At login there is no VRAM_BROKER_TOKEN from this terminal. Put the token in {token_path()}.")
    check_exposure(config, token(), path)
    named = ["--config", str(path)] if variable("VRAM_BROKER_CONFIG") else []
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    before = _status(config)
    if before and not (before["autostarted"] or before.get("at_login") or entry.is_installed()):
        cure = f"Stop it first, in the VRAM tab or with: {invocation.as_typed('stop')}"
        raise UserError(f"The background program was started by hand. {cure}")
    logged = log_path(config).stat().st_size if log_path(config).is_file() else 0
    notes = entry.install([*invocation.arguments(), *named, "serve", "--at-login"], environment)
    lines = [f"VRAM Broker's background program now starts at login, from {entry.place}.", *notes]
    if variables := [it.api_key_env for it in (config.servers or {}).values() if it.api_key_env]:
        where = {"linux": f"in {path.with_name('environment')}", "win32": 'with: setx NAME "key"'}.get(
            sys.platform, "with launchctl"
        )
        lines.append(f"It does not get this terminal's variables. Set {', '.join(variables)} {where}.")

    def is_running(status: Json) -> bool:
        return bool(status.get("at_login") and not status["stopping"])

    status = _wait(config, START_S, lambda status: is_running(status) or _new_error(config, logged))
    if is_running(status):
        return [*lines, f"It is running at {listen_url(config.listen)}."]
    if status.get("stopping"):
        return [*lines, "It takes over once the chats that are under way have ended."]
    why = _new_error(config, logged) or f"It did not answer within {START_S} s. Its log is {log_path(config)}."
    raise UserError("\n".join([*lines, f"But it is not running. {why}"]))


def uninstall() -> list[str]:
    """Undo `install`, and stop the broker that it started. Return the outcome in sentences, or raise UserError."""
    entry = login.for_this_system()
    if not entry.is_installed():
        return ["VRAM Broker was not set to start at login."]
    config = last_good_config()
    before = _status(config)
    try:
        entry.uninstall()
    except OSError as error:
        raise UserError(f"{entry.place} cannot be removed: {error.strerror}.") from None
    afterwards = [
        f"Chats at {server['proxy']} fail while it is not running. {server['name']} itself is at {server['url']}."
        for server in before.get("servers", ())
        if server["has_had_chats"]
    ]
    afterwards += ways_back(config)
    if not before.get("at_login"):
        return ["VRAM Broker no longer starts at login.", *afterwards]
    with contextlib.suppress(BrokerError):
        if _status(config).get("at_login"):
            Client(listen_url(config.listen)).stop()

    def has_gone(status: Json) -> bool:
        return not status.get("at_login") if status else is_closed(listen_url(config.listen))

    outcome = "has stopped" if has_gone(_wait(config, STOP_S, has_gone)) else "stops after its chats"
    return [f"VRAM Broker no longer starts at login, and {outcome}.", *afterwards]


def _describe() -> list[str]:
    entry = login.for_this_system()
    config = last_good_config()
    installed = entry.is_installed()
    status = _status(config)
    absent = "No broker is running." if status or is_closed(listen_url(config.listen)) else "No broker answers."
    how = "at login" if status.get("at_login") else "by ComfyUI" if status.get("autostarted") else "by hand"
    return [
        f"VRAM Broker starts at login, from {entry.place}." if installed else "VRAM Broker does not start at login.",
        f"Broker {status['version']} is running, started {how}." if status else absent,
        *([f"Its log is {log_path(config)}."] if installed else []),
    ]


def main(arguments: Namespace) -> int:
    entry = login.for_this_system()
    lines = {"install": install, "uninstall": uninstall, "status": _describe}[arguments.action]()
    if arguments.json:
        running = bool(_status(last_good_config()).get("at_login"))
        print(json.dumps({"installed": entry.is_installed(), "running": running, "place": entry.place}))
    else:
        print("\n".join(lines))
    return 0
