"""ComfyUI, as far as the pack reaches into it: devices, weights, the queue, Cancel and the screen."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch
from comfy_execution.utils import get_executing_context
from server import PromptServer

import nodes as comfy_nodes

from ..gpu_broker.core.facts import HOST
from ..gpu_broker.units import to_mib
from .prompts import Graph
from .torch_devices import device_id

EVENT = "vram-broker"
WEIGHT_TYPES = {"MODEL", "CLIP", "VAE", "CLIP_VISION", "CONTROL_NET", "UPSCALE_MODEL"}

log = logging.getLogger("vram-broker")


@dataclass(frozen=True)
class Weights:
    name: str
    mib: int
    movable: bool  # False where ComfyUI's place for idle weights is the device itself, as with --highvram


def own_device() -> str | None:
    """Return the device that ComfyUI samples on."""
    return device_id(management.get_torch_device())


def on_cpu() -> bool:
    return bool(management.get_torch_device().type == "cpu")


def needs_mib(models: Iterable[Any], memory_required: float) -> dict[str | None, int]:
    """Return what ComfyUI will want free on each device to load these models."""
    sizes: dict[str | None, float] = {}
    for model in models:
        device = device_id(model.load_device)
        if device != HOST or own_device() == HOST:
            sizes[device] = sizes.get(device, 0) + model.model_size()
    working = max(management.minimum_inference_memory(), memory_required + management.extra_reserved_memory())
    return {device: to_mib(1.1 * size + working) for device, size in sizes.items()}


def least_need_mib() -> int:
    return to_mib(management.minimum_inference_memory())


def loaded_weights() -> list[Weights]:
    return [
        Weights(type(model.model).__name__, to_mib(model.loaded_size()), model.offload_device != model.load_device)
        for model in management.loaded_models()
        if model is not None and (on_cpu() or model.load_device.type != "cpu")
    ]


def free_weights() -> None:
    """Unload directly: the /free route waits for the running prompt, and can lose its wake-up."""
    high_vram = management.vram_state is management.VRAMState.HIGH_VRAM  # some of its weights are on no list
    stuck = not on_cpu() and (high_vram or not all(weights.movable for weights in loaded_weights()))
    management.unload_all_models()
    management.soft_empty_cache()
    if stuck:  # they go only with the node cache, which the worker drops between prompts
        PromptServer.instance.prompt_queue.set_flag("free_memory", True)


def free_mib() -> int:
    device = management.get_torch_device()
    return to_mib(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else management.get_free_memory(device))


def tensors_mib() -> int:
    """Return what torch still has allocated on ComfyUI's GPU."""
    device = management.get_torch_device()
    return to_mib(torch.cuda.memory_allocated(device)) if device.type == "cuda" else 0


def prompts_remaining() -> int:
    return int(PromptServer.instance.prompt_queue.get_tasks_remaining())


def waiting_prompts() -> dict[str, Graph]:
    """Return the queue by prompt id, in the order in which it will run."""
    queue = PromptServer.instance.prompt_queue
    with queue.mutex:
        return {item[1]: item[2] for item in sorted(queue.queue, key=lambda item: item[0])}


def loads_weights(graph: Graph) -> bool:
    classes = (comfy_nodes.NODE_CLASS_MAPPINGS.get(node["class_type"]) for node in graph.values())
    return any(str(kind) in WEIGHT_TYPES for cls in classes for kind in getattr(cls, "RETURN_TYPES", ()))


def load_image(name: str) -> Any:
    return comfy_nodes.LoadImage().load_image(name)[0]


def check_cancel() -> None:
    management.throw_exception_if_processing_interrupted()


def running_node() -> str | None:
    context = get_executing_context()
    return context.node_id if context else None


def show(text: str) -> None:
    """Put live text on the node that is running."""
    if node_id := running_node():
        PromptServer.instance.send_progress_text(text, node_id)


def send(event: dict[str, Any]) -> None:
    PromptServer.instance.send_sync(EVENT, event)


def warn(text: str) -> None:
    """Warn in the log, on the running node and in a toast."""
    log.warning("VRAM Broker: %s", text)
    show(f"Warning: {text}")
    send({"type": "pack_warning", "text": text, "warning": True})
