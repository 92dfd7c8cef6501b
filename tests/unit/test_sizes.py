"""Lists that show half of a model, and a chip that shares the host's memory."""

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core.facts import HOST
from support.scene import BIG, TWO, Scene


def half_listed(*resident, gives_estimates=False, **server):
    scene = Scene(**server)
    scene.listed_share, scene.gives_estimates = 0.5, gives_estimates
    for name in resident:
        scene.load(name)
    scene.wait(4)
    return scene


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("resident", [["chat"], ["chat", "embed"]])
def test_size_is_what_the_eviction_freed_where_that_is_more_than_was_listed(resident, restarts):
    scene = half_listed(*resident)
    scene.acquire()
    scene.wait(2.5)
    scene.release(more_coming=True)
    scene.acquire("next", need_mib=15000)
    if restarts:
        scene.restart()
    assert scene.passed("next") and scene.ask() is None and scene.ask("fits", "vision")


def test_listed_size_far_below_the_files_is_not_believed():
    scene = half_listed("chat", gives_estimates=True)
    scene.drop("chat")
    scene.wait(4)
    assert scene.acquire(need_mib=15000) and scene.ask() is None


def test_half_listed_model_is_not_restored_on_a_holder_and_none_of_it_is_blamed_on_one():
    scene = half_listed("chat", gives_estimates=True)
    scene.acquire()
    scene.wait(0.5)
    scene.take(14000)
    scene.release()
    scene.wait(30)
    assert scene.restores == []
    scene.take(-14000)
    scene.wait(5)
    assert scene.restores == ["chat"] and scene.leftovers() == []
    assert [model.size_mib for model in scene.view.servers["llm"].models] == [14000]


def test_listed_size_stands_where_less_was_freed():
    scene = Scene("chat")
    scene.acquire()
    scene.homes["chat"] = {BIG: 14000}
    scene.on_effect = lambda effect: isinstance(effect, fx.Restore) and scene.other.update({BIG: -2000})
    scene.release()
    assert [model.size_mib for model in scene.view.servers["llm"].models] == [14000]


def test_model_whose_card_was_never_learnt_comes_back_when_any_card_has_room():
    scene = Scene("vision", cards=TWO)
    scene.hides_models = True
    scene.acquire()
    scene.wait(6)
    scene.take(6000, "GPU-small")
    scene.ask(model="chat")
    scene.release()
    scene.end()
    scene.wait(15)
    assert set(scene.resident) == {"chat", "vision"}


def test_shared_chip_is_one_device_and_a_holder_that_stays_on_it_holds_the_restore():
    scene = Scene("chat", cards={HOST: 24576})
    assert scene.acquire(device=None, ttl_s=2).device == HOST and scene.evictions == ["chat"]
    scene.take(20000, HOST)
    scene.wait(30)
    assert scene.restores == [] and list(scene.view.devices) == [HOST]
    scene.take(-18000, HOST)
    assert scene.restores == ["chat"] and scene.leftovers(HOST) == []


def test_shared_chip_whose_figure_leaves_the_model_out_costs_two_seconds_and_no_warning():
    scene = Scene("chat", cards={HOST: 24576})
    scene.hides_models = True
    scene.acquire(device=HOST)
    scene.wait(2.1)
    assert scene.verdicts["L"].warnings == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("newcomer", "comes_back"), [(10000, True), (13000, False)])
def test_model_with_only_an_estimate_is_tried_where_its_file_has_room(restarts, newcomer, comes_back):
    scene = Scene()
    scene.reports_sizes, scene.gives_estimates = False, True
    scene.load("chat")
    scene.acquire(need_mib=2000)
    scene.send(ev.GrowthAsked("G", "L", 20000))  # beside a holder, its eviction shows no size
    scene.wait(3)
    scene.release(more_coming=True)
    scene.load("vision", where={BIG: newcomer})
    scene.wait(4)
    if restarts:
        scene.restart()
    scene.wait(30)
    assert scene.evictions[0] == "chat" and ("chat" in scene.resident) == comes_back


def test_holder_that_has_gone_is_not_blamed_for_what_a_restored_model_holds_unlisted():
    scene = half_listed("chat", "embed", keep=frozenset({"embed"}))
    scene.on_effect = lambda effect: isinstance(effect, fx.Evict) and scene.other.update({BIG: 7000})
    scene.acquire()  # a game starts as the model leaves, so that only its listed half seems to
    scene.wait(3)
    scene.take(-7000)
    scene.take(16000)
    scene.other[BIG] = 0
    scene.late = fx.Measure
    scene.release()
    scene.deliver(late=fx.Look)  # the restore starts before a list has confirmed the reading
    assert scene.restores == ["chat"]
    scene.deliver()
    scene.wait(10)
    assert scene.leftovers() == []
