"""Putting the broker on its ports, and taking it off again."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote

import aiohttp
from aiohttp import web

from .. import __version__
from ..addresses import listen_url
from ..config import Config
from ..config_file import token
from . import limits
from .api import Api
from .broker import Broker
from .errors import Refusal
from .feed import log
from .guards import Guard
from .ports import BACKLOG, allow_many_connections, bind
from .proxy import Proxy, plain_path

UNUSED_S = 30 * 60
PUSH_S = (0.25, 1.0)  # while anything is going on, and while nothing is

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _application(broker: Broker, guard: Guard, proxy: Proxy, api: Api, own_server: str | None) -> web.Application:
    """Build the app for the broker's port, or for the port of one server's proxy."""

    def split(request: web.Request) -> tuple[str, str, str] | None:
        """Return a proxied request's server, the prefix that named it, and the rest."""
        path, query = request.rel_url.raw_path, request.rel_url.raw_query_string
        query = f"?{query}" if query else ""
        if own_server:
            return own_server, "", f"/{path.removeprefix('/')}{query}"
        if not path.startswith("/proxy/"):
            return None
        name, _, rest = path.removeprefix("/proxy/").partition("/")
        return unquote(name), f"/proxy/{name}", f"/{rest}{query}"

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        proxied = split(request)
        try:
            if proxied or request.path != "/healthz":
                guard.check_source(request)
                if request.method == "OPTIONS" and guard.allowed_origin(request):
                    asked = request.headers.get("Access-Control-Request-Headers", "*")
                    allowed = {"Access-Control-Allow-Methods": "*", "Access-Control-Allow-Headers": asked}
                    return web.Response(status=204, headers=allowed)
                guard.check_token(request)
                broker.last_used = time.monotonic()
            return await (proxy.handle(request, *proxied) if proxied else handler(request))
        except Refusal as refusal:
            return refusal.reply(plain_path(proxied[2]) if proxied else None)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            hint = "A server's own API is under /proxy/NAME/."
            return Refusal(error.status, "no_route", f"There is no {request.method} {request.path!a}. {hint}").reply()

    async def allow_origin(request: web.Request, reply: web.StreamResponse) -> None:
        if origin := guard.allowed_origin(request):
            reply.headers.update({"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"})

    app = web.Application(middlewares=[guarded], client_max_size=limits.API_BODY_BYTES)
    # The middleware serves proxied requests. Without a route, each would first pay for a 404.
    app.router.add_route("*", "/{path:.*}" if own_server else "/proxy/{path:.*}", api.health)
    if own_server is None:
        app.add_routes(api.routes())
    if broker.config.allowed_origins:
        app.on_response_prepare.append(allow_origin)
    return app


def is_dispensable(broker: Broker) -> bool:
    """Whether a broker that the pack started has nothing left to stay for."""
    state = broker.state
    commitments = (
        state.debts,
        state.grants,
        state.leases,
        state.claims,
        state.held,
        state.running,
        broker.config.schedule,
    )
    wanted = any(commitments) or broker.proxied_for_others or broker.feed.inboxes
    return broker.autostarted and not wanted and time.monotonic() - broker.last_used >= UNUSED_S


async def _until_stopped(broker: Broker, api: Api) -> None:
    """Push the status to subscribers whenever it has changed, until it is time to go."""
    pushed: object = None
    while not (broker.stop_asked.is_set() or is_dispensable(broker)):
        if broker.feed.inboxes:
            broker.last_used = time.monotonic()
            if (event := api.status_event()) != pushed:
                broker.feed.publish(event)
                pushed = event
        active = broker.state.leases or broker.state.claims or broker.state.debts
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(broker.stop_asked.wait(), PUSH_S[0] if active else PUSH_S[1])


def _stop_on_signals(broker: Broker) -> None:
    """The first signal stops the broker gently, and a second at once."""
    loop = asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(broker.stop_asked.set)

    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), on_signal)


async def serve(config: Config, config_path: Path, *, autostarted: bool = False) -> None:
    own_ports = {name: server.listen for name, server in (config.servers or {}).items() if server.listen}
    sockets = {name: bind(address, config_path) for name, address in [(None, config.listen), *own_ports.items()]}
    allow_many_connections()
    # llama-server drops an idle connection after 5 s, and a request sent just then would be lost.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as http:
        broker = Broker(config, config_path, http, autostarted=autostarted)
        guard, api = Guard(config, token()), Api(broker)
        proxy = Proxy(broker, has_token=guard.token is not None)
        _stop_on_signals(broker)
        await broker.start()
        runners = []
        for name, listener in sockets.items():
            app = _application(broker, guard, proxy, api, name)
            runner = web.AppRunner(
                app, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=1
            )
            await runner.setup()
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            runners.append(runner)
        log.info("VRAM Broker %s listens on %s. Its config is %s.", __version__, listen_url(config.listen), config_path)
        await _until_stopped(broker, api)
        await broker.wind_down()
        broker.close()  # the last write to the journal comes while the port is still ours
        for runner in runners:
            await runner.cleanup()
        log.info("Stopped.")
