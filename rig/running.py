"""Start the real parts on loopback ports of their own, and end them by process id."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import requests

from . import parts

T = TypeVar("T")
P = TypeVar("P", bound="Program")
CHAT, VISION, EMBED = "chat:latest", "looker:latest", "embed:latest"
TEMPLATE_CHECKPOINT = "v1-5-pruned-emaonly-fp16.safetensors"
CHAT_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
VISION_TEMPLATE = "<|im_start|>{{ range .Messages }}User: {{ .Content }}<end_of_utterance>\n{{ end }}Assistant:"
# Ollama's threads spin while they wait for each other, so on busy cores two of them take seconds for a token.
ONE_THREAD = "PARAMETER num_thread 1"
PORTS = range(12000, 32000, 1000)  # above the servers' usual ones, and below those that the system hands out

http = requests.Session()
http.trust_env = False


def _take(port: int) -> socket.socket | None:
    taken = socket.socket()
    try:
        taken.bind(("127.0.0.1", port))
        taken.listen()
    except OSError:
        taken.close()
        return None
    return taken


@functools.cache
def _own_ports() -> tuple[socket.socket, Iterator[int]]:
    """Reserve a range for this process, by holding its first port. Several runs can then share the machine."""
    for first in PORTS:
        if held := _take(first):
            atexit.register(held.close)
            # A broker gives its servers the ports from a hundred above its own.
            return held, itertools.cycle(port for port in range(first + 1, first + PORTS.step) if port % 200 < 90)
    raise parts.RigError(f"All {len(PORTS)} ranges of ports are in use. End some of the other runs.")


def free_port() -> int:
    for port in itertools.islice(_own_ports()[1], PORTS.step):
        if probe := _take(port):
            probe.close()
            return port
    raise parts.RigError("No port is free.")


def until(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """Return the condition's first true result. A long wait asks less often, to leave the cores to the work."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise parts.RigError(f"Not within {seconds:g} s: {what}")
        time.sleep(0.02 if waited < 1.5 else 0.1)
    return result


def clean_env() -> dict[str, str]:
    """Return the environment less all that could point a child at the user's own servers."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("VRAM_BROKER", "OLLAMA", "LLAMA_"))}


def end_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Program:
    """A server process with a log, which can be killed and started again on the same port."""

    health = "/"

    def __init__(self, folder: Path, port: int | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / f"{type(self).__name__.lower()}.log"
        self.command: Sequence[str | Path] = ()
        self.env = clean_env()
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self: P) -> P:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def answers(self) -> bool:
        try:
            return http.get(self.url + self.health, timeout=2).ok
        except requests.RequestException:
            return False

    def spawn(self) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self.command, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def start(self) -> None:
        process = self.process = self.spawn()
        until(lambda: process.poll() is not None or self.answers(), f"{self.command[0]} answers", 180)
        if process.poll() is not None:
            raise parts.RigError(f"{self.command[0]} ended at its start:\n{self.logged()[-3000:]}")

    def logged(self) -> str:
        return self.log.read_text("utf-8", "replace")

    def stop(self) -> None:
        if self.process and self.process.poll() is None:
            end_tree(self.process.pid)
            self.process.wait()

    def get(self, path: str) -> Any:
        reply = http.get(self.url + path, timeout=30)
        reply.raise_for_status()
        return reply.json()

    def post(self, path: str, body: Mapping[str, Any] | None = None, **more: Any) -> requests.Response:
        return http.post(self.url + path, json=body or {}, timeout=300, **more)


class Ollama(Program):
    """Ollama with a chat, a vision and an embedding model."""

    def __init__(self, folder: Path, version: str = "0.24.0") -> None:
        super().__init__(folder)
        self.binary = parts.ollama(version)
        self.command = (self.binary, "serve")
        self.env |= {
            "HOME": str(folder),
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": str(parts.CACHE / f"ollama-{version}-models"),
            "OLLAMA_NO_CLOUD": "1",
        }

    def start(self) -> None:
        vision = parts.gguf("vision")
        modelfiles = {
            CHAT: f'FROM {parts.gguf("chat")}/model.gguf\nTEMPLATE """{CHAT_TEMPLATE}"""',
            VISION: f'FROM {vision}/model.gguf\nFROM {vision}/mmproj.gguf\nTEMPLATE """{VISION_TEMPLATE}"""\n'
            "PARAMETER stop <end_of_utterance>",
            EMBED: f"FROM {parts.gguf('embed')}/model.gguf",
        }
        super().start()
        for name in modelfiles.keys() - {model["name"] for model in self.get("/api/tags")["models"]}:
            self.create(name, modelfiles[name])

    def create(self, name: str, modelfile: str) -> None:
        (self.folder / "Modelfile").write_text(f"{modelfile}\n{ONE_THREAD}")
        command = (str(self.binary), "create", name)
        subprocess.run(command, env=self.env, cwd=self.folder, check=True, capture_output=True)

    def resident(self) -> dict[str, Any]:
        # The list can fail with a 500 while a model is being unloaded.
        reply = until(lambda: http.get(f"{self.url}/api/ps", timeout=30), "Ollama lists its models", 5)
        return {model["name"]: model for model in reply.json()["models"]}

    def load(self, model: str, **fields: Any) -> None:
        self.post("/api/embed" if model == EMBED else "/api/generate", {"model": model, **fields}).raise_for_status()

    def unload_all(self) -> None:
        for model in self.resident():
            self.post("/api/generate", {"model": model, "keep_alive": 0})
        until(lambda: not self.resident(), "Ollama is empty")


class LlamaServer(Program):
    """llama-server with the given arguments."""

    health = "/health"

    def __init__(self, folder: Path, *arguments: str | Path) -> None:
        super().__init__(folder)
        self.command = (parts.llama_server(), "--host", "127.0.0.1", "--port", str(self.port), *arguments)
        self.env |= {"LLAMA_CACHE": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "cache")}


class LlamaRouter(LlamaServer):
    """A router with a vision preset of the kind people write for Qwen3.5, and a text model that saves slots."""

    def __init__(self, folder: Path, *arguments: str, preset: str = "") -> None:
        super().__init__(folder, "--models-preset", folder / "presets.ini", *arguments)
        (folder / "slots").mkdir(exist_ok=True)
        vision = parts.gguf("vision")
        (folder / "presets.ini").write_text(
            preset
            or f"[qwen3.5]\nmodel = {vision}/model.gguf\nmmproj = {vision}/mmproj.gguf\nalias = vision,qwen 3.5\n"
            'ctx-size = 16384\nchat-template-kwargs = {"enable_thinking": true}\n\n'
            f"[chat]\nmodel = {parts.gguf('chat')}/model.gguf\nctx-size = 4096\nslot-save-path = {folder}/slots\n"
        )

    def states(self) -> dict[str, str]:
        return {model["id"]: model["status"]["value"] for model in self.get("/models")["data"]}

    def resident(self) -> set[str]:
        return {name for name, state in self.states().items() if state != "unloaded"}

    def load(self, model: str) -> None:
        self.post("/models/load", {"model": model})
        until(lambda: self.states()[model] == "loaded", f"{model} is loaded")

    def unload_all(self) -> None:
        for model in self.resident():
            self.post("/models/unload", {"model": model})
        until(lambda: not self.resident(), "the router is empty")


def server_table(name: str, kind: str, url: str, more: str = "") -> str:
    return f'[servers."{name}"]\nkind = "{kind}"\nurl = "{url}"\n{more}\n'


class Broker(Program):
    """The broker of this checkout, with a config and a state folder of its own."""

    health = "/healthz"

    def __init__(self, folder: Path, config: str) -> None:
        super().__init__(folder)
        self.config = folder / "config.toml"
        self.state = folder / "state"
        self.configure(config)
        self.command = (sys.executable, parts.ROOT / "gpu_broker" / "launch.py", "serve")
        self.env["VRAM_BROKER_CONFIG"] = str(self.config)

    def configure(self, config: str) -> None:
        self.config.write_text(f"listen = '127.0.0.1:{self.port}'\nstate_dir = '{self.state}'\n{config}", "utf-8")


class ComfyUI(Program):
    """ComfyUI with the pack linked into a base folder of its own."""

    health = "/system_stats"

    def __init__(
        self,
        folder: Path,
        config: Path,
        *,
        version: str = "0.30.0",
        pack: Path = parts.ROOT,
        checkpoint: Path | None = None,
        python: Path | None = None,
        cpu: bool = True,
    ) -> None:
        super().__init__(folder)
        checkpoint = checkpoint or parts.checkpoint()
        self.checkpoint = TEMPLATE_CHECKPOINT if checkpoint.name == "noise.safetensors" else checkpoint.name
        name = "vram-broker" if pack == parts.ROOT else pack.name
        for link, target in {f"custom_nodes/{name}": pack, f"models/checkpoints/{self.checkpoint}": checkpoint}.items():
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(target)
        shutil.copytree(parts.PICTURES, folder / "input")
        shutil.copy(parts.PICTURES / "cat.jpg", folder / "input" / "example.png")  # the name that the templates use
        self.command = (
            *(python or parts.comfyui_python(), parts.comfyui(version) / "main.py", "--disable-api-nodes"),
            *("--listen", "127.0.0.1", "--port", str(self.port), "--base-directory", folder),
            *("--database-url", "sqlite:///:memory:", *(["--cpu"] if cpu else [])),
        )
        self.env["VRAM_BROKER_CONFIG"] = str(config)

    def queue(self, prompt: Mapping[str, Any]) -> str:
        reply = self.post("/prompt", {"prompt": prompt})
        if not reply.ok:
            raise parts.RigError(f"ComfyUI refused the prompt: {reply.text}")
        return str(reply.json()["prompt_id"])

    def result(self, prompt_id: str, seconds: float = 300) -> Any:
        return until(lambda: self.get(f"/history/{prompt_id}").get(prompt_id), "the prompt ends", seconds)

    def run(self, prompt: Mapping[str, Any]) -> Any:
        return self.result(self.queue(prompt))


def failure(result: Mapping[str, Any]) -> str:
    """Return the error of a prompt's history entry, "interrupted" after a Cancel, or "" after a success."""
    for kind, details in result["status"]["messages"]:
        if kind == "execution_error":
            return str(details["exception_message"]).strip()
        if kind == "execution_interrupted":
            return "interrupted"
    return ""
