"""Which port each server gets when the config names none.

People paste these addresses into their chat programs, so a port that a server has once had stays that server's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from ...config.addresses import endpoint, listen_url
from ...system.files import write_whole
from ..broker import Broker

FILE = "ports.json"  # in the state folder
FIRST_ABOVE = 100  # the broker's own, which leaves the next ones to a second broker
TRIED = 200  # Windows reserves ports in blocks of a hundred


class ServerPorts:
    def __init__(self, broker: Broker) -> None:
        self.open: dict[str, int] = {}  # by server: the newest of its ports that could be had
        self._broker = broker
        self._owners: dict[int, str] = {}  # oldest first
        self._saved: object = None
        with contextlib.suppress(OSError, ValueError):
            owners = msgspec.json.decode((broker.config.state_dir / FILE).read_bytes(), type=dict[int, str])
            self._owners = {port: name for port, name in owners.items() if 0 < port < 1 << 16}

    def port_of(self, name: str) -> int | None:
        adapter = self._broker.adapters.get(name)
        return adapter.config.listen[1] if adapter and adapter.config.listen else self.open.get(name)

    def url_of(self, name: str) -> str:
        own = self._broker.config.listen
        chosen = self._broker.adapters[name].config.listen
        if chosen or name in self.open:
            return listen_url(chosen or (own[0], self.open[name]))
        return f"{listen_url(own)}/proxy/{quote(name)}"

    def servers(self) -> list[str]:
        """Return those that need a port. One that was found in an earlier run may be about to start."""
        names = [name for name, adapter in self._broker.adapters.items() if not adapter.config.listen]
        found_before = self._owners.values() if self._broker.servers.are_searched_for else ()
        return list(dict.fromkeys([*names, *found_before]))

    def _reserved(self) -> set[int]:
        config = self._broker.config
        urls = [*(adapter.url for adapter in self._broker.adapters.values()), *(config.discover or ())]
        return {port for _, port in (*config.addresses(), *map(endpoint, urls))}

    def had_by(self, name: str) -> list[int]:
        reserved = self._reserved()
        return [port for port, owner in self._owners.items() if owner == name and port not in reserved]

    def unused(self) -> Iterator[int]:
        first = self._broker.config.listen[1] + FIRST_ABOVE
        in_use = self._reserved() | self._owners.keys()
        return (port for port in range(first, min(first + TRIED, 1 << 16)) if port not in in_use)

    def assign(self, name: str, port: int | None) -> None:
        """Give a server a new port, or with None say that it could have none."""
        had = [old for old, owner in self._owners.items() if owner == name]
        if port is None:
            cure = f"Choose one with listen, under [servers.{name}] in {self._broker.config_path}."
            self._broker.feed.tell("port", f"No port is free for chats with {name}. {cure}", warning=True)
            return
        self._owners[port] = name
        self.open[name] = port
        if had:
            text = f"Port {had[-1]} is in use, so the address for chats with {name} is now {self.url_of(name)}."
            self._broker.feed.tell("port", f"{text} Put that into your chat programs.", warning=True)

    def save(self) -> None:
        path = self._broker.config.state_dir / FILE
        data = msgspec.json.encode(self._owners)
        if self._owners and (path, data) != self._saved:
            with contextlib.suppress(OSError):  # the journal reports a folder that cannot be written
                write_whole(path, data)
                self._saved = path, data
