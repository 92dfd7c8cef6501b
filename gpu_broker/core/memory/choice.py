"""Which models to evict when only some of a device is needed."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations

from ..facts import ModelKey

EXACT_UP_TO = 10  # models; beyond this the subsets are too many to try


def cheapest_eviction(sizes_mib: Mapping[ModelKey, int | None], shortfall_mib: int) -> list[ModelKey]:
    """Return the models whose eviction covers the shortfall with the least to reload, or all if none do.

    A model of unknown size counts as too large: it goes only when the others cannot make the room, and goes alone.
    """
    if shortfall_mib <= 0:
        return []
    known = {key: mib for key, mib in sizes_mib.items() if mib is not None}
    if sum(known.values()) < shortfall_mib:
        return [key for key in sizes_mib if key not in known][:1] or list(known)
    if len(known) <= EXACT_UP_TO:
        subsets = (subset for count in range(len(known)) for subset in combinations(known, count + 1))
        totals = ((sum(known[key] for key in subset), subset) for subset in subsets)
        return list(min((pair for pair in totals if pair[0] >= shortfall_mib), key=lambda pair: pair[0])[1])
    chosen = []
    spare = sum(known.values()) - shortfall_mib
    for key in sorted(known, key=known.__getitem__, reverse=True):
        if known[key] <= spare:
            spare -= known[key]
        else:
            chosen.append(key)
    return chosen
