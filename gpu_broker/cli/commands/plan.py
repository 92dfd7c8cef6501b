"""vram-broker plan"""

from __future__ import annotations

import asyncio
import contextlib
import glob
import json
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ...client import BrokerError, Client, Json
from ...config.config_file import config_path, load_config
from ...config.units import parse_size_mib, to_mib
from ...core.facts import HOST, Reading
from ...devices import Devices
from ...errors import UserError
from ...servers.base import ServerError
from ..advice.plan import Subject, make_plan, render
from ..advice.survey import adapters_for
from .status import address_text

QUANTIZATION = re.compile(r"(?<![a-z0-9])(I?Q\d(?:_[A-Z0-9]{1,3})*|B?F16)(?![a-z0-9])", re.IGNORECASE)


def _quantization_in(name: str) -> str:
    match = QUANTIZATION.search(name)
    return match[1] if match else ""


def _from_file(path: Path) -> Subject:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{path} is not a GGUF file.")
        parts = path.parent.glob(re.sub(r"\d{5}(?=-of-\d{5})", "?????", glob.escape(path.name)))
        return Subject(path.name, to_mib(sum(part.stat().st_size for part in parts)), _quantization_in(path.name))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


async def _from_servers(name: str) -> Subject:
    there: list[str] = []
    async with adapters_for(load_config(), config_path()) as adapters:
        for adapter in adapters:
            with contextlib.suppress(ServerError):
                offers = {offer.name: offer for offer in await adapter.catalog()}
                there += offers
                offer = offers.get(adapter.canonical(name))
                if offer is None:
                    continue
                seen = next((r.size_mib for r in (await adapter.look()).residents if r.name == offer.name), None)
                if not offer.file_mib:
                    raise UserError(f"{adapter} does not say how large {name} is. Give its GGUF file, or a size.")
                return Subject(offer.name, offer.file_mib, offer.quantization or _quantization_in(offer.name), seen)
    raise UserError(
        f'"{name}" is not a size like 15G, a GGUF file, or one of the models: {", ".join(there) or "none"}.'
    )


def _subject(text: str) -> Subject:
    with contextlib.suppress(ValueError):
        return Subject(f"A model of {text}", parse_size_mib(text), is_bare_size=True)
    path = Path(text).expanduser()
    if path.is_file() or (path.suffix.lower() == ".gguf" and path.name != text):
        return _from_file(path)
    return asyncio.run(_from_servers(text))


def _cards(devices: Sequence[Json]) -> list[Reading]:
    """Return the cards as they would be without the LLMs that a broker knows to be on them."""
    readings = [] if devices else Devices().read()
    for device in devices:
        if device["free_mib"] is not None and device["total_mib"]:
            free_mib = device["free_mib"] + sum(model["mib"] or 0 for model in device["models"])
            readings.append(
                Reading(device["id"], device["name"], device["total_mib"], min(free_mib, device["total_mib"]))
            )
    gpus = [reading for reading in readings if reading.id != HOST and reading.free_mib is not None]
    return gpus or [reading for reading in readings if reading.id == HOST]


def main(arguments: Namespace) -> int:
    subject = _subject(arguments.model)
    try:
        status = Client().status()
    except BrokerError:
        status = {"devices": [], "servers": []}
    plan = make_plan(subject, _cards(status["devices"]))
    text = "\n\n".join([render(plan), *map(address_text, status["servers"])])
    print(json.dumps(plan, indent=2) if arguments.json else text)
    return 0
