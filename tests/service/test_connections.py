"""Connections that are reset, slow or not to be had. None of them deafens the broker, or passes for a stop."""

import asyncio
import errno
import socket
import subprocess

import aiohttp
import psutil
import pytest
from aiohttp import web

from gpu_broker import cli
from gpu_broker.cli.commands import control
from gpu_broker.config.schema import ServerConfig
from gpu_broker.servers import base
from gpu_broker.servers.adapters import make_adapter
from gpu_broker.service.proxy.relay import RESET
from rig.running import free_port
from rig.standin import StandIn
from support.calls import COMMAND, command, said
from support.ollama import CHAT


@pytest.mark.slow
def test_connections_that_are_reset_before_they_are_accepted_leave_the_broker_listening(world):
    broker = world.serve()
    process = psutil.Process(broker.process.pid)
    for is_frozen in (False, True):
        if is_frozen:
            process.suspend()
        for _ in range(30):
            with socket.create_connection(("127.0.0.1", broker.port)) as rude:
                rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
    process.resume()
    assert said(world.chat().result()) and "has that port" in command(broker, "serve", timeout=120).stderr


def ask(url, question, connect=None, kind="ollama", **more):
    """Put a question to an adapter, for which `localhost` is ::1 first, and whose sockets connect as told."""

    async def run():
        loop = asyncio.get_running_loop()
        plain = loop.sock_connect
        if connect:
            loop.sock_connect = lambda sock, address: connect(address, lambda: plain(sock, address))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=BothFamilies())) as http:
            return await question(make_adapter("llm", ServerConfig(kind=kind, url=url, **more), http, "config"))

    return asyncio.run(run())


class BothFamilies(aiohttp.ThreadedResolver):
    async def resolve(self, host, port=0, family=0):
        common = {"hostname": host, "port": port, "proto": 0, "flags": 0}
        return [common | {"host": "::1", "family": socket.AF_INET6}, common | {"host": "127.0.0.1", "family": 2}]


async def slow_on_ipv6(address, go_on):
    await asyncio.sleep(2 if address[0] == "::1" else 0.3)
    await go_on()


def test_server_at_localhost_is_seen_though_ipv6_is_slow_to_refuse(world):
    world.ollama.load(CHAT)
    listing = ask(f"http://localhost:{world.ollama.port}", lambda it: it.look(), slow_on_ipv6)
    assert [resident.name for resident in listing.residents] == [CHAT]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("number", [errno.ETIMEDOUT, errno.EMFILE, errno.EADDRNOTAVAIL])
def test_connection_that_fails_for_any_reason_but_a_refusal_is_no_proof_of_a_stop(world, host, number):
    async def fail(*_):
        raise OSError(number, "no")

    with pytest.raises(base.ServerError) as raised:
        ask(f"http://{host}:{world.ollama.port}", lambda it: it.look(), fail)
    assert not isinstance(raised.value, base.Stopped)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_refusal_is_proof_of_a_stop(host):
    with pytest.raises(base.Stopped):
        ask(f"http://{host}:{free_port()}", lambda it: it.look())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["command", "koboldcpp"])
def test_server_that_is_silent_is_not_away_and_so_is_not_started_twice(kind):
    with StandIn(lambda _: asyncio.sleep(1e6)) as silent:
        assert not ask(silent.url, lambda it: it.is_away(), kind=kind, stop=["x"], start=["x"])


@pytest.mark.slow
def test_broker_that_falls_silent_is_not_said_to_have_stopped(monkeypatch, capsys):
    async def silent_after_the_stop(request):
        return web.Response(status=202) if request.method == "POST" else await asyncio.sleep(1e6)

    with StandIn(silent_after_the_stop) as broker:
        monkeypatch.setenv("VRAM_BROKER_URL", broker.url)
        monkeypatch.setattr(control, "STOP_S", 1)
        cli.main(["stop", "--json"])
    assert capsys.readouterr().out == '{"stopped": false}\n'


def test_reader_that_has_gone_ends_a_command_quietly(world):
    status = [*COMMAND, "status"]
    with subprocess.Popen(status, env=world.serve().env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0
