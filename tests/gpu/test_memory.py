"""NVML, torch and the broker agree on real video memory."""

import pytest

from gpu_broker.client import Client
from rig.running import Broker, server_table, until
from support.ollama import CHAT, Ollama

pytestmark = pytest.mark.gpu


def test_nvml_knows_the_card_by_torchs_uuid_and_agrees_on_its_size(torch, card):
    assert card.id.startswith("GPU-")
    assert card.totals[card.id] == pytest.approx(torch.cuda.mem_get_info(0)[1] >> 20, rel=0.05)


def test_nvml_sees_an_allocation_come_and_go(torch, card):
    torch.ones(1, device="cuda")
    before = card.free()
    kept = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
    assert before - card.free() == pytest.approx(1024, abs=128)
    del kept
    torch.cuda.empty_cache()
    assert card.free() == pytest.approx(before, abs=128)


def test_large_allocation_fails_beside_the_llm_and_succeeds_under_a_lease(torch, card, tmp_path):
    torch.ones(1, device="cuda")
    mib = int(0.6 * card.free())
    with Ollama(card, card.id) as ollama, Broker(tmp_path, server_table("ollama", "ollama", ollama.url)) as broker:
        ollama.sizes[CHAT] = mib
        ollama.load(CHAT)
        with pytest.raises(torch.cuda.OutOfMemoryError):
            torch.ones(mib << 20, dtype=torch.uint8, device="cuda")
        with Client(broker.url).lease("test", device=card.id) as lease:
            assert lease.evicted and lease.warnings == []
            assert torch.ones(mib << 20, dtype=torch.uint8, device="cuda")[-1].item() == 1
            torch.cuda.empty_cache()
        until(lambda: CHAT in ollama.resident, "the restore")
