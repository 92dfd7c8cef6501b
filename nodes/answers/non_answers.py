"""Telling a refusal, a request for the picture, junk, coordinates or an echo from a caption."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from .text import WORD, masked, sentences
from .wordings import KNOWN

REFUSAL = "a refusal"
NOTHING_SEEN = "a request for what it was sent"


def kind_of_opening(text: str) -> str | None:
    """Return REFUSAL or NOTHING_SEEN if the text opens as one. Further on, the same words may be on a sign."""
    first, second, *_ = [masked(sentence).strip(" \n*#") for sentence in sentences(text[:600])] + ["", ""]
    for name, sentence in (("SEES_NOTHING", first), ("REFUSES", first), ("DECLINES", second)):
        found = KNOWN[name].search(sentence)
        if found and not KNOWN["REPORTS"].search(sentence, 0, found.start() or len(sentence.partition(",")[0])):
            return NOTHING_SEEN if name == "SEES_NOTHING" else REFUSAL
    return None


def only_talks(text: str) -> bool:
    return all(KNOWN["ONLY_TALKS"].match(masked(sentence[:300]).strip()) for sentence in sentences(text))


def is_coordinates(text: str) -> bool:
    rest, boxes = KNOWN["BOX"].subn("", text)
    return bool(boxes) and len(WORD.findall(rest)) <= 3 * boxes


def is_junk(text: str, *, may_be_a_number: bool) -> bool:
    """Whether the text has no words, a few of them over and over, or an even salad of alphabets."""
    words = WORD.findall(text.lower())
    scripts = Counter(unicodedata.name(word[0], "?").split()[0] for word in words)
    return bool(
        not (words or (may_be_a_number and re.search(r"\d", text)))
        or (len(text.split()) >= 8 and len(set(text.lower().split())) <= 3)
        or re.fullmatch(r"(.{1,12}?)\1{5,}.{0,12}", "".join(text.split()))
        or (len(scripts) > 4 and 3 * max(scripts.values()) < len(words))
    )


def is_echo(text: str, instruction: str, run: int = 4) -> bool:
    """Whether it is mostly our own words, with `run` in a row. Fewer, like "oil painting", may be the answer."""
    words = WORD.findall(text.lower())
    asked = f" {' '.join(WORD.findall(instruction.lower()))} "
    run = min(len(words), run) if words[:1] == ["the"] else run
    runs = (" ".join(words[start : start + run]) for start in range(len(words) - run + 1))
    return any(f" {one} " in asked for one in runs) and sum(f" {one} " in asked for one in words) >= 0.75 * len(words)
