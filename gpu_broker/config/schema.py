"""The config file's contents. The broker, the command and the pack all read the same one, through `config_file`."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from ..core.facts import HOST, Rules, ServerRules
from ..core.schedule import Window, first_overlap
from ..servers.kinds import KINDS
from .addresses import DEFAULT_LISTEN, base_url, endpoint, is_local, is_loopback, listen_address, listen_url
from .units import parse_days, parse_minute

APP = "vram-broker"
USUAL_PORTS = {name: kind.port for name, kind in KINDS.items() if kind.port}
NAME_PATTERN = r"[^/\\?#%\x00-\x1f]{1,100}"
OPTIONS = {"allow_cloud", "warm", "keep", "devices", "max_concurrent", "fallbacks", "cpu_after_s"}

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def _kind(value: object) -> str:
    letters = re.sub(r"[^a-z]", "", str(value).lower()).replace("llamaserver", "llamacpp")
    for kind in KINDS:
        if letters == re.sub(r"[^a-z]", "", kind):
            return kind
    raise ValueError(f'"{value}" is not a kind of server. Use one of {", ".join(KINDS)}')


def _kind_named(name: object) -> dict[str, str]:
    with contextlib.suppress(ValueError):
        return {"kind": _kind(name)}
    return {}


def _found_name(name: str) -> str:
    """Return the name as the search spells it: the kind, and for a second of that kind its port."""
    return _kind(name) + "".join(re.findall(r"-\d+$", name))


def _need(value: object) -> str:
    words = re.sub(r"[\s_-]+", " ", str(value).strip().lower())
    return {"learned": "learnt", "whole": "whole device"}.get(words, words)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def device_id(text: str) -> str:
    """Return a device's id in its one spelling. Text of no known form stays as it is."""
    text = text.strip()
    if match := re.fullmatch(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", text.lower()):
        return f"GPU-{match[1]}"
    if match := re.fullmatch(r"(?:(?:0000)?([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower()):
        return f"{match[1] or '0000'}:{match[2]}"
    return HOST if text.lower() in (HOST, "cpu") else text


def _devices(value: object) -> object:
    items = _listed(value)
    if not isinstance(items, list):
        items = [items]
    if [str(item).lower() for item in items] == ["all"]:
        return "all"
    for item in items:
        if not isinstance(item, str) or re.fullmatch(r"(cuda:)?\d+", item):
            raise ValueError(
                f'{item} is a number, and programs number cards differently. Use the id that "{APP} status" shows'
            )
    return [device_id(str(item)) for item in items]


def _arguments(value: object) -> object:
    if not (isinstance(value, list) and value):
        raise ValueError('it must be a list of arguments, like ["systemctl", "--user", "stop", "llama"]')
    return [str(item) if isinstance(item, int) else item for item in value]


def _folder(path: Path) -> Path:
    if re.search(r"[\x00-\x1f]", str(path)):
        raise ValueError("a backslash in it was read as an escape. Put Windows paths in single quotes: 'C:\\temp'")
    return Path(os.path.expandvars(path)).expanduser()


def _whole_folder(path: Path) -> Path:
    folder = _folder(path)
    if not folder.is_absolute():
        start, example = ("drive", "D:\\datasets") if os.name == "nt" else ("root", "/data/datasets")
        raise ValueError(f"{path} is not a whole path. Write it from the {start}, like '{example}'")
    return folder


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("it must be the name of an environment variable that holds the key, not the key itself")
    return name


def _network(text: object) -> Network:
    try:
        return ipaddress.ip_network(str(text).strip(), strict=False)
    except ValueError:
        raise ValueError(f'"{text}" is not a network or an address. Write it like "192.168.1.0/24"') from None


def _host(text: str) -> str:
    """Return the name alone, from an address as it is copied from a browser."""
    name = re.sub(r"^\w+://|/.*$", "", text.strip().lower())
    return name if name.count(":") > 1 and "[" not in name else re.sub(r":\d+$|[\[\]]", "", name)


Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Listen = Annotated[tuple[str, int], BeforeValidator(listen_address)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Arguments = Annotated[list[str], BeforeValidator(_arguments)]
Percent = Annotated[float, Field(gt=1, le=100)]
Protect = Annotated[Literal["all", "marked", "off"], BeforeValidator(lambda value: str(value).lower())]
Need = Annotated[Literal["learnt", "auto", "whole device"], BeforeValidator(_need)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ServerConfig(Table):
    kind: Annotated[str, BeforeValidator(_kind)]
    url: str
    devices: Annotated[Literal["all"] | list[str] | None, BeforeValidator(_devices)] = None
    keep: Names = []
    max_concurrent: Annotated[int, Field(ge=1)] | None = None
    api_key_env: Annotated[str, AfterValidator(_variable)] | None = None
    listen: Listen | None = None
    fallbacks: dict[str, Names] = {}
    cpu_after_s: Seconds | None = None
    stop: Arguments | None = None
    start: Arguments | None = None
    health: str = "/health"
    allow_cloud: bool = False  # whether the LLM nodes may use its cloud models
    warm: bool = True  # whether a conversation is read in again after a restore
    _usual_urls: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _check(self) -> ServerConfig:
        if self.devices is None and not is_local(self.url):
            raise ValueError(
                f'{self.url} is not on loopback, so say whether it shares a GPU with this machine: devices = "all" '
                "if it does, devices = [] if not"
            )
        if self.cpu_after_s is not None and self.kind != "ollama":
            raise ValueError("only Ollama can be told to answer on the CPU. Remove cpu_after_s, or use fallbacks")
        if bool(self.stop) != bool(self.start) or (self.kind == "command" and not self.stop):
            raise ValueError("it needs both stop and start, each a list of arguments")
        if self.stop and not KINDS[self.kind].takes_commands:
            raise ValueError(f'{self.kind} unloads models itself. Remove stop and start, or use kind = "command"')
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _complete_url(cls, table: Any, validate: Callable[[Any], ServerConfig]) -> ServerConfig:
        if not isinstance(table, dict):
            return validate(table)
        kind = KINDS.get(_kind_named(table.get("kind")).get("kind", ""))
        if kind is None:
            return validate({"url": ""} | table)  # the kind is reported on its own
        if "url" not in table:
            usual_urls = [f"http://127.0.0.1:{port}" for port in kind.ports]
            server = validate(table | {"url": usual_urls[0]} if usual_urls else table)
            server._usual_urls = tuple(usual_urls)
            return server
        try:
            url = base_url(str(table["url"]), kind.port)
        except ValueError as error:
            raise ValueError(f"url: {error}") from None
        return validate(table | {"url": url})

    @property
    def usual_urls(self) -> tuple[str, ...]:
        """Where to look for it, if the config leaves that to its kind."""
        return self._usual_urls

    def api_key(self) -> str | None:
        return os.environ.get(self.api_key_env, "").strip() or None if self.api_key_env else None

    def rules(self, name: str) -> ServerRules:
        devices = frozenset(self.devices) if isinstance(self.devices, list) else None
        return ServerRules(
            name,
            devices=devices,
            learn=self.devices is None,
            keep=frozenset(self.keep),
            max_concurrent=self.max_concurrent,
            startable=bool(self.start),
        )


class ComfyUIConfig(Table):
    protect: Protect = "all"
    need: Need = "learnt"
    pause: bool = False  # until the GPU tests for it have passed on a real card
    linger_s: Seconds = 20
    autostart: bool = True
    caption_ahead_s: Seconds = 60
    caption_folders: Annotated[list[Annotated[Path, AfterValidator(_whole_folder)]], BeforeValidator(_listed)] = []


class LevelsConfig(Table):
    elevated: Percent = 80
    high: Percent = 90
    critical: Percent = 95
    command: Arguments | None = None
    evict_idle: bool = False

    @model_validator(mode="after")
    def _check(self) -> LevelsConfig:
        if not self.elevated < self.high < self.critical:
            raise ValueError("elevated, high and critical must rise in that order")
        return self


class WindowConfig(Table):
    start: Annotated[int, BeforeValidator(parse_minute)] = Field(alias="from")
    to: Annotated[int, BeforeValidator(parse_minute)]
    prefer: str = "shared"
    days: Annotated[frozenset[int], BeforeValidator(parse_days)] = frozenset(range(7))


class Config(Table):
    listen: Listen = listen_address(DEFAULT_LISTEN)
    state_dir: Annotated[Path, AfterValidator(_folder)] = Field(
        default_factory=lambda: platformdirs.user_state_path(APP, appauthor=False)
    )
    drain_s: Seconds = 30
    turn_s: Seconds = 30
    hold_s: Seconds = 3600
    heartbeat_after_s: Seconds = 45
    discover: Annotated[Names, AfterValidator(lambda urls: [base_url(url) for url in urls])] | None = None
    allowed_origins: Annotated[Names, AfterValidator(lambda urls: [url.lower().rstrip("/") for url in urls])] = []
    allowed_hosts: Annotated[Names, AfterValidator(lambda hosts: [_host(host) for host in hosts])] = []
    trusted_networks: Annotated[list[Annotated[Any, AfterValidator(_network)]], BeforeValidator(_listed)] = []
    comfyui: ComfyUIConfig = Field(default_factory=ComfyUIConfig)
    levels: LevelsConfig = Field(default_factory=LevelsConfig)
    servers: dict[str, ServerConfig] | None = None
    schedule: list[WindowConfig] = []
    _options: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _name_kinds(cls, file: Any, validate: Callable[[Any], Config]) -> Config:
        """A server's kind may be left to its name. Tables that hold only options leave the search for servers on."""
        tables = file.get("servers") if isinstance(file, dict) else None
        if not (isinstance(tables, dict) and tables and all(isinstance(it, dict) for it in tables.values())):
            return validate(file)
        config = validate(file | {"servers": {name: _kind_named(name) | table for name, table in tables.items()}})
        if all(table.keys() <= OPTIONS for table in tables.values()):
            config = config.model_copy(update={"servers": None})
            config._options = {_found_name(name): table for name, table in tables.items()}
        return config

    @property
    def options(self) -> Mapping[str, Mapping[str, Any]]:
        """The keys to add to each server that is found, by its name."""
        return self._options

    @model_validator(mode="after")
    def _check(self) -> Config:
        if overlap := first_overlap(self.windows()):
            raise ValueError(f"the [[schedule]] windows {overlap[0]} and {overlap[1]} overlap. Shorten one of them")
        servers = self.servers or {}
        own = [endpoint(listen_url(address)) for address in self.addresses()]
        if len(set(own)) < len(own):
            raise ValueError("two listen addresses are the same. Give each a port of its own")
        for name, server in servers.items():
            if not re.fullmatch(NAME_PATTERN, name):
                raise ValueError(f'the server name "{name}" goes into a URL, so it may hold none of / \\ ? # %')
            if endpoint(server.url) in own:
                raise ValueError(
                    f"[servers.{name}] url is an address that the broker itself listens on. Move the server "
                    f"off port {urlsplit(server.url).port}, and put its new address in url"
                )
        return self

    def addresses(self) -> list[tuple[str, int]]:
        return [self.listen, *(server.listen for server in (self.servers or {}).values() if server.listen)]

    @property
    def is_exposed(self) -> bool:
        return not all(is_loopback(host) for host, _ in self.addresses())

    def party(self, name: str) -> str:
        """Return a server's or ComfyUI's name in its own spelling, and any other client's as it is."""
        known = (*(self.servers or USUAL_PORTS), "comfyui", "shared")
        return name if name in known else next((party for party in known if party.lower() == name.lower()), name)

    def windows(self) -> list[Window]:
        return [Window(start=it.start, end=it.to, prefer=self.party(it.prefer), days=it.days) for it in self.schedule]

    def rules(self) -> Rules:
        levels = (self.levels.elevated, self.levels.high, self.levels.critical)
        return Rules(
            drain_s=self.drain_s,
            turn_s=self.turn_s,
            hold_s=self.hold_s,
            levels=levels,
            evict_at_critical=self.levels.evict_idle,
        )
