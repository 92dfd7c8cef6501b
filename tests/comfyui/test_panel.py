"""The panel in headless Chromium, in a laptop's window."""

import asyncio
import contextlib
import http.server
import json
import re
import shutil
import sys
import threading

import psutil
import pytest
from aiohttp import web
from playwright.sync_api import expect

from rig.browser import frontend
from rig.card.cards import BIG, SMALL
from rig.running import server_table, until
from rig.standin import StandIn
from support import ollama as stand_in
from support.calls import acquire, background, release, said, settled
from support.crowd import Gate, other
from support.graphs import SAMPLER, changed, outputs, stock
from support.ollama import CHAT, EMBED, VISION
from support.pages import borrowed, close_toasts, open_panel
from support.stage import NO_AUTOSTART
from support.started import end_started, pid_of

WIDTH, HEIGHT = 1366, 680
SYSTEMCTL = """#!{python}
import pathlib, shlex, subprocess, sys
if "start" in sys.argv:
    line = pathlib.Path({unit!r}).read_text().partition("ExecStart=")[2].partition("\\n")[0]
    subprocess.Popen(shlex.split(line), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""


@pytest.fixture(scope="module")
def shared_page(shared_comfy):
    with frontend(shared_comfy, WIDTH, HEIGHT) as page:
        # Toasts are gone after seconds, which a busy machine could miss.
        page.evaluate("""() => {
          const toasts = app.extensionManager.toast, add = toasts.add;
          toasts.add = (toast) => add({ ...toast, life: undefined });
        }""")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        yield page


@pytest.fixture
def page(shared_page, comfy, request):
    with borrowed(shared_page, request.node.name):
        yield shared_page
    shared_page.mouse.move(WIDTH / 2, HEIGHT / 2)


def button(page, label):
    return page.locator(".vb-panel").get_by_role("button", name=label, exact=True)


def toast(page, text, severity):
    expect(page.locator(f".p-toast-message-{severity}", has_text=text).first).to_be_visible()


def press(page, label, reports, severity="success"):
    close_toasts(page)
    button(page, label).first.click()
    toast(page, reports, severity)


def unfold(page, name=None):
    """Fold everything else away."""
    wanted = "(folds, name) => folds.forEach((fold) => (fold.open = fold.classList.contains(name)))"
    if name:
        expect(page.locator(f".vb-fold.vb-{name}")).to_be_attached()
    page.locator(".vb-fold").evaluate_all(wanted, f"vb-{name}")
    return page.locator(f".vb-fold.vb-{name}")


def item(page, title):
    """Return a thing to do, unfolded."""
    found = page.locator(".vb-item", has_text=title)
    found.evaluate("(item) => (item.open = true)")
    return found


def shown(page, world, *arguments, **options):
    """Start a broker, and return the panel once that shows it and not the last test's."""
    world.serve(*arguments, **options)
    with page.expect_response(lambda reply: reply.url.endswith("/vram-broker/doctor") and reply.ok):
        panel = open_panel(page)
    unfold(page)
    return panel


def headline(page):
    return page.locator(".vb-headline")


def held_render(comfy):
    gate = Gate(comfy)
    prompt_id = comfy.queue(gate.in_sampler(changed(stock(), SAMPLER, steps=3)))
    gate.reached()
    return gate, prompt_id


def palette(page, name):
    page.evaluate("(id) => app.extensionManager.setting.set('Comfy.ColorPalette', id)", name)
    is_bright = "parseInt(getComputedStyle(document.querySelector('.vb-panel')).color.slice(4)) > 128"
    page.wait_for_function(f"({is_bright}) === {json.dumps(name == 'dark')}")


def test_three_questions_fit_the_window_during_a_render_and_the_time_is_accounted_for(page, comfy, world):
    world.cards.hold(SMALL, "desktop", 900)
    world.ollama.load(CHAT, keep_alive=-1)
    world.ollama.load(EMBED)
    world.broker.command += ("--autostarted",)
    world.callback(setattr, world.broker, "command", world.broker.command[:-1])
    panel = shown(page, world, f'devices = ["{BIG}"]\nkeep = ["{EMBED}"]', top="turn_s = 0")
    expect(panel.locator(".vb-device").nth(1)).to_contain_text(f"{CHAT} 13.7 GiB")
    gate, prompt_id = held_render(comfy)
    chats = [world.chat(headers={"X-Title": "SillyTavern"}) for _ in range(3)]
    expect(headline(page)).to_have_text(f"Rendering. {CHAT} comes back when it ends; 3 chats are waiting.")
    expect(panel.locator(".vb-queue")).to_contain_text(re.compile(f"Chat with {CHAT}.*From SillyTavern.*and 1 more"))
    expect(button(page, "Pause for chats")).to_be_visible()
    login = item(page, "Your chats need VRAM Broker running.")
    expect(login.get_by_role("button", name="Start at login")).to_be_visible()
    for name in ("light", "dark"):
        palette(page, name)
        for part in (".vb-toolbar >> nth=0", ".vb-gpu", ".vb-queue", ".vb-todo"):
            expect(panel.locator(part)).to_be_in_viewport(ratio=1)
    assert not re.search(r"(?<!VRAM )broker|proxy|evict|linger|lease|\bpack\b|device|client", panel.inner_text(), re.I)
    login.get_by_role("button", name="Hide").click()
    expect(login).to_have_count(0)
    button(page, "Show 1 hidden").click()
    expect(login).to_have_count(1)

    button(page, "Pause for chats").dblclick()
    toast(page, "takes turns with chats", "success")
    gate.open_once_recalled()
    assert all(said(chat.result()) for chat in chats) and outputs(comfy.result(prompt_id))
    times = unfold(page, "history").locator(".vb-handover").last
    expect(times).to_contain_text(re.compile(f"{CHAT} made room for ComfyUI.*Unloading .* s.*Render .*Loading .* s"))


def test_buttons_know_of_a_preference_and_of_a_pause(page, comfy, world):
    world.ollama.load(CHAT, keep_alive=-1)
    panel = shown(page, world, top="turn_s = 0")
    choice = unfold(page, "settings").get_by_label("Who goes first")
    choice.focus()
    page.keyboard.press("ArrowDown")
    toast(page, "ComfyUI goes first.", "success")
    expect(choice).to_be_focused()
    gate, prompt_id = held_render(comfy)
    chat = world.chat()
    expect(panel.locator(".vb-queue")).to_contain_text('"Who goes first" is set to ComfyUI')
    expect(button(page, "Pause for chats")).to_have_count(0)
    assert comfy.post("/vram-broker/let-chats-in").status_code == 409
    button(page, "Unload all models").click(force=True)
    toast(page, "Pause it or cancel it first", "info")
    gate.open()
    assert outputs(comfy.result(prompt_id))
    until(lambda: comfy.post("/vram-broker/free").ok, "ComfyUI has left, which going first it would put off")
    assert said(chat.result())

    gate, prompt_id = held_render(comfy)
    button(page, "Pause render").dblclick()
    toast(page, "pauses after this step", "success")
    gate.open()
    expect(headline(page)).to_have_text("The render is paused until you resume it.")
    assert comfy.post("/vram-broker/free").json()["error"]["message"] == "The paused render's models are off the GPU."
    press(page, "Bring the LLM back", f"The paused render's models are off the GPU. {CHAT} is back.")
    press(page, "Unload all models", f"The paused render's models are off the GPU. Unloaded {CHAT}.")
    assert not world.ollama.resident
    press(page, "Resume render", "goes on")
    assert outputs(comfy.result(prompt_id))


@pytest.mark.slow
def test_what_a_workflow_used_is_listed_and_forgotten(page, comfy, world):
    panel = shown(page, world, need=None)
    comfy.post("/vram-broker/forget")
    outputs(comfy.run(changed(stock(), "5", text="a text that no other test has had encoded")))
    expect(unfold(page, "needs")).to_contain_text("v1-5-pruned-emaonly-fp16, 64x64")
    press(page, "Forget", "Forgotten.")
    expect(panel.locator(".vb-needs")).to_have_count(0)


def test_llm_is_brought_back_or_everything_is_unloaded(page, comfy, world):
    world.ollama.load(CHAT, keep_alive=-1)
    world.ollama.load(EMBED)
    shown(page, world, f'keep = ["{EMBED}"]', comfyui="linger_s = 1800")
    assert said(world.chat().result())
    outputs(comfy.run(stock()))
    expect(headline(page)).to_have_text(f"ComfyUI is idle and still has the GPU. {CHAT} comes back within 30 min.")
    press(page, "Bring the LLM back", f"ComfyUI has unloaded its models. {CHAT} is back.")
    outputs(comfy.run(stock()))
    question = page.get_by_role("dialog").filter(has_text=f"{CHAT} is due to come back")
    button(page, "Unload all models").click()
    question.get_by_role("button", name="Cancel").click()
    expect(page.locator(".vb-panel [aria-busy]")).to_have_count(0)
    assert world.broker.get("/v1/status")["owed"]
    button(page, "Unload all models").click()
    question.get_by_role("button", name="Confirm").click()
    toast(page, re.compile(f"unloaded its models. {CHAT} had stepped aside.*chose to keep it: {EMBED}"), "success")
    settled(world.broker)
    assert list(world.ollama.resident) == [EMBED] and world.ollama.loads.count(CHAT) == 2


def test_typing_survives_saving_and_redrawing_and_numbers_have_bounds(page, comfy, world):
    world.ollama.load(CHAT)
    panel = shown(page, world)
    settings = unfold(page, "settings")
    expect(settings.get_by_label("A render gets")).to_be_disabled()
    expect(settings).to_contain_text("Locked: the config file sets this.")
    turn = settings.get_by_label("Swap at most every")
    turn.evaluate("(box) => (window.box = box)")
    settings.get_by_label("Bring the LLM back after").fill("45")
    page.keyboard.press("Tab")
    page.keyboard.type("1")
    toast(page, "Saved.", "success")
    world.cards.hold(SMALL, "game", 10)
    expect(panel).to_contain_text("Other programs 10 MiB")
    page.keyboard.type("0\n")
    until(lambda: page.evaluate("1") and world.broker.get("/v1/settings")["turn_s"] == 10, "10 is saved")
    assert turn.evaluate("(box) => box === window.box")
    assert world.broker.get("/v1/settings")["comfyui"]["linger_s"] == 45
    for typed in ("1e12", "-1", "1e"):
        close_toasts(page)
        turn.select_text()
        page.keyboard.type(typed)
        page.keyboard.press("Tab")
        toast(page, "from 0 to 3600", "error")
        expect(turn).to_have_value("10")
    assert comfy.post("/vram-broker/settings", {"turn_s": 1e12}).status_code == 400

    keep = unfold(page, "servers").get_by_label(f"Keep {CHAT} loaded")
    keep.click()
    expect(headline(page)).to_have_text(f"{CHAT} is kept loaded, even during a render.")
    expect(keep).to_be_focused()
    protect = unfold(page, "settings").get_by_label("Make room on the GPU")
    protect.select_option("off")
    expect(headline(page)).to_contain_text("turned off")
    world.broker.stop()
    expect(panel.locator(".vb-queue")).to_have_count(0)
    protect.select_option("marked")
    expect(headline(page)).to_contain_text("is not running")
    expect(panel.locator(".vb-todo")).to_contain_text("Start the background program.")


def test_control_under_the_pointer_stays_put_and_a_newcomer_can_copy_the_address(page, world):
    world.ollama.load(CHAT)
    panel = shown(page, world)
    tip = item(page, "Optional: let chats wait for renders.")
    expect(tip).to_contain_text("paste this address into your chat program")
    tip.get_by_label("Copy the chat address").click()
    address = page.evaluate("navigator.clipboard.readText()")
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", address) and address != world.broker.url

    control = panel.locator(".vb-settings > summary")
    control.hover()
    top = control.bounding_box()["y"]
    lease = acquire(world.broker, client="trainer")
    chat = world.chat()
    expect(panel.locator(".vb-queue")).to_contain_text("Waits for trainer")
    assert control.bounding_box()["y"] == pytest.approx(top, abs=1)
    release(world.broker, lease)
    assert said(chat.result())
    expect(panel.locator(".vb-queue")).to_contain_text("Nobody.")
    expect(tip).to_have_count(0)
    assert control.bounding_box()["y"] == pytest.approx(top, abs=1)
    page.mouse.move(WIDTH / 2, HEIGHT / 2)
    expect(panel).to_have_css("margin-top", "0px")


@pytest.mark.parametrize(("spare_px", "above_px", "below_px"), [(7, 30, 0), (-50, 0, -20), (-50, 30, 0), (80, -20, 0)])
def test_control_stays_put_wherever_scrolling_runs_out(page, spare_px, above_px, below_px):
    build = """async (spare) => {
      const script = (await app.api.getExtensions()).find((url) => url.endsWith("/steady.js"));
      const [{ Steady }, { h }] = await Promise.all([import(script), import(script.replace("steady", "dom"))]);
      const root = h("div", { class: "vb-panel" });
      const scroller = h("div", { id: "scroller", style: "position:fixed;top:0;z-index:9999;overflow:auto" }, root);
      const block = (height) => h("div", { style: `height:${height}px` });
      const steady = new Steady(root);
      window.redraw = (above, below) => steady.draw([block(200 + above), h("button", {}, "Held"), block(100 + below)]);
      document.body.append(scroller);
      redraw(0, 0);
      scroller.style.height = `${root.offsetHeight + spare}px`;
      scroller.scrollTop = 1000;
    }"""
    page.evaluate(build, spare_px)
    try:
        control = button(page, "Held")
        control.hover()
        top = control.bounding_box()["y"]
        page.evaluate("(growth) => redraw(...growth)", [above_px, below_px])
        assert control.bounding_box()["y"] == pytest.approx(top, abs=1)
    finally:
        page.evaluate("document.getElementById('scroller').remove()")


class Puller(stand_in.Ollama):
    """Each download stops halfway until the test lets it finish."""

    pulled = ()
    may_finish = False

    async def handle(self, request):
        if request.path != "/api/pull":
            return await super().handle(request)
        self.pulled += ((await request.json())["model"],)
        reply = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await reply.prepare(request)
        await reply.write(b'{"status":"pulling","digest":"a","total":3300000000,"completed":1650000000}\n')
        while not self.may_finish:
            await asyncio.sleep(0.02)
        self.sizes[VISION] = 5000
        await reply.write_eof(b'{"status":"success"}\n')
        return reply


def test_vision_model_is_fetched_only_on_a_press_and_only_from_the_list(page, comfy, world):
    server = world.enter_context(Puller(world.cards, BIG))
    del server.sizes[VISION]
    panel = shown(page, world, config=NO_AUTOSTART + server_table("ollama", "ollama", server.url))
    card = item(page, "Captions need a vision model.")
    expect(card.get_by_label("Vision model")).to_have_value("qwen3-vl:8b-instruct")
    for model in ("other:latest", "example.invalid/qwen3-vl:2b-instruct", ["qwen3-vl:2b-instruct"], None):
        assert comfy.post("/vram-broker/download", {"model": model}).status_code == 400
    assert server.pulled == ()
    card.get_by_label("Vision model").select_option(label="qwen3-vl:4b-instruct, 3.3 GB")
    button(page, "Download").dblclick()
    expect(card.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "50")
    expect(card).to_contain_text("of 3.3 GB")
    expect(panel.locator("[aria-busy]")).to_have_count(0)
    press(page, "Cancel", "was not downloaded", "info")
    expect(panel.locator("[aria-busy]")).to_have_count(0)
    server.may_finish = True
    press(page, "Download", "qwen3-vl:4b-instruct is ready for captions.")
    expect(card).to_have_count(0)
    assert server.pulled == ("qwen3-vl:4b-instruct",) * 2


@pytest.fixture
def packs_broker(world):
    """A config with which the pack starts the broker itself."""

    def end():
        world.broker.configure(f"{NO_AUTOSTART}[servers]")
        end_started(world.broker)
        until(lambda: not world.broker.answers(), "the broker has gone")

    world.callback(end)
    return server_table("ollama", "ollama", world.ollama.url)


def test_start_at_login_its_undo_and_stop_are_buttons(page, comfy, world, packs_broker):
    tools = comfy.folder / "bin"
    unit = comfy.folder / "config-home" / "systemd" / "user" / "vram-broker.service"
    assert comfy.env["PATH"].startswith(str(tools)) and unit.is_relative_to(comfy.env["XDG_CONFIG_HOME"])
    tools.mkdir()
    world.callback(shutil.rmtree, tools)
    for name in ("systemctl", "loginctl"):
        (tools / name).write_text(SYSTEMCTL.format(python=sys.executable, unit=str(unit)))
        (tools / name).chmod(0o755)
    world.broker.configure(packs_broker)
    assert comfy.post("/vram-broker/start").ok
    for route in ("install-login", "remove-login", "stop", "end"):
        assert comfy.post(f"/vram-broker/{route}", headers={"X-Forwarded-For": "203.0.113.9"}).status_code == 403
    assert not unit.exists()
    open_panel(page)
    program = unfold(page, "program")
    expect(program).to_contain_text(str(world.broker.config))
    press(page, "Start at login", "starts at login")
    assert unit.exists() and world.broker.get("/v1/status")["at_login"]
    press(page, "Don't start at login", "no longer starts at login. It runs for now")
    expect(program).to_contain_text("no longer starts at login")
    assert not unit.exists() and world.broker.get("/v1/status")["autostarted"]
    press(page, "Stop it", "has stopped. It starts again with the next render.")
    expect(headline(page)).to_contain_text("is not running")
    assert not world.broker.answers()


def test_frozen_broker_holds_nothing_up_and_is_ended_by_a_button(page, comfy, world, packs_broker, monkeypatch):
    monkeypatch.setattr(world.broker, "may_fork", False)
    world.ollama.load(CHAT, keep_alive=-1)
    panel = shown(page, world, config=packs_broker)
    acquire(world.broker)
    frozen = pid_of(world.broker)
    psutil.Process(frozen).suspend()
    waiting = [background(comfy.post, "/vram-broker/prefer") for _ in range(8)]
    assert comfy.get("/queue") and comfy.post("/interrupt").ok
    expect(headline(page)).to_contain_text("is not answering")
    expect(panel.locator(".vb-device")).to_have_count(0)
    assert {reply.result().json()["error"]["code"] for reply in waiting} == {"frozen"}
    item(page, "If it stays stuck")
    press(page, "End it", "was ended. A new one is running.")
    assert pid_of(world.broker) != frozen and [debt["model"] for debt in world.broker.get("/v1/status")["owed"]] == [
        CHAT
    ]


@pytest.fixture
def unhooked(comfy):
    comfy.post("/other-packs/sabotage", {"missing": "execution:get_output_data"})
    yield comfy
    comfy.post("/interrupt")
    comfy.post("/other-packs/sabotage", {"missing": None, "forget": True})
    outputs(comfy.run(other("Trace")))


def test_missing_patch_is_named_and_nothing_is_unloaded_under_an_unseen_render(page, unhooked, world):
    comfy = unhooked
    world.ollama.load(EMBED)
    gate, prompt_id = held_render(comfy)
    panel = shown(page, world)
    expect(panel.locator(".vb-todo")).to_contain_text("this version of ComfyUI has no get_output_data")
    expect(panel).not_to_contain_text(re.compile("Nothing needs fixing|will step aside"))
    assert comfy.post("/vram-broker/unload-all").status_code == 409 and EMBED in world.ollama.resident
    gate.open()
    assert outputs(comfy.result(prompt_id))


def test_trouble_is_named_and_outside_text_stays_text(page, world):
    name = "<img src=x onerror=window.hacked=1>:7b"
    world.ollama.sizes[name] = 9000
    panel = shown(page, world)
    until(lambda: world.cards.hold(SMALL, "game", 10) or "10 MiB" in panel.inner_text(), "events arrive")
    world.cards.hold(BIG, "game", 20000)
    world.ollama.load(name)
    expect(unfold(page, "servers")).to_contain_text(f"{name}8.8 GiB, partly on the CPU")
    expect(panel.locator(".vb-device .vb-badge")).to_have_text("full")
    assert world.chat(headers={"Origin": "https://ui.example"}).result().status_code == 403
    expect(panel.locator(".vb-todo")).to_contain_text('allowed_origins = ["https://ui.example"]')
    lease = acquire(world.broker)
    del world.ollama.sizes[name]
    release(world.broker, lease)
    toast(page, name, "error")
    assert page.evaluate("window.hacked") is None and page.locator("img[src=x]").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "text"), [("server", "No LLM server was found"), ("driver", "nvidia-smi")])
def test_what_is_missing_is_named_with_its_cure(page, world, missing, text):
    if missing == "driver":
        world.cards.path.unlink()
        world.callback(world.cards.drop, BIG, "nobody")  # which writes it again
    panel = shown(page, world, config=f"{NO_AUTOSTART}[servers]" if missing == "server" else None)
    expect(panel.locator(".vb-todo")).to_contain_text(text)


@pytest.mark.slow
def test_server_that_answers_500_is_not_called_empty_or_stopped(page, world):
    async def broken(_):
        return web.Response(status=500, text="out of order")

    server = world.enter_context(StandIn(broken))
    shown(page, world, config=NO_AUTOSTART + server_table("llm", "ollama", server.url))
    expect(headline(page)).to_contain_text("llm does not answer properly")
    press(page, "Unload all models", re.compile("Nothing was unloaded.*answered 500"), "warn")


@pytest.mark.slow
def test_bringing_back_reports_another_holder_memory_that_stays_and_a_failure(page, comfy, world):
    world.ollama.load(CHAT, keep_alive=-1)
    panel = shown(page, world, comfyui="linger_s = 1800")
    assert said(world.chat().result())
    lease = acquire(world.broker, client="trainer")
    press(page, "Bring the LLM back", f"trainer still has the GPU. {CHAT} comes back when it ends.", "warn")
    world.cards.hold(BIG, "training", 24000)
    expect(panel.locator(".vb-device .vb-badge")).to_have_text("full")
    release(world.broker, lease)
    expect(panel.locator(".vb-todo")).to_contain_text(re.compile("trainer still holds 23.4 GiB.*Close that program"))
    world.cards.drop(BIG, "training")
    settled(world.broker)
    outputs(comfy.run(stock()))
    del world.ollama.sizes[CHAT]
    press(page, "Bring the LLM back", re.compile(f"unloaded its models. {CHAT}"), "error")


@pytest.mark.slow
def test_dead_comfyui_is_not_taken_for_a_dead_broker(page, world):
    shown(page, world)
    with contextlib.ExitStack() as stack:
        page.route("**/api/vram-broker/*", lambda route: route.abort("connectionrefused"))
        stack.callback(page.unroute, "**/api/vram-broker/*")
        expect(headline(page)).to_have_text("ComfyUI is not answering.")
        expect(button(page, "Start it")).to_have_count(0)
    expect(headline(page)).to_have_text("No LLM is loaded.")


@pytest.mark.slow
def test_mended_config_and_freed_port_bring_the_broker_back(page, world, packs_broker):
    broker = world.broker
    with http.server.ThreadingHTTPServer(("127.0.0.1", broker.port), http.server.BaseHTTPRequestHandler) as squatter:
        broker.configure("lisen = 1\n[servers]")
        threading.Thread(target=squatter.serve_forever, daemon=True).start()
        to_do = open_panel(page).locator(".vb-todo")
        try:
            expect(to_do).to_contain_text(re.compile("Another program answers.*lisen"))
            broker.configure("[servers]")
            expect(to_do).not_to_contain_text("lisen")
        finally:
            squatter.shutdown()
    expect(headline(page)).to_have_text("No LLM server is running.")
