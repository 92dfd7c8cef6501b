"""What must survive the broker: leases, whose memory is whose, restores owed, preferences and learnt placement.

It is replaced whole, before any eviction or grant that depends on it. A field with a default may be added. Any other
change to its form needs a new FORMAT, a migration here and a sample under tests/samples.

Its twin, journal.new, is written when what is owed changes, and whenever Windows will not let the journal be replaced.
Of those that can be read, the one with the higher serial counts. So a torn file loses no restore.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ..core.facts import ModelKey
from ..system.files import write_whole

FORMAT = 3
SHARING_VIOLATION = 32
LASTING = ("debts", "preferences")  # the twin is written when these change

Saved = Mapping[str, Any]


class _Form(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Lease(_Form):
    id: str
    client: str
    device: str
    priority: int
    ttl_s: float
    need_mib: int | None
    process: str | None = None
    best_effort: bool = False


class _Account(_Form):
    device: str
    lease_id: str
    client: str
    status: Literal["holding", "staying", "expired"]
    others_mib: int | None
    found: frozenset[ModelKey] = frozenset()
    doubt_mib: int = 0
    process: str | None = None
    need_mib: int | None = None
    budget_mib: int | None = None
    mib: int = 0
    peak_mib: int = 0


class _Debt(_Form):
    key: ModelKey
    recipe: dict[str, Any]
    shape: str
    mib: int | None
    cpu_only: bool
    beside: frozenset[ModelKey]
    can_spill: bool
    fit_partly: bool
    by_request: bool = False
    at_risk: bool = False


class _Return(_Form):
    key: ModelKey
    shape: str | None
    mib: int | None
    fit_partly: bool


class _Known(_Form):
    key: ModelKey
    shape: str
    size_mib: int | None
    unlisted_mib: int | None = None
    estimate_mib: int | None = None
    shares: dict[str, int]
    only_card: str | None = None


class _Journal(_Form):
    serial: int = 0
    stands_in: bool = False  # this is the twin, and the journal itself could not be replaced
    leases: list[_Lease] = []
    accounts: list[_Account] = []
    debts: list[_Debt] = []
    returns: list[_Return] = []
    known: list[_Known] = []
    disposable: list[ModelKey] = []
    preferences: list[str] = []


def _from_format_1(old: Saved) -> Saved:
    sizes = {tuple(known["key"]): known["size_mib"] or 0 for known in old["known"]}
    return {
        "format": 2,
        "leases": old["leases"],
        "accounts": [
            *(left | {"device": device, "status": "expired"} for device, left in old["shadows"].items()),
            *(lease | {"lease_id": lease["id"], "status": "holding"} for lease in old["leases"]),
        ],
        "debts": [
            debt
            | {"can_spill": "options" in debt["recipe"]}  # only Ollama's recipes have them
            | {"fit_partly": 0 < (debt["mib"] or 0) < sizes.get(tuple(debt["key"]), 0)}
            for debt in old["debts"]
        ],
        "known": old["known"],
        "disposable": old["transient"],
        "preferences": old["grants"],
    }


def _from_format_2(old: Saved) -> Saved:
    """It kept a spilled model among the debts, though that had not been evicted."""
    debts = old.get("debts", [])
    return {
        **old,
        "format": 3,
        "debts": [debt for debt in debts if debt["evicted"]],
        "returns": [*old.get("returns", []), *(debt for debt in debts if debt["reload"])],
    }


def decode(data: bytes | str) -> dict[str, Any]:
    """Return a journal of any format as the arbiter loads it, or raise ValueError."""
    try:
        saved = json.loads(data)
        saved = _from_format_1(saved) if saved["format"] == 1 else saved
        saved = _from_format_2(saved) if saved["format"] == 2 else saved
        if saved["format"] != FORMAT:
            raise ValueError("a newer format")
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("not a journal") from error
    journal = _Journal.model_validate(saved)
    parts = {part: entries for part, entries in journal if isinstance(entries, list)}
    return dict(journal) | {part: [dict(it) if isinstance(it, _Form) else it for it in parts[part]] for part in parts}


def encode(saved: Saved) -> str:
    return json.dumps({"format": FORMAT, **saved}, default=sorted)


def _is_open_elsewhere(path: Path) -> bool:
    """`open` does not tell that from a lack of rights, but renaming a file to its own name does."""
    if sys.platform == "win32":
        try:
            path.rename(path)
        except OSError as error:
            return error.winerror == SHARING_VIOLATION
    return False


class Journal:
    """Its failures never stop a running broker. They are returned as text for the user."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.json"
        self._twin = self.path.with_suffix(".new")
        self._serial = 0
        self._written: dict[Path, Saved] = {}

    def open_elsewhere(self) -> Path | None:
        """Return the file that `load` needs, if another program keeps it from being read."""
        return next((path for path in self._needed() if _is_open_elsewhere(path)), None)

    def _needed(self) -> tuple[Path, ...]:
        with contextlib.suppress(OSError, ValueError):
            if _is_open_elsewhere(self.path) and decode(self._twin.read_bytes())["stands_in"]:
                return (self._twin,)
        return self._twin, self.path

    def load(self) -> tuple[dict[str, Any], str]:
        readable = {}
        fault = ""
        for path in self._needed():
            fault = ""  # only the journal's own is reported
            try:
                readable[path] = decode(path.read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                fault = f"cannot be read ({error.strerror})"
            except ValueError:
                fault = "is torn, or from a newer version"
        empty: Saved = {part: [] for part in _Journal.__annotations__} | {"serial": 0}
        saved = dict(max(readable.values(), key=lambda it: it["serial"], default=empty))
        self._serial = saved.pop("serial")
        del saved["stands_in"]
        self._written = (
            {self._twin: readable.get(self._twin, {})} if readable else {self.path: saved, self._twin: saved}
        )
        if not fault:
            return saved, ""
        lost = "Models that were evicted before this start will not come back by themselves."
        outcome = "What is owed was taken from its copy." if readable else lost
        return saved, f"The journal {fault}, and {self._set_aside()}. {outcome}"

    def _set_aside(self) -> str:
        aside = self.path.with_name(f"journal-unreadable-{time.time_ns()}.json")
        try:
            self.path.replace(aside)
        except OSError:
            return f"could not be moved from {self.path}"
        return f"was set aside as {aside}"

    def _write(self, path: Path, saved: Saved) -> OSError | None:
        if saved != self._written.get(path):
            self._serial += 1
            try:
                write_whole(path, encode({**saved, "serial": self._serial}))
            except OSError as error:
                return error
            self._written[path] = saved
        return None

    def save(self, saved: Saved) -> str:
        twin = self._written.get(self._twin, {})
        if any(saved[part] != twin.get(part) for part in LASTING) and not self._write(self._twin, saved):
            self._written.pop(self.path, None)
        error = self._write(self.path, saved)
        if not error:
            if twin.get("stands_in"):
                self._write(self._twin, saved)
            return ""
        self._written.pop(self.path, None)  # the twin is the newer from now on, whatever comes next
        if not self._write(self._twin, {**saved, "stands_in": True}):
            return ""
        cause = str(error.strerror)
        cure = "Make room there"
        if _is_open_elsewhere(self.path):
            cause = "it is open in another program"
            cure = "Close that program"
        return (
            f"The journal {self.path} cannot be written: {cause}. The broker goes on, but would "
            f"forget what it owes if it were killed. {cure}, or set state_dir."
        )

    def remove(self) -> None:
        for path in (self._twin, self.path):
            path.unlink(missing_ok=True)
