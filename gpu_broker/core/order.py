"""Who goes next: the preferred party, then the higher priority, then the earlier arrival.

Waiting raises a priority by one every 30 s, up to that of a chat.
"""

from __future__ import annotations

from .facts import INTERACTIVE
from .state import State, Waiter

AGEING_S = 30

Rank = tuple[bool, int]


def declared_rank(state: State, party: str, priority: int) -> Rank:
    return party == state.preferred, priority


def rank(state: State, waiter: Waiter) -> Rank:
    priority = waiter.priority
    if priority < INTERACTIVE:
        priority = min(INTERACTIVE, priority + int((state.now - waiter.arrived) // AGEING_S))
    return declared_rank(state, waiter.party, priority)


def place(state: State, waiter: Waiter) -> tuple[bool, int, int]:
    """Return a sort key that puts the next waiter first."""
    preferred, priority = rank(state, waiter)
    return not preferred, -priority, waiter.serial
