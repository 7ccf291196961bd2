"""One informer for each source, which runs for as long as anybody uses it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client.metrics_core import Metric

from agent.cluster.client import Client
from agent.cluster.runtime.cache import State
from agent.cluster.runtime.informer import Informer, Source
from agent.telemetry.metrics import gauge_family


@dataclass
class _Shared:
    informer: Informer[Any]
    task: asyncio.Task[None]
    users: int = 0


class SharedInformers:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._informers: dict[Source, _Shared] = {}

    @property
    def running(self) -> list[Informer[Any]]:
        return [shared.informer for shared in self._informers.values()]

    @asynccontextmanager
    async def share(self, source: Source) -> AsyncIterator[Informer[Any]]:
        if source not in self._informers:
            informer: Informer[Any] = Informer(self._client, source)
            task = asyncio.create_task(informer.run(), name=f"informer {source.kind.resource}")
            self._informers[source] = _Shared(informer, task)
        shared = self._informers[source]
        shared.users += 1
        try:
            yield shared.informer
        finally:
            shared.users -= 1
            if not shared.users:
                del self._informers[source]
                shared.task.cancel()
                await asyncio.wait([shared.task])


def informer_families(informers: Iterable[Informer[Any]]) -> Iterator[Metric]:
    """The metrics of each resource show the worst of its informers."""
    by_resource: dict[str, list[Informer[Any]]] = {}
    for informer in informers:
        by_resource.setdefault(informer.source.kind.resource, []).append(informer)
    now = time.monotonic()
    yield gauge_family(
        "informer_staleness_seconds",
        "Time since the API server last told an informer anything. Up to 70 is normal.",
        ["resource"],
        (([name], now - min(i.contact_at for i in group)) for name, group in by_resource.items()),
    )
    yield gauge_family(
        "informer_synced",
        "1 while an informer is in sync, or knows that its CRD is not installed.",
        ["resource"],
        (
            ([name], all(i.state in (State.SYNCED, State.ABSENT) for i in group))
            for name, group in by_resource.items()
        ),
    )
