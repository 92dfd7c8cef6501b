"""Events go in, effects come out.

An event goes to the owners of the facts that it changes. Then one pass decides everything anew, so no decision
depends on which event came last, and deadlines need nothing but a Tick.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import events as ev
from .admission import Admission
from .effects import Effect, Granted
from .facts import HOST, INTERACTIVE, ModelKey, Recipe, Rules
from .handover import Handover
from .jobs import History, Job
from .leases import Lease, Leases
from .memory.inventory import Inventory
from .memory.ledger import Ledger
from .moment import NEVER, Moment
from .queue import Purpose, Queue, Request, RoomRequest
from .restores.obstacles import IDLE_MODEL_S
from .restores.payer import Restores
from .schedule import Window, window_at
from .snapshot import DebtView, DeviceView, ModelView, ServerView, Snapshot
from .waits import DRIVER, behind

SHARED = "shared"  # a window that prefers nobody
SETTLING_POLL_S = 0.02
BUSY_POLL_S = 0.25
NEAR_LOOK_S = 1.0
IDLE_POLL_S = 3.0
BUSY_TICK_S = 0.1
MANY_BATCHES = 50  # with more, a request that comes or hangs up leaves the pass over all the others to the next Tick


class Arbiter:
    def __init__(self, rules: Rules | None = None, schedule: Sequence[Window] = (), now: float = 0) -> None:
        self._schedule = schedule
        moment = self._moment = Moment(now, rules or Rules())
        history = self._history = History()
        inventory = self._inventory = Inventory(moment)
        ledger = self._ledger = Ledger(moment, inventory)
        queue = self._queue = Queue(moment, inventory, history)
        restores = self._restores = Restores(moment, inventory, ledger, queue)
        leases = self._leases = Leases(moment, inventory, ledger, queue, restores, history)
        self._admission = Admission(moment, inventory, ledger, queue, restores, leases)
        self._handovers: dict[str, Handover] = {}
        self._relieved_at: dict[str, float] = {}
        self._window: Window | None = None
        self._is_stopping = False
        self.passes = 0  # how often everything has been decided anew
        # A handler returns True if it has done all that its event can lead to.
        self._handlers: dict[type[ev.Event], Callable[[Any], bool | None]] = {
            ev.Tick: self._tick,
            ev.ClockJumped: self._clock_jumped,
            ev.LookAsked: lambda _: inventory.poll_now(),
            ev.RulesChanged: self._rules_changed,
            ev.ServerFound: lambda event: inventory.add_server(event.rules),
            ev.Seen: self._seen,
            ev.Measured: self._measured,
            ev.LeaseAsked: self._lease_asked,
            ev.GrowthAsked: self._growth_asked,
            ev.EvictionAsked: lambda event: self._ask_for_eviction(event.id, "evict", event.device, event.wait_s),
            ev.RenewOpened: lambda event: leases.renewal_opened(event.lease_id, idle=event.idle),
            ev.HolderReported: leases.reported,
            ev.RenewClosed: lambda event: leases.renewal_closed(event.lease_id),
            ev.Released: self._released,
            ev.RequestArrived: self._request_arrived,
            ev.Progressed: self._progressed,
            ev.RequestEnded: self._request_ended,
            ev.Dismissed: lambda event: restores.dismiss(event.key),
            ev.EvictEnded: self._evict_ended,
            ev.RestoreEnded: self._restore_ended,
            ev.RestoreAsked: self._restore_asked,
            ev.PreferenceChanged: self._preference_changed,
            ev.Stopping: self._stopping,
        }

    def handle(self, event: ev.Event, now: float) -> list[Effect]:
        """If this raises, the effects so far come back with the next event's."""
        self._moment.now = now
        if not self._handlers[type(event)](event):
            self._decide()
        elif self._inventory.is_in_doubt:
            self._poll()
        return self._moment.take_effects()

    # The decision pass

    def _decide(self) -> None:
        self.passes += 1
        if self._is_stopping:
            for waiter, _ in self._queue.waiters():
                self._queue.refuse(waiter, "stopping", "The broker is stopping. Ask again once it has been started.")
            self._drop_ended_handovers()
            return
        self._leases.expire()
        self._ledger.review()
        self._leases.review_strangers()
        while True:
            self._choose_handovers()
            waiting = len(self._queue.room_requests)
            if self._queue.batch_count:
                self._admission.admit(self._queue.batches, [it.contender() for it in self._handovers.values()])
            for handover in self._handovers.values():
                handover.advance()
            self._review_room_requests()
            if len(self._queue.room_requests) == waiting:
                break
        self._leases.recall()
        self._restores.pay()
        self._poll()

    def _drop_ended_handovers(self) -> None:
        for device, handover in list(self._handovers.items()):
            if self._queue.waiter(handover.asked.id) is None:
                self._handovers.pop(device).abandon()

    def _choose_handovers(self) -> None:
        """Give each device to its next room request. A growth or an eviction goes first, and needs no free device."""
        queue = self._queue
        for asked in queue.room_requests:
            own = self._leases.get(asked.lease_id)
            if not asked.device and (default := self._inventory.default_device()):
                queue.set_default_device(default)
            if asked.purpose is Purpose.GROWTH and own is None:
                queue.refuse(asked, "no_lease", "The lease ended before it could grow. Acquire a new one.")
            elif asked.purpose is Purpose.LEASE and own and own.device == asked.device:
                queue.refuse(asked, "own_lease", "The caller holds this device already. Renew with need_mib.")
        self._drop_ended_handovers()
        chosen = {device for device, handover in self._handovers.items() if handover.has_evicted} | {""}
        for asked in queue.room_requests_in_order():
            if asked.device in chosen or (asked.purpose is Purpose.LEASE and self._ledger.holder(asked.device)):
                continue
            chosen.add(asked.device)
            if asked.device not in self._handovers or self._handovers[asked.device].asked is not asked:
                self._handovers[asked.device] = Handover(
                    asked,
                    moment=self._moment,
                    inventory=self._inventory,
                    ledger=self._ledger,
                    queue=queue,
                    restores=self._restores,
                    leases=self._leases,
                    admission=self._admission,
                )

    def _review_room_requests(self) -> None:
        """Tell those that are not being worked on what they wait for, and fail those past their deadline."""
        for asked in self._queue.room_requests:
            handover = self._handovers.get(asked.device)
            deadline = asked.deadline
            if handover and handover.asked is asked:
                deadline = handover.deadline
            elif wait := self._ledger.holder(asked.device) or (handover and behind(handover.asked.party)):
                self._queue.explain(asked, wait)
            else:
                self._queue.explain(asked, DRIVER)
            if self._moment.now >= deadline:
                waited = f"Gave up after {asked.wait_s:g} s of waiting for {asked.wait.text}."
                self._queue.refuse(asked, "timeout", waited)

    def _poll_periods(self) -> tuple[float, float]:
        """Return how often to ask the servers, and how often the driver."""
        ledger = self._ledger
        if ledger.is_returning and (self._queue or self._restores):
            return SETTLING_POLL_S, SETTLING_POLL_S
        if ledger.moves.is_evicting:
            return BUSY_POLL_S, SETTLING_POLL_S
        if self.is_busy:
            return BUSY_POLL_S, BUSY_POLL_S
        if self._restores.is_near or ledger.is_returning or (ledger.has_leftovers and self._restores):
            return NEAR_LOOK_S, BUSY_POLL_S
        return IDLE_POLL_S, IDLE_POLL_S

    def _poll(self) -> None:
        self._inventory.poll(*self._poll_periods(), self._ledger.processes)

    # Events

    def _tick(self, event: ev.Tick) -> None:
        if event.local_time is not None:
            window = self._window = window_at(self._schedule, event.local_time)
            self._queue.follow_schedule(window.prefer if window and window.prefer != SHARED else None)
        self._admission.cut_silent()
        if self._moment.rules.evict_at_critical:
            for card in self._inventory.cards:
                self._relieve(card)

    def _relieve(self, card: str) -> None:
        inventory = self._inventory
        now = self._moment.now
        if inventory.level(card) != "critical" or now - self._relieved_at.get(card, NEVER) < IDLE_MODEL_S:
            return
        if any(
            self._queue.is_idle(key, IDLE_MODEL_S) and not inventory.is_kept(key) for key in inventory.models_on(card)
        ):
            self._relieved_at[card] = now
            self._ask_for_eviction(f"critical-{inventory.doubt()}", "broker", card, 60, idle_only=True)

    def _rules_changed(self, event: ev.RulesChanged) -> None:
        self._moment.rules = event.rules
        self._schedule = event.schedule
        self._queue.extend_holds(event.rules.hold_s)

    def _clock_jumped(self, _: ev.ClockJumped) -> None:
        self._leases.renew_all()
        self._inventory.wake_up()

    def _measured(self, event: ev.Measured) -> None:
        self._inventory.measured(event)
        self._ledger.measured(event)

    def _seen(self, event: ev.Seen) -> bool:
        moves = self._ledger.moves
        change = self._inventory.seen(event)
        if change is None:
            return False
        self._ledger.listed(event.server, change)
        for key in change.came:
            if key not in moves.arrivals:
                self._leases.bypassed(key, is_news=not change.is_first or self.owed_recipe(key) is not None)
        landed = moves.close_arrivals(event.server, self._queue.in_use, self._restores.loading)
        self._restores.listed(event.server, landed)
        return not change.is_news

    def _lease_asked(self, event: ev.LeaseAsked) -> None:
        self._queue.ask_for_room(
            RoomRequest(
                id=event.id,
                party=event.client,
                priority=event.priority,
                wait_s=event.wait_s,
                device=event.device or "",
                purpose=Purpose.LEASE,
                need_mib=event.need_mib,
                ttl_s=event.ttl_s,
                estimate_s=event.estimate_s,
                process=event.process,
                lease_id=event.beside,
                best_effort=event.best_effort,
                resumes=event.resumes,
            )
        )

    def _growth_asked(self, event: ev.GrowthAsked) -> None:
        lease = self._leases.get(event.lease_id)
        need_mib: int | None = event.need_mib
        if lease and (lease.need_mib is None or event.need_mib <= lease.need_mib):
            need_mib = lease.need_mib
            if not lease.bypassed_by:
                self._moment.emit(Granted(event.id, lease.device, self._inventory.reading(lease.device).free_mib))
                return
        self._queue.ask_for_room(
            RoomRequest(
                id=event.id,
                party=lease.client if lease else "nobody",
                priority=lease.priority if lease else 0,
                wait_s=event.wait_s,
                device=lease.device if lease else HOST,
                purpose=Purpose.GROWTH,
                need_mib=need_mib,
                lease_id=event.lease_id,
                best_effort=bool(lease and lease.best_effort),
            )
        )

    def _ask_for_eviction(
        self, job_id: str, party: str, device: str | None, wait_s: float, *, idle_only: bool = False
    ) -> None:
        self._queue.ask_for_room(
            RoomRequest(
                id=job_id,
                party=party,
                priority=INTERACTIVE,
                wait_s=wait_s,
                device=device or "",
                purpose=Purpose.EVICTION,
                idle_only=idle_only,
            )
        )

    def _released(self, event: ev.Released) -> None:
        asked = self._queue.waiter(event.id)
        if isinstance(asked, RoomRequest):
            self._queue.refuse(asked, "withdrawn", "Withdrawn by the caller.")
        else:
            self._leases.release(event.id, more_coming=event.more_coming)

    def _request_arrived(self, event: ev.RequestArrived) -> bool:
        request = Request(
            id=event.id,
            party=event.server,
            priority=event.priority,
            wait_s=self._moment.rules.hold_s,
            load=event.load,
            declared_priority=event.declared_priority,
            lease_id=event.lease_id and self._leases.successor(event.lease_id),
            restore=event.restore,
            fallbacks=tuple(event.fallbacks),
            cpu_after_s=event.cpu_after_s,
        )
        waits = self._queue.is_full(event.server) or self._inventory.would_load(event.server, event.load)
        if self.is_quiet and event.restore and not waits:
            self._admission.start(request, event.load)
            return True
        self._queue.hold(request)
        return self._queue.batch_count > MANY_BATCHES

    def _progressed(self, event: ev.Progressed) -> bool:
        if request := self._queue.running(event.id):
            self._admission.progressed(request)
        return True

    def _request_ended(self, event: ev.RequestEnded) -> bool:
        if request := self._queue.running(event.id):
            self._admission.finish(request, event.error)
            return self.is_quiet
        held = self._queue.waiter(event.id)
        if isinstance(held, Request):
            self._queue.drop(held, event.error or "the client hung up")
        return self._queue.batch_count > MANY_BATCHES

    def _evict_ended(self, event: ev.EvictEnded) -> None:
        key = event.key
        if not self._inventory.resident(key):  # its server has dropped it or died meanwhile
            event = replace(event, gone=True)
        waiting = [handover for handover in self._handovers.values() if handover.is_evicting(key)]
        self._ledger.moves.evict_ended(key, gone=event.gone)
        self._restores.evict_ended(event)
        if event.gone:
            self._inventory.evicted(key)
            self._moment.notice("evicted", f"{key} stepped aside.")
            return
        if event.error:
            self._moment.notice("evict_failed", event.error, warning=True)
            self._leases.could_not_evict(key, event.error)
        for handover in waiting:
            handover.could_not_evict(key, event.error or f"{key} did not unload.")

    def _restore_ended(self, event: ev.RestoreEnded) -> None:
        self._restores.ended(event)
        self._queue.mark_ready(event.key.server)
        if event.error and not self._inventory.servers[event.key.server].autoloads:
            self._admission.fail_for(event.key, event.error)

    def _restore_asked(self, _: ev.RestoreAsked) -> None:
        self._ledger.write_off()
        self._restores.resume(self._ledger.devices)

    def _preference_changed(self, event: ev.PreferenceChanged) -> None:
        self._queue.prefer(event.name, event.preferred)
        self._moment.notice("grant", f"{event.name} {'is now' if event.preferred else 'is no longer'} preferred.")

    def _stopping(self, _: ev.Stopping) -> None:
        self._is_stopping = True

    # Questions

    @property
    def now(self) -> float:
        return self._moment.now

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping

    @property
    def is_busy(self) -> bool:
        return bool(self._leases or self._queue or self._restores.loading)

    @property
    def is_quiet(self) -> bool:
        """Whether nobody holds, wants or is owed anything, so that a request's coming or going changes no decision."""
        return not (
            self._leases or self._queue or self._restores or self._ledger.moves.is_evicting or self._is_stopping
        )

    @property
    def pace_s(self) -> float:
        """How soon the next Tick is wanted."""
        return min(self._poll_periods()[1], BUSY_TICK_S if self.is_busy else IDLE_POLL_S / 2)

    @property
    def waiter_count(self) -> int:
        return len(self._queue)

    def lease(self, lease_id: str) -> Lease | None:
        return self._leases.get(lease_id)

    def job(self, job_id: str) -> Job | None:
        return self._history.get(job_id)

    def jobs(self) -> list[Job]:
        return self._history.all()

    def owed_recipe(self, key: ModelKey) -> Recipe | None:
        debt = self._restores.debts.get(key)
        return debt.recipe if debt else None

    def snapshot(self, *, with_jobs: bool = True) -> Snapshot:
        queue = self._queue
        history = self._history
        leases = self._leases.all()
        devices = dict.fromkeys((*self._ledger.devices, *(it.device for it in queue.room_requests if it.device)))
        running = [history.view(it.id) for it in queue.all_running()] if with_jobs else []
        running += [history.view(lease.id, lease.estimate_s) for lease in leases if with_jobs]
        waiting = [
            (history.view(waiter.id, waiter.estimate_s if isinstance(waiter, RoomRequest) else None), wait)
            for waiter, wait in (queue.waiters() if with_jobs else ())
        ]
        return Snapshot(
            now=self._moment.now,
            devices={device: self._device_view(device, leases) for device in devices},
            servers={name: self._server_view(name, list(devices)) for name in self._inventory.servers},
            leases=leases,
            owed=[DebtView(key=key, phase=phase.value, wait=wait) for key, phase, wait in self._restores.owed()],
            waiting=waiting,
            running=running,
            room_requests=len(queue.room_requests),
            held_requests=len(queue) - len(queue.room_requests),
            preferred=queue.preferred,
            preferences=queue.preferences,
            window=str(self._window) if self._window else None,
            job_totals=dict(history.totals),
            jobs_started=history.starts,
            waited_s=history.waited_s,
        )

    def _device_view(self, device: str, leases: Sequence[Lease]) -> DeviceView:
        inventory = self._inventory
        models = {}
        unplaced = []
        for key, mib in inventory.models_on(device).items():
            places = [card for card in inventory.free_by_card() if inventory.is_on(key, card)]
            if places in ([], [device]) or (device in places and inventory.shares(key)):
                models[key] = mib
            elif device in places and inventory.only_card(key) in (device, None):
                unplaced.append(key)
        return DeviceView(
            reading=inventory.reading(device),
            level=inventory.level(device),
            holder=next((lease.client for lease in leases if lease.device == device), None),
            models=models,
            unplaced=unplaced,
            leftovers=self._ledger.leftovers(device),
            handover=self._handovers[device].phase.value if device in self._handovers else None,
        )

    def _server_view(self, name: str, devices: Sequence[str]) -> ServerView:
        inventory = self._inventory
        residents = {key: resident for key, resident in inventory.residents().items() if key.server == name}
        return ServerView(
            state=inventory.servers[name],
            models=[
                ModelView(resident=resident, size_mib=inventory.size_mib(key), kept=inventory.is_kept(key))
                for key, resident in residents.items()
            ],
            devices=[device for device in devices if inventory.serves_on(name, device)],
            running=self._queue.running_on(name),
        )

    # The journal

    def dump(self) -> dict[str, Any]:
        """Return what must survive the broker."""
        return self._restores.dump() | {
            "leases": self._leases.dump(),
            "accounts": self._ledger.dump(),
            "known": self._inventory.dump(),
            "preferences": self._queue.preferences,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self._restores.load(saved)
        self._leases.load(saved["leases"])
        self._ledger.load(saved["accounts"])
        self._inventory.load(saved["known"])
        for name in saved["preferences"]:
            self._queue.prefer(name, True)
