"""Telling of a device's new level, in a notice and by the user's command."""

from __future__ import annotations

import os
from dataclasses import asdict

from ..config.units import format_mib
from ..core.effects import LevelChanged
from ..core.levels import LEVELS
from ..system.processes import start_detached
from .broker import Broker
from .feed import log


def announce(broker: Broker, change: LevelChanged) -> None:
    device = broker.overview().devices.get(change.device)
    if device is None or (change.previous, change.level) == ("unknown", "ok"):
        return
    reading = device.reading
    free = f"{format_mib(reading.free_mib)} of {format_mib(reading.total_mib)} free"
    text = f"Memory use on {reading.name} is {change.level}" + ("." if reading.free_mib is None else f": {free}.")
    rising = change.level in LEVELS[1:] and change.previous not in LEVELS[LEVELS.index(change.level) :]
    broker.feed.tell("level", text, warning=rising, leased=device.holder is not None, **asdict(change))
    if command := broker.config.levels.command:
        _run(command, device=change.device, level=change.level, message=text)


def _run(command: list[str], **values: str) -> None:
    for name, value in values.items():
        command = [argument.replace(f"{{{name}}}", value) for argument in command]
    variables = {f"VRAM_BROKER_{name.upper()}": value for name, value in values.items()}
    try:
        start_detached(command, env=os.environ | variables)
    except OSError as error:
        log.warning("The command in [levels] cannot be run: %s.", error.strerror)
