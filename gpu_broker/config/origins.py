"""Which web pages and desktop apps a list of origins stands for.

A star never reaches further than it seems to: `http://localhost*` is any port there, not `localhost.example`, and
`http://192.168.1.*` is an address, not `192.168.1.example`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

# What Ollama takes.
LOCAL = ("localhost:*", "127.0.0.1:*", "0.0.0.0:*", "app://*", "file://*", "tauri://*", "vscode-webview://*",
         "vscode-file://*")  # fmt: skip
PARTS = re.compile(r"(?:([^:/]+)://)?(\[[^\]]*\]|[^:/]*)(?::([^/]*))?.*", re.DOTALL)
DEFAULT_PORTS = {"http": "80", "https": "443"}
ANY_PORT = r"(:\d+)?"


def _host(host: str) -> str:
    if re.fullmatch(r"[\d.*]+", host):
        return re.escape(host).replace(r"\*", r"\d+(\.\d+)*")
    subdomains = r"([\w-]+\.)+" if host.startswith("*.") else ""
    return subdomains + re.escape(host.removeprefix("*.")).replace(r"\*", r"[\w-]*")


def _expression(pattern: str) -> str:
    if pattern in ("*", "null"):
        return pattern.replace("*", ".*")
    parts = PARTS.fullmatch(pattern)
    assert parts
    scheme, host, port = parts.groups(default="")
    start = re.escape(scheme).replace(r"\*", r"[a-z][a-z0-9+.-]*") + "://" if scheme else "https?://"
    if host == "*" and not port:
        return f"{start}.*"
    if re.search(r"[^.*]\*$", host):
        host = host[:-1]
        port = "*"
    if port in ("", DEFAULT_PORTS.get(scheme)):
        return start + _host(host)
    ports = ANY_PORT if port == "*" else ":" + re.escape(port).replace(r"\*", r"\d*")
    return start + ("[^/]+" if host == "*" else _host(host)) + ports


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Return an expression whose `fullmatch` tells whether an origin is among these."""
    expressions = [f"(?:{_expression(pattern.strip().lower())})" for pattern in patterns]
    return re.compile("|".join(expressions) or "(?!)", re.IGNORECASE | re.ASCII)
