"""The routes that the panel calls. They have no authentication, so none takes an address, a path or a command."""

from __future__ import annotations

import threading
import time

from server import PromptServer

from ...gpu_broker.cli.advice.proxy_checks import ways_back
from ...gpu_broker.client import BrokerError, Json, Silent, Unreachable
from ...gpu_broker.config import settings
from ...gpu_broker.errors import UserError
from ..broker import control, last_status, launcher, pack_config
from ..broker.broker_link import CLIENT
from ..broker.following import Follower
from ..comfy import host, need_meter
from ..instance import holder, pausing
from . import outcomes, panel, render_state, todo, vision_models
from .serving import Action, Press, handler, only_here

PREFIX = "/vram-broker/"
DOCTOR_S = 30
EVICT_S = 60
COMING_BACK_S = 10
TIDYING_S = 5  # after a run, ComfyUI collects its garbage before it waits for the queue again

_preferring = threading.Lock()


def _brokers_status() -> Json:
    """Say what is wrong in words that need no terminal, and have the broker started once that is mended."""
    client = pack_config.client()
    try:
        return client.call("GET", "/v1/status", timeout_s=launcher.ANSWER_S)
    except Silent:
        raise Silent(f"It has been silent for {launcher.ANSWER_S} s, at {client.url}.") from None
    except Unreachable as error:
        problem = pack_config.problem()
        if problem or error.status:
            launcher.autostart.ask()
        absent = f"Another program answers at {client.url}." if error.status else f"Nothing answers at {client.url}."
        raise Unreachable(f"{absent} {problem or launcher.autostart.failure}".strip()) from None


def _refuse_if(reason: str, code: str) -> None:
    if reason:
        raise BrokerError(reason, 409, code)


def status(press: Press) -> Json:
    return panel.status(_brokers_status()) | {"is_local": press.is_local}


def doctor(_: Press) -> Json:
    now = _brokers_status()
    findings = pack_config.client().call("GET", "/v1/doctor", timeout_s=DOCTOR_S)["findings"]
    lacks_vision = any(finding["topic"] == "vision" and finding["severity"] != "ok" for finding in findings)
    offer = vision_models.offer(now) if lacks_vision else []
    items = todo.for_findings(findings, offers_download=bool(offer))
    return {"findings": findings, "todo": todo.as_json(items), "vision_models": offer}


def models(_: Press) -> Json:
    return {"servers": pack_config.client().models()}


def needs(_: Press) -> Json:
    learnt = reversed(need_meter.needs.all().items())
    return {
        "needs": [
            {"key": key, "label": need.label, "need_mib": need.mib, "peak_mib": need.peak_mib} for key, need in learnt
        ]
    }


def forget(press: Press) -> Json:
    """Forget one workflow's need, or with no key all of them."""
    key = press.body.get("key")
    if not isinstance(key, str | None):
        raise BrokerError("key must be text, or left out to forget every workflow.", 400, "bad_input")
    try:
        count = need_meter.needs.forget(key)
    except OSError as error:
        raise BrokerError(f"Nothing was forgotten: {error}.", 500, "cannot_write") from None
    if not count:
        return outcomes.report("There was nothing to forget.", severity="info")
    what = "That workflow takes" if count == 1 else f"Those {count} workflows take"
    return outcomes.report(f"Forgotten. {what} the whole GPU once more.")


# The GPU


def _leave_the_gpu() -> Json:
    render = panel.render(None)
    _refuse_if(render_state.why_no_unloading(render), "busy")
    if render.running:
        return outcomes.already_freed()
    had_weights = bool(host.loaded_weights())
    deadline = time.monotonic() + TIDYING_S
    while not holder.give_back_if_idle():
        if holder.runs_prompt or time.monotonic() >= deadline:
            raise BrokerError(render_state.IN_USE, 409, "busy")
        time.sleep(0.05)
    staying_mib = holder.own_weights.staying_mib()
    return outcomes.freed(had_weights=had_weights, is_leaving=holder.holds_lease, staying_mib=staying_mib)


def free(_: Press) -> Json:
    """Scripts take a success here to mean that no prompt runs, so a paused one is refused too."""
    render = panel.render(None)
    if render.running and render.is_off_the_gpu:
        raise BrokerError(outcomes.already_freed()["message"], 409, "busy")
    return _leave_the_gpu()


def evict(press: Press) -> Json:
    """With `ask_first`, do nothing that cancels a restore, and return the question to ask."""
    question = outcomes.question_before_eviction(_brokers_status())
    if question and press.body.get("ask_first"):
        return {"question": question}
    return outcomes.evicted(pack_config.client().wait_for("/v1/evict", {"device": "all", "wait_s": EVICT_S}, None))


def unload_all(press: Press) -> Json:
    """The LLMs go first, or those that had stepped aside would start to load as soon as ComfyUI had left."""
    _refuse_if(render_state.why_no_unloading(panel.render(None)), "busy")
    try:
        eviction = evict(press)
    except BrokerError as error:
        eviction = outcomes.report("No LLM was unloaded.", str(error), severity="warn")
    return eviction if "question" in eviction else outcomes.together(_leave_the_gpu(), eviction)


def give_back(_: Press) -> Json:
    before = _brokers_status()
    freeing = _leave_the_gpu()
    pausing.let_llm_back()
    pack_config.client().call("POST", "/v1/restore")
    deadline = time.monotonic() + COMING_BACK_S
    after = _brokers_status()
    while outcomes.is_coming_back(after) and time.monotonic() < deadline:
        time.sleep(0.2)
        after = _brokers_status()
    return outcomes.given_back(before, after, freeing)


def pause(_: Press) -> Json:
    _refuse_if(render_state.why_no_pause(panel.render(None)), "no_render")
    pausing.by_hand = True
    holder.news.set()
    return outcomes.report(render_state.text(panel.render(None)))


def resume(_: Press) -> Json:
    if not panel.render(None).can_resume:
        raise BrokerError("You have not paused a render.", 409, "not_paused")
    pausing.resume_by_hand()
    return outcomes.report("The render goes on as soon as it has the GPU.")


def let_chats_in(_: Press) -> Json:
    _refuse_if(render_state.why_no_pause(panel.render(None)), "no_render")
    now = _brokers_status()
    render = panel.render(now)
    _refuse_if(render_state.why_chats_stay_out(render, now), "outranked")
    pausing.allow_for_this_prompt()
    return outcomes.chats_let_in(render, pausing.reason_to_go_on())


# Settings


def _keys(change: Json, prefix: str = "") -> list[str]:
    keys = []
    for key, value in change.items():
        keys += _keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
    return keys


def _save(change: Json) -> Json | None:
    """Return the broker's status after it. With no broker the pack saves its own, so that it can be turned off."""
    try:
        pack_config.client().call("PATCH", "/v1/settings", change, timeout_s=launcher.ANSWER_S)
    except Unreachable:
        if pack_config.broker_is_elsewhere() or "servers" in change:
            raise
        folder = pack_config.in_file().state_dir
        settings.write(folder, settings.merged(pack_config.saved(folder), change))
        launcher.autostart.ask()
        return None
    now = _brokers_status()
    if last_status.status:
        last_status.status = now
    return now


def change_settings(press: Press) -> Json:
    try:
        change = settings.checked(press.body)
    except settings.BadSetting as error:
        raise BrokerError(str(error), 400, "bad_input") from None
    now = _save(change)
    holder.take_new_settings()
    return outcomes.saved(_keys(change), panel.own_settings(now)["locked"], is_rendering=holder.runs_prompt)


def prefer(press: Press) -> Json:
    """Make one side the only grant, or with no name leave it to the schedule."""
    client = pack_config.client()
    name = press.body.get("name")
    sides = [CLIENT, *(server["name"] for server in _brokers_status()["servers"])]
    if name is not None and name not in sides:
        raise BrokerError(f"name must be one of {', '.join(sides)}.", 400, "bad_input")
    with _preferring:
        for granted in _brokers_status()["grants"]:
            client.revoke(granted)
        if name:
            client.grant(name)
        return outcomes.preferred(_brokers_status())


# A vision model


def download(press: Press) -> Json:
    model = vision_models.named(press.body.get("model"))
    if model is None:
        names = ", ".join(one.name for one in vision_models.MODELS)
        raise BrokerError(f"model must be one of {names}.", 400, "bad_input")
    server = vision_models.ollama_of(_brokers_status())
    if server is None:
        raise BrokerError("Ollama is not running. Start it, and press Download again.", 409, "no_ollama")
    panel.download.start(pack_config.client(), server["name"], model)
    return {"download": panel.download.state}


def cancel_download(_: Press) -> Json:
    panel.download.cancel()
    return {"download": panel.download.state}


# The broker


def start(_: Press) -> Json:
    try:
        launcher.ensure()
    except UserError:
        launcher.autostart.ask()
        raise
    return outcomes.report("The background program is running.")


def stop() -> Json:
    config = pack_config.config()
    may_start = launcher.may_start(config) and config.comfyui.protect == "all"
    return outcomes.stopped(ways_back(config), has_stopped=control.stop(), may_start=may_start)


def end() -> Json:
    return outcomes.ended(runs_again=control.end())


def install_login() -> Json:
    return outcomes.report(*control.install_login())


def remove_login() -> Json:
    is_running, for_chats = control.remove_login()
    return outcomes.login_removed(for_chats, is_running=is_running)


def _explain(error: Exception, press: Press) -> tuple[Json, int]:
    message = str(error)
    if isinstance(error, BrokerError) and error.code:
        code = error.code
        http_status = error.status or 503
    elif isinstance(error, UserError):
        code = "frozen" if isinstance(error, Silent) else "no_broker"
        http_status = 503
    else:
        with host.logging_errors("answer the VRAM tab"):
            raise error
        code = "fault"
        http_status = 500
        message = f"VRAM Broker had an error of its own: {error!r}. ComfyUI's log has the details."
    problem = {"error": {"code": code, "message": message}, "is_local": press.is_local}
    return panel.without_status(code, message) | problem, http_status


READS: dict[str, Action] = {"status": status, "doctor": doctor, "models": models, "needs": needs}
PRESSES: dict[str, Action] = {
    "free": free,
    "evict": evict,
    "unload-all": unload_all,
    "give-back": give_back,
    "pause": pause,
    "resume": resume,
    "let-chats-in": let_chats_in,
    "settings": change_settings,
    "prefer": prefer,
    "forget": forget,
    "download": download,
    "cancel-download": cancel_download,
    "start": start,
    "stop": only_here(stop),
    "end": only_here(end),
    "install-login": only_here(install_login),
    "remove-login": only_here(remove_login),
}


def install() -> None:
    """Add the routes, and start to pass the broker's events on to the panel."""
    routes = PromptServer.instance.routes
    for name, action in READS.items():
        routes.get(PREFIX + name)(handler(action, _explain))
    for name, action in PRESSES.items():
        routes.post(PREFIX + name)(handler(action, _explain))
    follower = Follower(panel.push_event, host.logging_errors)
    threading.Thread(target=follower.run, name="vram-broker-events", daemon=True).start()
