"""Who may call the broker.

A browser lets any page send requests to loopback, and DNS rebinding lets it read the replies. So a request must name
a host of ours, and come from no page or an allowed one. Then it needs the token if one is set, or else must come from
loopback; a trusted network needs neither, for the proxy. Only the socket says where a caller is, never a header.
"""

from __future__ import annotations

import functools
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from aiohttp import web

from ...config import origins
from ...config.addresses import is_loopback
from ...config.schema import Config
from .errors import Refusal
from .refused import Refused

THIS_MACHINE = ("host.docker.internal", "host.containers.internal", "0.0.0.0")
BEARER = re.compile(r"^bearer\s", re.IGNORECASE)


def _address(text: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address((text or "0.0.0.0").partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


class Guard:
    def __init__(self, config: Config, token: str | None, refused: Refused) -> None:
        self.on_wrong_token: Callable[[], None] = lambda: None
        self._refused = refused
        self.configure(config, token)

    def configure(self, config: Config, token: str | None) -> None:
        self.token = token
        self._config = config
        own_name = socket.gethostname().lower()
        self._hosts = {*config.allowed_hosts, *(host for host, _ in config.addresses()), *THIS_MACHINE}
        self._hosts |= {own_name, f"{own_name}.local"} if config.is_exposed else set()
        self._is_ours = functools.lru_cache(64)(self._judge_host)
        self._is_loopback = functools.lru_cache(64)(lambda remote: _address(remote).is_loopback)
        self._is_trusted = functools.lru_cache(64)(self._judge_network)
        self._origins = functools.cache(self._allowed_origins)

    def _allowed_origins(self, proxied: bool) -> re.Pattern[str]:
        return origins.matcher([*self._config.allowed_origins, *(origins.LOCAL if proxied else ())])

    def _judge_network(self, remote: str | None) -> bool:
        return any(_address(remote) in network for network in self._config.trusted_networks)

    def _judge_host(self, header: str) -> bool:
        try:
            host = urlsplit(f"//{header}").hostname or ""
            if "@" not in header and (is_loopback(host) or host in self._hosts or "*" in self._hosts):
                return True
            ipaddress.ip_address(host)
        except ValueError:
            return False
        return self._config.is_exposed  # no one can rebind a bare address

    def origin_headers(self, request: web.BaseRequest, *, proxied: bool) -> dict[str, str]:
        """Return what lets an allowed page read the reply, or nothing for any other caller."""
        origin = request.headers.get("Origin")
        if not (origin and self._origins(proxied).fullmatch(origin)):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": "*",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", "*"),
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Expose-Headers": "*",
            "Vary": "Origin",
        }

    def check_network(self, request: web.BaseRequest, *, needs_only_trust: bool) -> None:
        """With no token to ask for, a caller's address decides."""
        if self.token is not None or self._is_loopback(request.remote):
            return
        address = str(_address(request.remote))
        if not self._is_trusted(request.remote):
            self._refused.note("address", address, "trusted_networks", list(map(str, self._config.trusted_networks)))
            raise Refusal(403, "foreign_network", f"The address {address} is not allowed. Add it to trusted_networks.")
        if not needs_only_trust:
            cure = "For the broker's own API from another machine, set a token."
            raise Refusal(403, "foreign_network", f"trusted_networks opens only the addresses for chats. {cure}")

    def check_source(self, request: web.BaseRequest, *, proxied: bool) -> None:
        host = request.headers.get("Host", "localhost")
        origin = request.headers.get("Origin")
        if not self._is_ours(host):
            self._refused.note("host", re.sub(r":\d+$|[\[\]]", "", host), "allowed_hosts", self._config.allowed_hosts)
            raise Refusal(403, "foreign_host", f"The host {host!a} is not allowed. Add it to allowed_hosts.")
        if origin is None:
            # An image or a link on a page sends no Origin, and some GETs load a model.
            if request.headers.get("Sec-Fetch-Site") not in ("cross-site", "same-site"):
                return
            origin = "/".join(request.headers.get("Referer", "").split("/")[:3])
            if not origin:
                raise Refusal(403, "foreign_origin", "Requests from other web pages are not allowed.")
        if origin not in (f"http://{host}", f"https://{host}") and not self._origins(proxied).fullmatch(origin):
            self._refused.note("origin", origin, "allowed_origins", self._config.allowed_origins)
            raise Refusal(403, "foreign_origin", f"The origin {origin!a} is not allowed. Add it to allowed_origins.")

    def _headers_with_token(self, request: web.BaseRequest) -> list[str]:
        token = (self.token or "").encode(errors="replace")
        shown = ((name, BEARER.sub("", text).strip()) for name, text in request.headers.items())
        return [name for name, text in shown if hmac.compare_digest(text.encode(errors="replace"), token)]

    def check_token(self, request: web.BaseRequest, *, proxied: bool) -> list[str]:
        """Return the headers that show the token. They are for no server, and their sender may use a server's key."""
        if self.token is None:
            return []
        shown_in = self._headers_with_token(request)
        if shown_in or (proxied and self._is_trusted(request.remote)):
            return shown_in
        self.on_wrong_token()
        if shown_in := self._headers_with_token(request):
            return shown_in
        cure = " A client that cannot send one needs its address in trusted_networks." if proxied else ""
        where = "VRAM_BROKER_TOKEN, or the file named token beside its config"
        raise Refusal(401, "unauthorized", f"Send the broker's token ({where}) as a bearer token.{cure}")
