"""Making room on one device for one room request: queued > draining > listing > evicting > settling > granted.

The phase is worked out anew after every event, so a handover falls back when the facts do. Once it has evicted
something, nothing overtakes it.

When an answer that may not be cut outlasts the drain, requests pass again until it ends. The next drain is then twice
as long as that answer, so overlapping answers cannot keep the device for ever. An answer may be cut only if its caller
declared a lower priority, or if it has been silent for ten minutes.

A model that cannot be evicted fails the request, unless that is for the best effort: then it stays, with a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum

from .admission import SILENT_S, Admission
from .effects import Abandon, Granted
from .facts import SETTLE_S, ModelKey
from .leases import Lease, Leases
from .memory.choice import cheapest_eviction
from .memory.inventory import Inventory
from .memory.ledger import EVICTED_MEMORY, Ledger
from .memory.moves import Departure
from .moment import Moment
from .queue import Contender, Purpose, Queue, Request, RoomRequest
from .restores.obstacles import IDLE_MODEL_S
from .restores.payer import Restores
from .waits import DRIVER, Reason, Wait

SILENCE_S = 20  # a server that has just stopped answering may be busy loading
ONE_LOOK_S = 2  # even a caller who will not wait at all is owed one look at the servers


class Phase(Enum):
    QUEUED = "queued"
    DRAINING = "draining"
    LISTING = "listing"
    EVICTING = "evicting"
    SETTLING = "settling"


class Handover:
    def __init__(
        self,
        asked: RoomRequest,
        *,
        moment: Moment,
        inventory: Inventory,
        ledger: Ledger,
        queue: Queue,
        restores: Restores,
        leases: Leases,
        admission: Admission,
    ) -> None:
        self.asked = asked
        self._device = asked.device
        self._moment = moment
        self._inventory = inventory
        self._ledger = ledger
        self._queue = queue
        self._restores = restores
        self._leases = leases
        self._admission = admission
        self._phase = Phase.QUEUED
        self._evictions: list[Departure] = []
        self._evicted: list[ModelKey] = []
        self._failed: dict[ModelKey, str] = {}  # why their evictions did
        self._draining_since: float | None = None
        self._drain_s = moment.rules.drain_s
        self._outlasted_by: list[Request] = []
        self._epoch: int | None = None  # lists and readings must be this fresh before anything is evicted or granted

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def has_evicted(self) -> bool:
        return bool(self._evicted)

    @property
    def deadline(self) -> float:
        return self.asked.deadline + (ONE_LOOK_S if self._epoch is not None and not self._evicted else 0)

    def contender(self) -> Contender:
        return Contender(self.asked, self._victims(), self.has_evicted, gives_way=bool(self._outlasted_by))

    def advance(self) -> None:
        """Go as far as the facts allow, and grant if that is all the way."""
        contender = self.contender()
        steps: dict[Phase, Callable[[Contender], Wait | None]] = {
            Phase.QUEUED: self._queue.ahead_of,
            Phase.DRAINING: self._drain,
            Phase.LISTING: self._list,
            Phase.EVICTING: self._evict,
            Phase.SETTLING: self._settle,
        }
        for self._phase, step in steps.items():
            if wait := step(contender):
                self._queue.explain(self.asked, wait)
                if self._phase is Phase.QUEUED:
                    self._draining_since = None
                if self._phase in (Phase.QUEUED, Phase.DRAINING):
                    self._epoch = None
                return
        self._grant()

    def _unloading(self) -> list[ModelKey]:
        return [key for key in self._ledger.moves.leaving if key in self._evicted]

    def is_evicting(self, key: ModelKey) -> bool:
        return key in self._unloading()

    def could_not_evict(self, key: ModelKey, why: str) -> None:
        if self.asked.best_effort:
            self._failed[key] = why
        else:
            self._queue.refuse(self.asked, "cannot_evict", why)

    def abandon(self) -> None:
        """Stop the evictions under way. What has been evicted stays owed."""
        for key in self._unloading():
            self._moment.emit(Abandon(key))

    def _shortfall_mib(self) -> int | None:
        shortfall = self._ledger.shortfall_mib(self._device, self.asked.need_mib, self.asked.process)
        last_part = self._evictions[-1].last_part_mib if self._evictions else 0
        return None if shortfall is None else shortfall - last_part

    def _growing(self) -> Lease | None:
        return self._leases.get(self.asked.lease_id) if self.asked.purpose is Purpose.GROWTH else None

    def _candidates(self) -> dict[ModelKey, int | None]:
        inventory = self._inventory
        return {key: mib for key, mib in inventory.models_on(self._device).items() if not inventory.is_kept(key)}

    def _why_it_stays(self, key: ModelKey) -> str:
        lease = self._growing()
        failed_before = lease.stayed.get(key) if lease and lease.best_effort else None
        return self._inventory.residents()[key].stuck or self._failed.get(key) or failed_before or ""

    def _victims(self) -> list[ModelKey]:
        sizes = self._candidates()
        if self.asked.idle_only:
            return [key for key in sizes if self._queue.is_idle(key, IDLE_MODEL_S)]
        movable = {key: mib for key, mib in sizes.items() if not self._why_it_stays(key)}
        shortfall = self._shortfall_mib()
        if shortfall is None:
            return list(movable if self.asked.best_effort else sizes)
        lease = self._growing()
        if strangers := [key for key in movable if lease and key in lease.strangers]:
            return strangers
        return cheapest_eviction(movable if movable or self.asked.best_effort else sizes, shortfall)

    def _drain(self, contender: Contender) -> Wait | None:
        """Wait for what is in flight, cutting what has been waited for long enough and may be cut."""
        now = self._moment.now
        queue = self._queue
        arriving = self._ledger.moves.arriving_on(self._device)
        loading = [key for key in self._restores.loading if key in arriving or self._inventory.is_on(key, self._device)]
        is_clear = not (loading or any(queue.in_the_way(contender)))
        if self._outlasted_by and (is_clear or not any(queue.running(it.id) for it in self._outlasted_by)):
            self._drain_s = 2 * max(self._drain_s, now - min(it.started for it in self._outlasted_by))
            self._outlasted_by = []
            self._draining_since = None
        if is_clear:
            self._draining_since = None
            return None
        if self._draining_since is None:
            self._draining_since = now
        if now - self._draining_since >= self._moment.rules.drain_s:
            for request in list(queue.in_the_way(contender)):
                if reason := self._reason_to_cut(request):
                    self._admission.cut(request, f"The answer was cut for {self.asked.party}: {reason}.")
            for key in loading:
                self._moment.emit(Abandon(key))
        if now - self._draining_since >= self._drain_s and not self._outlasted_by:
            self._outlasted_by = list(queue.in_the_way(contender))
        if loading:
            return Wait(Reason.LOAD, f"{loading[0]} to finish loading")
        return next(
            (Wait(Reason.ANSWER, f"an answer from {it.key} to finish") for it in queue.in_the_way(contender)), None
        )

    def _reason_to_cut(self, request: Request) -> str:
        drain_s = self._moment.rules.drain_s
        is_lower = request.declared_priority and request.priority < self.asked.priority
        if is_lower and self._moment.now - request.started >= drain_s:
            late = f"ran for more than {drain_s:g} s past the request for the device"
            return f"it has priority {request.priority}, and {late}"
        if request.silent_s(self._moment.now) >= SILENT_S:
            return f"it sent nothing for {SILENT_S // 60} minutes"
        return ""

    def _servers(self) -> list[str]:
        return [name for name in self._inventory.servers if self._inventory.serves_on(name, self._device)]

    def _list(self, _: Contender) -> Wait | None:
        inventory = self._inventory
        servers = self._servers()
        self._outlasted_by = []
        if self._epoch is None:
            self._epoch = inventory.doubt(servers)
        if self._leaving():
            return None
        if not (inventory.is_measured(self._epoch) and inventory.is_fresh(servers)):
            return Wait(Reason.SERVER, "the servers to list their models")
        is_blinking = inventory.reading(self._device).free_mib is None and inventory.last_figure(self._device, SETTLE_S)
        if inventory.is_unread or is_blinking:
            return DRIVER
        for name in servers:
            since = inventory.servers[name].silent_since
            if since is not None and self._moment.now - since < SILENCE_S:
                return Wait(Reason.SERVER, f"{name} to answer")
        return None

    def _leaving(self) -> list[ModelKey]:
        leaving = self._ledger.moves.leaving
        return [key for key in leaving if key in self._evicted or self._inventory.is_on(key, self._device)]

    def _evict(self, contender: Contender) -> Wait | None:
        victims = contender.victims
        could_be_spared = self._shortfall_mib() is not None and self._ledger.returning(self._device)
        if victims and not (self._leaving() or could_be_spared or self._ledger.moves.awaited_on(self._device)):
            if stuck := next(filter(None, map(self._why_it_stays, victims)), ""):
                self._queue.refuse(self.asked, "cannot_evict", stuck)
                return Wait(Reason.UNLOAD, stuck)
            if loading := self._loading_for_a_chat(victims):
                return Wait(Reason.LOAD, f"{loading} to finish loading")
            if unplaced := list(filter(self._inventory.is_unplaced, victims)):  # alone, so that its card shows
                victims = [max(unplaced, key=lambda key: self._inventory.size_mib(key) or 0)]
            self._evicted += [key for key in victims if key not in self._evicted]
            self._ledger.take_stock(self._device)
            self._evictions.append(self._restores.evict(victims, is_owed=self.asked.purpose is not Purpose.EVICTION))
        leaving = self._leaving()
        return Wait(Reason.UNLOAD, f"{', '.join(map(str, leaving))} to unload") if leaving else None

    def _loading_for_a_chat(self, victims: Sequence[ModelKey]) -> ModelKey | None:
        """Unloading such a model would fail the chat. A load that has failed can be listed for ever, though."""
        inventory = self._inventory
        drain_s = self._moment.rules.drain_s
        return next((k for k in victims if inventory.residents()[k].loading and inventory.unused_s(k) < drain_s), None)

    def _settle(self, contender: Contender) -> Wait | None:
        lease = self._growing()
        if (lease is None or lease.strangers or contender.victims) and self._ledger.moves.awaited_on(self._device):
            return EVICTED_MEMORY  # even with room enough: the ledger would take it for the new holder's
        if self.asked.purpose is Purpose.EVICTION or not self._lacks_room():
            return None
        # A process waits for its own memory only where that could spare a model.
        return self._ledger.returning(self._device, but_process=None if contender.victims else self.asked.process)

    def _lacks_room(self) -> bool:
        shortfall = self._shortfall_mib()
        return shortfall is None or shortfall > 0

    def _grant(self) -> None:
        asked = self.asked
        device = self._device
        warnings = self._warnings()
        lacks_room = self._lacks_room()
        self._queue.serve(asked)
        if asked.purpose is Purpose.LEASE:
            self._leases.begin(asked, self._failed)
        elif asked.purpose is Purpose.GROWTH:
            self._leases.grow(asked)
        elif not asked.idle_only:
            self._restores.forgive(device)
        if lacks_room and asked.purpose is not Purpose.EVICTION:
            leftovers = self._ledger.leftovers(device)
            warnings += [self._ledger.describe(it) for it in leftovers if not it.is_mostly_back]
        for warning in warnings:
            self._moment.notice("memory", warning, warning=True)
        free = self._inventory.reading(device).free_mib
        evicted = [key for key in self._evicted if key not in self._failed]
        self._moment.emit(Granted(asked.id, device, free_mib=free, evicted=evicted, warnings=warnings))

    def _warnings(self) -> list[str]:
        inventory = self._inventory
        device = self._device
        problems = filter(None, (inventory.servers[name].problem for name in self._servers()))
        warnings = [f"{problem} Whatever it holds was not evicted." for problem in problems]
        for eviction in self._evictions:
            if eviction.is_overdue:
                names = ", ".join(map(str, eviction.models))
                unlisted = self._ledger.unlisted_mib(device)
                warnings.append(
                    f"Only {eviction.gained_mib} MiB came back within {SETTLE_S:g} s of evicting {names}."
                    + (f" Something else holds {unlisted} MiB of the device." if unlisted else "")
                )
        shortfall = self._shortfall_mib() or 0
        cures = dict.fromkeys(filter(None, map(self._why_it_stays, self._candidates())))
        if self.asked.best_effort and cures and self._lacks_room():
            warnings.append(" ".join(cures))
        elif shortfall > 0:
            warnings.append(
                f"{self.asked.need_mib} MiB were asked for, and {shortfall} MiB of that could not be freed."
            )
        is_configured = any(device in (server.rules.devices or ()) for server in inventory.servers.values())
        misses_servers = len(self._servers()) < sum(
            it.rules.devices != frozenset() for it in inventory.servers.values()
        )
        if device not in inventory.devices and not is_configured and (inventory.cards or misses_servers):
            known = ", ".join(f"{it} ({inventory.reading(it).name})" for it in inventory.devices)
            warnings.append(f'No device has the id "{device}", so the right models may not have left. Use: {known}.')
        return warnings
