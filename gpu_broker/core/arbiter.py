"""Events go in, effects come out.

An event only changes the state. After each one the same pass decides everything anew, so no decision depends on
which event came last, and deadlines need nothing but a Tick.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import admission, claims, leases, placement, restores, turns, watch
from . import events as ev
from .effects import Abandon, Effect, Granted
from .facts import HOST, INTERACTIVE, Rules
from .jobs import Job
from .schedule import Window, window_at
from .state import NEVER, SETTLE_S, Claim, Purpose, Request, Server, State

SHARED = "shared"  # a window that prefers nobody
REQUEST_EVENTS = (ev.RequestArrived, ev.RequestEnded)


class Arbiter:
    def __init__(self, rules: Rules | None = None, schedule: Sequence[Window] = ()) -> None:
        self.state = State(rules or Rules())
        self.schedule = schedule
        self.window: Window | None = None
        self._handlers: dict[type[ev.Event], Callable[[Any], None]] = {
            ev.Tick: self._tick,
            ev.ClockJumped: self._clock_jumped,
            ev.LookAsked: self._look_asked,
            ev.ServerFound: self._server_found,
            ev.Seen: lambda event: watch.seen(self.state, event),
            ev.Measured: lambda event: watch.measured(self.state, event),
            ev.LeaseAsked: self._lease_asked,
            ev.GrowthAsked: self._growth_asked,
            ev.SweepAsked: self._sweep_asked,
            ev.RenewOpened: self._renew_opened,
            ev.RenewClosed: self._renew_closed,
            ev.Released: self._released,
            ev.RequestArrived: self._request_arrived,
            ev.Progressed: self._progressed,
            ev.RequestEnded: self._request_ended,
            ev.Dismissed: self._dismissed,
            ev.EvictEnded: self._evict_ended,
            ev.RestoreEnded: self._restore_ended,
            ev.RestoreAsked: self._restore_asked,
            ev.GrantChanged: self._grant_changed,
            ev.Stopping: self._stopping,
        }

    def handle(self, event: ev.Event, now: float) -> list[Effect]:
        state = self.state
        state.now = now
        self._handlers[type(event)](event)
        if isinstance(event, ev.Progressed) or (state.is_quiet and isinstance(event, REQUEST_EVENTS)):
            if state.measured_epoch < state.measure_epoch:
                watch.ask(state)
        else:
            self._decide()
        effects, state.effects = state.effects, []
        return effects

    def _decide(self) -> None:
        state = self.state
        if state.stopping:
            self._turn_away()
            return
        leases.expire(state)
        leases.lift_shadows(state)
        while True:
            waiting = len(state.claims)
            for device in list(state.devices.values()) if waiting else ():
                claims.choose_front(state, device)
            if state.held:
                admission.admit(state)
            if not waiting:
                break
            for device in list(state.devices.values()):
                if device.front:
                    claims.choose_front(state, device)
                    claims.advance(state, device, device.front)
            claims.review_waiting(state)
            if len(state.claims) == waiting:
                break
        leases.recall(state)
        restores.pay(state)
        watch.ask(state)

    def _turn_away(self) -> None:
        message = "The broker is stopping. Ask again once it has been started."
        for claim in list(self.state.claims.values()):
            claims.fail(self.state, claim, "stopping", message)
        for request in list(self.state.held.values()):
            admission.refuse(self.state, request, "stopping", message)

    def _stopping(self, _: ev.Stopping) -> None:
        self.state.stopping = True

    def _tick(self, event: ev.Tick) -> None:
        state = self.state
        if event.local_time is not None:
            self.window = window_at(self.schedule, event.local_time)
            state.scheduled = self.window.prefer if self.window and self.window.prefer != SHARED else None
        admission.cut_silent(state)
        for device in state.devices.values() if state.rules.evict_at_critical else ():
            due = device.level == "critical" and device.id != HOST and state.now - device.swept >= claims.IDLE_MODEL_S
            residents = placement.residents_on(state, device) if due else []
            if any(claims.is_idle(state, key) and not state.is_kept(key) for key in residents):
                device.swept = state.now
                claim = self._claim(f"critical-{state.next_serial()}", "broker", device.id, Purpose.SWEEP, 60)
                claim.idle_only = True

    def _clock_jumped(self, _: ev.ClockJumped) -> None:
        for lease in self.state.leases.values():
            lease.expires = self.state.now + lease.ttl_s
        for server in self.state.servers.values():
            server.silent_since = None
        self.state.doubt(self.state.servers)

    def _look_asked(self, _: ev.LookAsked) -> None:
        self.state.measured = NEVER
        for server in self.state.servers.values():
            server.looked = NEVER

    def _server_found(self, event: ev.ServerFound) -> None:
        self.state.servers.setdefault(event.rules.name, Server(event.rules))

    def _claim(
        self, claim_id: str, party: str, device: str, purpose: Purpose, wait_s: float, priority: int = INTERACTIVE
    ) -> Claim:
        state = self.state
        claim = Claim(claim_id, party, priority, state.now, state.next_serial(), state.now + wait_s, device, purpose)
        state.device(device)
        state.claims[claim_id] = claim
        state.jobs.add(Job(claim_id, purpose.value, party, device, priority, state.now))
        return claim

    def _lease_asked(self, event: ev.LeaseAsked) -> None:
        claim = self._claim(event.id, event.client, event.device, Purpose.LEASE, event.wait_s, event.priority)
        claim.need_mib, claim.ttl_s = event.need_mib, event.ttl_s
        claim.estimate_s, claim.lease_id = event.estimate_s, event.beside
        own = self.state.leases.get(event.beside or "")
        if own and own.device == event.device:
            claims.fail(self.state, claim, "own_lease", "The caller holds this device already. Renew with need_mib.")

    def _growth_asked(self, event: ev.GrowthAsked) -> None:
        lease = self.state.leases.get(event.lease_id)
        if lease and (lease.need_mib is None or event.need_mib <= lease.need_mib):
            free = self.state.devices[lease.device].reading.free_mib
            self.state.effects.append(Granted(event.id, lease.device, free))
            return
        party, device = (lease.client, lease.device) if lease else ("nobody", HOST)
        claim = self._claim(event.id, party, device, Purpose.GROWTH, event.wait_s, lease.priority if lease else 0)
        claim.need_mib, claim.lease_id = event.need_mib, event.lease_id
        if not lease:
            claims.review_waiting(self.state)

    def _sweep_asked(self, event: ev.SweepAsked) -> None:
        self._claim(event.id, "evict", event.device, Purpose.SWEEP, event.wait_s)

    def _renew_opened(self, event: ev.RenewOpened) -> None:
        if lease := self.state.leases.get(event.lease_id):
            lease.open_renewals += 1
            if not event.idle:
                lease.idle_since = None
            elif lease.idle_since is None:
                lease.idle_since = self.state.now

    def _renew_closed(self, event: ev.RenewClosed) -> None:
        if lease := self.state.leases.get(event.lease_id):
            lease.open_renewals -= 1
            lease.expires = self.state.now + lease.ttl_s

    def _released(self, event: ev.Released) -> None:
        state = self.state
        if event.id in state.claims:
            claims.fail(state, state.claims[event.id], "withdrawn", "Withdrawn by the caller.")
        elif event.id in state.leases:
            leases.end(state, state.leases[event.id], more_coming=event.more_coming)
        for device in state.devices.values():
            if device.shadow and device.shadow.lease_id == event.id and device.shadow.expired:
                device.shadow.until = state.now + SETTLE_S

    def _request_arrived(self, event: ev.RequestArrived) -> None:
        state = self.state
        request = Request(
            *(event.id, event.server, event.priority, state.now, state.next_serial(), state.now + state.rules.hold_s),
            *(event.load, event.lease_id, event.restore, event.fallbacks),
        )
        state.jobs.add(Job(event.id, "request", event.server, event.load.model, event.priority, state.now))
        admission.arrive(state, request)

    def _progressed(self, event: ev.Progressed) -> None:
        state = self.state
        if request := state.running.get(event.id):
            if request.progressed is None:
                turns.mark_ready(state, request.party)
                if request.load.model in state.servers[request.party].arriving:
                    state.doubt([request.party])
            request.progressed = state.now

    def _request_ended(self, event: ev.RequestEnded) -> None:
        state = self.state
        if event.id in state.running:
            turns.finish(state, state.running[event.id], event.error)
        elif state.held.pop(event.id, None):
            state.jobs.end(event.id, state.now, event.error or "the client hung up")

    def _dismissed(self, event: ev.Dismissed) -> None:
        self.state.debts.pop(event.key, None)
        self.state.servers[event.key.server].displaceable.pop(event.key.model, None)
        if event.key in self.state.restoring:
            self.state.effects.append(Abandon(event.key))

    def _evict_ended(self, event: ev.EvictEnded) -> None:
        state, key = self.state, event.key
        claim = state.claims.get(state.evicting.pop(key, None) or "")
        server = state.servers[key.server]
        state.doubt([key.server])
        if key in state.debts:
            state.debts[key].recipe = {**state.debts[key].recipe, **event.recipe}
        if event.gone:
            server.residents.pop(key.model, None)
            server.displaceable.pop(key.model, None)
            state.transient.discard(key)
            state.notice("evicted", f"{key} stepped aside.")
            return
        state.outflows = [outflow for outflow in state.outflows if key not in outflow.keys]
        state.transient.discard(key)
        if event.error:
            state.notice("evict_failed", event.error, warning=True)
        if claim:
            claims.fail(state, claim, "cannot_evict", event.error or f"{key} did not unload.")

    def _restore_ended(self, event: ev.RestoreEnded) -> None:
        restores.ended(self.state, event)
        turns.mark_ready(self.state, event.key.server)

    def _restore_asked(self, _: ev.RestoreAsked) -> None:
        for device in self.state.devices.values():
            device.shadow, device.deferred_until = None, NEVER

    def _grant_changed(self, event: ev.GrantChanged) -> None:
        grants = [name for name in self.state.grants if name != event.name]
        self.state.grants = [*grants, event.name] if event.granted else grants
        self.state.notice("grant", f"{event.name} {'is now' if event.granted else 'is no longer'} preferred.")
