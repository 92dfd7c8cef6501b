"""Paying what is owed.

A restore waits for its devices to have no holder and no lease next in line, and for the model to fit. It goes before
the requests that want the model as it was, unless they bring it back whole themselves, and after all others.
It evicts nothing of the user's: only a model that a caption left behind makes way for it.
"""

from __future__ import annotations

from . import outflow, placement
from .effects import Restore
from .events import RestoreEnded
from .facts import HOST, Load, ModelKey
from .state import Arrival, Debt, Device, Request, State

ATTEMPTS = 5


def _load(key: ModelKey, debt: Debt) -> Load:
    return Load(key.model, debt.shape, debt.mib, debt.cpu_only and not debt.reload)


def _devices(state: State, key: ModelKey, debt: Debt) -> list[Device]:
    if debt.reload:
        return [d for d in state.devices.values() if placement.serves_on(state, key.server, d)]
    # A model that ran on the CPU may land on a GPU next time, so `cpu_only` does not narrow this.
    return [d for d in state.devices.values() if placement.would_use(state, key.server, Load(key.model, debt.shape), d)]


def _crowding(state: State, key: ModelKey, debt: Debt) -> list[ModelKey]:
    """Return the models that came since the eviction, if they leave this one no room."""
    devices = _devices(state, key, debt)
    newcomers = [
        other
        for other in state.resident_keys()
        if other != key and other not in debt.beside and any(placement.is_on(state, other, d) for d in devices)
    ]
    server = state.servers[key.server]
    if state.resident(key) or not newcomers:
        return []
    if server.capacity is not None and len(server.residents) >= server.capacity:
        return newcomers
    gpus = [] if debt.cpu_only else [device for device in devices if device.id != HOST]
    free = [device.reading.free_mib for device in gpus or devices]
    if debt.mib is None or None in free:
        return [other for other in newcomers if state.in_use(other)]
    return newcomers if sum(filter(None, free)) < debt.mib else []


def obstacle(state: State, key: ModelKey, debt: Debt, *, wanted: bool = False) -> str:
    """Return what this restore waits for. One that a request wants does not wait for mere expectations."""
    if waits_for := _not_yet(state, key, debt, wanted):
        return waits_for
    crowding = _crowding(state, key, debt)
    return f"room beside {', '.join(map(str, crowding))}" if crowding else ""


def _not_yet(state: State, key: ModelKey, debt: Debt, wanted: bool) -> str:
    server = state.servers.get(key.server)
    if server is None or not (server.reachable or server.rules.startable):
        return f"{key.server} to answer"
    devices, resident = _devices(state, key, debt), state.resident(key)
    for device in devices:
        if device.holder:
            return f"{device.holder.client} to give {device.reading.name} back"
        if device.shadow and not (
            state.measured_epoch >= device.shadow.epoch
            and placement.has_room(state, key.server, _load(key, debt), device)
        ):
            return f"{device.shadow.client} to free its memory on {device.reading.name}"
        if not wanted and device.front:
            return f"{device.front.party}, which is next"
        captioning = any(not r.restore and placement.serves_on(state, r.party, device) for r in state.running.values())
        if not wanted and (captioning or state.now < device.deferred_until):
            return "the caller that said more is coming"
        if any(not wanted or k in state.restoring or state.in_use(k) for k in placement.arriving_on(state, device)):
            return "another model to load"
    if key in state.evicting or (resident and (resident.busy or resident.loading or state.in_use(key))):
        return "the model to be idle"
    return "another attempt" if state.now < debt.retry_at else ""


def _start(state: State, key: ModelKey, debt: Debt) -> None:
    if debt.reload or not state.resident(key):
        state.servers[key.server].arriving[key.model] = Arrival(_load(key, debt), debt.mib, state.gpu_free())
    state.restoring.add(key)
    state.effects.append(Restore(key, debt.recipe, debt.reload))


def before(state: State, request: Request) -> ModelKey | None:
    """Return the restore that this request waits for, starting it if need be."""
    key, debt = request.key, state.debts.get(request.key)
    if key in state.restoring:
        return key
    if placement.would_load(state, request.party, request.load):
        for other in state.restoring:
            if other.server == key.server:
                return other
    wants_it = (
        debt and debt.shape == request.load.shape and (debt.reload or not (state.resident(key) or debt.by_request))
    )
    if debt and wants_it and not obstacle(state, key, debt, wanted=True):
        _start(state, key, debt)
        return key
    return None


def pay(state: State) -> None:
    for key, debt in list(state.debts.items()):
        if key in state.restoring or key.server not in state.servers or not state.is_fresh([key.server]):
            continue
        if not debt.evicted and not state.resident(key):
            del state.debts[key]
        elif not _not_yet(state, key, debt, wanted=False):
            crowding = _crowding(state, key, debt)
            leftovers = [other for other in crowding if other in state.transient and not state.is_kept(other)]
            if not crowding:
                _start(state, key, debt)
            elif leftovers and not (state.evicting or state.outflows):
                outflow.evict(state, leftovers, _devices(state, key, debt)[0], owed=False)


def settle(state: State, key: ModelKey) -> None:
    del state.debts[key]
    for other in state.debts.values():
        other.beside |= {key}
    state.notice("restored", f"{key} is back.")


def ended(state: State, event: RestoreEnded) -> None:
    key, debt = event.key, state.debts.get(event.key)
    state.restoring.discard(key)
    state.doubt([key.server])
    if debt is None or event.abandoned:
        return
    if not event.error:
        settle(state, key)
        return
    debt.failures += 1
    debt.retry_at = state.now + 2 ** (debt.failures - 1)
    if event.final or debt.failures >= ATTEMPTS:
        del state.debts[key]
        state.notice("restore_failed", f"{key} could not be restored: {event.error}", warning=True)
    else:
        state.notice("restore_delayed", f"{key} is not back yet and will be tried again: {event.error}")
