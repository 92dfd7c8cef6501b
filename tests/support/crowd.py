"""A ComfyUI with other packs in it, and prompts that use their nodes."""

import importlib
import uuid
from pathlib import Path

from rig.running import until

from .graphs import SAMPLER, changed, node, outputs, seeds, stock

OTHER, SHOWN = "30", "31"


def with_short_clip(comfy):
    (comfy.folder / "custom_nodes" / "short_clip.py").symlink_to(Path(__file__).with_name("short_clip.py"))
    return comfy


def with_other_packs(comfy):
    (comfy.folder / "custom_nodes" / "other-packs").symlink_to(Path(__file__).with_name("other_packs"))
    (libraries := comfy.folder / "libraries").mkdir()
    for name in ("httpx", "httpcore", "h11"):  # which such a pack would install
        (libraries / name).symlink_to(importlib.import_module(name).__path__[0])
    comfy.env["PYTHONPATH"] = str(libraries)
    return comfy


def other(name, key=OTHER, **inputs):
    """Return one of their nodes, never cached, with its text on show."""
    return {
        key: node(f"Other{name}", seed=next(seeds), **inputs),
        f"{int(key) + 1}": node("PreviewAny", source=[key, 0]),
    }


def asking(how, url, llm, key=OTHER, **inputs):
    name = "AskAwaited" if how in ("aiohttp", "awaited thread") else "Ask"
    return other(name, key, url=url, llm=llm, how=how, **inputs)


def slow_render(step_ms, steps=16, **sampler):
    """Return a stock render with a fixed seed, whose latent's digest is on show."""
    graph = stock() | {"20": node("OtherSlowModel", model=["3", 0], mib=step_ms, seed=next(seeds))}
    return changed(graph, SAMPLER, model=["20", 0], seed=1, steps=steps, **sampler) | other(
        "Digest", after=[SAMPLER, 0]
    )


def shown(result, key=SHOWN):
    return outputs(result)[key]["text"][0]


class Gate:
    """A place where a prompt stands still, and counts as busy, until the test opens it or presses Cancel."""

    def __init__(self, comfy):
        self.name = uuid.uuid4().hex
        self._comfy = comfy

    def node(self, key="60", **inputs):
        """Return a node that waits here, and then passes `after` on. With after=[SAMPLER, 0], the lease is held."""
        return other("Gate", key, gate=self.name, **inputs)

    def in_sampler(self, graph, call=0, sampler=SAMPLER):
        """Return the prompt with its sampler held inside one model call. It can pause before the next one."""
        key = f"gate-{self.name}"
        gated = node("OtherGatedModel", model=graph[sampler]["inputs"]["model"], gate=self.name, mib=call)
        return changed(graph | {key: gated}, sampler, model=[key, 0])

    def _state(self, **asked):
        return self._comfy.post("/other-packs/gates", asked).json()

    def is_reached(self):
        return self.name in self._state()["reached"]

    def reached(self):
        until(self.is_reached, "the prompt is at the gate")

    def open(self):
        self._state(open=[self.name])

    def open_once_recalled(self):
        """Open when the pack has heard that someone waits for the GPU."""
        until(lambda: self._state()["recalled"], "ComfyUI has heard the recall")
        self.open()
