"""Telling one copy of this package from another, whatever their version numbers say."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import TypedDict

FOLDER = Path(__file__).resolve().parent.parent


class Fingerprint(TypedDict):
    folder: str
    digest: str
    changed_at: float


def of_files() -> Fingerprint:
    """Return that of the files as they are now, which need not be the code that runs."""
    digest = hashlib.sha256()
    changed_at = 0.0
    for path in sorted(FOLDER.rglob("*.py")):
        with contextlib.suppress(OSError):  # an update is under way
            digest.update(path.read_bytes())
            changed_at = max(changed_at, path.stat().st_mtime)
    return {"folder": str(FOLDER), "digest": digest.hexdigest()[:16], "changed_at": changed_at}
