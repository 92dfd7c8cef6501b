"""What every adapter provides, and the HTTP calls that they share."""

from __future__ import annotations

import asyncio
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from ..config.addresses import is_local
from ..config.schema import ServerConfig
from ..core.facts import Load, Recipe, Resident
from ..system.closed_ports import is_closed

ASK_S = 5
LOAD_S = 600
RETRY_PAUSES_S = (0.02, 0.2)
EVERY_MODEL = "*"
IMITATED = ("ollama", "llama.cpp")
NO_CHAT_FLAGS = {"--embedding", "--embeddings", "--rerank", "--reranking"}
NAMED_LIKE_NO_CHAT = re.compile(r"embed|rerank|minilm|whisper|comfyui|(?<![a-z0-9])(?:bge|gte|e5)(?![a-z0-9])", re.I)
FILE_MARGIN = 1.2  # a loaded model holds its cache and buffers as well as its weights


class ServerError(Exception):
    """The server did not do what was asked."""

    def __init__(self, message: str, status: int | None = None, *, silent: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.silent = silent


class Stopped(ServerError):
    """The address refuses connections, so nothing there holds memory. A timeout never shows that."""


class Hopeless(ServerError):
    """Asking again cannot help."""


class WrongKind(ServerError):
    """Something else answers at the address."""


@dataclass
class Listing:
    residents: Sequence[Resident]
    capacity: int | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # by model, as on its process's command line
    autoloads: bool = True  # a request loads its model


@dataclass
class Offer:
    """A model that the server can load."""

    name: str
    aliases: Sequence[str] = ()
    vision: bool | None = None  # None: the server does not say
    file_mib: int | None = None
    quantization: str = ""
    remote: bool = False  # the server passes its requests on to another machine, as for a cloud model
    chats: bool | None = None  # whether it writes text; where the server does not say, its name decides
    stops: Sequence[str] = ()  # its own stop sequences, which those of a request would replace
    slots: int | None = None  # how many requests it answers at once, if it is loaded and the server says

    def __post_init__(self) -> None:
        if self.chats is None:
            self.chats = not NAMED_LIKE_NO_CHAT.search(self.name)

    @property
    def estimate_mib(self) -> int | None:
        return int(self.file_mib * FILE_MARGIN) if self.file_mib else None


@dataclass
class Call:
    """A proxied request, as far as the broker looks into it."""

    method: str
    path: str
    query: Mapping[str, str]
    fields: Mapping[str, Any] | None  # the few of the body's that matter; None if it cannot be read

    @property
    def model(self) -> str:
        name = (self.fields or {}).get("model") or self.query.get("model")
        return name if isinstance(name, str) else ""

    @property
    def only_counts(self) -> bool:
        return self.path.endswith(("/count_tokens", "/input_tokens"))


@dataclass(eq=False, repr=False)
class Adapter(ABC):
    name: str
    config: ServerConfig
    http: aiohttp.ClientSession
    config_path: str
    offers: dict[str, Offer] = field(default_factory=dict)
    discovered: bool = False
    displaced: bool = False  # it was discovered, and an unrelated program has its port now
    cannot_unload: str = ""  # where its unloading is not switched on: the ways out
    gpu_mib: Callable[[], int] = lambda: 0  # the memory of all cards together
    _may_be_running: bool = False  # it has not refused since it last took a connection

    def __post_init__(self) -> None:
        self.kind = self.config.kind
        self.url = self.config.url

    def __str__(self) -> str:
        return f"{self.name} at {self.url}"

    def reconfigure(self, config: ServerConfig) -> None:
        """Take a new config of the same kind, keeping what has been learnt."""
        self.url = self.url if config.url == self.config.url else config.url
        self.config = config

    @property
    def steps_aside_whole(self) -> bool:
        """Whether an eviction takes its list of models away too."""
        return bool(self.config.start)

    async def is_away(self) -> bool:
        """Whether a server that steps aside whole has done so, and is not back yet."""
        return False

    @abstractmethod
    async def look(self) -> Listing:
        """List the resident models, without loading or waking any."""

    @abstractmethod
    async def unload(self, resident: Resident) -> None:
        """Ask once for an unload. The reply proves nothing: see `eviction.evict`."""

    @abstractmethod
    async def restore(self, model: str, recipe: Recipe, resident: Resident | None) -> None:
        """Bring the model back and return once it is ready. If it is resident already, mend only what is missing."""

    async def find(self, model: str) -> Resident | None:
        try:
            return next((resident for resident in (await self.look()).residents if resident.name == model), None)
        except Stopped:
            return None

    async def catalog(self) -> list[Offer]:
        await self.look()
        return list(self.offers.values())

    async def refresh(self) -> None:
        """Bring `offers` up to date."""
        await self.catalog()

    async def version(self) -> str:
        return ""

    async def is_busy(self, resident: Resident) -> bool:
        """Whether an unload sent now would cut an answer."""
        return False

    async def save(self, resident: Resident) -> Recipe:
        """Save what an unload would lose, and return additions to the recipe. A "note" in them is for the user."""
        return {}

    async def shortfall(self, model: str, recipe: Recipe) -> str:
        """Say how a model that has just been restored differs from what it was, if it does."""
        return ""

    def lost_context(self, model: str, recipe: Recipe, context: int | None, cure: str = "") -> str:
        before = recipe.get("context")
        if not (before and context and context < before):
            return ""
        return f"{model} on {self.name} came back with a context of {context} tokens, not {before}. {cure}".strip()

    def adopt(self, model: str) -> None:  # noqa: B027
        """Learn of a model that an earlier broker evicted."""

    def answered(self, call: Call, load: Load) -> None:  # noqa: B027
        """Learn from a request that the server accepted."""

    async def onto_cpu(self, call: Call, body: bytearray) -> bytearray:
        """See to it that this request is answered on the CPU, and return the body to send."""
        raise NotImplementedError

    def canonical(self, name: str) -> str:
        """Return the name under which the server lists this model."""
        if name in self.offers:
            return name
        return next((offer.name for offer in self.offers.values() if name in offer.aliases), name)

    def inspects(self, method: str, path: str) -> bool:
        """Whether the body matters. Other bodies are streamed through unread."""
        return method == "POST"

    def censor(self, path: str) -> Callable[[bytes], bytes] | None:
        """Return what takes the secrets out of this route's reply, if it can hold any."""
        return None

    def dismissed(self, call: Call) -> str | None:
        """Return the model that this request unloads, or EVERY_MODEL, if that is all it does."""
        return None

    async def load_of(self, call: Call) -> Load | None:
        """Return what the request needs loaded, or None for lists, health checks and the like."""
        if not call.model:
            return Load("", as_is=True) if call.method == "POST" and call.fields is None else None
        return await self.load_named(call.model)

    async def load_of_message(self, message: str | bytes) -> Load | None:
        """Return what a client's message on a WebSocket needs loaded, where its address does not say."""
        return None

    async def load_named(self, name: str) -> Load:
        """Servers take more spellings than they list, so a name that is not recognised counts as a load."""
        try:
            if self.canonical(name) not in self.offers:
                await self.refresh()
            if self.canonical(name) not in self.offers and await self.lacks(name):
                return Load(name, inert=True, as_is=True)
        except Stopped:
            return Load(name, inert=not self.config.start)
        except ServerError:
            pass
        offer = self.offers.get(self.canonical(name))
        return Load(offer.name, estimate_mib=offer.estimate_mib) if offer else Load(name, as_is=True)

    async def lacks(self, name: str) -> bool:
        """Whether the server is sure to refuse a name that it does not list."""
        return False

    def redact(self, text: str) -> str:
        key = self.config.api_key()
        return text.replace(key, "[key]") if key else text

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn an answer of the wrong form into an error that says so."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise WrongKind(f"{self} does not answer like {self.kind}. Check its kind and url.") from error

    async def ask(self, method: str, path: str, body: object = None, timeout_s: float = ASK_S) -> Any:
        """Call the server and return its JSON, or None if the reply is something else."""
        try:
            return json.loads(await self.fetch(method, path, body, timeout_s))
        except (ValueError, RecursionError):
            return None

    async def fetch(self, method: str, path: str, body: object = None, timeout_s: float = ASK_S) -> bytes:
        """Call the server and return the body of its reply.

        A quick question that gets a 500 is asked again: Ollama's list can fail while a model is being unloaded.
        """
        pauses_s = RETRY_PAUSES_S if method == "GET" and timeout_s <= ASK_S else ()
        for pause_s in pauses_s:
            try:
                return await self._ask_once(method, path, body, timeout_s)
            except ServerError as error:
                if error.status != 500:
                    raise
            await asyncio.sleep(pause_s)
        return await self._ask_once(method, path, body, timeout_s)

    async def fetch_without_key(self, path: str) -> bytes:
        return await self._ask_once("GET", path, None, ASK_S, with_key=False)

    async def _is_still_closed(self, url: str) -> bool:
        """Spare each look at a stopped server the two seconds that Windows takes to report a refusal."""
        if sys.platform != "win32" or self._may_be_running or not is_local(url):
            return False
        return await asyncio.to_thread(is_closed, url, quickly=True)

    async def _was_refused(self, error: aiohttp.ClientError, url: str) -> bool:
        if type(error) is not aiohttp.ClientConnectorError:
            return False
        if isinstance(error.os_error, ConnectionRefusedError):
            return True
        # The errors of a host's several addresses come as one, which does not say what they were.
        return (error.errno is None or is_local(url)) and await asyncio.to_thread(is_closed, url)

    async def _ask_once(
        self,
        method: str,
        path: str,
        body: object,
        timeout_s: float,
        *,
        with_key: bool = True,
        read: Callable[[aiohttp.ClientResponse], Awaitable[bytes]] = aiohttp.ClientResponse.read,
    ) -> bytes:
        key = self.config.api_key() if with_key else None
        url = path if "://" in path[:8] else self.url + path
        if self.displaced or await self._is_still_closed(url):
            raise Stopped(f"{self} is not running.")
        self._may_be_running = True
        try:
            async with self.http.request(
                method,
                url,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=aiohttp.ClientTimeout(timeout_s),
                allow_redirects=False,
            ) as reply:
                data = await read(reply)
        except asyncio.TimeoutError:
            raise ServerError(f"{self} did not answer within {timeout_s:g} s.", silent=True) from None
        except aiohttp.ClientError as error:
            if await self._was_refused(error, url):
                self._may_be_running = False
                raise Stopped(f"{self} is not running.") from None
            raise ServerError(f"{self} cannot be reached: {self.redact(str(error)) or type(error).__name__}.") from None
        if self.kind in IMITATED and not self.config.stop and "Kobold" in reply.headers.get("Server", ""):
            raise WrongKind(f'{self} is KoboldCpp, which only imitates {self.kind}. Give it kind = "koboldcpp".')
        if reply.status in (401, 403):
            cure = f"Put its key in a variable, and name that in api_key_env in {self.config_path}."
            raise ServerError(f"{self} refused VRAM Broker ({reply.status}). {cure}", reply.status)
        if reply.status >= 400:
            said = self.redact(data.decode(errors="replace"))[:300].strip()
            raise ServerError(f"{self} answered {reply.status}: {said}", reply.status)
        return data
