"""What is owed: at risk > owed > waiting > loading > paid. A debt is written down before whatever may cause it starts.

A model is at risk while its server loads a disposable model or restores another, and is owed if that pushes it out.
A server may keep fewer models than would fit. So a model that is pushed out by one which had itself been pushed out
tries only once more beside the same models, half a minute later, unless the room has grown.

A debt ends when it is paid, when the user unloads the model, or when the server says that it has no such model.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..events import EvictEnded
from ..facts import ModelKey, Recipe, Resident
from ..memory.inventory import Inventory
from ..memory.moves import Moves
from ..moment import Moment
from .disposables import Disposables
from .spills import Lows, Spill, Spills

RETRY_S = (1, 300)  # the least and the most; between them, half as long as the trouble has lasted
WARN_AFTER_S = 15
SECOND_TRY_S = 30
SAVED = ("recipe", "shape", "mib", "cpu_only", "beside", "can_spill", "fit_partly", "by_request")


class Phase(Enum):
    AT_RISK = "at_risk"
    OWED = "owed"  # it is still being evicted
    WAITING = "waiting"
    LOADING = "loading"
    PAID = "paid"  # until a list shows it, only this describes it


CERTAIN = (Phase.OWED, Phase.WAITING, Phase.LOADING)


@dataclass
class Trouble:
    since: float
    error: str = ""
    retry_at: float = 0
    was_warned_of: bool = False


@dataclass(kw_only=True)
class Debt:
    recipe: Recipe
    shape: str
    mib: int | None  # what it had on the GPU
    cpu_only: bool
    can_spill: bool
    fit_partly: bool
    by_request: bool
    beside: frozenset[ModelKey]  # what it shared its devices with
    phase: Phase = Phase.WAITING
    pushers: tuple[ModelKey, ...] = ()  # the restores in a row that have each pushed the next model out
    rivals: frozenset[ModelKey] = frozenset()  # its server has been seen not to keep it beside all of these
    rivals_until: float = math.inf
    lows: Lows = field(default_factory=Lows)  # since then
    trouble: Trouble | None = None


class Debts:
    def __init__(
        self, moment: Moment, inventory: Inventory, moves: Moves, disposables: Disposables, spills: Spills
    ) -> None:
        self._moment = moment
        self._inventory = inventory
        self._moves = moves
        self._disposables = disposables
        self._spills = spills
        self._debts: dict[ModelKey, Debt] = {}

    def all(self) -> dict[ModelKey, Debt]:
        """Return what is owed for certain, the oldest first."""
        return {key: debt for key, debt in self._debts.items() if debt.phase in CERTAIN}

    def get(self, key: ModelKey) -> Debt | None:
        debt = self._debts.get(key)
        return debt if debt and debt.phase in CERTAIN else None

    def owe(self, key: ModelKey, phase: Phase) -> Debt:
        """Write a resident model down. An older debt stands, unless the user has since given the model a lifetime."""
        debt = self.get(key)
        resident = self._inventory.residents()[key]
        if debt is None:
            self._debts.pop(key, None)
            debt = self._debts[key] = self._describe(key, resident)
        elif debt.by_request and not resident.by_request:
            debt.recipe = resident.recipe
            debt.shape = resident.shape
            debt.by_request = False
        debt.phase = phase
        return debt

    def _describe(self, key: ModelKey, resident: Resident) -> Debt:
        mib = resident.vram_mib or self._inventory.size_mib(key)
        fit_partly = resident.spilled
        spill = self._spills.get(key) if resident.off_gpu else None
        if spill:
            mib = spill.mib or resident.size_mib
            fit_partly = spill.fit_partly
        return Debt(
            recipe=resident.recipe,
            shape=resident.shape,
            mib=mib,
            cpu_only=resident.vram_mib == 0 and not spill,
            can_spill=resident.vram_mib is not None,
            fit_partly=fit_partly,
            by_request=resident.by_request,
            beside=self._disposables.users_models(),
        )

    def protect_from(self, coming: ModelKey) -> None:
        """Put at risk what this model's load may push out."""
        restored = self.get(coming)
        users = self._disposables.users_models()
        neighbours = frozenset(key for key in users if key.server == coming.server and key != coming)
        for key, debt in self._debts.items():
            if debt.phase is Phase.PAID and key.server == coming.server and key != coming:
                debt.phase = Phase.AT_RISK
        for key in sorted(neighbours.difference(self._debts, self._moves.leaving)):
            debt = self.owe(key, Phase.AT_RISK)
            debt.beside -= {coming}
            if restored is None or restored.phase is not Phase.LOADING:
                continue
            debt.pushers = (*restored.pushers, coming)
            if len(debt.pushers) == 2 or key in debt.pushers[2:]:
                debt.rivals = neighbours - {key} | {coming}
                debt.rivals_until = self._moment.now + SECOND_TRY_S if len(debt.pushers) == 2 else math.inf
            elif key not in restored.beside:  # the user asked for it later, so it may push back
                debt.beside |= {coming}

    def listed(self, server: str) -> None:
        """Go by a fresh list: what was at risk is owed if it was pushed out, and safe once nothing loads."""
        for key, debt in list(self._debts.items()):
            if key.server != server or debt.phase in CERTAIN or key in self._moves.leaving:
                continue
            if debt.phase is Phase.PAID:
                del self._debts[key]
            elif self._was_pushed_out(key, debt):
                debt.phase = Phase.WAITING
                for other in self._debts.values():
                    other.beside -= {key}  # they have proved not to fit together
            elif not self._moves.is_loading(server):
                del self._debts[key]

    def _was_pushed_out(self, key: ModelKey, debt: Debt) -> bool:
        """A request may have brought it back between two lists, with less of the GPU or without its pin."""
        resident = self._inventory.resident(key)
        if resident is None or resident.shape != debt.shape:
            return resident is None
        has_shrunk = resident.off_gpu and not (debt.cpu_only or self._spills.get(key))
        has_shrunk = has_shrunk and (resident.vram_mib or 0) < (debt.mib or 0)
        return has_shrunk or resident.by_request > debt.by_request

    def evict_ended(self, event: EvictEnded) -> None:
        debt = self._debts.get(event.key)
        if debt and debt.phase not in CERTAIN:
            del self._debts[event.key]
        elif debt:
            debt.recipe = {**debt.recipe, **event.recipe}
            debt.phase = Phase.WAITING if debt.phase is Phase.OWED else debt.phase

    def begin_paying(self, key: ModelKey) -> None:
        if self._inventory.resident(key):
            self.owe(key, Phase.LOADING)
        self._debts[key].phase = Phase.LOADING

    def cancel(self, key: ModelKey) -> None:
        self._debts.pop(key, None)

    def settle(self, key: ModelKey) -> None:
        debt = self._debts[key]
        debt.phase = Phase.PAID
        for other in filter(None, map(self.get, debt.beside)):
            other.beside |= {key}
        if debt.can_spill and debt.mib and not debt.cpu_only:
            self._spills.watch(key, Spill(debt.shape, debt.mib, debt.fit_partly))
        self._moment.notice("restored", f"{key} is back.")

    def not_paid(self, key: ModelKey, error: str) -> None:
        """Keep a debt whose restore was abandoned or has failed."""
        debt = self._debts[key]
        now = self._moment.now
        debt.phase = Phase.WAITING
        if not error:
            return
        is_first = debt.trouble is None
        trouble = debt.trouble = debt.trouble or Trouble(now)
        trouble.error = error
        trouble.retry_at = now + min(max(RETRY_S[0], (now - trouble.since) / 2), RETRY_S[1])
        is_lasting = now - trouble.since >= WARN_AFTER_S
        if is_first or (is_lasting and not trouble.was_warned_of):
            text = f"{key} is not back yet and will be tried again: {error}"
            self._moment.notice("restore_delayed", text, warning=is_lasting)
            trouble.was_warned_of = is_lasting

    def dump(self) -> list[dict[str, Any]]:
        return [
            {"key": key, "at_risk": it.phase is Phase.AT_RISK} | {name: getattr(it, name) for name in SAVED}
            for key, it in self._debts.items()
            if it.phase is not Phase.PAID
        ]

    def load(self, saved: Iterable[Mapping[str, Any]]) -> None:
        for entry in saved:
            phase = Phase.AT_RISK if entry["at_risk"] else Phase.WAITING
            self._debts[entry["key"]] = Debt(phase=phase, **{name: entry[name] for name in SAVED})
