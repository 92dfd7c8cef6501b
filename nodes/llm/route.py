"""The way to a model through the broker's proxy, and one streamed request along it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

import requests

from ...gpu_broker.cancellable import CancellableSession, run_cancellable
from ...gpu_broker.cli.summary import waiting_text
from ...gpu_broker.client import BrokerError, Client, Json, new_id
from . import protocols
from .choosing import Choice
from .errors import BadReply, LLMError, ServerGone, Unanswered
from .questions import Try

REFUSED_FOR_ALL = (401, 403, 404)


@dataclass(frozen=True)
class Route:
    client: Client
    choice: Choice
    key: str | None = None  # with a token, the client sends that instead, and the broker adds the key
    lease_id: str | None = None
    priority: int | None = None
    job_prefix: str = ""

    def _send(self, line: CancellableSession, path: str, body: Json, job_id: str) -> requests.Response:
        optional = {
            "Authorization": self.key and f"Bearer {self.key}",
            "X-Lease-Id": self.lease_id,
            "X-Priority": self.priority,
        }
        headers = {"X-Restore": "no", "X-Job-Id": job_id} | {k: str(v) for k, v in optional.items() if v}
        path = f"/proxy/{quote(self.choice.server['name'], safe='')}{path}"
        return self.client.send(line, "POST", path, body, timeout_s=None, headers=headers, stream=True)

    def ask(
        self,
        sent: Try,
        on_wait: Callable[[str], None],
        *,
        patient: bool = False,
        into: protocols.Answer | None = None,
    ) -> protocols.Answer:
        """Return the answer. `on_wait` is told what is going on ten times a second, and may raise to hang up.

        For a patient caller, the time in the broker's queue does not count towards timeout_s; hold_s bounds it.
        A caller that wants to watch the answer grow gives an empty one as `into`.
        """
        answer = into or protocols.Answer()
        job_id = self.job_prefix + new_id()
        path, body = protocols.request(self.choice, sent)
        timeout_s = sent.settings.timeout_s
        deadline = time.monotonic() + timeout_s

        def watch(job: Json | None) -> None:
            nonlocal deadline
            doing = f"Waiting for {self.choice} to begin"
            if answer.pieces:
                doing = f"{self.choice} has written {answer.pieces} tokens"
            elif job and "waiting_for" in job:
                doing = waiting_text(job)
                if patient:
                    deadline = time.monotonic() + timeout_s
            on_wait(doing)
            if time.monotonic() >= deadline:
                raise Unanswered(f"No answer within the time limit of {timeout_s:g} s. {doing}.")

        def stream(line: CancellableSession) -> None:
            with self._send(line, path, body, job_id) as reply:
                try:
                    if reply.status_code != 200:
                        raise self._refusal(reply)
                    protocols.read(self.choice, reply.iter_lines(chunk_size=None), answer)
                except requests.RequestException:
                    raise protocols.broken(self.choice) from None

        run_cancellable(stream, self.client.watcher(job_id, watch))
        return answer

    def _refusal(self, reply: requests.Response) -> BrokerError | LLMError:
        text = reply.text.replace(self.key, "[key]") if self.key else reply.text
        message = str(protocols.failure(self.choice, text))
        code = reply.headers.get("X-Broker-Error")
        if code in ("own_lease", "stopping"):
            return BrokerError(message, reply.status_code, code)
        if code and reply.status_code == 502:
            return ServerGone(message)
        if (code and code != "cut") or reply.status_code in REFUSED_FOR_ALL:
            return LLMError(message)
        return BadReply(message)
