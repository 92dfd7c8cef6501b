"""The renewals that are open, each waiting for something that its holder must hear."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from ...core import effects as fx
from ...core import events as ev
from ..broker import Broker


class Renewals:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._open: dict[asyncio.Event, str] = {}  # with their leases' ids
        broker.watch(fx.Recall, self._wake)
        broker.watch(fx.StrangerCame, self._wake)
        broker.watch(fx.LeaseEnded, self._wake)
        broker.watch(ev.Stopping, self._wake)

    def _wake(self, cause: fx.Recall | fx.StrangerCame | fx.LeaseEnded | ev.Stopping) -> None:
        for news, lease_id in self._open.items():
            if isinstance(cause, ev.Stopping) or cause.lease_id == lease_id:
                news.set()

    @contextlib.contextmanager
    def open(self, lease_id: str, *, idle: bool) -> Iterator[asyncio.Event]:
        """Keep a lease from expiring. The event is set when there is news."""
        news = asyncio.Event()
        self._open[news] = lease_id
        self._broker.dispatch(ev.RenewOpened(lease_id, idle))
        try:
            yield news
        finally:
            del self._open[news]
            self._broker.dispatch(ev.RenewClosed(lease_id))
