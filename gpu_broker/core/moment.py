"""All that the owners share: the time of the event in hand, the rules in force, and the effects so far."""

from __future__ import annotations

import math

from .effects import Effect, Notice
from .facts import Rules

NEVER = -math.inf


class Moment:
    def __init__(self, now: float, rules: Rules) -> None:
        self.now = now
        self.rules = rules
        self._effects: list[Effect] = []

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def notice(self, kind: str, text: str, *, warning: bool = False) -> None:
        self._effects.append(Notice(kind, text, warning))

    def take_effects(self) -> list[Effect]:
        effects = self._effects
        self._effects = []
        return effects
