"""The pack as Manager installs it, the broker as pip installs it, and the broker that the pack starts."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
import tomli
from aiohttp import web

from gpu_broker import __version__
from rig import parts
from rig.card.books import Books
from rig.card.cards import BIG
from rig.running import Broker, ComfyUI, clean_env, end_tree, failure, server_table, until
from rig.standin import StandIn
from support.calls import background, call, settled
from support.crowd import with_short_clip
from support.graphs import SAMPLER, changed, marked, node, outputs, seeds, workflow
from support.ollama import CHAT
from support.started import end_started, pid_of, status_of
from support.world import World

PIP = (sys.executable, "-m", "pip")
ENSURE = """
import importlib, importlib.util, sys
spec = importlib.util.spec_from_file_location("pack", sys.argv[1] + "/__init__.py")
sys.modules["pack"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pack"])
print(importlib.import_module("pack.server_ext.broker.launcher").ensure().status()["pid"])
"""
REPLACE = f"""{ENSURE}
launcher = sys.modules["pack.server_ext.broker.launcher"]
client = launcher.ensure()
assert launcher.is_outdated(client.status())
launcher.replace(client, client.status())
"""


def run(*command, **options):
    return subprocess.run(command, **{"check": True, "capture_output": True, "text": True} | options)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=parts.ROOT
    ).stdout.splitlines():
        if (parts.ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(parts.ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "all")):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def pack(clone, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "DO_NOT_TRACK": "1", "COMFY_NO_TELEMETRY": "1"}
    run(parts.comfy_cli(), "--skip-prompt", "--no-enable-telemetry", "node", "pack", cwd=clone, env=env)
    with zipfile.ZipFile(clone / "node.zip") as archive:
        archive.extractall(home / "Some other-name.v2")
    return home / "Some other-name.v2"


@pytest.fixture
def world(tmp_path):
    """A config that leaves starting the broker to the pack."""
    with World(tmp_path) as made:
        made.ollama.load(CHAT, keep_alive=-1)
        made.broker.configure(server_table("ollama", "ollama", made.ollama.url))
        made.callback(end_started, made.broker)
        yield made


def on_the_card(world, name, **how):
    return Books(world.cards, [BIG]).seat(with_short_clip(ComfyUI(world.folder / name, world.broker.config, **how)))


def test_archive_has_what_users_need_and_no_tests(pack):
    names = {path.name for path in pack.iterdir()}
    assert names >= {"__init__.py", "requirements.txt", "LICENSE", "web", "workflows"} and not names & {"tests", "rig"}
    project = tomli.loads((pack / "pyproject.toml").read_text())["project"]
    assert project["version"] == __version__
    assert (pack / "requirements.txt").read_text().replace('"', "'").splitlines() == project["dependencies"]


@pytest.mark.parametrize("version", ["0.30.0", pytest.param("0.16.3", marks=pytest.mark.slow)])
def test_unpacked_archive_starts_a_broker_that_restores_after_comfyui_is_killed(pack, world, version):
    with on_the_card(world, "comfyui", version=version, pack=pack) as comfy:
        outputs(comfy.run(workflow("picture_to_new_picture") | {"20": node("FreeVRAM", value=["9", 0])}))
        settled(world.broker)
        assert world.ollama.unloads.count(CHAT) == 1 and comfy.get("/vram-broker/status")["autostarted"]
        comfy.queue(changed(marked(), SAMPLER, steps=10_000))
        until(lambda: world.broker.get("/v1/status")["leases"], "the lease")
    until(lambda: CHAT in world.ollama.resident, "the restore")


@pytest.mark.slow
def test_two_comfyuis_share_one_broker_and_one_card_and_keep_it_alive(world):
    comfys = [on_the_card(world, name) for name in ("first", "second")]
    for starting in [background(world.enter_context, comfy) for comfy in comfys]:
        starting.result()
    prompts = []
    for comfy in comfys * 2:
        graph = workflow("picture_to_new_picture") | {
            "20": node("LlamaCppVisionCaption", image=["9", 0], seed=next(seeds))
        }
        prompts.append((comfy, comfy.queue(graph | {"21": node("PreviewAny", source=["20", 0])})))
    assert [failure(comfy.result(prompt_id)) for comfy, prompt_id in prompts] == [""] * 4
    settled(world.broker)
    assert CHAT in world.ollama.resident

    end_tree(killed := pid_of(world.broker))
    until(lambda: pid_of(world.broker) not in (None, killed), "a broker that crashed is started again")
    comfys.pop().stop()
    world.broker.configure(server_table("renamed", "ollama", world.ollama.url))
    until(lambda: "renamed" in call("GET", f"{comfys[0].url}/vram-broker/status").text, "the new config is used")


def test_autostart_under_a_portable_python_3_10_from_two_processes_at_once(pack, world):
    """A ._pth file makes Python ignore the working folder and PYTHONPATH, as the portable Windows build does."""
    prefix, python = parts.oldest_python().parent.parent, world.folder / "python"
    shutil.copy(parts.oldest_python(), python)
    library = prefix / "lib" / "python3.10"
    python.with_suffix("._pth").write_text(f"{library}\n{library}/lib-dynload\n{library}/site-packages\n")
    env = world.broker.env | {"LD_LIBRARY_PATH": f"{world.folder}:{prefix}/lib", "PYTHONHOME": str(prefix)}
    starts = [background(run, python, "-c", ENSURE, pack, env=env, cwd="/") for _ in range(2)]
    assert {int(start.result().stdout) for start in starts} == {pid_of(world.broker)}
    lease = world.broker.post("/v1/leases", {"client": "test", "ttl_s": 0.5}).json()
    assert lease["evicted"] and world.chat().result().ok and world.ollama.resident[CHAT]["pinned"]


def test_port_taken_by_something_else_is_named(pack, world):
    async def other(_):
        return web.Response(text="hello")

    world.broker.config.write_text(
        f"listen = {world.enter_context(StandIn(other)).port}\nstate_dir = 'state'\n[servers]"
    )
    assert "has that port" in run(sys.executable, "-c", ENSURE, pack, env=world.broker.env, check=False).stderr


@pytest.fixture(scope="module")
def status(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker"), "[servers]") as broker:
        return broker.get("/v1/status")


@pytest.mark.parametrize(
    ("changes", "code", "replaced"),
    [
        ({}, {}, False),
        ({"version": "0.0.9"}, {}, True),
        ({"version": "0.0.9", "leases": [{"idle": False}]}, {}, False),
        ({"version": "0.0.9", "leases": [{"idle": True}]}, {}, True),
        ({"version": "0.10.0"}, {"folder": "/", "digest": "other"}, False),
        ({}, {"digest": "other"}, True),
        ({"autostarted": False}, {"digest": "other"}, False),
        ({"autostarted": False, "at_login": True}, {"digest": "other"}, True),
        ({}, {"folder": "/", "digest": "other", "changed_at": 0}, True),
        ({}, {"folder": "/", "digest": "other", "changed_at": 1e12}, False),
        ({}, {"folder": "/deleted/pack"}, True),
    ],
)
def test_pack_replaces_a_broker_with_older_code_at_a_quiet_moment(status, monkeypatch, changes, code, replaced):
    from vram_broker_pack.server_ext.broker.launcher import is_outdated

    monkeypatch.setenv("VRAM_BROKER_CONFIG", status["config"])
    assert is_outdated(status | {"autostarted": True, "code": status["code"] | code} | changes) is replaced


@pytest.mark.parametrize("in_place", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_pack_changed_under_the_same_version_replaces_the_broker(pack, world, in_place):
    old = shutil.copytree(pack, world.folder / "old")
    run(sys.executable, "-c", ENSURE, old, env=world.broker.env)
    before, new = (
        world.broker.get("/v1/status")["code"],
        old if in_place else shutil.copytree(old, world.folder / "new"),
    )
    with (new / "gpu_broker" / "config" / "units.py").open("a") as file:
        file.write("\n")
    run(sys.executable, "-c", REPLACE, new, env=world.broker.env)
    until(lambda: status_of(world.broker).get("code", before) != before, "the new code runs")
    assert world.chat().result().ok


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, clone)
    return next(folder.glob("*.whl"))


def test_wheel_has_the_whole_broker_and_its_command(clone, wheel):
    sources = {path.relative_to(clone).as_posix() for path in (clone / "gpu_broker").rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.endswith(".py")} == sources
        assert b"vram-broker = gpu_broker.cli:main" in archive.read(
            f"vram_broker-{__version__}.dist-info/entry_points.txt"
        )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install_gives_a_working_command(clone, wheel, world, source):
    target = wheel if source == "wheel" else f"git+file://{clone}"
    run(sys.executable, "-m", "venv", "--without-pip", world.folder / "venv")
    run(*PIP, "--python", world.folder / "venv", "install", "--no-compile", target, env=clean_env())
    world.broker.command = (world.folder / "venv" / "bin" / "vram-broker", "serve")
    world.broker.start()
    evicted = run(world.broker.command[0], "evict", "--json", env=world.broker.env, cwd="/").stdout
    assert json.loads(evicted)["evicted"] == [{"server": "ollama", "model": CHAT}]
