"""Picture to prompt to new picture, with nothing stood in for but the checkpoint and the card."""

import itertools
import re
import shutil
import subprocess
import sys

import pytest

from gpu_broker.client import Client
from rig import parts
from rig.running import CHAT, EMBED, VISION, LlamaRouter, LlamaServer, Ollama, clean_env, failure, server_table
from support.calls import notices, settled
from support.graphs import CAPTION, caption, changed, node, outputs, workflow
from support.llm import dataset
from vram_broker_pack.nodes.llm.choosing import Catalog
from vram_broker_pack.nodes.llm.questions import Question
from vram_broker_pack.nodes.llm.route import Route
from vram_broker_pack.nodes.llm.settings import Settings

QUESTION = {"prompt": "What animal is this?", "temperature": 0, "max_tokens": 12}


def serve(world, server, kind):
    return world.serve(config="[comfyui]\nautostart = false\n" + server_table("llm", kind, server.url))


def says_cat(comfy, graph, **widgets):
    return "cat" in outputs(comfy.run(changed(graph, CAPTION, **QUESTION, **widgets)))[CAPTION]["text"][0].lower()


def test_with_ollama(comfy, world):
    ollama, on_card = world.serve_real_ollama(comfyui="")
    ollama.load(CHAT, keep_alive=-1, options={"num_ctx": 2048})
    assert "text-only" in failure(comfy.run(caption(model="chat")))
    assert says_cat(comfy, workflow("picture_to_new_picture"))
    settled(world.broker)
    assert sorted(on_card.unloads) == [CHAT, VISION] and world.peak_mib > 500
    assert on_card.on_card_mib == {CHAT: 14000}
    (back,) = ollama.resident().values()
    assert (back["name"], back["context_length"]) == (CHAT, 2048) and back["expires_at"] > "2300"


def test_with_the_llama_cpp_router(comfy, world):
    router = world.serve_real_router("qwen3.5", comfyui="")
    broker = world.broker
    assert "mmproj" in failure(comfy.run(caption(model="chat")))
    assert says_cat(comfy, workflow("picture_to_new_picture"), model="qwen 3.5", server=f"{router.url}/v1")
    settled(broker)
    assert notices(broker, "evicted") and router.states() == {"qwen3.5": "loaded", "chat": "unloaded"}


def test_write_prompt_with_ollama_uses_the_loaded_model_as_it_is_loaded(comfy, world):
    ollama = world.enter_context(Ollama(world.folder / "ollama"))
    ollama.load(EMBED)
    ollama.load(CHAT, keep_alive=-1, options={"num_ctx": 2048})
    serve(world, ollama, "ollama")
    before = ollama.log.read_text().count("starting runner")
    idea = node("VRAMBrokerWritePrompt", text="a lighthouse in a storm", temperature=0, max_tokens=60)
    result = outputs(comfy.run({"1": idea, "2": node("PreviewAny", source=["1", 1])}))
    assert (
        "lighthouse" in result["1"]["text"][0].lower() and "{" not in result["1"]["text"][0] and result["2"]["text"][0]
    )
    chat = ollama.resident()[CHAT]
    assert chat["context_length"] == 2048 and chat["expires_at"] > "2300"
    assert before and ollama.log.read_text().count("starting runner") == before


@pytest.mark.slow
def test_caption_folder_with_ollama(comfy, world):
    serve(world, world.enter_context(Ollama(world.folder / "ollama")), "ollama")
    folder = dataset(comfy, "set", 0)
    shutil.copy(parts.PICTURES / "cat.jpg", folder / "IMG 1.JPG")
    widgets = {"folder": "set", "trigger": "ohwx", "temperature": 0, "max_tokens": 30}
    outputs(comfy.run({"1": node("VRAMBrokerCaptionFolder", **widgets)}))
    assert re.fullmatch(r"ohwx, .*\bcat\b.*", (folder / "IMG 1.txt").read_text(), re.I)


def test_llama_cpp_router_takes_a_schema_and_tells_its_slots(world):
    vision = parts.gguf("vision")
    preset = f"[a-vectors]\nmodel = {parts.gguf('embed')}/model.gguf\nembeddings = true\n\n"
    preset += f"[eyes]\nmodel = {vision}/model.gguf\nmmproj = {vision}/mmproj.gguf\nctx-size = 2048\nparallel = 2\n"
    router = world.enter_context(LlamaRouter(world.folder / "router", preset=preset))
    router.load("a-vectors")
    client = Client(serve(world, router, "llama.cpp").url)
    catalog = Catalog(client.models(), "auto", "config")
    route = Route(client, catalog.for_text("auto"))
    answer = route.ask(Question(Settings(max_tokens=8), idea="a fox").numbered_try(0), lambda _: None)
    assert re.match(r'{\s*"prompt"', answer.content)
    assert Catalog(client.models(), "auto", "config").for_text("auto").model["slots"] == 2


@pytest.mark.slow
def test_single_model_llama_server_captions_and_a_missing_projector_is_named(comfy, world):
    vision = parts.gguf("vision")
    model = ("--model", vision / "model.gguf", "--ctx-size", "2048")
    with LlamaServer(world.folder / "blind", *model) as server:
        serve(world, server, "llama.cpp")
        assert "mmproj" in failure(comfy.run(caption()))
    world.broker.stop()
    with LlamaServer(world.folder / "seeing", *model, "--mmproj", vision / "mmproj.gguf") as server:
        serve(world, server, "llama.cpp")
        assert says_cat(comfy, caption())


@pytest.mark.slow
def test_two_card_kubernetes_arrangement_on_loopback_evicts_nothing(comfy, world):
    shipped, vision = parts.ROOT / "deploy" / "kubernetes" / "two-cards", parts.gguf("vision")
    preset = re.sub(r"/models/Qwen.*", f"{vision}/model.gguf", (shipped / "presets.ini").read_text())
    preset = re.sub(r"/models/mmproj.*", f"{vision}/mmproj.gguf", preset)
    router = world.enter_context(LlamaRouter(world.folder / "router", "--models-max", "1", preset=preset))
    servers = (shipped / "config.toml").read_text().partition("\n\n")[2].replace("http://llama-cpp:8080", router.url)
    broker = world.serve(config=f"[comfyui]\nautostart = false\n{servers}")
    assert says_cat(comfy, workflow("picture_to_new_picture"), model="vision")
    settled(broker)
    assert notices(broker, "granted") and notices(broker, "evicted") == []
    assert len(router.get("/slots?model=vision&autoload=false")) == 1
    arguments = " ".join(router.get("/models")["data"][0]["status"]["args"])
    assert "--ctx-size 16384" in arguments and "--cache-type-v q8_0" in arguments


@pytest.mark.slow
def test_demo_shows_the_simulated_card_pass_from_the_llm_to_comfyui_and_back():
    env = clean_env() | {"VRAM_BROKER_RIG": str(parts.CACHE), "IMAGE": "", "CHECKPOINT": ""}
    demo = subprocess.run([sys.executable, "-m", "rig.demo"], cwd=parts.ROOT, env=env, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    bars = re.findall(r"\[([LC.]+)\]", demo.stdout)
    holders = [holder for holder, _ in itertools.groupby(bar[0] for bar in bars if bar[0] != ".")]
    assert holders == ["L", "C", "L"] and "simulated" in demo.stdout
    assert not any("L" in bar and "C" in bar for bar in bars)
