"""How much of a card is one holder's, from its grant until its memory has gone.

Where the driver names processes, it says. Elsewhere each lease has one baseline: what others held at the grant. The
holder has whatever is above that and is no model's. The baseline never rises, nor does a holder after its lease.
A model that comes later counts for the most that it may hold, so that its memory is never blamed on the holder.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..facts import CONTEXT_MIB, HOST, MOSTLY, ModelKey

DESKTOP_MIB = 2048
LAST_PART_S = 0.5  # for the rest of a holder's memory to follow most of it


class Status(Enum):
    HOLDING = "holding"
    RETURNING = "returning"  # given up a moment ago
    STAYING = "staying"  # given up, and still there
    EXPIRED = "expired"  # its holder stopped renewing, and may be using it
    CLOSED = "closed"


class Bounds(NamedTuple):
    """What a model may hold on the card. They differ where its size or its place is not known."""

    least_mib: int
    most_mib: int


Listed = tuple[ModelKey, int | None]  # with what its server lists for it, which a reload changes


class Baseline:
    """What others held at the grant, and what is put down to each model."""

    def __init__(self, others_mib: int | None = None, found: Iterable[ModelKey] = (), doubt_mib: int = 0) -> None:
        self.others_mib = others_mib  # None until the card has been read
        self.found = frozenset(found)  # there at the grant: what they hold over their least passes for others'
        self._highest_mib = (others_mib or 0) + doubt_mib
        self._parts: dict[Listed, Bounds] = {}  # what is put down to each, and the most that it may hold

    def found_late(self, models: Mapping[Listed, Bounds]) -> None:
        """Note models that were there at the grant, unlisted, and so have passed for others' memory."""
        self.found |= {key for key, _ in models}
        self._parts |= models
        if self.others_mib:
            self.others_mib = max(0, self.others_mib - sum(it.least_mib for it in models.values()))

    def above(self, used_mib: int, models: Mapping[Listed, Bounds], own_mib: int) -> int:
        """Return what is neither the models' nor others'. The holder had `own_mib` when last counted."""
        before = self._parts
        others = self.others_mib
        if others is None:
            self.found = frozenset(key for key, _ in models)
            others = used_mib - own_mib - sum(it.least_mib for it in models.values())
        went = [part for model, part in before.items() if model not in models and model[0] in self.found]
        self.found -= {model[0] for model in before if model not in models}
        self.found &= {key for key, _ in models}

        parts = {}
        for model, bounds in models.items():
            is_found = model[0] in self.found
            if model in before:
                parts[model] = _clamp(before[model].least_mib, *bounds)
                others -= parts[model] - before[model].least_mib if is_found else 0
            else:
                parts[model] = bounds.least_mib if is_found else bounds.most_mib
        fall = own_mib + others + sum(parts.values()) - used_mib
        others -= _clamp(fall, 0, sum(most - least for least, most in went))
        for model in models:  # a newcomer's doubt is at the holder's cost, and not at others'
            if model not in before:
                parts[model] -= _clamp(
                    others + sum(parts.values()) - used_mib, 0, parts[model] - models[model].least_mib
                )

        self._parts = {model: Bounds(parts[model], it.most_mib) for model, it in models.items()}
        unlisted = max(0, used_mib - sum(parts.values()))
        self.others_mib = _clamp(others, 0, unlisted)
        self._highest_mib = max(self._highest_mib, self.others_mib)
        return unlisted - self.others_mib

    @property
    def doubt_mib(self) -> int:
        """How much of what is above may be the desktop's after all, since a guess may have lowered the baseline."""
        return min(DESKTOP_MIB, self._highest_mib - (self.others_mib or 0))


def _clamp(mib: int, least: int, most: int) -> int:
    return max(least, min(most, mib))


@dataclass(eq=False, kw_only=True)
class Account:
    """The memory of a holder, or of one whose lease has ended."""

    device: str
    name: str
    lease_id: str
    status: Status = Status.HOLDING
    process: str | None = None
    need_mib: int | None = None
    budget_mib: int | None = None  # what models may hold beside the holder; None: nothing more may load
    mib: int = 0
    peak_mib: int = 0
    baseline: Baseline = field(default_factory=Baseline)
    unlisted_servers: frozenset[str] = frozenset()  # those that have given no list since before the grant
    owner_is_gone: bool = False
    returns_by: float = math.inf
    ended_epoch: int = 0
    is_counted: bool = True  # False from the lease's end until the next count

    @property
    def is_mostly_back(self) -> bool:
        return self.mib <= (1 - MOSTLY) * self.peak_mib

    def count(self, used_mib: int, models: Mapping[Listed, Bounds], named_mib: int | None) -> None:
        """Take in the card's figure, and the driver's for the holder's process if it gives one."""
        if named_mib is not None:
            self.baseline = Baseline()
        above = self.baseline.above(used_mib, models, self.mib if named_mib is None else named_mib)
        may_rise = self.status is Status.HOLDING or not self.is_counted
        if named_mib is not None:
            self.mib = named_mib
        else:
            self.mib = above if may_rise else min(above, self.mib)
        self.peak_mib = max(self.peak_mib, self.mib)
        self.is_counted = True

    def review(self, now: float, *, is_seen_running: bool) -> None:
        """Move an ended account on, by what is left of it and by the time."""
        is_over = self.is_counted and self.is_mostly_back
        is_expired = self.status is Status.EXPIRED
        is_dead = self.owner_is_gone or (is_expired and not is_seen_running)
        is_late = self.status is Status.RETURNING and now >= self.returns_by
        is_context = self.is_counted and self.mib <= max(CONTEXT_MIB, self.baseline.doubt_mib)
        is_ordinary_ram = is_over and self.device == HOST  # a process needs some there for other things than weights
        if is_context or is_ordinary_ram or (is_dead and (is_over or is_late)):
            self.status = Status.CLOSED
        elif is_late or (is_expired and (is_over or self._gave_back_its_need())):
            self.status = Status.STAYING
        elif is_over:
            self.returns_by = min(self.returns_by, now + LAST_PART_S)

    def _gave_back_its_need(self) -> bool:
        return bool(self.is_counted and self.need_mib and self.peak_mib - self.mib >= MOSTLY * self.need_mib)
