"""Error replies, in the shape that each route's clients expect."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from ...core.effects import Refuse

STATUS_BY_CODE = {"no_lease": 404, "stopping": 503, "held_too_long": 503, "cut": 503, "load_failed": 502}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message

    @classmethod
    def of(cls, effect: Refuse) -> Refusal:
        return cls(STATUS_BY_CODE.get(effect.code, 409), effect.code, effect.message)

    def body(self, proxied_path: str | None = None) -> dict[str, Any]:
        error = {"code": self.code, "message": self.message}
        if proxied_path is None:
            return {"error": error}
        if proxied_path.startswith("/api/") and not proxied_path.startswith("/api/v1/"):
            return {"error": self.message}  # Ollama
        if proxied_path.startswith("/v1/messages"):
            return {"type": "error", "error": error | {"type": "api_error"}}  # Anthropic
        return {"error": error | {"type": self.code}}  # OpenAI

    def reply(self, proxied_path: str | None = None) -> web.Response:
        headers = {"X-Broker-Error": self.code}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if self.status in (429, 503):
            headers["Retry-After"] = "5"
        return web.json_response(self.body(proxied_path), status=self.status, headers=headers)
