"""Keeping each model's last conversation, and having the server read it once the model is restored.

It is kept in memory alone, until anyone but the broker unloads the model. The reading is no job: it begins only when
nobody wants anything, and ends as soon as anyone does.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

import aiohttp

from ...core import effects as fx
from ...core import events as ev
from ...core.facts import ModelKey
from ...servers.base import LOAD_S, Adapter, ServerError
from ..broker import Broker
from ..http.limits import HeldBytes
from .conversation import LIMIT_BY_ROUTE, Conversation, for_one_token
from .steps import Fields, Steps

KINDS = ("ollama", "llama.cpp")  # those known to keep what they have read, and to stop at one token
LARGEST_BYTES = 16 << 20
ALL_BYTES = 64 << 20
SOMEONE_WANTS_THE_GPU = (ev.LeaseAsked, ev.GrowthAsked, ev.EvictionAsked, ev.Stopping, fx.Evict)


class WarmReturn:
    def __init__(self, broker: Broker, held: HeldBytes, on_read: Callable[[ModelKey, float], None]) -> None:
        self._broker = broker
        self._held = held
        self._on_read = on_read
        self._kept: dict[ModelKey, Conversation] = {}  # oldest first
        self._looked_at: dict[str, float] = {}
        self._slots_were_saved: dict[ModelKey, bool] = {}
        self._reading: set[asyncio.Task[None]] = set()
        held.make_room = self._forget_all
        for kind in SOMEONE_WANTS_THE_GPU:
            broker.watch(kind, self._give_way)
        broker.watch(ev.RenewOpened, lambda renewal: None if renewal.idle else self._give_way(renewal))
        broker.watch(ev.RequestArrived, lambda request: None if request.load.inert else self._give_way(request))
        broker.watch(ev.Dismissed, lambda dismissed: self._forget(dismissed.key))
        broker.watch(fx.Look, lambda look: self._looked_at.update({look.server: time.monotonic()}))
        broker.watch(ev.Seen, self._forget_unloaded)
        broker.watch(fx.Restore, self._restore_began)
        broker.watch(ev.RestoreEnded, self._restore_ended)

    def _adapter_for(self, key: ModelKey) -> Adapter | None:
        adapter = self._broker.adapters.get(key.server)
        return adapter if adapter and adapter.config.warm and adapter.kind in KINDS else None

    def remember(self, key: ModelKey, latest: Conversation) -> None:
        fields = latest.call.fields or {}
        only_loads = latest.call.path.startswith("/api/") and not (fields.get("messages") or fields.get("prompt"))
        if only_loads or latest.call.path not in LIMIT_BY_ROUTE or not self._adapter_for(key):
            return
        earlier = self._kept.get(key)
        if earlier and not latest.supersedes(earlier):
            earlier.ended = latest.ended  # one task follows another
            return
        self._forget(key)
        if len(latest.body) <= LARGEST_BYTES:
            self._kept[key] = latest
            self._held.add(len(latest.body))
        while sum(len(it.body) for it in self._kept.values()) > ALL_BYTES:
            self._forget(next(iter(self._kept)))

    def _forget(self, key: ModelKey) -> None:
        if key in self._kept:
            self._held.add(-len(self._kept.pop(key).body))

    def _forget_all(self) -> None:
        for key in list(self._kept):
            self._forget(key)

    def _forget_unloaded(self, seen: ev.Seen) -> None:
        listed = {resident.name for resident in seen.residents}
        for key in [key for key in self._kept if key.server == seen.server]:
            # A list that was asked for before the model last answered or came back may lack it.
            is_current = not seen.problem and self._looked_at.get(key.server, 0) > self._kept[key].ended
            has_gone = is_current and key.model not in listed and not self._is_coming_back(key)
            if has_gone or not self._adapter_for(key):
                self._forget(key)

    def _is_coming_back(self, key: ModelKey) -> bool:
        is_owed = self._broker.arbiter.owed_recipe(key) is not None
        return is_owed or bool(self._broker.overview().servers[key.server].running)

    def _give_way(self, _: object) -> None:
        for task in self._reading:
            task.cancel()

    def _restore_began(self, restore: fx.Restore) -> None:
        self._slots_were_saved[restore.key] = bool(restore.recipe.get("slots"))

    def _restore_ended(self, ended: ev.RestoreEnded) -> None:
        key = ended.key
        has_its_slots = self._slots_were_saved.pop(key, False)
        adapter = self._adapter_for(key)
        if key not in self._kept or ended.error or ended.abandoned or not adapter:
            return
        self._kept[key].ended = time.monotonic()
        state = self._broker.overview()
        is_rendering = any(lease.idle_since is None for lease in state.leases)
        is_wanted = is_rendering or state.room_requests or state.held_requests or state.answering
        if not (has_its_slots or is_wanted or self._broker.is_leaving):
            task = self._broker.spawn(self._read(adapter, key, self._kept[key]))
            self._reading.add(task)
            task.add_done_callback(self._reading.discard)

    async def _read(self, adapter: Adapter, key: ModelKey, conversation: Conversation) -> None:
        """A failure costs only what it would have saved, and its message could quote the conversation."""
        fields = for_one_token(conversation)
        if fields is None:
            return
        steps = Steps(fields, len(conversation.body))
        began = time.monotonic()
        with contextlib.suppress(ServerError, aiohttp.ClientError, asyncio.TimeoutError):
            while not steps.are_over and await _is_loaded_for(adapter, conversation):
                sent = time.monotonic()
                was_read = await _send(adapter, conversation, steps.next())
                steps.took(time.monotonic() - sent)
                if was_read and steps.are_over:
                    self._on_read(key, time.monotonic() - began)


async def _is_loaded_for(adapter: Adapter, conversation: Conversation) -> bool:
    """Whether the model is there to stay, with the options that the request names, so that nothing is loaded."""
    staying = [it for it in (await adapter.look()).residents if it.recipe.get("left_s", 1) > 0]
    ready = [(it.name, it.shape) for it in staying if not (it.loading or it.busy)]
    load = await adapter.load_of(conversation.call)
    return load is not None and not load.inert and (load.model, load.shape) in ready


async def _send(adapter: Adapter, conversation: Conversation, fields: Fields) -> bool:
    async with adapter.http.post(
        adapter.url + conversation.call.path,
        params={"autoload": "false"} if adapter.kind == "llama.cpp" else None,
        json=fields,
        headers={name: text for name, text in conversation.headers.items() if name.lower() != "content-length"},
        allow_redirects=False,
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(LOAD_S),
    ) as reply:
        await reply.read()
    return reply.status == 200
