"""What a restore waits for: its server, its turn, a holder's memory, and room. It keeps no fact of its own.

Room is lacking only beside models that came since the eviction. Where other programs have taken it, a model that can
spill comes back spilled. One whose size or card is in doubt is tried if it might fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..facts import CONTEXT_MIB, Load, ModelKey
from ..memory.inventory import Inventory
from ..memory.ledger import Ledger
from ..moment import Moment
from ..queue import Queue
from ..waits import DRIVER, Reason, Wait
from .debts import Debt, Phase
from .disposables import Disposables
from .spills import Spills

IDLE_MODEL_S = 10
RELOAD = "reload"  # a shape that no model has, so that the load counts on all of its server's devices


class Room(NamedTuple):
    wait: Wait | None = None
    taken_by: Sequence[ModelKey] = ()


def _beside(models: Sequence[ModelKey]) -> Room:
    return Room(Wait(Reason.ROOM, f"room beside {', '.join(map(str, models))}"), models)


class Obstacles:
    def __init__(
        self,
        moment: Moment,
        inventory: Inventory,
        ledger: Ledger,
        queue: Queue,
        disposables: Disposables,
        spills: Spills,
    ) -> None:
        self._moment = moment
        self._inventory = inventory
        self._ledger = ledger
        self._queue = queue
        self._disposables = disposables
        self._spills = spills

    def devices(self, key: ModelKey, shape: str) -> list[str]:
        """A model that is on the CPU now, or ran there, may land on any of its server's devices."""
        inventory = self._inventory
        devices = dict.fromkeys((*self._ledger.devices, *(it.device for it in self._queue.room_requests)))
        resident = inventory.resident(key)
        if self._spills.get(key) or (resident and resident.vram_mib == 0):
            return [device for device in devices if inventory.serves_on(key.server, device)]
        load = Load(key.model, shape)
        return [device for device in devices if inventory.would_use(key.server, load, device)]

    def neighbours(self, key: ModelKey, debt: Debt) -> list[ModelKey]:
        """Return the other models on the cards where this one would go."""
        inventory = self._inventory
        cards = [it for it in self.devices(key, debt.shape) if not inventory.is_plain_host(it)]
        return [it for it in inventory.residents() if it != key and any(inventory.is_on(it, card) for card in cards)]

    def need_mib(self, key: ModelKey, debt: Debt) -> int | None:
        if debt.can_spill:
            return debt.mib and debt.mib + self._inventory.unlisted_mib(key)
        return self._inventory.measured_mib(key) or debt.mib

    def for_now(self, key: ModelKey, debt: Debt, devices: Sequence[str]) -> Wait | None:
        """Return what holds up even a restore that a request waits for."""
        server = self._inventory.servers.get(key.server)
        if server is None or not (server.reachable or server.rules.startable):
            return Wait(Reason.SERVER, f"{key.server} to answer")
        if holder := next(filter(None, map(self._ledger.holder, devices)), None):
            return holder
        if self._inventory.is_unread:
            return DRIVER
        if debt.phase is Phase.OWED or (self._inventory.resident(key) and not self._queue.is_idle(key)):
            return Wait(Reason.ANSWER, "the model to be idle")
        if debt.trouble and self._moment.now < debt.trouble.retry_at:
            return Wait(Reason.RETRY, f"another attempt. The last one failed: {debt.trouble.error.rstrip('.')}")
        return None

    def leftover(self, key: ModelKey, debt: Debt) -> Wait | None:
        is_reload = self._spills.is_worth_a_reload(key)
        if self._inventory.resident(key) and not is_reload:
            return None  # only its settings are to be put back
        load = Load(key.model, RELOAD if is_reload else debt.shape)
        # One that fit partly will take all that it can get.
        need = self._inventory.size_mib(key) if debt.fit_partly else self.need_mib(key, debt)
        return self._ledger.restore_obstacle(key.server, load, need, fit_partly=debt.fit_partly)

    def room(self, key: ModelKey, debt: Debt, devices: Sequence[str]) -> Room:
        inventory = self._inventory
        if inventory.resident(key):
            return Room()
        free = {card: mib for card, mib in inventory.free_by_card().items() if card in devices}
        has_grown = debt.lows.growth_mib(free) > CONTEXT_MIB
        has_rivals = debt.rivals and self._moment.now < debt.rivals_until
        if has_rivals and all(map(inventory.resident, debt.rivals)) and not has_grown:
            return _beside(sorted(debt.rivals))

        later = [it for it in inventory.residents() if it not in debt.beside or it in self._disposables]
        newcomers = [it for it in later if any(inventory.is_on(it, device) for device in devices)]
        server = inventory.servers[key.server]
        is_full = server.capacity is not None and len(server.residents) >= server.capacity
        if is_full and (own := [it for it in later if it.server == key.server]):
            return _beside(own)

        need = self.need_mib(key, debt)
        lacking = None if need is None else self._ledger.lacking_mib(key, need, on_cpu=debt.cpu_only)
        if lacking == 0:
            return Room()
        if any(inventory.reading(it).free_mib is None and not inventory.is_lost(it) for it in devices):
            return Room(DRIVER)
        return self._without_sure_room(key, debt, newcomers, lacking)

    def _without_sure_room(self, key: ModelKey, debt: Debt, newcomers: list[ModelKey], lacking: int | None) -> Room:
        inventory = self._inventory
        if lacking is None or self._ledger.might_fit(key, self.need_mib(key, debt) or 0):
            idle_s = 0 if lacking is None else IDLE_MODEL_S
            newcomers = [it for it in newcomers if self._disposables.may_go(it) or not self._queue.is_idle(it, idle_s)]
            lacking = 0
        if newcomers:
            return _beside(newcomers)
        if lacking > CONTEXT_MIB and not debt.can_spill and inventory.measured_mib(key) and inventory.cards:
            return Room(Wait(Reason.ROOM, f"{lacking} MiB more room"))
        return Room()
