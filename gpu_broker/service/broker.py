"""The one owner of the broker's state: events go to the arbiter, and its effects are carried out."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from datetime import datetime
from pathlib import Path
from typing import Any, Final, TypeVar

import aiohttp

from ..config import settings
from ..config.schema import Config
from ..core import effects as fx
from ..core import events as ev
from ..core.arbiter import Arbiter
from ..core.facts import ModelKey
from ..core.snapshot import Snapshot
from ..servers.base import EVERY_MODEL
from ..system import fingerprint
from . import workers
from .feed import Feed
from .http.refused import Refused
from .journal import Journal
from .known_servers import KnownServers
from .lifetime import Lifetime
from .proxy.callers import Callers
from .proxy.model_lists import ModelLists
from .proxy.proxy_use import ProxyUse
from .saved_settings import SavedSettings

JUMP_S = 3.0  # a silence this long means that the broker slept or was frozen: it ticks at twice that rate or more
DISCOVER_S = 3.0

Verdict = fx.Granted | fx.Admit | fx.Refuse
Happening = TypeVar("Happening", bound=ev.Event | fx.Effect)


class Broker:
    def __init__(
        self, config: Config, config_path: Path, http: aiohttp.ClientSession, *, autostarted: bool, at_login: bool
    ) -> None:
        self.config_path: Final = config_path
        self.http: Final = http
        self.autostarted: Final = autostarted
        self.at_login: Final = at_login
        self.code: Final = fingerprint.of_files()
        self.started_at: Final = time.time()

        self.arbiter: Final = Arbiter(config.rules(), config.windows(), time.monotonic())
        self.driver: Final = workers.Driver()
        self.feed: Final = Feed()
        self.servers: Final = KnownServers(
            http, config_path, self.arbiter, self.dispatch, self.feed, lambda: self.driver.gpu_mib
        )
        self.adapters: Final = self.servers.adapters
        self.lists: Final = ModelLists(config.state_dir)
        self.refused: Final = Refused(self.feed)
        self.proxy_use: Final = ProxyUse(config.state_dir)
        self.callers: Final = Callers()
        self.settings: Final = SavedSettings(config.state_dir, self.feed)
        self.lifetime: Final = Lifetime()

        self._config = config
        self._config_problem = ""
        self._journal = Journal(config.state_dir)
        self._journal_problem = ""
        self._watchers: dict[type, list[Callable[[Any], None]]] = {}
        self._discovering: asyncio.Task[None] | None = None
        self._verdicts: dict[str, asyncio.Future[Verdict]] = {}
        self._abandon: dict[tuple[type, ModelKey], asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._polls: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._wall_time = time.time()
        self._told: set[str] = set()
        self._closed = False

    @property
    def config(self) -> Config:
        return self._config

    @property
    def config_problem(self) -> str:
        """Why the file as it stands is not in force."""
        return self._config_problem

    def note_config_problem(self, problem: str) -> None:
        self._config_problem = problem

    @property
    def journal_problem(self) -> str:
        return self._journal_problem

    async def start(self) -> None:
        saved, problem = self._journal.load()
        if problem:
            self.feed.tell("journal", problem, warning=True)
        configured = self._config.servers
        lost = [debt for debt in saved["debts"] if configured is not None and debt["key"].server not in configured]
        for debt in lost:
            text = f"{debt['key']} was owed, but that server has left the config."
            self.feed.tell("restore_failed", text, warning=True)
        self.arbiter.load(saved | {"debts": [debt for debt in saved["debts"] if debt not in lost]})
        self.settings.read()
        self._put_in_force()
        await self.servers.discover()
        self._tick()
        await self._await_polls(1.0)

    def _put_in_force(self) -> None:
        saved = self.settings.values
        self.servers.configure(self._config, saved)
        self.dispatch(ev.RulesChanged(settings.applied(self._config, saved).rules(), self._config.windows()))
        if self.servers.are_searched_for and not self._discovering:
            self._discovering = self.spawn(self._keep_discovering())

    def reconfigure(self, config: Config) -> None:
        earlier = self._config
        self._config = config
        if config.state_dir != earlier.state_dir:
            self._move_state()
        self.refused.clear()
        self.lists.expire()
        self._put_in_force()
        self._tick()
        self.spawn(self.servers.discover())

    def _move_state(self) -> None:
        left = self._journal
        self._journal = Journal(self._config.state_dir)
        self.lists.folder = self._config.state_dir
        self._journal.load()  # so that whatever is there is known to differ
        self._save()
        if not self._journal_problem and left.path.resolve() != self._journal.path.resolve():
            with contextlib.suppress(OSError):
                left.remove()
        self.proxy_use.move(self._config.state_dir)
        self.settings.move(self._config.state_dir)

    def follow_settings(self) -> None:
        if self.settings.read():
            self._put_in_force()

    def change_settings(self, change: settings.Json) -> None:
        settings.check_servers(change, self.servers.configs())
        self.follow_settings()
        self.settings.write(change)
        self.follow_settings()

    @property
    def proxied_for_others(self) -> bool:
        """Whether anyone's chats depend on this broker, or did on an earlier one."""
        return self.proxy_use.is_used or len(self._config.addresses()) > 1

    def dismiss(self, server: str, model: str) -> None:
        """Owe a model no longer, since its user has unloaded it."""
        keys = self.servers.owed_by(server) if model == EVERY_MODEL else [ModelKey(server, model)]
        for key in keys:
            self.dispatch(ev.Dismissed(key))

    def close(self) -> None:
        self._save()
        self._closed = True
        for pending in (*self._tasks, self._timer):
            if pending:
                pending.cancel()

    def dispatch(self, event: ev.Event) -> None:
        if self._closed:
            return
        now = time.monotonic()
        wall_time = time.time()
        jumped = max(now - self.arbiter.now, abs(wall_time - self._wall_time)) > JUMP_S
        self._wall_time = wall_time
        passes = self.arbiter.passes
        effects = self.arbiter.handle(ev.ClockJumped(), now) if jumped else []
        effects += self.arbiter.handle(event, now)
        if self.arbiter.passes != passes:
            self._save()  # before any effect that depends on it
            self._schedule_tick()
        for effect in effects:
            self._carry_out(effect)
        for happening in (event, *effects):
            for watcher in self._watchers.get(type(happening), ()):
                watcher(happening)

    def watch(self, kind: type[Happening], watcher: Callable[[Happening], None]) -> None:
        """Have a watcher told of each event or effect of this kind, after it is dealt with. It may not dispatch."""
        self._watchers.setdefault(kind, []).append(watcher)

    def _schedule_tick(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + self.arbiter.pace_s
        if self._timer is None or due < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_at(due, self._tick)

    async def decide(self, event: ev.Event, waiter_id: str, on_held: Callable[[], None] | None = None) -> Verdict:
        """Dispatch an event that asks for something, and wait for the arbiter's answer."""
        if isinstance(event, ev.RequestArrived) and event.restore and not event.load.as_is:
            self.proxy_use.note_chat(event.server)
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._verdicts[waiter_id] = verdict
        try:
            self.dispatch(event)
            if on_held and not verdict.done():
                on_held()
            return await verdict
        finally:
            self._verdicts.pop(waiter_id, None)

    def overview(self) -> Snapshot:
        return self.arbiter.snapshot(with_jobs=False)

    async def refresh(self) -> None:
        """Look at everything now, without waiting long for a server that hangs."""
        self.dispatch(ev.LookAsked())
        await self._await_polls(0.25)

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(DISCOVER_S)
            await self.servers.discover()

    async def _await_polls(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for _ in range(2):  # a poll that was under way is followed by the one asked for
            if self._polls:
                await asyncio.wait(self._polls, timeout=max(0, deadline - time.monotonic()))

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        try:
            self.dispatch(ev.Tick(datetime.now()))
        finally:
            if not self._closed:
                self._schedule_tick()  # one error must not end every deadline

    def _save(self) -> None:
        problem = self._journal.save(self.arbiter.dump())
        if problem and problem != self._journal_problem:
            self.feed.tell("journal", problem, warning=True)
        self._journal_problem = problem

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _poll(self, work: Coroutine[Any, Any, ev.Event]) -> None:
        async def report() -> None:
            self.dispatch(await work)

        task = self.spawn(report())
        self._polls.add(task)
        task.add_done_callback(self._polls.discard)

    async def _look(self, effect: fx.Look) -> ev.Seen:
        adapter = self.servers.get(effect.server)
        if not adapter:
            return ev.Seen(effect.server, effect.epoch, stopped=True)  # it has left the config
        seen = await workers.look(adapter, self.driver, effect)
        if self.lists.are_due(adapter, seen.residents):
            self.spawn(self.lists.refresh(adapter))
        return seen

    async def _move(self, effect: fx.Evict | fx.Restore, abandoned: asyncio.Event) -> None:
        adapter = self.servers.get(effect.key.server)
        assert adapter
        event: ev.Event
        if isinstance(effect, fx.Restore):
            event = await workers.restore(adapter, effect, abandoned)
        else:
            if adapter.steps_aside_whole:
                await self.lists.refresh(adapter)
            event = await workers.evict(adapter, effect, abandoned)
            note = event.recipe.get("note")
            if note and note not in self._told:
                self._told.add(note)
                self.feed.tell("context", note)
        del self._abandon[type(effect), effect.key]
        self.dispatch(event)

    def _carry_out(self, effect: fx.Effect) -> None:
        match effect:
            case fx.Admit() | fx.Granted() | fx.Refuse():
                verdict = self._verdicts.get(effect.id)
                if verdict and not verdict.done():
                    verdict.set_result(effect)
                elif isinstance(effect, fx.Refuse):
                    self.callers.cut(effect)
            case fx.Look():
                self._poll(self._look(effect))
            case fx.Measure():
                self._poll(self.driver.measure(effect))
            case fx.Evict() | fx.Restore():
                abandoned = self._abandon[type(effect), effect.key] = asyncio.Event()
                self.spawn(self._move(effect, abandoned))
            case fx.Abandon():
                for (_, key), abandoned in self._abandon.items():
                    if key == effect.key:
                        abandoned.set()
            case fx.Notice():
                self.feed.tell(effect.kind, effect.text, warning=effect.warning)

    @property
    def has_work(self) -> bool:
        """Whether leaving now would break off a request, an eviction or a restore, or fail a chat that could wait.

        Held chats count unless the broker is stopping for good, since the lease that holds them may last for hours.
        """
        overview = self.overview()
        return bool(
            overview.answering or self._abandon or (overview.held_requests and not self.lifetime.stops_for_good)
        )

    @property
    def is_leaving(self) -> bool:
        return self.lifetime.stop_asked or self.arbiter.is_stopping

    async def wind_down(self, text: str) -> None:
        """Turn waiters away, and let answers, evictions and restores under way finish."""
        self.dispatch(ev.Stopping())
        self.feed.tell("stopping", text)
        self.feed.close()
        deadline = time.monotonic() + self._config.hold_s
        moves_until = time.monotonic() + self._config.drain_s
        while time.monotonic() < (deadline if self.overview().answering else moves_until if self._abandon else 0):
            await asyncio.sleep(0.02)
