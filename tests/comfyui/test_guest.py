"""The pack breaks nothing: not by its own faults, not by its threads, and not for a server's or the broker's sake."""

import signal
import time

import pytest

from rig.running import failure, server_table, until
from support.calls import acquire, call, release, said, settled
from support.crowd import Gate, other, shown, slow_render
from support.graphs import changed, marked, outputs, screen, stock
from support.ollama import CHAT
from support.stage import NO_AUTOSTART
from support.switching_servers import KoboldCpp

NEWEST = "0.30.0"
# One for each hook, and those without which the GPU is not given back in the usual way.
SOME_FUNCTIONS = [
    "holder.Holder.prompt_started",
    "node_hooks._run_of",
    "holder.Holder.loading",
    "weight_hooks._count_move",
    "pausing.Pausing.before_model_call",
    "host.free_weights",
    "held_leases.HeldLeases.release_ended",
]


@pytest.fixture(autouse=True)
def chat_is_loaded(world):
    world.ollama.load(CHAT, keep_alive=-1)


def sabotage(comfy, **asked):
    return comfy.post("/other-packs/sabotage", asked).json()


@pytest.fixture
def victim(started, world):
    """The shared ComfyUI, which is mended afterwards. `comfy` would fail the test for the faults in its log."""
    comfy = started(NEWEST, 1)
    yield comfy
    sabotage(comfy, missing=None)
    outputs(comfy.run(other("Trace")))
    until(lambda: comfy.post("/vram-broker/free").ok, "ComfyUI is idle and holds no lease")
    sabotage(comfy, forget=True)


def picture(comfy, world):
    graph = changed(slow_render(0, steps=1), "5", text="a fox")
    return shown(comfy.run(graph | other("Look", "40", url=world.ollama.url, how="move", after=["9", 0])))


def picture_without_the_pack(comfy, world):
    assert sabotage(comfy, missing="execution:get_output_data")["patched"] == []
    made = picture(comfy, world)
    assert not world.ollama.unloads
    sabotage(comfy, missing=None, forget=True)
    outputs(comfy.run(other("Look", url=world.ollama.url, how="unload")))
    return made


def named_faults(comfy):
    return " ".join(str(fault) for fault in comfy.get("/vram-broker/status")["faults"])


@pytest.mark.parametrize("which", ["some", pytest.param("all", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_each_function_that_a_hook_calls_may_raise(victim, world, which):
    broker = world.serve(comfyui="linger_s = 0", need="auto" if which == "some" else None)
    expected, names = picture_without_the_pack(victim, world), SOME_FUNCTIONS
    if which == "all":
        picture(victim, world)  # what is worked out only once has been by now
        outputs(victim.run(other("Trace", how="on")))
        picture(victim, world)
        outputs(victim.run(other("Trace")))
        names = sabotage(victim)["called"]
        assert set(names) > set(SOME_FUNCTIONS)
    unnamed = []
    for name in names:
        sabotage(victim, **{"break": name, "forget": True})
        began = time.time()
        assert picture(victim, world) == expected, name
        settled(broker)
        assert CHAT in world.ollama.resident, name
        if any(job["error"] and job["queued_at"] > began for job in broker.get("/v1/jobs")["jobs"]):
            world.came_back_on_top.clear()  # the wait for room itself was broken, so it ran as without the pack
        assert not world.came_back_on_top, name
        sabotage(victim)
        if "broken on purpose" not in named_faults(victim):
            unnamed.append(name)
    assert unnamed == []


def test_fault_in_showing_a_wait_does_not_cost_the_render_its_room(victim, world):
    broker = world.serve(comfyui="linger_s = 0")
    other_program = acquire(broker, client="trainer")
    sabotage(victim, **{"break": "host.show", "forget": True})
    prompt_id = victim.queue(stock())
    until(lambda: "broken on purpose" in named_faults(victim), "the wait has been shown, in vain")
    sabotage(victim)
    release(broker, other_program)
    outputs(victim.result(prompt_id))
    settled(broker)
    assert [job["state"] for job in broker.get("/v1/jobs")["jobs"]] == ["completed"] * 2


@pytest.mark.slow
def test_each_patchs_target_may_be_missing(victim, world):
    broker = world.serve(comfyui="linger_s = 0")
    expected, is_needed = picture_without_the_pack(victim, world), sabotage(victim)["is_needed"]
    for target, needed in is_needed.items():
        patched = sabotage(victim, missing=target, forget=True)["patched"]
        assert set(patched) == (set() if needed else set(is_needed) - {target})
        assert f"{target.replace(':', '.').rpartition('.')[2]}_renamed" in named_faults(victim)
        swaps = len(world.ollama.unloads)
        assert picture(victim, world) == expected, target
        settled(broker)
        assert CHAT in world.ollama.resident and len(world.ollama.unloads) == swaps + (not needed)


def test_chat_right_after_free_leaves_the_worker_alive(crowded, world):
    world.serve(comfyui="linger_s = 9000")
    said(world.chat().result())
    gate = Gate(crowded)
    outputs(crowded.run(stock() | other("SlowToUnload", gate=gate.name, after=["9", 0])))
    # ComfyUI does not notice a /free that comes while it collects garbage, so this is sent until it does.
    until(lambda: crowded.post("/free", {"unload_models": True}) and gate.is_reached(), "ComfyUI unloads")
    chat = world.chat()
    gate.open_once_recalled()
    assert said(chat.result()) and outputs(crowded.run(stock()))


def test_models_that_a_node_has_dropped_are_not_kept_alive(crowded, world):
    world.serve()
    assert shown(crowded.run(other("Plot"))) == "0"


def test_route_that_loads_while_the_card_is_taken_does_not_freeze_the_web_server(crowded, world):
    broker = world.serve()
    acquire(broker, client="trainer")
    assert call("POST", f"{crowded.url}/other-packs/load", timeout=60).ok
    assert not broker.get("/v1/status")["queue"]


@pytest.mark.posix
def test_plain_workflow_runs_with_a_warning_while_the_broker_is_frozen(comfy, world):
    world.serve().process.send_signal(signal.SIGSTOP)
    try:
        with screen(comfy) as shows:
            outputs(comfy.result(comfy.queue(stock()), 90))
            until(lambda: shows("Rendering without protection"), "the warning")
    finally:
        world.broker.stop()


def test_plain_workflow_runs_beside_a_model_that_cannot_be_unloaded_and_acquire_gpu_does_not(comfy, world):
    kobold = world.enter_context(KoboldCpp(admin=False))
    servers = server_table("ollama", "ollama", world.ollama.url) + server_table("kobold", "koboldcpp", kobold.url)
    world.serve(config=f"{NO_AUTOSTART}{servers}")
    with screen(comfy) as shows:
        outputs(comfy.run(stock()))
        until(lambda: shows("pack_warning") and shows("--admin"), "the warning with its cure")
        assert not shows("without protection") and world.ollama.unloads == [CHAT]
    assert "--admin" in failure(comfy.run(marked()))
