"""Keeping the client of a held request alive, with bytes that no client takes for part of the answer.

Clients and reverse proxies give up on a silent connection after one to five minutes, and agents count only events.
So server-sent events get their protocol's empty event, or a comment where it has none. JSON and NDJSON get a space
with no newline: a newline, an empty chunk and HTTP 102 each break some client.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web

from ...servers.base import Call
from .fields import is_streamed

JSON = "application/json"
NDJSON = "application/x-ndjson"
EVENTS = "text/event-stream"
BEAT_S = 5.0
OWN_HEADERS = ("X-Priority", "X-Lease-Id", "X-Restore", "X-Job-Id")
JSON_ROUTE = re.compile(r"/(chat|generate|completions?|responses|messages|infill|embed|embeddings?|rerank|reranking)$")


class Beat(NamedTuple):
    form: str  # the content type that the answer will have
    data: bytes


def _empty_event(headers: Mapping[str, str], call: Call) -> str:
    # The stream helpers of OpenAI's libraries build their result on the first event. Python's has no header of its own.
    is_python_sdk = headers.get("X-Stainless-Lang") == "python"
    may_be_a_helper = is_python_sdk or "X-Stainless-Helper-Method" in headers
    if call.path.endswith("/messages"):
        return 'event: ping\ndata: {"type": "ping"}\n\n'
    if call.path.endswith("/responses") and not may_be_a_helper:
        return 'event: keepalive\ndata: {"type": "keepalive", "sequence_number": 0}\n\n'
    if call.path.endswith("/chat/completions"):
        kind = "" if is_python_sdk else "chat.completion.chunk"  # its helper passes over a chunk of no kind
        piece: dict[str, object] = {"delta": {"role": "assistant", "content": ""}}
    elif call.path.endswith("/v1/completions"):
        kind = "text_completion"
        piece = {"text": ""}
    else:
        return ": waiting for the GPU\n"
    choices = [{"index": 0, **piece, "finish_reason": None}]
    chunk = {"id": "", "object": kind, "created": int(time.time()), "model": call.model, "choices": choices}
    return f"data: {json.dumps(chunk)}\n\n"


def beat_for(request: web.BaseRequest, call: Call) -> Beat | None:
    """Return None if this request is to get no heartbeat."""
    knows_the_broker = any(name in request.headers for name in OWN_HEADERS)
    if knows_the_broker or call.method != "POST" or call.fields is None or not JSON_ROUTE.search(call.path):
        return None
    if call.path in ("/api/chat", "/api/generate"):
        return Beat(NDJSON if is_streamed(call) else JSON, b" ")
    return Beat(EVENTS, _empty_event(request.headers, call).encode()) if is_streamed(call) else Beat(JSON, b" ")


class Heartbeat:
    """Sends the headers after `after_s`, and then a beat every few seconds until it is stopped."""

    def __init__(self, request: web.BaseRequest, beat: Beat, headers: Mapping[str, str], after_s: float) -> None:
        self.stream: web.StreamResponse | None = None
        self._request = request
        self._beat = beat
        self._headers = headers
        self._after_s = after_s
        self._timer = asyncio.get_running_loop().call_later(after_s, self._begin)
        self._beating: asyncio.Task[None] | None = None

    def _begin(self) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx keeps the beats to itself
        self.stream = web.StreamResponse(headers={"Content-Type": self._beat.form, **unbuffered, **self._headers})
        self._beating = asyncio.create_task(self._keep_beating(self.stream))

    async def _keep_beating(self, stream: web.StreamResponse) -> None:
        with contextlib.suppress(ConnectionError):
            await stream.prepare(self._request)
            while True:
                await stream.write(self._beat.data)
                await asyncio.sleep(min(BEAT_S, self._after_s))

    def stop(self) -> web.StreamResponse | None:
        """Return the reply, if it has begun."""
        self._timer.cancel()
        if self._beating:
            self._beating.cancel()
        return self.stream if self.stream is not None and self.stream.prepared else None
