"""The loops that a model falls into, each kept once."""

from __future__ import annotations

import re

from .text import COMMAS, masked, split_after

RUN = re.compile(r"(.{1,24}?)\1+", re.S)
LONG_RUN = re.compile(r"(.{1,24}?)\1{3,}", re.S)
LETTERS = re.compile(r"(?<!\w)([^\d\s\ufffc])\1{19,} ?|(?=\S{20})([^\d\s\ufffc]{1,20}?)(\2{7,})")
SPACE = re.compile(r"\s")


def _key(piece: str) -> str:
    return piece.lower().strip(f".!\u3002{COMMAS}")


def _collapsed(pieces: list[str], run: re.Pattern[str], removed: list[str]) -> list[str]:
    """Spell each different piece as one letter, for the pattern to find runs in. "ha ha ha" is no loop."""
    letters: dict[str, str] = {}
    spelt = "".join(letters.setdefault(_key(piece), chr(len(letters))) for piece in pieces)
    kept = []
    start = 0
    for loop in run.finditer(spelt):
        once = "".join(pieces[loop.start() : loop.end(1)])
        if any(map(str.isalpha, once)) and (len(once) > 16 or len(once) * len(loop[0]) / len(loop[1]) > 40):
            removed.append(f"repeats of: {once}")
            kept += [*pieces[start : loop.end(1) - 1], pieces[loop.end() - 1]]  # with the punctuation that leads on
            start = loop.end()
    return kept + pieces[start:]


def within_phrases(text: str, removed: list[str]) -> str:
    kept = []
    start = 0
    for loop in LETTERS.finditer(masked(text)):
        removed.append(f"repeats of: {loop[1] or loop[2]}")
        kept.append(text[start : loop.start() if loop[1] else loop.start(3)])
        start = loop.end()
    return "".join(_collapsed(split_after(SPACE, "".join([*kept, text[start:]])), LONG_RUN, removed)).strip()


def once(pieces: list[str], removed: list[str]) -> list[str]:
    """For sentences or phrases. A loop may wander, so a text that is half repeats keeps each piece once."""
    pieces = _collapsed(pieces, RUN, removed)
    firsts: dict[str, str] = {}
    for piece in pieces:
        firsts.setdefault(_key(piece), piece)
    if len(pieces) < max(2 * len(firsts), 8):
        return pieces
    removed.append("repeats")
    return list(firsts.values())
