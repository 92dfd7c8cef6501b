"""What a client gets while it is held: the heartbeat, an estimate, or an answer on the CPU."""

import json
import re

import pytest
import requests

from gpu_broker.client import Client
from rig.card.cards import BIG
from rig.running import until
from support.calls import acquire, call, chat_body, notices, queued, release, said, settled
from support.ollama import CHAT, VISION
from support.proxied import held_chat, with_constants

BEATS = "heartbeat_after_s = 0.2"


def begun(world, path="/api/chat", **fields):
    return call("POST", world.proxy + path, chat_body(CHAT, **fields), stream=True)


@pytest.mark.parametrize(
    ("path", "fields", "form", "beat"),
    [
        ("/api/chat", {}, "application/x-ndjson", b" "),
        ("/api/chat", {"stream": False}, "application/json", b" "),
        ("/v1/chat/completions", {}, "application/json", b" "),
    ],
)
def test_beats_in_the_answers_form_and_then_the_answer_unchanged(world, path, fields, form, beat):
    broker = world.serve(top=BEATS)
    lease, reply = acquire(broker), begun(world, path, **fields)
    chunks = reply.iter_content(None)
    assert [next(chunks), next(chunks)] == [beat] * 2 and reply.headers["Content-Type"] == form
    assert reply.headers["X-Accel-Buffering"] == "no" and queued(broker)[0]["id"] == reply.headers["X-Job-Id"]
    release(broker, lease)
    rest = b"".join(chunks)
    while rest.startswith(beat):
        rest = rest.removeprefix(beat)
    assert rest == call("POST", world.ollama.url + path, chat_body(CHAT, **fields)).content


def test_streams_of_events_get_events_since_agents_count_nothing_else(world):
    def first_event(path, **headers):
        reply = call("POST", world.proxy + path, chat_body(CHAT, stream=True), headers=headers, stream=True)
        assert reply.headers["Content-Type"] == "text/event-stream"
        beat = next(reply.iter_content(None)).decode()
        event = re.fullmatch(r"(?:event: (\w+)\n)?data: (.*)\n\n", beat)
        return (event[1], json.loads(event[2])) if event else beat

    acquire(world.serve(top=BEATS))
    assert first_event("/v1/messages") == ("ping", {"type": "ping"})
    assert first_event("/v1/responses") == ("keepalive", {"type": "keepalive", "sequence_number": 0})
    assert first_event("/v1/completions")[1]["choices"] == [{"index": 0, "text": "", "finish_reason": None}]
    chunk = first_event("/v1/chat/completions")[1]
    assert (chunk["object"], chunk["choices"][0]["delta"]["content"]) == ("chat.completion.chunk", "")
    assert first_event("/v1/responses", **{"X-Stainless-Lang": "python"}) == ": waiting for the GPU\n"


@pytest.mark.parametrize(("top", "headers"), [(BEATS, {"X-Priority": "10"}), ("heartbeat_after_s = 0", {})])
def test_no_heartbeat_for_a_caller_who_knows_the_broker_or_when_it_is_off(world, top, headers):
    acquire(world.serve(top=f"{top}\nhold_s = 0.5"))
    assert world.chat(headers=headers).result().status_code == 503


@pytest.mark.parametrize(
    ("fault", "words"), [("hold_s", "Held for 1 s"), ("model", "answered 404: model"), ("server", "not running")]
)
def test_late_failure_is_an_error_line_and_a_broken_connection(world, fault, words):
    with_constants(world, "proxy.relay", STARTING_S=0)
    broker = world.serve(top=f"{BEATS}\nhold_s = {1 if fault == 'hold_s' else 600}")
    lease, reply, got = acquire(broker), begun(world), b""
    if fault != "hold_s":
        world.ollama.sizes.pop(CHAT) if fault == "model" else world.ollama.__exit__()
        release(broker, lease)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        for chunk in reply.iter_content(None):
            got += chunk
    assert words in json.loads(got)["error"]


def test_client_that_gives_up_is_logged_with_its_wait(world):
    broker = world.serve()
    acquire(broker)
    with held_chat(broker):
        queued(broker)
    (report,) = until(lambda: notices(broker, "gave_up"), "the report")
    assert re.search(r"gave up after waiting \d+ s", report) and report in broker.log.read_text()


def test_holders_report_is_the_estimate_until_it_is_overrun_and_says_for_whom_it_is_recalled(world):
    broker = world.serve(top="turn_s = 0")
    with Client(broker.url).lease("trainer", estimate_s=9000) as lease:
        chat = world.chat()
        assert until(lambda: lease.recalled_for, "the recall") == f"a chat with {CHAT}"
        lease.report(600, "it is saving")
        job = until(lambda: "saving" in (job := queued(broker)[0])["waiting_for"] and job, "the note")
        assert job["waiting_for"].endswith("back, as it is saving") and job["eta_s"] <= 600
        lease.report(0.01, "it is saving")
        until(lambda: queued(broker)[0]["eta_s"] is None, "the estimate goes")
    assert said(chat.result())


def test_shrunk_lease_lets_in_what_fits_and_nothing_else(world):
    broker = world.serve()
    with Client(broker.url).lease("trainer") as lease:
        world.cards.hold(BIG, "weights", 9000)
        small, large = world.chat(VISION), world.chat()
        queued(broker, 2)
        lease.shrink(12000)
        assert said(small.result()) and queued(broker)[0]["model"] == CHAT
        world.cards.drop(BIG, "weights")
    assert said(large.result())


@pytest.mark.parametrize("path", ["/api/chat", pytest.param("/v1/chat/completions", marks=pytest.mark.slow)])
@pytest.mark.parametrize("was_loaded", [True, False])
def test_chat_is_answered_on_the_cpu_and_the_model_goes_back_to_the_gpu(world, path, was_loaded):
    world.ollama.sizes[VISION] = 300  # it must fit the machine's own free memory
    if was_loaded:
        world.ollama.load(VISION, keep_alive=-1)
    broker = world.serve("cpu_after_s = 0.5")
    lease = acquire(broker)
    world.cards.hold(BIG, "render", 24400)
    for _ in range(2):
        reply = call("POST", world.proxy + path, chat_body(VISION))
        assert reply.ok and reply.headers["X-Fallback-Device"] == "cpu" and world.cards.used(BIG) == 24400
    assert not notices(broker, "stranger")
    world.cards.drop(BIG, "render")
    release(broker, lease)
    until(lambda: world.cards.used(BIG) == 300, "it is on the GPU")
    settled(broker)
    assert world.ollama.resident[VISION]["pinned"] is was_loaded
    assert "X-Fallback-Device" not in world.chat(VISION).result().headers


def test_model_too_large_for_host_memory_waits_for_the_gpu(world):
    world.ollama.sizes[CHAT] = 1 << 24
    broker = world.serve("cpu_after_s = 0")
    acquire(broker)
    world.chat()
    queued(broker)
    assert world.chat(VISION).result().headers["X-Fallback-Device"] == "cpu"
    assert queued(broker) and world.ollama.loads == [VISION]
