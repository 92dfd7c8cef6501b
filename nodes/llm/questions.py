"""A question about pictures, an idea or both, and its wording on each try.

A style's question has two forms: in plain words, and as a JSON schema that the server holds the model to. Where one
gets no caption, the other often does, so tries alternate. A user's own question is sent as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..styles import RAW, Layout, Style, style_named
from ..writing import kept, length
from .settings import Settings

Schema = dict[str, Any]

SEED_STEP = 1_000_003  # so that a second try is not the next seed's first
RETRY_TEMPERATURE = 0.4  # at 0, a new seed would change nothing
NEGATIVE_WORDS = 30
SHORT_IDEA = 30  # in words. A longer one may be a finished prompt
IN_ORDER = "These {} pictures are in order, and may be frames of one video. Give one answer for them all."
FIELD_LENGTHS = {
    Layout.PHRASES: "a short phrase",
    Layout.SENTENCES: "one sentence",
    Layout.TAGS: "a few tags with commas between them",
    Layout.BOORU: "a few Danbooru tags with commas between them",
}
IDEA_LABEL = "The idea: "
EXPAND = "Expand the idea below into a prompt for a picture generator."
KEEP_ALL = "Keep all that the idea says, and add concrete visual detail that suits it."
AS_REFERENCE = "Take from what you are shown whatever the idea leaves open. Where they differ, follow the idea."
KEEP_LETTERING = "Copy the words in quotation marks exactly, with their marks."
FLAWS = "a few flaws and unwanted things, separated by commas"


@dataclass(frozen=True)
class Try:
    """What is sent for one try."""

    settings: Settings
    text: str
    pictures: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None
    instruction: str = ""  # our own part of the text, which a weak model may hand back
    is_raw: bool = False  # the model is to answer as it likes


def schema_of(most_words: Mapping[str, int]) -> Schema:
    """Return the schema of an object with these fields, each of which is text. 0 is no limit."""
    properties = {name: length.text_schema(words) for name, words in most_words.items()}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Question:
    settings: Settings
    pictures: tuple[str, ...] = ()  # as data URLs
    idea: str = ""

    @cached_property
    def style(self) -> Style:
        return style_named(self.settings.style)

    @cached_property
    def _words(self) -> str:
        return kept.without_tokens(self.idea)

    @property
    def is_users_own(self) -> bool:
        return bool(self.settings.prompt.strip() or (self.idea and self.style.name == RAW))

    @cached_property
    def most_words(self) -> int:
        """Return the limit, or 0. A style's own is for its own question, and makes no idea shorter than it was."""
        if self.settings.length or self.is_users_own or not self.style.length:
            return self.settings.length
        return max(self.style.length, length.words_in(self.idea))

    def is_only_repeated_by(self, text: str) -> bool:
        """Whether a short idea has come back with no new word, as it often does from a small model held to JSON."""
        room = min(SHORT_IDEA, self.most_words or SHORT_IDEA)
        if self.is_users_own or self.style.task or not 0 < length.words_in(self._words) < room:
            return False
        return set(re.findall(r"\w+", text.lower())) <= set(re.findall(r"\w+", self._words.lower()))

    @property
    def _is_steered(self) -> bool:
        return bool((self.settings.hint + self.settings.system + self.settings.subject).strip())

    def _is_json(self, number: int) -> bool:
        """A schema leaves no room to think, and little to follow a hint. A length needs one all the same."""
        if self.is_users_own or self.style.layout is Layout.UNTOUCHED or self.settings.thinking:
            return False
        if not (self._words or self.style.fields or self.most_words):
            return False
        suits = bool(self._words or self.style.fields_first) and not self._is_steered
        return (suits or bool(self.most_words)) == (number % 2 == 0)

    def numbered_try(self, number: int) -> Try:
        """Return the try of that number, counting from 0."""
        settings = self.settings
        if number:
            temperature = max(settings.temperature, RETRY_TEMPERATURE)
            settings = replace(settings, seed=settings.seed + number * SEED_STEP, temperature=temperature)
        return replace(self.worded(as_json=self._is_json(number)), settings=settings)

    def worded(self, *, as_json: bool) -> Try:
        settings = self.settings
        if self.is_users_own:
            instruction = ""
            schema = None
            own = [settings.prompt.strip() or self.idea, self._with_length("")]
        elif self._words:
            instruction, schema = self._about_an_idea(as_json)
            own = [IDEA_LABEL + self._words]
        else:
            instruction, schema = self._about_pictures(as_json)
            own = []
        if subject := settings.subject.strip():
            instruction = instruction.replace("no names", "no other names")
            own.append(f"The main subject is called {subject}. Use that name for it.")
        text = "\n\n".join(filter(None, (instruction, *own, settings.hint.strip())))
        return Try(settings, text, self.pictures, schema, instruction, self.style.layout is Layout.UNTOUCHED)

    def _with_length(self, text: str) -> str:
        limit = f"at most {self.most_words} words" if self.most_words else ""
        if "{length}" in text:
            usual = self.style.usual_length if self.most_words == self.style.length else ""
            return text.replace("{length}", usual or limit or "a few sentences")
        return _sentences(text, limit and f"Use {limit}.")

    def _about_pictures(self, as_json: bool) -> tuple[str, Schema | None]:
        style = self.style
        opening = IN_ORDER.format(len(self.pictures)) if len(self.pictures) > 1 else ""
        question = _sentences(opening, self._with_length(style.question or f"Describe this picture as {style.brief}."))
        if not as_json:
            return question, None
        words_suit_better = self._is_steered or not style.fields_first
        if not style.fields or (self.most_words and words_suit_better):
            return f'{question} Reply as JSON, with the text in "caption".', schema_of({"caption": self.most_words})
        share = length.share(self.most_words, len(style.fields))
        each = FIELD_LENGTHS[style.layout] + (f" of at most {share} words" if share else "")
        fields = "; ".join(f"{name}: {meaning}" for name, meaning in style.fields.items())
        question = _sentences(opening, f"Describe this picture as JSON, with {each} for each of {fields}.")
        return question, schema_of(dict.fromkeys(style.fields, share))

    def _task(self) -> str:
        style = self.style
        count = len(self.pictures)
        shown = f"You are shown {count} pictures, called picture 1 to picture {count}." if count > 1 else ""
        if style.brief:
            form = f"Write it in English, as {style.brief.rstrip('.')}."
        else:
            form = f"Imagine the picture that the idea describes, and do this for it: {style.question}"
        if style.task:
            task = _sentences(shown, style.task, form)
        else:
            task = _sentences(shown, EXPAND, form, KEEP_ALL, AS_REFERENCE if count else "")
        return _sentences(self._with_length(task), KEEP_LETTERING if kept.lettering(self.idea) else "")

    def _about_an_idea(self, as_json: bool) -> tuple[str, Schema | None]:
        fields = {"prompt": self.most_words}
        reply = 'Reply as JSON, with the text in "prompt"' if as_json else "Reply with the prompt alone"
        if self.style.negative:
            fields["negative"] = NEGATIVE_WORDS if self.most_words else 0
            in_words = f', then a line that starts "Negative prompt:" with {FLAWS}'
            reply += f', and in "negative" {FLAWS}' if as_json else in_words
        return f"{self._task()} {reply}.", schema_of(fields) if as_json else None
