"""A value under the user's Run key, on Windows. It needs no administrator, and Task Manager lists it."""

from __future__ import annotations

import importlib
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from ..processes import start_detached
from .entry import Entry

KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
NAME = "VRAM Broker"
LONGEST_COMMAND = 260


class RunKey(Entry):
    def __init__(self) -> None:
        self._registry = importlib.import_module("winreg")

    @property
    def place(self) -> str:
        return rf"HKEY_CURRENT_USER\{KEY}\{NAME}"

    def is_installed(self) -> bool:
        try:
            with self._registry.OpenKey(self._registry.HKEY_CURRENT_USER, KEY) as key:
                return bool(self._registry.QueryValueEx(key, NAME)[0])
        except OSError:
            return False

    def install(self, command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
        """The command gets the user's own variables at login, so it needs none from here."""
        windowless = Path(command[0]).with_name("pythonw.exe")
        command = [str(windowless) if windowless.exists() else command[0], *command[1:]]
        line = subprocess.list2cmdline(command)
        if len(line) > LONGEST_COMMAND:
            raise UserError(
                f"Windows runs at most {LONGEST_COMMAND} characters at login, and this has {len(line)}: {line}. Put a "
                'shortcut to it in the folder that "shell:startup" opens, or move ComfyUI to a shorter path.'
            )
        try:
            with self._registry.CreateKey(self._registry.HKEY_CURRENT_USER, KEY) as key:
                self._registry.SetValueEx(key, NAME, 0, self._registry.REG_SZ, line)
        except OSError as error:
            raise UserError(f"{self.place} cannot be written: {error.strerror}.") from None
        start_detached(command, cwd=Path(tempfile.gettempdir()))
        return [] if windowless.exists() else ["This Python has no pythonw.exe, so the broker will have a window."]

    def uninstall(self) -> None:
        with self._registry.CreateKey(self._registry.HKEY_CURRENT_USER, KEY) as key:
            self._registry.DeleteValue(key, NAME)
