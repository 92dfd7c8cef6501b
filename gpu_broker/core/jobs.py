"""A bounded history of leases and proxied requests. It holds no prompt and no reply."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

HISTORY_SIZE = 2000


@dataclass
class Job:
    id: str
    kind: str  # "lease", "growth", "eviction" or "request"
    party: str
    subject: str  # the device, or the model
    priority: int
    queued: float
    started: float | None = None
    ended: float | None = None
    error: str = ""

    @property
    def state(self) -> str:
        if self.ended is not None:
            return "failed" if self.error else "completed"
        return "queued" if self.started is None else "running"


class History:
    def __init__(self) -> None:
        self.open: dict[str, Job] = {}
        self.closed: OrderedDict[str, Job] = OrderedDict()
        self.totals: dict[tuple[str, str], int] = {}  # by kind and final state
        self.starts = 0
        self.waited_s = 0.0
        self._typical: OrderedDict[tuple[str, str], float] = OrderedDict()

    def get(self, job_id: str) -> Job | None:
        return self.open.get(job_id) or self.closed.get(job_id)

    def add(self, job: Job) -> None:
        self.open[job.id] = job

    def start(self, job_id: str, now: float) -> None:
        job = self.open[job_id]
        job.started = now
        self.starts += 1
        self.waited_s += now - job.queued

    def end(self, job_id: str, now: float, error: str = "") -> None:
        job = self.closed[job_id] = self.open.pop(job_id)
        job.ended, job.error = now, error
        self.totals[job.kind, job.state] = self.totals.get((job.kind, job.state), 0) + 1
        if job.started is not None and not error:
            took = now - job.started
            self._typical[job.party, job.subject] = 0.7 * self._typical.pop((job.party, job.subject), took) + 0.3 * took
        for bounded in (self.closed, self._typical):
            if len(bounded) > HISTORY_SIZE:
                bounded.popitem(last=False)

    def typical_s(self, party: str, subject: str) -> float | None:
        """Return a moving average of how long such jobs ran."""
        return self._typical.get((party, subject))
