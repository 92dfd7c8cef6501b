"""One adapter for each kind of server."""

from __future__ import annotations

import aiohttp

from ..config import ServerConfig
from .base import Adapter
from .command import Command
from .llama_cpp import LlamaCpp
from .llama_swap import LlamaSwap
from .lm_studio import LMStudio
from .ollama import Ollama

ADAPTERS: dict[str, type[Adapter]] = {
    adapter.kind: adapter for adapter in (LlamaSwap, Ollama, LMStudio, LlamaCpp, Command)
}


def make_adapter(name: str, config: ServerConfig, http: aiohttp.ClientSession, config_path: str) -> Adapter:
    return ADAPTERS[config.kind](name, config, http, config_path)
