"""When the broker was last used, and whether it has been asked to restart or to stop."""

from __future__ import annotations

import asyncio
import math
import time


class Lifetime:
    def __init__(self) -> None:
        self._last_used = time.monotonic()
        self._restart_asked = False
        self._stop_asked = asyncio.Event()
        self._stop_by = math.inf
        self._has_successor = False

    def note_use(self) -> None:
        self._last_used = time.monotonic()

    @property
    def unused_s(self) -> float:
        return time.monotonic() - self._last_used

    def want_restart(self, is_wanted: bool) -> None:
        self._restart_asked = is_wanted

    @property
    def restart_asked(self) -> bool:
        return self._restart_asked

    def stop(self, within_s: float, *, for_successor: bool = False) -> None:
        """Go on serving until no work is left, for this long at most."""
        self._stop_by = min(self._stop_by, time.monotonic() + within_s)
        self._has_successor |= for_successor
        self._stop_asked.set()

    @property
    def stop_asked(self) -> bool:
        return self._stop_asked.is_set()

    @property
    def stops_for_good(self) -> bool:
        return self.stop_asked and not self._has_successor

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._stop_by

    async def until_stop_asked(self) -> None:
        await self._stop_asked.wait()
