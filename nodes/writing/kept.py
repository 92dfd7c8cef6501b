"""The parts of an idea that reach the prompt whatever the model makes of it.

A token, such as <lora:Name:0.8>, is for another program, so the model never sees it. Lettering and trigger words are
the model's to place, and are put back only if it lost them.
"""

from __future__ import annotations

import re

from ..answers.text import phrases, sentences
from .length import LEADS_ON, words_in

TOKEN = re.compile(
    r"<\w+:[^<>\n]+>|\(embedding:[^()\n]+\)|(?<!\w)embedding:[^\s,()]*[^\s,().;]|(?<!\w)__[^\s,_][^\s,]{0,200}?__", re.I
)
QUOTED = re.compile(
    r'(?<!\d)"([^"]{1,1000})"'  # after a digit, the mark means inches
    r"|[\u201c\u201e]([^\u201c\u201d\u201e]{1,1000})[\u201c\u201d\"]"
    r"|\u00ab([^\u00ab\u00bb]{1,1000})\u00bb|[\u300c\u300e]([^\u300c-\u300f]{1,1000})[\u300d\u300f]"
    r"|(?<![A-Za-z0-9])['\u2018](?!\s|\d0s|(?:n|em|til|tis)\b)(.{1,200}?)(?<!\s)['\u2019](?![A-Za-z0-9])"
)
OPENING = "\"'\u201c\u201e\u2018\u00ab\u300c\u300e"
CLOSING = "\"'\u201d\u201c\u2019\u00bb\u300d\u300f"
ANNOUNCES = r"\b(?:say(?:s|ing)|read(?:s|ing)|sign|words?|lettering|titled|label(?:l?ed)?|written|spell(?:s|ing)):?\s+"
# What no dictionary has: the usual rare tokens, and words with no vowel, an underscore, or digits inside.
TRIGGER = re.compile(r"ohwx|TOK|[b-df-hj-np-tv-xz]{3,}|[A-Za-z0-9]+(?:_[A-Za-z0-9]+)+|[A-Za-z]+\d+[A-Za-z][A-Za-z0-9]*")
UNWANTED = re.compile(r"\b(?:no|non|not|never|without|avoid|remove)\b[^,.;\n]*", re.I)
LONGEST_PHRASE = 20


def tokens(idea: str) -> list[str]:
    return list(dict.fromkeys(TOKEN.findall(idea)))


def without_tokens(idea: str) -> str:
    if not TOKEN.search(idea):
        return idea
    pieces = (piece.strip(" ") for piece in TOKEN.split(idea))
    return re.sub(r"(?: ?,){0,50} ?([,.])(?=\s|$)", r"\1", " ".join(filter(None, pieces))).strip(", \n")


def _inside(quotation: re.Match[str]) -> str:
    return " ".join(next(filter(None, quotation.groups())).split())


def lettering(idea: str) -> list[str]:
    """Return what the idea has in quotation marks, unless that is all of it."""
    plain = without_tokens(idea).strip()
    quotations = [found for found in QUOTED.finditer(plain) if found[0] != plain.rstrip(".")]
    return list(dict.fromkeys(filter(None, map(_inside, quotations))))


def joined(first: str, second: str) -> str:
    if not (first and second):
        return first or second
    return f"{first} {second}" if first[-1] in ",.;:!?\u3002\uff0c" else f"{first}, {second}"


def _requoted(text: str, words: str) -> str | None:
    """Return the text with the lettering as it was typed, or None if the text does not have it as lettering."""
    exact = f'"{words}"'
    pattern = re.escape(words)
    if exact in text:
        return text
    if found := re.search(rf"[{OPENING}]\s*{pattern}(?P<mark>[.,]?)\s*[{CLOSING}]", text, re.I):
        return text[: found.start()] + exact + found["mark"] + text[found.end() :]
    if found := re.search(rf"{ANNOUNCES}(?P<words>{pattern})(?=[.,;]|$)", text, re.I):
        return text[: found.start("words")] + exact + text[found.end() :]
    return None


def _own_phrases(idea: str) -> dict[str, str]:
    """Return for each lettering the idea's phrase, which says where it goes, if that is short and in English."""
    plain = QUOTED.sub(lambda found: f'"{_inside(found)}"', without_tokens(idea))
    own: dict[str, str] = {}
    for phrase in (phrase for sentence in sentences(plain) for phrase in phrases(sentence)):
        around = QUOTED.sub("", phrase)
        if around.isascii() and 0 < words_in(around) <= LONGEST_PHRASE:
            own |= dict.fromkeys(map(_inside, QUOTED.finditer(phrase)), phrase.strip().rstrip(",;."))
    return own


def _announced(idea: str) -> list[str]:
    starts = {found.end() for found in re.finditer(ANNOUNCES, idea, re.I)}
    return [_inside(found) for found in QUOTED.finditer(idea) if found.start() in starts]


def with_lettering(text: str, idea: str, *, only_announced: bool = False) -> str:
    """`only_announced` is for a text that may quote other things than lettering, as an instruction does."""
    own = _own_phrases(idea)
    lost: dict[str, None] = {}
    for words in _announced(idea) if only_announced else lettering(idea):
        if mended := _requoted(text, words):
            text = mended
        else:
            lost[own.get(words, f'lettering that reads "{words}"')] = None
    if text.endswith((".", "!", "?")):
        return " ".join((text, *(f"{phrase[0].upper()}{phrase[1:]}." for phrase in lost)))
    return joined(text, ", ".join(lost))


def _has(text: str, words: str) -> bool:
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(words)}(?![A-Za-z0-9])", text, re.I))


def with_trigger_words(text: str, idea: str, prefix: str = "") -> str:
    words = dict.fromkeys(re.findall(r"\w+", UNWANTED.sub(" ", QUOTED.sub(" ", without_tokens(idea)))))
    spaced = f"{prefix} {text}".replace("_", " ")
    lost = [word for word in words if TRIGGER.fullmatch(word) and not _has(spaced, word.replace("_", " "))]
    return joined(", ".join(lost), text)


def with_tokens(text: str, idea: str) -> str:
    there = set(tokens(text))
    return joined(text, ", ".join(token for token in tokens(idea) if token not in there))


def with_prefix(text: str, prefix: str) -> str:
    """Start the text with the prefix as it was typed, and only once where the model began with it too."""
    prefix = prefix.replace("\ufeff", "").strip()
    if not (bare := prefix.rstrip(",. ")):
        return text
    if again := re.match(rf"{re.escape(bare)}(?![\w'-])", text, re.I):
        return bare + text[again.end() :]
    return f"{prefix} {text}" if prefix.split()[-1] in LEADS_ON else joined(prefix, text)


def with_prefix_if_lacking(text: str, prefix: str) -> str:
    """For the user's own text, which may have the prefix anywhere."""
    return text if _has(text, prefix.strip().rstrip(",. ")) else with_prefix(text, prefix)
