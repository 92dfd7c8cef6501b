"""vram-broker status"""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence

from ...client import Client, Json
from ...config.units import format_mib, format_seconds
from ...system.terminal import plain
from ..summary import headline, worded

SHOWN_WAITERS = 15
BAR = 20
MARKS = {"loading": "loading", "spilled": "partly on the CPU", "kept": "kept loaded"}


def address_text(server: Json) -> str:
    return f"For chats with {server['name']} that wait for a render, give your chat program {server['proxy']}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(heads), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(heads))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells) if rows else ""


def _device(device: Json) -> list[object]:
    total = device["total_mib"]
    free = device["free_mib"]
    used = "unknown"
    if total and free is not None:
        bar = ("#" * round(BAR * (total - free) / total)).ljust(BAR, ".")
        used = f"[{bar}] {format_mib(total - free)} of {format_mib(total)}"
    return [device["name"], used, device["level"], device["holder"] or "-", device["id"]]


def _server(server: Json) -> list[object]:
    models = [
        " ".join([model["name"], *(f"({words})" for mark, words in MARKS.items() if model[mark])])
        for model in server["models"]
    ]
    state = "up" if server["reachable"] else "trouble" if server["problem"] else "stopped"
    return [server["name"], state, ", ".join(models) or "-", server["proxy"]]


def _waiter(job: Json) -> list[object]:
    wait = "?" if job["eta_s"] is None else format_seconds(job["eta_s"])
    return [job["place"], job["party"], job.get("model") or job["kind"], job["priority"], wait, job["waiting_for"]]


def _callers(queue: Sequence[Json]) -> list[list[object]]:
    names = dict.fromkeys(job["caller"] for job in queue if job.get("caller"))
    return [[name, ", ".join(str(job["place"]) for job in queue if job.get("caller") == name)] for name in names]


def render(status: Json) -> str:
    queue = status["queue"]
    source = "a grant" if status["grants"] else f"the schedule, {status['window']}"
    owed = [[debt["model"], debt["server"], debt["waiting_for"] or "its load to finish"] for debt in status["owed"]]
    problems = [status["journal_problem"], *(server["problem"] for server in status["servers"])]
    problems += [
        f"{worded(left['client'])} still holds {format_mib(left['mib'])} of {device['name']}."
        for device in status["devices"]
        for left in device["leftovers"]
    ]
    problems += [f"{it['text']} To allow it: {it['line']}" for it in status["refused"]]
    if status["config_problem"]:
        problems.append(f"The last good config stays in force. {status['config_problem']}")
    parts = [
        plain(headline(status)),
        _table(("MEMORY", "IN USE", "LEVEL", "HELD BY", "ID"), list(map(_device, status["devices"]))),
        _table(("SERVER", "STATE", "MODELS", "ADDRESS FOR CHATS"), list(map(_server, status["servers"]))),
        _table(("#", "WAITING", "FOR", "PRIORITY", "ABOUT", "WAITS FOR"), list(map(_waiter, queue[:SHOWN_WAITERS]))),
        _table(("CALLER", "PLACES"), _callers(queue[:SHOWN_WAITERS])),
        f"... and {len(queue) - SHOWN_WAITERS} more" if len(queue) > SHOWN_WAITERS else "",
        _table(("COMES BACK", "SERVER", "WAITS FOR"), owed),
        f"{status['preferred']} is preferred, by {source}." if status["preferred"] else "",
        "\n".join(map(plain, filter(None, problems))),
    ]
    return "\n\n".join(filter(None, parts))


def main(arguments: Namespace) -> int:
    status = Client().status()
    print(json.dumps(status, indent=2) if arguments.json else render(status))
    return 0
