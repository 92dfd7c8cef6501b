"""Who holds how much of each simulated card. The real nvidia-ml-py reads it through nvml.c."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..running import until

SMALL = "GPU-00000000-0000-0000-0000-000000002060"
BIG = "GPU-00000000-0000-0000-0000-000000003090"
SIZES_MIB = {SMALL: 6144, BIG: 24576}


@functools.cache
def _built_driver() -> bytes:
    compiler = "gcc" if sys.platform == "win32" else "cc"
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "nvml.dll")
        named = ["-Wl,-soname,libnvidia-ml.so.1"] if sys.platform == "linux" else []
        source = Path(__file__).with_name("nvml.c")
        subprocess.run([compiler, "-shared", "-fPIC", *named, "-o", library, source], check=True)
        return library.read_bytes()


def _install_driver(library: Path) -> None:
    library.parent.mkdir(exist_ok=True)
    if not library.exists():  # writing over it would crash a process that has it loaded
        library.write_bytes(_built_driver())


def once_not_in_use(change: Callable[[], object]) -> None:
    """Windows neither replaces nor deletes a file that another program is reading."""

    def is_done() -> bool:
        with suppress(PermissionError):
            change()
            return True
        return False

    until(is_done, "the file is closed")


class Cards:
    """`watchers` hear of each change, with the card, the owner and what it now holds."""

    def __init__(self, path: Path, totals_mib: dict[str, int]) -> None:
        self.path = path
        self.totals = totals_mib
        self.held: dict[tuple[str, object], int] = {}
        self.watchers: list[Callable[[str, object, int], None]] = []
        self.overflows = 0
        self.failing = False
        self._lock = threading.RLock()
        self._write()

    def used(self, device: str) -> int:
        return sum(mib for (where, _), mib in list(self.held.items()) if where == device)

    def free(self, device: str) -> int:
        return max(0, self.totals[device] - self.used(device))

    def hold(self, device: str, owner: object, mib: int) -> None:
        self.held[device, owner] = mib
        self.overflows += self.used(device) > self.totals[device]
        self._changed(device, owner, mib)

    def drop(self, device: str, owner: object) -> None:
        self.held.pop((device, owner), None)
        self._changed(device, owner, 0)

    @contextmanager
    def failure(self) -> Iterator[None]:
        """Make every call on the driver fail during the block."""
        self.failing = True
        self._write()
        try:
            yield
        finally:
            self.failing = False
            self._write()

    def driver_env(self) -> dict[str, str]:
        """Build the stand-in driver, and return the environment in which a process finds it."""
        folder = self.path.parent
        files = {"SIMCARD_LEDGER": str(self.path), "SIMCARD_PROCESSES": str(folder / "processes")}
        if sys.platform != "win32":
            _install_driver(folder / "libnvidia-ml.so.1")
            return files | {"DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH": str(folder)}
        if not (built := os.environ.get("SIMCARD_WINDIR")):
            _install_driver(folder / "System32" / "nvml.dll")
        return files | {"WINDIR": built or str(folder)}  # nvidia-ml-py looks under it

    def _changed(self, device: str, owner: object, mib: int) -> None:
        for watcher in list(self.watchers):
            watcher(device, owner, mib)
        self._write()

    def _write(self) -> None:
        rows = (f"gpu {d} {t} {min(self.used(d), t)} Simulated {t}\n" for d, t in self.totals.items())
        draft = self.path.with_suffix(".new")
        with self._lock:
            if self.failing:
                once_not_in_use(lambda: self.path.unlink(missing_ok=True))
                return
            draft.write_text("".join(rows))
            once_not_in_use(lambda: draft.replace(self.path))
