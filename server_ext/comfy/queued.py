"""Prompts that have not run yet: which of their nodes will, and what cheap core nodes will give them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import execution
from server import PromptServer

import nodes as comfy_nodes

from ..holder.prompts import Graph, is_link

Inputs = dict[str, list[Any]]  # as a node that takes lists gets them
Outputs = list[list[Any]]

CANCELLED: type[BaseException] = management.InterruptProcessingException  # an Exception in older versions

LOADERS = {"LoadImage": "image", "LoadImageOutput": "image", "LoadImageMask": "image", "LoadVideo": "file"}
# Core nodes that need no weights, change nothing, and give the same each time.
RUNS_EARLY = {
    *LOADERS,
    *("GetVideoComponents", "EmptyImage", "ImageBatch", "BatchImagesNode", "RepeatImageBatch", "ImageFromBatch"),
    *("ImageScale", "ImageScaleBy", "ImageScaleToTotalPixels", "ImageScaleToMaxDimension", "ResizeImageMaskNode"),
    *("ResizeAndPadImage", "FluxKontextImageScale", "ResizeImagesByShorterEdge", "ResizeImagesByLongerEdge"),
    *("ImageCrop", "ImageCropV2", "CenterCropImages", "PrimitiveBoundingBox", "ImagePadForOutpaint", "GetImageSize"),
    *("ImageRotate", "ImageFlip", "ImageInvert", "ImageStitch", "JoinImageWithAlpha", "SplitImageWithAlpha"),
    *("InvertMask", "CropMask", "SolidMask", "MaskToImage", "ImageToMask", "CreateList"),
    *("PrimitiveString", "PrimitiveStringMultiline", "PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean"),
    *("StringConcatenate", "StringFormat", "StringSubstring", "StringLength", "StringTrim", "StringReplace"),
    *("StringContains", "StringCompare", "CaseConverter", "RegexMatch", "RegexExtract", "RegexReplace"),
    *("JsonExtractString", "PreviewAny"),
}


@dataclass(frozen=True)
class Prompt:
    id: str
    graph: Graph
    output_nodes: list[str]

    def nodes_to_run(self) -> list[str]:
        return list(dict.fromkeys(found for node in self.output_nodes for found in _upstream(self.graph, node, set())))


def _upstream(graph: Graph, node_id: str, seen: set[str]) -> Iterator[str]:
    """Yield all that a node depends on, and then the node, with numbered inputs in their order."""
    if node_id in graph and node_id not in seen:
        seen.add(node_id)
        inputs = graph[node_id].get("inputs", {})
        for name in sorted(inputs, key=lambda name: (len(name), name)):
            if is_link(inputs[name]) and inputs[name]:
                yield from _upstream(graph, inputs[name][0], seen)
        yield node_id


def waiting() -> list[Prompt]:
    """Return the queue, in the order in which it will run."""
    queue = PromptServer.instance.prompt_queue
    with queue.mutex:
        return [Prompt(item[1], item[2], list(item[4])) for item in sorted(queue.queue, key=lambda item: item[0])]


def files_behind(graph: Graph, node_id: str, name: str) -> list[str]:
    """Return the files that a node's input is loaded from, or none if it passes a node that may make it anew."""
    link = graph.get(node_id, {}).get("inputs", {}).get(name)
    sources = [graph[source] for source in _upstream(graph, link[0], set())] if is_link(link) else []
    if any(node["class_type"] not in RUNS_EARLY for node in sources):
        return []
    return [str(node["inputs"][LOADERS[node["class_type"]]]) for node in sources if node["class_type"] in LOADERS]


def _finished(work: Any) -> Any:
    """Return the result of a coroutine that waits for nothing. The executor's loop is blocked by our node."""
    with contextlib.closing(work):
        try:
            work.send(None)
        except StopIteration as end:
            return end.value
    raise RuntimeError("the node waits")


class EarlyRun:
    """Runs parts of one waiting prompt, outside ComfyUI's cache. `own` stands in for the pack's nodes, by class."""

    def __init__(self, prompt: Prompt, own: Mapping[str, Callable[[Inputs], Outputs]]) -> None:
        self._prompt = prompt
        self._own = own
        self._outputs: dict[str, Outputs] = {}

    def blocker(self, node_id: str) -> str | None:
        """Return the name of the nearest node before this one that cannot run early."""
        graph = self._prompt.graph
        kinds = [graph[source]["class_type"] for source in _upstream(graph, node_id, set())]
        kind = next((kind for kind in reversed(kinds) if kind not in RUNS_EARLY and kind not in self._own), None)
        return kind and str(comfy_nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind, kind))

    def outputs(self, node_id: str) -> Outputs:
        """Run a node that has no blocker."""
        if node_id not in self._outputs:
            node = self._prompt.graph[node_id]
            kind = node["class_type"]
            given = node.get("inputs", {})
            node_class = comfy_nodes.NODE_CLASS_MAPPINGS[kind]
            inputs, links, v3_data = execution.get_input_data(given, node_class, node_id)
            inputs |= {name: self.outputs(given[name][0])[given[name][1]] for name in links}
            self._outputs[node_id] = (
                self._own[kind](inputs) if kind in self._own else self._run(node_id, node_class(), inputs, v3_data)
            )
        return self._outputs[node_id]

    def _run(self, node_id: str, node: Any, inputs: Inputs, v3_data: Any) -> Outputs:
        call = execution._async_map_node_over_list(
            self._prompt.id, node_id, node, inputs, node.FUNCTION, v3_data=v3_data
        )
        return list(execution.get_output_from_returns(_finished(call), node)[0])


def never_trust_fingerprints(class_type: str) -> None:
    """Keep a node running each time, even in a prompt from a saved PNG, which carries an old fingerprint."""

    def forget(request: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(LookupError, AttributeError, TypeError):  # ComfyUI reports a malformed prompt
            for node in request["prompt"].values():
                if node["class_type"] == class_type:
                    node.pop("is_changed", None)
        return request

    PromptServer.instance.add_on_prompt_handler(forget)
