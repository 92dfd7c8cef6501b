"""Seeded worlds against the oracle. `make soak` runs many more."""

import pytest

from gpu_broker.core.handover import Handover
from gpu_broker.core.leases import Leases
from gpu_broker.core.memory.ledger import Ledger
from gpu_broker.core.memory.tally import Account
from gpu_broker.core.restores.debts import Debts
from gpu_broker.core.restores.payer import Restores
from support.sim import World, run_seeds

HARD = (252, 264, 300, 494, 788, 907, 1386, 1601, 1959, 2335, 3625, 3918, 4233, 4278, 4479, 4769, 6059)
HARD += (11544, 12668, 14745, 16831, 17229, 17899, 19183, 19978, 20131, 24358, 25400, 28214)
HARD += (30733, 33815, 36230, 42335, 48965, 6192, 52023, 902247, 909355, 2008315)
HOLDERS_ENDS = ("dies", "pauses", "keeps some", "frees late", "cancel")
FAULTS = ("server_dies", "server_errs", "evict_failed", "restore_delayed", "StrangerCame", "half listed", "shared chip")


def test_seeded_worlds_keep_the_promises_with_few_excuses():
    happened, failures = run_seeds([*range(200), *HARD])
    assert failures == {}, "see one with: PYTHONPATH=tests python -m support.sim --trace SEED"
    assert [fault for fault in (*HOLDERS_ENDS, *FAULTS) if not happened[fault]] == []
    excused = sum(count for what, count in happened.items() if what.startswith("excused"))
    assert excused < 0.03 * sum(happened[effect] for effect in ("Granted", "Admit", "Evict", "Restore"))


def test_a_seed_always_gives_the_same_history():
    assert World(7).run() == World(7).run()


@pytest.mark.parametrize(
    ("owner", "guard", "complaint"),
    [
        (Ledger, "restore_obstacle", "restored on top of a holder"),
        (Ledger, "obstacle", "promised to a holder was lent"),
        (Ledger, "shortfall_mib", "evicted though both fit"),
        (Handover, "_settle", "granted"),
        (Handover, "_drain", "evicted under an answer"),
        (Restores, "pay", "never came back"),
        (Debts, "protect_from", "is no longer owed"),
        (Leases, "bypassed", "never came back"),
        pytest.param(Account, "review", "blamed for memory that has gone", marks=pytest.mark.slow),
    ],
)
def test_oracle_notices_a_missing_guard(monkeypatch, owner, guard, complaint):
    monkeypatch.setattr(owner, guard, lambda *_, **__: None)
    assert any(complaint in why for seed in (*HARD, *range(200)) for why in run_seeds([seed])[1].values())
