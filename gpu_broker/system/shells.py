"""Commands that can be pasted as they stand into the user's own shell."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import PureWindowsPath


class Shell(Enum):
    POSIX = auto()
    CMD = auto()
    POWERSHELL = auto()
    CMD_OR_POWERSHELL = auto()  # on Windows, when no terminal has started this process


PROGRAMS = {"cmd": Shell.CMD, "powershell": Shell.POWERSHELL, "pwsh": Shell.POWERSHELL}
RUNS_A_SCRIPT = {"/c", "-c", "-command", "-file"}
BARE = re.compile(r"[\w./\\:-]+")
SAFE_IN_BOTH = re.compile(r"[^\"$`%^&|<>\u201c-\u201e]+")  # between double quotes, and once PowerShell has removed them


@functools.cache
def of_the_user() -> Shell:
    """Return the nearest shell among this process's parents that someone types into."""
    if sys.platform != "win32":
        return Shell.POSIX
    with contextlib.suppress(ImportError):  # the cure for that is a command too
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            for parent in psutil.Process().parents():
                program, *words = map(str.lower, parent.cmdline() or [""])
                shell = PROGRAMS.get(PureWindowsPath(program).stem)
                if shell and RUNS_A_SCRIPT.isdisjoint(words):
                    return shell
    return Shell.CMD_OR_POWERSHELL


def _for_cmd(words: Sequence[str]) -> str:
    return " ".join(word if BARE.fullmatch(word) else f'"{word}"' for word in words)


def _powershell_text(text: str) -> str:
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _for_powershell(words: Sequence[str]) -> str:
    line = " ".join(word if BARE.fullmatch(word) else _powershell_text(word) for word in words)
    return f"& {line}" if line.startswith("'") else line


def _for_both(words: Sequence[str], variables: Mapping[str, str]) -> str | None:
    """A quoted program needs `&` before it in PowerShell, which cmd refuses. Both take `cmd /c`."""
    if not all(map(SAFE_IN_BOTH.fullmatch, (*words, *variables.values()))):
        return None
    line = _for_cmd(words)
    if not variables:
        return f"cmd /c call {line}" if line.startswith('"') else line
    settings = "".join(f"set {name}={value}&& " for name, value in variables.items())
    return f'cmd /c "{settings}{line}"' if line and '"' not in line else None


def command_line(words: Sequence[str], variables: Mapping[str, str] = {}, shell: Shell | None = None) -> str:
    """Return the line that runs these words with these variables. With no words, it only sets the variables."""
    shell = shell or of_the_user()
    if shell is Shell.POSIX:
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)])
    if shell is Shell.CMD:
        steps = [*(f'set "{name}={value}"' for name, value in variables.items()), _for_cmd(words)]
        return " && ".join(filter(None, steps))
    if shell is Shell.CMD_OR_POWERSHELL and (line := _for_both(words, variables)):
        return line
    steps = [*(f"$env:{name}={_powershell_text(value)}" for name, value in variables.items()), _for_powershell(words)]
    return "; ".join(filter(None, steps))
