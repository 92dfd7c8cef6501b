"""Whose memory is it: ended holders, other programs, and figures that are late, missing or wrong."""

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.facts import HOST, Load
from gpu_broker.core.waits import Reason
from support.scene import BIG, SMALL, TWO, Scene

STAYS = f"comfyui to free its memory on {BIG}"


def expired_with(mib, *resident, process=None, need_mib=None, **scene_terms):
    scene = Scene(*resident, **scene_terms)
    scene.processes = {process: {}}
    scene.acquire(ttl_s=2, process=process, need_mib=need_mib)
    scene.take(mib)
    scene.wait(3)
    assert not scene.leases
    return scene


def released_with(mib, *resident, peak=None, process=None, **scene_terms):
    scene = Scene(*resident, **scene_terms)
    scene.acquire(process=process)
    scene.take(peak or mib)
    scene.other[BIG] = mib
    scene.release()
    return scene


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("browser_comes", ["during the lease", "after its end"])
def test_browser_is_not_taken_for_a_dead_holder(restarts, browser_comes):
    scene = Scene("chat")
    scene.acquire(need_mib=8000, ttl_s=2)
    scene.take(8000)
    scene.wait(3 if browser_comes == "after its end" else 0)
    scene.take(1000)
    if restarts:
        scene.restart()
    scene.take(-8000)
    scene.wait(3)
    assert scene.ask(shape="ctx 8192") and scene.leftovers() == []


def test_model_that_only_ever_fit_partly_returns_beside_a_browser():
    for ending in ("killed", "released"):
        scene = Scene()
        scene.spills = True
        scene.load("giant")
        scene.acquire(ttl_s=2)
        scene.take(20000)
        scene.take(1000)
        scene.take(-20000)
        scene.release() if ending == "released" else None
        scene.wait(20)
        assert scene.restores == ["giant"] and scene.resident["giant"].where == {BIG: 23576}


def test_model_that_only_ever_fit_partly_still_waits_for_a_holder():
    scene = Scene()
    scene.spills = True
    scene.load("giant")
    scene.acquire()
    scene.take(3000)
    scene.release()
    scene.wait(60, step=1)
    assert scene.restores == []


def test_game_that_comes_and_goes_is_not_taken_for_the_expired_holders_memory():
    scene = expired_with(12000, "chat")
    for mib in (11000, -11000, 1000, -1000, 500, 500, -1000):
        scene.take(mib)
    assert scene.leftovers() == [("comfyui", 12000, "expired")] and scene.restores == []
    scene.take(10000)
    scene.take(-12000)
    assert scene.restores == ["chat"], "it fits, whoever has the rest"
    scene.take(-10000)
    assert scene.leftovers() == []


def test_game_that_ran_before_the_lease_and_ends_does_not_let_a_restore_onto_a_living_holder():
    scene = Scene("chat")
    scene.take(10000)
    scene.processes = {"p": {}}
    scene.acquire(ttl_s=2, process="p")
    scene.take(12000)
    scene.take(-10000)
    scene.wait(30)
    assert scene.owed == {"chat": STAYS}


def test_holder_that_frees_as_much_as_the_desktop_holds_leaves_no_phantom():
    scene = Scene("huge")
    scene.take(1500)
    scene.acquire()
    for mib in (9000, -1500, -7500):
        scene.take(mib)
    scene.release()
    assert scene.leftovers() == []


def test_expired_holder_that_gives_back_what_it_asked_for_no_longer_holds_chats():
    scene = expired_with(19000, "huge", need_mib=8000)
    scene.spills = True
    scene.take(-5900)
    assert scene.ask() is None
    scene.take(-200)
    assert scene.passed("R") and scene.leftovers() == [("comfyui", 12900, "staying")]


def test_living_holder_that_expired_and_gave_most_back_still_keeps_a_restore_off_the_rest():
    scene = expired_with(22000, "huge", process="p")
    scene.take(-17000)
    assert scene.leftovers() == [("comfyui", 5000, "staying")] and scene.restores == []


@pytest.mark.parametrize("late", [fx.Look, fx.Measure])
def test_second_restore_does_not_land_on_an_expired_holder_whichever_answer_is_late(late):
    scene = Scene("chat", "vision", "small")
    scene.acquire(ttl_s=2)
    scene.take(17000)
    scene.late = late
    for _ in range(30):
        scene.wait(0.3)
        scene.deliver(late)
    assert scene.restores == ["small"] and scene.leftovers() == [("comfyui", 17000, "expired")]


def test_model_that_its_server_drops_is_not_taken_for_the_holders_memory():
    scene = expired_with(5000, "chat", need_mib=5000)
    scene.late = fx.Look
    scene.take(0)
    scene.drop("chat")
    scene.take(0)
    scene.deliver()
    scene.wait(7)
    assert scene.leftovers() == [("comfyui", 5000, "expired")] and scene.ask(model="huge") is None


def test_failed_reading_changes_no_conclusion_for_a_minute():
    scene = expired_with(20000, "chat")
    scene.readable = False
    scene.wait(59)
    assert scene.restores == [] and scene.owed == {"chat": STAYS}
    scene.wait(1.5)
    assert scene.restores == ["chat"]


def test_sleep_does_not_count_as_a_minute_without_the_driver():
    scene = expired_with(20000, "chat")
    scene.readable, scene.now = False, scene.now + 3600
    scene.send(ev.ClockJumped())
    scene.wait(5)
    assert scene.restores == []


def test_blink_evicts_nothing_that_fits_and_moves_no_model_to_another_card():
    scene = Scene("chat", cards=TWO)
    scene.acquire("learn")
    scene.release("learn")
    scene.readable = False
    scene.take(0)
    assert scene.acquire("other card", SMALL) is None and scene.ask()
    scene.end()
    scene.wait(1.5)
    assert scene.acquire(need_mib=2000) is None and scene.waiting["L"].reason is Reason.DRIVER
    scene.readable = True
    scene.wait(0.5)
    assert scene.passed("L") and scene.evictions == ["chat"]


def test_driver_that_stays_away_keeps_a_lease_waiting_five_seconds_at_most():
    scene = Scene("chat")
    scene.readable = False
    scene.acquire(need_mib=2000)
    scene.wait(4.8)
    assert scene.evictions == []
    scene.wait(0.4)
    assert scene.passed("L") and scene.evictions == ["chat"]


@pytest.mark.parametrize("processes", [(None, None), ("first", "second")])
def test_second_program_of_the_same_name_does_not_stand_in_for_the_first(processes):
    scene = expired_with(20000, "chat", process=processes[0])
    scene.acquire("second", need_mib=1000, process=processes[1])
    scene.release("second")
    scene.wait(30)
    assert scene.restores == [] and scene.leftovers() == [("comfyui", 20000, "expired")]


def test_expired_holder_that_comes_back_counts_its_own_weights_towards_its_need():
    scene = expired_with(8000, "chat", need_mib=8000, process="p")
    granted = scene.acquire("again", need_mib=8000, process="p")
    assert (granted.evicted, granted.warnings, scene.leftovers()) == ([], [], [])
    scene.release("again")
    scene.wait(6)
    assert scene.leftovers() == [("comfyui", 8000, "staying")]


def test_request_that_names_an_expired_lease_does_not_wait_on_its_successor():
    scene = expired_with(8000, process="p")
    scene.acquire("again", process="p")
    assert scene.ask(lease_id="L").code == "own_lease" and scene.ask("other", lease_id="unknown") is None


@pytest.mark.parametrize(("need", "resident"), [(None, ()), (20000, ()), (12000, ("vision",))])
def test_next_lease_waits_for_the_last_holders_memory_and_evicts_nothing_for_it(need, resident):
    scene = Scene(*resident)
    scene.acquire(need_mib=12000)
    scene.take(12000)
    scene.acquire("next", client="other", need_mib=need)
    scene.release()
    scene.wait(1)
    assert scene.waiting["next"] == (Reason.MEMORY_RETURNING, STAYS, None)
    scene.other[BIG] = 0
    scene.wait(0.2)
    assert scene.verdicts["next"].warnings == scene.evictions == []


def test_lease_that_fits_beside_returning_memory_does_not_wait_for_it():
    assert released_with(12000).acquire("next", need_mib=12000).warnings == []


def test_lease_and_restore_wait_for_the_memory_of_a_model_that_its_server_dropped_but_its_next_chat_does_not():
    scene = Scene("huge")
    scene.lag_s = 2
    scene.drop("huge")
    assert scene.acquire() is None
    scene.wait(1.9)
    assert not scene.passed("L")
    scene.wait(0.3)
    assert scene.verdicts["L"].warnings == []
    scene = Scene("huge")
    scene.lag_s = 2
    scene.drop("huge")
    scene.take(0)
    assert scene.ask()


def test_chat_waits_for_evicted_memory_when_its_lease_has_given_up():
    scene = Scene("huge")
    scene.lag_s = 2
    scene.acquire()
    scene.release()
    assert scene.ask() is None
    scene.wait(2.2)
    assert scene.passed("R")


def test_whole_device_lease_after_a_paused_holder_names_what_stays():
    granted = expired_with(18000).acquire("next", client="other")
    assert granted.warnings == [f"comfyui still holds 18000 MiB of {BIG}, though its lease has expired."]


def test_memory_that_stays_after_a_release_holds_a_restore_for_good_and_a_lease_for_five_seconds():
    scene = released_with(12000, "chat")
    scene.wait(3600, step=5)
    assert scene.owed == {"chat": STAYS} and scene.leftovers() == [("comfyui", 12000, "staying")]
    scene.restart()
    scene.wait(20)
    assert scene.restores == []
    scene.take(-1500)
    assert scene.restores == ["chat"], "it fits now"

    scene = released_with(12000)
    scene.acquire("next", client="other")
    scene.wait(4.8)
    assert not scene.passed("next")
    scene.wait(0.3)
    assert scene.verdicts["next"].warnings == [f"comfyui still holds 12000 MiB of {BIG}, though its lease has ended."]


def test_small_part_that_stays_after_a_release_holds_a_restore_that_does_not_fit_and_nothing_else():
    scene = released_with(4800, "huge", peak=22000)
    scene.acquire("next", client="other")
    scene.wait(0.7)
    assert scene.verdicts["next"].warnings == []
    scene.release("next")
    scene.wait(60, step=1)
    assert scene.owed == {"huge": STAYS}


def test_chat_passes_after_the_settling_time_with_a_warning_that_names_the_holder():
    scene = released_with(12000, "chat")
    scene.ask()
    scene.wait(4.8)
    assert not scene.passed("R") and scene.ask("fits", "small") and scene.notices("memory") == []
    scene.wait(0.3)
    [warning] = scene.notices("memory")
    assert scene.passed("R") and "comfyui still holds 12000 MiB" in warning and "chat on llm" in warning


@pytest.mark.parametrize(("mib", "left"), [(800, []), (1200, [("comfyui", 1200, "returning")])])
def test_cuda_context_is_no_leftover(mib, left):
    assert released_with(mib).leftovers() == left


def test_same_process_is_neither_held_up_nor_warned_by_its_own_leftover():
    scene = released_with(12000, "chat", process="p")
    assert scene.acquire("again", process="p").warnings == []
    scene.release("again")
    scene.wait(30)
    assert scene.owed == {"chat": STAYS}


def test_same_process_waits_for_its_own_memory_where_that_spares_a_model():
    scene = Scene("chat")
    scene.acquire(need_mib=8000, process="p")
    scene.take(8000)
    scene.release()
    assert scene.acquire("again", need_mib=8000, process="p") is None
    scene.take(-8000)
    assert scene.passed("again") and scene.evictions == []


def test_what_remains_after_a_holders_process_has_gone_is_somebody_elses():
    scene = expired_with(20000, "chat", process="p")
    scene.ask()
    scene.processes, scene.ended_processes = {}, {"p"}
    scene.wait(4.8)
    assert not scene.passed("R")
    scene.wait(0.8)
    assert scene.passed("R") and scene.leftovers() == []


def test_where_the_driver_names_processes_a_game_is_never_the_holders():
    scene = Scene("chat")
    scene.acquire(process="p")
    scene.processes = {"p": {BIG: 4000}}
    scene.take(16000)
    scene.processes = {"p": {BIG: 500}}
    scene.other[BIG] = 12500
    scene.release()
    assert scene.leftovers() == [] and scene.restores == ["chat"]


def test_release_after_an_expiry_lets_chats_pass_and_a_person_can_write_the_memory_off():
    scene = expired_with(20000, "chat")
    scene.release()
    scene.ask(model="vision")
    scene.wait(5.2)
    assert scene.passed("R")
    scene = expired_with(20000, "chat")
    scene.send(ev.RestoreAsked())
    assert scene.restores == ["chat"]


def test_reload_with_other_options_counts_the_memory_that_it_frees():
    scene = expired_with(8000, "chat", need_mib=8000)
    assert scene.ask("larger", load=Load("chat", "ctx 1M", estimate_mib=17000)) is None
    assert scene.ask(load=Load("chat", "ctx 8k", estimate_mib=16000))


def test_lease_that_names_no_device_waits_for_a_slow_driver():
    scene = Scene("chat", cards=TWO, late=fx.Measure)
    scene.acquire(device=None)
    scene.acquire("named", SMALL, need_mib=1000)
    scene.unanswered, answers = [], scene.unanswered
    scene.send(ev.Measured(10**6, []))
    scene.wait(2)
    assert {wait.reason for wait in scene.waiting.values()} == {Reason.DRIVER} and scene.evictions == []
    scene.send(ev.Measured(10**6, answers[0].readings))
    scene.deliver()
    scene.wait(6)
    assert scene.verdicts["L"].device == scene.arbiter.job("L").subject == BIG and scene.evictions == ["chat"]


def test_driver_that_never_answers_is_taken_for_none_after_a_minute():
    scene = Scene(late=fx.Measure)
    scene.now = 1000
    scene.restart()
    scene.acquire(device=None)
    scene.send(ev.Measured(10**6, []))
    scene.wait(59, step=1)
    assert not scene.passed("L")
    scene.wait(2, step=1)
    assert scene.verdicts["L"].device == HOST


def test_restore_does_not_count_a_card_that_the_model_does_not_use():
    scene = Scene("vision", cards=TWO)
    scene.acquire()
    scene.wait(6)
    scene.ask(model="huge")
    scene.release()
    scene.end()
    scene.wait(30)
    assert scene.restores == [] and scene.owed == {"vision": "room beside huge on llm"}
    scene.drop("huge")
    scene.wait(4)
    assert scene.restores == ["vision"]


@pytest.mark.parametrize("cards", [None, TWO])
def test_list_counts_where_the_driver_reports_less(cards):
    scene = Scene(cards=cards)
    scene.hides_models = True
    scene.load("chat")
    scene.load("small")
    assert scene.acquire("fits", need_mib=7000).evicted == []
    assert scene.ask(model="vision") is None
    scene.end()
    scene.release("fits")
    scene.acquire(need_mib=12000)
    scene.wait(6)
    assert scene.passed("L") and scene.evictions == ["chat"]


def test_model_of_unknown_place_is_not_charged_to_a_card_that_the_other_explains():
    assert Scene("chat", cards=TWO).acquire(device=SMALL, need_mib=6000).evicted == []


def test_model_listed_since_the_last_reading_counts_against_the_room():
    scene = expired_with(15000)
    scene.late = fx.Measure
    scene.load("vision")
    scene.wait(4)
    assert scene.ask(load=Load("small", estimate_mib=5000)) is None


@pytest.mark.parametrize("account", [None, "expired", "holding"])
def test_journal_of_a_card_that_is_gone_holds_nothing_up(account):
    scene = Scene("chat")
    scene.acquire(ttl_s=2)
    scene.take(20000)
    scene.wait({"expired": 3}.get(account, 0))
    scene.release() if account is None else None
    scene.cards, scene.homes["chat"], scene.other = {"GPU-new": 24576}, {"GPU-new": 14000}, {}
    scene.restart()
    scene.wait(3)
    assert scene.restores == ["chat"] and set(scene.view.devices) == {"GPU-new", HOST}
    assert scene.acquire("new", "GPU-new").evicted


def test_device_that_does_not_exist_is_a_warning_that_lists_the_ids():
    [warning] = Scene("chat", devices=frozenset({BIG})).acquire(device="1").warnings
    assert '"1"' in warning and BIG in warning and HOST in warning
    assert Scene(devices=frozenset({BIG}), readable=False).acquire(device="1").warnings
    assert Scene(devices=frozenset({"xpu:0"})).acquire(device="xpu:0").warnings == []
    assert Scene(readable=False).acquire(device="xpu:0").warnings == []


def test_lease_waits_for_the_last_of_several_models():
    scene = Scene("huge", "small", auto=False)
    scene.acquire()
    for effect in scene.pending:
        scene.lag_s = 1 if effect.key.model == "small" else 0
        scene.send(scene.outcome(effect))
    scene.wait(0.9)
    assert not scene.passed("L")
    scene.wait(0.2)
    assert scene.passed("L")


def test_models_evicted_together_are_each_placed_on_their_own_card():
    scene = Scene(cards=TWO)
    scene.homes["vision"] = {SMALL: 5000}
    scene.load("chat")
    scene.load("vision")
    scene.acquire("learn")
    scene.release("learn")
    assert [key.model for key in scene.acquire(device=SMALL).evicted] == ["vision"]


def test_size_that_a_server_does_not_report_is_learnt_from_the_eviction():
    scene = Scene(late=fx.Look)
    scene.reports_sizes, scene.lag_s = False, 1
    scene.load("chat")
    scene.deliver()
    scene.acquire()
    scene.wait(0.9)
    assert not scene.passed("L")
    scene.wait(0.3)
    scene.take(12000)
    scene.release()
    scene.wait(10)
    assert scene.restores == []
    scene.take(-1500)
    assert [model.size_mib for model in scene.view.servers["llm"].models] == [14000]


def test_model_that_loaded_unseen_during_a_lease_does_not_make_its_holder_look_mostly_gone():
    scene = Scene()
    scene.acquire(need_mib=3000, ttl_s=5)
    scene.take(3000)
    scene.take(14000)
    scene.other[BIG] = 3000
    scene.load("chat")
    scene.wait(6)
    assert [it.peak_mib for it in scene.view.devices[BIG].leftovers] == [3000]


def test_broker_that_restarts_while_the_driver_is_away_waits_for_the_cards_that_it_knew():
    scene = Scene("chat")
    scene.acquire("learn")
    scene.release("learn")
    scene.readable = False
    scene.restart()
    assert scene.acquire(device=None) is None
    scene.readable = True
    scene.wait(2)
    assert scene.verdicts["L"].device == BIG


def test_memory_that_others_free_is_not_taken_for_an_evicted_models():
    scene = Scene("small", auto=False)
    scene.take(15000)
    scene.acquire()
    scene.lag_s, scene.other = 1.5, {}
    scene.complete()
    scene.wait(1.4)
    assert not scene.passed("L")
    scene.wait(0.8)
    assert scene.verdicts["L"].warnings == []


def test_split_model_needs_only_its_share_beside_memory_that_stays():
    scene = Scene(cards=TWO)
    scene.homes["huge"] = {BIG: 16000, SMALL: 4000}
    scene.load("huge")
    scene.acquire(device=SMALL)
    scene.take(2000, SMALL)
    scene.release()
    assert scene.restores == ["huge"] and scene.leftovers(SMALL)


def test_model_dropped_while_another_is_evicted_is_waited_for_too():
    scene = Scene("small", "chat", auto=False)
    scene.acquire(need_mib=9000)
    scene.drop("small")
    scene.lag_s = 3
    scene.drop("chat")
    scene.wait(0.3)
    assert scene.ask(load=Load("huge", estimate_mib=20000)) is None
    scene.end()
    scene.acquire("whole")
    scene.release()
    scene.complete()
    scene.wait(2.5)
    assert not scene.passed("whole")
    scene.wait(0.5)
    assert scene.passed("whole")


def test_reading_from_before_a_grant_is_not_counted_as_the_new_holders():
    scene = Scene("embed")
    scene.acquire("first", need_mib=16000)
    scene.take(16000)
    scene.release("first")
    scene.acquire("second", need_mib=12000)
    scene.late = fx.Look  # so that the readings wait to be confirmed
    scene.take(0)
    scene.take(-16000)
    scene.wait(0.1)
    assert scene.passed("second")
    scene.deliver()
    scene.take(3000)
    scene.release("second")
    scene.acquire("third")
    scene.wait(6)
    assert scene.verdicts["third"].warnings == [f"comfyui still holds 3000 MiB of {BIG}, though its lease has ended."]


def test_memory_of_a_server_that_dies_while_it_will_not_unload_is_waited_for():
    scene = Scene("chat", auto=False)
    scene.acquire(best_effort=True)
    scene.lag_s, scene.stopped = 1, True
    scene.drop("chat")
    scene.wait(0.3)
    scene.send(ev.EvictEnded(scene.pending.pop().key, gone=False, error="It is still loaded."))
    assert not scene.passed("L")
    scene.wait(1)
    assert scene.verdicts["L"].free_mib == 24576 and scene.notices("evict_failed") == []


def test_memory_that_a_newcomer_took_is_not_expected_back_from_an_evicted_model():
    scene = Scene("chat", "vision", "small", auto=False)
    scene.acquire(need_mib=16000)
    scene.load("embed")
    scene.wait(0.3)
    for _ in range(2):
        scene.complete()
        scene.wait(3)
    assert scene.evictions == ["chat", "embed"] and scene.verdicts["L"].free_mib >= 16000


def test_model_beside_a_holder_is_not_blamed_on_it_after_a_restart_with_both_cards_in_use():
    scene = Scene("chat", cards=TWO)
    scene.acquire(need_mib=3000)
    scene.take(3000)
    scene.take(4000, SMALL)
    scene.restart()
    scene.take(-3000)
    scene.release()
    scene.wait(10)
    assert scene.evictions == [] and scene.leftovers() == []


@pytest.mark.parametrize("restarts", [False, True])
def test_model_whose_server_gave_no_list_at_the_grant_is_not_taken_from_the_holders_share(restarts):
    scene = Scene()
    scene.frozen = True
    scene.load("chat")
    if restarts:
        scene.restart()
    scene.acquire(need_mib=8000)
    scene.wait(21)
    scene.frozen = False
    scene.take(8000)
    scene.release()
    scene.wait(6)
    assert scene.leftovers() == [("comfyui", 8000, "staying")]
    assert len(scene.notices("stranger")) == (not restarts)


def test_lease_that_names_no_device_gets_a_card_that_has_come_since_the_last_reading():
    scene = Scene(readable=False)
    scene.readable = True
    assert scene.acquire(device=None).device == BIG


def test_model_that_a_new_broker_could_not_list_at_first_does_not_make_its_holder_look_mostly_gone():
    scene = Scene("chat")
    scene.acquire(need_mib=8000, ttl_s=5)
    scene.take(8000)
    scene.frozen = True
    scene.restart()
    scene.wait(1)
    scene.frozen = False
    scene.wait(10)
    assert scene.leftovers() == [("comfyui", 8000, "expired")] and scene.ask(model="huge") is None


def test_model_that_leaves_while_its_server_gives_no_list_does_not_turn_the_desktop_into_the_holders():
    scene = Scene("chat")
    scene.take(4000)
    scene.acquire(need_mib=3000)
    scene.frozen = True
    scene.drop("chat")
    scene.wait(2)
    scene.frozen = False
    scene.wait(4)
    scene.release()
    scene.wait(10)
    assert scene.leftovers() == []


@pytest.mark.parametrize("restarts", [False, True])
def test_desktop_is_not_blamed_on_a_holder_after_it_passed_for_a_model_that_the_figure_leaves_out(restarts):
    scene = Scene()
    scene.hides_models = True
    scene.take(1100)
    scene.acquire(need_mib=3000)
    scene.take(3000)
    scene.load("vision")
    scene.wait(4)
    scene.drop("vision")
    scene.wait(6)
    if restarts:
        scene.restart()
    scene.take(-3000)
    scene.release()
    scene.wait(10)
    assert scene.leftovers() == []
