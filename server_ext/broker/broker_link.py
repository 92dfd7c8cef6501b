"""The holder's calls to the broker. Each wait shows on the running node, and ends on Cancel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from urllib.parse import quote

import psutil
import requests

from ...gpu_broker.cancellable import CancellableSession, run_cancellable
from ...gpu_broker.cli.summary import waiting_text
from ...gpu_broker.client import BrokerError, Client, Json, Lease, new_id
from ...gpu_broker.config.addresses import endpoint
from ...gpu_broker.core.facts import HOST
from ..comfy import host
from ..holder.llm_requests import LLMRequest
from ..holder.prompts import Combined
from . import last_status, launcher, pack_config

CLIENT = "comfyui"
LOOK_S = 3
NOT_A_NODES = "improve-"  # the jobs of the Improve button, which wait like any chat

# Each ends those before it, so that none waits for a slot behind another. Two threads may add theirs at once.
_announcements: list[requests.Response] = []
_bypassed_broker: float | None = None  # the start of the broker that a chat was last seen to go past


def on_wait(job: Json | None) -> None:
    host.check_cancel()
    if job and "waiting_for" in job:
        with host.logging_errors("show what a node waits for"):  # or the wait would end, and the LLM stay
            host.show(waiting_text(job))


def obtain(
    lease: Lease | None,
    device: str | None,
    need_mib: int | None,
    terms: Combined,
    beside: Lease | None,
    on_change: Callable[[], None],
    *,
    resumes: bool,
) -> tuple[Lease, list[str]]:
    """Grow the lease or take a new one, and return it with the models that stepped aside."""

    def attempt(client: Client) -> tuple[Lease, list[Json]]:
        if lease and lease.is_held():
            try:
                return lease, lease.grow(need_mib, wait_s=terms.wait_s, on_wait=on_wait)
            except BrokerError as error:
                if error.code != "no_lease":
                    raise
        new = client.acquire(
            CLIENT,
            device=device,
            need_mib=need_mib,
            priority=terms.priority,
            wait_s=terms.wait_s,
            beside=beside,
            resumes=resumes,
            best_effort=terms.best_effort,
            on_wait=(lambda _: host.check_cancel()) if resumes else on_wait,  # the node says whom it is paused for
            on_change=on_change,
        )
        return new, new.evicted

    held, evicted = launcher.use(attempt, host.check_cancel)
    return held, [entry["model"] for entry in evicted]


def announce(request: LLMRequest, lease_id: str | None, check: Callable[[], None]) -> bool:
    """Wait until the request may be sent, and return True, or return False at once if our lease is in its way.

    `check` is called during the wait, and may raise to end it.
    """
    end_announcement()
    client = pack_config.client()
    job_id = new_id()
    given = {"X-Lease-Id": lease_id, "X-Source-Port": request.proxied_from_port, "Content-Type": request.content_type}
    given["Authorization"] = client.token and f"Bearer {client.token}"
    headers = {"X-Job-Id": job_id} | {name: str(value) for name, value in given.items() if value}
    path = f"/v1/calls/{quote(request.server, safe='')}{request.path}"

    def send(line: CancellableSession) -> requests.Response:
        return line.post(client.url + path, request.body, headers=headers, stream=True, allow_redirects=False)

    def watch(job: Json | None) -> None:
        check()
        on_wait(job)

    try:
        reply = run_cancellable(send, client.watcher(job_id, watch))
    except (requests.RequestException, BrokerError):
        return lease_id is None
    if reply.status_code == 200:
        _announcements.append(reply)
        return True
    reply.close()
    return reply.ok or lease_id is None


def end_announcement() -> None:
    with contextlib.suppress(IndexError):  # none is left, whichever thread took the last
        while True:
            _announcements.pop().close()


def _status() -> Json:
    """The broker looks at the servers and the cards before it answers."""
    return run_cancellable(lambda line: pack_config.client().call("GET", "/v1/status", timeout_s=LOOK_S, line=line))


def _listed(*parts: str) -> list[list[Json]]:
    """Return some of the status's lists, which are empty if the broker does not answer."""
    try:
        status = _status()
    except BrokerError:
        return [[] for _ in parts]
    return [status[part] for part in parts]


def servers() -> list[Json]:
    return _listed("servers")[0]


def room_is_wanted(lease_ids: Collection[str]) -> bool:
    return last_status.room_is_wanted(lease_ids, _status)


def outranks_waiters(lease_ids: Collection[str]) -> bool:
    return last_status.outranks_waiters(lease_ids)


def owes_a_direct_chat() -> bool:
    """Whether an LLM has stepped aside with chats that do not come through the broker, which so cannot hold them."""
    global _bypassed_broker
    try:
        status = _status()
    except BrokerError:
        return False
    if any(notice["type"] == "stranger" for notice in status["notices"]):  # as from a second chat program
        _bypassed_broker = status["started_at"]
    is_bypassed = _bypassed_broker == status["started_at"]
    direct = {server["name"] for server in status["servers"] if is_bypassed or not server["has_had_chats"]}
    return any(debt["server"] in direct for debt in status["owed"])


def has_strangers(lease: Lease) -> bool:
    return any(one["id"] == lease.id and one["strangers"] for one in _listed("leases")[0])


def taken_since_grant_mib(lease: Lease) -> int:
    """Return how much fuller the card is than at the grant. Where an LLM may be the cause, nothing can be said."""
    if lease.device == HOST:
        return 0
    for device in _listed("devices")[0]:
        is_known = device["free_mib"] is not None and not (device["models"] or device["unplaced"])
        if device["id"] == lease.device and is_known and lease.free_mib is not None:
            return int(lease.free_mib - device["free_mib"])
    return 0


def free_mib(device_id: str | None) -> int | None:
    """Return the figure that the broker sent last."""
    devices = (last_status.status or {}).get("devices", [])
    return next((device["free_mib"] for device in devices if device["id"] == device_id), None)


def _ports_to(proxies: Collection[int]) -> set[int]:
    ourselves = psutil.Process()
    ports: set[int] = set()
    for process in (ourselves, *ourselves.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            ports |= {one.laddr.port for one in process.net_connections() if one.raddr and one.raddr.port in proxies}
    return ports


def own_requests_held() -> list[str]:
    """Return the jobs that the proxy holds for a node in this process, or for a program that one has started."""
    if not last_status.waiting("requests"):
        return []
    known, queue = _listed("servers", "queue")
    ports = _ports_to({endpoint(url)[1] for url in (pack_config.client().url, *(one["proxy"] for one in known))})
    return [job["id"] for job in queue if job.get("port") in ports and not job["id"].startswith(NOT_A_NODES)]


def fail_requests(job_ids: Sequence[str], reason: str) -> None:
    for job_id in job_ids:
        with contextlib.suppress(BrokerError):
            pack_config.client().call("DELETE", f"/v1/jobs/{job_id}", {"reason": reason})
            host.warn(reason)
