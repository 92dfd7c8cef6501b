"""Turning a model's whole answer into a caption.

Wrapping is removed, and content never: reasoning, control tokens, markup, labels, a lead-in at the very start, an offer
at the very end, invented turns and loops. A sentence in the middle is never dropped. When in doubt, it is kept.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field

from ..llm.errors import NonAnswer
from ..styles import Layout, Style
from . import chatter, json_fields, layouts, loops, sections
from .non_answers import NOTHING_SEEN, REFUSAL, is_coordinates, is_echo, is_junk, kind_of_opening, only_talks
from .reasoning import split_bare, split_marked, thinks_aloud
from .text import COMMAS, WORD, phrases, sentences, unwrapped
from .wordings import KNOWN

__all__ = ["NOTHING_SEEN", "ONLY_REASONING", "Cleaned", "clean"]

ONLY_REASONING = "only reasoning"
ONLY_CHAT = "only chat"
EMPTY = "an empty answer"
JUNK = "junk"
COORDINATES = "coordinates"
ECHO = "the question back"
LETTERING_ON_LINES = re.compile(r'\b(?:reads|says|reading) "[^"]{1,200}"')
LINE_WRAP = re.compile(r"(?<=[a-z,])\n(?=[a-z][^:\n]*$)", re.M)


@dataclass(frozen=True)
class Cleaned:
    text: str
    negative: str
    reasoning: str
    removed: tuple[str, ...] = ()  # each piece once, and no markup


@dataclass
class _Cleaning:
    style: Style
    instruction: str
    given: str
    removed: list[str] = field(default_factory=list)

    def check_opening(self, text: str) -> None:
        kind = kind_of_opening(text)
        if kind and not kind_of_opening(self.given):
            raise NonAnswer(kind)

    def whole(self, text: str) -> str:
        kept = layouts.last_whole_phrase(text)
        self.removed.append(text[len(kept) :])
        return kept

    def described(self, text: str, negative: list[str], *, is_first: bool) -> list[str]:
        """Return the lines that describe, and add those of a negative prompt to `negative`."""
        text = LETTERING_ON_LINES.sub(lambda quote: quote[0].replace("\n", " "), text)
        text = LINE_WRAP.sub(" ", text) if self.style.layout is Layout.SENTENCES else text
        text = loops.within_phrases(chatter.without_control(text, self.removed), self.removed)
        lines, unwanted = sections.split(unwrapped(text), self.removed)
        negative += unwanted
        text = chatter.without_offer("\n".join(lines), self.removed, self.given)
        if unwrapped(text) != text:
            text = chatter.without_lead_in(unwrapped(text), self.removed)
        if is_first:
            self.check_opening(text or "\n".join(lines))
        echo = "".join(itertools.takewhile(lambda sentence: is_echo(sentence, self.instruction), sentences(text)))
        self.removed.append(echo)
        return [line.strip() for line in text[len(echo) :].split("\n") if not KNOWN["NO_VALUE"].fullmatch(line)]

    def caption(self, fields: json_fields.Fields) -> str:
        if fields.keys[:1] == ["error"] or fields.keys == ["refusal"]:
            raise NonAnswer(REFUSAL)
        if fields.boxes and len(fields.boxes) >= len(" ".join(fields.parts).split()):
            raise NonAnswer(COORDINATES)
        is_prose = self.style.layout is Layout.SENTENCES
        lines: list[str] = []
        for part in dict.fromkeys(fields.parts):
            described = self.described(part, fields.negative, is_first=not lines)
            lines += [line.rstrip(",;" if is_prose else ".") for line in described] if fields.parts[1:] else described
        text = layouts.laid_out(list(filter(None, lines)), self.style.layout, self.removed)
        if not text:
            said = " ".join(fields.parts).strip()
            raise NonAnswer(ECHO if is_echo(said, self.instruction) else ONLY_CHAT if said else EMPTY)
        if self.instruction and not self.given and only_talks(text):
            raise NonAnswer(ONLY_CHAT)
        keeps_its_case = lines[1:] or fields.parts[0].startswith(text[:12]) or text.split()[0] in self.given.split()
        return layouts.capitalised(text) if is_prose and not keeps_its_case else text

    def negative(self, parts: list[str], caption: str) -> str:
        """Return the model's negative prompt, else the style's, less what the caption itself asks for."""
        lines = [line for part in parts for line in self.described(part, [], is_first=False)]
        own = "" if kind_of_opening("\n".join(lines)) else layouts.laid_out(lines, Layout.TAGS, self.removed)
        wanted = " ".join(WORD.findall(re.sub(r"\b(?:no|without) ", "no_", caption.lower())))
        for source in (own, self.style.negative):
            flaws = [flaw.strip(COMMAS) for flaw in phrases(source)]
            unwanted = [flaw for flaw in flaws if f" {' '.join(WORD.findall(flaw.lower()))} " not in f" {wanted} "]
            if unwanted:
                return ", ".join(unwanted)
        return ""

    def fields(self, text: str, *, truncated: bool) -> json_fields.Fields:
        lead_in: list[str] = []
        fields = json_fields.read(chatter.without_lead_in(text, lead_in))
        if not fields:
            if is_junk(text, may_be_a_number=not self.instruction):
                raise NonAnswer(JUNK)
            return json_fields.Fields([self.whole(text) if truncated else text])
        self.removed += lead_in
        if fields.cut_off:
            fields.cut_off[-1] = self.whole(fields.cut_off[-1])
        return fields


def clean(
    answer: str, style: Style, *, reasoning: str = "", truncated: bool = False, instruction: str = "", given: str = ""
) -> Cleaned:
    """Return the caption in an answer, or raise NonAnswer with the kind of thing that is there instead.

    `instruction` is our own part of the question, and empty if the user wrote it all. `given` is the user's idea or
    text, which may itself read like chat.
    """
    job = _Cleaning(style, instruction, given)
    is_raw = style.layout is Layout.UNTOUCHED
    spaced = re.sub(r"\n{3,}", "\n\n", "\n".join(" ".join(line.split()) for line in answer.splitlines()))
    marked, thought = split_marked(answer if is_raw else spaced)
    text, *invented = [chatter.without_control(marked, job.removed)] if is_raw else chatter.turns(marked, job.removed)
    truncated &= not invented
    if marked and not text:
        raise NonAnswer(JUNK)
    thoughts = [reasoning.strip(), thought]
    if (not is_raw or (instruction and truncated)) and thinks_aloud(text) and not thinks_aloud(given):
        text, thought = split_bare(text, truncated=truncated)
        thoughts.append(thought)
    if not text:
        raise NonAnswer(ONLY_REASONING if any(thoughts) else EMPTY)
    if (instruction or not is_raw) and is_coordinates(text):
        raise NonAnswer(COORDINATES)
    if is_raw:
        job.check_opening(chatter.without_lead_in(unwrapped(text), []))
        caption = job.whole(text) if truncated else text
        negative = ""
    else:
        fields = job.fields(text, truncated=truncated)
        caption = job.caption(fields)
        negative = job.negative(fields.negative, caption)
        thoughts += fields.reasoning
    if is_junk(caption, may_be_a_number=not instruction):
        raise NonAnswer(JUNK)
    if is_echo(caption, instruction, run=max(2, min(4, len(WORD.findall(caption))))):
        raise NonAnswer(ECHO)
    removed = (" ".join(piece.split()).strip(", ") for piece in job.removed + invented)
    shown = tuple(piece for piece in dict.fromkeys(removed) if piece and piece.isprintable())
    return Cleaned(caption, negative, "\n".join(filter(None, thoughts)), shown)
