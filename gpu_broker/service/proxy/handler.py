"""The proxy: works out what a request would load, waits for the arbiter to let it pass, and relays it."""

from __future__ import annotations

import asyncio
import functools
import posixpath
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote, unquote

from aiohttp import web

from ...core import effects as fx
from ...core import events as ev
from ...core.facts import BACKGROUND, INTERACTIVE, Load, ModelKey
from ...servers.base import Adapter, Call, ServerError, Stopped
from ...servers.kinds import KINDS
from ..broker import Broker
from ..http import limits
from ..http.errors import Refusal
from ..warm.conversation import Conversation
from ..warm.reader import WarmReturn
from . import model_lists
from .fields import Body, read_fields, with_model
from .heartbeat import beat_for
from .relay import RETRY_S, STARTING_S, Relay, Route
from .under_way import PostsUnderWay

BACKGROUND_ROUTE = re.compile(r"/(embed|embeddings?|rerank|reranking)$")
ANSWER_ROUTE = re.compile(r"/(chat|generate|completions?|responses|messages)$")  # vectors from two models do not mix
CLIMBS = re.compile(r"[/\\]\.\.([/\\]|$)")
LONGEST_MODEL_NAME = 512


@functools.lru_cache(256)
def plain_path(target: str) -> str:
    """Return the path as a lenient server would route it."""
    return posixpath.normpath("/" + unquote(target.partition("?")[0]).lstrip("/"))


@functools.lru_cache(256)
def _climbs(target: str) -> bool:
    return bool(CLIMBS.search(unquote(target.partition("?")[0])))


def _priority(request: web.BaseRequest, path: str) -> int:
    text = request.headers.get("X-Priority")
    if text is None:
        return BACKGROUND if BACKGROUND_ROUTE.search(path) else INTERACTIVE
    if not re.fullmatch(r"[0-9]{1,3}", text) or int(text) > limits.MAX_PRIORITY:
        wanted = f"a whole number up to {limits.MAX_PRIORITY}: 10 is interactive, 5 background, 1 maintenance"
        raise Refusal(400, "bad_input", f"X-Priority must be {wanted}.")
    return int(text)


def _call(request: web.BaseRequest, target: str, body: Body) -> Call:
    fields = read_fields(body, request.headers.get("Content-Type", ""))
    call = Call(request.method, plain_path(target), request.query if "?" in target else {}, fields)
    if len(call.model) > LONGEST_MODEL_NAME:
        raise Refusal(400, "bad_input", f"model: a name has at most {LONGEST_MODEL_NAME} characters.")
    return call


async def _came_up(adapter: Adapter) -> bool:
    """Give a server that is not running a moment, and return whether that changed anything."""
    deadline = time.monotonic() + STARTING_S
    was_stopped = False
    while time.monotonic() < deadline:
        try:
            await adapter.look()
        except Stopped:
            was_stopped = True
            await asyncio.sleep(RETRY_S)
            continue
        except ServerError:
            pass
        return was_stopped
    return False


async def _redirected(relay: Relay, call: Call, body: bytearray, admitted: fx.Admit, asked: Load) -> Body:
    """Return the body for a request that is to be answered by a fallback, or on the CPU."""
    try:
        if admitted.fallback:
            relay.reply_headers["X-Fallback-From"] = quote(asked.model, ":/")
            relay.reply_headers["X-Fallback-Model"] = quote(admitted.fallback, ":/")
            return with_model(body, admitted.fallback)
        relay.reply_headers["X-Fallback-Device"] = "cpu"
        return await relay.adapter.onto_cpu(call, body)
    except ValueError as error:
        raise Refusal(400, "bad_input", f"The body is not JSON: {error}.") from None
    except ServerError as error:
        raise Refusal(502, "load_failed", f"{call.model} could not be loaded onto the CPU: {error}") from None


class Proxy:
    def __init__(self, broker: Broker, held: limits.HeldBytes, warm: WarmReturn) -> None:
        self.broker = broker
        self.posts = PostsUnderWay()
        self._held = held
        self._warm = warm

    async def handle(
        self, request: web.BaseRequest, route: Route, reply_headers: dict[str, str], token_headers: Sequence[str]
    ) -> web.StreamResponse:
        broker = self.broker
        is_post = request.method != "GET"
        is_chat_client = "X-Restore" not in request.headers and not broker.callers.is_announced(request)
        adapter = broker.adapters.get(route.server) or await self.find(route.server, waits=is_post and is_chat_client)
        if _climbs(route.target):
            raise Refusal(400, "bad_input", "A proxied path may not hold '..'.")
        relay = Relay(request, adapter, route, reply_headers, token_headers)
        path = plain_path(route.target)
        body = bytearray() if adapter.inspects(request.method, path) else None  # None: it is streamed through
        if is_post:
            self.posts.add(request)
        try:
            if body is not None:
                await self._read(request, body)
            # An announcement may follow the headers.
            if is_chat_client and not (broker.proxy_use.is_used or broker.callers.is_announced(request)):
                broker.proxy_use.note_request()
            call = _call(request, route.target, body or b"")
            if not is_post and request.headers.get("Upgrade", "").lower() == "websocket":
                from .websockets import WebSocketRelay

                return await WebSocketRelay(broker, relay, call, _priority(request, path), self._held).run()
            if dismissed := adapter.dismissed(call):
                relay.on_accepted = lambda: broker.dismiss(route.server, dismissed)
                if broker.arbiter.owed_recipe(ModelKey(route.server, dismissed)) is not None:
                    relay.on_accepted()  # a server refuses to unload what the broker has evicted already
            elif load := await adapter.load_of(call):
                # What a server that is not running would load is unknown, so it is waited for before it is judged.
                if load.inert and is_chat_client and await _came_up(adapter):
                    load = await adapter.load_of(call) or load
                relay.waits_for_start = is_chat_client and not load.inert
                return await self._run_job(relay, call, load, body)
            elif not is_post and adapter.steps_aside_whole and path in model_lists.ROUTES:
                answer = await broker.lists.last_good(request, adapter, path, showed_token=bool(token_headers))
                if answer is not None:
                    return web.json_response(answer, headers=reply_headers | {"X-Stepped-Aside": "yes"})
            relay.censor = adapter.censor(path)
            return await relay.run(body)
        except Refusal as refusal:
            return await relay.fail(refusal, path)
        finally:
            self._held.add(-len(body or b""))
            self.posts.discard(request)

    async def find(self, name: str, *, waits: bool = False) -> Adapter:
        """With `waits`, a server that would be found under this name is given a moment to start."""
        broker = self.broker
        may_come = waits and broker.servers.are_searched_for and name.startswith(tuple(KINDS))
        deadline = time.monotonic() + (STARTING_S if may_come else 0)
        while name not in broker.adapters:
            await broker.servers.discover()
            if name in broker.adapters:
                break
            if time.monotonic() >= deadline:
                known = ", ".join(broker.adapters) or "none yet"
                raise Refusal(404, "no_server", f"No server is named {name!a}. The broker knows: {known}.")
            await asyncio.sleep(RETRY_S)
        return broker.adapters[name]

    async def read_call(self, request: web.BaseRequest, target: str) -> Call:
        """Read a request for what it would load, keeping nothing of its body."""
        body = bytearray()
        try:
            await self._read(request, body)
            return _call(request, target, body)
        finally:
            self._held.add(-len(body))

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        while max(len(body), request.content_length or 0) <= limits.PROXY_BODY_BYTES:
            self._held.check()
            chunk = await request.content.readany()
            body += chunk
            self._held.add(len(chunk))
            if request.content.at_eof() and len(body) <= limits.PROXY_BODY_BYTES:
                return
        raise Refusal(413, "too_large", f"The body is larger than {limits.PROXY_BODY_BYTES >> 20} MiB.")

    async def _fallbacks(self, adapter: Adapter, call: Call, load: Load) -> list[Load]:
        if not call.fields or "model" not in call.fields or not ANSWER_ROUTE.search(call.path):
            return []
        listed = [names for asked, names in adapter.config.fallbacks.items() if adapter.canonical(asked) == load.model]
        calls = [replace(call, fields={**call.fields, "model": name}) for names in listed for name in names]
        loads = [await adapter.load_of(other) for other in calls]
        return [other for other in loads if other and not (other.inert or other.as_is)]

    async def _arrival(self, relay: Relay, call: Call, load: Load) -> ev.RequestArrived:
        adapter = relay.adapter
        headers = relay.request.headers
        priority = _priority(relay.request, call.path)
        fallbacks = await self._fallbacks(adapter, call, load) if adapter.config.fallbacks else []
        is_announced = self.broker.callers.take_announcement(relay.request)
        restore = not is_announced and headers.get("X-Restore", "").lower() not in ("no", "false", "0")
        may_use_cpu = (
            adapter.config.cpu_after_s is not None and restore and load.model and ANSWER_ROUTE.search(call.path)
        )
        return ev.RequestArrived(
            limits.new_job(self.broker.arbiter, headers.get("X-Job-Id"), "X-Job-Id"),
            adapter.name,
            load,
            priority=priority,
            declared_priority="X-Priority" in headers,
            lease_id=headers.get("X-Lease-Id"),
            restore=restore,
            fallbacks=fallbacks,
            cpu_after_s=adapter.config.cpu_after_s if may_use_cpu else None,
        )

    async def _answer(
        self, relay: Relay, call: Call, body: bytearray | None, arrival: ev.RequestArrived, admitted: fx.Admit
    ) -> web.StreamResponse:
        adapter = relay.adapter
        load = next((other for other in arrival.fallbacks if other.model == admitted.fallback), arrival.load)
        relay.adapter = self.broker.servers.get(adapter.name) or adapter  # the config may have changed meanwhile
        relay.on_accepted = lambda: adapter.answered(call, load)
        relay.on_progress = lambda: self.broker.dispatch(ev.Progressed(arrival.id))
        if body and (admitted.fallback or admitted.on_cpu):
            return await relay.run(await _redirected(relay, call, body, admitted, arrival.load))
        try:
            return await relay.run(body)
        finally:  # an answer that its reader stops leaves a conversation too
            if body and relay.accepted_headers is not None and arrival.restore and not (load.inert or load.as_is):
                turn = Conversation(
                    call=call, body=body, headers=relay.accepted_headers, arrived=relay.began, ended=time.monotonic()
                )
                asyncio.get_running_loop().call_soon(self._warm.remember, ModelKey(adapter.name, load.model), turn)

    async def _run_job(self, relay: Relay, call: Call, load: Load, body: bytearray | None) -> web.StreamResponse:
        broker = self.broker
        arrival = await self._arrival(relay, call, load)
        job_id = relay.reply_headers["X-Job-Id"] = arrival.id
        held_since = None

        def on_held() -> None:
            nonlocal held_since
            held_since = time.monotonic()
            if broker.config.heartbeat_after_s and (beat := beat_for(relay.request, call)):
                relay.keep_alive(beat, broker.config.heartbeat_after_s)

        task = asyncio.current_task()
        cuts = []

        def cut(effect: fx.Refuse) -> None:
            cuts.append(effect)
            if task:
                task.cancel()

        broker.callers.add(job_id, relay.request, cut)
        try:
            verdict = await broker.decide(arrival, job_id, on_held)
            held_since = None
            if isinstance(verdict, fx.Refuse):
                raise Refusal.of(verdict)
            assert isinstance(verdict, fx.Admit)
            return await self._answer(relay, call, body, arrival, verdict)
        except Refusal as refusal:
            relay.error = refusal.message
            raise
        except asyncio.CancelledError:
            relay.error = cuts[0].message if cuts else "the client hung up"
            if cuts:
                raise Refusal.of(cuts[0]) from None
            if held_since is not None:
                waited = f"after waiting {time.monotonic() - held_since:.0f} s"
                broker.feed.tell("gave_up", f"The client of a request for {load.model!a} gave up {waited}.")
            raise
        finally:
            relay.stop_heartbeat()
            broker.callers.remove(job_id)
            # A reply that is returned whole is sent first.
            asyncio.get_running_loop().call_soon(broker.dispatch, ev.RequestEnded(job_id, relay.error))
