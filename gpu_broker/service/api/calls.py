"""Routes for a holder whose own process calls an LLM from code that knows nothing of the broker."""

from __future__ import annotations

import asyncio
import re

from aiohttp import web

from ...core import effects as fx
from ...core import events as ev
from ..broker import Broker
from ..http import limits
from ..http.errors import Refusal
from ..proxy.handler import Proxy
from . import bodies


def _source_port(request: web.Request) -> int | None:
    text = request.headers.get("X-Source-Port")
    if text is not None and not re.fullmatch(r"[0-9]{1,5}", text):
        raise Refusal(400, "bad_input", "X-Source-Port must be the number of the port that the request comes from.")
    return None if text is None else int(text)


class Calls:
    def __init__(self, broker: Broker, proxy: Proxy) -> None:
        self._broker = broker
        self._proxy = proxy

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/calls/{server}/{path:.*}", self.announce), web.delete("/v1/jobs/{id}", self.withdraw)]

    async def announce(self, request: web.Request) -> web.StreamResponse:
        broker = self._broker
        port = _source_port(request)
        lease_id = request.headers.get("X-Lease-Id")
        adapter = await self._proxy.find(request.match_info["server"])
        call = await self._proxy.read_call(request, f"/{request.match_info['path']}?")
        if dismissed := adapter.dismissed(call):
            broker.dismiss(adapter.name, dismissed)
        load = None if dismissed else await adapter.load_of(call)
        if port is not None:
            broker.callers.announce(request.remote, port)
        if not load or (port is not None and not lease_id):  # the proxy will hold the request itself
            return web.Response(status=204)
        job_id = limits.new_job(broker.arbiter, request.headers.get("X-Job-Id"), "X-Job-Id")
        arrival = ev.RequestArrived(id=job_id, server=adapter.name, load=load, lease_id=lease_id, restore=False)
        try:
            verdict = await broker.decide(arrival, job_id)
            if isinstance(verdict, fx.Refuse):
                raise Refusal.of(verdict)
            if port is not None:
                return web.Response(status=204)
            reply = web.StreamResponse()
            await reply.prepare(request)
            try:
                await broker.lifetime.until_stop_asked()
            except asyncio.CancelledError:  # the announcer has hung up, so the request is over
                adapter.answered(call, load)
                raise
            return reply
        finally:
            broker.dispatch(ev.RequestEnded(job_id))

    async def withdraw(self, request: web.Request) -> web.Response:
        job_id = request.match_info["id"]
        body = await bodies.read(request, bodies.Withdraw)
        job = self._broker.arbiter.job(job_id)
        refusal = fx.Refuse(job_id, "own_lease", body.reason)
        if not (job and job.state == "queued" and self._broker.callers.cut(refusal)):
            raise Refusal(404, "no_job", "The proxy holds no request with that id.")
        return web.Response(status=204)
