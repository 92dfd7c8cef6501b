"""Habits of much-used packs, each of which once did harm beside VRAM Broker."""

import gc
import weakref

import comfy.model_management as management
import torch
from aiohttp import web
from comfy.model_patcher import ModelPatcher
from comfy_execution.graph import ExecutionBlocker
from server import PromptServer

from .parts import NUMBER, TEXT, Node, wait_at

COMFYUIS_LOADING = management.load_models_gpu
while hasattr(COMFYUIS_LOADING, "__wrapped__"):
    COMFYUIS_LOADING = COMFYUIS_LOADING.__wrapped__

kept = []


def net(mib):
    module = torch.nn.Module()
    module.layer = torch.nn.Module()
    module.layer.weight = torch.nn.Parameter(torch.empty(mib << 18), requires_grad=False)
    return module


def managed(mib, kind=ModelPatcher):
    """Return a model as ComfyUI's own loaders make one. It is built in ComfyUI's code, so far as the stack can tell."""
    build = eval("lambda make: make()", {"__name__": "comfy.sd"})
    return kind(build(lambda: net(mib)), management.get_torch_device(), torch.device("cpu"))


def fill(mib, device=None):
    torch.empty(mib << 20, dtype=torch.uint8, device=device or management.get_torch_device())


class Wildcard(str):
    """Fits every socket. With `__eq__` and no `__hash__`, it cannot be hashed."""

    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False


class Touchy:
    def __eq__(self, other):
        raise TypeError("It cannot be compared.")

    def __bool__(self):
        raise TypeError("It is neither true nor false.")


class OddTypes(Node):
    RETURN_TYPES = (Wildcard("*"), ["a", "list"], Wildcard("MODEL"), "TOUCHY")

    def run(self, **_):
        return "odd", "a", {"name": ["nothing"]}, Touchy()


class Context(Node):
    """Has sockets for models, and passes on whatever it is given."""

    TAKES = ("MODEL", "CLIP", "WANVIDEOMODEL")
    RETURN_TYPES = ("CONTEXT", *TAKES)

    def run(self, model=None, clip=None, wanvideomodel=None, **_):
        return {"model": model}, model, clip, wanvideomodel


class Unpack(Node):
    TAKES = ("CONTEXT",)
    RETURN_TYPES = ("MODEL",)

    def run(self, context, **_):
        return (context["model"],)


class UnpackDetector(Node):
    TAKES = ("CONTEXT",)
    RETURN_TYPES = ("MODEL", "SAM_MODEL")

    def run(self, context):
        return context["model"], None


class UpscaleModel(Node):
    RETURN_TYPES = ("*",)

    def run(self, **_):
        return (object(),)


class TiledUpscale(Node):
    TAKES = ("MODEL", "UPSCALE_MODEL")

    def run(self, **_):
        fill(100)
        return ("done",)


class SwitchedOff(Node):
    TAKES = RETURN_TYPES = ("WANVIDEOMODEL",)

    def run(self, **_):
        return (ExecutionBlocker(None),)


class PickGemini(Node):
    RETURN_TYPES = ("GEMINI_MODEL",)

    def run(self, **_):
        return (object(),)


class PickUnheardOf(Node):
    RETURN_TYPES = ("ACME_MODEL",)

    def run(self, **_):
        return ({"name": "acme-large", "temperature": 0.5},)


class PerFrame(Node):
    """Moves a small net to the card for each frame, or with `how` builds it anew."""

    def run(self, how="", **_):
        small = net(25)
        for _frame in range(25):
            (net(25) if how else small).to(management.get_torch_device())
        return ("done",)


class MoveTo(Node):
    def run(self, mib, how, **_):
        net(mib).to(how)
        return ("done",)


class AskForRoom(Node):
    def run(self, mib, **_):
        management.free_memory(mib << 20, management.get_torch_device())
        fill(mib)
        return ("done",)


class Fill(Node):
    """A video pack's sampler or decoder, which works in `mib` of the card."""

    TAKES = ("WANVIDEOMODEL",)

    def run(self, mib, **_):
        fill(mib)
        return ("done",)


class Rest(Node):
    """Has a video pack's socket, and never takes memory: a class that once has is protected from then on."""

    TAKES = ("WANVIDEOMODEL",)

    def run(self, **_):
        return ("done",)


class LoadAndFill(Node):
    """Loads a model through ComfyUI, and works in `mib` more. `how` stands for a combo that sets that amount."""

    def run(self, mib=0, how="", **_):
        management.load_models_gpu([model := managed(1)])
        fill(20_000 if how == "4x" else mib)
        return (type(model).__name__,)


class Heavy(Node):
    """Loads a model of `mib`, and gives it out, so that it stays."""

    RETURN_TYPES = ("*",)

    def run(self, mib, **_):
        management.load_models_gpu([model := managed(mib)])
        return (model,)


class RunOut(Node):
    """Needs more than any card has, or not, by a text that tells no workflows apart."""

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": TEXT, "seed": NUMBER}}

    def run(self, text, **_):
        management.load_models_gpu([managed(1)])
        fill(25_000 if text == "too much" else 1)
        return ("done",)


class LoraStack(Node):
    """Takes each LoRA as a dictionary, under a name that it does not declare."""

    RETURN_TYPES = TAKES = ("MODEL",)

    def run(self, model, **_):
        return (model.clone(),)


class Plot(Node):
    """Loads and drops eight models, and tells how many are still alive."""

    def run(self, **_):
        references = []
        for _cell in range(8):
            model = managed(1)
            management.load_models_gpu([model])
            references.append(weakref.ref(model.model))
            management.unload_all_models()
            del model
        gc.collect()
        return (str(sum(reference() is not None for reference in references)),)


class SlowToUnload(Node):
    """Loads a model whose unloading waits at the gate."""

    def run(self, gate, **_):
        class Slow(ModelPatcher):
            def detach(self, *arguments, **options):
                wait_at(gate)
                return super().detach(*arguments, **options)

        management.load_models_gpu([model := managed(300, Slow)])
        kept[:] = [model]
        return ("done",)


class Patch:
    def __init__(self, mib):
        self.patcher = managed(mib)

    def __call__(self, hidden, _options):
        return hidden

    def models(self):
        return [self.patcher]


class ModelPatch(Node):
    """Adds a patch with a model of its own, as core's Z-Image and Qwen ControlNets do."""

    RETURN_TYPES = TAKES = ("MODEL",)

    def run(self, model, mib, **_):
        model = model.clone()
        model.set_model_input_block_patch(Patch(mib))
        return (model,)


class Cling(Node):
    """Refers to loaded weights while it samples, so that they outlive an unloading, as with a ControlLora."""

    RETURN_TYPES = TAKES = ("MODEL",)

    def run(self, model, mib, **_):
        patch = Patch(mib)

        def sample(executor, *arguments, **options):
            weights = patch.patcher.model.layer.weight.data
            try:
                return executor(*arguments, **options)
            finally:
                del weights

        model = model.clone()
        model.set_model_input_block_patch(patch)
        model.add_wrapper_with_key("sampler_sample", "cling", sample)
        return (model,)


class ReplaceLoading(Node):
    """Puts a loading of its own in place, which calls nobody's wrapper."""

    RETURN_TYPES = TAKES = ("MODEL",)

    def run(self, model, **_):
        management.load_models_gpu = lambda *arguments, **options: COMFYUIS_LOADING(*arguments, **options)
        return (model,)


@PromptServer.instance.routes.post("/other-packs/load")
async def load_in_a_route(_):
    kept[:] = [managed(1)]
    management.load_models_gpu(kept)
    return web.json_response({})
