"""Where a model fits: on one card if it can, else split by free memory, always leaving each card below 90 percent."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...core.facts import Reading

FULL = 0.9
BITS_PER_WEIGHT = {
    "F16": 16.0,
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.7,
    "Q4_K_M": 4.9,
    "IQ4_XS": 4.4,
    "Q3_K_M": 4.0,
    "IQ3_XS": 3.5,
    "Q2_K": 3.2,
}


def room_mib(card: Reading) -> int:
    """Return the most that can be added to the card with it still below 90 percent."""
    if card.total_mib is None or card.free_mib is None:
        return 0
    return max(0, math.ceil(FULL * card.total_mib) - 1 - (card.total_mib - card.free_mib))


def place(need_mib: int, cards: Sequence[Reading]) -> dict[str, int]:
    """Return the MiB for each card used, the roomiest first, or nothing if the model does not fit."""
    rooms: dict[str, int] = {}
    for card in sorted(cards, key=lambda card: (-room_mib(card), card.id)):
        rooms[card.id] = room_mib(card)
        total = sum(rooms.values())
        if total >= need_mib:
            shares = {device: need_mib * room // total for device, room in rooms.items()}
            for device in list(shares)[: need_mib - sum(shares.values())]:
                shares[device] += 1
            return shares
    return {}


def bits_of(quantization: str) -> float | None:
    """Return about how many bits a weight takes, going by the nearest known name."""
    name = quantization.upper().replace("BF16", "F16")
    like = (
        bits for known, bits in BITS_PER_WEIGHT.items() if known.removeprefix("I")[:2] == name.removeprefix("I")[:2]
    )
    return BITS_PER_WEIGHT.get(name) or next(like, None)


def smaller_quantizations(weights_mib: int, bits: float) -> Mapping[str, int]:
    """Return the estimated weights of each smaller quantization, the largest first."""
    return {name: math.ceil(weights_mib * fewer / bits) for name, fewer in BITS_PER_WEIGHT.items() if fewer < bits}
