"""Models that have less of the GPU than they should: lent to the CPU > untried > reloaded, until they are whole.

A server never moves such a model back by itself. It is reloaded when it would fit, or when it would gain much and
either has its cards to itself or could never be whole. If that was in vain, the room must grow before the next try.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..facts import CONTEXT_MIB, ModelKey
from ..memory.inventory import Inventory
from ..memory.ledger import Ledger

WORTH_A_RELOAD_MIB = 2048  # more than a server leaves free beside a model that it spills
SAVED = ("shape", "mib", "fit_partly")


@dataclass
class Lows:
    """The least that has been free on each card since something failed for want of room."""

    _free_mib: dict[str, int] = field(default_factory=dict)

    def note(self, free_mib: Mapping[str, int]) -> None:
        self._free_mib |= {card: min(mib, self._free_mib.get(card, mib)) for card, mib in free_mib.items()}

    def growth_mib(self, free_mib: Mapping[str, int]) -> int:
        return sum(max(0, mib - self._free_mib.get(card, 0)) for card, mib in free_mib.items())


class State(Enum):
    LENT = "lent"  # the broker sent it to the CPU, to answer during a lease
    UNTRIED = "untried"
    RELOADED = "reloaded"


@dataclass
class Spill:
    shape: str | None = None  # None: whichever it has
    mib: int | None = None  # what it had on the GPU; None: it should be there whole
    fit_partly: bool = False
    state: State = State.UNTRIED
    lows: Lows = field(default_factory=Lows)


class Spills:
    def __init__(self, inventory: Inventory, ledger: Ledger) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._spills: dict[ModelKey, Spill] = {}

    def all(self) -> list[ModelKey]:
        return list(self._spills)

    def owed(self) -> list[ModelKey]:
        """Return those that a lease kept off the GPU, and that have not had their reload."""
        return [key for key, it in self._spills.items() if it.mib is None and it.state is not State.RELOADED]

    def get(self, key: ModelKey) -> Spill | None:
        return self._spills.get(key)

    def watch(self, key: ModelKey, spill: Spill) -> None:
        """Check by the next list that the model has what it should. What is known of it already stands."""
        self._spills.setdefault(key, spill)

    def lend(self, key: ModelKey) -> None:
        self._spills[key] = Spill(state=State.LENT)

    def is_lent(self, key: ModelKey) -> bool:
        return key in self._spills and self._spills[key].state is State.LENT

    def forget(self, key: ModelKey) -> None:
        self._spills.pop(key, None)

    def reloading(self, key: ModelKey) -> None:
        spill = self._spills[key]
        spill.state = State.RELOADED
        spill.lows = Lows(self._free_mib(key))

    def review(self) -> None:
        inventory = self._inventory
        for key, spill in list(self._spills.items()):
            if spill.state is State.RELOADED:
                spill.lows.note(self._free_mib(key))
            server = inventory.servers.get(key.server)
            is_listed = server and not server.problem and inventory.is_fresh([key.server])
            if is_listed and key not in self._ledger.moves.arrivals and not self._missing_mib(key):
                del self._spills[key]

    def _free_mib(self, key: ModelKey) -> dict[str, int]:
        cards = self._inventory.last_shares(key) or self._inventory.cards_of(key.server)
        return {card: mib for card, mib in self._inventory.free_by_card().items() if card in cards}

    def _missing_mib(self, key: ModelKey) -> int:
        spill = self._spills[key]
        resident = self._inventory.resident(key)
        if not (resident and resident.off_gpu and spill.shape in (None, resident.shape)):
            return 0
        margin = CONTEXT_MIB if spill.fit_partly else 0
        return max(0, (spill.mib or resident.size_mib or 0) - margin - (resident.vram_mib or 0))

    def need_mib(self, key: ModelKey) -> int:
        mib = self._spills[key].mib
        return mib + self._inventory.unlisted_mib(key) if mib else self._inventory.size_mib(key) or 0

    def neighbours(self, key: ModelKey) -> dict[ModelKey, int | None]:
        inventory = self._inventory
        cards = self._free_mib(key)
        return {it: mib for card in cards for it, mib in inventory.models_on(card).items() if it != key}

    def is_worth_a_reload(self, key: ModelKey) -> bool:
        if key not in self._spills or not (missing_mib := self._missing_mib(key)):
            return False
        spill = self._spills[key]
        free_mib = self._free_mib(key)
        need_mib = self.need_mib(key)
        if not free_mib:  # where no figure is to come, it is tried once
            is_unreadable = all(map(self._inventory.is_lost, self._inventory.cards_of(key.server)))
            return is_unreadable and spill.state is not State.RELOADED
        growth_mib = spill.lows.growth_mib(free_mib)
        if not self._ledger.lacking_mib(key, need_mib) or self._ledger.might_fit(key, need_mib):
            return spill.state is not State.RELOADED or growth_mib >= min(missing_mib, CONTEXT_MIB)
        is_oversized = need_mib + CONTEXT_MIB > sum(self._inventory.reading(card).total_mib or 0 for card in free_mib)
        return growth_mib >= WORTH_A_RELOAD_MIB and (is_oversized or not self.neighbours(key))

    def dump(self) -> list[dict[str, Any]]:
        return [{"key": key} | {name: getattr(it, name) for name in SAVED} for key, it in self._spills.items()]

    def load(self, saved: Iterable[Mapping[str, Any]]) -> None:
        self._spills = {entry["key"]: Spill(**{name: entry[name] for name in SAVED}) for entry in saved}
