"""The settings in the state folder, as last read. The pack writes them too, when no broker answers."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..config import settings
from .feed import Feed


class SavedSettings:
    def __init__(self, folder: Path, feed: Feed) -> None:
        self._folder = folder
        self._feed = feed
        self._values: settings.Json = {}
        self._problem = ""

    @property
    def values(self) -> settings.Json:
        """Those that lose to the config file are among them."""
        return self._values

    @property
    def problem(self) -> str:
        return self._problem

    def read(self) -> bool:
        """Return whether they have changed. A file that cannot be read leaves them as they are."""
        before = self._values
        try:
            self._values = settings.read(self._folder)
            self._problem = ""
        except settings.CannotKeep as error:
            if str(error) != self._problem:
                self._feed.tell("config", str(error), warning=True)
            self._problem = str(error)
        return self._values != before

    def write(self, change: settings.Json) -> None:
        settings.write(self._folder, settings.merged(self._values, change))

    def move(self, folder: Path) -> None:
        self._folder = folder
        if self._values:
            with contextlib.suppress(settings.CannotKeep):  # the journal has reported the folder
                self.write({})
