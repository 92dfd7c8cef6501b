"""The arbiter in a simulated world, with no clock and no socket."""

from dataclasses import dataclass

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.arbiter import Arbiter
from gpu_broker.core.facts import HOST, Load, ModelKey, Reading, Resident, Rules, ServerRules

BIG, SMALL = "GPU-big", "GPU-small"
SIZES = {"chat": 14000, "vision": 5000, "embed": 600, "huge": 20000, "small": 3000}


@dataclass
class Placed:
    where: dict
    shape: str = ""
    size: int = 0


class Sim:
    """Looks and readings are answered at once. With `auto`, so are evictions and restores."""

    def __init__(self, *resident, cards=None, rules=None, schedule=(), auto=True, **server):
        self.arbiter = Arbiter(rules or Rules(), schedule)
        self.state, self.now, self.auto = self.arbiter.state, 0.0, auto
        self.cards = cards or {BIG: 24576}
        self.homes = {name: {BIG: mib} for name, mib in SIZES.items()}
        self.resident, self.other, self.lagging = {}, {}, []
        self.log, self.pending, self.requests, self.verdicts = [], [], {}, {}
        self.lag_s, self.readable, self.stopped, self.local_time = 0, True, False, None
        self.frozen = False
        self.on_effect = lambda effect: None
        for name in resident:
            self.load(name)
        self.send(ev.ServerFound(ServerRules("llm", **server)))

    def load(self, name, shape="", where=None):
        self.resident[name] = Placed(self.homes[name] if where is None else where, shape, SIZES[name])

    def free(self, device):
        held = [placed.where for placed in self.resident.values()]
        held += [where for until, where in self.lagging if self.now < until]
        return max(0, self.cards[device] - self.other.get(device, 0) - sum(where.get(device, 0) for where in held))

    def send(self, event):
        events = [event]
        while events:
            for effect in self.arbiter.handle(events.pop(0), self.now):
                self.on_effect(effect)
                events += filter(None, [self._answer(effect)])

    def _answer(self, effect):
        if isinstance(effect, fx.Look) and self.frozen:
            return ev.Seen("llm", effect.epoch, problem="llm is silent.", silent=True)
        if isinstance(effect, fx.Look):
            residents = [
                Resident(
                    name, placed.size, sum(placed.where.values()), shape=placed.shape, recipe={"shape": placed.shape}
                )
                for name, placed in self.resident.items()
            ]
            return ev.Seen("llm", effect.epoch, [] if self.stopped else residents, stopped=self.stopped)
        if isinstance(effect, fx.Measure):
            cards = [Reading(card, card, total, self.free(card)) for card, total in self.cards.items() if self.readable]
            return ev.Measured(effect.epoch, [*cards, Reading(HOST, HOST, 64000, 50000)])
        self.log.append(effect)
        if isinstance(effect, fx.Granted | fx.Admit | fx.Refuse):
            self.verdicts[effect.id] = effect
        if isinstance(effect, fx.Admit):
            load = self.requests[effect.id]
            model = effect.fallback or load.model
            if model not in self.resident or self.resident[model].shape != load.shape:
                self.load(model, load.shape)
        if isinstance(effect, fx.Evict | fx.Restore):
            if self.auto:
                return self.outcome(effect)
            self.pending.append(effect)
        return None

    def outcome(self, effect):
        name = effect.key.model
        if isinstance(effect, fx.Evict):
            if placed := self.resident.pop(name, None):
                self.lagging.append((self.now + self.lag_s, placed.where))
            return ev.EvictEnded(effect.key)
        if effect.reload or name not in self.resident:
            self.load(name, effect.recipe["shape"])
        return ev.RestoreEnded(effect.key)

    def complete(self):
        while self.pending:
            self.send(self.outcome(self.pending.pop(0)))

    def wait(self, seconds, step=0.1):
        for _ in range(round(seconds / step)):
            self.now = round(self.now + step, 6)
            self.send(ev.Tick(self.local_time))

    def acquire(self, lease="L", device=BIG, client="comfyui", **terms):
        self.send(ev.LeaseAsked(lease, client, device, **{"ttl_s": 10_000, "wait_s": 10_000} | terms))
        return self.verdicts.get(lease)

    def release(self, lease="L", **more):
        self.send(ev.Released(lease, **more))

    def renew(self, lease="L", idle=False):
        self.send(ev.RenewOpened(lease, idle))
        self.send(ev.RenewClosed(lease))

    def ask(self, request="R", model="chat", shape="", fallbacks=(), **more):
        load = self.requests[request] = Load(model, shape, SIZES[model])
        smaller = [Load(name, shape, SIZES[name]) for name in fallbacks]
        self.send(ev.RequestArrived(request, "llm", load, fallbacks=smaller, **more))
        return self.verdicts.get(request)

    def end(self, request="R"):
        self.send(ev.RequestEnded(request))

    def all(self, kind):
        return [effect for effect in self.log if isinstance(effect, kind)]

    def passed(self, waiter):
        return isinstance(self.verdicts.get(waiter), fx.Granted | fx.Admit)

    def recalled(self, lease="L"):
        return self.state.leases[lease].recalled

    @property
    def evictions(self):
        return [effect.key.model for effect in self.all(fx.Evict)]

    @property
    def restores(self):
        return [effect.key.model for effect in self.all(fx.Restore)]

    def notices(self, kind):
        return [notice.text for notice in self.all(fx.Notice) if notice.kind == kind]


def key(model):
    return ModelKey("llm", model)
