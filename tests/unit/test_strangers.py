"""Models that cannot be evicted, and models that are loaded past the proxy."""

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from support.scene import BIG, Scene, key


@pytest.mark.parametrize("need", [None, 20000])
def test_best_effort_evicts_what_it_can_and_names_the_cure_once(need):
    scene = Scene("chat", "vision", "embed")
    scene.stuck = {"chat", "embed"}
    granted = scene.acquire(need_mib=need, best_effort=True)
    assert (granted.evicted, granted.warnings) == ([key("vision")], ["It cannot unload."])


def test_best_effort_says_nothing_of_a_model_that_is_not_in_its_way_until_it_grows_after_a_restart():
    scene = Scene("chat")
    scene.stuck = {"chat"}
    assert scene.acquire(need_mib=8000, best_effort=True).warnings == []
    scene.restart()
    scene.send(ev.GrowthAsked("G", "L", 20000))
    assert scene.verdicts["G"].warnings == ["It cannot unload."]


def test_best_effort_outlives_a_failed_eviction_and_does_not_repeat_it_as_it_grows():
    scene = Scene("chat", auto=False)
    scene.acquire(need_mib=15000, best_effort=True)
    scene.send(ev.EvictEnded(scene.pending.pop().key, gone=False, error="Restart that server."))
    scene.send(ev.GrowthAsked("G", "L", 20000))
    for granted in (scene.verdicts["L"], scene.verdicts["G"]):
        assert (granted.evicted, granted.warnings) == ([], ["Restart that server."])
    assert scene.evictions == ["chat"]


def rendering(**terms):
    scene = Scene()
    scene.spills = True
    scene.acquire(**terms)
    scene.take(16000)
    scene.wait(100, step=1)
    return scene


@pytest.mark.parametrize("need", [None, 20000])
def test_stranger_recalls_a_render_and_goes_before_its_next_node_each_time(need):
    scene = rendering(need_mib=need)
    for time in (1, 2):
        scene.auto, scene.lag_s = False, 1
        scene.load("chat")
        scene.wait(0.5)
        assert scene.leases["L"].strangers and len(scene.all(fx.StrangerCame)) == time
        assert scene.leases["L"].recalled_for == "a chat with chat"
        assert scene.owed == {"chat": f"comfyui to give {BIG} back"}
        scene.send(ev.GrowthAsked(f"node {time}", "L", 20000))
        scene.complete()
        scene.wait(0.8)
        assert not scene.passed(f"node {time}"), "not before its memory is back"
        scene.wait(0.5)
        assert scene.verdicts[f"node {time}"].evicted == [key("chat")]
        assert not (scene.leases["L"].strangers or scene.recalled()) and scene.leases["L"].need_mib == need
    scene.auto = True
    scene.take(-16000)
    scene.release()
    assert scene.resident["chat"].where == {BIG: 14000}


def test_stranger_waits_out_a_busy_holders_turn_as_a_held_chat_does():
    scene = Scene(auto=False)
    scene.acquire()
    scene.load("chat")
    scene.wait(29, step=1)
    assert scene.leases["L"].strangers and not scene.recalled()
    scene.wait(2, step=1)
    assert scene.recalled()


def test_stranger_is_evicted_once_idle_though_the_holder_never_asks():
    scene = rendering()
    scene.load("chat")
    scene.wait(9)
    assert scene.evictions == []
    scene.wait(2)
    assert scene.evictions == ["chat"] and not scene.leases["L"].strangers


def test_stranger_beside_an_idle_holder_recalls_it_and_stays():
    scene = Scene()
    scene.acquire()
    scene.renew(idle=True)
    scene.load("chat")
    scene.wait(20)
    assert scene.recalled() and scene.evictions == []


def test_model_that_fits_beside_the_holders_need_is_no_stranger():
    scene = rendering(need_mib=16000)
    scene.load("small")
    scene.wait(20)
    scene.send(ev.GrowthAsked("G", "L", 16000))
    assert scene.passed("G") and not scene.recalled() and scene.evictions == scene.all(fx.StrangerCame) == []


def test_stranger_that_came_while_no_broker_ran_is_found():
    scene = Scene(auto=False)
    scene.acquire()
    scene.load("chat")
    scene.restart()
    assert scene.leases["L"].strangers == {key("chat")}


def test_stranger_that_could_never_be_whole_gets_its_share_back_after_the_lease():
    scene = Scene("embed", keep=frozenset({"embed"}))
    scene.spills = True
    scene.acquire()
    scene.take(20000)
    scene.load("giant")
    scene.take(-20000)
    scene.release()
    scene.wait(60, step=1)
    assert scene.restores == ["giant"] and scene.resident["giant"].where == {BIG: 23976} and not scene.owed


def test_stranger_that_spilled_is_still_one_after_a_restart():
    scene = rendering()
    scene.load("chat")
    scene.wait(1)
    scene.restart()
    scene.send(ev.GrowthAsked("G", "L", 1))
    assert scene.verdicts["G"].evicted == [key("chat")]


@pytest.mark.parametrize("keep", [frozenset(), frozenset({"chat"})])
def test_spilled_model_that_a_new_broker_finds_under_a_lease_goes_unless_it_is_kept(keep):
    scene = Scene(keep=keep)
    scene.spills = True
    scene.acquire()
    scene.take(16000)
    scene.load("chat")
    scene.restart()
    scene.send(ev.GrowthAsked("G", "L", 1))
    scene.wait(40, step=1)
    assert scene.passed("G") and scene.evictions == ([] if keep else ["chat"]) and not scene.recalled()
