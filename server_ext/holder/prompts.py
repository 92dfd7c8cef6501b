"""Reading a prompt's JSON, which holds our nodes' settings even when ComfyUI has the nodes cached."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

Graph = Mapping[str, dict[str, Any]]

WHOLE = "whole device"
AUTO = "auto"
FIXED = "fixed"
LEARNT = "learnt"
DEFAULT_NEED_GB = 8.0
NUMBER = int, float


@dataclass(frozen=True)
class Terms:
    """The widgets of an AcquireGPU."""

    need: str = WHOLE
    need_gb: float = DEFAULT_NEED_GB
    priority: int = 10
    wait_s: float = 3600


@dataclass(frozen=True)
class Combined:
    """The terms that satisfy every AcquireGPU of a prompt."""

    whole: bool
    auto: bool
    fixed_mib: int
    priority: int
    wait_s: float
    learnt: bool = False  # `fixed_mib` was measured, so it covers weights for which there is no estimate
    best_effort: bool = False  # a model that cannot be unloaded stays, with a warning

    def need_mib(self, estimate_mib: int | None) -> int | None:
        if self.whole or (self.auto and estimate_mib is None and not self.learnt):
            return None
        return max(self.fixed_mib, (estimate_mib or 0) if self.auto else 0)

    def can_grow_from(self, earlier: Combined, *, something_stayed: bool) -> bool:
        """Whether a lease on the earlier terms can serve these as it is, or by growing."""
        if earlier.best_effort and not self.best_effort and (something_stayed or not earlier.whole):
            return False
        no_larger = not earlier.whole and self.auto >= earlier.auto and self.fixed_mib >= earlier.fixed_mib
        return self.priority == earlier.priority and (self.whole or no_larger)


def is_link(value: object) -> TypeGuard[list[Any]]:
    """A widget's value may be a list too."""
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], NUMBER)


def nodes_of(graph: Graph, class_type: str) -> dict[str, dict[str, Any]]:
    """Return the inputs of each node of a class, by node id."""
    return {key: node.get("inputs", {}) for key, node in graph.items() if node.get("class_type") == class_type}


def consumers(graph: Graph, node_id: str) -> list[tuple[str, int]]:
    """Return the class of each node that is fed by this one, with the output that feeds it."""
    return [
        (node.get("class_type", ""), value[1])
        for node in graph.values()
        for value in node.get("inputs", {}).values()
        if is_link(value) and value[0] == node_id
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


def combined(terms: Iterable[Terms]) -> Combined:
    each = list(terms) or [Terms()]
    return Combined(
        whole=any(one.need not in (AUTO, FIXED) for one in each),
        auto=any(one.need == AUTO for one in each),
        fixed_mib=max((math.ceil(one.need_gb * 1024) for one in each if one.need == FIXED), default=0),
        priority=max(one.priority for one in each),
        wait_s=max(one.wait_s for one in each),
    )


def behind(graph: Graph, node_ids: Iterable[str]) -> frozenset[str]:
    """Return the nodes that these feed, directly or through others."""
    found: set[str] = set()
    front = list(node_ids)
    fed: dict[str, list[str]] = {}
    for key, node in graph.items() if front else ():
        for value in filter(is_link, node.get("inputs", {}).values()):
            fed.setdefault(value[0], []).append(key)
    while front:
        new = set(fed.get(front.pop(), ())) - found
        found |= new
        front += new
    return frozenset(found)


def leading_to(graph: Graph, node_ids: Iterable[str]) -> Graph:
    """Return these nodes and all that they depend on, each after its sources. ComfyUI runs no others."""
    ordered: dict[str, dict[str, Any]] = {}
    seen: set[str] = set()
    ahead = [(node_id, False) for node_id in node_ids]
    while ahead:
        node_id, sources_are_done = ahead.pop()
        if sources_are_done:
            ordered[node_id] = graph[node_id]
        elif node_id in graph and node_id not in seen:
            seen.add(node_id)
            ahead.append((node_id, True))
            ahead += [(value[0], False) for value in graph[node_id].get("inputs", {}).values() if is_link(value)]
    return ordered
