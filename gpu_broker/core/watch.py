"""Keeping the picture of servers and devices current, and reacting to what it shows.

A stranger is a model that appears during a lease without passing the proxy. It is reported, and recalls an idle
holder. If it spilled, it is reloaded after the lease. If it took the holder's room soon after the grant, it was
probably loading then, unseen, and is evicted like the others.
"""

from __future__ import annotations

from . import outflow, placement, restores
from .effects import LevelChanged, Look, Measure
from .events import Measured, Seen
from .facts import HOST, ModelKey, Reading, Resident
from .levels import level_of
from .state import Server, State

LATE_LOAD_S = 60
LOOK_S = (0.25, 3.0)  # while anything is going on, and while nothing is
SETTLING_MEASURE_S = 0.02


def _is_active(state: State) -> bool:
    return bool(state.leases or state.claims or state.held or state.restoring or state.landed)


def _restore_is_near(state: State) -> bool:
    """Whether a restore waits for a moment, rather than for a server or for room, which can take days."""
    moments = [d.deferred_until for d in state.devices.values()] + [debt.retry_at for debt in state.debts.values()]
    return max(moments) > state.now or any(device.shadow for device in state.devices.values())


def _measure_s(state: State) -> float:
    if state.outflows or (state.held and any(device.shadow for device in state.devices.values())):
        return SETTLING_MEASURE_S
    return LOOK_S[0] if _is_active(state) or (state.debts and _restore_is_near(state)) else LOOK_S[1]


def pace_s(state: State) -> float:
    """Return how soon the arbiter wants its next Tick."""
    return min(_measure_s(state), 0.1 if _is_active(state) else LOOK_S[1] / 2)


def ask(state: State) -> None:
    every = LOOK_S[0] if _is_active(state) else LOOK_S[1]
    for name, server in state.servers.items():
        if not server.looking and (server.seen_epoch < server.dirty_epoch or state.now - server.looked >= every):
            server.looking, server.looked = True, state.now
            state.effects.append(Look(name, state.epoch))
    due = state.measured_epoch < state.measure_epoch or state.now - state.measured >= _measure_s(state)
    if due and not state.measuring:
        state.measuring, state.measured = True, state.now
        state.effects.append(Measure(state.epoch))


def measured(state: State, event: Measured) -> None:
    state.measuring, state.measured_epoch = False, event.epoch
    readings = {reading.id: reading for reading in event.readings}
    for device in [state.device(device_id) for device_id in {**state.devices, **readings}]:
        device.reading = readings.get(device.id) or Reading(device.id, device.reading.name, device.reading.total_mib)
        previous, device.level = device.level, level_of(device.reading, device.level, state.rules.levels)
        if device.level != previous:
            state.effects.append(LevelChanged(device.id, device.level, previous))
        claimed = device.holder or device.shadow or any(claim.device == device.id for claim in state.claims.values())
        if device.reading.total_mib is None and device.id not in readings and not claimed:
            del state.devices[device.id]
    outflow.settle(state)
    free = state.gpu_free()
    for key, arrival, epoch in state.landed:
        if event.epoch >= epoch:
            taken = {device: before - free.get(device, before) for device, before in arrival.free_before.items()}
            placement.learn(state, [key], taken, state.knowledge(key).size_mib)
    state.landed = [entry for entry in state.landed if event.epoch < entry[2]]


def seen(state: State, event: Seen) -> None:
    server = state.servers[event.server]
    first = server.seen_epoch < 0
    server.looking, server.seen_epoch = False, event.epoch
    if event.problem and event.problem != server.problem:
        state.notice("server", event.problem, warning=True)
    server.problem, server.reachable = event.problem, not (event.stopped or event.problem)
    if not event.silent:
        server.silent_since = None
    elif server.silent_since is None:
        server.silent_since = state.now
    if event.epoch < server.dirty_epoch:
        return  # asked for before the last change, so it may list what has just been evicted
    if not event.problem:
        before, server.residents = server.residents, {resident.name: resident for resident in event.residents}
        server.kept, server.capacity = event.kept, event.capacity
        for resident in event.residents:
            _note(state, server, resident, None if first else before)
    _close_arrivals(state, server)


def _note(state: State, server: Server, resident: Resident, before: dict[str, Resident] | None) -> None:
    key = ModelKey(server.rules.name, resident.name)
    known, previous = state.knowledge(key), (before or {}).get(resident.name)
    if known.shape != resident.shape:
        known.shape, known.size_mib = resident.shape, None
    known.estimate_mib = resident.estimate_mib or known.estimate_mib
    known.shares = resident.shares or known.shares
    known.size_mib = resident.size_mib or sum(resident.shares.values()) or known.size_mib
    if previous is None:
        known.last_used = state.now
    if resident.spilled and not (previous and previous.spilled):
        text = (
            f"{key} spilled to the CPU: {resident.vram_mib} of {resident.size_mib} MiB are on the GPU. It will be slow."
        )
        state.notice("spill", text, warning=True)
    if previous is None and resident.name not in server.arriving and (before is not None or key in state.debts):
        _meet_stranger(state, key, resident)


def _meet_stranger(state: State, key: ModelKey, resident: Resident) -> None:
    for lease in state.leases.values():
        device = state.devices[lease.device]
        pushed_off = resident.off_gpu and device.id != HOST and placement.serves_on(state, key.server, device)
        if not (pushed_off or placement.is_on(state, key, device)):
            continue
        text = f"{key} was loaded past the proxy while {lease.client} holds the device. Point its client at the proxy."
        state.notice("stranger", text, warning=True)
        met_before = key in lease.strangers
        lease.strangers.add(key)
        if pushed_off:
            evicted = key in state.debts and state.debts[key].evicted
            debt = outflow.owe(state, key, resident)
            debt.reload, debt.evicted, debt.mib = True, evicted, resident.size_mib
            continue
        fits = lease.budget_mib is not None and placement.models_mib(state, device) <= lease.budget_mib
        late_load = lease.idle_since is None and state.now - lease.granted < LATE_LOAD_S and not met_before
        if late_load and not (fits or resident.stuck or state.is_kept(key) or key in state.evicting):
            outflow.evict(state, [key], device, owed=True)


def _close_arrivals(state: State, server: Server) -> None:
    name = server.rules.name
    for model, arrival in list(server.arriving.items()):
        key, resident = ModelKey(name, model), server.residents.get(model)
        landed = resident is not None and not resident.loading and resident.shape == arrival.load.shape
        if key not in state.restoring and (landed or not state.in_use(key)):
            del server.arriving[model]
            if landed and (debt := state.debts.get(key)) and debt.by_request and not debt.reload:
                restores.settle(state, key)
            if landed and arrival.free_before:
                state.landed.append((key, arrival, state.doubt()))
    for model in server.displaceable.keys() - server.residents.keys():
        key, resident = ModelKey(name, model), server.displaceable.pop(model)
        if key not in state.transient:
            outflow.owe(state, key, resident)
    if not server.arriving:
        server.displaceable.clear()
    present = server.residents.keys() | server.arriving.keys()
    state.transient -= {key for key in state.transient if key.server == name and key.model not in present}
