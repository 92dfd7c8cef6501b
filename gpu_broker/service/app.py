"""Putting the broker on its ports, and taking it off again at a moment when that refuses nobody."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
import signal
import sys
import time
from pathlib import Path

import aiohttp

from .. import __version__
from ..config.addresses import listen_url
from ..config.config_file import ConfigError, token
from ..config.schema import Config
from ..core.effects import LevelChanged
from ..system import invocation
from ..system.ports import allow_many_connections, check_exposure
from ..system.processes import KEPT_IN_JOB
from . import journal, level_alerts, succession
from .api.calls import Calls
from .api.routes import Api
from .broker import Broker
from .feed import log
from .handovers import HandoverTimes
from .http.guards import Guard
from .http.http_server import HttpServer, api_server
from .http.limits import HEADER_BYTES, HeldBytes
from .http.listeners import Listeners
from .http.server_ports import ServerPorts
from .live_config import LiveConfig
from .proxy.handler import Proxy
from .proxy.under_way import PostsUnderWay
from .succession import Sockets, Start
from .warm.reader import WarmReturn

UNUSED_S = 30 if sys.platform == "win32" else 30 * 60  # there it keeps ComfyUI's Python from being updated or moved
PUSH_S = (0.25, 1.0)  # while anything is going on, and while nothing is
LEAVING_S = 0.02
JOURNAL_S = 15
ARRIVING_S = 0.05  # for a request that is on its way over a kept connection


def is_dispensable(broker: Broker) -> bool:
    """Whether a broker that the pack started has nothing left to stay for."""
    is_wanted = broker.config.schedule or broker.proxied_for_others or broker.feed.inboxes
    if is_wanted or not broker.autostarted or broker.lifetime.unused_s < UNUSED_S:
        return False
    overview = broker.arbiter.snapshot(with_jobs=False)
    return broker.arbiter.is_quiet and not (overview.preferences or overview.answering)


def _has_work(broker: Broker, posts: PostsUnderWay) -> bool:
    return broker.has_work or posts.count() > broker.overview().held_requests


def _is_quiet_moment(broker: Broker, posts: PostsUnderWay) -> bool:
    """An idle lease may last for hours, and the journal carries it over."""
    overview = broker.overview()
    is_rendering = overview.room_requests or any(lease.idle_since is None for lease in overview.leases)
    return not (is_rendering or _has_work(broker, posts))


async def _hand_on(broker: Broker, listeners: Listeners, posts: PostsUnderWay, start: Start) -> Sockets | None:
    """Make way for the files as they are now. Return the ports, if they are this process's to take along."""
    if obstacle := await asyncio.to_thread(succession.obstacle_to_restart, start):
        broker.lifetime.want_restart(False)
        broker.feed.tell(
            "restart", f"The broker goes on as it is, as a new one would not start. {obstacle}", warning=True
        )
    elif sys.platform == "win32":
        broker.lifetime.want_restart(False)
        succession.start_successor(start)
    elif _is_quiet_moment(broker, posts):
        listeners.pause()
        await asyncio.sleep(ARRIVING_S)
        while listeners.await_a_request:
            await asyncio.sleep(LEAVING_S)
        if _is_quiet_moment(broker, posts) and not broker.lifetime.stop_asked:
            return {address: one.dup() for address, one in listeners.sockets.items()}
        listeners.resume()
    return None


async def _until_done(
    broker: Broker, api: Api, listeners: Listeners, posts: PostsUnderWay, start: Start
) -> Sockets | None:
    """Push the status to subscribers whenever it has changed, until it is time to go."""
    lifetime = broker.lifetime
    pushed: object = None
    while not is_dispensable(broker):
        if broker.feed.inboxes:
            lifetime.note_use()
            event = api.status_event()
            if event != pushed:
                broker.feed.publish(event)
                pushed = event
        pause_s = PUSH_S[0] if broker.arbiter.is_busy or lifetime.restart_asked else PUSH_S[1]
        if lifetime.stop_asked:
            for _ in range(round(pause_s / LEAVING_S)):
                if not (_has_work(broker, posts) or listeners.await_a_request) or lifetime.is_overdue:
                    return None
                await asyncio.sleep(LEAVING_S)
            continue
        may_restart = lifetime.restart_asked and _is_quiet_moment(broker, posts)
        sockets = await _hand_on(broker, listeners, posts, start) if may_restart else None
        if sockets:
            return sockets
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(lifetime.until_stop_asked(), pause_s)
    return None


def _stop_on_signals(broker: Broker) -> None:
    """The first signal stops the broker gently, and a second at once."""
    loop = asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(broker.lifetime.stop, broker.config.hold_s)

    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), on_signal)


def _warn_if_kept_in_job(broker: Broker) -> None:
    if os.environ.pop(KEPT_IN_JOB, None):
        text = (
            "Windows may end VRAM Broker when the program that started it closes. Chats through it then fail until it "
            'runs again. To have it run by itself, press "Start at login" in the panel, and sign in to Windows again. '
            f"Or open a terminal from the Start menu and run: {invocation.as_typed('service', 'install')}"
        )
        broker.feed.tell("job", text, warning=True)


async def _wait_for_journal(config: Config, sockets: Sockets) -> None:
    """Starting without a journal that another program has open would forget what is owed."""
    kept = journal.Journal(config.state_dir)
    deadline = time.monotonic() + JOURNAL_S
    told = False
    while in_use := kept.open_elsewhere():
        if time.monotonic() >= deadline:
            for one in sockets.values():
                one.close()
            raise ConfigError(f"The journal {in_use} is open in another program. Close that, and start again.")
        if not told:
            log.warning("Waiting for another program to close %s.", in_use)
        told = True
        await asyncio.sleep(LEAVING_S)


async def serve(config: Config, config_path: Path, start: Start) -> Sockets | None:
    """Serve until told to stop. Return the ports if they are to be served again, by the files as they are now."""
    first_token = token(config_path)
    check_exposure(config, first_token, config_path)
    allow_many_connections()
    # llama-server drops an idle connection after 5 s, and a request sent just then would be lost.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    async with aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        max_line_size=HEADER_BYTES,
        max_field_size=HEADER_BYTES,
    ) as http:
        sockets = await succession.take_ports(http, config, config_path, first_token, start)
        await _wait_for_journal(config, sockets)
        broker = Broker(config, config_path, http, autostarted=start.autostarted, at_login=start.at_login)
        guard = Guard(config, first_token, broker.refused)
        ports = ServerPorts(broker)
        times = HandoverTimes(broker)
        broker.watch(LevelChanged, functools.partial(level_alerts.announce, broker))
        held = HeldBytes()
        proxy = Proxy(broker, held, WarmReturn(broker, held, times.conversation_read))
        api = Api(broker, ports, times)
        routed = await api_server(broker, guard, [*api.routes(), *Calls(broker, proxy).routes()])
        _stop_on_signals(broker)
        _warn_if_kept_in_job(broker)
        await broker.start()
        listeners = Listeners(broker, lambda: HttpServer(broker, guard, proxy, routed, ports), ports)
        await listeners.serve(config, sockets)
        broker.spawn(LiveConfig(broker, guard, listeners).follow())
        gc.freeze()  # the imports' objects are most of the heap, and need not be searched for cycles again
        gc.set_threshold(10_000)
        log.info("VRAM Broker %s listens on %s. Its config is %s.", __version__, listen_url(config.listen), config_path)
        handed_on = await _until_done(broker, api, listeners, proxy.posts, start)
        await broker.wind_down("The broker is restarting." if handed_on else "The broker is stopping.")
        broker.close()  # the last write to the journal comes while the port is still ours
        await listeners.close()
        if not handed_on:
            log.info("Stopped.")
        return handed_on
