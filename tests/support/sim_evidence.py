"""What the lists and the readings of a simulated world could have told, and what they could not.

A card's figure is one total. It says nothing of whose memory came or went, so two changes that fall between the same
two readings cannot be told apart, and neither can a holder's letting go from that of somebody who was there before it.
"""

from dataclasses import dataclass

from .sim_parts import ESTIMATE

CONTEXT_MIB = 900
IDLE_POLL_S, SETTLE_S = 4.5, 5  # the poll's 3 s, and the timer's lateness


@dataclass
class Change:
    """Memory that came or went at some time between two moments."""

    began: float
    ended: float
    memory: object
    mib: int
    is_announced: bool = False  # a model's move that the broker knew of from its start

    @property
    def key(self):
        return getattr(self.memory.owner, "key", None)

    @property
    def is_foreign(self):
        """Whether it was neither a holder's, who has an account, nor a move that the broker watched."""
        return self.memory.kind != "holder" and not self.is_announced


class Evidence:
    def __init__(self, world):
        self.world = world
        self.changes = []
        self.restarted_at = -100
        self.lag_s = 1.2 + 4 * world.lateness_s  # the age of a list or a reading, while the broker is busy

    def restarted(self):
        self.restarted_at = self.world.now
        for change in self.changes:
            change.is_announced &= change.ended + self.lag_s < self.world.now

    @property
    def first_reading_at(self):
        """When the driver could first answer this broker."""
        has_failed_since_the_start = self.restarted_at > self.world.driver_fails_until - 4
        failed_until = self.world.driver_fails_until if has_failed_since_the_start else -100
        return max(self.restarted_at, self.world.driver_starts or -100, failed_until)

    def since(self, moment, card=None):
        return [it for it in self.changes if it.ended > moment and card in (None, it.memory.card)]

    def taken_mib(self, card, within_s=0, but=None):
        """Return what was taken too lately for a reading to show it."""
        recent = self.since(self.world.now - self.lag_s - within_s, card)
        return sum(it.mib for it in recent if it.mib > 0 and not it.is_announced and it.memory is not but)

    def freed_mib(self, card, within_s=0):
        return -sum(it.mib for it in self.since(self.world.now - self.lag_s - within_s, card) if it.mib < 0)

    def has_just_gone(self, key):
        """Whether the last list may still have shown it."""
        server = self.world.servers[key.server]
        listed_at = self.world.now if server.errs_until < self.world.now - self.lag_s - IDLE_POLL_S else 0
        return any(it.key == key and it.mib <= 0 for it in self.since(listed_at - self.lag_s - IDLE_POLL_S))

    def is_listed(self, model):
        """Whether a list has had the time to show it."""
        server = self.world.servers[model.key.server]
        since = model.ready_at if server.is_ollama else model.memory.taken_at
        return max(since, server.errs_until, self.restarted_at) < self.world.now - self.lag_s

    def is_known(self, model):
        """Whether this broker has seen it listed, or has let it in."""
        was_away = self.world.servers[model.key.server].errs_until + self.lag_s > self.restarted_at > 0
        return self.is_listed(model) or not (model.cause == "direct" or was_away)

    def is_blind(self):
        return self.world.now < self.world.driver_fails_until + self.lag_s

    def is_sized(self, key):
        server = self.world.servers[key.server]
        return server.is_ollama and not server.lists_half

    def is_placed(self, key):
        return self.world.servers[key.server].is_configured or len(self.world.cards) == 1

    def is_given(self, key):
        return self.is_sized(key) and self.is_placed(key)

    def size(self, key):
        return self.world.servers[key.server].sizes[key.model]

    def company(self, key):
        """Return the changes that may have fallen between the same readings as one of this model's moves."""
        before_s, after_s = self.lag_s + IDLE_POLL_S, self.lag_s + SETTLE_S
        moves = [it for it in self.changes if it.key == key]
        return [
            other
            for other in self.changes
            if any(
                it is not other and it.began - before_s < other.ended and other.began < it.ended + after_s
                for it in moves
            )
            and not (other.key == key and other.is_announced)
        ]

    def mixed_in_mib(self, key):
        """Return how much of others' memory may have passed for this model's when it moved."""
        company = [it for it in self.company(key) if it.is_foreign or (it.key and not self.is_sized(it.key))]
        return sum(abs(it.mib) for it in company)

    def too_large_mib(self, key):
        estimated = 0 if self.is_sized(key) else (ESTIMATE - 1) * self.size(key)
        return estimated + self.mixed_in_mib(key)

    def too_small_mib(self, key):
        return 0 if self.is_sized(key) else min(self.size(key), self.mixed_in_mib(key))

    def may_seem_elsewhere(self, key):
        """Whether another card's figure moved when this model did, and its own may not have."""
        if self.is_placed(key):
            return False
        card = self.world.servers[key.server].card
        if self.world.hides_models:
            return any(it.card != card and it.mib for it in self.world.memory) or any(
                it.memory.card != card for it in self.changes
            )
        elsewhere = [it for it in self.company(key) if it.memory.card != card]
        gone = [it.memory.owner for it in elsewhere if it.memory.kind == "holder" and it.mib < 0]
        return any(it.is_foreign for it in elsewhere) or any(
            it.peak <= self.unseen_mib(it) + CONTEXT_MIB for it in gone
        )

    def unsure_mib(self, key):
        """Return how far a figure for this model on any one card may be out."""
        if not self.is_placed(key) or self.world.hides_models:
            return ESTIMATE * self.size(key) + self.mixed_in_mib(key)
        return (0 if self.is_sized(key) else (ESTIMATE - 0.5) * self.size(key)) + self.mixed_in_mib(key)

    def blurred_mib(self, holder):
        """Return how much the models that came or went since its grant may have blurred the holder's figure."""
        since = holder.since - self.lag_s - SETTLE_S
        keys = {it.key for it in self.since(since) if it.key}
        if self.restarted_at > since:
            keys |= {it.owner.key for it in self.world.memory if it.kind == "model"}
        near = [key for key in keys if not self.is_placed(key) or self.world.servers[key.server].card == holder.card]
        return sum(map(self.unsure_mib, near))

    def is_named(self, holder):
        return self.world.names_processes and holder.process

    def unseen_mib(self, holder):
        """Return how much of a holder's memory may seem to have gone though it has not."""
        if self.is_named(holder):
            return 0
        changes = [it for it in self.since(holder.since - self.lag_s, holder.card) if it.memory is not holder.memory]
        left = -sum(
            it.mib for it in changes if it.mib < 0 and not it.key and it.memory.taken_at < holder.since + self.lag_s
        )
        passing = sum(
            abs(it.mib) for it in changes if it.key and not it.is_announced and it.began < holder.since + self.lag_s
        )
        rounded = 256 if self.restarted_at > holder.since else 0
        return left + passing + rounded + self.blurred_mib(holder)

    def seeming_peak_mib(self, holder):
        """Return the most that the holder may have seemed to have: what others take during a lease looks like its."""
        if self.is_named(holder):
            return holder.peak
        changes = self.since(holder.since - self.lag_s, holder.card)
        others = sum(abs(it.mib) for it in changes if it.memory is not holder.memory and not it.is_announced)
        return holder.peak + others + self.blurred_mib(holder)
