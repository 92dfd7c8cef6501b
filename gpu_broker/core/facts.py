"""What the outside world tells the core: readings, resident models and the user's rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

HOST = "host"
INTERACTIVE = 10
BACKGROUND = 5
MOSTLY = 0.75  # of an amount of memory; figures are never exact
NOISE_MIB = 128
CONTEXT_MIB = 900  # a CUDA context stays for as long as its process does
SETTLE_S = 5.0  # how long memory may take to come back before the broker goes ahead with a warning

Recipe = Mapping[str, Any]
"""What an adapter needs to bring a model back as it was. The core stores it and never looks inside."""


class ModelKey(NamedTuple):
    server: str
    model: str

    def __str__(self) -> str:
        return f"{self.model} on {self.server}"


@dataclass(frozen=True)
class Reading:
    """A device's memory. None is an unreadable figure."""

    id: str
    name: str
    total_mib: int | None = None
    free_mib: int | None = None
    has_gpu: bool = False  # only for the host: a GPU shares this memory

    @property
    def used_mib(self) -> int | None:
        return None if self.total_mib is None or self.free_mib is None else self.total_mib - self.free_mib


@dataclass(frozen=True)
class Resident:
    """A model that a server holds, or is loading."""

    name: str
    _: KW_ONLY
    size_mib: int | None = None
    vram_mib: int | None = None  # 0 is the CPU; None when the server does not say
    estimate_mib: int | None = None  # stands in for a size that the server does not report, or reports too small
    loading: bool = False
    busy: bool = False
    shape: str = ""  # a request with another shape makes the server reload the model
    recipe: Recipe = field(default_factory=dict, compare=False)  # it may count a lifetime down
    by_request: bool = False  # any request of its shape brings it back whole, so none need wait for a restore
    stuck: str = ""  # why it cannot be evicted or could not be brought back, and the ways out
    shares: Mapping[str, int] = field(default_factory=dict)  # MiB by device, where the driver names processes

    @property
    def off_gpu(self) -> bool:
        """Whether some or all of it is in host memory."""
        return self.vram_mib is not None and self.size_mib is not None and self.vram_mib < self.size_mib

    @property
    def spilled(self) -> bool:
        return self.off_gpu and self.vram_mib != 0


@dataclass(frozen=True)
class Load:
    """The model that a request needs. An empty name is one that could not be read from the request."""

    model: str
    shape: str = ""
    _: KW_ONLY
    estimate_mib: int | None = None
    cpu_only: bool = False
    inert: bool = False  # it loads nothing here: the model is in the cloud, or the server is not running
    as_is: bool = False  # nothing is loaded for it first: it only polls, or it is itself a command to load


@dataclass(frozen=True)
class ServerRules:
    name: str
    _: KW_ONLY
    devices: frozenset[str] | None = None  # None: any
    learn: bool = True  # whether observed placement may narrow `devices`
    keep: frozenset[str] = frozenset()
    max_concurrent: int | None = None
    startable: bool = False  # a restore starts the server itself


@dataclass(frozen=True)
class Server:
    rules: ServerRules
    residents: Mapping[str, Resident] = field(default_factory=dict)
    kept: frozenset[str] = frozenset()
    capacity: int | None = None
    autoloads: bool = True
    reachable: bool = False
    problem: str = ""
    silent_since: float | None = None


@dataclass(frozen=True, kw_only=True)
class Rules:
    drain_s: float = 30
    turn_s: float = 30
    hold_s: float = 3600
    levels: tuple[float, float, float] = (80, 90, 95)
    evict_at_critical: bool = False
