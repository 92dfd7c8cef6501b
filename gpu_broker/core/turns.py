"""When requests and a claim want the same device.

They go by the queue's order, except in the servers' turn. That opens when a lease ends and runs for `turn_s` from
when the servers are ready. In it everything that was held is served, and busy servers keep the device from an equal.
"""

from __future__ import annotations

import math

from . import order, placement
from .effects import Refuse
from .leases import DEFER_S
from .state import Claim, Device, Purpose, Request, State

PAUSE_S = 1.0  # a gap between two requests shorter than this still counts as busy


def conflicts(state: State, request: Request, device: Device, claim: Claim) -> bool:
    if request.key in claim.victims:
        return True
    return (
        not claim.idle_only
        and placement.would_load(state, request.party, request.load)
        and placement.would_use(state, request.party, request.load, device)
    )


def yields(state: State, request: Request, device: Device, claim: Claim) -> bool:
    """Whether a request that conflicts with the device's front claim waits behind it."""
    if claim.outlasted_by:
        return False
    if claim.evicted or claim.purpose is not Purpose.LEASE:
        return True
    if state.now < device.turn_until and (request.due or order.rank(state, request) >= order.rank(state, claim)):
        return False
    return order.place(state, claim) < order.place(state, request)


def ahead_of(state: State, device: Device, claim: Claim) -> str:
    """Return what goes before this claim, if anything does."""
    if claim.evicted or claim.outlasted_by or claim.purpose is not Purpose.LEASE:
        return ""
    for request in state.held.values():
        waits_on_caller = request.behind is not None and request.behind.id == claim.lease_id
        if request.stranded or waits_on_caller or not conflicts(state, request, device, claim):
            continue
        if not yields(state, request, device, claim):
            return f"a request for {request.key}, which is ahead in the queue"
    equal = order.rank(state, claim) <= order.declared_rank(state, device.turn_party, device.turn_priority)
    if state.now < device.turn_until and equal:
        pausing = claim.victims and state.now - device.last_answer < PAUSE_S
        if pausing or any(r.restore and conflicts(state, r, device, claim) for r in state.running.values()):
            return f"the turn of {device.turn_party} to end" if device.turn_until < math.inf else "the servers' turn"
    return ""


def mark_ready(state: State, server: str) -> None:
    """Start the clock of a turn that was waiting for this server."""
    for device in state.devices.values():
        if device.turn_until == math.inf and placement.serves_on(state, server, device):
            device.turn_until = state.now + state.rules.turn_s


def finish(state: State, request: Request, error: str = "") -> None:
    """Take a running request off the books."""
    del state.running[request.id]
    server = state.servers[request.party]
    server.running -= 1
    state.jobs.end(request.id, state.now, error)
    if known := state.known.get(request.key):
        known.last_used = state.now
    if request.load.model in server.arriving:
        state.doubt([request.party])
    mark_ready(state, request.party)
    for device in state.devices.values():
        if not placement.serves_on(state, request.party, device):
            continue
        if request.restore:
            device.last_answer = state.now
        else:
            device.deferred_until = state.now + DEFER_S


def cut(state: State, request: Request, message: str) -> None:
    finish(state, request, message)
    state.effects.append(Refuse(request.id, "cut", message))
    state.notice("cut", message, warning=True)
