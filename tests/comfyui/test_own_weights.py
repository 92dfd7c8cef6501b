"""Nodes that put weights on the device by themselves, in both versions of ComfyUI."""

import subprocess

import pytest

from rig import parts
from rig.card.cards import BIG, SMALL
from rig.running import until
from support.calls import settled
from support.crowd import OTHER, other, shown
from support.graphs import node, outputs, screen, seeds, stock
from support.ollama import CHAT, VISION

SAVE_UPSCALER = """
import sys, torch
from spandrel.architectures.Compact import Compact
torch.save(Compact(num_feat=8, num_conv=1, upscale=2).state_dict(), sys.argv[1])
"""


@pytest.fixture
def broker(world):
    world.ollama.load(CHAT, keep_alive=-1)
    return world.serve(comfyui="linger_s = 0")


def picture():
    return {"1": node("EmptyImage", width=32, height=32, batch_size=1, color=next(seeds))}


def two_runs(comfy, broker, graph_of):
    seen = []
    for _ in range(2):
        seen.append(shown(comfy.run(graph_of())))
        settled(broker)
    return seen


@pytest.mark.parametrize("how", ["build", "move"])
def test_node_that_builds_or_moves_is_protected_on_every_run_with_no_wiring(crowded, world, broker, how):
    assert two_runs(crowded, broker, lambda: other("Look", url=world.ollama.url, how=how)) == ["none"] * 2


def test_node_that_takes_a_model_of_its_packs_own_type_is_protected_behind_a_cached_loader(crowded, world, broker):
    def graph():
        return {"1": node("OtherVideoLoader")} | other("VideoSampler", url=world.ollama.url, wanvideomodel=["1", 0])

    assert two_runs(crowded, broker, graph) == ["none"] * 2


def test_any_other_packs_node_is_protected_behind_a_cached_acquire(crowded, world, broker):
    ahead = picture() | {"2": node("AcquireGPU", value=["1", 0]), "3": node("ImageInvert", image=["2", 4])}
    runs = two_runs(crowded, broker, lambda: ahead | other("LookBehind", url=world.ollama.url, after=["3", 0]))
    assert runs == ["none"] * 2 and world.ollama.unloads == [CHAT] * 2


@pytest.mark.slow
def test_core_upscaler_is_protected(crowded, world, broker):
    (folder := crowded.folder / "models" / "upscale_models").mkdir(exist_ok=True)
    subprocess.run([parts.comfyui_python(), "-c", SAVE_UPSCALER, folder / "tiny.pth"], check=True)
    graph = picture() | {"2": node("UpscaleModelLoader", model_name="tiny.pth")}
    graph["3"] = node("ImageUpscaleWithModel", upscale_model=["2", 0], image=["1", 0])
    assert shown(crowded.run(graph | other("Look", url=world.ollama.url, after=["3", 0]))) == "none"


def test_nodes_that_hold_nothing_evict_nothing(crowded, world, broker):
    blurred = picture() | {"2": node("ImageScaleBy", image=["1", 0], upscale_method="area", scale_by=2)}
    blurred["3"] = node("ImageBlur", image=["2", 0], blur_radius=1, sigma=1.0)
    context = other("Context", "1")
    cases = {
        "resize and blur": blurred | other("Look", url=world.ollama.url, how="blur", after=["3", 0]),
        "clean VRAM": other("Look", url=world.ollama.url, how="unload"),
        "empty context": context | other("Rest", wanvideomodel=["1", 3]),
        "unpacked context": context | other("Unpack", context=["1", 0]),
        "unpacked pipe": context | other("UnpackDetector") | {OTHER: node("OtherUnpackDetector", context=["1", 0])},
        "small net, moved for each frame": other("PerFrame"),
        "small net, built for each frame": other("PerFrame", how="build"),
        "remote model": other("PickGemini", "1") | other("Work", mib=0, after=["1", 0]),
        "branch that is switched off": other("SwitchedOff", "1") | other("Rest", wanvideomodel=["1", 0]),
        "odd types": other("OddTypes", "1") | other("Work", mib=0, after=["1", 2]),
    }
    for case, graph in cases.items():
        outputs(crowded.run(graph))
        assert not world.ollama.unloads, case


def test_model_type_that_turns_out_to_be_a_name_evicts_at_most_once(crowded, world, broker):
    two_runs(crowded, broker, lambda: other("PickUnheardOf", "1") | other("Work", mib=0, after=["1", 0]))
    assert len(world.ollama.unloads) <= 1


def test_node_that_asks_for_room_gets_it(crowded, world, broker):
    assert shown(crowded.run(other("AskForRoom", mib=20_000))) == "done"


def test_with_two_cards_the_lease_is_on_the_card_that_the_weights_go_to(two_cards, world):
    world.ollama.device = SMALL
    world.ollama.load(VISION, keep_alive=-1)
    broker = world.serve(f'devices = ["{SMALL}"]', comfyui="linger_s = 0")
    outputs(two_cards.run(other("Look", url=world.ollama.url, how="unload")))
    outputs(two_cards.run(stock() | other("Look", url=world.ollama.url, how="unload", after=["9", 0])))
    assert not world.ollama.unloads
    assert shown(two_cards.run(other("MoveTo", mib=4000, how="cuda:1"))) == "done"
    leases = [job["device"] for job in broker.get("/v1/jobs")["jobs"] if job["party"] == "comfyui"]
    assert sorted(leases) == sorted([BIG, SMALL]) and world.ollama.unloads == [VISION]


def test_node_that_was_once_seen_to_allocate_much_is_protected_from_then_on(crowded, world, broker):
    outputs(crowded.run(other("LookAgain", url=world.ollama.url, how="tensors", mib=2000)))
    crowded.post("/other-packs", {"let_go": True})
    assert two_runs(crowded, broker, lambda: other("LookAgain", url=world.ollama.url)) == ["none"] * 2


def test_weights_in_the_node_cache_are_dropped_before_the_restore(crowded, world, broker):
    outputs(crowded.run(other("Hoard", mib=3000)))
    settled(broker)
    assert world.peak_mib >= 3000 and world.comfyui_mib() == 0 and world.ollama.loads == [CHAT] * 2


def test_weights_that_survive_even_that_are_named_and_cost_the_cache_only_once(crowded, world, broker):
    world.may_share = True
    graph = other("Hoard", mib=3000, how="in a global")
    with screen(crowded) as shows:
        outputs(crowded.run(graph))
        until(lambda: shows("OtherHoard keeps 2.9 GiB on the GPU"), "the warning")
    for _ in range(2):
        settled(broker)
        result = crowded.run(graph)
    crowded.post("/other-packs", {"let_go": True})
    until(
        lambda: crowded.post("/free", {"free_memory": True}) and world.comfyui_mib() == 0,
        "the card is clear for the next test",
    )
    assert OTHER in dict(result["status"]["messages"])["execution_cached"]["nodes"]
