"""The ports that are being served, kept in step with the config and the servers. Closing a port ends no connection."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...config.config_file import ConfigError
from ...config.schema import Config
from ...core import events as ev
from ...system.ports import Address, bind
from ..broker import Broker
from .accepting import Acceptor
from .http_server import HttpServer
from .server_ports import ServerPorts


@dataclass
class _Listener:
    socket: socket.socket
    http: HttpServer
    accepting: Acceptor | None = None
    kept_for: set[str] | None = None  # it has left the config, but these leases are still renewed there

    def accept(self) -> None:
        self.accepting = Acceptor(self.socket, self.http.new_connection)

    def pause(self) -> None:
        if self.accepting:
            self.accepting.close()
        self.accepting = None

    def close(self) -> None:
        self.pause()
        self.socket.close()


class Listeners:
    def __init__(self, broker: Broker, make_http: Callable[[], HttpServer], ports: ServerPorts) -> None:
        self._broker = broker
        self._make_http = make_http
        self._ports = ports
        self._config_path = broker.config_path
        self._open: dict[Address, _Listener] = {}
        self._servers: list[HttpServer] = []  # of closed ports too, whose connections may live on
        broker.watch(ev.ServerFound, lambda _: self._follow_servers())

    @property
    def sockets(self) -> dict[Address, socket.socket]:
        return {address: listener.socket for address, listener in self._open.items()}

    @property
    def await_a_request(self) -> bool:
        return any(listener.http.awaits_a_request for listener in self._open.values())

    def bind_new(self, config: Config) -> dict[Address, socket.socket]:
        """Take the ports that a config adds, all or none. One that only changes its host is given up first."""
        new = [address for address in config.addresses() if address not in self._open]
        in_the_way = [old for old in self._open if old not in config.addresses() and old[1] in (it[1] for it in new)]
        moved = [address for address in new if address[1] in (old[1] for old in in_the_way)]
        taken: dict[Address, socket.socket] = {}
        try:
            for address in new:
                if address in moved:
                    bind(address, self._config_path, any_port=True).close()
                else:
                    taken[address] = bind(address, self._config_path)
            for old in in_the_way:
                self._open.pop(old).close()
            for address in moved:
                taken[address] = bind(address, self._config_path)
        except ConfigError:
            for one in taken.values():
                one.close()
            raise
        return taken

    def _add(self, address: Address, listening: socket.socket) -> _Listener:
        self._servers.append(self._make_http())
        self._open[address] = _Listener(listening, self._servers[-1])
        return self._open[address]

    def _take(self, address: Address, name: str) -> bool:
        """Serve a server's proxy at this address, unless another program has it."""
        if address not in self._open:
            with contextlib.suppress(ConfigError):
                self._add(address, bind(address, self._config_path)).accept()
        if address in self._open:
            self._open[address].http.own_server = name
            self._open[address].kept_for = None
        return address in self._open

    def _follow_servers(self) -> None:
        """Give each server that has no `listen` its ports, on the broker's own host."""
        config = self._broker.config
        ports = self._ports
        host = config.listen[0]
        names = ports.servers()
        wanted = {*config.addresses(), *((host, port) for name in names for port in ports.had_by(name))}
        for address, listener in list(self._open.items()):
            if listener.http.own_server and address not in wanted:
                self._open.pop(address).close()
        ports.open = {name: port for name in names for port in ports.had_by(name) if self._take((host, port), name)}
        for name in names:
            if name in self._broker.adapters and name not in ports.open:
                free = (port for port in ports.unused() if self._take((host, port), name))
                ports.assign(name, next(free, None))
        ports.save()

    def _leases(self) -> set[str]:
        return {lease.id for lease in self._broker.overview().leases}

    async def serve(self, config: Config, new: Mapping[Address, socket.socket]) -> None:
        owners = {server.listen: name for name, server in (config.servers or {}).items() if server.listen}
        for address, one in new.items():
            self._add(address, one)
        for address, listener in self._open.items():
            if address in config.addresses():
                listener.http.own_server = owners.get(address)
                listener.kept_for = None
            elif listener.kept_for is None and not listener.http.own_server:
                listener.kept_for = self._leases()
        self._follow_servers()
        self.close_unneeded()
        self.resume()

    def close_unneeded(self) -> None:
        for address, listener in list(self._open.items()):
            if listener.kept_for is not None and not listener.kept_for & self._leases():
                self._open.pop(address).close()

    def pause(self) -> None:
        for listener in self._open.values():
            listener.pause()

    def resume(self) -> None:
        for listener in list(self._open.values()):
            if not listener.accepting:
                listener.accept()

    async def close(self) -> None:
        """Close the ports, the broker's own last since a successor waits for that one, and then the connections."""
        for listener in sorted(self._open.values(), key=lambda it: not it.http.own_server):
            listener.close()
        await asyncio.gather(*(http.close() for http in self._servers))
