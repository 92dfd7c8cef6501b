"""Checks of the driver and the servers, each with its cure. None of them loads or evicts a model."""

from __future__ import annotations

import asyncio
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...config.schema import Config
from ...config.units import format_mib
from ...core.facts import HOST, Reading, Resident
from ...devices.amd import read_amd
from ...devices.nvidia import Nvidia
from ...servers.base import Adapter, Offer, ServerError, Stopped
from ...servers.discovery import candidates

SMALL_CARD_MIB = 8192
LOW_MEMORY = (
    "If ComfyUI itself runs out of memory, start it with --lowvram, or keep some free with --reserve-vram 1. "
    "The --medvram and --no-half-vae of many guides belong to another program."
)
DRIVER_CURE = (
    "With an NVIDIA card, install or update its driver, and restart. On Windows, the VRAM of AMD and Intel cards "
    "cannot be read. So the LLM is unloaded for every render, even if both would fit, and there are no VRAM warnings."
    if sys.platform == "win32"
    else 'With an NVIDIA card, make "nvidia-smi" work: install or update the driver and restart, or give the container '
    "the GPU. With no GPU, or one that shares the computer's RAM, there is nothing to fix."
)
VISION_CURE = 'Run "ollama pull qwen2.5vl:7b", or give a llama.cpp preset its mmproj file. Only captions need one.'


@dataclass(frozen=True)
class Finding:
    topic: str
    severity: Literal["ok", "warning", "error"]
    text: str
    cure: str = ""
    line: str = ""  # the command that the cure ends with, to be pasted whole


def _devices(readings: Sequence[Reading], nvidia: Nvidia) -> list[Finding]:
    gpus = [reading for reading in readings if reading.id != HOST]
    findings = []
    if nvidia.driver and not nvidia.problem:
        findings.append(Finding("driver", "ok", f"NVIDIA driver {nvidia.driver}."))
    if not gpus and (sys.platform == "darwin" or read_amd()):
        findings.append(Finding("driver", "ok", "The GPU shares the computer's RAM."))
    elif not gpus:
        text = f"No GPU's memory can be read ({nvidia.problem or 'none has memory of its own'}). Unloading still works."
        findings.append(Finding("driver", "warning", text, DRIVER_CURE))
    for gpu in gpus:
        if gpu.total_mib is None or gpu.free_mib is None:
            findings.append(Finding("driver", "warning", f"The memory of {gpu.name} cannot be read.", DRIVER_CURE))
            continue
        text = f"{gpu.name} ({gpu.id}): {format_mib(gpu.free_mib)} of {format_mib(gpu.total_mib)} free."
        findings.append(Finding("device", "ok", text, LOW_MEMORY if gpu.total_mib <= SMALL_CARD_MIB else ""))
    if not any(finding.cure == LOW_MEMORY for finding in findings):
        findings.append(Finding("comfyui", "ok", "ComfyUI needs no special flags.", LOW_MEMORY))
    return findings


def _settings(adapter: Adapter, readings: Sequence[Reading]) -> list[Finding]:
    config = adapter.config
    table = f"[servers.{adapter.name}]"
    findings = []
    if config.api_key_env and not config.api_key():
        text = f"{table} takes its key from a variable that is not set."
        findings.append(Finding("config", "error", text, "Set the variable that api_key_env names, and restart."))
    for command in filter(None, (config.stop, config.start)):
        if not shutil.which(command[0]):
            findings.append(Finding("config", "error", f"{table}: {command[0]} was not found.", "Give its full path."))
    ids = [reading.id for reading in readings]
    for device in sorted(config.rules(adapter.name).devices or ()):
        if device not in ids:
            text = f"{table} names the GPU {device}, which is not here, so its models may never be unloaded."
            findings.append(Finding("config", "warning", text, f"Use one of: {', '.join(ids)}."))
    return findings


def _why_stuck(adapter: Adapter, residents: Sequence[Resident]) -> str:
    kept = set(map(adapter.canonical, adapter.config.keep))
    return next(
        (it.stuck for it in residents if it.stuck and it.name not in kept), "" if residents else adapter.cannot_unload
    )


async def _server(adapter: Adapter) -> tuple[list[Finding], list[Offer]]:
    try:
        residents = (await adapter.look()).residents
        offers = await adapter.catalog()
        version = await adapter.version()
    except Stopped as error:
        if adapter.discovered:
            return [], []
        cure = f"Start it, or correct its url in {adapter.config_path}. Renders work without it."
        return [Finding("server", "warning", str(error), cure)], []
    except ServerError as error:
        return [Finding("server", "error", str(error), "Look at its own log, or restart it.")], []
    text = f"{adapter}: {adapter.kind} {version}".strip() + f", {len(offers)} models, {len(residents)} loaded."
    findings = [Finding("server", "ok", text)]
    if adapter.config.devices == []:
        findings.append(Finding("eviction", "ok", f"{adapter.name} does not use this computer's GPU."))
    elif stuck := _why_stuck(adapter, residents):
        findings.append(Finding("eviction", "error", f"{adapter.name} cannot unload its model for a render.", stuck))
    else:
        findings.append(Finding("eviction", "ok", f"{adapter.name} can unload its models for a render."))
    names = {adapter.canonical(offer.name) for offer in offers}
    fallbacks = [name for asked, smaller in adapter.config.fallbacks.items() for name in (asked, *smaller)]
    for name in dict.fromkeys([*adapter.config.keep, *fallbacks]):
        if adapter.canonical(name) not in names:
            text = f"[servers.{adapter.name}] names the model {name}, which the server does not have."
            findings.append(Finding("config", "warning", text, f"It has: {', '.join(sorted(names)) or 'none'}."))
    return findings, offers


async def examine(
    config: Config, config_path: Path, adapters: Sequence[Adapter], readings: Sequence[Reading], nvidia: Nvidia
) -> list[Finding]:
    findings = _devices(readings, nvidia)
    offers = []
    for adapter, (own, models) in zip(adapters, await asyncio.gather(*map(_server, adapters)), strict=True):
        findings += own + _settings(adapter, readings)
        offers += models
    if not any(finding.topic == "server" for finding in findings):
        where = f" at {', '.join(candidates(config))}" if config.servers is None and candidates(config) else ""
        kinds = "Ollama, llama-server, llama-swap, LM Studio, KoboldCpp or vLLM"
        cure = f"Start {kinds}. Name one that is elsewhere in {config_path}."
        findings.append(Finding("server", "warning", f"No LLM server was found{where}.", cure))
    if seeing := [offer.name for offer in offers if offer.vision and not offer.remote]:
        findings.append(Finding("vision", "ok", f"Vision models: {', '.join(seeing)}."))
    elif any(finding.topic == "eviction" for finding in findings):
        findings.append(Finding("vision", "warning", "No server reports a vision model.", VISION_CURE))
    if config.levels.command and not shutil.which(config.levels.command[0]):
        findings.append(
            Finding("config", "error", f"[levels]: {config.levels.command[0]} was not found.", "Give its full path.")
        )
    return findings
