"""Where Caption Folder may go. A workflow names a folder, but only the config can allow one."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..llm.errors import LLMError, printable

AROUND_A_PASTED_PATH = " \t\r\n\"'\u201c\u201d\u2018\u2019\ufeff\u202a\u202c\u200e"
MOST_LISTED = 12


def _spellings(typed: str) -> Iterator[str]:
    """Yield what may have been meant, the most literal first."""
    bare = typed.strip(AROUND_A_PASTED_PATH)
    for text in (typed.strip(), bare, bare.replace("\\", "/")):
        for form in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
            yield os.path.expanduser(form)  # noqa: PTH111 - which, unlike Path's, leaves "~sketches" alone


class Bounds:
    def __init__(self, roots: Sequence[Path], config_path: str) -> None:
        self._roots = roots
        self._config_path = config_path
        self._real_roots = [Path(os.path.realpath(root)) for root in roots]

    def holds(self, path: Path) -> bool:
        """Whether the path is inside, with every link followed."""
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in self._real_roots)

    def _candidates(self, typed: str) -> Iterator[Path]:
        """Yield only paths that read as inside, since even a look at another could open a network share."""
        for text in dict.fromkeys(_spellings(typed)):
            for base in (*self._roots, *(root.parent for root in self._roots)):  # "input/cats" is typed too
                path = Path(os.path.normpath(base / text))
                if any(path.is_relative_to(root) for root in (*self._roots, *self._real_roots)):
                    yield path

    def find(self, typed: str) -> Path:
        """Return the folder that the widget names."""
        name = printable(typed.strip(AROUND_A_PASTED_PATH), 300)
        if not name:
            raise LLMError(f"No folder is named. Put the pictures in one, and type its name. {self._where()}")
        candidates = [] if "\0" in typed else list(self._candidates(typed))
        inside = list(filter(self.holds, candidates))
        if folder := next(filter(os.path.isdir, inside), None):
            return folder
        if any(map(os.path.isfile, inside)):
            raise LLMError(f'"{name}" is a file. Name the folder that it is in.')
        if len(inside) < len(candidates):
            raise LLMError(f'"{name}" is a link that leads outside the allowed folders. {self._where()}')
        if not candidates:
            raise LLMError(f'"{name}" is outside the allowed folders. {self._where()}')
        raise LLMError(f'There is no folder "{name}". {self._folders_there()}{self._where()}')

    def _folders_there(self) -> str:
        names = [name for root in self._roots for name in sorted(next(os.walk(root), ("", [], []))[1])]
        listed = ", ".join(printable(name) for name in names[:MOST_LISTED] if not name.startswith("."))
        return f"These exist: {listed}. " if listed else ""

    def _where(self) -> str:
        return (
            f"It must be inside {' or '.join(map(str, self._roots))}. To allow another, add it to caption_folders "
            f"under [comfyui] in {self._config_path}."
        )
