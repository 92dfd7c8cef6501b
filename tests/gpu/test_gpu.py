"""A real NVIDIA GPU. These need torch, aiohttp, nvidia-ml-py, pytest and requirements.txt, and no rig."""

import subprocess
import sys

import pytest

from gpu_broker.client import Client
from gpu_broker.devices.nvidia import Nvidia
from rig.running import Broker, server_table, until
from support.ollama import CHAT, Ollama

pytestmark = pytest.mark.gpu

HOLD = """
import sys, torch
kept = torch.ones(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch", reason="there is no torch")
    if not module.cuda.is_available():
        pytest.skip("there is no GPU")
    return module


@pytest.fixture
def device(torch):
    from vram_broker_pack.server_ext.torch_devices import device_id

    return device_id(torch.device("cuda", 0))


def reading(device):
    return next(reading for reading in Nvidia().read() if reading.id == device)


class RealCard:
    """Takes the place of the simulated card: each model is a process that holds real video memory."""

    def __init__(self, device):
        self.totals, self.runners = {device: reading(device).total_mib}, {}

    def used(self, device):
        return self.totals[device] - reading(device).free_mib

    def hold(self, device, owner, mib):
        self.runners[owner] = subprocess.Popen(
            [sys.executable, "-c", HOLD, str(mib)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.runners[owner].stdout.readline(), "the runner found no room"

    def drop(self, device, owner):
        if runner := self.runners.pop(owner, None):
            runner.kill()
            runner.wait()


def test_nvml_knows_the_card_by_torchs_uuid_and_agrees_on_its_size(torch, device):
    assert device.startswith("GPU-")
    assert reading(device).total_mib == pytest.approx(torch.cuda.mem_get_info(0)[1] >> 20, rel=0.05)


def test_nvml_sees_an_allocation_come_and_go(torch, device):
    torch.ones(1, device="cuda")
    before = reading(device).free_mib
    kept = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
    assert before - reading(device).free_mib == pytest.approx(1024, abs=128)
    del kept
    torch.cuda.empty_cache()
    assert reading(device).free_mib == pytest.approx(before, abs=128)


def test_large_allocation_fails_beside_the_llm_and_succeeds_under_a_lease(torch, device, tmp_path):
    torch.ones(1, device="cuda")
    card, mib = RealCard(device), int(0.6 * reading(device).free_mib)
    try:
        with Ollama(card, device) as ollama, Broker(tmp_path, server_table("ollama", "ollama", ollama.url)) as broker:
            ollama.sizes[CHAT] = mib
            ollama.load(CHAT)
            with pytest.raises(torch.cuda.OutOfMemoryError):
                torch.ones(mib << 20, dtype=torch.uint8, device="cuda")
            with Client(broker.url).lease("test", device=device) as lease:
                assert lease.evicted and lease.warnings == []
                assert torch.ones(mib << 20, dtype=torch.uint8, device="cuda")[-1].item() == 1
                torch.cuda.empty_cache()
            until(lambda: CHAT in ollama.resident, "the restore")
    finally:
        for owner in list(card.runners):
            card.drop(device, owner)
