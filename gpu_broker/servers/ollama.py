"""Ollama.

Copies of a model share one runner, which is listed under whichever name came first. Here they all go by the first
name that the broker met, so that a chat, a `keep` entry and a debt agree on it.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.units import to_mib
from ..core.facts import Load, Recipe, Resident
from .base import LOAD_S, Adapter, Call, Hopeless, Listing, Offer, ServerError
from .ollama_model import DEFAULT_CONTEXT, Model, is_zero

MAY_LOAD = re.compile(r"/api/(generate|chat|embed|embeddings)|/v1/(?!models\b|.*/(count|input)_tokens$).+")
DEFAULT_CONTEXT_FROM_MIB = {47 << 10: 262144, 23 << 10: 32768, 0: DEFAULT_CONTEXT}  # by all cards' memory
DECORATION = re.compile(r"^(\w+://)?(registry\.ollama\.ai/)?(library/)?|\s*:\s*local$", re.IGNORECASE)
SLACK_S = 10


def _is_cloud(name: str) -> bool:
    return name.strip().lower().endswith((":cloud", "-cloud"))


class Ollama(Adapter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._models: dict[str, Model] = {}
        self._digests: dict[str, str] = {}
        self._remote: set[str] = set()
        self._plain_loads: dict[str, Load] = {}  # for requests with no options, until the next look
        self._first_names: dict[str, None] = {}  # in the order in which they were met

    async def version(self) -> str:
        with self.reading():
            return str((await self.ask("GET", "/api/version"))["version"])

    def _spelling(self, name: str) -> str:
        if name in self.offers:
            return name
        if f"{name}:latest" in self.offers:
            return f"{name}:latest"
        name = DECORATION.sub("", name.strip())
        name += "" if ":" in name.rpartition("/")[2] else ":latest"
        return next((known for known in (*self.offers, *self._models) if known.lower() == name.lower()), name)

    def canonical(self, name: str) -> str:
        name = self._spelling(name)
        digest = self._digests.get(name)
        for first in self._first_names:
            if digest and self._digests.get(first) == digest:
                return first
        return name

    def adopt(self, model: str) -> None:
        self._first_names[model] = None

    async def _listed_as(self, entry: Mapping[str, Any]) -> str:
        """Return a listed model's name. The tags are read again if it is new, or if copies could matter."""
        name = entry["name"]
        digest = entry.get("digest", "")
        unknown = {*self._first_names, *map(self._spelling, self.config.keep)} - self._digests.keys() - {name}
        if unknown or self._digests.get(name) != digest or self.canonical(name) != name:
            with contextlib.suppress(ServerError):
                await self.refresh()
        self._digests.setdefault(name, digest)
        name = self.canonical(name)
        self.adopt(name)
        return name

    async def _model(self, name: str, digest: str) -> Model:
        model = self._models.setdefault(name, Model())
        if model.capabilities is None or model.digest != digest:
            with contextlib.suppress(ServerError), self.reading():
                model.describe(digest, await self.ask("POST", "/api/show", {"model": name}))
        return model

    async def lacks(self, name: str) -> bool:
        try:
            if not _is_cloud(name):
                await self.ask("POST", "/api/show", {"model": name})
        except ServerError as error:
            return error.status == 404
        return False

    async def look(self) -> Listing:
        self._plain_loads.clear()
        answers = {name: model.answers for name, model in self._models.items()}
        with self.reading():
            residents = []
            for entry in (await self.ask("GET", "/api/ps"))["models"] or []:
                name = await self._listed_as(entry)
                model = await self._model(name, entry.get("digest", ""))
                resident = model.resident(name, entry, current=answers.get(name, 0) == model.answers)
                offer = self.offers.get(name)
                residents.append(replace(resident, estimate_mib=offer.estimate_mib if offer else None))
        for name in answers.keys() - {resident.name for resident in residents}:
            if self._models[name].answers == answers[name]:
                self._models[name].forget_runner()
        return Listing(residents, files={resident.name: self._models[resident.name].file for resident in residents})

    async def refresh(self) -> None:
        with self.reading():
            entries = (await self.ask("GET", "/api/tags"))["models"] or []
            self._remote = {entry["name"] for entry in entries if entry.get("remote_host")}
            self._digests = {entry["name"]: entry.get("digest", "") for entry in entries}
            self._first_names = {name: None for name in self._first_names if name in self._digests}
            self.offers = {}
            for entry in entries:
                quantization = (entry.get("details") or {}).get("quantization_level", "")
                self.offers[entry["name"]] = Offer(entry["name"], (), None, to_mib(entry["size"]), quantization)

    async def catalog(self) -> list[Offer]:
        await self.refresh()
        offers = []
        for offer in list(self.offers.values()):
            model = await self._model(offer.name, self._digests.get(offer.name, ""))
            aliases = [offer.name.removesuffix(":latest")] if offer.name.endswith(":latest") else []
            remote = offer.name in self._remote or _is_cloud(offer.name)
            offers.append(replace(offer, aliases=aliases, remote=remote, stops=model.stops))
            if model.capabilities:
                offers[-1].vision = "vision" in model.capabilities
                offers[-1].chats = "completion" in model.capabilities
        return offers

    def inspects(self, method: str, path: str) -> bool:
        return method == "POST" and bool(MAY_LOAD.fullmatch(path))

    def dismissed(self, call: Call) -> str | None:
        fields = call.fields or {}
        empty = call.path in ("/api/generate", "/api/chat") and not (fields.get("prompt") or fields.get("messages"))
        return self.canonical(call.model) if empty and call.model and is_zero(fields.get("keep_alive")) else None

    async def load_of(self, call: Call) -> Load | None:
        if not self.inspects(call.method, call.path):
            return None
        name = self.canonical(call.model)
        is_plain = not call.path.startswith("/api/") or {"options", "shift"}.isdisjoint(call.fields or ())
        if is_plain and name in self._plain_loads:
            return self._plain_loads[name]
        load = await super().load_of(call)
        if load is None:
            return None
        if load.model in self._remote or _is_cloud(load.model):
            return Load(load.model, inert=True)
        if load.model not in self.offers:
            return load
        self.adopt(load.model)
        model = await self._model(load.model, self._digests.get(load.model, ""))
        options = model.runner_options(call)
        context = options.get("num_ctx") or model.own_context or self._default_context()
        cache = model.cache_mib_per_token * max(0, model.clamp(context) - DEFAULT_CONTEXT)
        estimate = load.estimate_mib and load.estimate_mib + int(cache)
        load = Load(load.model, model.shape(options), estimate_mib=estimate, cpu_only=options.get("num_gpu") == 0)
        if is_plain:
            self._plain_loads[load.model] = load
        return load

    def _default_context(self) -> int:
        """Go by what has been seen, since the server can be told another."""
        by_memory = next(context for least, context in DEFAULT_CONTEXT_FROM_MIB.items() if self.gpu_mib() >= least)
        return max((model.largest_default for model in self._models.values()), default=0) or by_memory

    def answered(self, call: Call, load: Load) -> None:
        if model := self._models.get(load.model):
            keep_alive = (call.fields or {}).get("keep_alive") if call.path.startswith("/api/") else None
            model.answered(model.runner_options(call), keep_alive)

    async def onto_cpu(self, call: Call, body: bytearray) -> bytearray:
        """A request that names no `num_gpu` takes the runner as it is, which serves the routes with no options."""
        if not call.path.startswith("/api/"):
            await self.ask("POST", "/api/generate", {"model": call.model, "options": {"num_gpu": 0}}, LOAD_S)
            return body
        fields = json.loads(body)
        given = [fields.pop(key) for key in list(fields) if key.lower() == "options"]
        options = given[-1] if given and isinstance(given[-1], dict) else {}
        return bytearray(json.dumps(fields | {"options": options | {"num_gpu": 0}}), "ascii")

    async def unload(self, resident: Resident) -> None:
        try:  # this route unloads embedding models too; /api/embed would load them first
            await self.ask("POST", "/api/generate", {"model": resident.name, "keep_alive": 0})
        except ServerError as error:
            if error.status != 404:
                raise
            cause = f"{resident.name} was deleted while it was loaded, so {self} cannot unload it"
            raise Hopeless(f"{cause}. Restart Ollama.") from None

    async def restore(self, model: str, recipe: Recipe, resident: Resident | None) -> None:
        if resident is None:
            recipe = await self._load_with_context(model, recipe)
            resident = await self.find(model)
        else:
            recipe = {**recipe, **{key: resident.recipe[key] for key in ("options", "shift")}}
        if resident is None or resident.recipe["keep_alive"] == -1:
            return
        if recipe.get("keep_alive") == -1:
            await self._load(model, recipe)
        elif resident.recipe["left_s"] + SLACK_S < recipe.get("left_s", 0):
            await self._load(model, {**recipe, "keep_alive": recipe["left_s"]})

    async def _load_with_context(self, model: str, recipe: Recipe) -> Recipe:
        """Load it, and return the recipe that it now runs with.

        A context that may have been the default is asked for only if a plain load gives less, as when Ollama runs out
        of memory. Asking at once could make the next plain request reload.
        """
        options = dict(recipe.get("options") or {})
        context = options.pop("num_ctx") if recipe.get("maybe_plain") else recipe.get("context")
        plain = {**recipe, "options": options}
        await self._load(model, plain)
        if "num_ctx" in options or not self.lost_context(model, {"context": context}, await self._context(model)):
            return plain
        exact = {**recipe, "options": options | {"num_ctx": context}}
        try:
            await self._load(model, exact)
        except ServerError as error:
            if error.status != 500:
                raise
            await self._load(model, plain)
            return plain
        return exact

    async def _context(self, model: str) -> int | None:
        resident = await self.find(model)
        return resident.recipe["context"] if resident else None

    async def shortfall(self, model: str, recipe: Recipe) -> str:
        cure = "Ollama found too little free VRAM. Close what else uses the GPU, and load the model again."
        return self.lost_context(model, recipe, await self._context(model), cure)

    async def _load(self, model: str, recipe: Recipe) -> None:
        options = dict(recipe.get("options") or {})
        shift = {} if recipe.get("shift") is None else {"shift": recipe["shift"]}
        body = {"model": model} | shift | {key: recipe[key] for key in ("options", "keep_alive") if recipe.get(key)}
        await self.ask("POST", "/api/embed" if recipe.get("embedding") else "/api/generate", body, LOAD_S)
        self._models.setdefault(model, Model()).answered(options | shift, recipe.get("keep_alive"))
