"""What the pack says on the canvas, and for how long.

ComfyUI's own live text cannot be taken back, makes its node grow, and turns addresses into links, so the page
shows ours. A text lasts while its node runs, or as long as the lease that it speaks of. An error or a Cancel replaces
it until the workflow runs again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .saved_results import KEY, SavedResults

REPEAT_S = 2.0  # for a page that was opened during a wait
CANCELLED = "Cancelled."


def _inside(value: object, *keys: str) -> Any:
    """An API prompt may carry anything in its extra data."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def tab_of(extra_data: object) -> str | None:
    """Return the page's name for the tab that queued a prompt. Two tabs have the same node ids, and may share an id."""
    workflow = _inside(extra_data, "extra_pnginfo", "workflow")
    return str(_inside(workflow, "extra", KEY, "tab") or _inside(workflow, "id") or "") or None


@dataclass
class _Text:
    words: str
    sent_at: float
    recent: Sequence[Mapping[str, str]] = ()
    is_about_lease: bool = False


class NodeTexts:
    def __init__(self, send: Callable[[dict[str, Any]], None], clock: Callable[[], float], package: str) -> None:
        self._send = send
        self._clock = clock
        self._package = package
        self._lock = threading.RLock()
        self._workflow: str | None = None  # as `tab_of` names it
        self._texts: dict[str, _Text] = {}
        self._if_cancelled: dict[str, str] = {}
        self._results = SavedResults()

    def _tell(self, node_id: str, words: str, **more: object) -> None:
        self._send({"type": "node_text", "workflow": self._workflow, "node": node_id, "text": words, **more})

    def fail(self, workflow: str | None, node_id: str, words: str) -> None:
        self._send({"type": "node_text", "workflow": workflow, "node": node_id, "text": words, "failed": True})

    def _drop(self, is_over: Callable[[str, _Text], bool]) -> None:
        with self._lock:
            for node_id in [node_id for node_id, text in self._texts.items() if is_over(node_id, text)]:
                del self._texts[node_id]
                self._tell(node_id, "")

    def prompt_taken(self, graph: Mapping[str, Any], extra_data: object) -> None:
        """Both must be the very objects that ComfyUI is about to run, since results are written into them."""
        workflow = _inside(extra_data, "extra_pnginfo", "workflow")
        with self._lock:
            self._drop(lambda _, text: text.is_about_lease)
            self._workflow = tab_of(extra_data)
            self._texts = {}
            self._if_cancelled = {}
            # ComfyUI repeats a cached node's result only once the render is over, and older versions never.
            recalled = self._results.prompt_started(graph, workflow if isinstance(workflow, dict) else None)
            self._send({"type": "prompt_started", "workflow": self._workflow, "recalled": recalled})

    def keep_result(self, node_id: str | None, shown: Mapping[str, Any]) -> None:
        """Have what an LLM node shows saved in the files of this prompt, and of those that reuse it."""
        self._results.keep(node_id or "", shown)

    def show(
        self, node_id: str | None, words: str, recent: Sequence[Mapping[str, str]] = (), if_cancelled: str = ""
    ) -> None:
        """`recent` are a folder's last captions, each with its title, text and thumbnail."""
        if node_id is None:
            return
        with self._lock:
            if if_cancelled:
                self._if_cancelled[node_id] = if_cancelled
            last = self._texts.get(node_id)
            text = _Text(words, self._clock(), list(recent))
            is_news = not last or (last.words, last.recent) != (text.words, text.recent)
            if is_news or (last and text.sent_at - last.sent_at >= REPEAT_S):
                self._texts[node_id] = text
                self._tell(node_id, words, recent=text.recent)

    def tie_to_lease(self, node_id: str) -> None:
        """Let the node's present text outlast the node."""
        with self._lock:
            if text := self._texts.get(node_id):
                text.is_about_lease = True

    def node_ended(self, node_id: str) -> None:
        if node_id in self._texts:
            self._drop(lambda other, text: other == node_id and not text.is_about_lease)

    def lease_ended(self) -> None:
        self._drop(lambda _, text: text.is_about_lease)

    def prompt_ended(self, messages: Sequence[tuple[str, Mapping[str, Any]]], is_ours: Callable[[str], bool]) -> None:
        """`messages` are those of ComfyUI's history, and `is_ours` judges a node's class."""
        with self._lock:
            self._drop(lambda _, text: not text.is_about_lease)
            for kind, about in messages:
                if kind == "execution_interrupted" and is_ours(about["node_type"]):
                    self._tell(about["node_id"], self._if_cancelled.get(about["node_id"], CANCELLED))
                elif kind == "execution_error" and (
                    is_ours(about["node_type"]) or about["exception_type"].startswith(f"{self._package}.")
                ):
                    self.fail(self._workflow, about["node_id"], f"Failed. {about['exception_message'].strip()}")
