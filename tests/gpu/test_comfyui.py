"""ComfyUI's weights really leave the card, in each of its ways of managing memory."""

import time

import pytest

from rig.running import Broker, server_table, until
from support.calls import settled
from support.graphs import SAMPLER, changed, marked, node, outputs, stock
from support.ollama import CHAT, Ollama

pytestmark = pytest.mark.gpu

UNET_MIB = 1600
LEFT_MIB = 400  # kernels that a first render loads, and that stay
MODES = ["", "--disable-dynamic-vram", "--highvram", "--gpu-only"]


class Witness:
    """Takes the place of the card for a stand-in Ollama, and notes what is free whenever a model loads."""

    def __init__(self, card):
        self.card, self.totals, self.used, self.free_at_load = card, card.totals, card.used, []

    def hold(self, *_):
        self.free_at_load.append(self.card.free())

    def drop(self, *_):
        pass


@pytest.mark.parametrize("mode", MODES)
def test_weights_are_gone_before_the_llm_comes_back_and_free_vram_tells_the_truth(card, comfy_on_gpu, tmp_path, mode):
    witness = Witness(card)
    with Ollama(witness, card.id) as ollama:
        config = "[comfyui]\nautostart = false\nlinger_s = 9000\n" + server_table("ollama", "ollama", ollama.url)
        empty = card.free()
        with Broker(tmp_path, config + 'devices = "all"') as broker, comfy_on_gpu(broker, *mode.split()) as comfy:
            idle = card.free()
            ollama.sizes[CHAT] = 1
            ollama.load(CHAT)
            outputs(comfy.run(stock()))
            rendered = card.free()
            assert [lease["device"] for lease in broker.get("/v1/status")["leases"]] == [card.id]
            assert CHAT not in ollama.resident and idle - rendered > UNET_MIB

            began = time.monotonic()
            report = outputs(comfy.run({"1": node("FreeVRAM")}))["1"]["text"][0]
            settled(broker)
            left = idle - witness.free_at_load[-1]
            print(f"\n{mode or 'default'}: context {empty - idle} MiB, render {idle - rendered} MiB, left {left} MiB")
            print(f"  back after {time.monotonic() - began:.2f} s; {report}")
            assert left < LEFT_MIB and "BaseModel" in report

            outputs(comfy.run(marked()))
            settled(broker)
            print(f"  left after ReleaseGPU {idle - witness.free_at_load[-1]} MiB")
            cancelled = comfy.queue(changed(marked(), SAMPLER, steps=10_000))
            until(lambda: idle - card.free() > UNET_MIB, "sampling")
            comfy.post("/interrupt")
            comfy.result(cancelled)
            settled(broker)
            print(f"  left after Cancel {idle - witness.free_at_load[-1]} MiB")

            outputs(comfy.run(stock()))  # the button comes while the worker is still tidying up
            until(lambda: comfy.post("/vram-broker/free").ok, "ComfyUI is idle")
            settled(broker)
            print(f"  left after the panel's button {idle - witness.free_at_load[-1]} MiB")
            assert len(witness.free_at_load) == 5 and idle - min(witness.free_at_load) < LEFT_MIB
            assert "VRAM Broker could not" not in comfy.log.read_text()


@pytest.mark.parametrize("mode", MODES)
def test_stock_render_succeeds_on_a_card_that_the_llm_has_filled(card, comfy_on_gpu, tmp_path, mode):
    with Ollama(card, card.id) as ollama:
        config = "[comfyui]\nautostart = false\nlinger_s = 0\n" + server_table("ollama", "ollama", ollama.url)
        with Broker(tmp_path, config) as broker, comfy_on_gpu(broker, *mode.split()) as comfy:
            ollama.sizes[CHAT] = card.free() - card.context_mib() - UNET_MIB * 3 // 4
            ollama.load(CHAT)
            assert card.free() < UNET_MIB
            outputs(comfy.run(stock()))
            settled(broker)
            assert CHAT in ollama.resident
