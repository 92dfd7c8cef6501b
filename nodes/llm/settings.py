"""The widgets that the LLM nodes share, with their defaults."""

from __future__ import annotations

from dataclasses import dataclass

from ..styles import SD_PROMPT

AUTO = "auto"
EACH = "each"
TOGETHER = "together"


@dataclass(frozen=True)
class Settings:
    prompt: str = ""
    server: str = AUTO
    model: str = AUTO
    style: str = SD_PROMPT
    temperature: float = 0.6
    top_p: float = 0.95
    top_k: int = 20
    max_tokens: int = 512
    seed: int = 0
    thinking: bool = False
    max_side: int = 1024
    timeout_s: float = 300
    hint: str = ""
    system: str = ""
    pictures: str = EACH
    escape: bool = True
    length: int = 0  # the most words. 0 leaves it to the style
    prefix: str = ""
    subject: str = ""  # the name to call the main subject by
