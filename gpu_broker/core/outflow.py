"""Evicting models, and waiting for their memory.

The debt is written down before the eviction starts. Memory counts as back when three quarters of it is; a driver
frees it a second or so after the server has dropped the model from its list.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import placement
from .effects import Evict
from .facts import ModelKey, Resident
from .state import SETTLE_S, Debt, Device, Outflow, State


def owe(state: State, key: ModelKey, resident: Resident) -> Debt:
    """Record a restore. An older debt stands, since it describes the model as the user had it."""
    debt = state.debts.get(key)
    if debt is None or not debt.evicted:
        mib = resident.vram_mib or state.knowledge(key).mib
        beside = frozenset(state.resident_keys()) | frozenset(state.debts)
        debt = Debt(resident.recipe, resident.shape, mib, resident.vram_mib == 0, beside - state.transient)
        debt.by_request = resident.by_request
        state.debts[key] = debt
    return debt


def evict(state: State, keys: Sequence[ModelKey], device: Device, *, owed: bool, claim_id: str | None = None) -> None:
    sizes = []
    for key in keys:
        resident = state.servers[key.server].residents[key.model]
        if owed and key not in state.transient:
            owe(state, key, resident)
        sizes.append(state.knowledge(key).size_mib if resident.vram_mib is None else resident.vram_mib)
        state.evicting[key] = claim_id
        state.effects.append(Evict(key))
    if state.gpu_free() and sizes.count(0) < len(sizes):
        least = max(placement.NOISE_MIB, sum(state.knowledge(key).mib or 0 for key in keys) // 4)
        known = sum(filter(None, sizes))
        mib, least = (None, max(least, int(placement.MOSTLY * known))) if None in sizes else (known, 0)
        state.outflows.append(Outflow(list(keys), device.id, mib, state.gpu_free(), least))


def awaited_on(state: State, device: Device) -> bool:
    """Whether evicted memory is still expected back on this device."""
    return device.id in state.gpu_free() and any(
        placement.serves_on(state, key.server, device) for outflow in state.outflows for key in outflow.keys
    )


def settle(state: State) -> None:
    """Judge the outflows by a new reading."""
    free = state.gpu_free()
    for outflow in list(state.outflows):
        if any(key in state.evicting for key in outflow.keys):
            continue
        if outflow.gone_at is None:
            outflow.gone_at = state.now
        gains = {
            device: free[device] - before
            for device, before in outflow.free_before.items()
            if device in free
            and (device == outflow.device or not state.devices[device].holder)
            and any(placement.serves_on(state, key.server, state.devices[device]) for key in outflow.keys)
        }
        gain = sum(mib for mib in gains.values() if mib > 0)
        if outflow.mib is None:
            back = gain >= outflow.least_mib and gain == outflow.last_gain
        else:
            back = gain >= placement.MOSTLY * outflow.mib
        outflow.last_gain = gain
        if not back and gains and state.now - outflow.gone_at < SETTLE_S:
            continue
        state.outflows.remove(outflow)
        placement.learn(state, outflow.keys, gains, outflow.mib)
        claim = state.device(outflow.device).front
        if claim and back:
            claim.credit_mib = max(0, (outflow.mib or 0) - gain)
        elif claim and gains:
            others = placement.others_mib(state, state.device(outflow.device))
            claim.warnings.append(
                f"Only {gain} MiB came back within {SETTLE_S:g} s of evicting {', '.join(map(str, outflow.keys))}."
                + (f" Something else holds {others} MiB of the device." if others else "")
            )
