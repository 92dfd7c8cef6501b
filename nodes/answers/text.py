"""Quotations, sentences and phrases. What a caption quotes is out of every rule's reach."""

from __future__ import annotations

import re

PAIRS = ('""', "''", "\u201c\u201d", "\u2018\u2019", "\u201e\u201c", "«»", "「」", "『』")
QUOTED = re.compile(
    r"""(?<![A-Za-z0-9])"[^"\n]+" | <\w+:[^<>\n]+>
      | (?<![\w:;])['\u2018](?=[^\W\d])(?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w))+['\u2019](?!\w)
      | [\u201c\u201e][^\u201c-\u201e\n]+[\u201c\u201d] | «[^«»\n]+» | 「[^「」\n]+」 | 『[^『』\n]+』""",
    re.X,
)
SENTENCE_END = re.compile(
    r"""(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\b(?:Mrs|e\.g|i\.e))[.!?](?:\s+|["'\u201d»)]\s+(?![a-z]))
      | [\u3002\uff01\uff1f](?![\u201d」』])\s* | \n\s*""",
    re.X,
)
PHRASE_END = re.compile(r"(?:,(?!(?<=\d,)\d+\b)|[\uff0c\u3001])(?![^()]{0,200}[\w\\]\))\s*")
WORD = re.compile(r"[^\W\d_]\w*")
COMMAS = ", \n\uff0c\u3001"


def masked(text: str) -> str:
    """Return a text of the same length for patterns to read: quotations are blanked, and apostrophes straight."""

    def blank(quote: re.Match[str]) -> str:
        kept = 2 if quote[0][-2] in ".!?" else 1
        return quote[0][0] + "\ufffc" * (len(quote[0]) - kept - 1) + quote[0][-kept:]

    return QUOTED.sub(blank, text).replace("\u2019", "'")


def split_after(pattern: re.Pattern[str], text: str) -> list[str]:
    ends = [found.end() for found in pattern.finditer(masked(text))]
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True) if start < end]


def sentences(text: str) -> list[str]:
    """Return pieces that make up the text, each with the space that follows it."""
    return split_after(SENTENCE_END, text)


def phrases(text: str) -> list[str]:
    """As `sentences`, at each comma that is outside brackets and numbers."""
    return split_after(PHRASE_END, text)


def replaced(pattern: re.Pattern[str], text: str, by: str, removed: list[str]) -> str:
    """Replace each match outside quotations, and add it to `removed`."""
    kept = []
    start = 0
    for found in pattern.finditer(masked(text)):
        kept.append(text[start : found.start()])
        removed.append(text[found.start() : found.end()])
        start = found.end()
    return by.join([*kept, text[start:]])


def unwrapped(text: str) -> str:
    """Return the text without quotation marks that are around all of it, or around each of its phrases."""
    if re.fullmatch(r'"[^"]+"(?:,\s*"[^"]+")+\.?', text):
        return text.replace('"', "")
    for opening, closing in map(tuple, PAIRS):
        inner = text[1:].rstrip(".")
        could_be_apostrophe = opening in "'\u2018"
        is_closed = inner.endswith(closing)
        inner = inner.removesuffix(closing) if is_closed else text[1:]
        stray = re.search(rf"{closing}(?!\w)|(?<!\w){closing}", inner) if could_be_apostrophe else closing in inner
        if text.startswith(opening) and not stray and (is_closed or not could_be_apostrophe):
            return inner.strip()
    return text
