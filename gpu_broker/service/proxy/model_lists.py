"""The last good lists of a server that steps aside whole. Chat clients forget a model whose list fails even once.

The broker asks for them itself, since no client may have before the eviction, and keeps them in the state folder.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from ...core.facts import Resident
from ...servers.base import Adapter, ServerError
from ...system.files import write_whole
from ..feed import log

ROUTES = ("/v1/models", "/models", "/api/tags", "/api/version", "/api/v1/models", "/api/v1/model", "/props")
LONGEST_BYTES = 1 << 20
ASK_S = 1


async def _ask(adapter: Adapter, route: str) -> dict[str, Any] | None:
    with contextlib.suppress(ServerError, ValueError, RecursionError):
        try:
            data = await adapter.fetch_without_key(route)
            needs_key = False
        except ServerError as error:
            if error.status not in (401, 403):
                raise
            data = await adapter.fetch("GET", route)
            needs_key = True
        return {"answer": json.loads(data), "needs_key": needs_key} if len(data) <= LONGEST_BYTES else None
    return None


class ModelLists:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lists: dict[str, dict[str, Any]] | None = None  # by server and route
        self._current: set[str] = set()  # the servers that have been asked since they last came up

    def _all(self) -> dict[str, dict[str, Any]]:
        if self._lists is None:
            self._lists = {}
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._lists = dict(json.loads((self.folder / "lists.json").read_bytes()))
        return self._lists

    def expire(self) -> None:
        self._current.clear()

    def are_due(self, adapter: Adapter, residents: Sequence[Resident]) -> bool:
        """Whether the server has come up since this was last asked."""
        was_current = adapter.name in self._current
        self._current.discard(adapter.name)
        if adapter.steps_aside_whole and any(not resident.loading for resident in residents):
            self._current.add(adapter.name)
        return adapter.name in self._current and not was_current

    async def refresh(self, adapter: Adapter) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._refresh(adapter), ASK_S)

    async def _refresh(self, adapter: Adapter) -> None:
        answers = await asyncio.gather(*(_ask(adapter, route) for route in ROUTES))
        lists = {route: answer for route, answer in zip(ROUTES, answers, strict=True) if answer}
        if not lists or lists == self._all().get(adapter.name) or await adapter.is_away():
            return
        self._all()[adapter.name] = lists
        try:
            write_whole(self.folder / "lists.json", json.dumps(self._all()))
        except OSError as error:
            log.warning("The list of %s will not outlast this broker: %s.", adapter.name, error.strerror)

    async def last_good(self, request: web.BaseRequest, adapter: Adapter, route: str, *, showed_token: bool) -> Any:
        """Return the last good answer if the server is away, to a caller whom the server would have given it."""
        kept = self._all().get(adapter.name, {}).get(route)
        if not kept:
            return None
        key = adapter.config.api_key()
        shown = (request.headers.get("Authorization"), f"Bearer {request.headers.get('X-Api-Key')}")
        may_see = showed_token or not kept["needs_key"] or (key and f"Bearer {key}" in shown)
        return kept["answer"] if may_see and await adapter.is_away() else None
