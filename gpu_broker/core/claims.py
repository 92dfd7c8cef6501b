"""Making room for a claim: wait for its turn, drain, look, evict, wait for the memory, grant.

One claim a device is worked on at a time. Once it has evicted something, nothing overtakes it.
"""

from __future__ import annotations

from . import order, outflow, placement, turns
from .choice import cheapest_eviction
from .effects import Abandon, Granted, Refuse
from .facts import ModelKey
from .state import NEVER, Claim, Device, Lease, Purpose, Request, State

IDLE_MODEL_S = 10
SILENCE_S = 20


def choose_front(state: State, device: Device) -> None:
    if not (device.front and device.front.evicted):
        eligible = [
            claim
            for claim in state.claims.values()
            if claim.device == device.id and (claim.purpose is not Purpose.LEASE or not device.holder)
        ]
        front = min(eligible, key=lambda c: (c.purpose is Purpose.LEASE, order.place(state, c)), default=None)
        if device.front and device.front is not front:
            device.front.epoch = device.front.draining_since = None
        device.front = front
    if device.front:
        device.front.victims = _victims(state, device, device.front)


def _shortfall_mib(state: State, device: Device, claim: Claim) -> int | None:
    """Return how much must be evicted, or None for everything."""
    free, total = device.reading.free_mib, device.reading.total_mib
    if claim.need_mib is None or free is None or total is None or claim.need_mib > total:
        return None
    free += claim.credit_mib
    if claim.purpose is Purpose.LEASE:
        return claim.need_mib - free
    holder = device.holder
    if holder is None or holder.budget_mib is None or holder.need_mib is None:
        return None
    extra = claim.need_mib - holder.need_mib
    return max(extra - free, placement.models_mib(state, device) - (holder.budget_mib - extra))


def _victims(state: State, device: Device, claim: Claim) -> list[ModelKey]:
    keys = [key for key in placement.residents_on(state, device) if not state.is_kept(key)]
    if claim.idle_only:
        return [key for key in keys if is_idle(state, key)]
    shortfall = _shortfall_mib(state, device, claim)
    if shortfall is None:
        return keys
    movable = [key for key in keys if not state.servers[key.server].residents[key.model].stuck]
    return cheapest_eviction({key: placement.mib_on(state, key, device) for key in movable or keys}, shortfall)


def is_idle(state: State, key: ModelKey) -> bool:
    resident = state.resident(key)
    rested = state.now - state.knowledge(key).last_used >= IDLE_MODEL_S
    return bool(resident and not resident.busy and not resident.loading and rested and not state.in_use(key))


def advance(state: State, device: Device, claim: Claim) -> None:
    """Take the device's front claim as far as it can go."""
    if obstacle := turns.ahead_of(state, device, claim):
        claim.waiting_for, claim.epoch, claim.draining_since = obstacle, None, None
        return
    if obstacle := _drain(state, device, claim):
        claim.waiting_for, claim.epoch = obstacle, None
        return
    servers = [name for name in state.servers if placement.serves_on(state, name, device)]
    if claim.epoch is None:
        claim.epoch = state.doubt(servers)
    leaving = [key for key, by in state.evicting.items() if by == claim.id or placement.is_on(state, key, device)]
    shortfall = _shortfall_mib(state, device, claim)
    if leaving:
        claim.waiting_for = f"{', '.join(map(str, leaving))} to unload"
    elif state.measured_epoch < claim.epoch or not state.is_fresh(servers):
        claim.waiting_for = "the servers to list their models"
    elif silent := [name for name in servers if _fell_silent(state, name)]:
        claim.waiting_for = f"{silent[0]} to answer"
    elif outflow.awaited_on(state, device) and (shortfall is None or shortfall > 0):
        claim.waiting_for = "the evicted memory to come back"
    elif claim.victims:
        _evict(state, device, claim)
    else:
        claim.warnings += [
            f"{state.servers[name].problem} Whatever it holds was not evicted."
            for name in servers
            if state.servers[name].problem
        ]
        _grant(state, device, claim)


def _fell_silent(state: State, server: str) -> bool:
    """Whether a server has just stopped answering. It may be busy loading, so its last list is not to be trusted."""
    since = state.servers[server].silent_since
    return since is not None and state.now - since < SILENCE_S


def _evict(state: State, device: Device, claim: Claim) -> None:
    for key in claim.victims:
        if stuck := state.servers[key.server].residents[key.model].stuck:
            fail(state, claim, "cannot_evict", stuck)
            return
    claim.evicted += [key for key in claim.victims if key not in claim.evicted]
    claim.waiting_for = f"{', '.join(map(str, claim.victims))} to unload"
    outflow.evict(state, claim.victims, device, owed=claim.purpose is not Purpose.SWEEP, claim_id=claim.id)


def _drain(state: State, device: Device, claim: Claim) -> str:
    """Return what is still in flight, cutting what the claim has waited for long enough and may cut."""
    blockers = [request for request in state.running.values() if turns.conflicts(state, request, device, claim)]
    restores = [key for key in state.restoring if placement.is_on(state, key, device)]
    if claim.outlasted_by and claim.outlasted_by.isdisjoint(state.running):
        claim.outlasted_by, claim.draining_since = frozenset(), None
    if not (blockers or restores):
        claim.outlasted_by, claim.draining_since = frozenset(), None
        return ""
    if claim.draining_since is None:
        claim.draining_since = state.now
    if state.now - claim.draining_since >= state.rules.drain_s:
        for request in blockers:
            if reason := _reason_to_cut(state, request, claim):
                turns.cut(state, request, f"The answer was cut for {claim.party}: {reason}.")
        blockers = [request for request in blockers if request.id in state.running]
        claim.outlasted_by = claim.outlasted_by or frozenset(request.id for request in blockers)
        state.effects += map(Abandon, restores)
    if restores:
        return f"{restores[0]} to finish loading"
    return f"an answer from {blockers[0].key} to finish" if blockers else ""


def _reason_to_cut(state: State, request: Request, claim: Claim) -> str:
    drain_s = state.rules.drain_s
    if request.priority < claim.priority and state.now - request.started >= drain_s:
        return (
            f"it has priority {request.priority}, and ran for more than {drain_s:g} s past the request for the device"
        )
    if request.progressed is not None and state.now - request.progressed >= drain_s:
        return f"it sent nothing for {drain_s:g} s"
    return ""


def _grant(state: State, device: Device, claim: Claim) -> None:
    free, shortfall = device.reading.free_mib, _shortfall_mib(state, device, claim)
    if shortfall is not None and shortfall > 0:
        claim.warnings.append(f"{claim.need_mib} MiB were asked for, and {shortfall} MiB of that could not be freed.")
    _remove(state, claim)
    state.jobs.start(claim.id, state.now)
    if claim.purpose is Purpose.LEASE:
        budget = None if shortfall is None else placement.models_mib(state, device) - shortfall
        _begin_lease(state, device, claim, budget)
    else:
        state.jobs.end(claim.id, state.now)
    holder = device.holder
    if claim.purpose is Purpose.GROWTH and holder:
        if shortfall is None or holder.budget_mib is None:
            holder.budget_mib = None
        else:
            holder.budget_mib -= (claim.need_mib or 0) - (holder.need_mib or 0)
        holder.need_mib = claim.need_mib
    if claim.purpose is Purpose.SWEEP and not claim.idle_only:
        for key in [key for key in state.debts if key.server in state.servers and placement.is_on(state, key, device)]:
            del state.debts[key]
    for warning in claim.warnings:
        state.notice("memory", warning, warning=True)
    state.effects.append(Granted(claim.id, device.id, free, claim.evicted, claim.warnings))


def _begin_lease(state: State, device: Device, claim: Claim, budget_mib: int | None) -> None:
    others = placement.others_mib(state, device)
    shadow = device.shadow
    if shadow and others is not None:
        others = min(others, shadow.others_mib)
    if shadow and (shadow.client == claim.party or not shadow.expired):
        device.shadow = None  # the holder that expired is back, and this lease covers its weights
    device.holder = state.leases[claim.id] = Lease(
        *(claim.id, claim.party, device.id, claim.priority, claim.ttl_s, claim.need_mib, budget_mib, others),
        estimate_s=claim.estimate_s,
        granted=state.now,
        expires=state.now + claim.ttl_s,
    )
    device.turn_until = device.deferred_until = NEVER
    state.notice("granted", f"{claim.party} has {device.reading.name}.")


def _remove(state: State, claim: Claim) -> None:
    del state.claims[claim.id]
    if state.devices[claim.device].front is claim:
        state.devices[claim.device].front = None


def fail(state: State, claim: Claim, code: str, message: str) -> None:
    """End a claim without a grant. What it evicted stays owed."""
    _remove(state, claim)
    state.jobs.end(claim.id, state.now, message)
    state.effects += [Abandon(key) for key, by in state.evicting.items() if by == claim.id]
    state.effects.append(Refuse(claim.id, code, message))


def review_waiting(state: State) -> None:
    """Tell the claims that are not being worked on what they wait for, and fail those past their deadline."""
    for claim in list(state.claims.values()):
        device = state.devices[claim.device]
        if claim.purpose is Purpose.GROWTH and claim.lease_id not in state.leases:
            fail(state, claim, "no_lease", "The lease ended before it could grow. Acquire a new one.")
            continue
        if device.front is not claim and device.holder:
            claim.waiting_for = f"{device.holder.client} to give {device.reading.name} back"
        elif device.front is not claim and device.front:
            claim.waiting_for = f"{device.front.party}, which is ahead in the queue"
        # Even a caller who will not wait at all is owed one look at the servers.
        looking = device.front is claim and claim.epoch is not None and not claim.evicted
        if state.now >= claim.deadline + (2 if looking else 0):
            waited = claim.deadline - claim.arrived
            fail(state, claim, "timeout", f"Gave up after {waited:g} s of waiting for {claim.waiting_for}.")
