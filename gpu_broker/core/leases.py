"""A lease from its grant to its end. It cannot expire while a renewal is open, and once ended it never revives.

An idle holder is recalled at once by an equal or higher waiter, and by a lower one after 10 s idle. A busy one is
recalled at once by a higher waiter, and by an equal after its turn.

A model that is loaded past the proxy during a lease is a stranger if it has spilled or has taken the holder's room.
A stranger recalls the lease as a held chat would. It is evicted once it is idle, and before the lease's next growth.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .effects import LeaseEnded, Recall, StrangerCame
from .events import HolderReported
from .facts import INTERACTIVE, ModelKey
from .jobs import History, Job
from .memory.inventory import Inventory
from .memory.ledger import Ledger
from .moment import Moment
from .queue import Queue, Rank, Request, RoomRequest
from .restores.obstacles import IDLE_MODEL_S
from .restores.payer import Restores
from .restores.spills import Spill

IDLE_FOR_LOWER_S = 10
LATE_LOAD_S = 60  # a model that is listed this soon after the grant may have been loading then, unseen
EXPIRED_KEPT = 100
SAVED = ("id", "client", "device", "priority", "ttl_s", "need_mib", "process", "best_effort")


@dataclass(frozen=True, kw_only=True)
class Lease:
    id: str
    client: str
    device: str
    priority: int
    ttl_s: float
    need_mib: int | None
    estimate_s: float | None = None
    process: str | None = None
    best_effort: bool = False
    granted: float
    renewed: float
    open_renewals: int = 0
    idle_since: float | None = None
    was_idle: bool = False
    recalled: bool = False
    recalled_for: str = ""
    ends_at: float | None = None  # by the holder's own report, as is the note
    note: str = ""
    bypassed_by: frozenset[ModelKey] = frozenset()  # loaded past the proxy since the grant or the last growth
    strangers: frozenset[ModelKey] = frozenset()  # those of them that have spilled or taken the holder's room
    stayed: Mapping[ModelKey, str] = field(default_factory=dict)  # why their evictions failed


class Leases:
    def __init__(
        self,
        moment: Moment,
        inventory: Inventory,
        ledger: Ledger,
        queue: Queue,
        restores: Restores,
        history: History,
    ) -> None:
        self._moment = moment
        self._inventory = inventory
        self._ledger = ledger
        self._queue = queue
        self._restores = restores
        self._history = history
        self._leases: dict[str, Lease] = {}
        self._expired: deque[Lease] = deque(maxlen=EXPIRED_KEPT)

    def __len__(self) -> int:
        return len(self._leases)

    def all(self) -> list[Lease]:
        return list(self._leases.values())

    def get(self, lease_id: str | None) -> Lease | None:
        return self._leases.get(lease_id or "")

    def successor(self, lease_id: str) -> str:
        """Return the lease that has replaced this expired one. Its holder's program may know only the old id."""
        old = next((it for it in self._expired if it.id == lease_id and it.process), None)
        return next(
            (it.id for it in self.all() if old and (it.process, it.device) == (old.process, old.device)), lease_id
        )

    def _change(self, lease: Lease, **changes: Any) -> None:
        self._leases[lease.id] = replace(lease, **changes)

    def begin(self, asked: RoomRequest, stayed: Mapping[ModelKey, str]) -> None:
        self._leases[asked.id] = Lease(
            id=asked.id,
            client=asked.party,
            device=asked.device,
            priority=asked.priority,
            ttl_s=asked.ttl_s,
            need_mib=asked.need_mib,
            estimate_s=asked.estimate_s,
            process=asked.process,
            best_effort=asked.best_effort,
            stayed=stayed,
            granted=self._moment.now,
            renewed=self._moment.now,
        )
        self._ledger.open(asked.device, asked.id, asked.party, asked.process, asked.need_mib)
        self._restores.resume([asked.device])
        self._moment.notice("granted", f"{asked.party} has {self._inventory.reading(asked.device).name}.")

    def grow(self, asked: RoomRequest) -> None:
        lease = self._leases[asked.lease_id or ""]
        need_mib = lease.need_mib
        if need_mib is not None and (asked.need_mib or 0) > need_mib:  # a larger growth may have overtaken it
            need_mib = asked.need_mib
            self._ledger.grow(lease.device, need_mib)
        self._change(lease, need_mib=need_mib, bypassed_by=frozenset(), strangers=frozenset())

    def renewal_opened(self, lease_id: str, *, idle: bool) -> None:
        if lease := self.get(lease_id):
            idle_since = self._moment.now if lease.idle_since is None else lease.idle_since
            self._change(
                lease,
                open_renewals=lease.open_renewals + 1,
                idle_since=idle_since if idle else None,
                was_idle=lease.was_idle or idle,
            )

    def reported(self, event: HolderReported) -> None:
        if lease := self.get(event.lease_id):
            need_mib = lease.need_mib
            if event.shrink_mib is not None and (need_mib is None or event.shrink_mib < need_mib):
                need_mib = event.shrink_mib
                self._ledger.shrink(lease.device, need_mib)
            ends_at = None if event.left_s is None else self._moment.now + event.left_s
            self._change(lease, ends_at=ends_at, note=event.note, need_mib=need_mib)

    def renewal_closed(self, lease_id: str) -> None:
        if lease := self.get(lease_id):
            self._change(lease, open_renewals=lease.open_renewals - 1, renewed=self._moment.now)

    def renew_all(self) -> None:
        for lease in self.all():
            self._change(lease, renewed=self._moment.now)

    def release(self, lease_id: str, *, more_coming: bool) -> None:
        self._ledger.end(lease_id)
        if lease := self.get(lease_id):
            self._end(lease)
            self._moment.notice("released", f"{lease.client} gave {self._inventory.reading(lease.device).name} back.")
            if more_coming:
                self._restores.put_off([lease.device])

    def expire(self) -> None:
        for lease in self.all():
            if not lease.open_renewals and self._moment.now >= lease.renewed + lease.ttl_s:
                self._ledger.end(lease.id, expired=True)
                self._expired.append(lease)
                self._end(lease, f"not renewed within {lease.ttl_s:g} s")
                text = f"The lease of {lease.client} expired: it stopped renewing."
                self._moment.notice("expired", text, warning=True)

    def _end(self, lease: Lease, error: str = "") -> None:
        del self._leases[lease.id]
        self._history.end(lease.id, self._moment.now, error, is_typical=not lease.was_idle)
        self._moment.emit(LeaseEnded(lease.id))
        self._queue.open_turn(lease.device, lease.id, restores_are_owed=bool(self._restores))

    def recall(self) -> None:
        for lease in self.all():
            waiting = self._waiting_for(lease)
            whom = next((name for rank, name in waiting if lease.recalled or self._outstays(lease, rank)), "")
            if bool(whom) == lease.recalled:
                continue
            self._change(lease, recalled=bool(whom), recalled_for=whom)
            if whom:
                self._moment.emit(Recall(lease.id))
                self._moment.notice("recalled", f"{lease.client} is asked to give the device back.")

    def _waiting_for(self, lease: Lease) -> list[tuple[Rank, str]]:
        """Return the rank and the name of the first waiter that the lease holds up, and of each stranger."""
        queue = self._queue
        waiting = []
        first = min(queue.waiting_for_lease(lease.id, lease.device), key=queue.place, default=None)
        if first:
            name = f"a chat with {first.load.model}" if isinstance(first, Request) else first.party
            waiting.append((queue.rank(first), name))
        for key in sorted(lease.strangers):
            if self._inventory.resident(key):
                waiting.append((queue.declared_rank(key.server, INTERACTIVE), f"a chat with {key.model}"))
        return waiting

    def _outstays(self, lease: Lease, waiting: Rank) -> bool:
        now = self._moment.now
        own = self._queue.declared_rank(lease.client, lease.priority)
        if lease.idle_since is not None:
            return waiting >= own or now - lease.idle_since >= IDLE_FOR_LOWER_S
        return waiting > own or (waiting == own and now - lease.granted >= self._moment.rules.turn_s)

    def bypassed(self, key: ModelKey, *, is_news: bool) -> None:
        """Note a model that was loaded without passing the proxy, or that a new broker finds."""
        inventory = self._inventory
        resident = inventory.residents()[key]
        for lease in self.all():
            is_its_card = inventory.serves_on(key.server, lease.device) and not inventory.is_plain_host(lease.device)
            pushed_off = is_news and resident.off_gpu and is_its_card
            if not (pushed_off or inventory.is_on(key, lease.device)):
                continue
            self._change(lease, bypassed_by=lease.bypassed_by | {key})
            if is_news:
                text = f"{key} was loaded past the proxy while {lease.client} holds the device."
                self._moment.notice("stranger", f"{text} Point its client at the proxy.", warning=True)
            if pushed_off:
                self._restores.spills.watch(key, Spill())

    def could_not_evict(self, key: ModelKey, why: str) -> None:
        for lease in self.all():
            self._change(lease, stayed={**lease.stayed, key: why})

    def review_strangers(self) -> None:
        for lease in self.all():
            if lease.bypassed_by and self._inventory.is_fresh(key.server for key in lease.bypassed_by):
                self._sort_out(lease)
                self._evict_idle_strangers(self._leases[lease.id])

    def _is_movable(self, key: ModelKey, lease: Lease) -> bool:
        return not (self._inventory.residents()[key].stuck or self._inventory.is_kept(key) or key in lease.stayed)

    def _sort_out(self, lease: Lease) -> None:
        """A stranger that has been evicted counts until its memory is back."""
        residents = self._inventory.residents()
        there = lease.bypassed_by.intersection(residents)
        spilled = {key for key in there if residents[key].off_gpu and self._restores.spills.get(key)}
        strangers = spilled | (there & lease.strangers)
        if there and self._ledger.crowds_holder(lease.device):
            strangers |= {key for key in there if self._is_movable(key, lease)}
        if self._ledger.returning(lease.device):
            strangers |= lease.strangers
        if strangers and not lease.strangers:
            self._moment.emit(StrangerCame(lease.id))
        self._change(lease, bypassed_by=there | strangers, strangers=frozenset(strangers))

    def _evict_idle_strangers(self, lease: Lease) -> None:
        """An idle holder is recalled instead, and one that is growing evicts them itself."""
        if lease.idle_since is not None or any(it.lease_id == lease.id for it in self._queue.room_requests):
            return
        residents = self._inventory.residents()
        idle = []
        is_early = self._moment.now - lease.granted < LATE_LOAD_S
        for key in sorted(lease.strangers.intersection(self._inventory.models_on(lease.device))):
            idle_s = 0 if is_early and residents[key].vram_mib and not residents[key].off_gpu else IDLE_MODEL_S
            is_there = key not in self._ledger.moves.leaving
            if is_there and self._is_movable(key, lease) and self._queue.is_idle(key, idle_s):
                idle.append(key)
        if idle:
            self._restores.evict(idle, is_owed=True)

    def dump(self) -> list[dict[str, Any]]:
        return [{name: getattr(lease, name) for name in SAVED} for lease in self._leases.values()]

    def load(self, saved: Iterable[Mapping[str, Any]]) -> None:
        """Take over an earlier broker's leases, each with a fresh term."""
        now = self._moment.now
        for entry in saved:
            it = self._leases[entry["id"]] = Lease(granted=now, renewed=now, **{name: entry[name] for name in SAVED})
            job = Job(it.id, "lease", party=it.client, subject=it.device, priority=it.priority, queued=now, started=now)
            self._history.add(job)
