"""A lease from its grant to its end.

A lease cannot expire while a renewal is open, and one that has ended never revives. It leaves a shadow until its
memory is seen to be back: for 5 s at most after a release, and for as long as it takes after an expiry.

An idle holder is recalled at once by an equal or higher waiter, and by a lower one after 10 s idle. A busy one is
recalled at once by a higher waiter, and by an equal after its turn.
"""

from __future__ import annotations

import math

from . import order, placement
from .effects import LeaseEnded, Recall
from .facts import HOST
from .state import SETTLE_S, Device, Lease, Purpose, Shadow, State, Waiter

IDLE_FOR_LOWER_S = 10
DEFER_S = 10
CONTEXT_MIB = 768  # a holder's CUDA context stays for as long as its process does


def end(state: State, lease: Lease, *, expired: bool = False, more_coming: bool = False) -> None:
    device = state.devices[lease.device]
    del state.leases[lease.id]
    device.holder = None
    state.jobs.end(lease.id, state.now, f"not renewed within {lease.ttl_s:g} s" if expired else "")
    state.effects.append(LeaseEnded(lease.id))
    if expired:
        state.notice("expired", f"The lease of {lease.client} expired: it stopped renewing.", warning=True)
    else:
        state.notice("released", f"{lease.client} gave {device.reading.name} back.")
    epoch = state.doubt()
    still_there = device.shadow and device.shadow.expired
    if lease.others_mib is not None and device.id != HOST and not still_there:
        until = math.inf if expired else state.now + SETTLE_S
        device.shadow = Shadow(lease.id, lease.client, lease.others_mib, until, epoch)
    if more_coming:
        device.deferred_until = state.now + DEFER_S
    _open_turn(state, device, lease)


def _open_turn(state: State, device: Device, ended: Lease) -> None:
    held = [request for request in state.held.values() if request.behind is ended]
    claims = [c for c in state.claims.values() if c.device == device.id and c.purpose is Purpose.LEASE]
    waiters: list[Waiter] = [*held, *claims]
    if claims and min(waiters, key=lambda waiter: order.place(state, waiter)) in claims:
        return
    device.turn_until = math.inf if held or state.debts else state.now + state.rules.turn_s
    for request in held:
        request.due = True


def expire(state: State) -> None:
    for lease in list(state.leases.values()):
        if not lease.open_renewals and state.now >= lease.expires:
            end(state, lease, expired=True)


def lift_shadows(state: State) -> None:
    for device in state.devices.values():
        shadow = device.shadow
        if shadow and state.measured_epoch >= shadow.epoch:
            others = placement.others_mib(state, device)
            if others is None or others <= shadow.others_mib + CONTEXT_MIB or state.now >= shadow.until:
                device.shadow = None


def recall(state: State) -> None:
    for lease in state.leases.values():
        waiters: list[Waiter] = [request for request in state.held.values() if request.behind is lease]
        waiters += [c for c in state.claims.values() if c.device == lease.device and c.purpose is Purpose.LEASE]
        intruded = lease.idle_since is not None and any(map(state.resident, lease.strangers))
        if not (waiters or intruded):
            lease.recalled = False
        elif not lease.recalled and (intruded or _outstays(state, lease, max(order.rank(state, w) for w in waiters))):
            lease.recalled = True
            state.effects.append(Recall(lease.id))
            state.notice("recalled", f"{lease.client} is asked to give the device back.")


def _outstays(state: State, lease: Lease, waiting: order.Rank) -> bool:
    own = order.declared_rank(state, lease.client, lease.priority)
    if lease.idle_since is not None:
        return waiting >= own or state.now - lease.idle_since >= IDLE_FOR_LOWER_S
    return waiting > own or (waiting == own and state.now - lease.granted >= state.rules.turn_s)
