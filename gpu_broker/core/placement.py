"""Where models are, and how much room that leaves.

The config has the last word. Without it a model may be on any device, until the driver's process list, an eviction
or a load shows where it is. What was learnt is believed only while the driver's figures agree with it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .facts import HOST, Load, ModelKey
from .state import Device, State

MOSTLY = 0.75
NOISE_MIB = 128


def _shares(state: State, key: ModelKey) -> Mapping[str, int]:
    known, resident = state.known.get(key), state.resident(key)
    if not (known and state.servers[key.server].rules.learn):
        return {}
    for device_id, mib in known.shares.items():
        reading = state.device(device_id).reading
        if reading.free_mib is None or reading.total_mib is None:
            return {}
        there = resident is not None and not resident.loading
        if (reading.total_mib - reading.free_mib < MOSTLY * mib) if there else (reading.free_mib < mib):
            return {}
    return known.shares


def is_placed(state: State, key: ModelKey) -> bool:
    return bool(_shares(state, key))


def serves_on(state: State, server: str, device: Device) -> bool:
    allowed = state.servers[server].rules.devices
    return allowed is None or device.id in allowed


def is_on(state: State, key: ModelKey, device: Device) -> bool:
    """Whether the model is on the device, or could land there."""
    if not serves_on(state, key.server, device):
        return False
    resident = state.resident(key)
    if resident and resident.vram_mib == 0:
        return device.id == HOST
    shares = _shares(state, key)
    if not shares:
        return True
    if device.id == HOST:
        return bool(resident and resident.spilled)
    return device.id in shares or device.reading.free_mib is None


def would_load(state: State, server: str, load: Load) -> bool:
    resident = state.servers[server].residents.get(load.model)
    return not load.inert and (resident is None or resident.loading or resident.shape != load.shape)


def would_use(state: State, server: str, load: Load, device: Device) -> bool:
    """Whether a request for this load could touch the device."""
    if load.cpu_only:
        return device.id == HOST and serves_on(state, server, device)
    known = state.known.get(ModelKey(server, load.model))
    if known and known.shape == load.shape:
        return is_on(state, ModelKey(server, load.model), device)
    return serves_on(state, server, device)


def load_mib(state: State, server: str, load: Load) -> int | None:
    """Return what the model last held with these options, else the estimate. None is too large."""
    known = state.known.get(ModelKey(server, load.model))
    if known and known.shape == load.shape and known.size_mib is not None:
        return known.size_mib
    return load.estimate_mib


def mib_on(state: State, key: ModelKey, device: Device) -> int | None:
    resident = state.resident(key)
    size = state.knowledge(key).mib
    if device.id == HOST or resident is None:
        return size
    return _shares(state, key).get(device.id) or resident.vram_mib or size


def residents_on(state: State, device: Device) -> list[ModelKey]:
    return [key for key in state.resident_keys() if is_on(state, key, device)]


def models_mib(state: State, device: Device) -> int:
    return sum(mib_on(state, key, device) or 0 for key in residents_on(state, device))


def others_mib(state: State, device: Device) -> int | None:
    """Return the memory in use that no model accounts for."""
    reading = device.reading
    if reading.total_mib is None or reading.free_mib is None:
        return None
    return max(0, reading.total_mib - reading.free_mib - models_mib(state, device))


def arriving_on(state: State, device: Device) -> dict[ModelKey, int]:
    """Return the loads under way. One of unknown size takes the whole device."""
    return {
        ModelKey(name, model): arrival.mib or device.reading.total_mib or 0
        for name, server in state.servers.items()
        for model, arrival in server.arriving.items()
        if would_use(state, name, arrival.load, device)
    }


def has_room(state: State, server: str, load: Load, device: Device) -> bool:
    """Whether the load fits in what is free now and in what the holder, if any, left over."""
    key = ModelKey(server, load.model)
    arrival = state.servers[server].arriving.get(load.model)
    if arrival and arrival.load.shape == load.shape:
        return True
    mib, room = load_mib(state, server, load), device.reading.free_mib
    if mib is None or room is None or arrival or state.resident(key):
        return False
    if device.holder:
        if device.holder.budget_mib is None:
            return False
        room = min(room, device.holder.budget_mib - models_mib(state, device))
    return mib <= room - sum(arriving_on(state, device).values())


def learn(state: State, keys: Sequence[ModelKey], moved_mib: Mapping[str, int], expected_mib: int | None) -> None:
    """Place models by the memory that moved on each device when they left or came."""
    moved = {device: mib for device, mib in moved_mib.items() if mib >= max(NOISE_MIB, (expected_mib or 0) // 20)}
    total = sum(moved.values())
    if not total or total < MOSTLY * (expected_mib or 0) or any(state.device(d).holder for d in moved):
        return  # too little to tell, or a holder's own allocations are mixed in
    for key in keys:
        known = state.knowledge(key)
        if len(keys) == 1 and known.size_mib is None:
            known.size_mib = total
        size = min(known.mib or NOISE_MIB, total)
        known.shares = {device: size * mib // total for device, mib in moved.items()}
