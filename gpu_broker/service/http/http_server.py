"""Where requests come in: past the guard, then to the proxy or the API.

Proxied requests skip aiohttp's router and middleware, which would add a tenth to their cost.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from urllib.parse import unquote

from aiohttp import web

from ..broker import Broker
from ..proxy.handler import Proxy, plain_path
from ..proxy.relay import Route
from . import limits
from .errors import Refusal
from .guards import Guard
from .server_ports import ServerPorts

FIRST_REQUEST_S = 2  # how long a broker that is leaving waits for a caller that has connected


def _own_headers(broker: Broker, guard: Guard, request: web.BaseRequest, *, proxied: bool) -> dict[str, str]:
    headers = guard.origin_headers(request, proxied=proxied)
    if broker.lifetime.restart_asked or broker.lifetime.stop_asked:
        headers["Connection"] = "close"  # a request on a kept connection could cross the broker's leaving
    return headers


async def api_server(broker: Broker, guard: Guard, routes: Sequence[web.RouteDef]) -> web.Server:
    async def add_own_headers(request: web.Request, reply: web.StreamResponse) -> None:
        reply.headers.update(_own_headers(broker, guard, request, proxied=False))

    app = web.Application(client_max_size=limits.API_BODY_BYTES)
    app.add_routes(routes)
    app.on_response_prepare.append(add_own_headers)
    runner = web.AppRunner(app)
    await runner.setup()
    assert runner.server
    return runner.server


class HttpServer:
    """Serves the broker's own port, or with `own_server` the port of that server's proxy."""

    def __init__(self, broker: Broker, guard: Guard, proxy: Proxy, api: web.Server, ports: ServerPorts) -> None:
        self.own_server: str | None = None
        self._broker = broker
        self._guard = guard
        self._proxy = proxy
        self._api = api
        self._ports = ports
        self._unheard: dict[web.RequestHandler, float] = {}  # connections with no request yet, oldest first
        self._server = web.Server(
            self.handle,
            request_factory=api.request_factory,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            max_headers=limits.HEADERS,
        )

    async def close(self) -> None:
        await asyncio.sleep(0)  # for requests that have come to be started
        self._server.pre_shutdown()
        await self._server.shutdown(1)

    def new_connection(self) -> web.RequestHandler:
        self._forget_silent_connections()
        connection = self._server()
        self._unheard[connection] = time.monotonic()
        return connection

    def _forget_silent_connections(self) -> None:
        since = time.monotonic() - FIRST_REQUEST_S
        while self._unheard and self._unheard[oldest := next(iter(self._unheard))] < since:
            del self._unheard[oldest]

    @property
    def awaits_a_request(self) -> bool:
        """Whether someone has just connected, and has not yet asked."""
        self._forget_silent_connections()
        return bool(self._unheard)

    def _route(self, request: web.BaseRequest) -> Route | None:
        """Return where a proxied request goes, or None for one to the API."""
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        path, mark, query = target.partition("?")
        if self.own_server:
            return Route(self.own_server, "", f"/{path.removeprefix('/')}{mark}{query}")
        if not path.startswith("/proxy/"):
            return None
        name, _, rest = path.removeprefix("/proxy/").partition("/")
        return Route(unquote(name), f"/proxy/{name}", f"/{rest}{mark}{query}")

    def _place_for_page(self, request: web.BaseRequest, route: Route) -> str | None:
        """Return where a browser is sent for a server's page, which on the API's port could use the API."""
        if not route.prefix or request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
            return None
        port = self._ports.port_of(route.server)
        if port is None or route.target.startswith(("/api/", "/v1/")):  # Java asks for HTML by default
            return None
        return f"{request.url.origin().with_port(port)}{route.target}"

    async def _serve_proxied(
        self, request: web.BaseRequest, route: Route, headers: dict[str, str]
    ) -> web.StreamResponse:
        token_headers = self._guard.check_token(request, proxied=True)
        self._broker.lifetime.note_use()
        if place := self._place_for_page(request, route):
            return web.Response(status=307, headers={"Location": place, "Cache-Control": "no-store"})
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await self._proxy.handle(request, route, headers, token_headers)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._unheard.pop(request.protocol, None)
        route = self._route(request)
        guard = self._guard
        is_proxied = route is not None
        headers = _own_headers(self._broker, guard, request, proxied=is_proxied)
        try:
            is_health = not is_proxied and request.path == "/healthz"
            guard.check_network(request, needs_only_trust=is_proxied or is_health)
            if not is_health:
                guard.check_source(request, proxied=is_proxied)
                if request.method == "OPTIONS" and "Access-Control-Allow-Origin" in headers:
                    return web.Response(status=204, headers=headers)
                if route:
                    return await self._serve_proxied(request, route, headers)
                guard.check_token(request, proxied=False)
                self._broker.lifetime.note_use()
            return await self._api.request_handler(request)
        except Refusal as refusal:
            reply = refusal.reply(plain_path(route.target) if route else None)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            places = [f" For chats with {name}, use {self._ports.url_of(name)}." for name in self._broker.adapters]
            text = f"There is no {request.method} {request.path!a} here.{''.join(places)}"
            reply = Refusal(error.status, "no_route", text).reply()
        reply.headers.update(headers)
        return reply
