"""What the driver and the servers have said, how fresh it is, and where each model is. Queries never write.

An epoch orders answers against changes: a list or a reading asked for at epoch N reflects all that ended before N.

The config has the last word on placement. Without it a model may be on any device, until the driver's process list,
an eviction or a load shows where it is. What was learnt is believed only while the driver's figures agree with it.

A model's size is the greater of what its server lists and what was seen to move with it. Until it has moved, a listed
size that is far below the estimate is not believed. The host counts as a card where it is all that a GPU has.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..effects import LevelChanged, Look, Measure
from ..events import Measured, Seen
from ..facts import HOST, MOSTLY, NOISE_MIB, Load, ModelKey, Reading, Resident, Server, ServerRules
from ..levels import level_of
from ..moment import NEVER, Moment

DRIVER_LOST_S = 60  # a failed reading changes no conclusion until the driver has been unreadable for this long
JUST_LISTED_S = 0.3
SAVED = ("shape", "unlisted_mib", "estimate_mib", "shares", "only_card")


class Footprint(NamedTuple):
    """What a resident model holds on the cards."""

    listed_mib: int | None
    mib: int  # 0 if nothing is known of its size
    is_sized: bool  # it is no estimate
    cards: frozenset[str]  # where it may be


class ListChange(NamedTuple):
    came: list[ModelKey]
    went: dict[ModelKey, Footprint]
    free_before: Mapping[str, int]  # by card, when those that went were last listed
    is_first: bool  # this broker has had no list of the server's before
    is_news: bool  # it says something new, or was waited for


@dataclass
class _Device:
    reading: Reading
    failing_since: float  # while it has no figure
    last_figure: Reading | None = None
    level: str = "unknown"


@dataclass
class _Poll:
    """One question, to a server or to the driver, that is asked again and again."""

    wanted: int = 0
    answered: int = -1
    asked_at: float = NEVER
    answered_at: float = NEVER
    is_out: bool = False
    is_hurried: bool = False  # someone waits for its next answer

    def hurry(self) -> None:
        self.asked_at = NEVER
        self.is_hurried = True

    def start(self, now: float, every_s: float) -> bool:
        due = not self.is_out and (self.answered < self.wanted or now - self.asked_at >= every_s)
        if due:
            self.is_out = True
            self.asked_at = now
        return due


@dataclass
class _Known:
    """What a model was last seen to hold, and where."""

    shape: str = ""
    listed_mib: int = 0
    unlisted_mib: int | None = None  # how much more than that moved with it; None until it has moved
    estimate_mib: int | None = None
    shares: Mapping[str, int] = field(default_factory=dict)
    last_used: float = NEVER
    listed_epoch: int = 0  # no older reading need include its memory
    only_card: str | None = None  # since it was last listed anew, the others were once seen too empty to hold it


def _is_new(resident: Resident, before: Resident | None) -> bool:
    """A model that has been reloaded larger between two lists is as new as one that was not there."""
    return before is None or (resident.size_mib or 0) > (before.size_mib or math.inf) + NOISE_MIB


class Inventory:
    def __init__(self, moment: Moment) -> None:
        self._moment = moment
        self._began = moment.now
        self._devices: dict[str, _Device] = {}
        self._servers: dict[str, Server] = {}
        self._known: dict[ModelKey, _Known] = {}
        self._residents: dict[ModelKey, Resident] = {}  # of all servers
        self._cards: list[str] = []
        self._free_when_listed: dict[str, Mapping[str, int]] = {}  # by server and card
        self._looks: dict[str, _Poll] = {}
        self._answered: set[str] = set()  # the servers of which an answer has been taken in
        self._measure = _Poll()
        self._epoch = 0
        self._unconfirmed: tuple[Measured, int] | None = None  # a reading, and the epoch at which it came

    # Freshness

    def doubt(self, servers: Iterable[str] = ()) -> int:
        """Mark the readings and these servers' lists as out of date, and return the epoch that will be fresh."""
        self._epoch += 1
        for poll in (self._measure, *map(self._looks.__getitem__, servers)):
            poll.wanted = self._epoch
        return self._epoch

    def is_measured(self, epoch: int) -> bool:
        return self._measure.answered >= epoch

    def is_fresh(self, servers: Iterable[str]) -> bool:
        """Whether these servers' lists, and a reading at least as new, have come in since they last changed."""
        for name in servers:
            look = self._looks[name]
            models = self._servers[name].residents
            listed = (self._known[ModelKey(name, model)].listed_epoch for model in models)
            if look.answered < look.wanted or not self.is_measured(max((look.wanted, *listed))):
                return False
        return True

    def has_just_listed(self, server: str) -> bool:
        """Whether the server's list is of this moment. If not, it is asked for one."""
        look = self._looks[server]
        is_current = look.answered >= look.wanted and self._moment.now - look.answered_at <= JUST_LISTED_S
        if not is_current:
            look.hurry()
        return is_current

    def has_answered(self, server: str) -> bool:
        return server in self._answered

    @property
    def is_in_doubt(self) -> bool:
        return self._measure.answered < self._measure.wanted

    def poll(self, look_s: float, measure_s: float, processes: frozenset[str]) -> None:
        for name, look in self._looks.items():
            if look.start(self._moment.now, look_s):
                self._moment.emit(Look(name, self._epoch))
        if self._measure.start(self._moment.now, measure_s):
            self._moment.emit(Measure(self._epoch, processes))

    def poll_now(self) -> None:
        for poll in (self._measure, *self._looks.values()):
            poll.hurry()

    def wake_up(self) -> None:
        """Count no silence across a sleep, and trust nothing from before it."""
        self._began = self._moment.now
        self._servers = {name: replace(server, silent_since=None) for name, server in self._servers.items()}
        for device in self._devices.values():
            device.failing_since = self._moment.now
        self.doubt(self._servers)

    def confirm_now(self) -> None:
        for name in self._yet_to_confirm():
            self._looks[name].hurry()

    def _yet_to_confirm(self) -> list[str]:
        came = self._unconfirmed[1] if self._unconfirmed else 0
        behind = [name for name, it in self._looks.items() if it.answered < came and self._servers[name].residents]
        return behind + [name for name in self._looks if name not in self._answered]

    def drop_unconfirmed(self) -> None:
        """The latest reading is being counted, so an earlier one must not follow it."""
        self._unconfirmed = None

    def take_confirmed(self) -> Measured | None:
        """Return, once, a reading before and after which the servers listed the same models."""
        if self._unconfirmed is None or self._yet_to_confirm():
            return None
        measured = self._unconfirmed[0]
        self._unconfirmed = None
        return measured if measured.epoch >= self._measure.wanted else None

    # News

    def add_server(self, rules: ServerRules) -> None:
        if known := self._servers.get(rules.name):
            self._servers[rules.name] = replace(known, rules=rules)
            self.doubt([rules.name])
        else:
            self._servers[rules.name] = Server(rules)
            self._looks[rules.name] = _Poll()

    def measured(self, event: Measured) -> None:
        now = self._moment.now
        self._measure.is_out = False
        self._measure.answered = max(self._measure.answered, event.epoch)
        if self._unconfirmed is None or self._unconfirmed[0].epoch < self._measure.wanted:
            self._epoch += 1
            self._unconfirmed = event, self._epoch
        readings = {reading.id: reading for reading in event.readings}
        for reading in event.readings:
            self._devices.setdefault(reading.id, _Device(reading, now))
        for device_id, device in self._devices.items():
            if device.reading.free_mib is not None:
                device.failing_since = now
            device.reading = readings.get(device_id, device.reading)
            if device_id in readings and device.reading.used_mib is not None:
                device.last_figure = device.reading
            else:
                device.reading = replace(device.last_figure or device.reading, free_mib=None)
            previous = device.level
            device.level = level_of(device.reading, device.level, self._moment.rules.levels)
            if device.level != previous:
                self._moment.emit(LevelChanged(device_id, device.level, previous))
        self._cards = [device for device in self._devices if device != HOST]
        if not self._cards and self.reading(HOST).has_gpu:
            self._cards = [HOST]
        if len(self.free_by_card()) == len(self._cards) > 1:
            self._rule_out_empty_cards()

    def _rule_out_empty_cards(self) -> None:
        for key, resident in self._residents.items():
            mib = resident.vram_mib or self.size_mib(key) or 0
            possible = [card for card in self.cards_of(key.server) if self._used_mib(card) >= mib // 10]
            is_settled = self.is_in_reading(key) and not resident.loading
            if is_settled and len(possible) == 1 and self._used_mib(possible[0]) >= MOSTLY * mib:
                self._known[key].only_card = possible[0]

    def seen(self, event: Seen) -> ListChange | None:
        """Take in a server's answer. One asked for before the last change may list what has just been evicted."""
        name = event.server
        look = self._looks[event.server]
        old = self._servers[event.server]
        was_awaited = look.is_hurried or look.answered < look.wanted
        look.is_out = look.is_hurried = False
        look.answered = event.epoch
        look.answered_at = self._moment.now
        if event.problem and event.problem != old.problem:
            self._moment.notice("server", event.problem, warning=True)
        silent_since = self._moment.now if old.silent_since is None else old.silent_since
        server = self._servers[name] = replace(
            old,
            problem=event.problem,
            reachable=not (event.stopped or event.problem),
            silent_since=silent_since if event.silent else None,
        )
        if event.epoch < look.wanted:
            return None
        is_first = name not in self._free_when_listed
        self._answered.add(name)
        if event.problem:
            return ListChange([], {}, {}, is_first, is_news=True)

        residents = {resident.name: resident for resident in event.residents}
        came = [ModelKey(name, it.name) for it in event.residents if _is_new(it, old.residents.get(it.name))]
        left = [ModelKey(name, model) for model in old.residents if model not in residents]
        went = {key: self.footprint(key) for key in left}
        autoloads = not old.rules.startable if event.stopped else event.autoloads
        self._put(replace(server, residents=residents, kept=event.kept, capacity=event.capacity, autoloads=autoloads))
        for resident in event.residents:
            self._note(ModelKey(name, resident.name), resident, old.residents.get(resident.name), is_first=is_first)
        earlier = self._free_when_listed.get(name, {})
        free = self.free_by_card()
        free_before = {card: min(mib, earlier.get(card, mib)) for card, mib in free.items()}
        self._free_when_listed[name] = free
        return ListChange(came, went, free_before, is_first, is_news=was_awaited or self._servers[name] != old)

    def _put(self, server: Server) -> None:
        self._servers[server.rules.name] = server
        servers = self._servers.items()
        self._residents = {ModelKey(name, model): it for name, one in servers for model, it in one.residents.items()}

    def _note(self, key: ModelKey, resident: Resident, before: Resident | None, *, is_first: bool) -> None:
        known = self._known.setdefault(key, _Known())
        if known.shape != resident.shape:
            known.shape = resident.shape
            known.unlisted_mib = None
        known.listed_mib = resident.size_mib or 0
        known.estimate_mib = resident.estimate_mib or known.estimate_mib
        if resident.shares:
            self.learn(key, resident.shares, max(0, sum(resident.shares.values()) - (resident.vram_mib or 0)))
        if before is None or before.loading != resident.loading or resident.busy:
            known.last_used = self._moment.now
        if before is None or (before.vram_mib, before.loading) != (resident.vram_mib, resident.loading):
            known.listed_epoch = self.doubt()
            known.only_card = known.only_card if is_first else None  # an earlier broker may have seen it
        if resident.spilled and not (before and before.spilled):
            share = f"{resident.vram_mib} of {resident.size_mib} MiB are on the GPU"
            self._moment.notice("spill", f"{key} spilled to the CPU: {share}. It will be slow.", warning=True)

    def evicted(self, key: ModelKey) -> None:
        server = self._servers[key.server]
        residents = {name: resident for name, resident in server.residents.items() if name != key.model}
        autoloads = server.autoloads and not server.rules.startable
        self._put(replace(server, residents=residents, autoloads=autoloads))

    def used(self, key: ModelKey) -> None:
        if known := self._known.get(key):
            known.last_used = self._moment.now

    def learn(self, key: ModelKey, shares: Mapping[str, int], unlisted_mib: int) -> None:
        self._known[key].shares = shares
        self._known[key].unlisted_mib = unlisted_mib if unlisted_mib >= NOISE_MIB else 0

    def keep_only_card(self, key: ModelKey) -> None:
        """Remember, of a model that is about to leave, that it could be on one card only."""
        known = self._known[key]
        if known.only_card and not self.shares(key):
            known.shares = {known.only_card: self._gpu_mib(key) or NOISE_MIB}

    def forget_place(self, key: ModelKey) -> None:
        self._known[key].shares = {}
        self._known[key].only_card = None

    # Devices

    @property
    def devices(self) -> list[str]:
        return list(self._devices)

    @property
    def cards(self) -> list[str]:
        return self._cards

    def is_plain_host(self, device: str) -> bool:
        """Whether it is memory that no GPU depends on. Its figure says too little of who holds what."""
        return device == HOST and HOST not in self._cards

    @property
    def is_unread(self) -> bool:
        """Whether the driver is still to give its first answer. That is not the same as having no GPU."""
        return not self._devices and self._moment.now - self._began < DRIVER_LOST_S

    def default_device(self) -> str | None:
        """Return None while the driver has not answered, or has not yet listed the cards that an earlier broker saw."""
        is_early = self._moment.now - self._began < DRIVER_LOST_S
        had_cards = is_early and any(known.shares for known in self._known.values())
        if self.is_unread or (not self.cards and (had_cards or self.is_in_doubt)):
            return None
        return max(self.cards, key=lambda card: (self.reading(card).total_mib or 0, card), default=HOST)

    def reading(self, device: str) -> Reading:
        return self._devices[device].reading if device in self._devices else Reading(device, device)

    def level(self, device: str) -> str:
        return self._devices[device].level if device in self._devices else "unknown"

    def free_by_card(self) -> dict[str, int]:
        return {card: free for card in self.cards if (free := self.reading(card).free_mib) is not None}

    def last_figure(self, device: str, within_s: float = DRIVER_LOST_S) -> Reading | None:
        """Return the last reading that had figures, unless readings have been failing for longer than this."""
        entry = self._devices.get(device)
        if entry and (entry.reading.free_mib is not None or self._moment.now - entry.failing_since < within_s):
            return entry.last_figure
        return None

    def is_lost(self, device: str) -> bool:
        """Whether there is no figure to wait for: the driver lists other cards, or has been unreadable too long."""
        if device in self._devices:
            return self.last_figure(device) is None
        return bool(self.cards) or self._moment.now - self._began >= DRIVER_LOST_S

    # Models

    @property
    def servers(self) -> Mapping[str, Server]:
        return self._servers

    def resident(self, key: ModelKey) -> Resident | None:
        return self._residents.get(key)

    def residents(self) -> Mapping[ModelKey, Resident]:
        return self._residents

    def is_kept(self, key: ModelKey) -> bool:
        server = self._servers[key.server]
        return key.model in server.kept or key.model in server.rules.keep

    def unused_s(self, key: ModelKey) -> float:
        return self._moment.now - self._known[key].last_used

    def is_in_reading(self, key: ModelKey) -> bool:
        return self.is_measured(self._known[key].listed_epoch)

    def measured_mib(self, key: ModelKey) -> int | None:
        """Return the model's size, unless there is only an estimate to go by."""
        known = self._known.get(key)
        if known is None or (known.unlisted_mib is None and known.listed_mib < MOSTLY * (known.estimate_mib or 0)):
            return None
        return known.listed_mib + (known.unlisted_mib or 0) or None

    def size_mib(self, key: ModelKey) -> int | None:
        return self.measured_mib(key) or (self._known[key].estimate_mib if key in self._known else None)

    def unlisted_mib(self, key: ModelKey) -> int:
        """Return how much more the model holds than its server lists."""
        known = self._known.get(key)
        return (self.size_mib(key) or 0) - known.listed_mib if known and known.listed_mib else 0

    def doubtful_mib(self, key: ModelKey) -> int:
        """Return how much of a model's size is a guess. Where no size is listed, what moved with it is believed."""
        known = self._known.get(key)
        if not (known and known.estimate_mib) or (known.unlisted_mib and not known.listed_mib):
            return 0
        return max(0, (self.size_mib(key) or 0) - max(known.listed_mib, int(MOSTLY * known.estimate_mib)))

    def _gpu_mib(self, key: ModelKey) -> int | None:
        """Return what a resident model holds on all cards together."""
        listed = self._residents[key].vram_mib
        if listed is None:
            return self.size_mib(key)
        return listed and listed + self.unlisted_mib(key)

    def footprint(self, key: ModelKey) -> Footprint:
        resident = self._residents[key]
        return Footprint(
            listed_mib=resident.vram_mib,
            mib=self._gpu_mib(key) or 0,
            is_sized=self.measured_mib(key) is not None and not resident.loading,
            cards=frozenset(card for card in self._cards if self.is_on(key, card)),
        )

    def load_mib(self, server: str, load: Load) -> int | None:
        """Return what the model last held with these options, else the estimate. None is too large."""
        key = ModelKey(server, load.model)
        is_as_before = key in self._known and self._known[key].shape == load.shape
        return (self.measured_mib(key) if is_as_before else None) or load.estimate_mib

    def would_load(self, server: str, load: Load) -> bool:
        resident = self._servers[server].residents.get(load.model)
        return not load.inert and (resident is None or resident.loading or resident.shape != load.shape)

    # Placement

    def serves_on(self, server: str, device: str) -> bool:
        allowed = self._servers[server].rules.devices
        return allowed is None or device in allowed

    def cards_of(self, server: str) -> list[str]:
        return [card for card in self.cards if self.serves_on(server, card)]

    def _used_mib(self, card: str) -> int:
        return (self._devices[card].last_figure or self.reading(card)).used_mib or 0

    def last_shares(self, key: ModelKey) -> Mapping[str, int]:
        """Return where the model last was, if the server can still use those cards."""
        shares = self._known[key].shares if key in self._known else {}
        return shares if all(self.last_figure(card) and self.serves_on(key.server, card) for card in shares) else {}

    def shares(self, key: ModelKey) -> Mapping[str, int]:
        """Return where the model is or would land, if the figures bear out what was learnt."""
        resident = self.resident(key)
        shares = self.last_shares(key)
        if not (shares and self._servers[key.server].rules.learn):
            return {}
        mib = resident and resident.vram_mib and self._gpu_mib(key)
        if mib and not MOSTLY <= sum(shares.values()) / mib <= 1 / MOSTLY:
            return {}
        for card, mib in shares.items():
            used = self._used_mib(card)
            is_there = resident is not None and not resident.loading
            if used < MOSTLY * mib if is_there else used + mib > (self.reading(card).total_mib or 0):
                return {}
        return shares

    def only_card(self, key: ModelKey) -> str | None:
        """Return the one card that a resident model can be on, if there is just one."""
        cards = self.cards_of(key.server)
        if len(cards) > 1:
            cards = [card for card in cards if card == self._known[key].only_card]
        return cards[0] if cards else None

    def is_unplaced(self, key: ModelKey) -> bool:
        """Whether a resident model's eviction could show which card it is on."""
        may_learn = self._servers[key.server].rules.learn and len(self.cards_of(key.server)) > 1
        return may_learn and not (self.only_card(key) or self.shares(key))

    def mib_by_card(self, key: ModelKey) -> dict[str, int] | None:
        """Return what a resident model holds on each card, or None if its place is not known."""
        mib = self._gpu_mib(key) or 0
        if only := self.only_card(key):
            return {only: mib}
        if shares := self.shares(key):
            return {card: mib * share // sum(shares.values()) for card, share in shares.items()}
        return None if mib else {}

    def is_on(self, key: ModelKey, device: str) -> bool:
        """Whether the model is on the device, or could land there."""
        if not self.serves_on(key.server, device):
            return False
        resident = self._residents.get(key)
        if resident and resident.vram_mib == 0:
            return device == HOST
        if len(self._cards) == 1 and device in self._cards:
            return True
        shares = self.shares(key)
        if not shares:
            return True
        if device == HOST:
            return bool(resident and resident.spilled)
        return device in shares or self.last_figure(device) is None

    def would_use(self, server: str, load: Load, device: str) -> bool:
        """Whether a request for this load could touch the device."""
        if load.cpu_only:
            return device == HOST and self.serves_on(server, device)
        key = ModelKey(server, load.model)
        if key in self._known and self._known[key].shape == load.shape:
            return self.is_on(key, device)
        return self.serves_on(server, device)

    def models_on(self, device: str) -> dict[ModelKey, int | None]:
        """Return the residents that are or may be on the device, with the most that each holds there."""
        models = [key for key in self._residents if self.is_on(key, device)]
        if self.is_plain_host(device):
            return {key: self.size_mib(key) for key in models}
        return {key: self.shares(key).get(device) or self._gpu_mib(key) or self.size_mib(key) for key in models}

    # The journal

    def dump(self) -> list[dict[str, Any]]:
        return [
            {"key": key, "size_mib": it.listed_mib + (it.unlisted_mib or 0)}
            | {name: getattr(it, name) for name in SAVED}
            for key, it in self._known.items()
            if it.shares or it.only_card or (self.size_mib(key) or 0) > it.listed_mib
        ]

    def load(self, saved: Iterable[Mapping[str, Any]]) -> None:
        for entry in saved:
            listed_mib = (entry["size_mib"] or 0) - (entry["unlisted_mib"] or 0)
            self._known[entry["key"]] = _Known(listed_mib=listed_mib, **{name: entry[name] for name in SAVED})
