"""vram-broker evict, grant, revoke, restart and stop"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from argparse import Namespace

from ...client import Client, Json, Unreachable
from ...errors import UserError
from ...system.closed_ports import is_closed
from ...system.terminal import plain
from ..summary import eviction_text

STOP_S = 10
EVICT_S = 300


def _evict(client: Client, arguments: Namespace) -> tuple[Json, str]:
    outcome = client.wait_for("/v1/evict", {"device": arguments.device, "wait_s": EVICT_S}, None)
    for warning in outcome["warnings"]:
        print(f"vram-broker: {plain(warning)}", file=sys.stderr)
    return {"evicted": outcome["evicted"]}, plain(eviction_text(outcome))


def _prefer(client: Client, arguments: Namespace) -> tuple[Json, str]:
    (client.grant if arguments.command == "grant" else client.revoke)(arguments.name)
    status = client.status()
    text = f"{status['preferred']} is preferred." if status["preferred"] else "Nobody is preferred."
    servers = [server["name"] for server in status["servers"]]
    if arguments.command == "grant" and status["preferred"] not in (*servers, "comfyui"):
        text += (
            f" No server has that name ({', '.join(servers) or 'none is known'}), so it is taken for another program's."
        )
    return {key: status[key] for key in ("preferred", "grants")}, text


def _stop(client: Client, arguments: Namespace) -> tuple[Json, str]:
    client.call("POST", "/v1/stop?now=1" if arguments.now else "/v1/stop")
    deadline = time.monotonic() + STOP_S
    while True:
        try:
            if not client.status()["stopping"]:
                return {"stopped": True}, "The broker has stopped, and another has taken its place."
            text = "The broker is finishing its chats, and stops after them."
        except Unreachable:
            if is_closed(client.url):
                return {"stopped": True}, "The broker has stopped."
            text = "The broker no longer answers, but its port is still open. If it stays so, end its process."
        if time.monotonic() >= deadline:
            return {"stopped": False}, text
        time.sleep(0.05)


def _restart(client: Client, _: Namespace) -> tuple[Json, str]:
    asked_at = time.time()
    status = client.status()
    started_at = status["started_at"]
    client.call("POST", "/v1/restart")
    deadline = time.monotonic() + STOP_S
    while time.monotonic() < deadline:
        time.sleep(0.1)
        with contextlib.suppress(Unreachable):
            status = client.status()
        if status["started_at"] != started_at:
            return {"restarted": True}, f"Broker {status['version']} has taken over."
        if failed := [it["text"] for it in status["notices"] if it["type"] == "restart" and it["time"] >= asked_at]:
            raise UserError(failed[-1])
    return {"restarted": False}, "The broker is busy. It restarts at the next quiet moment."


def main(arguments: Namespace) -> int:
    actions = {"evict": _evict, "grant": _prefer, "revoke": _prefer, "restart": _restart, "stop": _stop}
    result, text = actions[arguments.command](Client(), arguments)
    print(json.dumps(result) if arguments.json else text)
    return 0
