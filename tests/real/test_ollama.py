"""Real Ollama, old and new. On a CPU its models are on `host`."""

import json
import subprocess
from datetime import datetime

import ollama as official
import openai
import pytest

from gpu_broker.cancellable import CancellableSession
from rig import parts
from rig.running import CHAT, EMBED, VISION, Ollama, free_port, until
from support.calls import acquire, background, call, chat_body, notices, queued, release, said, settled

SHORT = {"num_predict": 4, "temperature": 0}


NEWEST, *OLDER = parts.OLLAMA_VERSIONS


@pytest.fixture(scope="module", params=[NEWEST, *(pytest.param(it, marks=pytest.mark.slow) for it in OLDER)])
def server(request, tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama"), request.param) as started:
        yield started


@pytest.fixture
def ollama(server):
    server.unload_all()
    return server


def runners(ollama):
    return ollama.log.read_text().count("llama runner started")


@pytest.mark.parametrize(("model", "settings"), [(CHAT, {"keep_alive": -1, "options": {"num_ctx": 2048}}), (EMBED, {})])
def test_model_comes_back_as_it_was_and_the_next_request_reloads_nothing(ollama, broker_for, model, settings):
    ollama.load(model, **settings)
    context = ollama.resident()[model]["context_length"]
    broker = broker_for(ollama, "ollama")
    lease = acquire(broker, device="host")
    assert lease["evicted"] == [{"server": "llm", "model": model}] and ollama.resident() == {}
    release(broker, lease)
    settled(broker)
    back, started = ollama.resident()[model], runners(ollama)
    assert (back["context_length"], back["expires_at"] > "2300") == (context, "keep_alive" in settings)
    ollama.load(model, **settings)
    assert runners(ollama) == started > 0


def test_options_and_keep_alive_that_the_proxy_saw_are_replayed(ollama, broker_for):
    broker = broker_for(ollama, "ollama")
    body = chat_body(CHAT, options=SHORT | {"num_ctx": 100_000, "num_batch": 256}, keep_alive="900h")
    said(call("POST", f"{broker.proxy}/api/chat", body))
    expiry = ollama.resident()[CHAT]["expires_at"]
    release(broker, acquire(broker, device="host"))
    settled(broker)
    started = runners(ollama)
    assert ollama.resident()[CHAT]["expires_at"] > expiry
    said(call("POST", f"{broker.proxy}/api/chat", body))
    assert runners(ollama) == started


def test_model_that_was_loaded_straight_at_ollama_comes_back_with_the_time_it_had_left(ollama, broker_for):
    before = runners(ollama)
    ollama.load(CHAT, keep_alive="8h")
    expiry = ollama.resident()[CHAT]["expires_at"]
    broker = broker_for(ollama, "ollama")
    started = runners(ollama)
    release(broker, acquire(broker, device="host"))
    settled(broker)
    later = datetime.fromisoformat(ollama.resident()[CHAT]["expires_at"]) - datetime.fromisoformat(expiry)
    assert -5 < later.total_seconds() < 600 and runners(ollama) - started == started - before


def test_pinned_model_that_has_been_deleted_is_named_without_a_wait(ollama, broker_for, twin):
    ollama.post("/api/embed", {"model": twin, "keep_alive": -1}).raise_for_status()
    call("DELETE", f"{ollama.url}/api/delete", {"model": twin})
    reply = broker_for(ollama, "ollama").post("/v1/leases", {"client": "test", "device": "host"})
    ollama.post("/api/generate", {"model": EMBED, "keep_alive": 0})
    assert f"{twin} was deleted while it was loaded" in reply.text


def test_ollama_says_what_each_model_can_do(ollama, broker_for):
    offers = {it["name"]: it for it in broker_for(ollama, "ollama").get("/v1/models")["servers"][0]["models"]}
    said = [[offers[name][key] for key in ("chats", "vision", "cloud", "stops")] for name in (VISION, EMBED)]
    assert said == [[True, True, False, ["<end_of_utterance>"]], [False, False, False, []]]


def test_request_that_ollama_will_refuse_is_not_held_and_recalls_nobody(ollama, broker_for):
    broker = broker_for(ollama, "ollama")
    lease = acquire(broker, device="host")
    broker.post(f"/v1/leases/{lease['id']}/renew", {"idle": True})
    for path, model in (("/v1/messages/count_tokens", CHAT), ("/api/chat", "absent"), ("/api/unheard-of", CHAT)):
        assert call("POST", broker.proxy + path, chat_body(model), timeout=30).status_code == 404
    assert notices(broker, "recalled") == []


@pytest.mark.slow
def test_context_at_the_trained_length_that_was_asked_for_comes_back(ollama, broker_for):
    ollama.load(CHAT, options={"num_ctx": 8192})
    broker = broker_for(ollama, "ollama")
    release(broker, acquire(broker, device="host"))
    settled(broker)
    assert ollama.resident()[CHAT]["context_length"] == 8192


def test_answer_to_a_direct_client_finishes_before_the_grant(ollama, broker_for):
    broker = broker_for(ollama, "ollama")
    body = chat_body(CHAT, "Write a long story.", options={"num_predict": 60, "temperature": 0})
    with CancellableSession() as line, line.post(f"{ollama.url}/api/chat", json=body, stream=True) as reply:
        lease = background(acquire, broker, device="host")
        assert json.loads(reply.text.splitlines()[-1])["done"]
    assert lease.result()["evicted"] and ollama.resident() == {}


@pytest.mark.slow
def test_model_still_loading_at_the_acquire_is_evicted_and_restored(ollama, broker_for):
    broker = broker_for(ollama, "ollama")
    starts = ollama.log.read_text().count("starting runner")
    loading = background(ollama.load, CHAT)
    until(lambda: ollama.log.read_text().count("starting runner") > starts, "the load begins")
    lease = acquire(broker, device="host")
    loading.result()
    until(lambda: notices(broker, "evicted"), "the eviction")
    assert ollama.resident() == {}
    release(broker, lease)
    until(ollama.resident, "the restore")


def test_official_clients_are_held_and_then_streamed(ollama, broker_for):
    port = free_port()
    broker, url = broker_for(ollama, "ollama", f"listen = '127.0.0.1:{port}'"), f"http://127.0.0.1:{port}"
    native, compatible = (
        official.Client(broker.proxy),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
    )
    story = chat_body(CHAT, "Write a long story.", stream=True)

    def run(*arguments):
        env = ollama.env | {"OLLAMA_HOST": url}
        return subprocess.run(
            [ollama.binary, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        ).stdout

    lease = acquire(broker, device="host")
    (ollama.folder / "Brief").write_text(
        f"FROM {parts.gguf('chat')}/model.gguf\nPARAMETER num_predict 4\nPARAMETER temperature 0"
    )
    brief = f"brief-{ollama.port}:latest"  # runs side by side share the store
    run("create", brief, "-f", ollama.folder / "Brief")
    assert brief in run("list") and CHAT in [model.model for model in native.list().models]
    held = [
        background(lambda: [part.message.content for part in native.chat(**story, options=SHORT)]),
        background(
            lambda: [
                part.choices[0].delta.content
                for part in compatible.chat.completions.create(**story, max_tokens=4, temperature=0)
            ]
        ),
        background(lambda: native.embed("embed", "a fox").embeddings[0]),
        background(run, "run", brief, "The capital of France is"),
    ]
    queued(broker, 4)
    assert ollama.resident() == {}
    release(broker, lease)
    ours, theirs, vector, printed = (future.result() for future in held)
    assert "".join(ours) == "".join(theirs) and min(len(ours), len(theirs)) >= 4
    assert len(vector) == 384 and printed.strip()
    run("rm", brief)


@pytest.mark.parametrize(
    "members",
    [
        *(
            f'"model": "{name}"'
            for name in ("embed ", "Library/embed", "Registry.Ollama.AI/library/embed", "embed:LOCAL")
        ),
        '"model": "embed", "model": null',
        '"model": "absent:cloud", "MODEL": "absent:cloud", "model": "embed"',
    ],
)
def test_every_spelling_that_ollama_might_load_is_held(ollama, broker_for, members):
    broker, body = broker_for(ollama, "ollama"), f'{{{members}, "input": "x"}}'
    lease = acquire(broker, device="host")
    held = background(call, "POST", f"{broker.proxy}/api/embed", data=body)
    until(lambda: held.done() or broker.get("/v1/status")["queue"], "it is refused by Ollama, or held")
    assert ollama.resident() == {} and not (held.done() and held.result().ok)
    release(broker, lease)
    assert held.result().status_code == call("POST", f"{ollama.url}/api/embed", data=body).status_code


@pytest.fixture
def twin(ollama):
    name = f"twin-{ollama.port}:latest"
    ollama.post("/api/copy", {"source": EMBED, "destination": name}).raise_for_status()
    yield name
    ollama.unload_all()
    call("DELETE", f"{ollama.url}/api/delete", {"model": name})


@pytest.mark.slow
def test_copy_of_a_loaded_model_is_that_model_to_keep_and_to_a_request(ollama, broker_for, twin):
    ollama.load(EMBED)
    broker = broker_for(ollama, "ollama", f'keep = ["{twin}"]')
    lease, started = acquire(broker, device="host"), runners(ollama)
    reply = call(
        "POST", f"{broker.proxy}/api/embed", {"model": twin, "input": "x"}, headers={"X-Lease-Id": lease["id"]}
    )
    assert lease["evicted"] == [] and reply.ok and runners(ollama) == started


@pytest.mark.slow
def test_pinned_model_that_a_request_for_its_copy_brings_back_is_one_model(ollama, broker_for, twin):
    ollama.load(EMBED, keep_alive=-1)
    broker = broker_for(ollama, "ollama")
    lease = acquire(broker, device="host")
    ollama.post("/api/embed", {"model": twin}).raise_for_status()
    until(lambda: notices(broker, "stranger"), "it is seen")
    release(broker, lease)
    settled(broker)
    assert [model["expires_at"] > "2300" for model in ollama.resident().values()] == [True]
