"""Other packs' LLM nodes, in both versions of ComfyUI."""

import asyncio
import ssl
import subprocess

import pytest

from rig.running import failure, server_table, until
from support.calls import acquire, notices, queued, release, said, settled
from support.crowd import OTHER, Gate, asking, other, shown
from support.graphs import RELEASE, changed, from_page, marked, node, outputs, run_from_page, screen, stock
from support.ollama import CHAT, EMBED, VISION
from support.stage import NO_AUTOSTART

WAYS = ["requests", "pooled requests", "httpx", "pooled httpx", "urllib", "aiohttp", "thread", "awaited thread"]
POSITIVE, DECODED, LINGER = "5", ["9", 0], "linger_s = 9000"
NO_TURN_ENDS = "turn_s = 9000"  # so a request that waits for one fails its test
SLOW = pytest.mark.slow


@pytest.fixture
def beside(crowded, world):
    """Collects how many of ComfyUI's models were loaded whenever a chat reached the server."""
    world.ollama.load(CHAT, keep_alive=-1)
    counts, handle = [], world.ollama.handle

    async def counting(request):
        if request.path == "/api/chat":
            await request.read()  # a server loads nothing before it has the body
            counts.append((await asyncio.to_thread(crowded.post, "/other-packs")).json()["loaded"])
        return await handle(request)

    world.ollama.handle = counting
    return counts


@pytest.fixture(params=["proxy", "direct"])
def url(request, world):
    return world.proxy if request.param == "proxy" else world.ollama.url


def run(comfy, graph):
    return comfy.result(comfy.queue(graph), 90)


def ask_then_render(how, url):
    return changed(stock() | asking(how, url, VISION), POSITIVE, text=[OTHER, 0])


def test_after_a_load_with_every_library(crowded, world, beside, url):
    broker = world.serve(top=NO_TURN_ENDS)
    for how in [*WAYS, "polled thread"]:
        crowded.post("/other-packs", {"list": url})
        graph = other("LoadAndFill", "40") | asking(how, url, VISION, after=["40", 0])
        assert shown(run(crowded, graph)) == "a red fox", how
        assert beside.pop() == 0 and not beside, how
    assert world.ollama.loads.count(CHAT) == 1 and not notices(broker, "stranger")
    assert [debt["model"] for debt in broker.get("/v1/status")["owed"]] == [CHAT]


@SLOW
def test_ten_prompts_that_ask_and_render_never_restore_the_chat_model_in_between(crowded, world, beside, url):
    broker = world.serve(top=NO_TURN_ENDS, comfyui="linger_s = 0")
    gate = Gate(crowded)
    crowded.queue(gate.node())
    prompts = [crowded.queue(ask_then_render(how, url)) for how in [*WAYS, *WAYS[:2]]]
    gate.open()
    for prompt_id in prompts:
        outputs(crowded.result(prompt_id))
    settled(broker)
    assert beside == [0] * 10 and world.ollama.loads == [CHAT, *[VISION] * 10, CHAT]


@SLOW
def test_within_the_linger_behind_our_nodes_and_twice_in_one_prompt(crowded, world, beside, url):
    world.serve(top=NO_TURN_ENDS, comfyui=LINGER)
    run_from_page(crowded, stock())
    outputs(run(crowded, asking("httpx", url, VISION)))
    freed = marked() | {"20": node("FreeVRAM", value=[RELEASE, 0])}
    outputs(run(crowded, freed | asking("httpx", url, VISION, after=["20", 0])))
    outputs(run(crowded, ask_then_render("aiohttp", url) | asking("aiohttp", url, VISION, "40", after=DECODED)))
    outputs(run(crowded, stock() | other("EncodeAskEncode", url=url, llm=VISION, clip=["3", 1])))
    assert beside == [0] * 5 and world.ollama.loads.count(CHAT) == 1


@pytest.mark.parametrize("url", ["proxy", pytest.param("direct", marks=SLOW)], indirect=True)
def test_awaited_answer_holds_back_a_sampler_that_does_not_depend_on_it(crowded, world, beside, url):
    broker = world.serve(top=NO_TURN_ENDS)
    world.ollama.word_s = 0.7
    graph = stock() | asking("aiohttp", url, VISION) | asking("aiohttp", url, VISION, "40")
    assert shown(run(crowded, graph)) == "a red fox"
    assert beside == [0, 0] and world.ollama.loads.count(VISION) == 1 and not notices(broker, "stranger")


def test_list_of_models_and_a_kept_model_unload_nothing(crowded, world, beside, url):
    world.ollama.load(VISION)
    broker = world.serve(f'devices = "all"\nkeep = ["{VISION}"]', comfyui=LINGER)
    graph = stock() | other("ListModels", url=url, after=DECODED) | asking("requests", url, VISION, "40", after=DECODED)
    assert shown(crowded.result(from_page(crowded, graph))) == VISION
    assert beside[0] > 0 and not notices(broker, "released")


def test_program_that_a_node_starts_is_answered_through_the_proxy(crowded, world, beside):
    world.serve(top=NO_TURN_ENDS)
    assert shown(run(crowded, marked() | asking("program", world.proxy, VISION, after=DECODED))) == "a red fox"
    assert beside == [0]


@pytest.mark.parametrize("how", ["requests", pytest.param("polled thread", marks=SLOW)])
def test_node_that_holds_weights_and_waits_on_its_own_lease_fails_and_says_why(crowded, world, beside, how):
    world.serve(top=NO_TURN_ENDS)
    graph = {"3": stock()["3"]} | other("AskWhileHolding", url=world.proxy, llm=VISION, how=how, model=["3", 0])
    assert "OtherAskWhileHolding asked an LLM while it was using" in failure(run(crowded, graph)) and beside == []


def test_such_a_node_at_the_servers_own_address_runs_as_without_the_pack_with_a_warning(crowded, world, beside):
    world.serve(top=NO_TURN_ENDS)
    graph = {"3": stock()["3"]} | other("AskWhileHolding", url=world.ollama.url, llm=VISION, model=["3", 0])
    with screen(crowded) as shows:
        assert shown(run(crowded, graph)) == "a red fox; 1 loaded"
        until(lambda: shows("The LLM now shares the GPU"), "the warning")


def test_weights_stay_under_a_node_that_computes_and_its_packs_chat_is_answered_after_it(crowded, world, beside):
    broker = world.serve(top="turn_s = 0")
    before = len(crowded.post("/other-packs").json()["answers"])
    gate = Gate(crowded)
    inputs = {"url": world.proxy, "llm": VISION, "how": world.ollama.url, "model": ["3", 0], "gate": gate.name}
    prompt_id = crowded.queue({"3": stock()["3"]} | other("ComputeBesideAChat", **inputs))
    until(lambda: any(job["kind"] == "request" for job in broker.get("/v1/jobs")["jobs"]), "its lease is in the way")
    gate.open()
    assert shown(crowded.result(prompt_id)) == "True none"
    until(lambda: crowded.post("/other-packs").json()["answers"][before:] == ["a red fox"], "the answer")
    assert beside == [0]


def test_chat_from_outside_is_answered_between_two_nodes_and_the_render_goes_on(crowded, world, beside):
    broker = world.serve(top="turn_s = 0")
    first, second = Gate(crowded), Gate(crowded)
    graph = stock() | first.node(OTHER, after=DECODED) | second.node("40", after=[OTHER, 0])
    prompt_id = crowded.queue(graph | other("Look", "50", url=world.ollama.url, after=["40", 0], how="move"))
    first.reached()
    chat = world.chat()
    first.open_once_recalled()
    assert said(chat.result()) and not broker.get("/v1/status")["leases"]
    second.open()
    assert shown(crowded.result(prompt_id), "51") == "none" and beside == [0]


def test_direct_call_waits_for_another_programs_lease_and_cancel_ends_that(crowded, world, beside):
    broker = world.serve(top=NO_TURN_ENDS)
    acquire(broker, client="trainer")
    with screen(crowded) as shows:
        prompt_id = crowded.queue(asking("requests", world.ollama.url, EMBED))
        queued(broker)
        until(lambda: shows("Waiting for trainer"), "the live text")
    crowded.post("/interrupt")
    assert failure(crowded.result(prompt_id)) == "interrupted" and beside == []


@pytest.mark.parametrize("ending", ["Cancel", "the node ends"])
def test_request_of_a_nodes_thread_leaves_cancel_to_the_worker_and_ends_with_the_node(crowded, world, beside, ending):
    broker, gate = world.serve(), Gate(crowded)
    trainer = acquire(broker, client="trainer")
    before = len(crowded.post("/other-packs").json()["answers"])

    def answers():
        return crowded.post("/other-packs").json()["answers"][before:]

    prompt_id = crowded.queue(other("AskInBackground", url=world.ollama.url, llm=VISION, gate=gate.name))
    queued(broker)
    if ending == "Cancel":
        crowded.post("/interrupt")
        assert until(answers, "the thread has given up") == ["ConnectionError"]
    gate.open()
    assert failure(crowded.result(prompt_id)) == ("interrupted" if ending == "Cancel" else "")
    until(answers, "the thread has ended")
    release(broker, trainer)
    until(lambda: CHAT in world.ollama.resident, "the LLM is back, with no other prompt")


def over_https(world):
    """Return an HTTPS address of the stand-in Ollama, and the file of its certificate."""
    key, certificate = world.folder / "key.pem", world.folder / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def copy(source, target):
        while data := await source.read(1 << 16):
            target.write(data)
        target.close()

    async def relay(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", world.ollama.url.rpartition(":")[2])
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer), return_exceptions=True)

    server = world.ollama.call(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    return f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", certificate


def test_over_https_straight_at_the_server(crowded, world, beside, monkeypatch):
    url, certificate = over_https(world)
    monkeypatch.setitem(world.broker.env, "SSL_CERT_FILE", str(certificate))
    world.serve(config=f"{NO_TURN_ENDS}\n{NO_AUTOSTART}{server_table('ollama', 'ollama', url)}")
    for library in ("httpx", "requests"):
        graph = other("Heavy", "40", mib=20_000) | asking(f"{library}, any certificate", url, VISION, after=["40", 0])
        assert shown(run(crowded, graph)) == "a red fox" and beside.pop() == 0, library
