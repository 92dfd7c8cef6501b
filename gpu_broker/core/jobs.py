"""A bounded history of leases and proxied requests. It holds no prompt and no reply."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

HISTORY_SIZE = 2000


@dataclass
class Job:
    id: str
    kind: str  # "lease", "growth", "eviction" or "request"
    _: KW_ONLY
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


class JobView(NamedTuple):
    job: Job
    expected_s: float | None  # how long it runs: its own estimate, or a moving average of such jobs


class History:
    def __init__(self) -> None:
        self._open: dict[str, Job] = {}
        self._closed: OrderedDict[str, Job] = OrderedDict()
        self.totals: defaultdict[tuple[str, str], int] = defaultdict(int)  # by kind and final state
        self.starts = 0
        self.waited_s = 0.0
        self._typical: OrderedDict[tuple[str, str], float] = OrderedDict()

    def get(self, job_id: str) -> Job | None:
        return self._open.get(job_id) or self._closed.get(job_id)

    def all(self) -> list[Job]:
        return [*self._closed.values(), *self._open.values()]

    def set_subject(self, job_id: str, subject: str) -> None:
        self._open[job_id].subject = subject

    def add(self, job: Job) -> None:
        self._open[job.id] = job

    def start(self, job_id: str, now: float) -> None:
        job = self._open[job_id]
        job.started = now
        self.starts += 1
        self.waited_s += now - job.queued

    def end(self, job_id: str, now: float, error: str = "", *, is_typical: bool = True) -> None:
        job = self._closed[job_id] = self._open.pop(job_id)
        job.ended = now
        job.error = error
        self.totals[job.kind, job.state] += 1
        if job.started is not None and is_typical and not error:
            took = now - job.started
            self._typical[job.party, job.subject] = 0.7 * self._typical.pop((job.party, job.subject), took) + 0.3 * took
        for bounded in (self._closed, self._typical):
            if len(bounded) > HISTORY_SIZE:
                bounded.popitem(last=False)

    def view(self, job_id: str, estimate_s: float | None = None) -> JobView:
        job = self._open[job_id]
        return JobView(job, estimate_s or self._typical.get((job.party, job.subject)))
