"""The callers of proxied requests: for the queue to name or to cut off, and for a holder to know its own."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web

from ...config.addresses import is_loopback
from ...core.effects import Refuse

ANNOUNCED_S = 60
LONGEST_NAME = 60
BROWSER_WORDS = {
    "mozilla",
    "applewebkit",
    "chrome",
    "safari",
    "gecko",
    "version",
    "mobile",
    "electron",
    "firefox",
    "edg",
}


def _program(request: web.BaseRequest) -> str:
    """Return what the client calls itself. It is a label, and proves nothing."""
    headers = request.headers
    if title := headers.get("X-Title"):
        return title
    if user := headers.get("X-OpenWebUI-User-Name"):
        return f"Open WebUI, for {unquote(user)}"
    products = re.findall(r"([^\s/()]+)/\S*", re.sub(r"\(.*?\)", "", headers.get("User-Agent", "")[:300]))
    if products[:1] != ["Mozilla"]:
        return " ".join(products[:2]) or headers.get("User-Agent") or "a program"
    desktop_app = next((product for product in products if product.lower() not in BROWSER_WORDS), None)
    return desktop_app or headers.get("Origin") or "a browser"


def _port(request: web.BaseRequest) -> int | None:
    peer = request.get_extra_info("peername")
    return int(peer[1]) if peer else None


class _Job(NamedTuple):
    request: web.BaseRequest
    end_early: Callable[[Refuse], None]


class Callers:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}  # while held or running
        self._announced: dict[tuple[str | None, int | None], float] = {}  # by address and port, until when

    def add(self, job_id: str, request: web.BaseRequest, end_early: Callable[[Refuse], None]) -> None:
        self._jobs[job_id] = _Job(request, end_early)

    def remove(self, job_id: str) -> None:
        del self._jobs[job_id]

    def cut(self, refusal: Refuse) -> bool:
        """End a request early, and return whether there was one."""
        job = self._jobs.get(refusal.id)
        if job:
            job.end_early(refusal)
        return job is not None

    def port_of(self, job_id: str) -> int | None:
        return _port(self._jobs[job_id].request) if job_id in self._jobs else None

    def name_of(self, job_id: str) -> str | None:
        if job_id not in self._jobs:
            return None
        request = self._jobs[job_id].request
        program = _program(request)[:LONGEST_NAME].encode(errors="replace").decode()
        return program if is_loopback(request.remote) else f"{program} at {request.remote}"

    def announce(self, address: str | None, port: int) -> None:
        now = time.monotonic()
        self._announced = {source: until for source, until in self._announced.items() if until > now}
        self._announced[address, port] = now + ANNOUNCED_S

    def is_announced(self, request: web.BaseRequest) -> bool:
        return bool(self._announced) and self._announced.get((request.remote, _port(request)), 0) > time.monotonic()

    def take_announcement(self, request: web.BaseRequest) -> bool:
        """Whether this request was announced. An announcement serves once."""
        return bool(self._announced) and self._announced.pop((request.remote, _port(request)), 0) > time.monotonic()
