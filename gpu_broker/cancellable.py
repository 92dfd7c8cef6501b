"""Blocking HTTP that another thread can hang up, which is how a wait is cancelled."""

from __future__ import annotations

import contextlib
import http.client
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

T = TypeVar("T")
TICK_S = 0.1


class _Transport(HTTPAdapter):
    """Opens a connection for each request, and keeps its socket within reach. A pool would hide it."""

    _socket: socket.socket | None = None
    _hung_up = False

    def send(self, request: Any, stream: bool = False, timeout: Any = None, *_: Any, **__: Any) -> requests.Response:
        connect_s, read_s = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        url = urlsplit(request.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.netloc, timeout=connect_s)
        late: type[requests.Timeout] = requests.ConnectTimeout
        try:
            connection.connect()
            late = requests.ReadTimeout
            self._socket = connection.sock
            with connection.sock:  # the reply's own file keeps it open
                connection.sock.settimeout(read_s)
                if self._hung_up:
                    raise ConnectionAbortedError
                is_chunked = "Transfer-Encoding" in request.headers
                with contextlib.suppress(ConnectionError):  # a refusal may come before the body has gone
                    connection.request(
                        request.method, request.path_url, request.body, request.headers, encode_chunked=is_chunked
                    )
                reply = connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            raise (late if isinstance(error, TimeoutError) else requests.ConnectionError)(error) from None
        headers: Any = reply.getheaders()
        body = urllib3.HTTPResponse(
            reply,
            headers,
            reply.status,
            reason=reply.reason,
            preload_content=False,
            decode_content=False,
            original_response=reply,
            request_method=request.method,
        )
        return self.build_response(request, body)

    def hang_up(self) -> None:
        self._hung_up = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class CancellableSession(requests.Session):
    """A session that ignores HTTP_PROXY and .netrc, and is of no use once hung up."""

    def __init__(self) -> None:
        super().__init__()
        self.trust_env = False
        transport = _Transport()
        self.hang_up = transport.hang_up
        self.mount("http://", transport)
        self.mount("https://", transport)


def run_cancellable(work: Callable[[CancellableSession], T], tick: Callable[[], None] | None = None) -> T:
    """Do the work in a new session, calling `tick` meanwhile. Whatever `tick` raises hangs up and is passed on."""
    session = CancellableSession()
    results = []
    errors = []

    def run() -> None:
        try:
            with session:
                results.append(work(session))
        except BaseException as error:  # noqa: BLE001
            errors.append(error)

    thread = threading.Thread(target=run, name="vram-broker-call", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            thread.join(TICK_S)
            if tick and thread.is_alive():
                tick()
    except BaseException:
        session.hang_up()
        raise
    if errors:
        raise errors[0]
    return results[0]
