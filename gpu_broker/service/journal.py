"""What must survive the broker: leases, restores owed, grants and learnt placement.

The file is replaced whole, before any eviction or grant that depends on it. A change to its form needs a new FORMAT,
a migration here and a sample under tests/samples.
"""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ..core.facts import ModelKey
from ..core.jobs import Job
from ..core.state import Debt, Known, Lease, Shadow, State

FORMAT = 1


class _Saved(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Lease(_Saved):
    id: str
    client: str
    device: str
    priority: int
    ttl_s: float
    need_mib: int | None
    budget_mib: int | None
    others_mib: int | None


class _Shadow(_Saved):
    lease_id: str
    client: str
    others_mib: int


class _Debt(_Saved):
    key: ModelKey
    recipe: dict[str, Any]
    shape: str
    mib: int | None
    cpu_only: bool
    beside: frozenset[ModelKey]
    reload: bool
    evicted: bool


class _Known(_Saved):
    key: ModelKey
    shape: str
    size_mib: int | None
    shares: dict[str, int]


class _Journal(_Saved):
    format: Literal[1]
    leases: list[_Lease]
    shadows: dict[str, _Shadow]
    debts: list[_Debt]
    known: list[_Known]
    transient: list[ModelKey]
    grants: list[str]


def _fields(value: object, form: type[_Saved]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in form.__annotations__ if name != "key"}


def _snapshot(state: State) -> dict[str, Any]:
    shadows = {device.id: device.shadow for device in state.devices.values() if device.shadow}
    return {
        "format": FORMAT,
        "leases": [_fields(lease, _Lease) for lease in state.leases.values()],
        "shadows": {device: _fields(shadow, _Shadow) for device, shadow in shadows.items() if shadow.expired},
        "debts": [{"key": key, **_fields(debt, _Debt)} for key, debt in state.debts.items()],
        "known": [{"key": key, **_fields(known, _Known)} for key, known in state.known.items() if known.shares],
        "transient": sorted(state.transient),
        "grants": list(state.grants),
    }


def _revive(saved: _Journal, state: State) -> None:
    for entry in saved.leases:
        lease = Lease(**_fields(entry, _Lease), granted=state.now, expires=state.now + entry.ttl_s)
        state.leases[lease.id] = state.device(lease.device).holder = lease
        state.jobs.add(Job(lease.id, "lease", lease.client, lease.device, lease.priority, state.now, state.now))
    for device, shadow in saved.shadows.items():
        state.device(device).shadow = Shadow(**_fields(shadow, _Shadow))
    state.debts = {debt.key: Debt(**_fields(debt, _Debt)) for debt in saved.debts}
    state.known = {known.key: Known(**_fields(known, _Known)) for known in saved.known}
    state.transient, state.grants = set(saved.transient), saved.grants


class Journal:
    """Its failures never stop the broker. They are returned as text for the user."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.json"
        self._written: Mapping[str, Any] = _snapshot(State())

    def load(self, state: State) -> str:
        try:
            _revive(_Journal.model_validate_json(self.path.read_bytes()), state)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except (OSError, ValueError):
            aside = self.path.with_name(f"journal-unreadable-{time.time_ns()}.json")
            try:
                self.path.replace(aside)
            except OSError:
                aside = self.path
            return (
                f"The journal is torn, or from a newer version, and was set aside as {aside}. "
                "Models that were evicted before this start will not come back by themselves."
            )
        self._written = _snapshot(state)
        return ""

    def save(self, state: State) -> str:
        snapshot = _snapshot(state)
        if snapshot == self._written:
            return ""
        draft = self.path.with_suffix(".new")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(snapshot, default=sorted), encoding="utf-8")
            draft.replace(self.path)  # Windows refuses while a scanner has it open; the next tick tries again
        except OSError as error:
            return (
                f"The journal {self.path} cannot be written: {error.strerror}. The broker goes on, but would "
                "forget what it owes if it were killed. Make room there, or set state_dir."
            )
        self._written = snapshot
        return ""
