"""Who may call the broker.

A browser lets any page send requests to loopback, and DNS rebinding lets it read the replies. So a request must name
a host of ours, come from no page or an allowed one, and carry the token if one is set.
"""

from __future__ import annotations

import functools
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from aiohttp import web

from ..addresses import is_loopback
from ..config import Config
from .errors import Refusal

CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class Guard:
    def __init__(self, config: Config, token: str | None) -> None:
        self.token = token
        self._origins = config.allowed_origins
        listened = [host for host, _ in config.addresses()]
        self._exposed = not all(map(is_loopback, listened))
        own_name = socket.gethostname().lower()
        self._hosts = {*config.allowed_hosts, *listened, *CONTAINER_HOSTS}
        self._hosts |= {own_name, f"{own_name}.local"} if self._exposed else set()
        self._is_ours = functools.lru_cache(64)(self._judge_host)

    def _judge_host(self, header: str) -> bool:
        try:
            host = urlsplit(f"//{header}").hostname or ""
            if "@" not in header and (is_loopback(host) or host in self._hosts or "*" in self._hosts):
                return True
            ipaddress.ip_address(host)
        except ValueError:
            return False
        return self._exposed  # no one can rebind a bare address

    def origin_headers(self, request: web.BaseRequest) -> dict[str, str]:
        """Return what lets an allowed page read the reply, or nothing for any other caller."""
        origin = request.headers.get("Origin")
        if not (origin and (origin.lower() in self._origins or "*" in self._origins)):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": "*",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", "*"),
            "Access-Control-Expose-Headers": "*",
        }

    def check_source(self, request: web.BaseRequest) -> None:
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if not self._is_ours(host):
            raise Refusal(403, "foreign_host", f"The host {host!a} is not allowed. Add it to allowed_hosts.")
        if origin is None:
            # An image or a link on a page sends no Origin, and some GETs load a model.
            if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                raise Refusal(403, "foreign_origin", "Requests from other web pages are not allowed.")
        elif origin != f"http://{host}" and not self.origin_headers(request):
            raise Refusal(403, "foreign_origin", f"The origin {origin!a} is not allowed. Add it to allowed_origins.")

    def check_token(self, request: web.BaseRequest) -> None:
        if self.token is None:
            return
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        shown = bearer.strip() if scheme.lower() == "bearer" else request.headers.get("X-Api-Key", "")
        if not hmac.compare_digest(shown.encode(errors="replace"), self.token.encode(errors="replace")):
            raise Refusal(401, "unauthorized", "Send the broker's VRAM_BROKER_TOKEN as a bearer token.")
