"""After a restore the last conversation is read in again, at nobody's cost. Each hand-over says where its time went."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rig.card.cards import BIG
from rig.running import until
from support.calls import acquire, call, queued, release, said, settled
from support.ollama import CHAT, VISION
from support.proxied import hold_answers, with_constants

TALK = [
    {"role": "user", "content": "My secret plan."},
    {"role": "assistant", "content": "Go on."},
    {"role": "user", "content": "Draw it."},
]


def talk(world, model=CHAT, headers=None, **more):
    assert said(world.chat(model, messages=TALK, headers=headers, **more).result())


def is_replay(body):
    return body.get("options", {}).get("num_predict") == 1


def replays(world):
    return list(filter(is_replay, world.ollama.asked))


def handovers(broker):
    return broker.get("/v1/status")["handovers"]


def render(broker):
    release(broker, acquire(broker))
    settled(broker)


def has_been_read(broker):
    return until(lambda: handovers(broker)[-1]["read_s"], "the conversation is read")


def assert_nothing_is_read(world):
    """Another model's conversation is restored with it, and shows when the reading would be over."""
    talk(world, VISION)
    render(world.broker)
    has_been_read(world.broker)
    assert [body["model"] for body in replays(world)] == [VISION]


def test_conversation_is_read_again_and_not_the_title_and_it_is_no_chat_and_leaves_no_trace(world):
    broker = world.serve()
    talk(world, keep_alive=-1, options={"num_ctx": 8192}, headers={"Authorization": "Bearer mine"})
    world.chat(text="A title, please. " * 50, stream=False, options={"num_ctx": 8192}).result()
    for count in (1, 2):
        render(broker)
        has_been_read(broker)
        expected = {"model": CHAT, "messages": TALK, "stream": False, "options": {"num_ctx": 8192, "num_predict": 1}}
        assert replays(world) == [expected] * count
    assert [headers for _, path, headers in world.ollama.seen if path == "/api/chat"][-1][
        "Authorization"
    ] == "Bearer mine"
    assert world.ollama.loads == [CHAT] * 3 and world.ollama.resident[CHAT]["pinned"]
    assert sum(job["kind"] == "request" for job in broker.get("/v1/jobs")["jobs"]) == 2
    written = [path.read_text() for path in broker.folder.rglob("*") if path.is_file()]
    assert "secret" not in f"{written}{broker.get('/v1/status')}"


@pytest.mark.parametrize("comer", ["render", "chat", "stop"])
def test_reading_ends_at_once_for_whoever_comes(world, comer):
    gate = hold_answers(world.ollama, is_replay)
    broker = world.serve()
    talk(world)
    render(broker)
    until(gate.reached.is_set, "the reading begins")
    assert broker.get("/v1/status")["servers"][0]["running"] == 0
    if comer == "stop":
        broker.post("/v1/stop")
        assert broker.process.wait(60) == 0
    else:
        assert acquire(broker)["evicted"] if comer == "render" else said(world.chat().result())
        assert handovers(broker)[0]["read_s"] is None
    until(gate.hung_up.is_set, "the reading ends")


def test_long_conversation_is_read_in_steps_and_no_step_follows_an_unload(world):
    broker = world.serve()
    long = [{"role": "system", "content": "word " * 2000}, *TALK]
    assert said(world.chat(messages=long).result())
    render(broker)
    has_been_read(broker)
    assert len(str(replays(world)[0])) < 1000 and replays(world)[-1]["messages"] == long

    gate, asked = hold_answers(world.ollama, is_replay), len(replays(world))
    render(broker)
    until(gate.reached.is_set, "the reading begins")
    world.ollama.cards.drop(world.ollama.device, world.ollama.resident.pop(CHAT)["owner"])
    gate.open()
    until(lambda: not world.ollama.busy[CHAT], "the step ends")
    talk(world, VISION)
    assert len(replays(world)) == asked + 1 and CHAT not in world.ollama.resident


def test_nothing_is_read_before_a_chat_that_waits(world):
    broker = world.serve()
    talk(world, keep_alive=-1)
    lease, chat = acquire(broker), world.chat()
    queued(broker)
    release(broker, lease)
    assert said(chat.result()) and not replays(world)


def test_warm_false_turns_it_off(world):
    gate = hold_answers(world.ollama, is_replay)
    broker = world.serve("warm = false")
    talk(world)
    render(broker)
    assert said(world.chat().result()) and not gate.reached.is_set()


def test_comfyuis_own_requests_are_no_conversation(world):
    world.ollama.load(CHAT)
    world.serve()
    talk(world, headers={"X-Restore": "no"})
    assert_nothing_is_read(world)


@pytest.mark.parametrize("through", ["the server", "the proxy"])
def test_conversation_is_forgotten_when_someone_else_unloads_the_model(world, through):
    broker = world.serve()
    talk(world)
    url = world.proxy if through == "the proxy" else world.ollama.url
    call("POST", f"{url}/api/generate", {"model": CHAT, "keep_alive": 0})
    until(lambda: not world.ollama.resident and not world.cards.used(BIG), "it has gone")
    until(lambda: not broker.get("/v1/status")["servers"][0]["models"], "the broker has seen that")
    world.ollama.load(CHAT)
    assert_nothing_is_read(world)


def test_nothing_is_read_that_would_load_the_model_again(world):
    world.serve()
    talk(world)
    world.ollama.load(CHAT, num_ctx=16384)
    assert_nothing_is_read(world)
    assert world.ollama.resident[CHAT]["num_ctx"] == 16384


@pytest.mark.parametrize("limit", ["LARGEST_BYTES", "ALL_BYTES"])
def test_what_is_kept_is_bounded(world, limit):
    with_constants(world, "warm.reader", **{limit: 1000})
    world.serve()
    talk(world, padding="x" * (1000 if limit == "LARGEST_BYTES" else 700))
    assert_nothing_is_read(world)


def test_conversations_give_their_room_to_a_request(world):
    with_constants(world, "http.limits", HELD_BYTES=1000)
    world.serve()
    talk(world, padding="x" * 2000)
    assert_nothing_is_read(world)


def test_load_for_a_chat_that_went_straight_to_the_server_has_no_time(world):
    world.ollama.load(CHAT)
    broker = world.serve()
    call("DELETE", f"{broker.url}/v1/leases/{acquire(broker)['id']}?more_coming=1")
    world.ollama.load(CHAT)
    until(lambda: broker.get("/v1/status")["servers"][0]["models"], "it is seen")
    talk(world)
    assert handovers(broker)[0]["load_s"] is None


def test_each_hand_over_shows_its_times_as_they_become_known_and_metrics_sum_them(world):
    def known():
        return [[name for name, value in it.items() if name.endswith("_s") and value] for it in handovers(broker)]

    broker = world.serve()
    render(broker)
    talk(world)
    lease = acquire(broker)
    assert known() == [["unload_s"]]
    call("DELETE", f"{broker.url}/v1/leases/{lease['id']}?more_coming=1")
    render(broker)
    has_been_read(broker)
    assert known() == [["unload_s", "held_s", "load_s", "read_s"]]

    lease, chat = acquire(broker), world.chat()
    queued(broker)
    release(broker, lease)
    said(chat.result())
    until(lambda: known()[1] == ["unload_s", "held_s", "load_s"], "the chat's own load is seen")
    first, second = handovers(broker)
    assert (first["client"], first["models"]) == ("test", [CHAT]) and first["at"] < second["at"]
    assert first["unload_s"] >= world.ollama.lag_s and first["load_s"] >= world.ollama.load_s
    families = text_string_to_metric_families(call("GET", f"{broker.url}/metrics").text)
    samples = next(it for it in families if it.name == "vram_broker_handover_seconds").samples
    totals = {it.labels["phase"] + "_s": it.value for it in samples if it.name.endswith("_sum")}
    assert totals == pytest.approx({name: first[name] + (second[name] or 0) for name in known()[0]})
