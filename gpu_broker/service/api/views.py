"""The broker's state as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ... import __version__
from ...config import settings
from ...config.addresses import listen_url
from ...core.arbiter import Arbiter
from ...core.facts import ModelKey, Server
from ...core.jobs import Job
from ...core.snapshot import DeviceView, ServerView, Snapshot
from ...core.waits import Wait
from ...servers.base import Adapter, Offer
from ..broker import Broker
from ..handovers import HandoverTimes
from ..http.server_ports import ServerPorts
from . import forecast

Json = dict[str, Any]


def _wall_time(moment: float | None) -> float | None:
    return None if moment is None else round(time.time() - time.monotonic() + moment, 3)


def _wait(wait: Wait | None) -> Json:
    return {"waiting_for": wait and wait.text, "reason": wait and wait.reason.value}


def job(entry: Job, prospect: forecast.Prospect | None = None) -> Json:
    view: Json = {
        "id": entry.id,
        "kind": entry.kind,
        "party": entry.party,
        "model" if entry.kind == "request" else "device": entry.subject,
        "priority": entry.priority,
        "state": entry.state,
        "queued_at": _wall_time(entry.queued),
        "started_at": _wall_time(entry.started),
        "ended_at": _wall_time(entry.ended),
        "error": entry.error or None,
    }
    if prospect:
        eta_s = None if prospect.eta_s is None else round(prospect.eta_s, 1)
        view |= {"place": prospect.place, "eta_s": eta_s} | _wait(prospect.wait)
    return view


def _device(device: DeviceView) -> Json:
    return asdict(device.reading) | {
        "level": device.level,
        "holder": device.holder,
        "handover": device.handover,
        "models": [key._asdict() | {"mib": mib} for key, mib in device.models.items()],
        "unplaced": [key._asdict() for key in device.unplaced],
        "leftovers": [{"client": it.name, "mib": it.mib, "state": it.status.value} for it in device.leftovers],
    }


def _server(broker: Broker, adapter: Adapter, view: ServerView, proxy: str) -> Json:
    server = view.state
    models = [
        {
            "name": model.resident.name,
            "size_mib": model.size_mib,
            "vram_mib": model.resident.vram_mib,
            "loading": model.resident.loading,
            "spilled": model.resident.spilled,
            "kept": model.kept,
            "stuck": model.resident.stuck or None,
        }
        for model in view.models
    ]
    return {
        "name": adapter.name,
        "kind": adapter.kind,
        "url": adapter.url,
        "proxy": proxy,
        "openai": f"{proxy}/v1",
        "has_had_chats": adapter.name in broker.proxy_use.chatted,
        "reachable": server.reachable,
        "problem": server.problem or None,
        "devices": "all" if server.rules.devices is None else sorted(server.rules.devices),
        "running": view.running,
        "models": models,
    }


def settings_in_force(broker: Broker) -> Json:
    return settings.in_force(broker.config, broker.settings.values, broker.servers.configs())


def after_eviction(state: Snapshot, owed_before: Sequence[ModelKey]) -> Json:
    """Return the restores that an eviction has cancelled, and the models that it has left."""
    left = {ModelKey(name, it.resident.name): it for name, server in state.servers.items() for it in server.models}
    owed = [debt.key for debt in state.owed]
    return {
        "dismissed": [key._asdict() for key in owed_before if key not in owed and key not in left],
        "stayed": [
            key._asdict() | {"kept": it.kept} for key, it in left.items() if state.servers[key.server].state.reachable
        ],
    }


def status(broker: Broker, ports: ServerPorts, times: HandoverTimes, *, queue_limit: int | None = None) -> Json:
    state = broker.arbiter.snapshot()
    return {
        "version": __version__,
        "pid": os.getpid(),
        "autostarted": broker.autostarted,
        "config": str(broker.config_path),
        "config_problem": broker.config_problem or None,
        "settings": {
            "values": settings_in_force(broker),
            "saved": broker.settings.values,
            "locked": list(settings.locked(broker.config)),
            "problem": broker.settings.problem or None,
        },
        "started_at": broker.started_at,
        "at_login": broker.at_login,
        "code": broker.code,
        "stopping": broker.is_leaving,
        "restarting": broker.lifetime.restart_asked,
        "url": listen_url(broker.config.listen),
        "proxied_for_others": broker.proxied_for_others,
        "refused": broker.refused.all(),
        "devices": [_device(device) for device in state.devices.values()],
        "servers": [
            _server(broker, adapter, state.servers[name], ports.url_of(name))
            for name, adapter in broker.adapters.items()
        ],
        "leases": [
            {
                "id": lease.id,
                "client": lease.client,
                "device": lease.device,
                "priority": lease.priority,
                "need_mib": lease.need_mib,
                "held_s": round(state.now - lease.granted),
                "idle": lease.idle_since is not None,
                "recalled": lease.recalled,
                "strangers": [key._asdict() for key in sorted(lease.strangers)],
            }
            for lease in state.leases
        ],
        "queue": [
            job(prospect.job, prospect)
            | {"port": broker.callers.port_of(prospect.job.id), "caller": broker.callers.name_of(prospect.job.id)}
            for prospect in forecast.prospects(state, queue_limit)
        ],
        "waiting": {"leases": state.room_requests, "requests": state.held_requests},
        "owed": [debt.key._asdict() | {"phase": debt.phase} | _wait(debt.wait) for debt in state.owed],
        "handovers": times.view(),
        "preferred": state.preferred,
        "grants": state.preferences,
        "window": state.window,
        "journal_problem": broker.journal_problem or None,
        "notices": list(broker.feed.recent)[-20:],
    }


def offer(arbiter: Arbiter, server: Server, model: Offer, listed_as: str) -> Json:
    resident = server.residents.get(listed_as)
    owed = arbiter.owed_recipe(ModelKey(server.rules.name, listed_as))
    recipe = resident.recipe if resident else owed or {}
    return asdict(model) | {
        "cloud": model.remote,
        "loaded": resident is not None,
        "owed": owed is not None,
        "spilled": bool(resident and resident.spilled),
        "options": recipe.get("options") or {},  # what a request must repeat if it is not to cause a reload
    }
