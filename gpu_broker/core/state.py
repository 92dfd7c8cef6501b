"""All that the arbiter knows.

An epoch is a counter that orders observations against actions: a list or a reading that was asked for at epoch N
reflects everything that ended before N.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from .effects import Effect, Notice
from .facts import HOST, Load, ModelKey, Reading, Recipe, Resident, Rules, ServerRules
from .jobs import History

NEVER = -math.inf
SETTLE_S = 5.0  # how long memory may take to come back before the broker goes ahead with a warning


@dataclass(eq=False)
class Waiter:
    id: str
    party: str  # a lease's client or a request's server: what a grant or the schedule can prefer
    priority: int
    arrived: float
    serial: int
    deadline: float
    waiting_for: str = field(default="its turn", init=False)


class Purpose(Enum):
    LEASE = "lease"
    GROWTH = "growth"
    SWEEP = "eviction"


@dataclass(eq=False)
class Claim(Waiter):
    """A wish for room on a device."""

    device: str
    purpose: Purpose = Purpose.LEASE
    need_mib: int | None = None  # None: the whole device
    ttl_s: float = 15
    estimate_s: float | None = None
    lease_id: str | None = None  # the lease that grows, or one that the caller holds elsewhere
    idle_only: bool = False
    epoch: int | None = None  # observations must be this fresh before anything is evicted or granted
    victims: Sequence[ModelKey] = ()
    evicted: list[ModelKey] = field(default_factory=list)
    draining_since: float | None = None
    outlasted_by: frozenset[str] = frozenset()  # answers that outlasted the drain: chats pass until these end
    credit_mib: int = 0  # evicted memory that is still on its way back
    warnings: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Request(Waiter):
    load: Load
    lease_id: str | None = None
    restore: bool = True
    fallbacks: Sequence[Load] = ()
    due: bool = False  # held through a lease, so served in the turn after it
    behind: Lease | None = None
    stranded: bool = False  # waits for memory that no lease accounts for
    started: float = NEVER
    progressed: float | None = None

    @property
    def key(self) -> ModelKey:
        return ModelKey(self.party, self.load.model)


@dataclass(eq=False)
class Lease:
    id: str
    client: str
    device: str
    priority: int
    ttl_s: float
    need_mib: int | None
    budget_mib: int | None  # what models may hold beside it; None: nothing more may load
    others_mib: int | None  # what was in use at the grant, models aside
    estimate_s: float | None = None
    granted: float = 0
    expires: float = 0
    open_renewals: int = 0
    idle_since: float | None = None
    recalled: bool = False
    strangers: set[ModelKey] = field(default_factory=set)


@dataclass
class Shadow:
    """An ended lease whose memory has not been seen to come back."""

    lease_id: str
    client: str
    others_mib: int
    until: float = math.inf  # finite after a proper release
    epoch: int = 0

    @property
    def expired(self) -> bool:
        return self.until == math.inf


@dataclass
class Device:
    reading: Reading
    level: str = "unknown"
    holder: Lease | None = None
    front: Claim | None = None
    shadow: Shadow | None = None
    turn_until: float = NEVER  # the servers' turn; infinite until they are ready
    turn_priority: int = 0
    turn_party: str = ""
    last_answer: float = NEVER
    deferred_until: float = NEVER
    swept: float = NEVER

    @property
    def id(self) -> str:
        return self.reading.id


@dataclass
class Arrival:
    """A load that the broker let through and has not seen finish."""

    load: Load
    mib: int | None
    free_before: Mapping[str, int]


@dataclass
class Server:
    rules: ServerRules
    residents: dict[str, Resident] = field(default_factory=dict)
    kept: frozenset[str] = frozenset()
    capacity: int | None = None
    reachable: bool = False
    problem: str = ""
    silent_since: float | None = None
    arriving: dict[str, Arrival] = field(default_factory=dict)
    displaceable: dict[str, Resident] = field(default_factory=dict)  # owed if a caption's model pushes them out
    running: int = 0
    seen_epoch: int = -1
    dirty_epoch: int = 0
    looking: bool = False
    looked: float = NEVER

    @property
    def is_full(self) -> bool:
        return self.rules.max_concurrent is not None and self.running >= self.rules.max_concurrent


@dataclass
class Known:
    """What a model was last seen to hold, and where."""

    shape: str = ""
    size_mib: int | None = None
    estimate_mib: int | None = None
    shares: Mapping[str, int] = field(default_factory=dict)
    last_used: float = NEVER

    @property
    def mib(self) -> int | None:
        return self.estimate_mib if self.size_mib is None else self.size_mib


@dataclass
class Debt:
    """A restore that is owed."""

    recipe: Recipe
    shape: str = ""
    mib: int | None = None
    cpu_only: bool = False
    beside: frozenset[ModelKey] = frozenset()  # what it shared its devices with
    reload: bool = False  # it came in during a lease and spilled
    evicted: bool = True  # False: owed only for as long as it stays resident
    by_request: bool = False
    failures: int = 0
    retry_at: float = NEVER


@dataclass
class Outflow:
    """Models evicted together, and the memory that should come back from them."""

    keys: list[ModelKey]
    device: str
    mib: int | None
    free_before: Mapping[str, int]
    least_mib: int  # with no size to go by, a smaller gain is taken for noise
    gone_at: float | None = None
    last_gain: int = 0


@dataclass
class State:
    rules: Rules = field(default_factory=Rules)
    now: float = 0
    epoch: int = 0
    serial: int = 0
    devices: dict[str, Device] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)
    held: dict[str, Request] = field(default_factory=dict)
    running: dict[str, Request] = field(default_factory=dict)
    evicting: dict[ModelKey, str | None] = field(default_factory=dict)  # to the claim that asked for it
    restoring: set[ModelKey] = field(default_factory=set)
    outflows: list[Outflow] = field(default_factory=list)
    landed: list[tuple[ModelKey, Arrival, int]] = field(default_factory=list)  # to be placed by a reading this fresh
    debts: dict[ModelKey, Debt] = field(default_factory=dict)
    known: dict[ModelKey, Known] = field(default_factory=dict)
    transient: set[ModelKey] = field(default_factory=set)  # loaded only for requests with X-Restore: no
    grants: list[str] = field(default_factory=list)
    scheduled: str | None = None
    measured_epoch: int = -1
    measure_epoch: int = 0
    measuring: bool = False
    measured: float = NEVER
    stopping: bool = False
    jobs: History = field(default_factory=History)
    effects: list[Effect] = field(default_factory=list)

    @property
    def preferred(self) -> str | None:
        return self.grants[-1] if self.grants else self.scheduled

    @property
    def is_quiet(self) -> bool:
        """Whether nobody holds, wants or is owed anything, so that a request's coming or going changes no decision."""
        return not (
            self.leases or self.claims or self.held or self.debts or self.evicting or self.restoring or self.stopping
        )

    def device(self, device_id: str) -> Device:
        if device_id not in self.devices:
            self.devices[device_id] = Device(Reading(device_id, device_id))
        return self.devices[device_id]

    def default_device(self) -> str:
        gpus = [d.reading for d in self.devices.values() if d.id != HOST and d.reading.total_mib]
        return max(gpus, key=lambda gpu: (gpu.total_mib or 0, gpu.id)).id if gpus else HOST

    def gpu_free(self) -> dict[str, int]:
        readings = (device.reading for device in self.devices.values())
        return {r.id: r.free_mib for r in readings if r.id != HOST and r.free_mib is not None}

    def resident(self, key: ModelKey) -> Resident | None:
        server = self.servers.get(key.server)
        return server.residents.get(key.model) if server else None

    def resident_keys(self) -> list[ModelKey]:
        return [ModelKey(name, model) for name, server in self.servers.items() for model in server.residents]

    def is_kept(self, key: ModelKey) -> bool:
        server = self.servers[key.server]
        return key.model in server.kept or key.model in server.rules.keep

    def in_use(self, key: ModelKey) -> bool:
        return any(request.key == key for request in self.running.values())

    def knowledge(self, key: ModelKey) -> Known:
        return self.known.setdefault(key, Known())

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def doubt(self, servers: Iterable[str] = ()) -> int:
        """Mark the readings and these servers' lists as out of date, and return the epoch that will be fresh."""
        self.epoch += 1
        self.measure_epoch = self.epoch
        for name in servers:
            self.servers[name].dirty_epoch = self.epoch
        return self.epoch

    def is_fresh(self, servers: Iterable[str]) -> bool:
        """Whether these servers' lists, and a reading as new, have come in since they were last doubted."""
        return all(
            min(s.seen_epoch, self.measured_epoch) >= s.dirty_epoch for s in map(self.servers.__getitem__, servers)
        )

    def notice(self, kind: str, text: str, *, warning: bool = False) -> None:
        self.effects.append(Notice(kind, text, warning))
