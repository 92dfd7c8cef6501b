"""Who goes next."""

from datetime import datetime

import pytest

from gpu_broker.core import effects as fx
from gpu_broker.core import events as ev
from gpu_broker.core import forecast, jobs
from gpu_broker.core.facts import Rules
from gpu_broker.core.schedule import Window
from support.sim import BIG, SMALL, Sim


def serve_all(sim):
    while sim.state.running:
        sim.end(next(iter(sim.state.running)))
    return [effect.id for effect in sim.all(fx.Admit)]


def test_higher_priority_first_then_arrival():
    sim = Sim(max_concurrent=1)
    sim.acquire()
    for name, priority in (("low", 1), ("mid", 5), ("first", 10), ("second", 10)):
        sim.ask(name, priority=priority)
    sim.release()
    assert len(sim.state.running) == 1
    assert serve_all(sim) == ["first", "second", "mid", "low"]


@pytest.mark.parametrize(("waited", "order"), [(149, ["new", "old"]), (150, ["old", "new"])])
def test_waiting_raises_priority_by_one_every_thirty_seconds(waited, order):
    sim = Sim("chat", max_concurrent=1)
    sim.ask("running")
    sim.ask("old", priority=5)
    sim.wait(waited, step=1)
    sim.ask("new")
    assert serve_all(sim)[1:] == order


def test_lease_waits_for_the_answer_in_flight_and_new_ones_queue_behind_it():
    sim = Sim("chat")
    sim.ask()
    assert sim.acquire() is None and sim.ask("later") is None and sim.evictions == []
    sim.end()
    assert sim.passed("L") and not sim.passed("later")


def test_drain_cuts_a_lower_priority_and_a_stalled_answer():
    sim = Sim("chat")
    sim.ask("background", priority=5)
    sim.ask("stalled")
    sim.send(ev.Progressed("stalled"))
    sim.acquire()
    sim.wait(29.9)
    assert sim.all(fx.Refuse) == []
    sim.wait(0.2)
    assert [cut.id for cut in sim.all(fx.Refuse)] == ["background", "stalled"] and sim.passed("L")


def test_equal_answer_is_never_cut_and_chats_pass_again_until_it_ends():
    sim = Sim("chat")
    sim.ask("long")
    sim.acquire()
    sim.ask("short")
    sim.wait(31)
    assert sim.passed("short") and sim.passed("long") and not sim.passed("L")
    sim.end("long")
    assert sim.ask("too late") is None
    sim.end("short")
    assert sim.passed("L")


def test_preference_orders_but_never_cuts():
    sim = Sim("chat")
    sim.send(ev.GrantChanged("comfyui", True))
    sim.ask()
    sim.acquire()
    sim.wait(100)
    assert sim.all(fx.Refuse) == []


@pytest.mark.parametrize(
    ("idle", "holder", "waiter", "after_s"),
    [
        (True, 10, 10, 0),
        (True, 5, 10, 0),
        (True, 10, 5, 10),
        (False, 5, 10, 0),
        (False, 10, 10, 30),
        (False, 10, 5, 150),
    ],
)
def test_recall(idle, holder, waiter, after_s):
    sim = Sim()
    sim.acquire(priority=holder)
    sim.renew(idle=idle)
    sim.ask(priority=waiter)
    while not sim.recalled():
        sim.wait(1, step=1)
    assert sim.now == after_s


def test_recall_lapses_when_the_waiter_hangs_up():
    sim = Sim()
    sim.acquire(priority=5)
    sim.ask()
    sim.end()
    assert not sim.recalled() and sim.state.jobs.get("R").error == "the client hung up"


def test_request_is_failed_by_name_after_hold_s():
    sim = Sim(rules=Rules(hold_s=20))
    sim.acquire()
    sim.ask()
    sim.wait(20)
    assert sim.verdicts["R"].message == f"Held for 20 s (hold_s), waiting for comfyui to give {BIG} back."


def test_request_under_its_own_lease_passes_or_is_refused_at_once():
    sim = Sim("embed", keep=frozenset({"embed"}))
    sim.acquire()
    sim.acquire("rival")
    assert isinstance(sim.ask("kept", "embed", lease_id="L"), fx.Admit)
    assert sim.ask("caption", "vision", lease_id="L").code == "own_lease"


def test_holder_of_one_card_gets_a_second_past_a_chat_that_waits_for_the_first():
    sim = Sim(cards={BIG: 24576, SMALL: 6144})
    sim.acquire()
    sim.ask()
    assert sim.acquire("second", SMALL, beside="L")
    assert sim.acquire("same", BIG, beside="L").code == "own_lease"


def test_all_that_was_held_is_served_in_the_servers_turn():
    sim = Sim("chat", max_concurrent=1)
    sim.acquire()
    sim.ask("chat")
    sim.ask("indexing", priority=1)
    sim.release()
    sim.acquire("next")
    assert serve_all(sim) == ["chat", "indexing"]
    sim.wait(1.1)
    assert sim.passed("next")


def test_turn_is_counted_from_when_the_model_is_ready():
    sim = Sim("chat", auto=False)
    sim.acquire()
    sim.complete()
    sim.wait(0.1)
    sim.ask()
    sim.release()
    sim.acquire("next")
    sim.wait(25)
    sim.complete()
    sim.wait(25)
    assert sim.ask("still in the turn")
    sim.wait(6)
    assert sim.ask("after it") is None


def contend(sim, seconds, renders, chat_times=(), agent=False, render_s=4, answer_s=2):
    """Play a ComfyUI with a queue against chats. Return when each render and each answer ended."""
    rendered, answered, lease, render_ends, started = [], [], None, None, {}
    while sim.now < seconds:
        if sim.now in chat_times or (agent and not sim.state.running and not sim.state.held):
            sim.ask(f"chat at {sim.now}")
        if lease is None and len(rendered) < renders:
            sim.acquire(lease := f"lease at {sim.now}")
        if sim.passed(lease):
            render_ends = render_ends or sim.now + render_s
            if sim.now >= render_ends:
                rendered.append(sim.now)
                render_ends = None
                if sim.recalled(lease) or len(rendered) == renders:
                    sim.release(lease)
                    lease = None
        for request in list(sim.state.running):
            if sim.now >= started.setdefault(request, sim.now) + answer_s:
                sim.end(request)
                answered.append(sim.now)
        sim.wait(0.5, step=0.5)
    return rendered, answered


def test_chat_during_fifty_renders_is_answered_within_a_turn_and_a_render():
    sim = Sim("chat")
    rendered, answered = contend(sim, 300, renders=50, chat_times=[1])
    assert answered[0] - 2 <= 1 + 30 + 4
    assert len(rendered) == 50 and sim.evictions == ["chat"] * 2


def test_tireless_agent_and_long_queue_both_progress_with_two_swaps_in_two_turns():
    sim = Sim("chat")
    swaps = []
    sim.on_effect = lambda effect: isinstance(effect, fx.Evict | fx.Restore) and swaps.append(sim.now)
    rendered, answered = contend(sim, 600, renders=1000, agent=True)
    assert min(later - earlier for earlier, later in zip(swaps, swaps[2:], strict=False)) >= 60
    for start in range(0, 520, 10):
        assert any(start <= moment < start + 45 for moment in rendered)
        assert any(start <= moment < start + 45 for moment in answered)


def test_schedule_prefers_and_the_newest_grant_beats_it():
    sim = Sim(schedule=[Window(22 * 60, 6 * 60, "llm")])
    sim.local_time = datetime(2026, 1, 1, 23, 0)
    sim.acquire()
    sim.wait(0.1)
    sim.send(ev.GrantChanged("trainer", True))
    sim.send(ev.GrantChanged("comfyui", True))
    sim.ask()
    sim.wait(100)
    assert not sim.recalled()
    sim.send(ev.GrantChanged("comfyui", False))
    assert sim.state.preferred == "trainer"
    sim.release()
    sim.end()
    sim.wait(2)
    sim.send(ev.GrantChanged("trainer", False))
    sim.acquire("night")
    sim.ask("maintenance", priority=1)
    assert sim.recalled("night")


def test_waiters_see_their_place_what_they_wait_for_and_how_long():
    sim = Sim("chat", max_concurrent=1)
    sim.ask("past")
    sim.wait(4)
    sim.end("past")
    sim.acquire(estimate_s=60)
    sim.wait(10)
    sim.ask("second", priority=5)
    sim.ask("first")
    seen = [(p.waiter.id, p.place, p.eta_s, p.waiter.waiting_for) for p in forecast.prospects(sim.state)]
    reason = f"comfyui to give {BIG} back"
    assert seen == [("first", 1, 50, reason), ("second", 2, 54, reason)]


def test_wait_behind_a_job_with_no_estimate_and_no_past_is_unknown():
    sim = Sim()
    sim.acquire()
    sim.ask()
    assert forecast.prospects(sim.state)[0].eta_s is None


def test_history_is_bounded():
    sim = Sim("chat")
    for number in range(jobs.HISTORY_SIZE + 1):
        sim.ask(str(number))
        sim.end(str(number))
    assert sim.state.jobs.get("0") is None and sim.state.jobs.get("1").state == "completed"


def test_request_on_a_frozen_server_is_ended_by_name():
    sim = Sim("chat")
    sim.ask()
    sim.frozen = True
    sim.wait(60)
    assert sim.passed("R")
    sim.wait(4)
    assert sim.verdicts["R"] == fx.Refuse("R", "cut", "llm is silent.")
