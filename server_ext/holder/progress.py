"""How long the running node still takes, from its own progress bar."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mark:
    node_id: str
    done: float
    total: float
    time: float


class Progress:
    def __init__(self) -> None:
        self._marks: list[Mark] = []  # the first two that were seen, and the latest

    def restart(self) -> None:
        """Forget the pace, as after a pause."""
        self._marks = []

    def observe(self, mark: Mark | None) -> None:
        """Take the running node's latest mark, or None if its bar has not moved."""
        last = self._marks[-1] if self._marks else None
        if not mark:
            self.restart()
        elif not last or (mark.node_id, mark.total) != (last.node_id, last.total) or mark.done < last.done:
            self._marks = [mark]
        elif mark.done > last.done:
            # The first mark may lie before the loading, or before a pause, so the pace is taken from the second on.
            self._marks = [*self._marks[:2], mark]

    def step_s(self) -> float | None:
        marks = self._marks
        return (marks[2].time - marks[1].time) / (marks[2].done - marks[1].done) if len(marks) == 3 else None

    def left_s(self, now: float) -> float | None:
        """Return None with no pace to go by, and once the estimate has been overrun."""
        marks = self._marks
        step_s = self.step_s()
        left_s = step_s and marks[-1].time + step_s * (marks[-1].total - marks[-1].done) - now
        return left_s if left_s and left_s > 0 else None
