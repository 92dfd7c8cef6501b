"""The broker's own routes."""

from __future__ import annotations

import asyncio
import contextlib
import re
from dataclasses import asdict
from typing import Any

from aiohttp import web

from ...config import settings
from ...config.schema import NAME_PATTERN
from ...core import effects as fx
from ...core import events as ev
from ...servers.base import Adapter, ServerError
from ..broker import Broker
from ..feed import encode
from ..handovers import HandoverTimes
from ..http import limits
from ..http.errors import Refusal
from ..http.server_ports import ServerPorts
from . import bodies, forecast, views
from .renewals import Renewals

GROW_S = 300
PING_S = 15
PUSHED_QUEUE = 20


class Api:
    def __init__(self, broker: Broker, ports: ServerPorts, times: HandoverTimes) -> None:
        self.broker = broker
        self.arbiter = broker.arbiter
        self._ports = ports
        self._times = times
        self._renewals = Renewals(broker)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/leases", self.acquire),
            web.post("/v1/leases/{id}/renew", self.renew),
            web.delete("/v1/leases/{id}", self.release),
            web.put("/v1/grants/{name}", self.prefer),
            web.delete("/v1/grants/{name}", self.prefer),
            web.post("/v1/evict", self.evict),
            web.post("/v1/restore", self.restore),
            web.post("/v1/stop", self.stop),
            web.post("/v1/restart", self.restart),
            web.get("/v1/status", self.status),
            web.get("/v1/settings", self.settings),
            web.patch("/v1/settings", self.change_settings),
            web.get("/v1/models", self.models),
            web.get("/v1/doctor", self.doctor),
            web.get("/v1/jobs", self.jobs),
            web.get("/v1/jobs/{id}", self.job),
            web.get("/v1/events", self.events),
            web.get("/metrics", self.metrics),
            web.get("/healthz", self.health),
        ]

    async def _ask_for_room(self, event: ev.LeaseAsked | ev.GrowthAsked | ev.EvictionAsked) -> fx.Granted:
        try:
            verdict = await self.broker.decide(event, event.id)
        except asyncio.CancelledError:
            self.broker.dispatch(ev.Released(event.id))
            raise
        if isinstance(verdict, fx.Refuse):
            raise Refusal.of(verdict)
        assert isinstance(verdict, fx.Granted)
        return verdict

    @staticmethod
    def _outcome(granted: fx.Granted) -> dict[str, Any]:
        evicted = [key._asdict() for key in granted.evicted]
        return {"free_mib": granted.free_mib, "evicted": evicted, "warnings": list(granted.warnings)}

    async def acquire(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Acquire)
        await self.broker.servers.discover()
        asked = ev.LeaseAsked(limits.new_job(self.arbiter, body.id, "id"), **body.model_dump(exclude={"id"}))
        granted = await self._ask_for_room(asked)
        lease = {"id": asked.id, "device": granted.device, "ttl_s": body.ttl_s}
        return web.json_response(lease | self._outcome(granted), status=201)

    async def _renew(self, lease_id: str, body: bodies.Renew) -> dict[str, Any]:
        if body.model_fields_set & {"left_s", "note", "shrink_mib"}:
            self.broker.dispatch(ev.HolderReported(lease_id, body.left_s, body.note, body.shrink_mib))
        with self._renewals.open(lease_id, idle=body.idle) as news:
            if body.need_mib is not None:
                growth_id = limits.new_job(self.arbiter, body.id, "id")
                growth = ev.GrowthAsked(growth_id, lease_id, body.need_mib, body.wait_s or GROW_S)
                return self._outcome(await self._ask_for_room(growth))
            lease = self.arbiter.lease(lease_id)
            if body.wait_s and lease and not (lease.recalled or lease.strangers):
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(news.wait(), body.wait_s)
        return {}

    async def renew(self, request: web.Request) -> web.Response:
        lease_id = request.match_info["id"]
        body = await bodies.read(request, bodies.Renew)
        reply = await self._renew(lease_id, body) if self.arbiter.lease(lease_id) else {}
        lease = self.arbiter.lease(lease_id)
        if not lease:
            raise Refusal(404, "no_lease", "This lease has ended. Acquire a new one before loading anything.")
        reply["recalled"] = lease.recalled
        if lease.recalled_for:
            reply["recalled_for"] = lease.recalled_for
        if lease.strangers:
            reply["strangers"] = True
        return web.json_response(reply)

    async def release(self, request: web.Request) -> web.Response:
        more_coming = request.query.get("more_coming", "0").lower() not in ("0", "false", "no")
        self.broker.dispatch(ev.Released(request.match_info["id"], more_coming))
        return web.Response(status=204)

    async def prefer(self, request: web.Request) -> web.Response:
        name = self.broker.config.party(request.match_info["name"])
        preferred = request.method == "PUT"
        if not re.fullmatch(NAME_PATTERN, name):
            raise Refusal(400, "bad_input", "name: give a server's name, or a lease client's, such as comfyui.")
        preferences = self.broker.overview().preferences
        if preferred and name not in preferences and len(preferences) >= limits.PREFERENCES:
            raise Refusal(429, "too_many_grants", f"There are {limits.PREFERENCES} grants already. Revoke some.")
        if preferred or name in preferences:
            self.broker.dispatch(ev.PreferenceChanged(name, preferred))
        return web.Response(status=204)

    async def _evict_from(self, device: str | None, wait_s: float) -> dict[str, Any]:
        asked = ev.EvictionAsked(limits.new_job(self.arbiter, None, "id"), device, wait_s)
        return self._outcome(await self._ask_for_room(asked))

    async def evict(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Evict)
        await self.broker.servers.discover()
        owed = [debt.key for debt in self.broker.overview().owed]
        outcomes = [await self._evict_from(None if body.device == "all" else body.device, body.wait_s)]
        if body.device == "all":  # the default device came first, since that waits for the driver to list the others
            outcomes += [await self._evict_from(device, body.wait_s) for device in self.broker.overview().devices]
        return web.json_response(
            {key: [x for outcome in outcomes for x in outcome[key]] for key in ("evicted", "warnings")}
            | views.after_eviction(self.broker.overview(), owed)
        )

    async def restore(self, _: web.Request) -> web.Response:
        self.broker.dispatch(ev.RestoreAsked())
        return web.Response(status=202)

    async def restart(self, _: web.Request) -> web.Response:
        self.broker.lifetime.want_restart(True)
        return web.Response(status=202)

    async def stop(self, request: web.Request) -> web.Response:
        within_s = 0 if request.query.get("now") == "1" else self.broker.config.hold_s
        self.broker.lifetime.stop(within_s, for_successor=request.query.get("successor") == "1")
        return web.Response(status=202)

    async def status(self, _: web.Request) -> web.Response:
        await self.broker.refresh()
        return web.json_response(views.status(self.broker, self._ports, self._times))

    async def settings(self, _: web.Request) -> web.Response:
        await self.broker.servers.discover()
        return web.json_response(views.settings_in_force(self.broker))

    async def change_settings(self, request: web.Request) -> web.Response:
        change = await bodies.read_object(request)
        await self.broker.servers.discover()
        try:
            self.broker.change_settings(settings.checked(change))
        except settings.BadSetting as error:
            raise Refusal(400, "bad_input", str(error)) from None
        except settings.CannotKeep as error:
            raise Refusal(500, "cannot_write", str(error)) from None
        return web.json_response(views.settings_in_force(self.broker))

    async def _catalog(self, adapter: Adapter) -> dict[str, Any]:
        try:
            offers = await adapter.catalog()
            problem = None
        except ServerError as error:
            offers = []
            problem = str(error)
        state = self.broker.overview().servers[adapter.name].state
        models = [views.offer(self.arbiter, state, offer, adapter.canonical(offer.name)) for offer in offers]
        shares_a_device = state.rules.devices != frozenset()
        server = {"name": adapter.name, "kind": adapter.kind, "url": adapter.url, "shares_a_device": shares_a_device}
        return server | {"allow_cloud": adapter.config.allow_cloud, "problem": problem, "models": models}

    async def models(self, _: web.Request) -> web.Response:
        await self.broker.servers.discover()
        await self.broker.refresh()
        return web.json_response({"servers": await asyncio.gather(*map(self._catalog, self.broker.adapters.values()))})

    async def doctor(self, _: web.Request) -> web.Response:
        from ...cli.advice import proxy_checks
        from ...cli.advice.doctor import examine

        broker = self.broker
        await broker.servers.discover()
        await broker.refresh()
        readings = [device.reading for device in broker.overview().devices.values()]
        adapters = list(broker.adapters.values())
        findings = await examine(broker.config, broker.config_path, adapters, readings, broker.driver.devices.nvidia)
        needs_login = broker.proxied_for_others and broker.autostarted  # any other may have a supervisor of its own
        findings += await proxy_checks.examine(broker.config, broker.http, is_relied_on=needs_login)
        return web.json_response({"findings": [asdict(finding) for finding in findings]})

    async def jobs(self, _: web.Request) -> web.Response:
        return web.json_response({"jobs": list(map(views.job, self.arbiter.jobs()))})

    async def job(self, request: web.Request) -> web.Response:
        entry = self.arbiter.job(request.match_info["id"])
        if entry is None:
            raise Refusal(404, "no_job", "There is no such job, or it has left the history.")
        prospects = forecast.prospects(self.arbiter.snapshot()) if entry.state == "queued" else []
        return web.json_response(views.job(entry, next((p for p in prospects if p.job.id == entry.id), None)))

    def status_event(self) -> dict[str, Any]:
        return {
            "type": "status",
            "status": views.status(self.broker, self._ports, self._times, queue_limit=PUSHED_QUEUE),
        }

    async def events(self, request: web.Request) -> web.StreamResponse:
        if self.arbiter.is_stopping:
            raise Refusal(503, "stopping", "The broker is stopping.")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        with self.broker.feed.subscription() as inbox, contextlib.suppress(ConnectionError, asyncio.TimeoutError):
            await stream.prepare(request)
            data: bytes | None = encode(self.status_event())
            while data:
                await asyncio.wait_for(stream.write(data), 4 * PING_S)
                try:
                    data = await asyncio.wait_for(inbox.get(), PING_S)
                except asyncio.TimeoutError:
                    data = b": ping\n\n"
        return stream

    async def metrics(self, _: web.Request) -> web.Response:
        from .metrics import render

        return web.Response(
            body=render(self.broker, self._times), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"service": "vram-broker"})
