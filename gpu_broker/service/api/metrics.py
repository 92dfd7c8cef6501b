"""Prometheus metrics, worked out from the state when they are asked for."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from ...config.units import MIB
from ...core.levels import LEVELS
from ..broker import Broker
from ..handovers import HandoverTimes

Samples = dict[tuple[str, ...], float]


def _family(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"vram_broker_{name}", text, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


class _Collector(Collector):
    def __init__(self, broker: Broker, times: HandoverTimes) -> None:
        self.broker = broker
        self.times = times

    def collect(self) -> Iterator[Metric]:
        state = self.broker.overview()
        devices = state.devices.items()
        servers = state.servers.items()
        readings = [device.reading for device in state.devices.values()]
        sizes: Samples = {(it.id,): it.total_mib * MIB for it in readings if it.total_mib is not None}
        free: Samples = {(it.id,): it.free_mib * MIB for it in readings if it.free_mib is not None}
        levels: Samples = {(n, level): d.level == level for n, d in devices for level in (*LEVELS, "unknown")}
        waiting: Samples = {("lease",): state.room_requests, ("request",): state.held_requests}
        up: Samples = {(name,): server.state.reachable for name, server in servers}
        yield _family("device_size_bytes", "A device's memory.", ["device"], sizes)
        yield _family("device_free_bytes", "A device's free memory; absent while unknown.", ["device"], free)
        yield _family("device_level", "1 for the level that a device is at.", ["device", "level"], levels)
        yield _family("device_leased", "1 while leased.", ["device"], {(n,): bool(d.holder) for n, d in devices})
        yield _family("server_up", "1 while a server answers.", ["server"], up)
        yield _family("server_models", "Resident models.", ["server"], {(n,): len(s.models) for n, s in servers})
        yield _family("server_requests", "Requests in flight.", ["server"], {(n,): s.running for n, s in servers})
        yield _family("waiting", "Waiters in the queue.", ["kind"], waiting)
        yield _family("restores_owed", "Models still to be restored.", [], {(): len(state.owed)})
        yield _family("jobs_total", "Jobs that ended.", ["kind", "state"], dict(state.job_totals.items()))
        events: Samples = {(kind,): count for kind, count in self.broker.feed.counts.items()}
        yield _family("events_total", "Evictions, restores, recalls and other events.", ["type"], events)
        yield SummaryMetricFamily("vram_broker_wait_seconds", "Time queued.", state.jobs_started, state.waited_s)
        text = "Time of hand-overs: unloading, the lease, loading, and reading the conversation again."
        handovers = SummaryMetricFamily("vram_broker_handover_seconds", text, labels=["phase"])
        for phase, seconds in self.times.total_s.items():
            handovers.add_metric([phase], self.times.counts[phase], seconds)
        yield handovers


def render(broker: Broker, times: HandoverTimes) -> bytes:
    return generate_latest(_Collector(broker, times))
