"""Which proxied requests pass.

A request passes if its model is there as asked, or can load into room that no lease has been promised. Otherwise it
is held, for `hold_s` at most. One that names a lease is refused at once rather than held behind any lease.
"""

from __future__ import annotations

from typing import NamedTuple

from . import order, placement, restores, turns
from .effects import Admit, Refuse
from .facts import Load, ModelKey
from .state import Arrival, Device, Lease, Request, State

SILENT_S = 60


class Obstacle(NamedTuple):
    text: str
    lease: Lease | None = None
    stranded: bool = False


def _memory_obstacle(state: State, server: str, load: Load) -> Obstacle | None:
    key = ModelKey(server, load.model)
    if placement.would_load(state, server, load):
        devices = [
            device
            for device in state.devices.values()
            if (device.holder or device.shadow) and placement.would_use(state, server, load, device)
        ]
        for device in sorted(devices, key=lambda device: not device.holder):
            measured = not device.shadow or state.measured_epoch >= device.shadow.epoch
            if measured and placement.has_room(state, server, load, device):
                continue
            if device.holder:
                return Obstacle(f"{device.holder.client} to give {device.reading.name} back", device.holder)
            if device.shadow:
                text = f"{device.shadow.client} to free its memory on {device.reading.name}"
                return Obstacle(text, stranded=device.shadow.expired)
    return Obstacle(f"{key} to unload and come back") if key in state.evicting else None


class _Pass:
    """One walk down the queue. Requests for the same load share their verdict until something is admitted."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._verdicts: dict[tuple[str, Load], tuple[Obstacle | None, list[Device]]] = {}

    def _verdict(self, request: Request) -> tuple[Obstacle | None, list[Device]]:
        state, subject = self.state, (request.party, request.load)
        if subject not in self._verdicts:
            contested = [d for d in state.devices.values() if d.front and turns.conflicts(state, request, d, d.front)]
            self._verdicts[subject] = _memory_obstacle(state, *subject), contested
        return self._verdicts[subject]

    def _device_obstacle(self, request: Request) -> Obstacle | None:
        obstacle, contested = self._verdict(request)
        for device in () if obstacle else contested:
            if device.front and turns.yields(self.state, request, device, device.front):
                return Obstacle(f"{device.front.party}, which is ahead in the queue")
        return obstacle

    def consider(self, request: Request) -> None:
        state, full = self.state, self.state.servers[request.party].is_full
        asked, obstacle = request.load, self._device_obstacle(request)
        if obstacle and obstacle.lease and not full:
            for smaller in request.fallbacks:
                request.load = smaller
                if not self._device_obstacle(request):
                    self._admit(request, fallback=smaller.model)
                    return
            request.load = asked
        request.behind = obstacle.lease if obstacle else None
        request.stranded = bool(obstacle and obstacle.stranded)
        if obstacle and request.lease_id in state.leases:
            refuse(state, request, "own_lease", f"{request.key} has no room while the lease is held. Release it first.")
        elif obstacle:
            request.waiting_for = obstacle.text
        elif full:
            request.waiting_for = f"a free slot on {request.party}"
        elif restoring := restores.before(state, request):
            request.waiting_for = f"{restoring} to load"
        else:
            self._admit(request)

    def _admit(self, request: Request, fallback: str | None = None) -> None:
        state, server, load = self.state, self.state.servers[request.party], request.load
        if placement.would_load(state, request.party, load):
            present = load.model in server.residents or load.model in server.arriving or request.key in state.debts
            if not (request.restore or present):
                state.transient.add(request.key)
                server.displaceable |= server.residents
            mib = placement.load_mib(state, request.party, load)
            server.arriving.setdefault(load.model, Arrival(load, mib, state.gpu_free()))
            self._verdicts.clear()
        _start(state, state.held.pop(request.id), fallback)


def _start(state: State, request: Request, fallback: str | None = None) -> None:
    if request.restore and state.transient:
        state.transient.discard(request.key)
    for device in state.devices.values():
        if state.now < device.turn_until and placement.would_use(state, request.party, request.load, device):
            device.turn_party, device.turn_priority = request.party, order.rank(state, request)[1]
    state.running[request.id], request.started = request, state.now
    state.servers[request.party].running += 1
    state.jobs.start(request.id, state.now)
    state.effects.append(Admit(request.id, fallback))


def arrive(state: State, request: Request) -> None:
    """Queue a request. The usual one, for a model that is there while nothing else goes on, passes at once."""
    waits = state.servers[request.party].is_full or placement.would_load(state, request.party, request.load)
    if state.is_quiet and not waits:
        _start(state, request)
    else:
        state.held[request.id] = request


def admit(state: State) -> None:
    walk = _Pass(state)
    for request in sorted(state.held.values(), key=lambda request: order.place(state, request)):
        walk.consider(request)
        if state.now >= request.deadline and request.id in state.held:
            waited = f"Held for {state.rules.hold_s:g} s (hold_s), waiting for {request.waiting_for}."
            refuse(state, request, "held_too_long", waited)


def refuse(state: State, request: Request, code: str, message: str) -> None:
    del state.held[request.id]
    state.jobs.end(request.id, state.now, message)
    state.effects.append(Refuse(request.id, code, message))


def cut_silent(state: State) -> None:
    """End requests that hang on a server which answers nothing at all."""
    for name, server in state.servers.items():
        if server.silent_since is not None and state.now - server.silent_since >= SILENT_S:
            for request in [request for request in state.running.values() if request.party == name]:
                if state.now - (request.progressed or request.started) >= SILENT_S:
                    turns.cut(state, request, server.problem)
