"""Whose memory is it, through the real broker process and the real driver library."""

import asyncio
import json
import logging
import subprocess
import sys
import time

import psutil
import pytest

from gpu_broker.client import Client
from gpu_broker.config.schema import Config
from gpu_broker.core.arbiter import Arbiter
from gpu_broker.service.broker import Broker
from rig.card.cards import BIG, SMALL
from rig.running import end_tree, free_port, server_table, until
from support.calls import COMMAND, acquire, call, command, notices, queued, release, said, settled
from support.ollama import CHAT, VISION
from support.programs import FAILS, SUCCEEDS, file_server, in_toml, python

HOLDER = """
import sys
from gpu_broker.client import Client
Client(sys.argv[1]).acquire("trainer")
print(flush=True)
input()
"""


def leftovers(broker):
    return [left for device in broker.get("/v1/status")["devices"] for left in device["leftovers"]]


@pytest.mark.slow
def test_memory_that_stays_is_named_holds_the_restore_and_lets_its_own_process_and_chats_pass(world):
    world.ollama.load(CHAT, keep_alive=-1)
    world.ollama.spills = True
    broker = world.serve()
    with Client(broker.url).lease("comfyui"):
        world.cards.hold(BIG, "another pack", 16000)
    until(lambda: leftovers(broker) == [{"client": "comfyui", "mib": 16000, "state": "staying"}], "it is named")
    [debt] = broker.get("/v1/status")["owed"]
    assert (debt["reason"], debt["waiting_for"]) == ("memory_stays", "comfyui to free its memory on Simulated 24576")
    assert "still holds 15.6 GiB" in command(broker, "status").stdout
    with Client(broker.url).lease("comfyui") as again:
        assert again.warnings == [] and world.ollama.loads == [CHAT]
    assert said(world.chat().result()) and "comfyui still holds 16000 MiB" in notices(broker, "memory")[0]
    assert world.ollama.resident[CHAT]["on_gpu"] < 1
    world.cards.drop(BIG, "another pack")
    until(
        lambda: (model := world.ollama.resident.get(CHAT)) and model["on_gpu"] == 1 and model["pinned"], "it is whole"
    )


@pytest.mark.slow
def test_game_that_started_during_a_lease_is_not_taken_for_a_holder_that_was_killed(world):
    world.ollama.spills = True
    broker = world.serve()
    with subprocess.Popen([sys.executable, "-c", HOLDER, broker.url], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        world.cards.hold(BIG, "game", 16000)
        chat = world.chat()
        queued(broker)
        holder.kill()
        assert said(chat.result()) and leftovers(broker) == []


def test_drivers_process_list_tells_a_game_from_a_living_holder(world):
    world.ollama.load(CHAT)
    world.ollama.spills = True
    broker = world.serve()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=-1, stderr=subprocess.DEVNULL) as child:
        (world.folder / "processes").write_text(f"{BIG} {child.pid} 400\n")
        with Client(broker.url).lease("trainer"):
            world.cards.hold(BIG, "game and context", 16400)
        settled(broker)
    assert CHAT in world.ollama.resident


@pytest.mark.slow
def test_lease_that_names_no_device_gets_the_gpu_of_a_slow_driver(world):
    world.ollama.load(CHAT)
    lease = acquire(world.serve(f'devices = ["{BIG}"]', SIMCARD_START_MS="3500"))
    assert (lease["device"], len(lease["evicted"])) == (BIG, 1)


def test_fallback_makes_way_for_the_pinned_model(world):
    world.ollama.sizes[CHAT] = 21000
    world.ollama.load(CHAT, keep_alive=-1)
    broker = world.serve(f'fallbacks = {{ "{CHAT}" = ["{VISION}"] }}')
    lease = acquire(broker, need_mib=8000)
    assert world.chat(options={"num_ctx": 4096}).result().headers["X-Fallback-Model"] == VISION
    release(broker, lease)
    settled(broker)
    assert set(world.ollama.resident) == {CHAT} and world.cards.overflows == 0


@pytest.mark.parametrize(("total", "layers", "passes"), [(22000, 32, True), (24576, 32, False), (24576, 8, True)])
def test_plain_load_is_estimated_with_the_context_that_ollama_takes_on_such_a_card(world, total, layers, passes):
    sizes = {"block_count": layers, "attention.head_count_kv": 8, "attention.key_length": 128}
    world.ollama.dimensions = {f"llama.{name}": size for name, size in sizes.items()}
    world.cards.totals = {BIG: total}
    world.cards.drop(BIG, None)
    broker = world.serve()
    lease = acquire(broker, need_mib=total - 8000)
    assert world.chat(VISION, headers={"X-Lease-Id": lease["id"]}).result().ok is passes


def test_default_context_that_was_seen_counts_over_the_cards_size(world):
    broker = world.serve()
    said(world.chat().result())
    lease = acquire(broker, need_mib=2000)
    assert said(world.chat(VISION, headers={"X-Lease-Id": lease["id"]}).result())


@pytest.mark.parametrize("device", ["1", BIG[:-1]])
@pytest.mark.parametrize("arguments", [("run", "--", *SUCCEEDS), ("evict",)])
def test_device_that_does_not_exist_is_named_with_those_that_do(world, device, arguments):
    broker = world.serve(f'devices = ["{BIG}"]')
    warning = command(broker, arguments[0], "--device", device, *arguments[1:]).stderr
    assert f'"{device}"' in warning and BIG in warning and SMALL in warning


@pytest.mark.slow  # a term that a busy machine cannot miss takes as long to run out
def test_run_that_was_suspended_past_its_term_says_so_and_acquires_again(world):
    world.ollama.load(CHAT)
    broker = world.serve()
    short = (
        "from gpu_broker import cli, client; client.Client.acquire.__kwdefaults__['ttl_s'] = 10; client.RENEW_S = 0.2"
    )
    program = python("import os; print(os.environ['VRAM_BROKER_LEASE'], flush=True); input()")
    run = [COMMAND[0], "-c", f"{short}; cli.main()", "run", "--", *program]
    with subprocess.Popen(run, env=broker.env, stdin=-1, stdout=-1, stderr=-1, text=True) as process:
        first = process.stdout.readline().strip()
        psutil.Process(process.pid).suspend()
        try:
            until(lambda: CHAT in world.ollama.resident, "the lease expires")
        finally:
            psutil.Process(process.pid).resume()
        until(lambda: broker.get("/v1/status")["leases"], "it acquires again")
        assert not world.ollama.resident and world.chat(headers={"X-Lease-Id": first}).result().status_code == 409
        assert "lease has expired" in process.communicate("\n")[1]
    assert broker.get("/v1/status")["leases"] == []


def test_renewals_go_on_after_an_error_in_on_change(world, caplog):
    broker = world.serve()
    with Client(broker.url).lease("test", priority=1, on_change=lambda: 1 / 0) as lease:
        chat = world.chat()
        until(lambda: [record for record in caplog.records if record.levelno == logging.ERROR], "the error is logged")
        lease.set_idle(True)
        until(lambda: broker.get("/v1/status")["leases"][0]["idle"], "a later renewal arrives")
        assert lease.is_held()
    assert said(chat.result())


def test_names_reach_the_terminal_and_the_log_as_text(world):
    name = "evil\x1b]0;title\x07\x9b2J\nforged:latest"
    world.ollama.sizes[name] = 100
    world.ollama.load(name)
    broker = world.serve()
    printed = [command(broker, *arguments) for arguments in (["status"], ["evict"], ["plan", "absent"])]
    for text in (printed[0].stdout, printed[1].stdout, broker.log.read_text()):
        assert r"evil\x1b]0;title\x07\x9b2J\nforged" in text
    assert not {"\x1b", "\x07", "\x9b"} & set("".join(it.stdout + it.stderr for it in printed))
    assert json.loads(command(broker, "status", "--json").stdout)["notices"][-1]["text"].startswith(name)


@pytest.mark.slow
def test_server_that_was_stopped_with_nothing_owed_is_started_by_a_chat(world):
    port, pid_file = free_port(), world.folder / "pid"
    _, table = file_server(pid_file, port)
    broker = world.serve(config=server_table("tts", "command", f"127.0.0.1:{port}", table))
    world.callback(lambda: end_tree(int(pid_file.read_text())))
    for _ in range(2):
        assert call("POST", f"{broker.url}/proxy/tts/speak", {}).status_code == 501, "the server's own answer"
        assert Client(broker.url).evict("host") == [{"server": "tts", "model": "tts"}]
        assert call("GET", f"{broker.url}/proxy/tts/").status_code == 502, "polling starts nothing"
    call("POST", f"{broker.url}/proxy/tts/speak", {})


def test_start_command_that_fails_fails_the_chat_by_name(world):
    table = server_table("unit", "command", f"127.0.0.1:{free_port()}", f"stop = ['x']\nstart = {in_toml(FAILS)}")
    reply = call("POST", f"{world.serve(config=table).url}/proxy/unit/v1/completions", {})
    assert reply.status_code == 502 and "start command of [servers.unit]" in reply.text


def test_error_in_one_tick_does_not_end_the_deadlines(tmp_path, monkeypatch):
    tick, ticks = Arbiter._tick, []

    def failing_twice(*arguments):
        ticks.append(time.monotonic())
        return tick(*arguments) if len(ticks) not in (2, 3) else 1 / 0

    async def run():
        config = Config(state_dir=tmp_path, servers={})
        broker = Broker(config, tmp_path / "config.toml", None, autostarted=False, at_login=False)
        await broker.start()
        while len(ticks) < 4:
            await asyncio.sleep(0.05)
        broker.close()

    monkeypatch.setattr(Arbiter, "_tick", failing_twice)
    monkeypatch.setattr(Arbiter, "pace_s", 0.01)
    asyncio.run(asyncio.wait_for(run(), 30))
    assert len(ticks) >= 4
