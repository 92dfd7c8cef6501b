"""Relaying a WebSocket.

An open socket may be idle for hours, so it is a job only in bursts: from its opening, or a message that needs a
model, until the server has answered and fallen silent. What would load a model is held, like any request.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from dataclasses import replace

import aiohttp
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from ...core import effects as fx
from ...core import events as ev
from ...core.facts import Load
from ...servers.base import Call
from ..broker import Broker
from ..http import limits
from ..http.errors import Refusal
from .relay import PROGRESS_S, Relay

SILENT_S = 2.0
UNANSWERED_S = 30.0
HELD_MESSAGES = 64  # read ahead while one is held, so that pings are still answered
READ_AHEAD_BYTES = 64 << 20
COPIES = 4  # of a message: as it was read, masked, in the socket's buffer, and the next one inside aiohttp
UNSENDABLE_CODES = (None, 0, 1005, WSCloseCode.ABNORMAL_CLOSURE, 1015)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def _cost(message: WSMessage) -> int:
    return COPIES * sys.getsizeof(message.data)


async def _send(to: Socket, message: WSMessage) -> None:
    await (to.send_str(message.data) if message.type is WSMsgType.TEXT else to.send_bytes(message.data))


async def _close_like(to: Socket, last: WSMessage) -> None:
    if last.type is not WSMsgType.CLOSE:
        await to.close(code=WSCloseCode.INTERNAL_ERROR, message=b"The other side broke off.")
    else:
        await to.close(code=1000 if last.data in UNSENDABLE_CODES else last.data, message=(last.extra or "").encode())


class WebSocketRelay:
    def __init__(self, broker: Broker, relay: Relay, call: Call, priority: int, held: limits.HeldBytes) -> None:
        self._broker = broker
        self._relay = relay
        self._call = call
        self._priority = priority
        self._jobs: dict[Load, str] = {}
        self._busy_until = self._reported = 0.0
        self._is_held = False
        self._held = held
        self._unsent_bytes = 0
        self._one_was_sent = asyncio.Event()
        self._cut: asyncio.Future[fx.Refuse] = asyncio.get_running_loop().create_future()

    def _end_early(self, refusal: fx.Refuse) -> None:
        if not self._cut.done():
            self._cut.set_result(refusal)

    async def _admit(self, load: Load | None) -> None:
        if load and load not in self._jobs:
            job_id = self._jobs[load] = limits.new_job(self._broker.arbiter, None, "id")
            self._broker.callers.add(job_id, self._relay.request, self._end_early)
            self._is_held = True
            arrival = ev.RequestArrived(
                job_id,
                self._relay.adapter.name,
                load,
                priority=self._priority,
                declared_priority="X-Priority" in self._relay.request.headers,
                lease_id=self._relay.request.headers.get("X-Lease-Id"),
            )
            verdict = await self._broker.decide(arrival, job_id)
            self._is_held = False
            if isinstance(verdict, fx.Refuse):
                raise Refusal.of(verdict)
        self._busy_until = time.monotonic() + UNANSWERED_S

    def _answered(self) -> None:
        now = time.monotonic()
        self._busy_until = now + SILENT_S
        if now - self._reported >= PROGRESS_S:
            self._reported = now
            for job_id in self._jobs.values():
                self._broker.dispatch(ev.Progressed(job_id))

    def _end_jobs(self) -> None:
        while self._jobs:
            job_id = self._jobs.popitem()[1]
            self._broker.callers.remove(job_id)
            self._broker.dispatch(ev.RequestEnded(job_id))

    async def _end_bursts(self) -> None:
        while not self._cut.done():
            await asyncio.wait([self._cut], timeout=SILENT_S / 4)
            if not self._is_held and time.monotonic() >= self._busy_until:
                self._end_jobs()
        raise Refusal.of(self._cut.result())

    def _count(self, cost: int) -> None:
        self._unsent_bytes += cost
        self._held.add(cost)

    async def _to_server(self, inbox: asyncio.Queue[WSMessage], server: Socket, load: Load | None) -> None:
        while (message := await inbox.get()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await self._admit(load or await self._relay.adapter.load_of_message(message.data))
            await _send(server, message)
            self._count(-_cost(message))
            self._one_was_sent.set()
        await _close_like(server, message)

    async def _from_client(self, client: Socket, inbox: asyncio.Queue[WSMessage], server: Socket) -> None:
        while (message := await client.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            self._held.check()
            self._count(_cost(message))
            await inbox.put(message)
            while self._unsent_bytes > READ_AHEAD_BYTES:
                self._one_was_sent.clear()
                await self._one_was_sent.wait()
        if self._is_held:  # nobody is left to answer
            await _close_like(server, message)
        else:
            await inbox.put(message)
            await asyncio.sleep(SILENT_S)  # for what it said last to be passed on

    async def _to_client(self, server: Socket, client: Socket) -> None:
        while (message := await server.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            self._answered()
            await _send(client, message)
        await _close_like(client, message)

    async def _pump(self, client: Socket, server: Socket, load: Load | None) -> None:
        inbox: asyncio.Queue[WSMessage] = asyncio.Queue(HELD_MESSAGES)
        work = (
            self._from_client(client, inbox, server),
            self._to_server(inbox, server, load),
            self._to_client(server, client),
            self._end_bursts(),
        )
        tasks = list(map(asyncio.create_task, work))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(ConnectionError):
                done.pop().result()
        except Refusal as refusal:
            await client.close(
                code=WSCloseCode.TRY_AGAIN_LATER, message=refusal.message.encode("ascii", "replace")[:120]
            )
        finally:
            self._end_jobs()
            if client.closed and not self._is_held:  # a client that has said goodbye hangs up at once
                await asyncio.wait(tasks[1:2], timeout=SILENT_S)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def run(self) -> web.StreamResponse:
        client = web.WebSocketResponse(max_msg_size=limits.PROXY_BODY_BYTES)
        if not client.can_prepare(self._relay.request).ok:
            raise Refusal(400, "bad_input", "This is not a whole WebSocket handshake.")
        try:
            load = await self._relay.adapter.load_of(replace(self._call, method="POST"))  # by its address alone
            await self._admit(load)
            async with await self._relay.open_websocket() as server:
                self._answered()
                chosen = [server.protocol] if server.protocol else []
                client = web.WebSocketResponse(protocols=chosen, max_msg_size=limits.PROXY_BODY_BYTES, compress=False)
                await client.prepare(self._relay.request)
                await self._pump(client, server, load)
            return client
        finally:
            self._end_jobs()
            self._count(-self._unsent_bytes)
