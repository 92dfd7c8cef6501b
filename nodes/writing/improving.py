"""Expanding or translating the text of any text box, outside any workflow.

It is a chat like any other: it has no lease, waits in the broker's queue, and knows nothing of ComfyUI's Cancel.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ...gpu_broker.client import Json
from ..answers.brackets import BRACKET
from ..llm.choosing import Choice
from ..llm.errors import LLMError
from ..llm.protocols import SEEDS, Answer
from ..llm.questions import Question, Try, schema_of
from ..llm.settings import AUTO, Settings
from ..llm.tasks import for_the_sampler
from ..llm.tries import try_twice
from ..styles import SD_PROMPT, STYLES, Style, style_named
from . import kept

EXPAND = "expand"
TRANSLATE = "translate"
MOST_CHARS = 8000
JOB_PREFIX = "improve-"
TRANSLATING = (
    "Translate the text below into English. It is a prompt for a picture generator, so do not answer it, and add or "
    "leave out nothing. Keep its line breaks, commas, brackets and numbers. Do not translate words in quotation marks."
)
THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.S | re.I)
FIRST_VALUE = re.compile(r'\{[^:]*:\s*"((?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)')


@dataclass(frozen=True)
class Expansion(Question):
    @cached_property
    def style(self) -> Style:
        return replace(style_named(self.settings.style), negative="")  # a text box has no place for one


@dataclass(frozen=True)
class Translation(Question):
    @cached_property
    def style(self) -> Style:
        return STYLES["natural language"]

    def is_only_repeated_by(self, text: str) -> bool:
        return False  # it was in English already

    def worded(self, *, as_json: bool) -> Try:
        reply = 'Reply as JSON, with the translation in "english".' if as_json else "Reply with the translation alone."
        instruction = f"{TRANSLATING} {reply}"
        schema = schema_of({"english": 0}) if as_json else None
        return Try(self.settings, f"{instruction}\n\n{self.idea}", (), schema, instruction, is_raw=True)


def question_in(body: Json) -> Question:
    """Return the question that a request asks. Only a model's name can be given, and never where to find it."""
    text = body.get("text")
    action = body.get("action", EXPAND)
    style = body.get("style") or SD_PROMPT
    model = body.get("model") or AUTO
    if not (isinstance(text, str) and isinstance(style, str) and isinstance(model, str)):
        raise LLMError("text, style and model must be text.")
    if action not in (EXPAND, TRANSLATE):
        raise LLMError(f"action must be {EXPAND} or {TRANSLATE}.")
    if len(text) > MOST_CHARS:
        raise LLMError(f"This text is too long to improve: it has {len(text):,} characters, of at most {MOST_CHARS:,}.")
    idea = text.strip("\ufeff").strip()
    if not kept.without_tokens(idea):
        raise LLMError("There is nothing to improve yet. Type a few words first.")
    settings = Settings(
        model=model,
        seed=secrets.randbelow(SEEDS),  # asking again gives another
        max_tokens=Settings.max_tokens + len(idea),
        escape=not BRACKET.search(idea),  # the user's own brackets are meant as weights
    )
    if action == TRANSLATE:
        return Translation(replace(settings, temperature=0.2), idea=idea)
    return Expansion(replace(settings, style=style_named(style).name), idea=idea)


def so_far(answer: Answer) -> str:
    """Return what can be shown of an answer that is still coming: no reasoning, and none of the JSON around it."""
    text = THOUGHT.sub("", answer.content).lstrip()
    if not text.startswith(("{", "`", "<")):
        return text
    value = FIRST_VALUE.search(text)
    return str(json.loads(f'"{value[1]}"', strict=False)) if value else ""


def _translated(answer: Answer, cleaned: str, original: str) -> str:
    """Prefer the text as the model gave it, since cleaning would put its lines and tags into sentences."""
    text = cleaned
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        text = json.loads(THOUGHT.sub("", answer.content))["english"].strip() or cleaned
    return kept.with_tokens(kept.with_trigger_words(kept.with_lettering(text, original), original), original)


def improved(question: Question, choice: Choice, send: Callable[[Try], Answer]) -> str:
    """Return the text that is to replace the user's, or raise. Half a translation would lose their words."""
    answers: list[Answer] = []

    def send_and_keep(sent: Try) -> Answer:
        answers.append(send(sent))
        return answers[-1]

    caption = try_twice(question, choice, send_and_keep)
    if not isinstance(question, Translation):
        return for_the_sampler(caption, question).text
    if caption.truncated:
        raise LLMError(f"{choice} did not finish the translation, so your text is unchanged. Try again.")
    return _translated(answers[-1], caption.text, question.idea)
