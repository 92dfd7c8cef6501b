"""Starting restores, and the loads that a server would not make by itself.

A restore goes before the requests that want the model as it was, unless they bring it back whole themselves, and after
all others. It waits for a lease that is next in line, and for a caller who has more coming. It evicts only disposable
models. No load that could push a model of the user's out starts before the server has listed what it holds just now.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..effects import Abandon, Restore
from ..events import EvictEnded, RestoreEnded
from ..facts import Load, ModelKey
from ..memory.inventory import Inventory
from ..memory.ledger import Ledger
from ..memory.moves import Departure
from ..moment import NEVER, Moment
from ..queue import Queue
from ..waits import Reason, Wait
from .debts import Debt, Debts, Phase
from .disposables import Disposables
from .obstacles import IDLE_MODEL_S, RELOAD, Obstacles
from .spills import Spills

PUT_OFF_S = 10


class Restores:
    def __init__(self, moment: Moment, inventory: Inventory, ledger: Ledger, queue: Queue) -> None:
        self._moment = moment
        self._inventory = inventory
        self._ledger = ledger
        self._moves = ledger.moves
        self._queue = queue
        self.disposables = Disposables(inventory, ledger.moves)
        self.spills = Spills(inventory, ledger)
        self.debts = Debts(moment, inventory, ledger.moves, self.disposables, self.spills)
        self._obstacles = Obstacles(moment, inventory, ledger, queue, self.disposables, self.spills)
        self._loading: list[ModelKey] = []
        self._loaded_epoch = 0  # no older reading shows what the last load did
        self._put_off_until: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._loading or self.debts.all() or self.spills.owed())

    @property
    def loading(self) -> Sequence[ModelKey]:
        return self._loading

    @property
    def is_near(self) -> bool:
        """Whether a restore waits for a moment, rather than for a server or for room, which can take days."""
        return any(self._moment.now < until for until in self._put_off_until.values()) and bool(self)

    def owed(self) -> list[tuple[ModelKey, Phase, Wait | None]]:
        debts = self.debts.all()
        spilled = [key for key in self.spills.owed() if key not in debts and self._inventory.resident(key)]
        return [
            *(
                (key, it.phase, None if it.phase is Phase.LOADING else self._obstacle(key, it))
                for key, it in debts.items()
            ),
            *((key, Phase.WAITING, self._holder_of(key) or Wait(Reason.ROOM, "room on the GPU")) for key in spilled),
        ]

    # News

    def evict(self, keys: Sequence[ModelKey], *, is_owed: bool) -> Departure:
        for key in sorted(keys, key=lambda key: -(self._inventory.size_mib(key) or 0)):  # the largest is restored last
            if is_owed and key not in self.disposables:
                self.debts.owe(key, Phase.OWED)
        return self._moves.evict(keys)

    def evict_ended(self, event: EvictEnded) -> None:
        self.debts.evict_ended(event)
        if event.gone:
            self.disposables.discard(event.key)
            self.spills.forget(event.key)

    def expect(self, server: str, load: Load, *, is_disposable: bool) -> None:
        """Note the load that a request causes, if it does."""
        key = ModelKey(server, load.model)
        inventory = self._inventory
        if not is_disposable:
            self.disposables.discard(key)
        if not inventory.would_load(server, load):
            return
        if is_disposable:
            self.debts.protect_from(key)
        if key in self._moves.arrivals:
            return
        may_be_users = inventory.resident(key) or self.debts.get(key) or self._queue.in_use(key)
        if is_disposable and not (may_be_users or inventory.servers[server].problem):
            self.disposables.add(key)
        mib = inventory.load_mib(server, load)
        for holder in self._ledger.crowded_by_leftovers(server, load, mib):
            self._moment.notice("memory", f"{holder} {key} is being loaded anyway, and may not fit.", warning=True)
        self._moves.expect(server, load, mib)

    def listed(self, server: str, landed: Iterable[ModelKey]) -> None:
        """Go by a fresh list of this server's."""
        for key in landed:
            debt = self.debts.get(key)
            if debt and debt.by_request and debt.phase is Phase.WAITING and not self.spills.get(key):
                self.debts.settle(key)
        if not self._inventory.servers[server].problem:
            self.debts.listed(server)
            self.disposables.listed(server)

    def ended(self, event: RestoreEnded) -> None:
        key = event.key
        self._loading.remove(key)
        self._loaded_epoch = self._inventory.doubt([key.server])
        debt = self.debts.get(key)
        if not debt:
            return
        if event.final:
            self.debts.cancel(key)
            self._moment.notice("restore_failed", f"{key} could not be restored: {event.error}", warning=True)
        elif event.error or event.abandoned:
            self.debts.not_paid(key, event.error)
            if event.error:  # whatever the figures say, it may have lacked room
                self._make_way(self._obstacles.neighbours(key, debt), idle_s=0)
        else:
            self.debts.settle(key)
            if event.shortfall:
                self._moment.notice("context", event.shortfall, warning=True)

    def dismiss(self, key: ModelKey) -> None:
        self.debts.cancel(key)
        self.spills.forget(key)
        if key in self._loading:
            self._moment.emit(Abandon(key))

    def forgive(self, device: str) -> None:
        for key in [*self.debts.all(), *self.spills.all()]:
            if key.server in self._inventory.servers and self._inventory.is_on(key, device):
                self.dismiss(key)

    def put_off(self, devices: Iterable[str]) -> None:
        self._put_off_until |= dict.fromkeys(devices, self._moment.now + PUT_OFF_S)

    def resume(self, devices: Iterable[str]) -> None:
        for device in devices:
            self._put_off_until.pop(device, None)

    # Paying

    def _obstacle(self, key: ModelKey, debt: Debt) -> Wait | None:
        obstacles = self._obstacles
        devices = obstacles.devices(key, debt.shape) if key.server in self._inventory.servers else []
        wait = obstacles.for_now(key, debt, devices) or self._others_first(devices)
        return wait or obstacles.leftover(key, debt) or obstacles.room(key, debt, devices).wait

    def _others_first(self, devices: Sequence[str]) -> Wait | None:
        """Return what goes before a restore that no request waits for."""
        inventory = self._inventory
        queue = self._queue
        if queue.room_requests and self._moves.is_evicting:  # a load now would hide which card is being emptied
            return Wait(Reason.UNLOAD, "another model to unload")
        for device in devices:
            if asked := next((it for it in queue.room_requests if it.device == device), None):
                return Wait(Reason.QUEUE, f"{asked.party}, which is next")
            captioning = any(not it.restore and inventory.serves_on(it.party, device) for it in queue.kinds_running())
            if captioning or self._moment.now < self._put_off_until.get(device, NEVER):
                return Wait(Reason.MORE_COMING, "the caller that said more is coming")
            if self._moves.arriving_on(device):
                return Wait(Reason.LOAD, "another model to load")
        return None

    def _unlisted(self, key: ModelKey) -> Wait | None:
        """Return what keeps the broker from knowing all that this model's load could push out."""
        for other, arrival in self._moves.arrivals.items():
            is_unseen = not (arrival.load.as_is or self._inventory.resident(other))
            if other != key and other.server == key.server and is_unseen:
                return Wait(Reason.LOAD, f"{other} to load")
        if not self._inventory.has_just_listed(key.server):
            return Wait(Reason.SERVER, f"{key.server} to list its models")
        return None

    def _start(self, key: ModelKey, debt: Debt) -> Wait:
        is_reload = self.spills.is_worth_a_reload(key)
        self.debts.begin_paying(key)
        if is_reload:
            self.spills.reloading(key)
        if is_reload or not self._inventory.resident(key):
            self._ledger.count_leftovers()
            self.debts.protect_from(key)
            load = Load(key.model, RELOAD if is_reload else debt.shape, cpu_only=debt.cpu_only)
            self._moves.expect(key.server, load, self._obstacles.need_mib(key, debt))
        return self._load(Restore(key, debt.recipe, reload=is_reload))

    def _load(self, effect: Restore) -> Wait:
        self._loading.append(effect.key)
        self._moment.emit(effect)
        return Wait(Reason.LOAD, f"{effect.key} to load")

    def _try(self, key: ModelKey, debt: Debt, *, is_wanted: bool) -> Wait | None:
        """Start the restore, or evict the disposable models in its way. Return what is now under way."""
        obstacles = self._obstacles
        devices = obstacles.devices(key, debt.shape)
        if obstacles.for_now(key, debt, devices) or (not is_wanted and self._others_first(devices)):
            return None
        arriving = [other for device in devices for other in self._moves.arriving_on(device)]
        if any(other.server == key.server or other in arriving for other in self._loading):
            return None
        if any(map(self._queue.in_use, arriving)):
            return None
        room = obstacles.room(key, debt, devices)
        if room.wait or obstacles.leftover(key, debt):
            return self._make_way(room.taken_by, idle_s=0)
        return self._unlisted(key) or self._start(key, debt)

    def _make_way(self, others: Iterable[ModelKey], *, idle_s: float) -> Wait | None:
        idle = [other for other in others if self.disposables.may_go(other) and self._queue.is_idle(other, idle_s)]
        if idle and not self._moves.is_evicting:
            self._moves.evict(idle)
        return Wait(Reason.UNLOAD, f"{idle[0]} to make way") if idle else None

    def before(self, server: str, load: Load, *, is_disposable: bool) -> Wait | None:
        """Return the load that a request waits for, starting it if need be."""
        key = ModelKey(server, load.model)
        inventory = self._inventory
        loads = inventory.would_load(server, load)
        resident = inventory.resident(key)
        for other in self._loading:
            if other == key or (loads and other.server == server):
                return Wait(Reason.LOAD, f"{other} to load")
        if wait := self._restore_for(key, load):
            return wait
        if is_disposable and not load.inert and (wait := self._unlisted(key)):
            return wait
        if loads and not inventory.has_answered(server):
            return Wait(Reason.SERVER, f"{server} to list its models")
        if not loads or load.as_is or inventory.servers[server].autoloads or (resident and not resident.loading):
            return None
        if resident or key in self._moves.arrivals:
            return Wait(Reason.LOAD, f"{key} to load")
        self.expect(server, load, is_disposable=is_disposable)
        if debt := self.debts.get(key):
            self.debts.begin_paying(key)
        return self._load(Restore(key, debt.recipe if debt else {}))

    def _restore_for(self, key: ModelKey, load: Load) -> Wait | None:
        """Bring a model back first, if the request would not find it or bring it as it was."""
        if self.spills.get(key):
            self._put_right(key)
        debt = self.debts.get(key)
        if debt is None or debt.shape != load.shape:
            return None
        is_missed = self.spills.is_worth_a_reload(key) or not (self._inventory.resident(key) or debt.by_request)
        return self._try(key, debt, is_wanted=True) if is_missed else None

    def _holder_of(self, spilled: ModelKey) -> Wait | None:
        return next(filter(None, map(self._ledger.holder, self._obstacles.devices(spilled, ""))), None)

    def _put_right(self, key: ModelKey) -> None:
        """Owe a spilled model its reload once that would help, and evict disposable models if that would let it."""
        inventory = self._inventory
        spills = self.spills
        is_moving = key in self._moves.arrivals or key in self._moves.leaving
        if is_moving or not (inventory.resident(key) and inventory.is_fresh([key.server])) or self._holder_of(key):
            return
        if not spills.is_worth_a_reload(key):
            others = {it: mib or 0 for it, mib in spills.neighbours(key).items() if self.disposables.may_go(it)}
            if 0 < (self._ledger.lacking_mib(key, spills.need_mib(key)) or 0) <= sum(others.values()):
                self._make_way(others, idle_s=IDLE_MODEL_S)
        elif self.disposables.may_go(key):  # on the CPU it would stay slow, and it is not worth a reload
            self._make_way([key], idle_s=0)
        elif not self.debts.get(key) and self._queue.is_idle(key):
            self.debts.owe(key, Phase.WAITING)

    def pay(self) -> None:
        """Start what can be started. The latest debt comes first, as that model is what the user last had."""
        inventory = self._inventory
        self.spills.review()
        for key in self.spills.all():
            self._put_right(key)
        for key, debt in reversed(self.debts.all().items()):
            if debt.rivals and not self._loading and inventory.is_measured(self._loaded_epoch):
                debt.lows.note(inventory.free_by_card())
            if debt.phase is Phase.LOADING or not (
                key.server in inventory.servers and inventory.is_fresh([key.server])
            ):
                continue
            if not (debt.fit_partly and any(map(self._fit_whole_and_will, debt.beside))):
                self._try(key, debt, is_wanted=False)

    def _fit_whole_and_will(self, key: ModelKey) -> bool:
        """Such a model goes before one that fit partly, which would take all the room that it finds."""
        debt = self.debts.get(key)
        return bool(debt and not debt.fit_partly and self._obstacle(key, debt) is None)

    # The journal

    def dump(self) -> dict[str, Any]:
        return {"debts": self.debts.dump(), "returns": self.spills.dump(), "disposable": self.disposables.dump()}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.debts.load(saved["debts"])
        self.spills.load(saved["returns"])
        self.disposables.load(saved["disposable"])
