"""Set up every part that `make test` uses, so that the progress shows and no test times out on a download."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import clients, parts, wine
from .browser import chromium, newest_frontend
from .running import Ollama

AT_ONCE = 4  # most parts wait for a download, or for another part


def _ollamas() -> None:
    """The first start fills the store, which tests that run side by side share."""
    for version in parts.OLLAMA_VERSIONS:
        with tempfile.TemporaryDirectory() as scratch, Ollama(Path(scratch), version):
            pass


def _from_debian() -> None:
    chromium()
    clients.nginx_binary()
    wine.new_prefix()


def main() -> None:
    longest_first: list[Callable[[], object]] = [
        partial(parts.gguf, "vision"),
        _from_debian,
        wine.python_for_tests,
        *(partial(parts.comfyui, version) for version in parts.COMFYUI_ARCHIVES),
        parts.comfy_cli,
        parts.oldest_python,
        parts.llama_server,
        parts.kustomize,
        clients.node_modules,
        newest_frontend,
        parts.checkpoint,
        *(partial(parts.gguf, kind) for kind in parts.MODELS),
        _ollamas,
    ]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda set_up: set_up(), longest_first))


if __name__ == "__main__":
    try:
        main()
    except parts.RigError as error:
        sys.exit(str(error))
