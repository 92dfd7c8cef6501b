"""Models on their way onto a device or off it, and what the memory that they move shows of their size and place.

A driver frees a model's memory a second or so after its server has dropped it from the list. It counts as back when
about as much as expected is, or three quarters of what was listed once the stragglers have had their time.

A model is sized and placed when it moves alone, on cards where no holder has memory. A load takes long enough for
another program to come, so it sizes only a model that has no size yet.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..effects import Evict
from ..facts import CONTEXT_MIB, HOST, MOSTLY, NOISE_MIB, SETTLE_S, Load, ModelKey
from ..moment import Moment
from .inventory import Footprint, Inventory, ListChange

STRAGGLER_S = 2.0  # for the last of several models, or for one whose memory others' has drowned out


@dataclass(eq=False, kw_only=True)
class _Move:
    free_before: Mapping[str, int]
    unsteady: set[str]  # the cards whose figures may have had a holder's memory mixed in since
    is_alone: bool  # no other model has moved meanwhile


@dataclass(eq=False, kw_only=True)
class Arrival(_Move):
    """A load that the broker let through and has not seen finish."""

    load: Load
    mib: int | None


@dataclass(eq=False, kw_only=True)
class Departure(_Move):
    """Models that leave together, and the memory that should come back from them."""

    models: dict[ModelKey, Footprint]
    cards: frozenset[str]  # where they may be
    earlier_mib: int  # still to come back from earlier departures
    is_sure_to_show: bool  # if not, its memory may have gone to the next model, or have counted as free all along
    dropped_by: str | None = None  # their server, if it was not asked to
    gone_at: float | None = None
    gone_epoch: int = 0
    gained_mib: int = 0
    is_back: bool = False
    is_overdue: bool = False

    @property
    def missing_mib(self) -> int:
        return max(0, sum(it.mib for it in self.models.values() if it.is_sized) - self.gained_mib)

    @property
    def last_part_mib(self) -> int:
        """What is about to follow most of a single model's memory."""
        is_mostly_back = self.gained_mib >= MOSTLY * (self.gained_mib + self.missing_mib)
        return self.missing_mib if self.is_back and self.is_alone and is_mostly_back and len(self.models) == 1 else 0

    def looks_complete(self, gained_before: int) -> bool:
        models = list(self.models.values())
        expected = sum(it.mib for it in models)
        is_steady = not self.unsteady & self.cards
        if not all(it.is_sized for it in models):
            return len(models) == 1 and is_steady and self.gained_mib == gained_before >= expected / 2
        if self.gained_mib > expected / MOSTLY + CONTEXT_MIB:
            return False
        if len(models) == 1:
            return self.gained_mib >= MOSTLY * expected
        return self.missing_mib < min(it.mib for it in models) / 2 and is_steady


def _least_mib(models: Mapping[ModelKey, Footprint]) -> float:
    """Return the least that can pass for these models' memory."""
    return sum(
        max(NOISE_MIB, it.mib / 4) if it.listed_mib is None else MOSTLY * it.listed_mib for it in models.values()
    )


class Moves:
    def __init__(self, moment: Moment, inventory: Inventory, unsteady: Callable[[], set[str]]) -> None:
        self._moment = moment
        self._inventory = inventory
        self._unsteady = unsteady
        self._arrivals: dict[ModelKey, Arrival] = {}
        self._landed: list[tuple[ModelKey, Arrival, int]] = []  # to be placed by a reading of this epoch
        self._leaving: set[ModelKey] = set()
        self._departures: list[Departure] = []

    @property
    def leaving(self) -> list[ModelKey]:
        return sorted(self._leaving)

    @property
    def is_evicting(self) -> bool:
        return bool(self._leaving or self._departures)

    @property
    def arrivals(self) -> Mapping[ModelKey, Arrival]:
        return self._arrivals

    def is_loading(self, server: str) -> bool:
        return any(key.server == server for key in self._arrivals)

    def arriving_on(self, device: str) -> dict[ModelKey, int | None]:
        arrivals = self._arrivals.items()
        return {key: it.mib for key, it in arrivals if self._inventory.would_use(key.server, it.load, device)}

    def awaited_on(self, device: str) -> list[Departure]:
        return [departure for departure in self._departures if device in departure.cards]

    def expect(self, server: str, load: Load, mib: int | None) -> None:
        key = ModelKey(server, load.model)
        self._arrivals.pop(key, None)
        self._arrivals[key] = Arrival(
            load=load,
            mib=mib,
            free_before=self._inventory.free_by_card(),
            unsteady=self._unsteady(),
            is_alone=not self._disturb(),
        )

    def _moving(self) -> list[_Move]:
        return [*self._arrivals.values(), *self._departures, *(arrival for _, arrival, _ in self._landed)]

    def _disturb(self) -> bool:
        """Note that one more model moves, and return whether others were moving."""
        moving = self._moving()
        for move in moving:
            move.is_alone = False
        return bool(moving)

    def close_arrivals(
        self, server: str, in_use: Callable[[ModelKey], bool], restoring: Sequence[ModelKey]
    ) -> list[ModelKey]:
        """Go by a fresh list: forget the loads that ended, well or not, and return those that landed."""
        landed = []
        for key, arrival in list(self._arrivals.items()):
            if key.server != server or key in restoring:
                continue
            if not self._inventory.would_load(server, arrival.load):
                landed.append(key)
                self._landed.append((key, self._arrivals.pop(key), self._inventory.doubt()))
            elif not in_use(key):
                del self._arrivals[key]
                self._inventory.doubt()
        return landed

    def _depart(self, models: dict[ModelKey, Footprint], free_before: Mapping[str, int]) -> Departure:
        cards = frozenset(card for it in models.values() for card in it.cards if card in free_before)
        departure = Departure(
            models=models,
            cards=cards,
            free_before=free_before,
            earlier_mib=sum(it.missing_mib for it in self._departures if it.cards & cards),
            is_sure_to_show=HOST not in cards,
            unsteady=self._unsteady(),
            is_alone=not self._disturb(),
        )
        if cards:
            self._departures.append(departure)
        return departure

    def evict(self, keys: Sequence[ModelKey]) -> Departure:
        inventory = self._inventory
        figures = filter(None, (inventory.last_figure(card, SETTLE_S) for card in inventory.cards))
        free_before = {figure.id: figure.free_mib or 0 for figure in figures}
        self._leaving.update(keys)
        for key in keys:
            inventory.keep_only_card(key)
            self._moment.emit(Evict(key))
        return self._depart({key: inventory.footprint(key) for key in keys}, free_before)

    def listed(self, server: str, change: ListChange) -> None:
        """Note the models that came or went without the broker's doing."""
        if any(key not in self._arrivals for key in change.came):
            self._disturb()
        if dropped := {key: it for key, it in change.went.items() if key not in self._leaving}:
            departure = self._depart(dropped, change.free_before)
            departure.dropped_by = server
            departure.is_alone = False
            departure.is_sure_to_show &= not (change.came or self.is_loading(server))
            departure.gone_at = self._moment.now
            departure.gone_epoch = self._inventory.doubt()

    def evict_ended(self, key: ModelKey, *, gone: bool) -> None:
        self._leaving.discard(key)
        epoch = self._inventory.doubt([key.server])
        for departure in [it for it in self._departures if key in it.models and it.gone_at is None]:
            if not gone:
                del departure.models[key]
            if not departure.models:
                self._departures.remove(departure)
            elif self._leaving.isdisjoint(departure.models):
                departure.gone_at = self._moment.now
                departure.gone_epoch = epoch

    def measured(self) -> None:
        inventory = self._inventory
        for move in self._moving():
            move.unsteady |= self._unsteady()
        for departure in list(self._departures):
            if departure.gone_at is not None and inventory.is_measured(departure.gone_epoch):
                self._judge(departure, self._moment.now - departure.gone_at)
        for key, arrival, epoch in self._landed:
            if inventory.is_measured(epoch) and inventory.resident(key):
                taken = {card: -mib for card, mib in self._gains(arrival).items()}
                self._learn(arrival, {key: inventory.footprint(key)}, taken)
        self._landed = [entry for entry in self._landed if not inventory.is_measured(entry[2])]

    def _gains(self, move: _Move) -> dict[str, int]:
        free = self._inventory.free_by_card()
        return {card: free[card] - before for card, before in move.free_before.items() if card in free}

    def _judge(self, departure: Departure, waited_s: float) -> None:
        gains = self._gains(departure)
        gained_before = departure.gained_mib
        gained = sum(max(0, gains.get(card, 0)) for card in departure.cards)
        departure.gained_mib = max(0, gained - departure.earlier_mib)
        is_enough = departure.gained_mib >= _least_mib(departure.models)
        departure.is_back = is_enough and (waited_s >= STRAGGLER_S or departure.looks_complete(gained_before))
        if not departure.is_back and waited_s < (SETTLE_S if departure.is_sure_to_show else STRAGGLER_S):
            return
        self._departures.remove(departure)
        self._inventory.doubt()  # the readings so far had some of its memory in them
        if departure.is_sure_to_show and not (departure.is_back or departure.dropped_by):
            departure.is_overdue = departure.cards <= gains.keys()
            for key in departure.models:
                self._inventory.forget_place(key)
        self._learn(departure, departure.models, gains)

    def _learn(self, move: _Move, models: Mapping[ModelKey, Footprint], moved_mib: Mapping[str, int]) -> None:
        """Size and place models by the memory that moved on each card with them."""
        expected = sum(it.mib for it in models.values())
        possible = {card for key in models for card in self._inventory.cards_of(key.server)}
        moved = {
            card: mib for card, mib in moved_mib.items() if card in possible and mib >= max(NOISE_MIB, expected // 20)
        }
        total = sum(moved.values())
        is_clear = move.is_alone and possible <= moved_mib.keys() and not move.unsteady & moved.keys()
        is_on_gpu = all(it.listed_mib != 0 for it in models.values())
        if not (is_clear and is_on_gpu and moved and total >= _least_mib(models)):
            return
        if len(moved) > 1 and (len(models) > 1 or 0 < expected < MOSTLY * total):
            return
        is_only_placed = isinstance(move, Arrival) and all(it.is_sized for it in models.values())
        for key, mib in _share_out(expected if is_only_placed else total, models).items():
            shares = {card: on_card * mib // total for card, on_card in moved.items()}
            self._inventory.learn(key, shares, unlisted_mib=max(0, mib - (models[key].listed_mib or 0)))


def _share_out(total_mib: int, models: Mapping[ModelKey, Footprint]) -> dict[ModelKey, int]:
    """Models of a known size keep it if the others can account for the rest. What is left goes by expected size."""
    sized = {key: it.mib for key, it in models.items() if it.is_sized}
    if len(sized) == len(models) or sum(sized.values()) >= total_mib:
        sized = {}
    weights = {key: it.mib or NOISE_MIB for key, it in models.items() if key not in sized}
    rest = total_mib - sum(sized.values())
    return sized | {key: rest * weight // sum(weights.values()) for key, weight in weights.items()}
