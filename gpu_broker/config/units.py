"""Sizes, times and days as people type them."""

from __future__ import annotations

import math
import re
from datetime import time

MIB = 1 << 20
DAY_MINUTES = 24 * 60
DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def to_mib(size_bytes: float) -> int:
    return math.ceil(size_bytes / MIB)


def parse_size_mib(text: str) -> int:
    """Read "8G", "8 GB" or "8192MiB". Units are powers of 1024, as on a graphics card's box."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?|\d+,\d{1,2})\s*([mgt])(?:i?b)?", text.strip(), re.IGNORECASE)
    mib = math.ceil(float(match[1].replace(",", ".")) * 1024 ** "mgt".index(match[2].lower())) if match else 0
    if not mib:
        raise ValueError(f'"{text}" is not a size. Give a number and a unit, like 8G, 7.5 GB or 8192MiB')
    return mib


def format_mib(mib: float | None) -> str:
    if mib is None:
        return "unknown"
    return f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def parse_minute(value: object) -> int:
    """Read "6:00", "06:00", "6pm", "24:00" or a TOML time, as minutes after midnight."""
    if isinstance(value, time):
        return value.hour * 60 + value.minute
    match = re.fullmatch(r"(\d{1,2})(?:[:.]([0-5]\d)(?::00)?)?\s*(?:([ap])\.?m\.?)?", str(value).strip().lower())
    if match:
        hour = int(match[1])
        minute = int(match[2] or 0)
        if match[3] and 1 <= hour <= 12:
            return (hour % 12 + 12 * (match[3] == "p")) * 60 + minute
        if not match[3] and hour * 60 + minute <= DAY_MINUTES:
            return (hour * 60 + minute) % DAY_MINUTES
    raise ValueError(f'"{value}" is not a time of day. Write it like "06:00" or "6pm"')


def _day(text: str) -> int:
    text = text.strip()
    for number, name in enumerate(DAY_NAMES):
        if len(text) >= 3 and name.startswith(text):
            return number
    raise ValueError(f'"{text}" is not a day. Use {", ".join(DAYS)}, a range like "mon-fri", weekdays or weekends')


def parse_days(value: object) -> frozenset[int]:
    days: set[int] = set()
    items = value if isinstance(value, list) else str(value).split(",")
    for item in items:
        text = str(item).strip().lower()
        first, _, last = {"weekday": "mon-fri", "weekend": "sat-sun"}.get(text.rstrip("s"), text).partition("-")
        start = _day(first)
        days |= {(start + step) % 7 for step in range((_day(last or first) - start) % 7 + 1)}
    if not days:
        raise ValueError("no day is named. Leave it out for every day")
    return frozenset(days)


def format_seconds(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{round(seconds / 60)} min"
