"""Whose memory is on each device: models, holders, ended holders and everyone else. The only judge of room.

- Room is the more cautious of the driver's figure and the servers' lists, on the devices where the model will go.
- Memory is shared out only by a reading that the lists confirm, and while no model is coming or going.
- Holders are told apart by lease and by process, never by name.
- Whatever does not fit waits for memory that is on its way back. An expired holder's memory also holds loads back,
  and memory that stays after a release holds back only restores. The others go ahead, and are told whose it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..events import Measured
from ..facts import HOST, MOSTLY, SETTLE_S, Load, ModelKey, Reading
from ..moment import Moment
from ..waits import Reason, Wait
from .inventory import Inventory, ListChange
from .moves import Moves
from .tally import Account, Baseline, Bounds, Listed, Status

ENDED = (Status.EXPIRED, Status.RETURNING, Status.STAYING)
REASONS = dict(zip(ENDED, (Reason.EXPIRED_HOLDER, Reason.MEMORY_RETURNING, Reason.MEMORY_STAYS), strict=True))
EVICTED_MEMORY = Wait(Reason.MEMORY_RETURNING, "the evicted memory to come back")
HOST_SHARE = 0.8  # of free host memory; the holder needs some too
SAVED = ("device", "lease_id", "process", "need_mib", "budget_mib", "mib", "peak_mib")
SAVED_STEP_MIB = 256  # figures are journalled this coarsely, so that a render does not keep the disk busy


class Ledger:
    def __init__(self, moment: Moment, inventory: Inventory) -> None:
        self._moment = moment
        self._inventory = inventory
        self._accounts: list[Account] = []
        self._living: frozenset[str] = frozenset()
        self._processes: Mapping[str, Mapping[str, int]] = {}  # their memory by card, in the last reading
        self._hiding: set[str] = set()  # the devices whose figure has been seen to leave models out
        self.moves = Moves(moment, inventory, lambda: {it.device for it in self._accounts})

    def _on(self, device: str, *statuses: Status) -> list[Account]:
        return [it for status in statuses for it in self._accounts if it.status is status and it.device == device]

    def _all(self, *statuses: Status) -> list[Account]:
        return [it for it in self._accounts if it.status in statuses]

    @property
    def devices(self) -> list[str]:
        """Every device that the driver lists or a lease names."""
        return list(dict.fromkeys((*self._inventory.devices, *(it.device for it in self._accounts))))

    @property
    def processes(self) -> frozenset[str]:
        return frozenset(it.process for it in self._accounts if it.process)

    @property
    def has_leftovers(self) -> bool:
        return bool(self._all(*ENDED))

    @property
    def is_returning(self) -> bool:
        return bool(self._all(Status.RETURNING))

    def leftovers(self, device: str) -> list[Account]:
        """Return copies of the accounts of ended leases whose memory was seen to be still there."""
        return [replace(it) for it in self._on(device, *ENDED) if it.is_counted]

    # Leases

    def open(self, device: str, lease_id: str, client: str, process: str | None, need_mib: int | None) -> None:
        """Promise the need to a new holder. The lists and the reading must be fresh."""
        shortfall = self.shortfall_mib(device, need_mib, process)
        account = Account(device=device, name=client, lease_id=lease_id, process=process, need_mib=need_mib)
        account.budget_mib = None if shortfall is None else self._models_mib(device) - shortfall
        account.unlisted_servers = frozenset(name for name, it in self._inventory.servers.items() if it.problem)
        self.take_stock(device)
        for earlier in self._on(device, *ENDED):
            if process and earlier.process == process:  # what it left is part of this lease
                self._accounts.remove(earlier)
                account.mib += earlier.mib
        self._accounts.append(account)
        self.take_stock(device)

    def grow(self, device: str, need_mib: int | None) -> None:
        [holder] = self._on(device, Status.HOLDING)
        if self.shortfall_mib(device, need_mib) is None or holder.budget_mib is None:
            holder.budget_mib = None
        else:
            holder.budget_mib -= (need_mib or 0) - (holder.need_mib or 0)
        holder.need_mib = need_mib

    def shrink(self, device: str, need_mib: int) -> None:
        """Lend what the holder no longer needs. Other programs count for what they held at the grant."""
        [holder] = self._on(device, Status.HOLDING)
        reading = self._inventory.reading(device)
        others = holder.baseline.others_mib
        if holder.budget_mib is not None and holder.need_mib is not None:
            holder.budget_mib += holder.need_mib - need_mib
        elif reading.total_mib and reading.free_mib is not None:
            holder.budget_mib = reading.total_mib - need_mib - (self.unlisted_mib(device) if others is None else others)
        holder.need_mib = need_mib

    def host_has_room(self, mib: int | None) -> bool:
        arriving = [it.mib for it in self.moves.arrivals.values() if it.load.cpu_only]
        free = self.free_mib(HOST)
        return mib is not None and free is not None and mib + sum(filter(None, arriving)) <= HOST_SHARE * free

    def end(self, lease_id: str, *, expired: bool = False) -> None:
        """Note a lease's end, or a release that comes after its expiry."""
        for account in self._all(Status.HOLDING, Status.EXPIRED):
            if account.lease_id == lease_id:
                account.status = Status.EXPIRED if expired else Status.RETURNING
                account.returns_by = self._moment.now + SETTLE_S
                account.ended_epoch = self._inventory.doubt()
                account.is_counted = False

    def write_off(self) -> None:
        self._accounts = self._all(Status.HOLDING)

    # News

    def listed(self, server: str, change: ListChange) -> None:
        self.moves.listed(server, change)
        inventory = self._inventory
        if inventory.servers[server].problem:
            return
        unannounced = [key for key in change.came if key not in self.moves.arrivals]
        for account in self._accounts:
            if server in account.unlisted_servers:
                account.unlisted_servers -= {server}
                models = self._bounds(inventory.reading(account.device))
                account.baseline.found_late({model: it for model, it in models.items() if model[0] in unannounced})
            elif unannounced and account.status is Status.HOLDING:
                # While they were unlisted, their memory was taken for the holder's.
                sizes = inventory.models_on(account.device)
                account.peak_mib -= min(account.peak_mib, sum(sizes.get(key) or 0 for key in unannounced))

    def measured(self, event: Measured) -> None:
        self.moves.measured()
        self._processes = event.processes
        self._living = (self._living | frozenset(event.processes)) & self.processes - event.ended_processes
        for account in self._all(*ENDED):
            if account.process in event.ended_processes and not account.owner_is_gone:
                account.status = Status.RETURNING
                account.owner_is_gone = True
                account.returns_by = self._moment.now + SETTLE_S

    def take_stock(self, device: str) -> None:
        """Share memory out before a grant or an eviction moves it. The lists and the reading must be fresh."""
        self._inventory.drop_unconfirmed()
        self._count(self._inventory.reading(device), self._processes)
        self._review_ended()

    def count_leftovers(self) -> None:
        """Do this before a restore, or what is misjudged of that model stays blamed on a holder that has gone."""
        for account in self._all(*ENDED):
            if self._inventory.is_measured(account.ended_epoch):
                self.take_stock(account.device)

    def review(self) -> None:
        if confirmed := self._inventory.take_confirmed():
            for reading in confirmed.readings:
                self._count(reading, confirmed.processes)
        self._review_ended()

    def _review_ended(self) -> None:
        inventory = self._inventory
        for account in self._all(*ENDED):
            account.review(self._moment.now, is_seen_running=account.process in self._living)
            is_unreadable = account.baseline.others_mib is None or inventory.is_lost(account.device)
            if account.status is Status.CLOSED or is_unreadable:
                self._accounts.remove(account)
            elif not account.is_counted:
                inventory.confirm_now()

    def _count(self, reading: Reading, processes: Mapping[str, Mapping[str, int]]) -> None:
        card = reading.id
        used = reading.used_mib
        accounts = [it for it in self._accounts if it.device == card]
        if used is None or not accounts or self._inventory.is_plain_host(card):
            return
        if self.moves.arriving_on(card) or self.moves.awaited_on(card):
            return
        models = self._bounds(reading)
        if used < MOSTLY * sum(it.least_mib for it in models.values()):
            if any(self._inventory.servers[key.server].problem for key, _ in models):
                return  # a model has gone that its server's last list still had
            self._hiding.add(card)
            models = self._bounds(reading)
        for account in accounts:
            account.count(used, models, processes.get(account.process or "", {}).get(card))

    def _bounds(self, reading: Reading) -> dict[Listed, Bounds]:
        inventory = self._inventory
        card = reading.id
        models = {}
        for key, most in inventory.models_on(card).items():
            footprint = inventory.footprint(key)
            by_card = inventory.mib_by_card(key)
            here = (by_card or {}).get(card, 0)
            if by_card and card not in by_card:
                bounds = Bounds(0, 0)
            elif by_card and footprint.is_sized:
                bounds = Bounds(here, here)
            elif inventory.residents()[key].loading:
                bounds = Bounds(0, most or reading.total_mib or 0)
            else:
                bounds = Bounds(min(int(MOSTLY * here), footprint.listed_mib or here), most or reading.total_mib or 0)
            models[key, footprint.listed_mib] = Bounds(0, bounds.most_mib) if card in self._hiding else bounds
        return models

    # Room

    def _models_mib(self, device: str) -> int:
        return sum(filter(None, self._inventory.models_on(device).values()))

    def unlisted_mib(self, device: str) -> int:
        return max(0, (self._inventory.reading(device).used_mib or 0) - self._models_mib(device))

    def free_mib(self, device: str) -> int | None:
        """Return what is free by the driver or by the lists, whichever is less."""
        inventory = self._inventory
        free = self._inventory.reading(device).free_mib
        if free is None or inventory.is_plain_host(device):
            return free
        unread = sum(mib or 0 for key, mib in inventory.models_on(device).items() if not inventory.is_in_reading(key))
        named = sum(cards.get(device, 0) for cards in self._processes.values())  # holders', by the driver
        return min(free - unread, self._free_by_lists(device) - named)

    def _free_by_lists(self, device: str) -> int:
        """A model whose card is not known counts for as much as no other card's figure can explain."""
        inventory = self._inventory
        listed = dict.fromkeys((*inventory.cards, device), 0)
        unplaced = sum(it.missing_mib for it in self.moves.awaited_on(device) if it.gone_at is not None)
        for key, resident in inventory.residents().items():
            by_card = inventory.mib_by_card(key)
            listed_mib = resident.vram_mib or 0
            if by_card is None and inventory.is_on(key, device):
                unplaced += listed_mib
            for card, mib in (by_card or {}).items():
                listed[card] += min(listed_mib, mib)
        elsewhere = sum(max(0, (inventory.reading(c).used_mib or 0) - mib) for c, mib in listed.items() if c != device)
        return (inventory.reading(device).total_mib or 0) - listed[device] - max(0, unplaced - elsewhere)

    def shortfall_mib(self, device: str, need_mib: int | None, process: str | None = None) -> int | None:
        """Return how much must be evicted for a new lease or for the holder's growth, or None for everything."""
        if need_mib is None or need_mib > (self._inventory.reading(device).total_mib or 0):
            return None
        free = self.free_mib(device)
        if free is None:
            return None
        for holder in self._on(device, Status.HOLDING):
            if holder.budget_mib is None or holder.need_mib is None:
                return None
            return need_mib - holder.need_mib - min(free, self._spare_mib(device, holder))
        own = sum(it.mib for it in self._on(device, Status.EXPIRED) if process and it.process == process)
        return max(0, need_mib - own) - free

    def _spare_mib(self, device: str, holder: Account) -> int:
        """Return what is neither the models' nor promised to the holder."""
        spare = (holder.budget_mib or 0) - self._models_mib(device)
        if self._inventory.is_plain_host(device):
            return spare
        return min(spare, self._free_by_lists(device) - (holder.need_mib or 0))

    def crowds_holder(self, device: str) -> bool:
        """Whether models have taken room that was promised to the holder."""
        [holder] = self._on(device, Status.HOLDING)
        return holder.budget_mib is None or self._models_mib(device) > holder.budget_mib

    def holder(self, device: str) -> Wait | None:
        for account in self._on(device, Status.HOLDING):
            text = f"{account.name} to give {self._inventory.reading(device).name} back"
            return Wait(Reason.HOLDER, text, account.lease_id)
        return None

    def _wait_for(self, device: str, account: Account) -> Wait:
        text = f"{account.name} to free its memory on {self._inventory.reading(device).name}"
        return Wait(REASONS[account.status], text)

    def returning(self, device: str, but_process: str | None = None) -> Wait | None:
        """Return the memory that is on its way back to the device."""
        for account in self._on(device, Status.RETURNING):
            if not (but_process and account.process == but_process):
                return self._wait_for(device, account)
        return EVICTED_MEMORY if self.moves.awaited_on(device) else None

    def obstacle(self, server: str, load: Load, mib: int | None) -> Wait | None:
        """Return whose memory keeps a request for a load of this size waiting."""
        return self._obstacle(server, load, mib, lambda account: account.status is not Status.STAYING)

    def restore_obstacle(self, server: str, load: Load, mib: int | None, *, fit_partly: bool) -> Wait | None:
        """A restore waits for memory that stays too, but a model that never fit whole does not for a small rest."""
        return self._obstacle(
            server, load, mib, lambda it: not (fit_partly and it.status is Status.STAYING and it.is_mostly_back)
        )

    def _obstacle(self, server: str, load: Load, mib: int | None, counts: Callable[[Account], bool]) -> Wait | None:
        devices = [device for device in self.devices if self._inventory.would_use(server, load, device)]
        for device in devices:
            holder = self.holder(device)
            if holder and not self._fits(server, load, mib, device):
                return holder
        for device in devices:
            # A server waits by itself for the memory of a model that it dropped.
            is_awaited = any(it.dropped_by != server for it in self.moves.awaited_on(device))
            accounts = [it for it in self._on(device, *ENDED) if counts(it)]
            if (accounts or is_awaited) and not self._fits(server, load, mib, device):
                return self._wait_for(device, accounts[0]) if accounts else EVICTED_MEMORY
        return None

    def crowded_by_leftovers(self, server: str, load: Load, mib: int | None) -> list[str]:
        """Return a sentence for each ended holder whose memory leaves this load no room."""
        return [
            self.describe(it)
            for it in self._all(Status.STAYING)
            if self._inventory.would_use(server, load, it.device) and not self._fits(server, load, mib, it.device)
        ]

    def describe(self, account: Account) -> str:
        ending = "expired" if account.status is Status.EXPIRED else "ended"
        card = self._inventory.reading(account.device).name
        return f"{account.name} still holds {account.mib} MiB of {card}, though its lease has {ending}."

    def _fits(self, server: str, load: Load, mib: int | None, device: str) -> bool:
        """Whether the load fits in what is free now and in what the holder, if any, left over."""
        inventory = self._inventory
        key = ModelKey(server, load.model)
        room = self.free_mib(device)
        if arrival := self.moves.arrivals.get(key):
            return arrival.load.shape == load.shape
        arriving = list(self.moves.arriving_on(device).values())
        is_current = all(inventory.is_measured(it.ended_epoch) for it in self._on(device, *ENDED))
        if mib is None or room is None or None in arriving or not is_current:
            return False
        if holders := self._on(device, Status.HOLDING):
            is_listed = all(inventory.has_answered(it) for it in inventory.servers if inventory.serves_on(it, device))
            if holders[0].budget_mib is None or inventory.resident(key) or not is_listed:
                return False
            room = min(room, self._spare_mib(device, holders[0]))
        else:
            room += self._own_shares(key).get(device, 0)
            if self.lacking_mib(key, mib) == 0:  # it fits where it belongs, so it takes only its share here
                mib = self._needs(key, mib).get(device, 0)
        return mib <= room - sum(filter(None, arriving))

    def _own_shares(self, key: ModelKey) -> Mapping[str, int]:
        """Return what a reload would free first."""
        if not self._inventory.resident(key):
            return {}
        return self._inventory.mib_by_card(key) or self._needs(key, self._inventory.footprint(key).mib)

    def _needs(self, key: ModelKey, mib: int) -> dict[str, int]:
        """Return what the model needs where it last was; else on each card that could take it whole, or on all."""
        inventory = self._inventory
        totals = {card: inventory.reading(card).total_mib or 0 for card in inventory.cards_of(key.server)}
        shares = inventory.last_shares(key)
        least = mib if inventory.measured_mib(key) else MOSTLY * mib
        whole = {card: min(mib, total) for card, total in totals.items() if total >= least}
        if whole and not shares:
            return whole
        weights = shares or {card: total for card, total in totals.items() if total}
        return {card: mib * weight // sum(weights.values()) for card, weight in weights.items()} or {HOST: mib}

    def lacking_mib(self, key: ModelKey, mib: int, *, on_cpu: bool = False) -> int | None:
        """Return by how much the model misses room on the devices where it will go, or None if that is unknown."""
        lacking = 0
        own = self._own_shares(key)
        for device, need in ({HOST: mib} if on_cpu else self._needs(key, mib)).items():
            free = self.free_mib(device)
            if free is None:
                return None
            lacking = max(lacking, need - free - own.get(device, 0))
        return lacking

    def might_fit(self, key: ModelKey, mib: int) -> bool:
        """Whether the model has room at the least that its size can be, on its card or else on the emptiest."""
        own = self._own_shares(key)
        inventory = self._inventory
        mib -= inventory.doubtful_mib(key)
        if inventory.last_shares(key):
            return self.lacking_mib(key, mib) == 0
        return any((self.free_mib(card) or 0) + own.get(card, 0) >= mib for card in inventory.cards_of(key.server))

    # The journal

    def dump(self) -> list[dict[str, Any]]:
        return [
            {
                "device": it.device,
                "lease_id": it.lease_id,
                "client": it.name,
                "process": it.process,
                "status": (Status.STAYING if it.status is Status.RETURNING else it.status).value,
                "need_mib": it.need_mib,
                "budget_mib": it.budget_mib,
                "mib": 0 if it.status is Status.HOLDING else _coarse(it.mib),
                "peak_mib": 0 if it.status is Status.HOLDING else _coarse(it.peak_mib),
                "others_mib": it.baseline.others_mib and _coarse(it.baseline.others_mib),
                "found": it.baseline.found,
                "doubt_mib": _coarse(it.baseline.doubt_mib, math.ceil),
            }
            for it in self._accounts
        ]

    def load(self, saved: Iterable[Mapping[str, Any]]) -> None:
        for entry in saved:
            account = Account(
                name=entry["client"],
                status=Status.RETURNING if entry["status"] == Status.STAYING.value else Status(entry["status"]),
                baseline=Baseline(entry["others_mib"], entry["found"], entry["doubt_mib"]),
                returns_by=self._moment.now + SETTLE_S,
                is_counted=False,
                **{name: entry[name] for name in SAVED},
            )
            self._accounts.append(account)


def _coarse(mib: int, rounding: Callable[[float], int] = round) -> int:
    return rounding(mib / SAVED_STEP_MIB) * SAVED_STEP_MIB
