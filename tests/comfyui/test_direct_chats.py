"""Chats that go straight to the server, as they do for most users."""

import pytest

from rig.running import until
from support.calls import background, call, chat_body, notices, said, settled
from support.crowd import Gate, other, shown, slow_render
from support.graphs import outputs, screen, stock
from support.ollama import CHAT


@pytest.fixture(autouse=True)
def chat_is_loaded(world):
    world.ollama.load(CHAT, keep_alive=-1)


def chat_directly(world):
    return said(call("POST", f"{world.ollama.url}/api/chat", chat_body(CHAT, keep_alive=-1)))


def heavy(key="40", **inputs):
    """Return a node with a model that leaves no room for the LLM, and that ComfyUI keeps loaded."""
    return other("Heavy", key, mib=18_000, **inputs)


def test_reply_after_a_picture_is_wholly_on_the_gpu(crowded, world):
    world.serve(comfyui="linger_s = 9000")
    outputs(crowded.run(heavy()))
    assert world.comfyui_mib() == 0 and world.peak_mib >= 18_000
    assert chat_directly(world) and world.ollama.resident[CHAT]["on_gpu"] == 1


def test_five_prompts_posted_one_by_one_load_the_llm_once(comfy, world):
    broker = world.serve()
    for _ in range(5):
        outputs(comfy.run(other("LoadAndFill")))
    settled(broker)
    assert world.ollama.loads == [CHAT] * 2 and world.ollama.resident[CHAT]["pinned"]


@pytest.mark.parametrize("turn_s", [0, pytest.param(9000, marks=pytest.mark.slow)])
def test_chats_during_a_render_never_cost_a_later_node_its_room(crowded, world, turn_s):
    world.serve(top=f"turn_s = {turn_s}", comfyui="linger_s = 0")
    world.may_share = True
    first, second = Gate(crowded), Gate(crowded)
    graph = stock() | first.node("40", after=["9", 0]) | other("LoadAndFill", "42", mib=20_000, after=["40", 0])
    graph |= second.node("44", after=["42", 0]) | other("LoadAndFill", mib=20_000, after=["44", 0])
    prompt_id = crowded.queue(graph)
    for gate in (first, second):
        gate.reached()
        assert chat_directly(world)
        gate.open()
    assert shown(crowded.result(prompt_id)) and world.ollama.unloads.count(CHAT) >= 3


def test_chat_during_a_render_pauses_one_that_may_pause(crowded, world):
    broker = world.serve(top="turn_s = 0", comfyui="pause = true")
    world.may_share = True
    unpaused, gate = shown(crowded.run(slow_render(0, steps=3))), Gate(crowded)
    with screen(crowded) as shows:
        prompt_id = crowded.queue(gate.in_sampler(slow_render(0, steps=3), 1))
        gate.reached()
        world.ollama.busy[CHAT] = 1  # an answer that goes on until the test ends it
        chat = background(chat_directly, world)
        gate.open_once_recalled()
        until(lambda: shows("Paused for") and world.comfyui_mib() <= 20, "the render has left the card")
        assert chat.result() and CHAT in world.ollama.resident
        world.ollama.busy[CHAT] = 0
        assert shown(crowded.result(prompt_id)) == unpaused and len(notices(broker, "granted")) == 3
