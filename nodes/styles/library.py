"""The styles that there are: the pack's, and the user's own from `styles` in the config folder.

The folder is looked at whenever a style is wanted, so a new or changed file needs no restart. A broken file is named
and left out, and never takes another style with it.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...gpu_broker.config.config_file import config_path
from ..llm.errors import LLMError, printable
from .style import BadStyle, Style, read

SD_PROMPT = "sd prompt"
TRAINING = "training caption"
RAW = "raw"
BUILT_IN = (
    *(SD_PROMPT, "tags", "natural language", RAW, "flux", "booru", "video", TRAINING),
    *("qwen image", "z-image", "edit", "image to video"),
)
STYLES = {name: read(Path(__file__).with_name(f"{name.replace(' ', '_')}.toml"), name) for name in BUILT_IN}
ENDINGS = (".toml", ".toml.txt")  # Notepad adds .txt, and Explorer hides that

Stamp = tuple[Path, int, int]


@dataclass(frozen=True)
class Library:
    styles: Mapping[str, Style]  # by their names in lower case
    problems: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [style.name for style in self.styles.values()]


def _folder() -> Path:
    return config_path().with_name("styles")


def _stamp(path: Path) -> Stamp:
    try:
        found = path.stat()
    except OSError:
        return path, 0, 0
    return path, found.st_mtime_ns, found.st_size


@functools.lru_cache(1)
def _read_all(stamps: tuple[Stamp, ...]) -> Library:
    styles = dict(STYLES)
    problems = []
    for path, _, _ in stamps:
        try:
            style = read(path, path.name[: path.name.lower().rindex(".toml")])
            if style.name.lower() in styles:
                raise BadStyle(f'There is a style called "{style.name}" already. Give this one another name.')
            styles[style.name.lower()] = style
        except BadStyle as error:
            problems.append(f"The style file {printable(str(path), 400)} is left out. {error}")
    return Library(styles, tuple(problems))


def library() -> Library:
    try:
        files = sorted(path for path in _folder().iterdir() if path.name.lower().endswith(ENDINGS))
    except (FileNotFoundError, NotADirectoryError):
        files = []
    except OSError as error:
        return Library(STYLES, (f"Your own styles in {_folder()} cannot be read: {error.strerror}.",))
    return _read_all(tuple(_stamp(path) for path in files if not path.name.startswith((".", "~"))))


def style_named(name: str) -> Style:
    wanted = " ".join(name.lower().split())
    if wanted in STYLES:
        return STYLES[wanted]
    known = library()
    if wanted in known.styles:
        return known.styles[wanted]
    cure = f"Choose one of: {', '.join(known.names)}; or put its file into {_folder()}."
    raise LLMError(" ".join((f'There is no style "{printable(name)}".', cure, *known.problems)))


def _typed(style: object) -> list[str]:
    """Return the names in a node's input, which is a list for some nodes, and None where it comes by a wire."""
    return [str(name) for name in (style if isinstance(style, list | tuple) else [style]) if name is not None]


def verdict(style: object) -> bool | str:
    """For a node's `validate_inputs`. ComfyUI's own check would not say that the style's file is broken."""
    try:
        for name in _typed(style):
            style_named(name)
    except LLMError as error:
        return str(error)
    return True


def fingerprint(style: object) -> str:
    """For a node's `fingerprint_inputs`, so that it runs again once its style's file has changed."""
    styles = library().styles
    wanted = [name.lower() for name in _typed(style)] or list(styles)
    own = [styles[name] for name in wanted if name in styles and name not in STYLES]
    return hashlib.sha256(ascii(own).encode()).hexdigest()[:16] if own else ""
