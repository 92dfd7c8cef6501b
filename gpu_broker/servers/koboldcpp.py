"""KoboldCpp. Its /api/ps and /props are imitations, so only its own routes are believed.

It changes models by restarting itself: it says yes, serves on for a moment, closes its port, and opens it again when
it is ready. With --routermode the port stays open and answers 502 meanwhile, and a chat may name the file to switch to.
No other request loads anything. Only its list of options tells what it can switch to: forks reuse its version numbers.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from ..core.facts import Load, Recipe, Resident
from .base import LOAD_S, Adapter, Call, Hopeless, Listing, Offer, ServerError
from .command import Command

RELOAD = "/api/admin/reload_config"
NOTHING = "unload_model"
INITIAL = "initial_model"
MODEL_KINDS = ("llm", "txt2img", "transcribe", "tts", "embeddings", "music")
NEEDS_NO_MODEL = re.compile(r"/api/(show|admin/.*|extra/(abort|generate/check|websearch|(data|multiplayer)/.*))|/mcp")
REACT_S = 15  # from its yes to the closing of its port
EMPTY_START_S = 60
WAY_BACK = "Put the model's file, or its saved config under the same name, in the --admindir folder"


class KoboldCpp(Command):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._about: Mapping[str, Any] = {}
        self._loaded = ""  # in its own words
        self._stands_for: dict[str, str] = {}  # a model that came back in place of the one that was asked for
        self._file = ""  # that the model was loaded from, where that is known
        self._options: list[str] = []  # what it offers to switch to
        self._switch: tuple[str, float] | None = None  # to which file, and until when a closed port means only that

    @property
    def steps_aside_whole(self) -> bool:
        return True

    async def version(self) -> str:
        return str(self._about.get("version", ""))

    async def _read(self) -> str:
        """Return the loaded model's name, or nothing. Without the password it gives one name, loaded or not."""
        with self.reading():
            about = await self.ask("GET", "/api/extra/version")
            if about["result"] != "KoboldCpp":
                raise ValueError
            name = str((await self.ask("GET", "/api/v1/model"))["result"])
            self._about = about
            if about.get("admin"):
                self._options = list(await self.ask("GET", "/api/admin/list_options"))
            if about.get("llm", name != "inactive"):
                return name
            return self.name if any(map(about.get, MODEL_KINDS)) else ""

    def _is_switching(self, error: ServerError) -> bool:
        return error.status in (None, 502) and self._switch is not None and time.monotonic() <= self._switch[1]

    async def look(self) -> Listing:
        try:
            loaded = await self._read()
        except ServerError as error:
            if not (self._switch and self._is_switching(error)):
                raise
            loading = [] if self._switch[0] == NOTHING else [Resident(self.only_model, loading=True)]
            return Listing(loading, autoloads=False)
        if loaded and not (self._switch and self._switch[0] != NOTHING):
            self.only_model = self._stands_for.get(loaded, loaded)
        if loaded:
            self._file = self._file if self._loaded in ("", loaded) or self._switch else ""
            self._loaded = loaded
            self.offers = {self.only_model: Offer(self.only_model, [loaded], bool(self._about.get("vision")))}
        elif self._switch and self._switch[0] == NOTHING:
            self._switch = None
        self.cannot_unload = self._obstacle(loaded)
        resident = Resident(self.only_model, stuck=self.cannot_unload, recipe={"model": loaded, "file": self._file})
        return Listing([resident] if loaded else [], autoloads=False)

    async def is_away(self) -> bool:
        try:
            return not await self._read()
        except ServerError as error:
            return bool(self._switch or (self.config.start and not error.silent))

    def _file_named_for(self, loaded: str) -> str:
        return next((it for it in self._options if PureWindowsPath(it).stem == loaded.removeprefix("koboldcpp/")), "")

    def _way_back(self, loaded: str, known_file: str = "") -> str:
        files = (known_file, self._file, INITIAL, self._file_named_for(loaded))
        return next((file for file in files if file in self._options and file != NOTHING), "")

    def _obstacle(self, loaded: str) -> str:
        if self.config.stop:
            return ""
        if self._about.get("admin") == 2 and not self._options:
            return self.way_out("Put its --adminpassword in a variable, and name that in api_key_env")
        if not (self._about.get("admin") and NOTHING in self._options):
            return self.way_out("Start it with --admin --admindir FOLDER, naming a folder that exists")
        if loaded and not self._way_back(loaded):
            return self.way_out(f"{WAY_BACK}, or update KoboldCpp", "could not load its model again, so it stays")
        return ""

    async def catalog(self) -> list[Offer]:
        return await Adapter.catalog(self)

    def _file_asked_for(self, call: Call) -> str | None:
        if call.method == "POST" and call.path == RELOAD:
            return str((call.fields or {}).get("filename"))
        switches = self._about.get("router") and call.model in self._options and call.model != self._file
        return call.model if switches else None

    def dismissed(self, call: Call) -> str | None:
        return self.only_model if self._file_asked_for(call) == NOTHING else None

    async def load_of(self, call: Call) -> Load | None:
        if self._file_asked_for(call):
            return Load(self.only_model, shape="another model", as_is=True)
        return None if call.only_counts or NEEDS_NO_MODEL.fullmatch(call.path) else await super().load_of(call)

    def answered(self, call: Call, load: Load) -> None:
        if file := self._file_asked_for(call):
            self._file = file
            self._switch = (file, time.monotonic() + REACT_S) if call.path == RELOAD else None
            self._loaded = self._loaded if self._switch else ""  # the router has switched already
            self._stands_for.clear()

    async def is_busy(self, resident: Resident) -> bool:
        if resident.loading:
            return False
        with self.reading():
            load = await self.ask("GET", "/api/extra/perf")
            return bool(load["queue"] or not load["idle"])

    async def save(self, resident: Resident) -> Recipe:
        await super().save(resident)
        return {} if resident.loading else {"context": await self._context()}

    async def _context(self) -> int | None:
        with contextlib.suppress(ServerError), self.reading():
            return int((await self.ask("GET", "/api/extra/true_max_context_length"))["value"])
        return None

    async def _reload(self, file: str, seconds: float) -> None:
        with self.reading():
            if not (await self.ask("POST", RELOAD, {"filename": file}))["success"]:
                raise Hopeless(f"{self} refused to switch to {file}. Its log says why.")
        self._switch = file, time.monotonic() + seconds

    async def unload(self, resident: Resident) -> None:
        await (super().unload(resident) if self.config.stop else self._reload(NOTHING, EMPTY_START_S))

    async def _until_open(self) -> str:
        while True:
            try:
                return await self._read()
            except ServerError as error:
                if not self._is_switching(error):
                    raise
            await asyncio.sleep(0.05)

    async def _load(self, file: str) -> str:
        """Switch to a file, and return the name of the model that this gave."""
        before = await self._until_open()
        await self._reload(file, LOAD_S)
        deadline = time.monotonic() + REACT_S
        with contextlib.suppress(ServerError):
            while await self._read() == before and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        loaded = await self._until_open()
        if not loaded:
            self._switch = None
            raise ServerError(f"{self} failed to load {file}. Its log says why.")
        self._file = file
        return loaded

    async def restore(self, model: str, recipe: Recipe, resident: Resident | None) -> None:
        self.only_model = model
        if self.config.start:
            await super().restore(model, recipe, resident)
        loaded = await self._until_open()
        if not loaded:
            wanted = recipe.get("model") or self._loaded
            named = self._file_named_for(wanted)
            file = self._way_back(wanted, recipe.get("file", ""))
            if not file:
                raise ServerError(f"{self} offers no file to load {wanted} from. {WAY_BACK}.")
            loaded = await self._load(file)
            if named and loaded != wanted:  # it had been switched away from the model that it started with
                loaded = await self._load(named)
        self._stands_for = {loaded: model}
        self._loaded = loaded
        self._switch = None

    async def shortfall(self, model: str, recipe: Recipe) -> str:
        if recipe.get("model") not in (None, "", self._loaded):
            return (
                f"{self.name} came back with {self._loaded}, not {recipe['model']}, since it does not say which file "
                "that was loaded from. Switch models through the proxy, or name the file as the model is named."
            )
        return self.lost_context(model, recipe, await self._context())
