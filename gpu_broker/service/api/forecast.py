"""The queue as a waiter sees it: its place, what it waits for, and about how long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.jobs import Job, JobView
from ...core.leases import Lease
from ...core.snapshot import Snapshot
from ...core.waits import Reason, Wait

OPEN_ENDED = (Reason.EXPIRED_HOLDER, Reason.MEMORY_STAYS, Reason.SERVER, Reason.DRIVER, Reason.ROOM)


@dataclass(frozen=True, kw_only=True)
class Prospect:
    job: Job
    wait: Wait
    place: int
    eta_s: float | None  # None until the jobs ahead have an estimate or a past


def _lanes(snapshot: Snapshot, job: Job) -> Sequence[str]:
    """Return the devices that the job queues for, or its server if that uses none of ours."""
    return (snapshot.servers[job.party].devices or [job.party]) if job.kind == "request" else [job.subject]


def _later(start: float | None, duration: float | None) -> float | None:
    return None if start is None or duration is None else start + duration


def _latest(times: list[float | None]) -> float | None:
    return None if None in times else max(0.0, *(time or 0.0 for time in times))


def _left_s(running: JobView, lease: Lease | None, now: float) -> float | None:
    """Go by the holder's own report where there is one. An estimate that has been overrun is no estimate."""
    if lease and lease.idle_since is not None:
        return 0.0
    ends_at = lease.ends_at if lease and lease.ends_at else _later(running.job.started, running.expected_s)
    return ends_at - now if ends_at is not None and ends_at > now else None


def prospects(snapshot: Snapshot, limit: int | None = None) -> list[Prospect]:
    free_in: dict[str, float | None] = {}
    leases = {lease.id: lease for lease in snapshot.leases}
    for running in snapshot.running:
        job = running.job
        ends = _left_s(running, leases.get(job.id), snapshot.now)
        for lane in _lanes(snapshot, job):
            free_in[lane] = _latest([free_in.get(lane, 0.0), ends]) if job.kind == "request" else ends

    result = []
    for place, (waiting, wait) in enumerate(snapshot.waiting[:limit], 1):
        job = waiting.job
        lanes = _lanes(snapshot, waiting.job)
        start = None if wait.reason in OPEN_ENDED else _latest([free_in.get(lane, 0.0) for lane in lanes])
        holder = leases.get(wait.lease_id or "")
        if holder and holder.note:
            wait = wait._replace(text=f"{wait.text}, as {holder.note}")
        result.append(Prospect(job=job, wait=wait, place=place, eta_s=start))
        side_by_side = job.kind == "request" and snapshot.servers[job.party].state.rules.max_concurrent
        duration = waiting.expected_s and waiting.expected_s / (side_by_side or 1)
        free_in |= dict.fromkeys(lanes, _later(start, duration))
    return result
