"""The promises, judged by what is truly on the simulated cards.

A broken promise is excused only by what no list or reading could have told, as `sim_evidence.py` works it out, and each
excuse that is used is counted by name. A model that is not back is never excused unless the broker still owes it.
"""

from dataclasses import dataclass

from gpu_broker.core import effects as fx
from gpu_broker.core.facts import HOST, ModelKey

from .sim_evidence import CONTEXT_MIB, IDLE_POLL_S, SETTLE_S, Change, Evidence

LONGEST_WAIT_S = 120
BROKERS_DOING = ("evict", "reload", "restore", "caption")


@dataclass(eq=False)
class Wish:
    """A request for a model, or a holder's for room."""

    key: ModelKey = None
    is_users: bool = True
    is_inert: bool = False
    seemed_loaded: bool = False  # when it passed, no list could have shown that it would load anything
    holder: object = None
    need: int | None = None
    is_growth: bool = False
    asked_at: float = 0
    broker: object = None  # the one that answered


@dataclass
class Due:
    """How a model of the user's must end up."""

    pinned: bool = False
    whole: bool = False


class Oracle:
    def __init__(self, world):
        self.world, self.wishes = world, {}
        self.evidence = Evidence(world)
        self._waiting, self._running = [], []
        self._evict_asked = {}  # a model's memory may go at any time from then on
        self._users = set()  # the models that are the user's, as far as the broker could know
        self._due = {}  # those that the broker took away, or caused to be
        self._ever_wanted, self._ever_captioned, self._ever_due = set(), set(), set()
        self._together, self._would_not_unload, self._granted_blind = set(), set(), set()

    def _models(self, card=None):
        return {it.owner.key: it.owner for it in self.world.memory if it.kind == "model" and card in (None, it.card)}

    def _on(self, card, *kinds):
        return [memory for memory in self.world.memory if memory.card == card and memory.kind in kinds]

    def _server(self, key):
        return self.world.servers[key.server]

    def _holders(self, card):
        return [it for it in self.world.holders if it.card == card and it.state == "holding"]

    def _broken(self, complaint, **excuses):
        """Fail, unless one of the excuses holds."""
        excuse = next((name for name, holds in excuses.items() if holds), None)
        assert excuse, complaint
        self.world.say("EXCUSED", complaint, excuse)
        self.world.counts[f"excused: {complaint.partition(':')[0]} ({excuse})"] += 1

    # What the world reports

    def begin(self):
        self._users = set(self._models())
        self._ever_wanted = set(self._users)

    def asked(self, wish):
        wish.asked_at = self.world.now
        self._waiting.append(wish)

    def cancelled(self, wish):
        self._waiting.remove(wish)

    def answering(self, wish):
        if wish.is_users and wish.broker is self.world.arbiter:
            self._users.add(wish.key)

    def answered(self, wish):
        self._running = [other for other in self._running if other is not wish]

    def eviction_failed(self, key):
        self._would_not_unload.add(key)

    @property
    def has_never_seen_a_card(self):
        return self.evidence.is_blind() and self.evidence.restarted_at > self.world.driver_fails_until - 4

    def restarted(self):
        self._running = []
        self.evidence.restarted()
        self._ever_wanted |= {key for key, model in self._models().items() if not model.is_ready}

    def changed(self, memory, mib):
        self.evidence.changes.append(Change(self.world.now, self.world.now, memory, mib))

    def loading(self, model, seconds):
        now, memory = self.world.now, model.memory
        is_announced = model.cause != "direct" and not self.evidence.has_just_gone(model.key)
        self.evidence.changes.append(
            Change(now, now + seconds, memory, memory.mib, is_announced or model.cause == "restore")
        )
        (self._ever_captioned if model.cause == "caption" and is_announced else self._ever_wanted).add(model.key)

    def dropped(self, model, cause, lag_s):
        key, now = model.key, self.world.now
        self._together |= {(key, other) for other in self._models()} | {(other, key) for other in self._models()}
        began = self._evict_asked.pop(key, now) if cause == "evict" else now
        self.evidence.changes.append(
            Change(began, now + lag_s, model.memory, -model.memory.mib, cause in ("evict", "reload"))
        )
        is_unheard_of = model.cause == "direct" or (
            model.cause == "chat" and self._server(key).errs_until > model.ready_at
        )
        was_known = not is_unheard_of or self.evidence.is_listed(model)
        if cause in BROKERS_DOING and key in self._users and was_known:
            due = self._due.setdefault(key, Due())
            due.pinned |= model.pinned and key not in self._ever_due
            due.whole |= model.is_whole and key not in self._ever_due
            self._ever_due.add(key)
        elif cause not in BROKERS_DOING and model.is_ready:
            self._users.discard(key)
            self._due.pop(key, None)
        elif key not in self._due:
            self._users.discard(key)

    def cause_of_load(self, key):
        """A server that loads nothing unasked is told to by the same effect as a restore."""
        wishes = [it for it in self._waiting if it.key == key and not self._server(key).autoloads]
        return "restore" if not wishes else "chat" if any(it.is_users for it in wishes) else "caption"

    # Effects

    def judge(self, effect):
        wish = self.wishes.get(getattr(effect, "id", None))
        if wish:
            wish.broker = self.world.arbiter
            self._waiting = [other for other in self._waiting if other is not wish]
        match effect:
            case fx.Refuse():
                is_strict = effect.code == "cannot_evict" and not wish.holder.best_effort and self._would_not_unload
                assert is_strict or effect.code in ("load_failed", "withdrawn"), (
                    f"a waiter was failed: {effect.message}"
                )
            case fx.Granted():
                self._granted(effect, wish)
            case fx.Admit():
                self._admitted(effect, wish)
            case fx.Evict():
                self._evict_asked[effect.key] = self.world.now
                self._evicting(effect.key)
            case fx.Restore():
                self._restoring(effect)
            case fx.LeaseEnded():
                for holder in self.world.holders:
                    if holder.lease == effect.lease_id and holder.state == "holding":
                        holder.state, holder.ended = "expired", self.world.now

    def _granted(self, effect, wish):
        holder, card, need = wish.holder, wish.holder.card, wish.need
        assert effect.device == card, "a lease that named no device is not on the largest GPU"
        assert all(it is holder for it in self._holders(card)), "two holders on one card"
        had = max(holder.memory.mib, holder.need or 0) if wish.is_growth else 0
        holder.need = need
        if not wish.is_growth:
            holder.lease, holder.since, holder.state = effect.id, self.world.now, "holding"
        if effect.free_mib is None:
            self._granted_blind.add(holder)
        models = self._models(card).values()
        short = self.world.cards[card] if need is None else need - had - self.world.free(card)
        if need:
            short = max(short, need + sum(it.memory.mib for it in models) - self.world.cards[card])
        if short <= 0:
            return
        unsure = self._unsure_of_room(card, need, short, effect) if need else {}
        for model in models:
            if model.memory.mib and model.key.model not in self._server(model.key).keep:
                self._left(model, effect, wish, unsure)
        if effect.warnings or wish.is_growth:
            return
        if need:
            self._broken("granted less than the need, with no warning", blind=effect.free_mib is None, **unsure)
        elif effect.free_mib is not None:
            self._check_memory_is_back(holder)

    def _unsure_of_room(self, card, need, short, effect):
        evidence, models = self.evidence, self._models(card).values()
        taken = evidence.taken_mib(card, SETTLE_S if effect.evicted else 0)
        missized = sum(evidence.too_small_mib(it.key) for it in models)
        missized += sum(evidence.too_large_mib(key) for key in effect.evicted)
        listed = sum(it.memory.mib for it in models if evidence.is_given(it.key))
        lists_show_it = listed + need > self.world.cards[card] + taken + missized
        return {
            "just_taken": taken >= short,
            "missized": taken + missized >= short,
            "unlisted": not all(map(evidence.is_listed, models)),
            "hidden": self.world.hides_models and not lists_show_it,
        }

    def _left(self, model, effect, wish, unsure):
        key, evidence = model.key, self.evidence
        if key in self._would_not_unload and wish.holder.best_effort and (effect.warnings or wish.is_growth):
            return
        self._broken(
            f"granted without room, and a model was left: {key}",
            not_yet_listed=not evidence.is_listed(model),
            seemed_elsewhere=evidence.may_seem_elsewhere(key),
            would_not_unload_before=wish.is_growth and key in self._would_not_unload,
            **unsure,
        )

    def _check_memory_is_back(self, holder):
        evidence, card = self.evidence, holder.card
        dropped = [it for it in self._on(card, "dropped") if it.mib > CONTEXT_MIB]
        for key in [it.owner.key for it in dropped]:
            recent = evidence.since(self.world.now - evidence.lag_s - SETTLE_S - IDLE_POLL_S)
            self._broken(
                "granted before a model's memory was back",
                hidden=self.world.hides_models,
                never_listed=any(it.key == key and it.mib > 0 and not it.is_announced for it in recent),
                no_reading_before=self.world.now - evidence.first_reading_at < 2,
                others_left=any(it.mib < 0 and it.key != key and not it.is_announced for it in recent),
                missized=any(it.key and evidence.too_small_mib(it.key) for it in recent),
                seemed_elsewhere=evidence.may_seem_elsewhere(key),
                server_errs=self._server(key).errs_until > self.world.now - evidence.lag_s,
            )
            self._granted_blind.add(holder)  # what it takes cannot be told from what is still to leave
        for memory in self._on(card, "holder"):
            if memory.mib > max(CONTEXT_MIB, memory.owner.peak / 4):
                self._overlooked(memory.owner, "granted on a holder, unwarned", is_quarter_allowed=True)

    def _overlooked(self, holder, complaint, *, is_quarter_allowed, **excuses):
        evidence = self.evidence
        seen = holder.memory.mib - evidence.unseen_mib(holder)
        is_quarter_allowed |= holder.card == HOST or holder.state == "expired"
        self._broken(
            complaint,
            **excuses,
            granted_blind=holder in self._granted_blind,
            others_moved=seen <= CONTEXT_MIB,
            seemed_mostly_back=is_quarter_allowed and seen <= evidence.seeming_peak_mib(holder) / 4,
        )

    def _admitted(self, effect, wish):
        key = wish.key = ModelKey(wish.key.server, effect.fallback or wish.key.model)
        wish.is_users &= not effect.fallback
        recent = self.evidence.since(self.world.now - self.evidence.lag_s)
        wish.seemed_loaded = any(it.key == key and it.mib < 0 and not it.is_announced for it in recent)
        wish.seemed_loaded |= key in self._models()  # a direct chat may push it out a moment later
        server = self._server(key)
        is_up = not (wish.is_inert or server.is_dead or server.errs)
        if is_up and key not in self._models() and not any(other.key == key for other in self._running):
            if not server.autoloads:
                self._broken(
                    "a request passed to a server that will not load its model",
                    just_gone=self.evidence.has_just_gone(key),
                    server_was_away=max(server.dead_until, server.errs_until) > self.world.now - 2 * IDLE_POLL_S,
                )
            self._loading(key, is_restore=False)
        self._running.append(wish)
        if wish.is_users:
            self._ever_wanted.add(key)
        elif key not in self._models() or not self.evidence.is_listed(self._models()[key]):
            self._ever_captioned.add(key)
        if not wish.is_users and server.errs_until > self.world.now - self.evidence.lag_s - IDLE_POLL_S:
            self._ever_wanted.add(key)  # with no list, it may have been the user's

    def _loading(self, key, *, is_restore):
        world, evidence, card = self.world, self.evidence, self._server(key).card
        size, models = evidence.size(key), self._models(card)
        unknown = {
            "seemed_elsewhere": evidence.may_seem_elsewhere(key),
            "just_gone": evidence.has_just_gone(key) and not is_restore,
        }
        for holder in self._holders(card):
            if is_restore:
                self._broken("restored under a lease", **unknown)
            listed = [it for it in models.values() if evidence.is_known(it)]
            over = (holder.need or world.cards[card]) + sum(it.memory.mib for it in listed) + size - world.cards[card]
            if over > 0:
                moved = {it.key for it in evidence.since(holder.since, card) if it.key}
                missized = sum(map(evidence.too_small_mib, {key, *models})) + sum(map(evidence.too_large_mib, moved))
                self._broken(
                    "memory promised to a holder was lent",
                    **unknown,
                    missized=holder.need and over <= missized,
                    others_seemed_elsewhere=holder.need and any(map(evidence.may_seem_elsewhere, models)),
                    hidden=holder.need and world.hides_models and not all(map(evidence.is_sized, models)),
                )
        short = size - world.free(card) - (models[key].memory.mib if key in models else 0)
        for memory in self._on(card, "holder") if short > 0 else ():
            if memory.mib > CONTEXT_MIB and memory.owner.state != "holding":
                self._on_top_of(memory.owner, key, short, unknown, is_restore=is_restore)

    def _on_top_of(self, holder, key, short, unknown, *, is_restore):
        evidence, mib = self.evidence, holder.memory.mib
        is_small_rest = mib <= holder.peak / 4
        was_partial = key not in self._due or not self._due[key].whole
        has_had_its_time = holder.state == "released" and self.world.now - holder.ended >= SETTLE_S
        if (is_small_rest and was_partial) if is_restore else (has_had_its_time or is_small_rest):
            return
        taken = evidence.taken_mib(holder.card, 0 if is_restore else IDLE_POLL_S, but=holder.memory)
        gave_back = evidence.seeming_peak_mib(holder) - mib + evidence.unseen_mib(holder)
        self._overlooked(
            holder,
            f"{'restored' if is_restore else 'loaded'} on top of a holder: it has {holder.state}",
            is_quarter_allowed=was_partial or not is_restore,
            **unknown,
            just_taken=taken >= short,
            missized=taken + evidence.too_small_mib(key) >= short,
            hidden=self.world.hides_models,
            seemed_to_give_back=not is_restore and holder.need and gave_back >= 0.75 * holder.need,
        )

    def _restoring(self, effect):
        key, evidence, card = effect.key, self.evidence, self._server(effect.key).card
        assert not (effect.reload and any(it.key == key for it in self._running)), "reloaded under an answer"
        is_restore = self.cause_of_load(key) == "restore"
        if is_restore:
            self._ever_wanted.add(key)
        if key in self._models() and not effect.reload:
            return
        self._loading(key, is_restore=is_restore)
        models = self._models(card).values()
        room = self.world.cards[card] - sum(it.memory.mib for it in models if it.key != key)
        later = [it for it in models if it.key not in {key, *self._ever_due} and (key, it.key) not in self._together]
        later = [it for it in later if it.cause != "restore"]
        is_whole = key in self._due and self._due[key].whole
        if is_restore and is_whole and room < evidence.size(key) and later:
            self._broken(
                "restored onto other models",
                not_yet_listed=not all(map(evidence.is_listed, models)),
                unplaced=not evidence.is_placed(key),
                its_file_has_room=not evidence.is_sized(key) and room >= 0.9 * evidence.size(key),
                missized=evidence.too_small_mib(key) or evidence.has_just_gone(key),
                hidden=self.world.hides_models,
                blind=evidence.is_blind(),
            )

    def _evicting(self, key):
        server, evidence, model = self._server(key), self.evidence, self._models().get(key)
        assert key.model not in server.keep, "a kept model was evicted"
        assert not any(it.key == key for it in self._running), "evicted under an answer"
        if model is None or key not in self._users:
            return
        cards = [server.card] if evidence.is_placed(key) else list(self.world.cards)
        loads = [it for it in evidence.changes if it.key == key and it.mib >= 0]
        has_bypassed = any(not it.is_announced or it.began < server.errs_until for it in loads)
        if has_bypassed and any(map(self._holders, cards)):
            return
        wishes = [it for it in self._waiting if it.holder and it.holder.card in cards]
        if wishes and not all(wish.need and self._spare_mib(wish) >= 0 for wish in wishes):
            return
        if evidence.restarted_at > 0 and any(map(self._holders, cards)):
            self._broken("evicted for a holder", seemed_a_stranger_after_a_restart=True)
        elif wishes:
            self._needlessly(min(wishes, key=lambda it: (not it.is_growth, self._spare_mib(it))), key)
        else:
            self._broken("evicted for nobody", seemed_a_captions=key in self._ever_captioned)

    def _spare_mib(self, wish):
        holder = wish.holder
        return self.world.free(holder.card) + holder.memory.mib - wish.need

    def _needlessly(self, wish, key):
        """A growth goes by what was free at the grant, less what has been loaded since."""
        evidence, holder, spare = self.evidence, wish.holder, self._spare_mib(wish)
        since = holder.since if wish.is_growth else self.world.now
        freed = evidence.freed_mib(holder.card, self.world.now - since)
        self._broken(
            "evicted though both fit",
            blind=evidence.is_blind() or holder in self._granted_blind,
            just_freed=freed > spare,
            missized=freed + sum(map(evidence.too_large_mib, self._models())) > spare,
            unplaced=(wish.is_growth or self.world.hides_models) and not all(map(evidence.is_placed, self._models())),
            seemed_a_captions=key in self._ever_captioned,
            server_errs=any(it.errs_until > self.world.now - evidence.lag_s for it in self.world.servers.values()),
        )

    # Every second, and the end

    def check_now(self):
        now, evidence = self.world.now, self.evidence
        for wish in self._waiting:
            assert now - wish.asked_at < LONGEST_WAIT_S, f"starved: {wish.key or 'a holder'}"
        for key, model in self._models().items():
            if model.cause != "direct" or key in self._ever_captioned or not evidence.is_listed(model):
                continue
            if now - model.ready_at > evidence.lag_s + IDLE_POLL_S:
                self._users.add(key)
            holders = self._holders(model.memory.card)
            has_spilled_under_one = not model.is_whole and any(it.since < model.memory.taken_at for it in holders)
            if has_spilled_under_one and evidence.restarted_at < model.memory.taken_at and key not in self._ever_due:
                self._users.add(key)
                self._due[key] = Due(model.pinned, whole=True)
                self._ever_due.add(key)

    def _missing(self):
        """Yield the user's models that are not back as they were though they could be, each with the room to spare."""
        for key, due in self._due.items():
            server, model = self._server(key), self._models().get(key)
            if model and model.is_ready and model.pinned < due.pinned:
                yield key, self.world.cards[server.card]
            elif not (model and model.is_ready and model.is_whole >= due.whole):
                others = [it for it in self._models(server.card).values() if it.key != key]
                theirs = [
                    it for it in others if it.key in self._ever_wanted or it.key.model in self._server(it.key).keep
                ]
                room = self.world.cards[server.card] - sum(it.memory.mib for it in theirs)
                room -= sum(it.mib for it in self._on(server.card, "program"))
                is_full = sum(it.key.server == key.server for it in theirs) >= (server.capacity or 100)
                if room >= server.sizes[key.model] and not is_full:
                    yield key, room - server.sizes[key.model]

    def _blamed(self):
        devices = self.world.arbiter.snapshot(with_jobs=False).devices
        return [account for device in devices.values() for account in device.leftovers]

    def is_all_well(self):
        return not any(self._missing()) and not self._blamed()

    def end(self):
        evidence, saved = self.evidence, self.world.arbiter.dump()
        still_owed = {entry["key"] for entry in saved["debts"] + saved["returns"]}
        for key, spare in self._missing():
            assert key in still_owed, f"never came back, and is no longer owed: {key}"
            self._broken(
                f"never came back as it was: {key}",
                missized=not self._server(key).is_ollama and evidence.too_large_mib(key) > spare,
                seemed_elsewhere=evidence.may_seem_elsewhere(key),
                hidden=self.world.hides_models and not all(map(evidence.is_given, self._models())),
            )
        for account in self._blamed():
            [holder] = [it for it in self.world.holders if it.lease == account.lease_id]
            self._broken("blamed for memory that has gone", blurred=account.mib <= evidence.blurred_mib(holder))
