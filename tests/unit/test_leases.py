"""Granting, ending and restoring."""

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from support.sim import BIG, Sim, key


def test_lease_waits_for_the_list_and_then_for_the_memory():
    sim = Sim("chat", auto=False)
    sim.lag_s = 1
    assert sim.acquire() is None and sim.evictions == ["chat"]
    sim.complete()
    sim.wait(0.9)
    assert not sim.passed("L")
    sim.wait(0.2)
    assert sim.verdicts["L"] == fx.Granted("L", BIG, 24576, [key("chat")], [])


def test_memory_that_never_comes_back_is_granted_after_five_seconds_with_a_warning():
    sim = Sim("chat")
    sim.lag_s = 1000
    sim.acquire()
    sim.wait(4.8)
    assert not sim.passed("L")
    sim.wait(0.4)
    assert "Something else holds 14000 MiB" in sim.verdicts["L"].warnings[0]


def test_unknown_memory_evicts_all_but_keep_and_is_not_waited_for():
    sim = Sim("chat", "vision", "embed", keep=frozenset({"embed"}))
    sim.readable, sim.lag_s = False, 1000
    granted = sim.acquire(need_mib=10)
    assert granted.free_mib is None and sim.evictions == ["chat", "vision"]


def test_model_loaded_since_the_last_look_is_evicted_too():
    sim = Sim()
    sim.load("chat")
    assert sim.acquire().evicted == [key("chat")]


def test_restore_replays_the_recipe():
    sim = Sim()
    sim.load("chat", shape="ctx 32768")
    sim.acquire()
    sim.wait(60)
    assert sim.restores == []
    sim.release()
    assert sim.resident["chat"].shape == "ctx 32768" and not sim.state.debts


@pytest.mark.parametrize("ending", ["withdrawn", "timeout", "stuck"])
def test_failed_acquire_restores_what_it_evicted(ending):
    sim = Sim("chat", "vision", auto=False)
    sim.acquire(wait_s=5)
    sim.send(sim.outcome(sim.pending.pop(0)))
    stuck = sim.pending.pop()
    if ending == "withdrawn":
        sim.release()
    elif ending == "timeout":
        sim.wait(5.1)
        assert "vision on llm to unload" in sim.verdicts["L"].message
    sim.send(ev.EvictEnded(stuck.key, gone=False, error="vision is still loaded" * (ending == "stuck")))
    sim.wait(6)
    sim.complete()
    assert isinstance(sim.verdicts["L"], fx.Refuse) and set(sim.resident) == {"chat", "vision"}


def test_expired_holder_that_is_still_sampling_is_not_loaded_upon():
    sim = Sim("chat")
    sim.acquire(ttl_s=2)
    sim.other[BIG] = 20000
    sim.wait(3)
    assert "L" not in sim.state.leases
    sim.ask()
    assert sim.ask("fits", "embed")
    sim.end("fits")
    sim.wait(100)
    assert sim.restores == [] and not sim.passed("R")
    sim.other[BIG] = 0
    sim.wait(0.3)
    assert sim.restores == ["chat"] and sim.passed("R")


def test_expired_holder_acquires_again_past_the_chat_that_waits_for_its_memory():
    sim = Sim("chat")
    sim.acquire(ttl_s=2)
    sim.other[BIG] = 20000
    sim.wait(3)
    sim.ask()
    assert sim.acquire("again")


def test_after_a_release_the_memory_is_waited_for_five_seconds_at_most():
    sim = Sim("chat")
    sim.acquire()
    sim.other[BIG] = 20000
    sim.release()
    sim.wait(4.8)
    assert sim.restores == []
    sim.wait(0.4)
    assert sim.restores == ["chat"]


def test_cuda_context_left_by_the_holder_delays_nothing():
    sim = Sim("huge", cards={BIG: 20100})
    sim.acquire()
    sim.other[BIG] = 500
    sim.release()
    assert sim.restores == ["huge"]


def test_lease_cannot_expire_while_a_renewal_is_open_and_never_revives():
    sim = Sim()
    sim.acquire(ttl_s=2)
    sim.send(ev.RenewOpened("L"))
    sim.wait(10)
    sim.send(ev.RenewClosed("L"))
    sim.wait(1.9)
    assert "L" in sim.state.leases
    sim.wait(0.2)
    sim.renew()
    assert not sim.state.leases and sim.state.jobs.get("L").state == "failed"


def test_clock_jump_gives_a_fresh_term():
    sim = Sim()
    sim.acquire(ttl_s=15)
    sim.now += 3600
    sim.send(ev.ClockJumped())
    sim.wait(14)
    assert "L" in sim.state.leases


def test_restore_waits_while_another_lease_is_next():
    sim = Sim("chat")
    sim.acquire()
    sim.acquire("second")
    sim.release()
    assert sim.passed("second") and sim.restores == []
    sim.release("second")
    assert (sim.evictions, sim.restores) == (["chat"], ["chat"])


def test_more_coming_puts_restores_off_until_ten_seconds_after_the_caption():
    sim = Sim("chat")
    sim.acquire()
    sim.release(more_coming=True)
    sim.wait(5)
    sim.ask("caption", "vision", restore=False)
    sim.wait(30)
    sim.end("caption")
    sim.wait(9.8)
    assert sim.restores == []
    sim.wait(0.4)
    assert sim.restores == ["chat"]


def test_model_that_only_a_caption_loaded_is_not_owed_until_a_chat_uses_it():
    for chatted, restored in ((False, []), (True, ["vision"])):
        sim = Sim()
        for request, restore in [("caption", False), ("chat", True)][: 1 + chatted]:
            sim.ask(request, "vision", restore=restore)
            sim.end(request)
        sim.acquire()
        sim.release()
        assert (sim.evictions, sim.restores) == (["vision"], restored)


def test_model_pushed_out_by_a_caption_comes_back():
    sim = Sim("chat")
    sim.ask("caption", "huge", restore=False)
    del sim.resident["chat"]
    sim.end("caption")
    sim.wait(11)
    assert set(sim.resident) == {"chat"}


def test_restore_gives_way_to_a_request_that_would_push_it_out_and_never_evicts_it():
    sim = Sim("chat")
    sim.acquire()
    sim.ask(model="huge")
    sim.release()
    sim.end()
    sim.wait(60)
    assert set(sim.resident) == {"huge"} and sim.restores == []
    del sim.resident["huge"]
    sim.wait(4)
    assert sim.restores == ["chat"]


@pytest.mark.parametrize(("shape", "order"), [("", [fx.Restore, fx.Admit]), ("ctx 64k", [fx.Admit])])
def test_restore_goes_before_its_requests_unless_they_would_reload_it(shape, order):
    sim = Sim("chat")
    sim.acquire()
    sim.ask(shape=shape)
    sim.release()
    assert [type(effect) for effect in sim.all(fx.Restore | fx.Admit)] == order


def test_failing_restore_is_tried_again_and_then_reported():
    sim = Sim("chat", auto=False)
    sim.acquire()
    sim.complete()
    sim.wait(0.1)
    sim.release()
    for _ in range(40):
        sim.wait(1)
        if sim.pending:
            sim.send(ev.RestoreEnded(sim.pending.pop().key, "out of memory"))
    assert len(sim.restores) == 5 and sim.notices("restore_failed") == [
        "chat on llm could not be restored: out of memory"
    ]


def test_restore_waits_for_a_stopped_server_to_return():
    sim = Sim("chat")
    sim.acquire()
    sim.stopped = True
    sim.wait(1)
    sim.release()
    sim.wait(600, step=1)
    sim.stopped = False
    sim.wait(4)
    assert sim.restores == ["chat"]


def test_model_that_a_client_unloaded_is_no_longer_owed():
    sim = Sim("chat")
    sim.acquire()
    sim.send(ev.Dismissed(key("chat")))
    sim.release()
    assert sim.restores == []


def test_sweep_works_beside_a_holder_and_owes_nothing():
    sim = Sim("chat", "embed", keep=frozenset({"embed"}))
    sim.acquire(need_mib=1000)
    sim.send(ev.SweepAsked("sweep", BIG))
    sim.release()
    sim.wait(10)
    assert sim.verdicts["sweep"].evicted == [key("chat")] and set(sim.resident) == {"embed"}


def test_model_still_loading_at_the_grant_is_evicted_when_it_appears():
    sim = Sim()
    sim.acquire()
    sim.load("chat")
    sim.wait(0.5)
    assert not sim.resident and sim.notices("stranger")
    sim.release()
    assert sim.restores == ["chat"]


def test_stranger_that_spilled_recalls_an_idle_holder_and_is_reloaded():
    sim = Sim()
    sim.acquire()
    sim.load("chat", where={BIG: 3000})
    sim.wait(0.5)
    assert sim.notices("stranger") and sim.notices("spill") and not sim.recalled() and sim.evictions == []
    sim.renew(idle=True)
    assert sim.recalled()
    sim.release()
    assert sim.resident["chat"].where == {BIG: 14000}


def test_lease_waits_a_while_for_a_server_that_fell_silent_and_is_then_granted_with_a_warning():
    sim = Sim()
    sim.frozen = True
    sim.acquire()
    sim.wait(19)
    assert sim.state.claims["L"].waiting_for == "llm to answer"
    sim.wait(2)
    assert sim.verdicts["L"].warnings == ["llm is silent. Whatever it holds was not evicted."]


def test_stopping_turns_waiters_away_and_keeps_the_debt():
    sim = Sim("chat")
    sim.acquire()
    sim.ask()
    sim.send(ev.Stopping())
    assert sim.verdicts["R"].code == "stopping" and key("chat") in sim.state.debts
