"""Which proxied requests pass. It keeps no fact of its own.

A request passes if its model is there as asked, or if the ledger has no objection to its load. Otherwise it is held,
for `hold_s` at most. One that names a lease is refused at once rather than held behind anything on a device.

One that waits for a holder takes a fallback that fits. Failing that, after `cpu_after_s` it is answered on the CPU.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace

from .effects import Admit, Refuse
from .facts import Load, ModelKey
from .leases import Leases
from .memory.inventory import Inventory
from .memory.ledger import Ledger
from .moment import Moment
from .queue import Batch, Contender, Queue, Request
from .restores.payer import Restores
from .waits import Reason, Wait, behind

SILENT_S = 600  # a long tool call, or a long prompt on the CPU, sends nothing for minutes


class Admission:
    def __init__(
        self, moment: Moment, inventory: Inventory, ledger: Ledger, queue: Queue, restores: Restores, leases: Leases
    ) -> None:
        self._moment = moment
        self._inventory = inventory
        self._ledger = ledger
        self._queue = queue
        self._restores = restores
        self._leases = leases

    def admit(self, batches: Sequence[Batch], contenders: Sequence[Contender]) -> None:
        """Walk down the queue, as far into each batch as its requests pass or fail."""
        queue = self._queue
        heap = [(queue.place(batch.first), batch) for batch in batches]
        heapq.heapify(heap)
        while heap:
            batch = heapq.heappop(heap)[1]
            request = batch.first
            if wait := self._consider(batch, contenders):
                queue.explain(batch, wait)
                if self._moment.now < request.deadline:
                    continue
                waited = f"Held for {request.wait_s:g} s (hold_s), waiting for {wait.text}."
                queue.refuse(request, "held_too_long", waited)
            if batch.requests:
                heapq.heappush(heap, (queue.place(batch.first), batch))

    def _obstacle(self, batch: Batch, load: Load, contenders: Sequence[Contender]) -> Wait | None:
        server = batch.first.party
        loads = self._inventory.would_load(server, load)
        if loads and (wait := self._ledger.obstacle(server, load, self._inventory.load_mib(server, load))):
            return wait
        key = ModelKey(server, load.model)
        if key in self._ledger.moves.leaving:
            return Wait(Reason.UNLOAD, f"{key} to unload and come back")
        for contender in contenders:
            if self._queue.conflicts(server, load, contender) and self._queue.yields(batch, contender):
                return behind(contender.asked.party)
        return None

    def _consider(self, batch: Batch, contenders: Sequence[Contender]) -> Wait | None:
        """Start or refuse the first of a batch, or return what it waits for."""
        request = batch.first
        load = batch.first.load
        wait = self._obstacle(batch, load, contenders)
        is_full = self._queue.is_full(request.party)
        if wait and wait.reason is Reason.HOLDER and not is_full:
            for smaller in request.fallbacks:
                if not self._obstacle(batch, smaller, contenders):
                    load = smaller
                    wait = None
                    break
        if wait and not is_full and self._may_use_cpu(batch, wait, contenders):
            self.start(request, replace(load, cpu_only=True), on_cpu=True)
            return None
        if wait and self._leases.get(request.lease_id):
            message = f"{request.key} has no room while the lease is held. Release it first."
            self._queue.refuse(request, "own_lease", message)
            return None
        if wait or is_full:
            return wait or Wait(Reason.SLOT, f"a free slot on {request.party}")
        is_disposable = not request.restore or load is not request.load
        if wait := self._restores.before(request.party, load, is_disposable=is_disposable):
            return wait
        self.start(request, load)
        return None

    def _may_use_cpu(self, batch: Batch, wait: Wait, contenders: Sequence[Contender]) -> bool:
        request = batch.first
        is_due = request.cpu_after_s is not None and self._moment.now - request.arrived >= request.cpu_after_s
        if not (is_due and wait.reason in (Reason.HOLDER, Reason.EXPIRED_HOLDER)):
            return False
        resident = self._inventory.resident(request.key)
        mib = self._inventory.load_mib(request.party, request.load)
        has_room = request.key in self._ledger.moves.arrivals or self._ledger.host_has_room(mib)
        on_cpu = replace(request.load, cpu_only=True)
        return bool(has_room and not (resident and resident.vram_mib) and not self._obstacle(batch, on_cpu, contenders))

    def start(self, request: Request, load: Load, *, on_cpu: bool = False) -> None:
        fallback = None if load is request.load or on_cpu else load.model
        if on_cpu:
            self._restores.spills.lend(request.key)
        is_disposable = not request.restore or fallback is not None
        self._restores.expect(request.party, load, is_disposable=is_disposable)
        self._queue.start(request, load)
        self._moment.emit(
            Admit(request.id, fallback, on_cpu=not fallback and self._restores.spills.is_lent(request.key))
        )

    def progressed(self, request: Request) -> None:
        if request.progressed is None and request.key in self._ledger.moves.arrivals:
            self._inventory.doubt([request.party])
        self._queue.progressed(request)

    def finish(self, request: Request, error: str = "") -> None:
        self._queue.finish(request, error)
        self._inventory.used(request.key)
        if request.key in self._ledger.moves.arrivals:
            self._inventory.doubt([request.party])
        if not request.restore:
            self._restores.put_off(it for it in self._ledger.devices if self._inventory.serves_on(request.party, it))

    def cut(self, request: Request, message: str) -> None:
        self.finish(request, message)
        self._moment.emit(Refuse(request.id, "cut", message))
        self._moment.notice("cut", message, warning=True)

    def cut_silent(self) -> None:
        """End requests that hang on a server which answers nothing at all."""
        now = self._moment.now
        for name, server in self._inventory.servers.items():
            if server.silent_since is not None and now - server.silent_since >= SILENT_S:
                for request in self._queue.all_running():
                    if request.party == name and request.silent_s(now) >= SILENT_S:
                        self.cut(request, server.problem)

    def fail_for(self, key: ModelKey, error: str) -> None:
        """Fail the requests that waited for a load which their server would not have made by itself."""
        for batch in self._queue.batches:
            wanted = [ModelKey(batch.first.party, load.model) for load in (batch.first.load, *batch.first.fallbacks)]
            if key in wanted and batch.wait.reason is Reason.LOAD:
                for request in list(batch.requests.values()):
                    self._queue.refuse(request, "load_failed", f"{key} could not be loaded: {error}")
