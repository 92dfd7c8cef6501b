"""A placement in words, with settings to paste. Cards are named by id, since programs number them differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.units import format_mib
from ...core.facts import Reading
from ...system import invocation, shells
from . import fit

WORKING_MIB = 1024  # cache and buffers at a context of a few thousand tokens
USUAL_QUANTIZATION = "Q4_K_M"


@dataclass(frozen=True)
class Subject:
    name: str
    weights_mib: int
    quantization: str = ""
    seen_mib: int | None = None  # what it holds now, if it is loaded
    is_bare_size: bool = False  # the user's own figure, which is taken as it is

    def need_mib(self, weights_mib: int | None = None) -> int:
        if weights_mib is None and self.seen_mib:
            return self.seen_mib
        return (weights_mib or self.weights_mib) + (0 if self.is_bare_size else WORKING_MIB)


def _settings(shares: Mapping[str, int], cards: Sequence[Reading]) -> dict[str, str]:
    if not all(device.startswith("GPU-") for device in shares):
        return {}
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(shares)}
    total = sum(shares.values())
    split = ",".join(f"{mib / total:.3f}" for mib in shares.values())
    splitting = ["layer", "--tensor-split", split] if len(shares) > 1 else ["none"]
    llama = ["llama-server", "--models-preset", "presets.ini", "--n-gpu-layers", "999", "--split-mode", *splitting]
    others = sorted((card for card in cards if card.id not in shares), key=lambda card: (-fit.room_mib(card), card.id))
    comfyui = invocation.of_comfyui() or (["python", "main.py"] if shells.of_the_user() is shells.Shell.POSIX else [])
    return {
        "ollama": shells.command_line(["ollama", "serve"], visible),
        "llama.cpp": shells.command_line(llama, visible),
        "comfyui": shells.command_line(
            comfyui, {"CUDA_VISIBLE_DEVICES": others[0].id if others else next(iter(shares))}
        ),
        "config": "devices = [" + ", ".join(f'"{device}"' for device in shares) + "]",
    }


def make_plan(subject: Subject, cards: Sequence[Reading]) -> dict[str, Any]:
    cards = sorted(cards, key=lambda card: (-fit.room_mib(card), card.id))
    shares = fit.place(subject.need_mib(), cards)
    smaller = None
    fits = "no" if not shares else "one card" if len(shares) == 1 else "split"
    bits = fit.bits_of(subject.quantization)
    if not shares:
        options = fit.smaller_quantizations(subject.weights_mib, bits or fit.BITS_PER_WEIGHT[USUAL_QUANTIZATION])
        for name, weights_mib in options.items():
            if shares := fit.place(subject.need_mib(weights_mib), cards):
                smaller = {"quantization": name, "need_mib": subject.need_mib(weights_mib)}
                smaller["assumed_from"] = None if bits else USUAL_QUANTIZATION
                break
    basis = "measured" if subject.seen_mib else "as given" if subject.is_bare_size else "an estimate"
    return {
        "model": subject.name,
        "need_mib": subject.need_mib(),
        "basis": basis,
        "fits": fits,
        "smaller": smaller,
        "cards": [
            {
                "id": card.id,
                "name": card.name,
                "total_mib": card.total_mib,
                "model_mib": shares.get(card.id, 0),
                "percent_after": int(
                    100 * (1 - ((card.free_mib or 0) - shares.get(card.id, 0)) / (card.total_mib or 1))
                ),
            }
            for card in cards
        ],
        "settings": _settings(shares, cards) if shares else {},
    }


def _verdict(plan: Mapping[str, Any]) -> str:
    smaller = plan["smaller"]
    if plan["fits"] == "one card":
        return f"It fits on {plan['cards'][0]['name']} alone."
    if plan["fits"] == "split":
        return "It fits only when split by free memory:"
    if not smaller:
        return "It does not fit, and no smaller quantization would. Choose a smaller model, or run part on the CPU."
    assumed = f", if this one is {smaller['assumed_from']}" if smaller["assumed_from"] else ""
    return (
        f"It does not fit. {smaller['quantization']} would, at an estimated {format_mib(smaller['need_mib'])}{assumed}:"
    )


def render(plan: Mapping[str, Any]) -> str:
    basis = {"an estimate": f"an estimate: its weights and {format_mib(WORKING_MIB)}; a long context takes more"}
    lines = [f"{plan['model']} needs {format_mib(plan['need_mib'])} ({basis.get(plan['basis'], plan['basis'])})."]
    lines += [_verdict(plan), ""]
    for card in plan["cards"]:
        use = f"{format_mib(card['model_mib'])} of the model" if card["model_mib"] else "none of the model"
        lines.append(f"  {card['name']} ({card['id']}): {use}, an estimated {card['percent_after']}% full")
    if spare := [card for card in plan["cards"] if not card["model_mib"]] if plan["settings"] else []:
        lines += ["", f"ComfyUI can have {spare[0]['name']} to itself, and then nothing is ever unloaded."]
    elif plan["settings"]:
        lines += ["", "ComfyUI shares a card with it, so it is unloaded for renders."]
    titles = {
        "ollama": "Ollama",
        "llama.cpp": "llama.cpp",
        "comfyui": "ComfyUI",
        "config": "The server's table in the config",
    }
    for key, setting in plan["settings"].items():
        lines += ["", f"{titles[key]}:", f"  {setting}"]
    if plan["settings"] and shells.of_the_user() is not shells.Shell.POSIX:
        lines += [
            "",
            "Quit Ollama in the tray first. Give each program a window of its own, as the variable stays set.",
        ]
        lines += [] if invocation.of_comfyui() else ["Start ComfyUI, or ComfyUI Desktop, from the window of its line."]
    return "\n".join(lines)
