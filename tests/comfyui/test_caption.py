"""The caption node in real ComfyUI, against stand-ins that misbehave on request."""

import base64
import io

import pytest
from PIL import Image

from rig.running import failure, server_table, until
from support.calls import settled
from support.cards import BIG
from support.graphs import CAPTION, caption, changed, node, outputs, screen, workflow
from support.ollama import CHAT, VISION
from support.other_servers import LlamaSwap, LMStudio


def picture_in(body):
    return Image.open(io.BytesIO(base64.b64decode(body["messages"][0]["images"][0])))


def describe(body):
    return ["This image ", f"shows red {picture_in(body).getpixel((0, 0))[0]}"]


def test_twenty_pictures_give_twenty_captions_in_order_with_one_load(comfy, world):
    world.serve()
    world.ollama.words = describe
    graph = caption(image=["list", 0])
    for red in range(20):
        graph[f"red{red}"] = node("EmptyImage", width=32, height=32, batch_size=1, color=red << 16)
    for name, members in (("low", range(10)), ("high", range(10, 20))):
        graph[name] = node("CreateList", **{f"inputs.input{n}": [f"red{red}", 0] for n, red in enumerate(members)})
    graph["list"] = node("CreateList", **{"inputs.input0": ["low", 0], "inputs.input1": ["high", 0]})
    with screen(comfy) as shows:
        result = outputs(comfy.run(graph))
        until(lambda: all(shows(f'"value": {n}, "max": 20') for n in (1, 20)), "the progress bar")  # it skips others
    assert result[CAPTION]["text"] == [f"red {red}" for red in range(20)] == result["3"]["text"][0].split("\n")
    assert world.ollama.loads == [VISION] and not any(body["think"] for body in world.ollama.asked)


def test_transparent_tiny_and_huge_pictures(comfy, world):
    world.serve()
    graph = caption(image=["list", 0])
    graph["tiny"] = node("EmptyImage", width=1, height=1, batch_size=1, color=0)
    graph["huge"] = node("EmptyImage", width=6000, height=4000, batch_size=1, color=0)
    graph["rgba"] = node("JoinImageWithAlpha", image=["1", 0], alpha=["1", 1])
    graph["list"] = node(
        "CreateList", **{f"inputs.input{n}": [name, 0] for n, name in enumerate(("tiny", "huge", "rgba"))}
    )
    outputs(comfy.run(graph))
    assert [picture_in(body).size for body in world.ollama.asked] == [(32, 32), (1024, 683), (451, 300)]


def test_reasoning_goes_to_its_own_output_and_a_cut_caption_is_trimmed_with_a_warning(comfy, world):
    world.serve()
    world.ollama.words, world.ollama.done_reason = ["<thi", "nk>hmm</th", "ink>a fox, sn"], "length"
    result = outputs(comfy.run(changed(caption(thinking=True), "3", source=[CAPTION, 2])))
    assert (result[CAPTION]["text"], result["3"]["text"]) == (["a fox"], ["hmm"])
    assert "max_tokens" in result[CAPTION]["warnings"][0]


@pytest.mark.parametrize(
    ("fault", "widgets", "said"),
    [
        ({"words": [" "]}, {}, "empty answer"),
        ({"words": ["<think>on and on"]}, {}, "only reasoning"),
        ({"finishes": False}, {}, "broke off"),
        ({}, {"model": CHAT}, "text-only"),
        ({}, {"model": "absent"}, VISION),
        ({"word_s": 1e6}, {"timeout_s": 1}, "timeout_s"),
    ],
)
def test_failure_is_an_error_that_names_the_cause(comfy, world, fault, widgets, said):
    world.serve()
    vars(world.ollama).update(fault)
    assert said in failure(comfy.run(caption(**widgets)))


def test_workflow_cannot_make_the_pack_call_a_new_address(comfy, world):
    world.serve()
    other = world.enter_context(LMStudio())
    assert world.ollama.url in failure(comfy.run(caption(server=other.url))) and other.seen == []


def test_cancel_hangs_up_on_the_server(comfy, world):
    world.serve()
    world.ollama.word_s = 1e6
    prompt_id = comfy.queue(caption())
    until(lambda: world.ollama.asked, "the request")
    comfy.post("/interrupt")
    assert failure(comfy.result(prompt_id, 20)) == "interrupted"
    until(lambda: world.ollama.hangups, "the hang-up")


def test_loaded_model_keeps_its_context_and_a_spill_is_warned_of(comfy, world):
    world.ollama.spills = True
    world.cards.hold(BIG, "game", 22000)
    world.ollama.load(VISION, num_ctx=16384)
    world.serve()
    assert "spilled" in outputs(comfy.run(caption()))[CAPTION]["warnings"][0] and world.ollama.loads == [VISION]


@pytest.mark.parametrize("kind", [LlamaSwap, LMStudio])
def test_other_servers_caption_too(comfy, world, kind):
    server = world.enter_context(kind())
    world.serve(config=f"discover = ['{server.url}']\n[comfyui]\nautostart = false")
    assert outputs(comfy.run(caption(model=server.alias)))[CAPTION]["text"] == ["a fox"]


def queue_pictures(comfy, world, count=10, broken=()):
    """Queue prompts that each caption a picture of their own and render, and hold the first until all are in."""
    world.ollama.load(CHAT)
    world.ollama.words = describe
    world.ollama.call(world.ollama._loading.acquire())
    prompts = []
    for red in range(count):
        path = comfy.folder / "input" / f"red{red}.png"
        Image.new("RGB", (32, 32), (red, 0, 0)).save(path)
        if red in broken:
            path.write_text("not a picture")
        prompts.append(comfy.queue(changed(workflow("picture_to_new_picture"), "1", image=path.name)))

    async def let_go():
        world.ollama._loading.release()

    world.ollama.call(let_go())
    return prompts


def test_ten_prompts_are_captioned_ahead_for_one_swap(comfy, world):
    broker = world.serve()
    results = [outputs(comfy.result(prompt_id)) for prompt_id in queue_pictures(comfy, world)]
    settled(broker)
    assert [result[CAPTION]["text"] for result in results] == [[f"red {red}"] for red in range(10)]
    assert len(world.ollama.asked) == 10 and world.ollama.loads == [CHAT, VISION, CHAT]


def test_picture_that_fails_ahead_fails_only_its_own_prompt(comfy, world):
    world.serve()
    errors = [failure(comfy.result(prompt_id)) for prompt_id in queue_pictures(comfy, world, 4, broken=[1])]
    assert [bool(error) for error in errors] == [False, True, False, False] and world.ollama.loads.count(VISION) == 1


def test_captioning_ahead_is_bounded_by_the_config(comfy, world):
    world.serve(comfyui="caption_ahead_s = 0")
    for prompt_id in queue_pictures(comfy, world, 3):
        outputs(comfy.result(prompt_id))
    assert world.ollama.loads.count(VISION) == 3


@pytest.mark.parametrize(
    ("route", "body", "first"), [("/queue", {"clear": True}, ""), ("/interrupt", {}, "interrupted")]
)
def test_clearing_or_cancelling_while_captioning_ahead_touches_only_its_own_prompts(comfy, world, route, body, first):
    world.serve()
    world.ollama.word_s = 0.6
    prompts = queue_pictures(comfy, world, 3)
    until(lambda: len(world.ollama.asked) == 2, "the first caption ahead")
    comfy.post(route, body)
    assert failure(comfy.result(prompts[0])) == first
    if first:
        assert [outputs(comfy.result(prompt_id))[CAPTION]["text"] for prompt_id in prompts[1:]] == [
            ["red 1"],
            ["red 2"],
        ]
    else:
        assert len(world.ollama.asked) == 2 and world.ollama.hangups == 1


def test_servers_key_is_sent_and_stays_out_of_the_history_and_the_png(comfy, world):
    world.serve(
        config="[comfyui]\nautostart = false\n"
        + server_table("o", "ollama", world.ollama.url, "api_key_env = 'TEST_SERVER_KEY'")
    )
    result = comfy.run(workflow("picture_to_new_picture"))
    png = (comfy.folder / "output" / outputs(result)["11"]["images"][0]["filename"]).read_bytes()
    assert [headers["Authorization"] for _, path, headers in world.ollama.seen if path == "/api/chat"] == [
        "Bearer the-key"
    ]
    assert b"LlamaCppVisionCaption" in png and "the-key" not in f"{png}{result}{comfy.log.read_text()}"
