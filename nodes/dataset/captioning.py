"""One run of Caption Folder.

The node's thread reads the pictures, one ahead of the requests, and does all that concerns ComfyUI and the files.
Other threads only ask, one for each of the server's slots.
"""

from __future__ import annotations

import errno
import threading
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from comfy.utils import ProgressBar

from ...gpu_broker.config.units import format_seconds
from ...gpu_broker.errors import UserError
from ...server_ext.broker import launcher
from ...server_ext.broker.pack_config import config
from ...server_ext.comfy import host
from ...server_ext.instance import holder
from ..answers.brackets import unescaped
from ..llm.asking import Asker, is_own_lease, route_to, spill_warning
from ..llm.errors import LLMError, NonAnswer, ServerGone, Unanswered
from ..llm.protocols import Answer
from ..llm.questions import Question, Try
from ..llm.settings import Settings
from ..llm.tries import Caption, try_twice
from ..styles import Layout
from . import media, texts
from .files import Dataset, Picture
from .recent import Recent
from .report import Report

BACKGROUND = 5
MOST_SLOTS = 64
FAILURES_IN_A_ROW = 10  # of the server or the disk, after which the fault is hardly the pictures'
TICK_S = 0.1
SHOW_S = 0.5
NO_ROOM = (errno.ENOSPC, errno.EROFS)

Asked = tuple[Picture, Question]


class FolderRun:
    def __init__(self, dataset: Dataset, settings: Settings, trigger: str, *, use_tags: bool) -> None:
        self.recent = Recent()
        self._dataset = dataset
        self._report = dataset.report
        self._settings = settings
        self._trigger = trigger
        self._use_tags = use_tags
        self._asker = Asker()
        self._unread = deque(dataset.to_do)
        self._ready: deque[Asked] = deque()
        self._flying: dict[Future[Caption], Asked] = {}
        self._slots: int | None = None  # a server tells only once the model is loaded
        self._stop = threading.Event()
        self._doing = ""
        self._done = 0
        self._failures = 0  # in a row
        self._model_failed = False
        self._pace_from: tuple[float, int] | None = None  # the first answer, which had to wait for a load
        self._shown_at = 0.0

    def run(self) -> Report:
        if self._unread:
            self._choice = self._asker.choose(self._settings, for_pictures=True)
            self._asker.prepare(self._choice)
            try:
                self._caption_all()
            except UserError as error:
                raise LLMError(f"{error}\nWhat is written is kept; run again to go on.\n{self._report}") from None
        self._dataset.finish(model_failed=self._model_failed)
        return self._report

    def _caption_all(self) -> None:
        total = len(self._unread)
        progress = ProgressBar(total)
        threads = ThreadPoolExecutor(MOST_SLOTS, "vram-broker-caption")
        try:
            while self._unread or self._ready or self._flying:
                host.check_cancel()
                while self._ready and len(self._flying) < (self._slots or 1):
                    asked = self._ready.popleft()
                    self._flying[threads.submit(self._ask, asked[1])] = asked
                if self._unread and not self._ready:
                    self._read(self._unread.popleft())
                    pause_s = 0.0
                else:
                    pause_s = TICK_S
                for future in wait(self._flying, pause_s, FIRST_COMPLETED).done:
                    self._take(future, self._flying.pop(future))
                if time.monotonic() - self._shown_at >= SHOW_S:
                    self._show(total)
                    progress.update_absolute(self._done)
            progress.update_absolute(self._done)
        finally:
            self._stop.set()
            threads.shutdown(wait=False)
            self._show(total)  # after Cancel too, so that its count is the last one

    def _read(self, picture: Picture) -> None:
        try:
            tags = texts.tags_in(self._dataset.tag_files(picture)) if self._use_tags else ""
            shown = media.read(picture.path, self._settings.max_side, host.check_cancel)
        except media.Unreadable as error:
            self._report.problems[picture.name] = str(error)
            self._done += 1
            return
        if shown.is_damaged:
            self._report.damaged.append(picture.name)
        settings = replace(self._settings, hint=texts.hint_with_tags(self._settings.hint, tags))
        self._ready.append((picture, Question(settings, shown.urls)))

    def _ask(self, question: Question) -> Caption:
        def check() -> None:
            if self._stop.is_set():
                raise CancelledError

        def on_wait(doing: str) -> None:
            check()
            self._doing = doing

        def send(sent: Try) -> Answer:
            check()
            return launcher.use(
                lambda client: route_to(self._choice, client, BACKGROUND).ask(sent, on_wait, patient=True),
                check,
            )

        return try_twice(question, self._choice, send)

    def _save(self, picture: Picture, question: Question, caption: Caption) -> None:
        is_name = bool(self._settings.subject) and question.style.layout not in (Layout.TAGS, Layout.BOORU)
        text = texts.with_trigger(unescaped(caption.text), self._trigger, is_name=is_name)
        if self._dataset.save(picture, text):
            self.recent.add(picture.name, text, question.pictures[0], caption.removed)
            self._report.trimmed += [picture.name] if caption.truncated else []

    def _take(self, future: Future[Caption], asked: Asked) -> None:
        picture, question = asked
        self._doing = ""
        if is_own_lease(future.exception()):
            host.show("Unloading ComfyUI's models to make room")
            holder.make_room_for_llm()
            self._ready.appendleft(asked)
            return
        try:
            self._save(picture, question, future.result())
            self._failures = 0
        except NonAnswer as error:
            self._report.problems[picture.name] = str(error)
            self._model_failed = True
        except Unanswered as error:
            self._failed(picture, str(error), fatal=isinstance(error, ServerGone))
        except OSError as error:
            self._failed(picture, f"Its caption cannot be written: {error.strerror}.", fatal=error.errno in NO_ROOM)
        self._done += 1
        if self._slots is None and not self._failures:
            self._slots = self._count_slots()
            self._pace_from = (time.monotonic(), self._done)
            self._report.warnings += spill_warning(self._choice)

    def _failed(self, picture: Picture, problem: str, *, fatal: bool = False) -> None:
        self._report.problems[picture.name] = problem
        self._model_failed = True
        self._failures += 1
        if fatal or self._failures >= FAILURES_IN_A_ROW:
            raise LLMError(
                f"Stopped at {picture.name}{'' if fatal else f', after {self._failures} failures in a row'}. {problem}"
            )

    def _count_slots(self) -> int:
        """Return the smaller of what the server and its config say. Ollama does not say, and has one by default."""
        server = (config().servers or {}).get(self._choice.server["name"])
        told = self._asker.slots(self._choice)
        return min(min(filter(None, (told, server.max_concurrent if server else None)), default=1), MOST_SLOTS)

    def _show(self, total: int) -> None:
        self._shown_at = now = time.monotonic()
        text = f"{self._done:,} of {total:,} done"
        if self._pace_from and self._pace_from[1] < self._done < total:
            each_s = (now - self._pace_from[0]) / (self._done - self._pace_from[1])
            text += f", about {format_seconds(each_s * (total - self._done))} left"
        cancelled = f"Cancelled after {self._report.written:,} of {total:,}. Run again to go on from there."
        host.texts.show(host.running_node(), f"{text}. {self._doing}".strip(), self.recent.shown(), cancelled)
