"""Who waits, who runs, and who goes next.

The preferred party goes first, then the higher priority, then the earlier arrival. Waiting raises a priority by one
every 30 s, up to that of a chat. A lease that resumes paused work goes after all that waited when it paused, and before
all that came since, whatever their rank.

The servers' turn opens when a lease ends, and runs for `turn_s` from when they are ready. In it everything that was
held is served, and busy servers keep the device from an equal.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from .effects import Refuse
from .facts import INTERACTIVE, Load, ModelKey
from .jobs import History, Job
from .memory.inventory import Inventory
from .moment import NEVER, Moment
from .waits import Reason, Wait

AGEING_S = 30
PAUSE_S = 1.0  # a gap between two requests shorter than this still counts as busy
UNDECIDED = Wait(Reason.QUEUE, "its turn")

Rank = tuple[bool, int]


@dataclass(eq=False, kw_only=True)
class Waiter:
    id: str
    party: str  # a lease's client or a request's server: what can be preferred
    priority: int
    wait_s: float
    arrived: float = 0
    serial: int = 0

    @property
    def deadline(self) -> float:
        return self.arrived + self.wait_s


class Purpose(Enum):
    LEASE = "lease"
    GROWTH = "growth"
    EVICTION = "eviction"


@dataclass(eq=False, kw_only=True)
class RoomRequest(Waiter):
    """A wish for room on a device."""

    device: str  # empty until the driver has said which is the default
    purpose: Purpose
    need_mib: int | None = None  # None: the whole device
    ttl_s: float = 15
    estimate_s: float | None = None
    process: str | None = None
    lease_id: str | None = None  # the lease that grows, or one that the caller holds elsewhere
    idle_only: bool = False
    best_effort: bool = False
    resumes: bool = False
    wait: Wait = UNDECIDED


@dataclass(eq=False, kw_only=True)
class Request(Waiter):
    """A proxied request."""

    load: Load
    declared_priority: bool = False
    lease_id: str | None = None
    restore: bool = True
    fallbacks: tuple[Load, ...] = ()
    cpu_after_s: float | None = None
    started: float = NEVER
    progressed: float | None = None
    key: ModelKey = field(init=False)

    def __post_init__(self) -> None:
        self.key = ModelKey(self.party, self.load.model)

    def silent_s(self, now: float) -> float:
        return now - (self.started if self.progressed is None else self.progressed)

    @property
    def terms(self) -> tuple[object, ...]:
        return self.party, self.load, self.priority, self.lease_id, self.restore, self.fallbacks, self.cpu_after_s


@dataclass(eq=False)
class Batch:
    """Held requests on the same terms, oldest first. None can pass before the first, so only that one is judged."""

    requests: OrderedDict[str, Request] = field(default_factory=OrderedDict)
    wait: Wait = UNDECIDED
    due_up_to: int = 0  # the serial of the last that was held through a lease, and so is served in the turn after it

    @property
    def first(self) -> Request:
        return next(iter(self.requests.values()))


class Contender(NamedTuple):
    """The room request that a device's handover is working on."""

    asked: RoomRequest
    victims: Sequence[ModelKey]
    has_evicted: bool  # from then on nothing overtakes it
    gives_way: bool  # an answer outlasted its drain, so requests pass again


@dataclass
class _Turn:
    until: float  # infinite until the servers are ready
    party: str = ""
    priority: int = 0


class Queue:
    def __init__(self, moment: Moment, inventory: Inventory, history: History) -> None:
        self._moment = moment
        self._inventory = inventory
        self._history = history
        self._room_requests: dict[str, RoomRequest] = {}
        self._held: dict[str, Request] = {}
        self._batches: dict[tuple[object, ...], Batch] = {}
        self._running: dict[str, Request] = {}
        self._alike: defaultdict[tuple[ModelKey, Load, bool], dict[str, Request]] = defaultdict(dict)
        self._slots: Counter[str] = Counter()
        self._last_answer: dict[str, float] = {}
        self._turns: dict[str, _Turn] = {}
        self._preferences: list[str] = []
        self._scheduled: str | None = None
        self._serial = 0

    # Order

    @property
    def preferences(self) -> list[str]:
        return list(self._preferences)

    @property
    def preferred(self) -> str | None:
        return self._preferences[-1] if self._preferences else self._scheduled

    def prefer(self, party: str, preferred: bool) -> None:
        self._preferences = [name for name in self._preferences if name != party]
        if preferred:
            self._preferences.append(party)

    def follow_schedule(self, party: str | None) -> None:
        self._scheduled = party

    def declared_rank(self, party: str, priority: int) -> Rank:
        return party == self.preferred, priority

    def rank(self, waiter: Waiter) -> Rank:
        aged = waiter.priority + int((self._moment.now - waiter.arrived) // AGEING_S)
        return self.declared_rank(waiter.party, max(waiter.priority, min(INTERACTIVE, aged)))

    def place(self, waiter: Waiter) -> tuple[bool, int, int]:
        """Return a sort key that puts the next waiter first."""
        preferred, priority = self.rank(waiter)
        return not preferred, -priority, waiter.serial

    # Waiting

    def __len__(self) -> int:
        return len(self._room_requests) + len(self._held)

    @property
    def room_requests(self) -> list[RoomRequest]:
        return list(self._room_requests.values())

    @property
    def batches(self) -> list[Batch]:
        return list(self._batches.values())

    @property
    def batch_count(self) -> int:
        return len(self._batches)

    def waiter(self, waiter_id: str) -> Waiter | None:
        return self._room_requests.get(waiter_id) or self._held.get(waiter_id)

    def waiters(self) -> list[tuple[Waiter, Wait]]:
        """Return everyone who waits, the next first."""
        waiters: list[tuple[Waiter, Wait]] = [(asked, asked.wait) for asked in self._room_requests.values()]
        waiters += [(request, batch.wait) for batch in self._batches.values() for request in batch.requests.values()]
        return sorted(waiters, key=lambda entry: self.place(entry[0]))

    def room_requests_in_order(self) -> list[RoomRequest]:
        """Return growths and evictions, which need no free device, and then the leases."""

        def order(asked: RoomRequest) -> tuple[object, ...]:
            resuming = [it for it in self._room_requests.values() if it.resumes and it.device == asked.device]
            is_lease = asked.purpose is Purpose.LEASE
            older = sum(it.serial < asked.serial for it in resuming)
            return is_lease, older, asked.resumes, self.place(asked)

        resumes = any(it.resumes for it in self._room_requests.values())
        return sorted(
            self.room_requests, key=order if resumes else lambda it: (it.purpose is Purpose.LEASE, self.place(it))
        )

    def waiting_for_lease(self, lease_id: str, device: str) -> list[Waiter]:
        """Return the first of each batch that this lease holds up, and the leases that want its device."""
        held: list[Waiter] = [batch.first for batch in self._batches.values() if batch.wait.lease_id == lease_id]
        return held + [it for it in self._room_requests.values() if (it.device, it.purpose) == (device, Purpose.LEASE)]

    def _enter(self, waiter: Waiter, kind: str, subject: str) -> None:
        self._serial += 1
        waiter.arrived = self._moment.now
        waiter.serial = self._serial
        job = Job(waiter.id, kind, party=waiter.party, subject=subject, priority=waiter.priority, queued=waiter.arrived)
        self._history.add(job)

    def ask_for_room(self, asked: RoomRequest) -> None:
        self._enter(asked, asked.purpose.value, asked.device)
        self._room_requests[asked.id] = asked
        if not asked.device:
            self._inventory.doubt()  # a card may have come since the last reading

    def set_default_device(self, device: str) -> None:
        for asked in self._room_requests.values():
            if not asked.device:
                asked.device = device
                self._history.set_subject(asked.id, device)

    def hold(self, request: Request) -> Batch:
        self._enter(request, "request", request.load.model)
        batch = self._batches.setdefault(request.terms, Batch())
        batch.requests[request.id] = self._held[request.id] = request
        return batch

    def extend_holds(self, wait_s: float) -> None:
        """A longer `hold_s` counts for those that are held already. A shorter one fails none of them."""
        for request in self._held.values():
            request.wait_s = max(request.wait_s, wait_s)

    def explain(self, waiting: RoomRequest | Batch, wait: Wait) -> None:
        waiting.wait = wait

    def _leave(self, waiter: Waiter) -> None:
        if isinstance(waiter, Request):
            batch = self._batches[waiter.terms]
            del self._held[waiter.id], batch.requests[waiter.id]
            if not batch.requests:
                del self._batches[waiter.terms]
        else:
            del self._room_requests[waiter.id]

    def drop(self, waiter: Waiter, error: str) -> None:
        self._leave(waiter)
        self._history.end(waiter.id, self._moment.now, error)

    def refuse(self, waiter: Waiter, code: str, message: str) -> None:
        self.drop(waiter, message)
        self._moment.emit(Refuse(waiter.id, code, message))

    def serve(self, asked: RoomRequest) -> None:
        self._leave(asked)
        self._history.start(asked.id, self._moment.now)
        if asked.purpose is Purpose.LEASE:
            self._turns.pop(asked.device, None)
        else:
            self._history.end(asked.id, self._moment.now)

    # Running

    def running(self, request_id: str) -> Request | None:
        return self._running.get(request_id)

    def all_running(self) -> list[Request]:
        return list(self._running.values())

    def kinds_running(self) -> list[Request]:
        """Return one running request for each model, shape and X-Restore."""
        return [next(reversed(alike.values())) for alike in self._alike.values()]

    def running_on(self, server: str) -> int:
        return self._slots[server]

    def in_use(self, key: ModelKey) -> bool:
        return any(kind[0] == key for kind in self._alike)

    def is_idle(self, key: ModelKey, for_s: float = 0) -> bool:
        """Whether the model is there, and neither the proxy nor its server knows of work for it."""
        resident = self._inventory.resident(key)
        is_working = resident is None or resident.busy or resident.loading or self.in_use(key)
        return not is_working and self._inventory.unused_s(key) >= for_s

    def is_full(self, server: str) -> bool:
        limit = self._inventory.servers[server].rules.max_concurrent
        return limit is not None and self._slots[server] >= limit

    def start(self, request: Request, load: Load) -> None:
        """Run a request, held or new, with this load."""
        if request.id in self._held:
            self._leave(request)
        else:
            self._enter(request, "request", load.model)
        if load is not request.load:
            request.load = load
            request.key = ModelKey(request.party, load.model)
        request.started = self._moment.now
        self._running[request.id] = self._alike[request.key, load, request.restore][request.id] = request
        self._slots[request.party] += 1
        self._history.start(request.id, request.started)
        for device, turn in self._turns.items():
            if request.started < turn.until and self._inventory.would_use(request.party, load, device):
                turn.party = request.party
                turn.priority = self.rank(request)[1]

    def progressed(self, request: Request) -> None:
        request.progressed = self._moment.now
        self.mark_ready(request.party)

    def finish(self, request: Request, error: str) -> None:
        kind = request.key, request.load, request.restore
        alike = self._alike[kind]
        del self._running[request.id], alike[request.id]
        if not alike:
            del self._alike[kind]
        self._slots[request.party] -= 1
        self._history.end(request.id, self._moment.now, error)
        self.mark_ready(request.party)
        if request.restore:
            self._last_answer[request.party] = self._moment.now

    # Turns

    def open_turn(self, device: str, lease_id: str, *, restores_are_owed: bool) -> None:
        """Give the servers their turn after a lease, unless another lease is next."""
        if isinstance(min(self.waiting_for_lease(lease_id, device), key=self.place, default=None), RoomRequest):
            return
        held = [batch for batch in self._batches.values() if batch.wait.lease_id == lease_id]
        for batch in held:
            batch.due_up_to = self._serial
        self._turns[device] = _Turn(
            math.inf if held or restores_are_owed else self._moment.now + self._moment.rules.turn_s
        )

    def mark_ready(self, server: str) -> None:
        """Start the clock of a turn that was waiting for this server."""
        for device, turn in self._turns.items():
            if turn.until == math.inf and self._inventory.serves_on(server, device):
                turn.until = self._moment.now + self._moment.rules.turn_s

    def _turn_on(self, device: str) -> _Turn | None:
        turn = self._turns.get(device)
        return turn if turn and self._moment.now < turn.until else None

    def conflicts(self, server: str, load: Load, contender: Contender) -> bool:
        """Whether a request for this load and the contender cannot both go ahead."""
        if ModelKey(server, load.model) in contender.victims:
            return True
        asked = contender.asked
        loads = not asked.idle_only and self._inventory.would_load(server, load)
        return loads and self._inventory.would_use(server, load, asked.device)

    def in_the_way(self, contender: Contender) -> Iterable[Request]:
        """Yield the running requests that the contender must wait for."""
        for (key, load, _), alike in self._alike.items():
            if self.conflicts(key.server, load, contender):
                yield from alike.values()

    def yields(self, batch: Batch, contender: Contender) -> bool:
        """Whether the first of a batch that conflicts with the contender waits behind it."""
        request = batch.first
        asked = contender.asked
        if contender.gives_way:
            return False
        if contender.has_evicted or asked.purpose is not Purpose.LEASE:
            return True
        is_due = request.serial <= batch.due_up_to or self.rank(request) >= self.rank(asked)
        is_ahead = asked.serial < request.serial if asked.resumes else self.place(asked) < self.place(request)
        return is_ahead and not (is_due and self._turn_on(asked.device))

    def ahead_of(self, contender: Contender) -> Wait | None:
        """Return what goes before the contender, if anything does."""
        asked = contender.asked
        if contender.has_evicted or contender.gives_way or asked.purpose is not Purpose.LEASE:
            return None
        for batch in self._batches.values():
            request = batch.first
            waits_on_caller = asked.lease_id and batch.wait.lease_id == asked.lease_id
            if batch.wait.reason is Reason.EXPIRED_HOLDER or waits_on_caller:
                continue
            if self.conflicts(request.party, request.load, contender) and not self.yields(batch, contender):
                return Wait(Reason.QUEUE, f"a request for {request.key}, which is ahead in the queue")
        turn = self._turn_on(asked.device)
        if turn is None or self.rank(asked) > self.declared_rank(turn.party, turn.priority):
            return None
        answered = (at for name, at in self._last_answer.items() if self._inventory.serves_on(name, asked.device))
        is_pausing = contender.victims and self._moment.now - max(answered, default=NEVER) < PAUSE_S
        if is_pausing or any(
            it.restore and self.conflicts(it.party, it.load, contender) for it in self.kinds_running()
        ):
            return Wait(Reason.TURN, f"the turn of {turn.party} to end" if turn.party else "the servers' turn")
        return None
