"""The arbiter in a seeded world that moves by itself, in which every answer comes late and out of order.

The world keeps the truth: who holds what on each card. `oracle.py` judges each effect by that truth.

    python -m support.sim STOP          seeds 0 to STOP - 1
    python -m support.sim START STOP
    python -m support.sim --trace SEED
"""

import argparse
import heapq
import itertools
import random
import sys
import time
from collections import Counter

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.arbiter import Arbiter
from gpu_broker.core.facts import HOST, ModelKey, Reading, Rules
from gpu_broker.service import journal

from .oracle import Oracle, Wish
from .sim_parts import Holder, Memory, Server

BIG, SMALL = "GPU-big", "GPU-small"
MACHINES = [{BIG: 24576}] * 4 + [{BIG: 24576, SMALL: 10240}] * 5 + [{HOST: 24576}]
RULES = Rules(drain_s=2, turn_s=2, hold_s=600)
CALM_S = 60  # for everything to come back, once nobody wants anything


class World:
    def __init__(self, seed, trace=False):
        rng = self.rng = random.Random(seed)
        self.now, self.trace, self.counts = 0.0, trace, Counter()
        self._agenda, self._ids = [], itertools.count()
        self.cards = rng.choice(MACHINES)
        self.largest = next(iter(self.cards))
        self.memory, self.holders, self.answering, self.verdicts = [], [], Counter(), {}
        self.lateness_s = rng.choice([0.01, 0.1, 0.4])
        self.hides_models = rng.random() < 0.08
        self.names_processes = rng.random() < 0.3 and HOST not in self.cards
        self.driver_starts = rng.choice([0, 0, 0, 2.5])
        self.driver_fails_until = -100.0
        self.oracle = Oracle(self)
        homes = {"ollama": self.largest} | ({"router": rng.choice(list(self.cards))} if rng.random() < 0.6 else {})
        self.servers = {name: Server(self, name, card) for name, card in homes.items()}
        self.take(self.largest, rng.choice([0, 300, 1100]), "program")
        for server in self.servers.values():
            for name in rng.sample(list(server.sizes), min(rng.randint(1, 3), server.capacity or 3, len(server.sizes))):
                if server.sizes[name] <= self.free(server.card):
                    server.put(name, "start", pinned=server.is_ollama and rng.random() < 0.5).ready_at = -100
        self.oracle.begin()
        self.counts.update({"shared chip": HOST in self.cards, "half listed": self.servers["ollama"].lists_half})
        self.arbiter, self.abandoned, self.busy = None, set(), 0

    # Time and memory

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._ids), action))

    def spawn(self, steps):
        """Run a generator that yields its pauses."""

        def step():
            pause = next(steps, None)
            if pause is not None:
                self.after(pause, step)

        step()

    def late(self):
        return self.rng.random() * self.lateness_s

    def free(self, card):
        return self.cards[card] - sum(it.mib for it in self.memory if it.card == card)

    def take(self, card, mib, kind, owner=None):
        self.memory.append(Memory(card, min(mib, self.free(card)), kind, owner, self.now))
        return self.memory[-1]

    def resize(self, memory, mib):
        """Let a holder or a program have this much, as far as the card allows."""
        change = min(mib - memory.mib, self.free(memory.card))
        memory.mib += change
        self.say("MEMORY", memory.card, memory.kind, change)
        self.oracle.changed(memory, change)

    def free_after(self, seconds, memory):
        def free():
            if memory.kind != "dropped":
                self.resize(memory, 0)
            self.memory.remove(memory)

        if seconds:
            self.after(seconds, free)
        else:
            free()

    def say(self, *things):
        if self.trace:
            print(f"{self.now:7.2f}", *things)

    # The broker's side

    def start_broker(self):
        saved = self.arbiter and journal.decode(journal.encode(self.arbiter.dump()))
        self.arbiter, self.abandoned = Arbiter(RULES, now=self.now), set()
        self.say("START", saved)
        if saved:
            self.arbiter.load(saved)
            self.oracle.restarted()
        for server in self.servers.values():
            self.send(ev.ServerFound(server.rules))
        for holder in self.holders:
            if holder.is_renewing:
                self.send(ev.RenewOpened(holder.lease))

    def send(self, event, to=None):
        """An answer to a broker that has since been killed is lost."""
        if to not in (None, self.arbiter):
            return
        if self.trace and not isinstance(event, ev.Tick | ev.Progressed):
            self.say("  ", event)
        for effect in self.arbiter.handle(event, self.now):
            if type(effect) is fx.Look:
                self.spawn(self._look(effect, self.arbiter))
            elif type(effect) is fx.Measure:
                self.spawn(self._measure(effect, self.arbiter))
            else:
                self._carry_out(effect)

    def _carry_out(self, effect):
        self.say("=>", effect, self.trace and [(it.card, it.kind, it.mib) for it in self.memory])
        self.counts[getattr(effect, "kind", type(effect).__name__)] += 1
        self.oracle.judge(effect)
        match effect:
            case fx.Evict():
                self.spawn(self._evict(effect.key, self.arbiter))
            case fx.Restore():
                self.spawn(self._restore(effect, self.arbiter))
            case fx.Abandon():
                self.abandoned.add(effect.key)
            case fx.Granted() | fx.Admit() | fx.Refuse():
                self.verdicts[effect.id] = effect

    def _look(self, effect, broker):
        yield self.late()
        seen = self.servers[effect.server].listing(effect.epoch)
        yield self.late()
        self.send(seen, broker)

    def _readings(self):
        readings = [] if HOST in self.cards else [Reading(HOST, HOST, 64000, 50000)]
        for card, total in self.cards.items():
            free = self.free(card)
            if self.hides_models:
                free += sum(it.mib for it in self.memory if it.card == card and it.kind in ("model", "dropped"))
            if card == HOST or self.now >= self.driver_fails_until:
                readings.append(Reading(card, card, total, free, has_gpu=card == HOST))
        return readings

    def _measure(self, effect, broker):
        if self.now + 2 < self.driver_starts:
            yield 2
            self.send(ev.Measured(effect.epoch, []), broker)
            return
        yield max(self.late(), self.driver_starts - self.now)
        watched = [holder for holder in self.holders if holder.process in effect.processes]
        is_named = self.names_processes and self.now >= self.driver_fails_until
        running = {it.process: {it.card: it.memory.mib} if is_named else {} for it in watched if it.is_alive}
        ended = frozenset(holder.process for holder in watched if not holder.is_alive)
        measured = ev.Measured(effect.epoch, self._readings(), processes=running, ended_processes=ended)
        yield self.late()
        self.send(measured, broker)

    def _evict(self, key, broker):
        server = self.servers[key.server]
        self.abandoned.discard(key)
        yield 0.05 + self.late()
        while server.errs or ((model := server.models.get(key.model)) and (not model.is_ready or self.answering[key])):
            yield 0.2
        if model and self.now < server.will_not_unload_until:
            yield 2
            self.oracle.eviction_failed(key)
            self.send(ev.EvictEnded(key, gone=False, error=f"{key} is still loaded."), broker)
            return
        if model and broker is self.arbiter:  # a server acts sooner than a broker starts
            server.drop(key.model, self.rng.choice([0.01, 0.5, 1.5]), "evict")
        yield self.late()
        self.send(ev.EvictEnded(key), broker)

    def _restore(self, effect, broker):
        key, server = effect.key, self.servers[effect.key.server]
        cause = self.oracle.cause_of_load(key)
        self.abandoned.discard(key)
        yield self.late()
        while effect.reload and self.answering[key]:
            yield 0.2
        if effect.reload and key.model in server.models and broker is self.arbiter and not server.errs:
            server.drop(key.model, 0, "reload")
        pinned = bool(effect.recipe.get("pin"))
        is_there = yield from server.load(key.model, cause, pinned=pinned, is_wanted=lambda: broker is self.arbiter)
        yield self.late()
        abandoned = key in self.abandoned
        self.send(ev.RestoreEnded(key, "" if is_there or abandoned else "It failed.", abandoned=abandoned), broker)

    def _ticks(self):
        while True:
            yield max(self.arbiter.pace_s, self.rng.uniform(0.2, 1))  # the timer is late too
            self.send(ev.Tick())

    def ask(self, make_event, wish, give_up=None):
        """Ask until a broker answers, and return its verdict, or None after Cancel."""
        self.oracle.asked(wish)
        cancel_at = self.now + self.rng.uniform(0, 3) if give_up and self.rng.random() < 0.1 else float("inf")
        while True:
            broker, job = self.arbiter, f"job{next(self._ids)}"
            self.oracle.wishes[job] = wish
            self.send(make_event(job))
            while job not in self.verdicts and broker is self.arbiter:
                if self.now >= cancel_at:
                    self.counts["cancel"] += 1
                    self.oracle.cancelled(wish)
                    self.send(give_up(job))
                    return None
                yield 0.1
            if job in self.verdicts:
                return self.verdicts[job]

    # Everyone else

    def chat(self, server, model, seconds, *, restore=True, fallback=None):
        load, wish = server.load_of(model), Wish(key=ModelKey(server.name, model), is_users=restore)
        terms = {"restore": restore, "fallbacks": [server.load_of(fallback)] if fallback else []}
        wish.is_inert = load.inert
        verdict = yield from self.ask(
            lambda job: ev.RequestArrived(job, server.name, load, **terms), wish, ev.RequestEnded
        )
        if not isinstance(verdict, fx.Admit):
            return
        key, broker = wish.key, wish.broker
        if not load.inert and (server.autoloads or key.model in server.models):
            self.answering[key] += 1
            cause = "chat" if wish.is_users or wish.seemed_loaded else "caption"
            if (yield from server.load(key.model, cause, is_wanted=lambda: broker is self.arbiter)):
                self.oracle.answering(wish)
                for _ in range(round(seconds)):
                    self.send(ev.Progressed(verdict.id), broker)
                    yield 1 if broker is self.arbiter else 0
            self.answering[key] -= 1
        self.oracle.answered(wish)
        self.send(ev.RequestEnded(verdict.id), broker)

    def chatter(self, server, model):
        """One of two clients whose answers overlap, and outlast the drain, for as long as anyone wants a lease."""
        seconds = self.rng.choice([1, 3, 5])
        while any(holder.state == "asking" for holder in self.holders):
            yield from self.chat(server, model, seconds)
            yield 0.5 if server.is_dead or server.errs else 0.1

    def direct_chat(self):
        server = self.rng.choice(list(self.servers.values()))
        key = ModelKey(server.name, self.rng.choice(list(server.sizes)))
        self.answering[key] += 1
        if (yield from server.load(key.model, "direct", pinned=server.is_ollama and self.rng.random() < 0.3)):
            yield self.rng.uniform(0.5, 3)
        self.answering[key] -= 1

    def _allocate(self, holder, mib):
        self.resize(holder.memory, mib)
        holder.peak = max(holder.peak, holder.memory.mib)

    def hold(self, holder):
        rng, named = self.rng, holder.card if holder.card != self.largest or self.rng.random() < 0.7 else None
        terms = {"need_mib": holder.need, "ttl_s": 3, "process": holder.process, "best_effort": holder.best_effort}

        def asking(job):
            return ev.LeaseAsked(job, "comfyui", holder.card if self.oracle.has_never_seen_a_card else named, **terms)

        holder.memory = self.take(holder.card, 0, "holder", holder)
        verdict = yield from self.ask(asking, Wish(holder=holder, need=holder.need), ev.Released)
        if not isinstance(verdict, fx.Granted):
            holder.state = "left"
            return
        holder.is_renewing = True
        self.send(ev.RenewOpened(holder.lease))
        self._allocate(holder, holder.need or self.cards[holder.card] * 3 // 4)
        yield rng.uniform(1, 4)
        if rng.random() < 0.4:
            yield from self._next_node(holder)
        holder.is_renewing = False
        self.send(ev.RenewClosed(holder.lease))
        yield from self._end(holder, rng.choice(["frees", "frees", "frees late", "keeps some", "pauses", "dies"]))

    def _next_node(self, holder):
        need = holder.need
        if need and need < 9000:
            need = min(need + self.rng.choice([0, 1000, 7000]), self.cards[holder.card] - 1500)
        wish = Wish(holder=holder, need=need, is_growth=True)
        verdict = yield from self.ask(lambda job: ev.GrowthAsked(job, holder.lease, need or 1), wish, ev.Released)
        if isinstance(verdict, fx.Granted):
            self._allocate(holder, need or self.cards[holder.card] * 3 // 4)
            yield 1.5

    def _end(self, holder, ending):
        self.say("HOLDER", holder.lease, ending)
        self.counts[ending] += 1
        if ending == "dies":
            holder.is_alive = False
            self.free_after(0.5, holder.memory)
            yield 4
            return
        if ending == "pauses":
            yield self.rng.uniform(5, 12)
        if ending == "keeps some":
            self.resize(holder.memory, holder.memory.mib * self.rng.choice([2, 5, 10]) // 10)
        holder.state, holder.ended = "released", self.now
        lag_s = {"frees late": self.rng.uniform(0.2, 2), "keeps some": self.rng.uniform(6, 12)}.get(ending, 0)
        self.free_after(lag_s, holder.memory)
        self.send(ev.Released(holder.lease, more_coming=self.rng.random() < 0.1))
        yield lag_s

    def program(self):
        memory = self.take(self.rng.choice(list(self.cards)), 0, "program")
        self.resize(memory, self.rng.choice([1000, 1000, 6500, 11000]))
        yield self.rng.uniform(3, 20)
        self.free_after(0, memory)

    def driver_fails(self):
        """A lease names its card where the broker has never seen one, so this cannot come between the two."""
        while not any(it.reading.total_mib for it in self.arbiter.snapshot(with_jobs=False).devices.values()):
            yield 0.1
        self.driver_fails_until = self.now + self.rng.choice([0.5, 0.5, 3])
        yield 3

    def restart(self):
        self.start_broker()
        yield 0

    def server_dies(self):
        server, seconds = self.rng.choice(list(self.servers.values())), self.rng.choice([0.5, 3, 10])
        server.dead_until = self.now + seconds
        for name in list(server.models):
            server.drop(name, 0.5, "death")
        yield seconds

    def server_errs(self):
        seconds = self.rng.choice([1, 4, 17])
        self.rng.choice(list(self.servers.values())).errs_until = self.now + seconds
        yield seconds

    def unloads_fail(self):
        self.rng.choice(list(self.servers.values())).will_not_unload_until = self.now + 6
        yield 6

    def lifetime_ends(self):
        ollama = self.servers["ollama"]
        for model in [it for it in ollama.models.values() if it.is_ready and not (it.pinned or self.answering[it.key])][
            :1
        ]:
            ollama.drop(model.key.model, self.rng.choice([0.01, 0.5, 1.5]), "expiry")
        yield 0

    def _cast(self):
        """Yield everyone who takes part, each with the earliest time at which they may start."""
        rng = self.rng
        for number in range(rng.randint(1, 3)):
            card = rng.choice([self.largest, *self.cards])
            need = rng.choice([None, None, 3000, 8000, 8000 if card == SMALL else 16000])
            self.holders.append(Holder(card, need, rng.choice([None, f"process{number}"]), rng.random() < 0.5))
            yield 0, self.hold(self.holders[-1])
        for _ in range(rng.randint(0, 4)):
            server = rng.choice(list(self.servers.values()))
            fallback = "small" if server.is_ollama and rng.random() < 0.3 else None
            terms = {"restore": rng.random() < 0.7, "fallback": fallback}
            yield 0, self.chat(server, rng.choice(list(server.sizes)), rng.uniform(0, 3), **terms)
        if rng.random() < 0.15:
            yield from ((0, self.chatter(self.servers["ollama"], "chat")) for _ in range(2))
        faults = [
            (0.35, 4, self.program),
            (0.2, 4, self.driver_fails),
            (0.25, 4, self.restart),
            (0.2, 2, self.direct_chat),
            (0.1, 2, self.direct_chat),
            (0.1, 2, self.server_dies),
            (0.1, 2, self.server_errs),
            (0.15, 0, self.unloads_fail),
            (0.1, 2, self.lifetime_ends),
        ]
        for chance, earliest_s, fault in faults:
            if rng.random() < chance:
                self.counts[fault.__name__] += 1
                yield earliest_s, fault()

    def _play(self, delay_s, steps):
        yield delay_s
        yield from steps
        self.busy -= 1

    def run(self):
        self.start_broker()
        self.spawn(self._ticks())
        for earliest, steps in list(self._cast()):
            self.busy += 1
            self.spawn(self._play(earliest + self.rng.uniform(0, 10), steps))
        calm_since = checked = 0
        while self.busy or self.now < calm_since + CALM_S:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
            calm_since = self.now if self.busy else calm_since
            if self.now > checked + 1:
                checked = self.now
                self.oracle.check_now()
                if not self.busy and self.now > calm_since + 2 and self.oracle.is_all_well():
                    break
        self.oracle.end()
        return self.counts


def run_seeds(seeds):
    """Return what happened, in counts, and each failing seed's complaint."""
    counts, failures = Counter(), {}
    for seed in seeds:
        try:
            counts.update(World(seed).run())
        except Exception as error:  # noqa: BLE001
            failures[seed] = f"{type(error).__name__}: {error}".removeprefix("AssertionError: ").partition("\n")[0]
    return counts, failures


def main():
    parser = argparse.ArgumentParser(description="Run seeded worlds against the oracle.")
    parser.add_argument("start", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, help="the first seed that is not run; with --trace, the one that is")
    parser.add_argument("--trace", action="store_true", help="print all that happens in one world")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after about this long")
    parser.add_argument("--excuses", action="store_true", help="print each excuse that is used, with its seed")
    asked = parser.parse_args()
    if asked.trace:
        World(asked.stop, trace=True).run()
        return 0
    began, counts, failed, reached = time.monotonic(), Counter(), 0, asked.start
    while reached < asked.stop and time.monotonic() - began < asked.seconds:
        happened, failures = run_seeds([reached])
        counts.update(happened)
        failed += len(failures)
        for seed, why in failures.items():
            print(f"seed {seed}: {why}", flush=True)
        for what in happened:
            if asked.excuses and what.startswith("excused"):
                print(f"in {reached}, {what}")
        reached += 1
    print(dict(sorted(counts.items())))
    print(f"Seeds {asked.start} to {reached - 1}: {failed} failed, in {time.monotonic() - began:.0f} s.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
