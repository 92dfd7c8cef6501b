"""Random histories against the promises of docs/architecture.md."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.facts import Rules
from support.sim import BIG, SIZES, SMALL, Sim

MODELS = ("chat", "vision", "small", "embed")  # together they fit the large card
priorities, picks = st.sampled_from([1, 5, 10]), st.integers(0, 100)


def pick(items, number):
    return list(items)[number % len(items)]


class Histories(RuleBasedStateMachine):
    @initialize(
        resident=st.sets(st.sampled_from(MODELS)), slots=st.sampled_from([None, 1, 2]), lag=st.sampled_from([0, 1])
    )
    def start(self, resident, slots, lag):
        sim = self.sim = Sim(
            *sorted(resident),
            cards={BIG: 24576, SMALL: 6144},
            rules=Rules(hold_s=200),
            auto=False,
            devices=frozenset({BIG}),
            learn=False,
            keep=frozenset({"embed"}),
            max_concurrent=slots,
        )
        sim.lag_s, sim.on_effect = lag, self.check
        self.ids, self.needs, self.waiters = map(str, itertools.count()), {}, []
        self.users, self.owed, self.occupant = set(resident), set(), None

    def check(self, effect):
        sim = self.sim
        holder = sim.state.devices[BIG].holder
        if isinstance(effect, fx.Evict):
            name, claim = effect.key.model, sim.state.claims.get(sim.state.evicting[effect.key])
            assert name != "embed", "promise 4: the keep list"
            assert not sim.state.in_use(effect.key), "an answer in flight was evicted under"
            if claim:
                assert claim.device == BIG, "promise 4: another device"
                assert claim.need_mib is None or sim.free(BIG) < claim.need_mib, "promise 4: both fit"
            self.owed |= {name} & self.users
        if isinstance(effect, fx.Restore):
            assert not holder, "promise 2: restored on top of a holder"
            self.check_fits(effect.key.model)
        if isinstance(effect, fx.Admit):
            model = sim.requests[effect.id].model
            self.check_fits(model)
            if sim.state.running[effect.id].restore:
                self.users.add(model)
            if holder and model not in sim.resident:
                models = sum(placed.size for placed in sim.resident.values()) + SIZES[model]
                assert holder.need_mib and models + holder.need_mib <= 24576, "promise 3: promised memory was lent"
        if isinstance(effect, fx.Granted) and effect.device == BIG:
            models = sum(placed.size for name, placed in sim.resident.items() if name != "embed")
            assert not models or (self.needs[effect.id] or 24576) + models <= 24576, "promise 1: granted with no room"

    def check_fits(self, model):
        sim = self.sim
        if self.occupant and model not in sim.resident:
            assert SIZES[model] <= sim.free(BIG), "promises 2 and 3: loaded on top of a holder's weights"

    def new_id(self):
        self.waiters.append(next(self.ids))
        return self.waiters[-1]

    @rule(device=st.sampled_from([BIG, BIG, SMALL]), need=st.sampled_from([None, 3000, 12000]), priority=priorities)
    def acquire(self, device, need, priority):
        lease = self.new_id()
        self.needs[lease] = need
        self.sim.acquire(lease, device, need_mib=need, priority=priority, ttl_s=20, wait_s=100)

    @rule(model=st.sampled_from(MODELS), priority=priorities, restore=st.booleans(), own=st.booleans())
    def ask(self, model, priority, restore, own):
        holder, request = self.sim.state.devices[BIG].holder, self.new_id()
        self.sim.ask(request, model, priority=priority, restore=restore, lease_id=holder.id if own and holder else None)
        if own and holder and request in self.sim.state.held:
            assert self.sim.state.held[request].behind is None, "promise 5: it waits on its own lease"

    @precondition(lambda self: self.sim.state.devices[BIG].holder and not self.occupant)
    @rule()
    def holder_loads_its_weights(self):
        holder = self.sim.state.devices[BIG].holder
        self.occupant, self.sim.other[BIG] = holder.id, min(holder.need_mib or 24576, self.sim.free(BIG))
        self.sim.wait(0.3)

    @rule()
    def weights_go(self):
        self.occupant, self.sim.other[BIG] = None, 0

    @precondition(lambda self: self.sim.state.leases or self.sim.state.claims)
    @rule(number=picks, more_coming=st.booleans())
    def release_or_withdraw(self, number, more_coming):
        lease = pick([*self.sim.state.leases, *self.sim.state.claims], number)
        if lease in self.sim.state.leases and self.sim.state.leases[lease].device == BIG:
            self.weights_go()
        self.sim.release(lease, more_coming=more_coming)

    @precondition(lambda self: self.sim.state.leases)
    @rule(number=picks, idle=st.booleans())
    def renew(self, number, idle):
        self.sim.renew(pick(self.sim.state.leases, number), idle)

    @precondition(lambda self: self.sim.state.running or self.sim.state.held)
    @rule(number=picks, kind=st.sampled_from([ev.RequestEnded, ev.RequestEnded, ev.Progressed]))
    def request_goes_on_or_hangs_up(self, number, kind):
        self.sim.send(kind(pick([*self.sim.state.running, *self.sim.state.held], number)))

    @precondition(lambda self: self.sim.pending)
    @rule(number=picks, fails=st.sampled_from([False, False, False, True]))
    def slow_effect_ends(self, number, fails):
        effect = self.sim.pending.pop(number % len(self.sim.pending))
        if not fails:
            self.sim.send(self.sim.outcome(effect))
        elif isinstance(effect, fx.Evict):
            self.sim.send(ev.EvictEnded(effect.key, gone=False, error="stuck"))
        else:
            self.sim.send(ev.RestoreEnded(effect.key, "failed"))

    @rule(seconds=st.sampled_from([1, 1, 6, 31]))
    def time_passes(self, seconds):
        self.sim.wait(seconds, step=1)

    @rule()
    def clock_jumps(self):
        leases = set(self.sim.state.leases)
        self.sim.now += 5000
        self.sim.send(ev.ClockJumped())
        assert leases <= set(self.sim.state.leases)

    @rule(name=st.sampled_from(["llm", "comfyui"]), granted=st.booleans())
    def preference_changes(self, name, granted):
        self.sim.send(ev.GrantChanged(name, granted))

    @invariant()
    def every_wait_has_a_deadline_and_a_reason(self):
        state = self.sim.state
        for waiter in (*state.claims.values(), *state.held.values()):
            assert state.now <= waiter.deadline + 2 and waiter.waiting_for != "its turn"
        server = state.servers["llm"]
        assert server.running == len(state.running) <= (server.rules.max_concurrent or 1000)

    def teardown(self):
        """Once everyone behaves, every waiter is served or failed and all that was evicted is back."""
        if not hasattr(self, "sim"):
            return
        sim = self.sim
        self.weights_go()
        for _ in range(300):
            sim.complete()
            for request in list(sim.state.running):
                sim.end(request)
            for lease in list(sim.state.leases):
                sim.release(lease)
            sim.wait(1, step=1)
            if not (sim.state.jobs.open or sim.state.debts or sim.pending):
                break
        assert all(sim.state.jobs.get(waiter).state in ("completed", "failed") for waiter in self.waiters)
        given_up = {text.partition(" ")[0] for text in sim.notices("restore_failed")}
        assert self.owed - given_up <= set(sim.resident), "promise 2: a restore was lost"


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=300, stateful_step_count=50, derandomize=True, report_multiple_bugs=False, deadline=None
)
