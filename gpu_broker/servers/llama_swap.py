"""llama-swap. It may host ComfyUI itself, under any name: that is never listed here, and "unload all" is never used."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import aiohttp

from ..core.facts import Load, Recipe, Resident
from . import llama_slots
from .base import ASK_S, EVERY_MODEL, LOAD_S, NO_CHAT_FLAGS, Adapter, Call, Listing, Offer, ServerError

UPSTREAM = "/upstream/"
UNLOAD = "/api/models/unload"
LLM_COMMAND = re.compile(r"llama[-_.]?(server|cpp)|\.gguf|vllm|kobold|tabby|whisper", re.IGNORECASE)
COMFYUI_COMMAND = re.compile(r"comfy\S*[/\\]main\.py|\bcomfy(\.exe)?\s.*\blaunch", re.IGNORECASE)


def _without_commands(data: bytes) -> bytes:
    try:
        answer = json.loads(data)
        return json.dumps(answer | {"running": [entry | {"cmd": ""} for entry in answer["running"]]}).encode()
    except (ValueError, LookupError, TypeError):
        return data


async def _first_model_status(reply: aiohttp.ClientResponse) -> bytes:
    """Return the list of models with which its stream of events opens, after lines of any length from its logs."""
    unfinished = b""
    async for chunk in reply.content.iter_any():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for event in [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]:
            if event["type"] == "modelStatus":
                return str(event["data"]).encode()
    return b"[]"


def _sees(command: str) -> bool | None:
    """Whether a command line starts a model with a projector, where that can be told."""
    words = {word.partition("=")[0] for word in command.split()}
    if words & {"--mmproj", "-mm", "--mmproj-url"}:
        return True
    return False if "llama-server" in command and words & {"--model", "-m"} else None


class LlamaSwap(Adapter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._comfyuis = {"comfyui_auto"}
        self._asked: dict[tuple[str, str], bool] = {}  # whether it is ComfyUI, by name and command
        self._selectors: dict[str, Mapping[str, Any]] = {}
        self._running: set[str] = set()
        self._unlisted: set[str] = set()

    async def _is_comfyui(self, entry: Mapping[str, Any]) -> bool:
        """Go by the command where that is clear, else ask the program itself, which is safe once it runs."""
        name = entry["model"]
        command = entry.get("cmd") or ""
        key = (name, command)
        if name == "comfyui_auto" or COMFYUI_COMMAND.search(command):
            return True
        if LLM_COMMAND.search(command):
            return False
        if key not in self._asked and entry["state"] == "ready":
            try:
                stats = await self.ask("GET", f"{UPSTREAM}{quote(name)}/system_stats", timeout_s=2)
                self._asked[key] = isinstance(stats, dict) and "system" in stats and "devices" in stats
            except ServerError as error:
                if error.status and error.status < 500:
                    self._asked[key] = False
        is_unsure = key not in self._asked
        return self._asked.get(key) or "comfy" in f"{name} {command}".lower() or (is_unsure and "main.py" in command)

    async def look(self) -> Listing:
        with self.reading():
            residents = []
            if not self.offers:
                await self.refresh()
            for entry in (await self.ask("GET", "/running"))["running"] or []:
                if entry["state"] in ("stopped", "shutdown"):
                    continue
                if await self._is_comfyui(entry):
                    self._comfyuis.add(entry["model"])
                    self.offers.pop(entry["model"], None)
                else:
                    self._comfyuis.discard(entry["model"])
                    residents.append(Resident(entry["model"], loading=entry["state"] != "ready"))
                    self._learn(entry["model"], entry.get("cmd") or "")
        self._running = {resident.name for resident in residents}
        return Listing(residents)

    def _learn(self, name: str, command: str) -> None:
        if offer := self.offers.get(name):
            offer.vision = _sees(command) if offer.vision is None else offer.vision
            offer.chats = offer.chats and NO_CHAT_FLAGS.isdisjoint(command.split())

    async def _configured(self) -> list[Mapping[str, Any]]:
        """Return its models as its own page gets them. Older versions give the aliases nowhere else."""
        with contextlib.suppress(ServerError), self.reading():
            return list(json.loads(await self._ask_once("GET", "/api/events", None, ASK_S, read=_first_model_status)))
        return []

    async def refresh(self) -> None:
        with self.reading():
            offers = {}
            selectors = {}
            is_older = True
            for entry in (await self.ask("GET", "/v1/models"))["data"] or []:
                about = (entry.get("meta") or {}).get("llamaswap") or {}
                inputs = (entry.get("architecture") or {}).get("input_modalities")
                offer = offers[entry["id"]] = replace(self.offers.get(entry["id"]) or Offer(entry["id"]), slots=None)
                offer.aliases = about.get("aliases") or ()
                offer.vision = "image" in inputs if inputs else offer.vision or None  # a projector may be added
                offer.remote = about.get("type") == "peer" or "peerID" in about
                is_older &= about.get("type") != "model"
                if about.get("type") == "selector":
                    selectors[entry["id"]] = about
            listed = set(offers)
            configured = await self._configured() if is_older else []
            for entry in configured:
                if entry.get("aliases"):
                    offers.setdefault(entry["id"], Offer(entry["id"])).aliases = entry["aliases"]
        not_models = {*self._comfyuis, *(alias for offer in offers.values() for alias in offer.aliases)}
        self.offers = {name: offer for name, offer in offers.items() if name not in not_models}
        self._unlisted = offers.keys() - listed
        self._selectors = selectors
        for name, selector in selectors.items():
            offers[name].remote = any(offers[it].remote for it in selector.get("targets") or () if it in offers)

    async def catalog(self) -> list[Offer]:
        """Only a model that is running can be asked what it does, since asking would start any other."""
        await self.refresh()
        for resident in (await self.look()).residents:
            if not resident.loading and (offer := self.offers.get(resident.name)):
                await llama_slots.describe(self, offer, f"{UPSTREAM}{quote(offer.name)}/props")
        return [offer for offer in self.offers.values() if offer.name not in self._unlisted]

    def censor(self, path: str) -> Callable[[bytes], bytes] | None:
        return _without_commands if path == "/running" else None  # they may hold keys

    def dismissed(self, call: Call) -> str | None:
        if (call.method, call.path) in (("GET", "/unload"), ("POST", UNLOAD)):
            return EVERY_MODEL
        unloads = call.method == "POST" and call.path.startswith(f"{UNLOAD}/")
        return self.canonical(call.path.removeprefix(f"{UNLOAD}/")) if unloads else None

    def _selected(self, selector: Mapping[str, Any]) -> str | None:
        """Return the model that a selector stands for just now, if that can be told."""
        targets = [self.canonical(target) for target in selector.get("targets") or ()]
        if selector.get("strategy") == "warm":
            targets = [target for target in targets if target in self._running] or targets
        elif selector.get("strategy") != "pin" and not all(self.offers.get(it, Offer(it)).remote for it in targets):
            return None
        return targets[0] if targets else None

    async def load_of(self, call: Call) -> Load | None:
        name = call.model
        if call.path.startswith(UPSTREAM):
            rest = call.path.removeprefix(UPSTREAM)
            names = [*self._comfyuis, *(it for offer in self.offers.values() for it in (offer.name, *offer.aliases))]
            name = max((n for n in names if f"{rest}/".startswith(f"{n}/")), key=len, default=rest.partition("/")[0])
        if name in self._comfyuis or call.path.startswith("/comfyui/"):
            return None
        if not name:
            return await super().load_of(call)
        load = await self.load_named(name)
        if load.model in self._selectors:
            selected = self._selected(self._selectors[load.model])
            if not selected:
                return Load(load.model, as_is=True)
            load = await self.load_named(selected)
        return Load(load.model, inert=True) if self.offers.get(load.model, Offer("")).remote else load

    async def is_busy(self, resident: Resident) -> bool:
        """Ask the server behind it, which can tell if it is a llama-server."""
        slots = [] if resident.loading else await llama_slots.read(self, f"{UPSTREAM}{quote(resident.name)}/slots")
        return any(slot.get("is_processing") for slot in slots)

    async def unload(self, resident: Resident) -> None:
        await self.ask("POST", f"{UNLOAD}/{quote(resident.name)}", timeout_s=30)

    async def restore(self, model: str, recipe: Recipe, resident: Resident | None) -> None:
        try:
            await self.ask("GET", f"{UPSTREAM}{quote(model)}/", timeout_s=LOAD_S)
        except ServerError:
            back = await self.find(model)
            if back is None or back.loading:
                raise  # otherwise the server behind it merely has no front page
