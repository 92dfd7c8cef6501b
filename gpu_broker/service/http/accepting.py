"""Accepting connections, in place of asyncio's own server.

On Windows that closes its port for good when one connection is reset before it has been accepted (CPython issue 93821),
and the selector loop, which does not, stops at 512 sockets. Everywhere, closing it drops the connections that it has
only just accepted.
"""

from __future__ import annotations

import asyncio
import socket
import sys
from collections.abc import Callable
from typing import Any

from ...system.ports import BACKLOG

RETRY_S = 0.01


def _without_lost_connections(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Windows's loop logs a traceback for each connection that is reset while it is being accepted or closed."""
    is_of_a_socket = any(name in repr(context) for name in ("IocpProactor.accept", "_call_connection_lost"))
    if not (is_of_a_socket and isinstance(context.get("exception"), OSError)):
        loop.default_exception_handler(context)


class Acceptor:
    def __init__(self, listening: socket.socket, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listening = listening
        self._make_protocol = make_protocol
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        self._pending: asyncio.Task[None] | asyncio.TimerHandle | None = None
        listening.setblocking(False)
        if sys.platform == "win32":
            self._loop.set_exception_handler(_without_lost_connections)
            self._pending = asyncio.create_task(self._accept_one_by_one())
        else:
            self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self._listening, self._accept_all_waiting)

    def _accept_all_waiting(self) -> None:
        try:
            for _ in range(BACKLOG):
                self._serve(self._listening.accept()[0])
        except BlockingIOError:
            pass
        except OSError:  # no files are left, and the port would be reported as ready without end
            self._loop.remove_reader(self._listening)
            self._pending = self._loop.call_later(RETRY_S, self._watch)

    async def _accept_one_by_one(self) -> None:
        while True:
            try:
                self._serve((await self._loop.sock_accept(self._listening))[0])
            except OSError:
                await asyncio.sleep(RETRY_S)

    def _serve(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._connect(connection, self._make_protocol()))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket, protocol: asyncio.Protocol) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: protocol, connection)
        except OSError:
            connection.close()

    def close(self) -> None:
        """Accept no more. The port stays open, so that callers queue up instead of being refused."""
        if self._pending:
            self._pending.cancel()
        if sys.platform != "win32":
            self._loop.remove_reader(self._listening)
