"""VRAM Broker for ComfyUI."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    from .nodes.extension import Extension

    return Extension()
