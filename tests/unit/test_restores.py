"""Coming back as it was: fallbacks, spills, models that do not fit together, and servers that load nothing unasked."""

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.facts import HOST, Load
from support.scene import BIG, Scene, key


@pytest.mark.parametrize("is_wanted", [False, True])
def test_fallback_makes_way_for_the_users_model(is_wanted):
    scene = Scene("huge")
    scene.acquire(need_mib=15000)
    assert scene.ask(model="huge", fallbacks=["vision"]).fallback == "vision"
    scene.release()
    scene.wait(5)
    assert scene.evictions == ["huge"], "not under its answer"
    if is_wanted:
        scene.auto = False
        scene.end()
        assert scene.ask("wants it", "huge") is None
        scene.complete()
        scene.auto = True
    scene.end()
    scene.wait(1)
    assert set(scene.resident) == {"huge"} and scene.owed == {} and scene.passed("wants it") is is_wanted


def test_fallback_that_someone_then_asks_for_by_name_is_theirs():
    scene = Scene("huge")
    scene.acquire(need_mib=15000)
    scene.ask(model="huge", fallbacks=["vision"])
    scene.ask("by name", "vision")
    scene.end()
    scene.end("by name")
    scene.release()
    scene.wait(30)
    assert set(scene.resident) == {"vision"}


def restored_under_a_game():
    scene = Scene("chat")
    scene.spills = True
    scene.acquire()
    scene.release(more_coming=True)
    scene.take(16000)
    scene.wait(30)
    assert scene.resident["chat"].where == {BIG: 8576} and scene.restores == ["chat"] and scene.owed == {}
    return scene


@pytest.mark.parametrize("meanwhile", ["nothing", "a restart", "another lease"])
def test_model_restored_beside_a_game_is_put_back_whole_when_the_game_ends_and_it_is_idle(meanwhile):
    scene = restored_under_a_game()
    if meanwhile == "a restart":
        scene.restart()
    if meanwhile == "another lease":
        scene.acquire("another")
        scene.release("another")
    scene.ask()
    scene.take(-16000)
    scene.wait(30)
    assert scene.resident["chat"].where == {BIG: 8576}
    scene.end()
    scene.wait(4)
    assert scene.resident["chat"].where == {BIG: 14000} and scene.owed == {}


def test_reload_that_does_not_help_is_not_repeated_until_the_room_has_changed():
    scene = restored_under_a_game()
    scene.homes["chat"] = {BIG: 12000}
    scene.take(-16000)
    scene.wait(300, step=1)
    assert len(scene.restores) == 2
    scene.take(12000)
    scene.take(-12000)
    scene.wait(300, step=1)
    assert len(scene.restores) == 3


@pytest.mark.parametrize("change", ["other options", "dismissed"])
def test_spilled_model_that_the_user_has_since_changed_is_left_alone(change):
    scene = restored_under_a_game()
    scene.load("chat", "fewer layers") if change == "other options" else scene.send(ev.Dismissed(key("chat")))
    scene.take(0)
    scene.take(-16000)
    scene.wait(30)
    assert len(scene.restores) == 1


def test_model_that_cannot_spill_waits_for_a_game_but_not_for_a_context():
    scene = Scene(late=fx.Look)
    scene.reports_sizes = False
    scene.load("chat")
    scene.deliver()
    scene.acquire()
    scene.wait(1)
    scene.release(more_coming=True)
    scene.take(16000)
    scene.wait(30)
    assert scene.owed == {"chat": "5424 MiB more room"}
    scene.take(-5000)
    assert scene.restores == ["chat"]


def test_of_two_models_that_do_not_fit_together_the_later_one_comes_back():
    scene = Scene("chat")
    scene.acquire()
    scene.ask(model="huge")
    scene.release()
    scene.end()
    scene.wait(2)
    scene.acquire("again")
    scene.release("again")
    scene.wait(30)
    assert set(scene.resident) == {"huge"} and scene.owed == {"chat": "room beside huge on llm"}


def test_model_that_a_restore_pushes_out_is_owed_and_does_not_push_back():
    scene = Scene("chat", "vision")
    scene.spills = True
    scene.on_effect = lambda effect: (
        isinstance(effect, fx.Restore)
        and scene.free(BIG) < scene.homes[effect.key.model][BIG]
        and scene.resident.clear()
    )
    scene.acquire()
    scene.release(more_coming=True)
    scene.take(9000)
    scene.wait(60)
    assert scene.restores == ["vision", "chat"] and set(scene.resident) == {"chat"}
    scene.take(-9000)
    assert set(scene.resident) == {"chat", "vision"}


@pytest.mark.parametrize(("owed", "most"), [(["small"], 1), (["small", "vision"], 2)])
def test_server_with_a_limit_that_it_does_not_tell_is_not_made_to_swap_for_ever(owed, most):
    """As Ollama with OLLAMA_MAX_LOADED_MODELS."""
    scene = Scene(*owed)

    def drop_the_oldest(effect):
        assert len(scene.restores) < 10
        if isinstance(effect, fx.Restore) and len(scene.resident) >= most:
            scene.drop(next(iter(scene.resident)))

    scene.on_effect = drop_the_oldest
    scene.acquire()
    scene.ask(model="embed")
    scene.release()
    scene.end()
    scene.wait(60, step=1)
    assert "embed" in scene.resident and len(scene.owed) == 1
    scene.drop("embed")
    scene.wait(60, step=1)
    assert set(scene.resident) == set(owed) and scene.owed == {}


def test_model_that_a_caption_pushes_out_and_a_chat_reloads_unseen_is_put_back_whole():
    scene = Scene("chat", late=fx.Look)
    scene.deliver(fx.Look)
    scene.ask("caption", "huge", restore=False)
    scene.load("chat", where={BIG: 4576})
    scene.deliver()
    scene.end("caption")
    scene.wait(60)
    assert scene.evictions == ["huge"] and scene.resident["chat"].where == {BIG: 14000}


def test_restore_does_not_push_a_newcomer_out_of_a_full_server():
    scene = Scene("small")
    scene.capacity = 1
    scene.acquire()
    scene.ask(model="embed")
    scene.release()
    scene.end()
    scene.wait(30)
    assert scene.owed == {"small": "room beside embed on llm"}


def test_ten_prompts_that_ask_the_llm_and_then_render_restore_the_chat_model_once():
    scene = Scene("huge")
    for number in range(10):
        scene.ask(f"caption {number}", "vision", restore=False)
        scene.drop("huge")
        scene.wait(3)
        scene.end(f"caption {number}")
        scene.acquire(f"render {number}", process="p")
        scene.wait(1)
        scene.take(12000)
        scene.take(-12000)
        scene.release(f"render {number}", more_coming=number < 9)
        scene.wait(1)
        assert scene.restores == []
    scene.wait(10)
    assert scene.restores == ["huge"]


def test_stopped_server_is_started_for_a_chat_though_nothing_is_owed():
    scene = Scene("chat", startable=True)
    scene.late = fx.Look
    scene.send(ev.EvictionAsked("evict", BIG))
    scene.deliver(fx.Look)
    assert scene.evictions == ["chat"] and scene.ask() is None
    scene.deliver()
    scene.wait(1)
    assert scene.passed("R") and scene.restores == ["chat"] and not scene.stopped and scene.notices("restored") == []


def without_autoload(*resident, **terms):
    scene = Scene(*resident, **terms)
    scene.autoloads = False
    scene.take(0)
    return scene


def test_server_that_loads_nothing_unasked_is_told_to_once_and_the_captions_model_is_not_owed():
    scene = without_autoload(auto=False)
    assert scene.ask(model="vision", restore=False) is None and scene.ask("second", "vision", restore=False) is None
    scene.complete()
    assert scene.passed("R") and scene.passed("second") and scene.restores == ["vision"]
    scene.auto = True
    scene.end()
    scene.end("second")
    scene.acquire()
    assert scene.evictions == ["vision"] and scene.owed == {}


def test_poll_or_load_command_passes_as_it_is():
    scene = without_autoload()
    assert scene.ask(load=Load("chat", as_is=True)) and scene.restores == []


def test_load_that_fails_fails_its_requests_by_name_and_no_others():
    scene = without_autoload(auto=False)
    scene.ask()
    scene.ask("other", "small")
    scene.send(ev.RestoreEnded(scene.pending.pop().key, "out of memory"))
    assert scene.verdicts["R"] == fx.Refuse("R", "load_failed", "chat on llm could not be loaded: out of memory")
    scene.complete()
    scene.wait(60)
    assert scene.passed("other") and scene.restores == ["chat", "small"]


def test_failed_restore_does_not_fail_a_chat_that_can_load_the_model_itself():
    scene = Scene("chat")
    scene.acquire()
    scene.auto = False
    scene.ask()
    scene.release()
    scene.send(ev.RestoreEnded(scene.pending.pop().key, "busy"))
    assert scene.passed("R")


def test_request_waits_for_a_servers_first_list():
    scene = Scene(late=fx.Look)
    assert scene.ask() is None
    scene.deliver()
    assert scene.passed("R")


def test_debt_goes_from_owed_to_waiting_to_loading_and_a_dismissal_abandons_the_load():
    scene, phases = Scene("chat", auto=False), []
    for step in (scene.acquire, scene.complete, scene.release):
        step()
        phases += [debt.phase for debt in scene.view.owed]
    scene.send(ev.Dismissed(key("chat")))
    scene.send(ev.RestoreEnded(key("chat"), abandoned=True))
    scene.wait(30)
    assert phases == ["owed", "waiting", "loading"] and scene.all(fx.Abandon) and scene.restores == ["chat"]


def test_plain_model_is_brought_back_by_its_chat_with_no_restore():
    scene = Scene(late=fx.Look)
    scene.by_request = True
    scene.load("chat")
    scene.deliver()
    scene.acquire()
    scene.ask()
    scene.release()
    scene.end()
    assert scene.passed("R") and scene.restores == [] and scene.notices("restored") == ["chat on llm is back."]


def test_of_models_evicted_together_the_largest_comes_back_last():
    scene = Scene("small", "chat", "vision")
    scene.acquire()
    scene.release()
    assert scene.restores == ["small", "vision", "chat"]


def test_model_that_ran_on_the_cpu_needs_no_room_on_a_card_to_come_back():
    scene = Scene()
    scene.load("chat", where={})
    scene.acquire(device=HOST)
    scene.take(20000)
    scene.release()
    assert scene.restores == ["chat"]


def test_chat_that_wants_the_model_ends_the_wait_for_more_captions():
    scene = Scene("chat")
    scene.acquire()
    scene.release(more_coming=True)
    assert scene.owed == {"chat": "the caller that said more is coming"}
    assert scene.ask() and scene.restores == ["chat"]


def test_chat_for_a_loaded_model_does_not_wait_for_anothers_restore_but_one_that_must_load_does():
    scene = Scene("chat", "embed", keep=frozenset({"embed"}))
    scene.acquire()
    scene.auto = False
    scene.release()
    assert scene.ask("loaded", "embed") and scene.ask("cold", "small") is None and scene.ask("same") is None


def test_restore_waits_for_a_load_that_a_chat_has_begun():
    scene = Scene("chat")
    scene.acquire()
    scene.release(more_coming=True)
    scene.autoloads = False
    scene.ask("cold", "small")
    scene.wait(11)
    assert scene.owed == {"chat": "another model to load"}


def test_model_that_a_chat_pushes_out_is_not_owed_and_one_that_a_chat_loaded_is():
    scene = Scene("chat")
    scene.ask(model="huge")
    scene.drop("chat")
    scene.end()
    scene.wait(20)
    assert scene.restores == []
    scene.acquire()
    assert list(scene.owed) == ["huge"]


def test_users_model_stays_theirs_when_a_caption_reloads_it_and_is_not_owed_while_it_stays():
    scene = Scene("chat", "embed")
    scene.ask(shape="ctx 64k", restore=False)
    scene.end()
    scene.wait(5)
    assert scene.owed == {}
    scene.acquire()
    assert set(scene.owed) == {"chat", "embed"}


def test_model_that_came_back_whole_is_not_reloaded():
    scene = Scene("chat")
    scene.acquire()
    scene.release()
    scene.wait(30)
    assert scene.restores == ["chat"] and scene.arbiter.dump()["returns"] == []


def test_nothing_is_sent_to_a_stopped_server_until_it_answers():
    scene = Scene("chat")
    scene.acquire()
    scene.stopped = True
    scene.wait(1)
    scene.release()
    scene.wait(10)
    assert scene.restores == [] and scene.owed == {"chat": "llm to answer"}


def test_model_that_fit_whole_comes_back_before_one_that_fit_partly():
    scene = Scene("small")
    scene.spills = True
    scene.load("giant")
    scene.wait(4)
    scene.acquire()
    scene.release()
    assert scene.restores == ["small", "giant"]


def test_fallback_is_not_owed_and_a_plain_chats_model_is():
    for fallbacks, owed in ((["small"], []), ([], ["small"])):
        scene = Scene()
        scene.acquire(need_mib=20000)
        assert scene.ask(model="chat" if fallbacks else "small", fallbacks=fallbacks)
        scene.end()
        scene.release()
        scene.wait(31, step=1)
        scene.acquire("next")
        assert list(scene.owed) == owed


def pushing_out(scene):
    """Have the server drop its other models when one comes that does not fit beside them."""

    def make_room(effect):
        if isinstance(effect, fx.Admit | fx.Restore):
            model = effect.key.model if isinstance(effect, fx.Restore) else scene.requests[effect.id].model
            if model not in scene.resident and scene.free(BIG) < scene.homes[model][BIG]:
                scene.resident.clear()

    scene.on_effect = make_room
    return scene


@pytest.mark.parametrize("restarts", [False, True])
def test_caption_that_waited_for_a_restore_does_not_lose_the_model_that_has_just_come_back(restarts):
    scene = pushing_out(Scene("chat"))
    scene.acquire()
    scene.auto = False
    scene.release()
    assert scene.ask("caption", "huge", restore=False) is None
    scene.late = fx.Look
    scene.complete()
    scene.auto = True
    while not scene.passed("caption"):
        scene.deliver(fx.Look)
    assert set(scene.resident) == {"huge"}
    if restarts:
        scene.unanswered.clear()
        scene.restart()
    scene.deliver()
    scene.end("caption")
    scene.wait(15)
    assert set(scene.resident) == {"chat"}


def test_caption_does_not_lose_a_model_that_was_loaded_past_the_proxy_since_the_last_list():
    scene = pushing_out(Scene())
    scene.wait(1)
    scene.load("chat")
    assert scene.ask("caption", "huge", restore=False)
    scene.end("caption")
    scene.wait(15)
    assert set(scene.resident) == {"chat"}


def test_model_that_a_caption_leaves_in_place_is_never_shown_as_owed():
    scene = Scene("chat")
    scene.autoloads = True
    scene.on_effect = lambda _: scene.owed and pytest.fail("owed")
    scene.ask("caption", "vision", restore=False)
    scene.end("caption")
    assert scene.arbiter.dump()["debts"] == []


def test_spilled_stranger_that_is_larger_than_the_card_still_comes_back():
    scene = Scene()
    scene.spills = True
    scene.acquire()
    scene.take(20000)
    scene.load("giant")
    scene.wait(12)
    scene.take(-20000)
    scene.release()
    scene.wait(60, step=1)
    assert scene.restores == ["giant"] and scene.resident["giant"].where == {BIG: 24576}


def test_model_whose_pin_is_being_put_back_is_not_lost_to_the_next_restore():
    scene = pushing_out(Scene("small", "huge"))
    scene.acquire()
    scene.release(more_coming=True)
    scene.load("small")
    scene.take(3000)
    scene.auto = False
    scene.wait(11)
    assert scene.restores == ["small"], "one at a time on a server"
    scene.complete()
    scene.auto = True
    scene.take(-3000)
    scene.wait(5)
    assert set(scene.resident) == {"small", "huge"}


def test_model_that_a_caption_pushes_out_while_the_list_fails_is_not_lost():
    scene = pushing_out(Scene("chat"))
    scene.late = fx.Look
    scene.ask("caption", "huge", restore=False)
    scene.frozen = True
    scene.deliver()
    scene.end("caption")
    scene.wait(5)
    scene.frozen = False
    scene.wait(15)
    assert scene.restores == ["chat"] and set(scene.resident) == {"chat"}


def test_owed_model_that_a_direct_chat_has_put_on_the_cpu_is_not_restored_under_the_next_lease():
    scene = Scene("chat")
    scene.acquire()
    scene.release(more_coming=True)
    scene.load("chat", where={})
    scene.wait(2)
    scene.acquire("next")
    scene.wait(20)
    assert scene.restores == []
    scene.release("next")
    scene.wait(5)
    assert scene.resident["chat"].where == {BIG: 14000}


def test_owed_model_that_is_loaded_for_good_and_spills_is_reloaded_as_it_is_now():
    scene = Scene()
    scene.by_request = scene.spills = True
    scene.load("chat")
    scene.acquire()
    scene.take(16000)
    scene.by_request = False
    scene.load("chat", "pinned")
    scene.wait(1)
    scene.take(-16000)
    scene.release()
    scene.wait(5)
    assert (scene.resident["chat"].shape, scene.resident["chat"].where) == ("pinned", {BIG: 14000})


def test_spilled_models_one_reload_is_not_spent_while_the_driver_fails_for_a_moment():
    scene = Scene("chat")
    scene.spills = True
    scene.acquire()
    scene.release(more_coming=True)
    scene.take(12000)  # a game
    scene.wait(15)
    scene.readable = False
    scene.wait(5)
    assert scene.restores == ["chat"] and scene.resident["chat"].where == {BIG: 12576}
    scene.readable = True
    scene.take(-12000)
    assert scene.resident["chat"].where == {BIG: 14000}


@pytest.mark.parametrize("is_the_users", [False, True])
def test_only_a_captions_model_makes_way_for_a_restore_that_failed_though_it_seemed_to_fit(is_the_users):
    scene = Scene("chat")
    scene.acquire()
    scene.auto = False
    scene.release(more_coming=True)
    scene.ask(model="vision", restore=is_the_users)
    scene.end()
    scene.wait(11)
    scene.send(ev.RestoreEnded(scene.pending.pop().key, "out of memory"))
    assert scene.evictions == ["chat"] + ["vision"] * (not is_the_users)
