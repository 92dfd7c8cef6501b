"""A folder's pictures and clips, and their caption files.

A caption appears whole or not at all, and nothing is ever written through a link. What is replaced is first copied.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import unicodedata
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

from ...gpu_broker.system.files import NotText, read_text, write_whole
from ..llm.errors import LLMError, printable
from . import helpers
from .bounds import Bounds
from .media import CLIP_SUFFIXES, PICTURE_SUFFIXES
from .replacing import LOG_NAME, Replacing, ReplacingLog
from .report import Report
from .texts import MOST_TAG_BYTES

BLANK = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # white space and byte order marks
OUTSIDE = "a link that leads outside the allowed folders, so it was left alone."


@dataclass(frozen=True)
class Picture:
    """A picture or a clip."""

    path: Path
    caption: Path
    name: str  # from the folder, and fit to show


def _stem(path: Path) -> str:
    """Return the stem as Windows and macOS compare it, since datasets travel."""
    return unicodedata.normalize("NFC", path.stem).casefold()


def _is_clip(path: Path) -> bool:
    return path.suffix.lower() in CLIP_SUFFIXES


def _has_text(caption: Path) -> bool:
    if not caption.is_file():
        return False
    with caption.open("rb") as file:
        return any(block.strip(BLANK) for block in iter(lambda: file.read(1 << 16), b""))


def _lacks(caption: Path, trigger: str) -> bool:
    with contextlib.suppress(NotText):
        return bool(trigger) and caption.stat().st_size <= MOST_TAG_BYTES and trigger not in read_text(caption)
    return False


class Dataset:
    """`replacing` is None to keep the captions that exist."""

    def __init__(
        self, folder: Path, bounds: Bounds, *, subfolders: bool, replacing: Replacing | None, trigger: str = ""
    ) -> None:
        self.report = Report(printable(folder.name or str(folder)))
        self.to_do: list[Picture] = []
        self._folder = folder
        self._bounds = bounds
        self._subfolders = subfolders
        self._trigger = trigger
        self._log = None if replacing is None else ReplacingLog(folder, replacing)
        waiting = deque([folder])
        seen = set()
        while waiting:
            here = waiting.popleft()
            real = os.path.realpath(here)
            if real not in seen:
                seen.add(real)
                waiting += self._list(here)

    @property
    def is_empty(self) -> bool:
        return not (self.report.pictures or self.report.clips or self.report.problems)

    def _name(self, path: Path) -> str:
        return printable(path.relative_to(self._folder).as_posix(), 1000)

    def _list(self, folder: Path) -> list[Path]:
        """Take in a folder's files, and return the folders in it that are to be done."""
        try:
            paths = sorted(path for path in folder.iterdir() if path.name != LOG_NAME)
        except OSError as error:
            if folder == self._folder:
                raise LLMError(f"{printable(str(folder), 300)} cannot be read: {error.strerror}.") from None
            self.report.problems[self._name(folder)] = f"This folder cannot be read: {error.strerror}."
            return []
        folders = dict.fromkeys(filter(os.path.isdir, paths))
        self._take_files([path for path in paths if path not in folders])
        return [path for path in folders if self._enters(path)]

    def _enters(self, folder: Path) -> bool:
        why_not = helpers.why_not_a_folder(folder) or (None if self._subfolders else helpers.INSIDE)
        if why_not:
            self.report.passed_over[why_not].append(f"{self._name(folder)}/")
            return False
        if not self._bounds.holds(folder):
            self.report.problems[self._name(folder)] = f"It is {OUTSIDE}"
            return False
        return True

    def _take_files(self, paths: list[Path]) -> None:
        stems = {path.stem for path in paths if path.suffix.lower() in PICTURE_SUFFIXES or _is_clip(path)}
        captions = {_stem(path): path for path in paths if path.suffix.lower() == ".txt"}
        exact = {path.stem: path for path in paths if path.suffix.lower() == ".txt"}
        reasons = {path: helpers.why_not_a_file(path, stems) for path in paths}
        by_stem = defaultdict(list)
        for path in paths:
            if not reasons[path]:
                by_stem[_stem(path)].append(path)
        for stem, twins in by_stem.items():
            wanted = list(filter(_is_clip, twins)) or twins
            reasons |= {path: helpers.POSTER for path in twins if path not in wanted}
            for path in wanted:
                caption = exact.get(path.stem) or captions.get(stem) or path.with_suffix(".txt")
                reasons[caption] = None
                self._sort(Picture(path, caption, self._name(path)), [twin for twin in wanted if twin != path])
        for path, reason in reasons.items():
            if reason:
                self.report.passed_over[reason].append(self._name(path))

    def _sort(self, picture: Picture, twins: list[Path]) -> None:
        report = self.report
        if _is_clip(picture.path):
            report.clips += 1
        else:
            report.pictures += 1
        try:
            problem = self._problem(picture, twins)
            if problem:
                report.problems[picture.name] = problem
            elif not _has_text(picture.caption) or (self._log and picture.name not in self._log.done):
                self.to_do.append(picture)
            elif self._log:
                report.replaced_before += 1
            else:
                report.lack_trigger += _lacks(picture.caption, self._trigger)
                report.skipped += 1
        except OSError as error:
            report.problems[picture.name] = f"It or its caption cannot be read: {error.strerror}."

    def _problem(self, picture: Picture, twins: list[Path]) -> str | None:
        caption = printable(picture.caption.name)
        if twins:
            others = " and ".join(printable(twin.name) for twin in twins)
            return f"It would share {caption} with {others}, so neither was captioned. Rename one."
        if picture.path.is_symlink() and not self._bounds.holds(picture.path):
            return f"It is {OUTSIDE}"
        if picture.caption.is_symlink() and not self._bounds.holds(picture.caption):
            return f"{caption} is {OUTSIDE}"
        if not picture.path.is_file():
            return "It is a broken link, or not a file."
        if picture.caption.exists() and not picture.caption.is_file():
            return f"{caption} is not a file. Rename it."
        return None

    def tag_files(self, picture: Picture) -> list[Path]:
        """Return the files that may hold its tags, the likeliest first. The last is the first caption it had."""
        own = [picture.path.with_suffix(suffix) for suffix in helpers.TAG_SUFFIXES]
        paths = [*own, picture.caption, picture.caption.with_name(f"{picture.caption.name}.bak")]
        return [path for path in paths if self._bounds.holds(path) and os.path.isfile(path)]  # noqa: PTH113

    def save(self, picture: Picture, text: str) -> bool:
        """Write the caption, or raise OSError and leave all as it was. One that was typed meanwhile stays instead."""
        caption = picture.caption
        data = text.encode()
        if not _has_text(caption):
            write_whole(caption, data)
        elif self._log is None:
            self.report.skipped += 1
            return False
        elif caption.read_bytes() != data:
            self._replace(caption, data)
        self.report.written += 1
        if self._log:
            self._log.add(picture.name)
        return True

    def _replace(self, caption: Path, data: bytes) -> None:
        numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        copies = (caption.with_name(f"{caption.name}{number}.bak") for number in numbers)
        copy = next(copy for copy in copies if not os.path.lexists(copy))
        write_whole(copy, caption.read_bytes())
        try:
            write_whole(caption, data)
        except OSError:
            copy.unlink()
            raise
        self.report.copies += 1

    def finish(self, *, model_failed: bool = False) -> None:
        if self._log:
            self._log.finish(any_left=bool(self.report.problems), model_failed=model_failed)
