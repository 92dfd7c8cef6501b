"""The queue as a waiter sees it: its place, what it waits for, and about how long."""

from __future__ import annotations

from dataclasses import dataclass

from . import order, placement
from .state import Claim, Request, State, Waiter


@dataclass(frozen=True)
class Prospect:
    waiter: Waiter
    place: int
    eta_s: float | None  # None until the jobs ahead have an estimate or a past


def _lanes(state: State, waiter: Waiter) -> list[str]:
    """Return the devices that the waiter queues for, or its server if that uses none of ours."""
    if isinstance(waiter, Claim):
        return [waiter.device]
    return [d.id for d in state.devices.values() if placement.serves_on(state, waiter.party, d)] or [waiter.party]


def _duration_s(state: State, waiter: Waiter) -> float | None:
    job = state.jobs.open[waiter.id]
    return (waiter.estimate_s if isinstance(waiter, Claim) else None) or state.jobs.typical_s(job.party, job.subject)


def _later(start: float | None, duration: float | None) -> float | None:
    return None if start is None or duration is None else start + max(0.0, duration)


def _latest(times: list[float | None]) -> float | None:
    return None if None in times else max(time or 0.0 for time in times)


def prospects(state: State) -> list[Prospect]:
    free_in: dict[str, float | None] = {}
    for request in state.running.values():
        ends = _later(0.0, _later(request.started - state.now, _duration_s(state, request)))
        for lane in _lanes(state, request):
            free_in[lane] = _latest([free_in.get(lane, 0.0), ends])
    for lease in state.leases.values():
        duration = lease.estimate_s or state.jobs.typical_s(lease.client, lease.device)
        idle = lease.idle_since is not None
        free_in[lease.device] = 0.0 if idle else _later(0.0, _later(lease.granted - state.now, duration))

    waiters: list[Waiter] = [*state.claims.values(), *state.held.values()]
    result = []
    for place, waiter in enumerate(sorted(waiters, key=lambda waiter: order.place(state, waiter)), 1):
        lanes = _lanes(state, waiter)
        start = _latest([free_in.get(lane, 0.0) for lane in lanes])
        result.append(Prospect(waiter, place, start))
        side_by_side = isinstance(waiter, Request) and state.servers[waiter.party].rules.max_concurrent
        duration = _duration_s(state, waiter)
        free_in |= dict.fromkeys(lanes, _later(start, duration and duration / (side_by_side or 1)))
    return result
