"""Passing one request to its server and the reply back, with the same headers, bytes and chunks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import re
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit, urlunsplit

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ...config.addresses import endpoint
from ...servers.base import Adapter, ServerError
from ..http.errors import Refusal
from ..http.limits import PROXY_BODY_BYTES
from .fields import Body
from .heartbeat import EVENTS, JSON, NDJSON, Beat, Heartbeat

HOP_BY_HOP = {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te",
              "trailer", "transfer-encoding", "upgrade"}  # fmt: skip
NOT_SENT_ON = HOP_BY_HOP | {"host", "origin", "expect", "x-priority", "x-lease-id", "x-restore", "x-job-id"}
NO_DEFAULTS = (hdrs.USER_AGENT, hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE)
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
SLICE_BYTES = 256 << 10
WHOLE_CHUNK_BYTES = 4 << 20  # a larger one is passed on in parts
PAGE = re.compile(r"html|xml", re.IGNORECASE)
PROGRESS_S = 0.2
STARTING_S = 10
LOADING_S = 40
RETRY_S = 0.1
ERROR_BYTES = 4096
RESET = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)  # as SO_LINGER


class Route(NamedTuple):
    server: str
    prefix: str  # /proxy/NAME, or nothing on the server's own port
    target: str  # the raw path and query below it


class _Stream(web.StreamResponse):
    """A reply without the headers that aiohttp makes up where the server sent none."""

    async def _prepare_headers(self) -> None:
        absent = [name for name in (hdrs.SERVER, hdrs.DATE, hdrs.CONTENT_TYPE) if name not in self.headers]
        await super()._prepare_headers()
        for name in absent:
            self.headers.popall(name, None)


class _Whole(_Stream, web.Response):
    pass


def _without(headers: CIMultiDictProxy[str], names: set[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in names.intersection(map(str.lower, headers)):
        del kept[name]
    return kept


@functools.lru_cache(256)
def _url(text: str) -> URL:
    return URL(text, encoded=True)


async def _slices(body: Body) -> AsyncIterator[bytes]:
    """Yield a large body piece by piece, so that the socket's buffer never holds a second copy."""
    for start in range(0, len(body), SLICE_BYTES):
        yield bytes(body[start : start + SLICE_BYTES])


async def _next_chunk(content: aiohttp.StreamReader, *, is_chunked: bool) -> bytes:
    """Return what the server wrote at once, or nothing at the end. SillyTavern parses each chunk by itself."""
    piece, is_whole = await content.readchunk()
    if not is_chunked or (piece and is_whole):
        return piece
    chunk = bytearray(piece)
    while not ((chunk and is_whole) or len(chunk) >= WHOLE_CHUNK_BYTES or content.at_eof()):
        piece, is_whole = await content.readchunk()
        chunk += piece
    return bytes(chunk)


def _last_event(refusal: Refusal, path: str) -> str:
    """Anthropic's clients and Codex pass over an error that does not come under its own name."""
    body = refusal.body(path)
    if path.startswith("/v1/messages"):
        return f"event: error\ndata: {json.dumps(body)}\n\n"
    if path.endswith("/responses"):
        body |= {"type": "response.failed", "response": {"status": "failed", "error": body["error"]}}
        return f"event: response.failed\ndata: {json.dumps(body)}\n\n"
    return f"data: {json.dumps(body)}\n\n"


class Relay:
    def __init__(
        self,
        request: web.BaseRequest,
        adapter: Adapter,
        route: Route,
        reply_headers: dict[str, str],
        token_headers: Sequence[str],
    ) -> None:
        self.request = request
        self.adapter = adapter
        self.prefix = route.prefix
        self.target = route.target
        self.reply_headers = reply_headers
        self._token_headers = token_headers
        self.accepted_headers: CIMultiDict[str] | None = None  # those of the request, once the server has taken it
        self.began = time.monotonic()
        self.waits_for_start = False
        self.censor: Callable[[bytes], bytes] | None = None
        self.on_accepted: Callable[[], None] = lambda: None
        self.on_progress: Callable[[], None] = lambda: None
        self.error = ""
        self._stream: web.StreamResponse | None = None
        self._at_line_end = True
        self._has_answer = False
        self._heartbeat: Heartbeat | None = None

    def keep_alive(self, beat: Beat, after_s: float) -> None:
        """Begin the reply if the server's has not begun after this long."""
        self._heartbeat = Heartbeat(self.request, beat, self.reply_headers, after_s)

    def stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._stream = self._heartbeat.stop()
            self._heartbeat = None

    def _upstream_headers(self, body: Body | None) -> CIMultiDict[str]:
        headers = _without(self.request.headers, NOT_SENT_ON)
        for name in self._token_headers:
            headers.popall(name, None)
        if self._token_headers and (key := self.adapter.config.api_key()):
            headers.popall("X-Api-Key", None)
            headers["Authorization"] = f"Bearer {key}"
        if self._heartbeat or self.censor:  # the headers may be gone before the server says that it compresses
            headers.popall("Accept-Encoding", None)
        if body is not None:
            headers["Content-Length"] = str(len(body))
        return headers

    def _downstream_headers(self, upstream: aiohttp.ClientResponse) -> CIMultiDict[str]:
        headers = _without(upstream.headers, HOP_BY_HOP)
        if "Location" in headers:
            with contextlib.suppress(ValueError):
                headers["Location"] = self._location(headers["Location"])
        if self.prefix and PAGE.search(headers.get("Content-Type") or self.request.headers.get("Accept", "")):
            headers.add("Content-Security-Policy", "sandbox")  # or it would have the API's origin
        if self.censor:
            headers.popall("Content-Length", None)
        headers.update(self.reply_headers)
        return headers

    def _location(self, given: str) -> str:
        """Return the proxy's address for one of the server's, and any other as it is."""
        url = urljoin(self.adapter.url + self.target, given)
        base = urlsplit(self.adapter.url)
        parts = urlsplit(url)
        if not (self.prefix or base.path or urlsplit(given).netloc):
            return given
        if endpoint(url) != endpoint(self.adapter.url) or not f"{parts.path}/".startswith(f"{base.path}/"):
            return url
        path = self.prefix + "/" + parts.path.removeprefix(base.path).lstrip("/")
        return urlunsplit(("", "", path, parts.query, parts.fragment))

    def _unreachable(self, error: Exception) -> Refusal:
        dead = isinstance(error, aiohttp.ClientConnectorError)
        what = "is not running, or cannot be reached. Start it" if dead else "hung up without an answer. See its log"
        return Refusal(502, "server_unreachable", f"{self.adapter} {what}.")

    async def open_websocket(self) -> aiohttp.ClientWebSocketResponse:
        offered = self.request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        headers = [it for it in self._upstream_headers(None).items() if not it[0].lower().startswith("sec-websocket-")]
        try:
            return await self.adapter.http.ws_connect(
                _url(self.adapter.url + self.target), headers=headers, protocols=offered, max_msg_size=PROXY_BODY_BYTES
            )
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            raise Refusal(status, "no_websocket", f"{self.adapter} answered {error.status} to a WebSocket.") from None
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            raise self._unreachable(error) from None

    async def _is_loading(self) -> bool:
        with contextlib.suppress(ServerError):
            return any(resident.loading for resident in (await self.adapter.look()).residents)
        return False

    async def _send(self, body: Body | None) -> aiohttp.ClientResponse:
        """Send the request, and again while the server is starting: its port is closed, and then it answers 503."""
        request = self.request
        began = time.monotonic()
        was_loading = True
        may_repeat = self.waits_for_start and (body is not None or not request.body_exists)
        while True:
            if body is None:
                data: object = request.content if request.body_exists else None
            else:
                data = bytes(body) if len(body) <= SLICE_BYTES else _slices(body)
            headers = self._upstream_headers(body)
            try:
                upstream = await self.adapter.http.request(
                    request.method,
                    _url(self.adapter.url + self.target),
                    data=data,
                    headers=headers,
                    skip_auto_headers=[name for name in NO_DEFAULTS if name not in headers] or None,
                    allow_redirects=False,
                    auto_decompress=False,
                    timeout=TIMEOUT,
                )
            except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
                is_closed = type(error) is aiohttp.ClientConnectorError
                if not (is_closed and may_repeat and time.monotonic() - began < STARTING_S):
                    raise self._unreachable(error) from None
            else:
                if not (upstream.status == 503 and may_repeat and was_loading and time.monotonic() - began < LOADING_S):
                    self.accepted_headers = headers if upstream.status == 200 else None
                    return upstream
                upstream.close()
                was_loading = await self._is_loading()  # if not, it may just have finished, so it is asked once more
            await asyncio.sleep(RETRY_S)

    async def run(self, body: Body | None) -> web.StreamResponse:
        """Relay the request. With no `body`, the client's is streamed through as it comes."""
        upstream = await self._send(body)
        try:
            return await self._pass_back(upstream)
        except ConnectionError:
            self.error = "the client hung up"
            return self._stream or web.Response(status=499)
        except aiohttp.ClientError:
            raise Refusal(502, "server_broke_off", f"{self.adapter} broke off its answer. See its log.") from None
        finally:
            upstream.close()  # hangs up on an unfinished answer; a finished one has given its connection back

    async def _pass_back(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        content = upstream.content
        is_chunked = "Transfer-Encoding" in upstream.headers
        first = b""
        if self._heartbeat:  # a prompt can take minutes to be read
            first = await _next_chunk(content, is_chunked=is_chunked)
        self.stop_heartbeat()
        if self._stream is not None:
            self._check_late_reply(upstream, first, self._stream.content_type)
        if upstream.status < 300:
            self.on_accepted()
        elif upstream.status >= 400:
            self.error = f"{self.adapter.name} answered {upstream.status}"
        stream = self._stream
        if stream is None:
            status = upstream.status
            reason = upstream.reason
            headers = self._downstream_headers(upstream)
            if self.censor:
                return _Whole(status=status, reason=reason, headers=headers, body=self.censor(await upstream.read()))
            if content.is_eof() and upstream.content_length and self.request.method != "HEAD":
                return _Whole(status=status, reason=reason, headers=headers, body=first + content.read_nowait())
            stream = self._stream = _Stream(status=status, reason=reason, headers=headers)
            await stream.prepare(self.request)
        reported = 0.0
        while chunk := first or await _next_chunk(content, is_chunked=is_chunked):
            await stream.write(chunk)
            first = b""
            self._has_answer = True
            self._at_line_end = chunk.endswith(b"\n")
            now = time.monotonic()
            if now - reported >= PROGRESS_S:
                reported = now
                self.on_progress()
        return stream

    def _check_late_reply(self, upstream: aiohttp.ClientResponse, first: bytes, promised: str) -> None:
        """The client has been told 200, so anything but the promised answer must become an error in the stream."""
        if upstream.status != 200 or not first or (promised == EVENTS) != (upstream.content_type == EVENTS):
            said = self.adapter.redact(first[:ERROR_BYTES].decode(errors="replace")).strip() or "nothing"
            with contextlib.suppress(ValueError, LookupError, TypeError):
                error = json.loads(said)["error"]
                said = str(error["message"] if isinstance(error, dict) else error)
            raise Refusal(502, "server_error", f"{self.adapter.name} answered {upstream.status}: {said}")

    async def fail(self, refusal: Refusal, path: str) -> web.StreamResponse:
        """Report a failure. Once a reply has begun, that is a last line where the format has one, and a broken end."""
        self.error = refusal.message
        stream = self._stream
        if stream is None:
            reply = refusal.reply(path)
            reply.headers.update(self.reply_headers)
            return reply
        text = json.dumps(refusal.body(path))
        frame = {EVENTS: _last_event(refusal, path), NDJSON: f"{text}\n", JSON: text}.get(stream.content_type)
        has_place = not self._has_answer if stream.content_type == JSON else self._at_line_end
        if frame and has_place and "Content-Encoding" not in stream.headers:
            with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
                await asyncio.wait_for(stream.write(frame.encode()), 1)
        if transport := self.request.transport:
            if self.request.version < aiohttp.HttpVersion11:  # as nginx speaks, where a close is a clean end
                await asyncio.sleep(0.2)
                with contextlib.suppress(OSError):
                    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
            transport.close()
        return stream
