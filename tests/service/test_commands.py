"""The command line, events and metrics."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpu_broker.client import Client
from gpu_broker.core import events as ev
from gpu_broker.core.arbiter import Arbiter
from gpu_broker.service.app import UNUSED_S, is_dispensable
from rig.card.cards import BIG, SMALL
from rig.running import server_table, until
from support.calls import COMMAND, acquire, call, command, queued, release
from support.ollama import CHAT, VISION
from support.programs import in_toml, python


def test_status_at_a_glance(world):
    world.ollama.load(CHAT)
    broker = world.serve()
    acquire(broker, client="comfyui", estimate_s=600)
    world.chat()
    queued(broker)
    lines = command(broker, "status").stdout.splitlines()
    assert lines[0] == f"Rendering. {CHAT} comes back when it ends; 1 chat is waiting."
    assert f"1 ollama {CHAT} 10 10 min comfyui to give Simulated 24576 back" in [
        " ".join(line.split()) for line in lines
    ]
    assert json.loads(command(broker, "status", "--json").stdout)["leases"][0]["device"] == BIG


def test_evict_then_stop_then_no_broker(world):
    world.ollama.load(CHAT)
    broker = world.serve()
    assert CHAT in command(broker, "evict").stdout and not world.ollama.resident
    assert command(broker, "stop").returncode == 0 and broker.process.wait(30) == 0
    result = command(broker, "status")
    assert result.returncode == 1 and result.stderr.startswith(f"vram-broker: No broker answers at {broker.url}.")


@pytest.mark.linux
def test_grant_and_revoke_from_a_crontabs_bare_environment(world):
    broker, home = world.serve(), world.folder / "home"
    (home / ".config" / "vram-broker").mkdir(parents=True)
    (home / ".config" / "vram-broker" / "config.toml").write_text(broker.config.read_text())
    for program, preferred in (("gpu-grant", "comfyui"), ("gpu-revoke", None)):
        bare = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
        subprocess.run([Path(sys.executable).with_name(program), "ComfyUI"], env=bare, cwd="/", check=True)
        assert broker.get("/v1/status")["preferred"] == preferred


def test_run_holds_a_lease_and_passes_on_the_exit_status(world):
    world.ollama.load(CHAT)
    world.ollama.load(VISION)
    broker = world.serve()
    program = python("import subprocess, sys; subprocess.call(sys.argv[1:]); sys.exit(7)", *COMMAND, "status", "--json")
    result = command(broker, "run", "--need", "8G", "--priority", "5", "--", *program)
    (lease,) = json.loads(result.stdout)["leases"]
    assert (result.returncode, lease["client"], lease["need_mib"], lease["priority"]) == (
        7,
        Path(program[0]).stem,
        8192,
        5,
    )
    until(lambda: world.ollama.loads == [CHAT, VISION, VISION], "the restore")
    assert command(broker, "run", "--", "no-such-program").returncode == 127 and world.ollama.unloads == [VISION]


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 42), ("SIGINT", 42), ("SIGHUP", 129)])
@pytest.mark.posix
def test_run_passes_signals_on(world, name, status):
    broker, number = world.serve(), getattr(signal, name)
    script = "trap 'exit 42' TERM INT; echo ready; for _ in $(seq 400); do sleep 0.05; done"
    run = [*COMMAND, "run", "--", "sh", "-c", script]
    apart = {"start_new_session": True, "preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with subprocess.Popen(run, env=broker.env, stdout=subprocess.PIPE, **apart) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == status
    assert broker.get("/v1/status")["leases"] == []


def test_serve_refuses_by_name(world):
    broker = world.serve()
    assert "has that port" in command(broker, "serve").stderr
    for config, said in (
        ("lisen = 1", 'Did you mean "listen"?'),
        (f"listen = '0.0.0.0:{broker.port}'", "VRAM_BROKER_TOKEN"),
    ):
        broker.config.write_text(config)
        result = command(broker, "serve")
        assert result.returncode == 1 and said in result.stderr and "Traceback" not in result.stderr


def test_events_tell_the_hand_over(world):
    world.ollama.load(CHAT)
    broker = world.serve()
    events = Client(broker.url).events()
    assert next(events)["status"]["servers"][0]["models"][0]["name"] == CHAT
    release(broker, acquire(broker))
    told = (event["type"] for event in events if event["type"] != "status")
    assert [next(told) for _ in range(4)] == ["evicted", "granted", "released", "restored"]


def test_level_of_one_card_reaches_the_log_the_events_the_metrics_and_the_command(world):
    heard = world.folder / "heard"
    script = "import os, sys; print(sys.argv[2], os.environ['VRAM_BROKER_DEVICE'], file=open(sys.argv[1], 'a'))"
    program = in_toml(python(script, heard, "{level}"))
    broker = world.serve(top=f"[levels]\nelevated = 50\nhigh = 60\ncommand = {program}")
    events = Client(broker.url).events()
    next(events)
    world.cards.hold(SMALL, "game", 4000)
    event = next(event for event in events if event.get("device") == SMALL)
    assert (event["level"], event["warning"]) == ("high", True) and event["text"] in broker.log.read_text()
    until(lambda: heard.exists() and f"high {SMALL}\n" in heard.read_text(), "the command runs")
    families = text_string_to_metric_families(call("GET", f"{broker.url}/metrics").text)
    levels = next(family for family in families if family.name == "vram_broker_device_level").samples
    assert {(s.labels["device"], s.labels["level"]) for s in levels if s.value} >= {(SMALL, "high"), (BIG, "ok")}


def test_doctor_names_each_finding_with_its_cure_and_loads_nothing(world):
    del world.ollama.sizes[VISION]
    tables = server_table("ollama", "ollama", world.ollama.url, 'keep = ["nomic"]\ndevices = ["GPU-gone"]')
    world.broker.configure(tables + server_table("wrong", "lmstudio", world.ollama.url))
    result = command(world.broker, "doctor", "--json")
    findings = json.loads(result.stdout)["findings"]
    text = " ".join(f"{finding['text']} {finding['cure']}" for finding in findings)
    for part in (
        "driver 580.0",
        "ollama 0.24.0",
        "can unload its models",
        "No server reports a vision model",
        "--lowvram",
        "GPU-gone",
        "model nomic,",
        "is free",
    ):
        assert part in text
    assert result.returncode == 1 and all(finding["cure"] for finding in findings if finding["severity"] != "ok")
    assert world.ollama.loads == []


def test_status_doctor_and_plan_show_the_address_with_no_path(world):
    broker = world.serve()
    address = broker.get("/v1/status")["servers"][0]["proxy"]
    assert not urlsplit(address).path
    for words in (["status"], ["doctor"], ["plan", "8G"]):
        assert address in command(broker, *words).stdout.split()


def test_brokers_own_address_in_ollama_host_is_named_and_not_taken_for_a_server(world):
    broker = world.serve(config=f"discover = ['{world.ollama.url}']")
    address = broker.get("/v1/status")["servers"][0]["proxy"]
    broker.stop()
    broker.env["OLLAMA_HOST"] = address
    broker.start()
    findings = broker.get("/v1/doctor")["findings"]
    assert any("OLLAMA_HOST names VRAM Broker" in it["text"] and "Remove" in it["cure"] for it in findings)
    assert [server["url"] for server in broker.get("/v1/status")["servers"]] == [world.ollama.url]


def test_found_server_that_has_been_closed_is_no_fault(world):
    broker = world.serve(config=f"discover = ['{world.ollama.url}']")
    world.ollama.__exit__()
    [finding] = [it for it in broker.get("/v1/doctor")["findings"] if it["topic"] == "server"]
    assert finding["text"].startswith("No LLM server was found") and "url" not in finding["cure"]


def test_doctor_sees_a_taken_port_and_a_bad_config(world):
    for config, said in ((f"listen = {world.ollama.port}\n[servers]", "cannot be used"), ("hold = 1", "hold_s")):
        world.broker.config.write_text(config)
        result = command(world.broker, "doctor")
        assert result.returncode == 1 and said in result.stdout


def test_plan_takes_a_servers_model_a_file_or_a_size(world):
    world.ollama.load(CHAT)
    broker = world.serve(f'devices = ["{BIG}"]')
    for part in (1, 2):
        with (world.folder / f"big-Q4_K_M-0000{part}-of-00002.gguf").open("wb") as file:
            file.write(b"GGUF")
            file.seek((12 << 20) - 1)
            file.write(b"\0")
    for model, need, fits in ((CHAT, 14000, "one card"), (file.name, 1048, "one card"), ("25 GB", 25600, "split")):
        plan = json.loads(command(broker, "plan", model, "--json").stdout)
        assert (plan["need_mib"], plan["fits"], plan["cards"][0]["id"]) == (need, fits, BIG)
    assert CHAT in command(broker, "plan", "absent").stderr
    assert "not a GGUF file" in command(broker, "plan", str(broker.config)).stderr


def arbiter_after(event):
    arbiter = Arbiter()
    arbiter.handle(event, 0)
    return arbiter


@pytest.mark.parametrize(
    ("changes", "goes"),
    [
        ({}, True),
        ({"autostarted": False}, False),
        ({"lifetime": SimpleNamespace(unused_s=UNUSED_S - 1)}, False),
        ({"proxied_for_others": True}, False),
        ({"arbiter": arbiter_after(ev.PreferenceChanged("ollama", True))}, False),
        ({"arbiter": arbiter_after(ev.LeaseAsked("L", "comfyui", None))}, False),
        ({"config": SimpleNamespace(schedule=["a window"])}, False),
        ({"feed": SimpleNamespace(inboxes={"a ComfyUI"})}, False),
    ],
)
def test_autostarted_broker_goes_once_long_unused_unless_it_has_a_reason_to_stay(changes, goes):
    idle = {
        "autostarted": True,
        "lifetime": SimpleNamespace(unused_s=UNUSED_S),
        "proxied_for_others": False,
        "arbiter": Arbiter(),
    }
    idle |= {"config": SimpleNamespace(schedule=[]), "feed": SimpleNamespace(inboxes=set())}
    assert is_dispensable(SimpleNamespace(**idle | changes)) is goes
