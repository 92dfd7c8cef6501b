"""A holder's memory against its one baseline, while models of unknown size come and go."""

import pytest

from gpu_broker.core.memory.tally import Account, Baseline, Bounds, Status
from support.scene import BIG, key

DESKTOP = 1000
UNSURE, SURE = {(key("chat"), None): Bounds(0, 9000)}, {(key("chat"), None): Bounds(6000, 9000)}


def holding(mib, models=None, models_mib=0):
    holder = Account(device=BIG, name="comfyui", lease_id="L")
    holder.count(DESKTOP + models_mib, models or {}, None)
    holder.count(DESKTOP + models_mib + mib, models or {}, None)
    return holder


@pytest.mark.parametrize(("rise", "holders"), [(8000, 3000), (12000, 7000)])
def test_new_model_counts_for_the_most_that_it_may_hold(rise, holders):
    holder = holding(4000)
    holder.count(DESKTOP + 4000 + rise, UNSURE, None)
    assert holder.mib == holders


@pytest.mark.parametrize(("fall", "holders"), [(8000, 8000), (11000, 6000), (2000, 12000)])
def test_fall_with_a_models_going_is_the_models_and_no_less_than_it_must_have_held(fall, holders):
    holder = holding(8000, SURE, 9000)
    holder.count(DESKTOP + 17000 - fall, {}, None)
    assert holder.mib == holders


@pytest.mark.parametrize("first_seen_as", [UNSURE, {}])
def test_model_that_comes_and_goes_leaves_no_error_behind(first_seen_as):
    holder = holding(0)
    holder.count(DESKTOP + 8000, first_seen_as, None)
    holder.count(DESKTOP + 8000, UNSURE, None)
    holder.count(DESKTOP + 5000, {}, None)
    assert holder.mib == 5000


@pytest.mark.parametrize(("models", "mib"), [({}, 0), (UNSURE, 9000)])
def test_learning_more_of_a_model_that_stays_moves_nothing_to_the_holder(models, mib):
    holder = holding(4000, models, mib)
    holder.count(DESKTOP + 13000, UNSURE, None)
    holder.count(DESKTOP + 13000, dict.fromkeys(UNSURE, Bounds(9000, 9000)), None)
    assert holder.mib == 4000


def test_ended_holder_only_ever_shrinks():
    holder, seen = holding(7000), []
    holder.status = Status.EXPIRED
    for above in (12000, 7000, 3000, 9000):
        holder.count(DESKTOP + above, {}, None)
        seen.append(holder.mib)
    assert seen == [7000, 7000, 3000, 3000]


def test_baseline_follows_the_card_down():
    holder = holding(0)
    holder.count(0, {}, None)
    holder.count(6000, {}, None)
    assert holder.mib == 6000


def test_figure_from_the_journal_tells_the_desktop_from_what_the_holder_took_meanwhile():
    holder = Account(device=BIG, name="comfyui", lease_id="L", baseline=Baseline(DESKTOP))
    holder.count(DESKTOP + 6000, {}, None)
    assert holder.mib == 6000
