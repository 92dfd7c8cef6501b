"""Whatever was written against a release keeps working. Nodes and templates are in tests/comfyui/test_released.py."""

import json
import shutil

import pytest

from gpu_broker.client import Client
from gpu_broker.core.arbiter import Arbiter
from gpu_broker.service import journal
from rig.card.cards import BIG
from rig.running import until
from support.calls import acquire, call, queued
from support.offered import RELEASES, SAMPLES, missing, offered, sample
from support.ollama import CHAT, EMBED

JOB = "id kind party model priority state queued_at started_at ended_at error"
KEYS = {
    "": "version pid autostarted config config_problem devices servers leases queue waiting owed preferred grants "
    "window journal_problem notices",
    "devices": "id name total_mib free_mib level holder models",
    "servers": "name kind url proxy reachable problem devices running models",
    "leases": "id client device priority need_mib held_s idle recalled",
    "queue": f"{JOB} place waiting_for eta_s",
    "owed": "server model waiting_for",
    "notices": "type time text warning",
}
METRICS = (
    "device_size_bytes device_free_bytes device_level device_leased server_up server_models server_requests waiting "
    "restores_owed jobs_total events_total wait_seconds"
)


@pytest.mark.parametrize("part", ["client", "commands", "config"])
@pytest.mark.parametrize("release", RELEASES)
def test_signatures_flags_and_config_keys_are_only_added_to(release, part):
    assert missing(sample("offered.json", release)[part], offered(release)[part]) == []


def test_saved_settings_open_whole_and_outlast_a_change(world):
    saved = sample("settings.json", "0.2.0")
    shutil.copytree(SAMPLES / "0.2.0", world.broker.state)
    broker = world.serve()
    assert broker.get("/v1/settings") == saved | {"servers": {"ollama": saved["servers"]["ollama"]}}
    assert call("PATCH", f"{broker.url}/v1/settings", {"turn_s": 5}).ok
    assert json.loads((broker.state / "settings.json").read_text()) == saved | {"turn_s": 5}


@pytest.mark.parametrize("new", [{"a": [1]}, {"a": [2, 1]}, {"b": [1, 2]}])
def test_comparison_notices_a_loss(new):
    assert missing({"a": [1, 2]}, new) and not missing({"a": [1, 2]}, {"a": [1, 2, 3], "b": 4})


def test_routes_take_and_give_what_they_did(world):
    world.ollama.load(CHAT)
    world.ollama.load(EMBED)
    broker = world.serve(f'keep = ["{EMBED}"]')
    terms = {"device": BIG, "need_mib": 20000, "priority": 10, "wait_s": 60, "estimate_s": 600, "beside": "another"}
    lease = acquire(broker, id="my-own-id", **terms)
    assert set(lease) >= {"id", "device", "ttl_s", "free_mib", "evicted", "warnings"}
    world.chat(headers={"X-Job-Id": "my-own-job", "X-Priority": "5", "X-Restore": "no"})
    queued(broker)
    status = broker.get("/v1/status")
    found = {part: set(status[part][0] if part else status) for part in KEYS}
    assert {part: set(keys.split()) - found[part] for part, keys in KEYS.items()} == {part: set() for part in KEYS}
    assert set(status["servers"][0]["models"][0]) >= {"name", "size_mib", "vram_mib", "loading", "spilled", "kept"}
    assert status["waiting"] == status["waiting"] | {"leases": 0, "requests": 1}
    assert set(broker.get("/v1/jobs/my-own-job")) >= set(KEYS["queue"].split())
    assert set(broker.get("/v1/jobs")["jobs"][-1]) >= set(JOB.split())
    [server] = broker.get("/v1/models")["servers"]
    assert set(server) >= {"name", "kind", "url", "shares_a_device", "problem", "models"}
    assert set(server["models"][0]) >= {"name", "aliases", "vision", "remote", "loaded", "owed", "spilled", "options"}
    assert set(broker.get("/v1/doctor")["findings"][0]) >= {"topic", "severity", "text", "cure"}
    metrics = call("GET", f"{broker.url}/metrics").text
    assert [name for name in METRICS.split() if f"vram_broker_{name}" not in metrics] == []
    assert next(Client(broker.url).events())["type"] == "status"
    for method, path, body, code in (
        ("GET", "/healthz", None, 200),
        ("POST", "/v1/leases/my-own-id/renew", {"idle": False, "wait_s": 0, "need_mib": 21000, "id": "my-growth"}, 200),
        ("PUT", "/v1/grants/ollama", None, 204),
        ("DELETE", "/v1/grants/ollama", None, 204),
        ("DELETE", "/v1/leases/my-own-id?more_coming=1", None, 204),
        ("POST", "/v1/restore", None, 202),
        ("POST", "/v1/evict", {"device": "all", "wait_s": 60}, 200),
        ("POST", "/v1/stop", None, 202),
    ):
        assert call(method, broker.url + path, body).status_code == code, path


def test_lease_has_its_attributes(world):
    client = Client(world.serve().url)
    assert client.models()[0]["name"] == "ollama"
    with client.lease("test", need_mib=100) as lease:
        assert set(vars(lease)) >= {
            "id",
            "device",
            "free_mib",
            "evicted",
            "warnings",
            "need_mib",
            "recalled",
            "lost",
            "unreachable",
        }


def test_every_part_of_a_format_1_journal_is_carried_over(world):
    old = json.loads((SAMPLES / "journal-1.json").read_text())
    [lease], old["leases"] = old["leases"], []
    old["shadows"] = {BIG: {"lease_id": lease["id"], "client": "trainer", "others_mib": 0}}
    old["transient"] = [["ollama", "looker:7b"]]
    arbiter = Arbiter()
    arbiter.load(journal.decode(json.dumps(old)))
    new = json.loads(journal.encode(arbiter.dump()))
    debts = [dict(debt) for debt in old["debts"]]
    for debt in debts:
        assert (debt.pop("reload"), debt.pop("evicted")) == (False, True)  # a plain debt, which needs neither now
    assert missing({"debts": debts, "known": old["known"]}, new) == []
    assert (new["disposable"], new["preferences"]) == (old["transient"], old["grants"])

    world.broker.state.mkdir()
    (world.broker.state / "journal.json").write_text(json.dumps(old))
    world.cards.hold(BIG, "trainer", 20000)
    broker = world.serve()
    until(lambda: EMBED in world.ollama.resident, "what fits is restored")

    def waits():
        return [debt["waiting_for"] for debt in broker.get("/v1/status")["owed"]]

    until(lambda: waits() == ["trainer to free its memory on Simulated 24576"], "the other waits for the holder")
    assert world.cards.overflows == 0
