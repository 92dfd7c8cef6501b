"""Reading a prompt's JSON, which holds our nodes' settings even when ComfyUI has the nodes cached."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Graph = Mapping[str, dict[str, Any]]

WHOLE, AUTO, FIXED = "whole device", "auto", "fixed"
DEFAULT_NEED_GB = 8.0


@dataclass(frozen=True)
class Terms:
    """The widgets of an AcquireGPU."""

    need: str = WHOLE
    need_gb: float = DEFAULT_NEED_GB
    priority: int = 10
    wait_s: float = 3600

    def need_mib(self, estimate_mib: int | None) -> int | None:
        return {AUTO: estimate_mib, FIXED: math.ceil(self.need_gb * 1024)}.get(self.need)


def is_link(value: object) -> bool:
    return isinstance(value, list)


def nodes_of(graph: Graph, class_type: str) -> dict[str, dict[str, Any]]:
    """Return the inputs of each node of a class, by node id."""
    return {key: node.get("inputs", {}) for key, node in graph.items() if node.get("class_type") == class_type}


def consumers(graph: Graph, node_id: str) -> list[tuple[str, int]]:
    """Return the class of each node that is fed by this one, with the output that feeds it."""
    return [
        (node.get("class_type", ""), value[1])
        for node in graph.values()
        for value in node.get("inputs", {}).values()
        if is_link(value) and len(value) == 2 and value[0] == node_id
    ]


def declared_terms(graph: Graph) -> dict[str, Terms]:
    """Return each AcquireGPU's terms. A need that comes over a link is not known, so it is the whole device."""
    terms = {}
    for node_id, inputs in nodes_of(graph, "AcquireGPU").items():
        literal = {k: v for k, v in inputs.items() if k in Terms.__dataclass_fields__ and not is_link(v)}
        if is_link(inputs.get("need_gb")) and literal.get("need") == FIXED:
            literal["need"] = WHOLE
        terms[node_id] = Terms(**literal)
    return terms


def combined(terms: Iterable[Terms], estimate_mib: int | None) -> tuple[int | None, int, float]:
    """Return the need, priority and wait that satisfy all the terms."""
    each = list(terms) or [Terms()]
    needs = [one.need_mib(estimate_mib) for one in each]
    need = None if None in needs else max(mib or 0 for mib in needs)
    return need, max(one.priority for one in each), max(one.wait_s for one in each)
