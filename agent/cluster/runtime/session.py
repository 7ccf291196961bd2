"""`Cluster`: the one object through which controllers reach the API server.

It can be used before `run` has found credentials, and across restarts of `run`: requests wait up
to their deadline, informers and elections for as long as it takes. Having no credentials is a
normal state, and nothing here ever makes the agent unready.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import structlog
from prometheus_client.metrics_core import Metric

from agent.aio.backoff import Backoff
from agent.cluster import identity
from agent.cluster.client import Call, Client
from agent.cluster.connection import RELOAD_SECONDS, Connection
from agent.cluster.errors import (
    ApiError,
    CredentialsError,
    ForbiddenError,
    NoCredentialsError,
    UnavailableError,
)
from agent.cluster.kinds import NODES, PODS, Kind, field_equals
from agent.cluster.records import Node, Pod
from agent.cluster.runtime.cache import State
from agent.cluster.runtime.informer import (
    FIRST_RETRY_SECONDS,
    LONGEST_RETRY_SECONDS,
    Informer,
    Object,
    Source,
)
from agent.cluster.runtime.lease import Election
from agent.cluster.runtime.recorder import Recorder
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics, gauge_family

log = structlog.get_logger()

T = TypeVar("T", bound=Object)
R = TypeVar("R")

# A kubeconfig can appear in five places, and nothing urgent depends on it: looking is enough.
FIRST_SEARCH_SECONDS, LONGEST_SEARCH_SECONDS = 0.25, 5.0
# Longer than any retry delay, so a call that keeps failing stays in the report.
PROBLEM_SHOWN_SECONDS = 120.0


@dataclass
class _Shared:
    informer: Informer[Any]
    task: asyncio.Task[None]
    users: int = 0


class Cluster:
    def __init__(self, kubeconfig: Path | None, node_name: str | None, metrics: Metrics) -> None:
        self._kubeconfig = kubeconfig
        self._node_name = node_name or os.environ.get("NODE_NAME")
        self._naming = asyncio.Lock()
        self._metrics = metrics
        self._connection = Connection(kubeconfig)
        self._informers: dict[Source, _Shared] = {}
        self._credentials_error: CredentialsError | None = None
        self._problems: dict[str, tuple[float, str]] = {}
        self._requests = metrics.counter(
            "api_requests_total", "Requests to the API server.", ["verb", "resource", "outcome"]
        )
        self._durations = metrics.histogram(
            "api_request_duration_seconds", "Time until the API server answered.", ["verb"]
        )
        self.client = Client(self._connection, self._observe)
        self.recorder = Recorder(self.client, metrics)

    async def run(self) -> None:
        try:
            with self._metrics.collecting(self._collect):
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._follow_credentials())
                    group.create_task(self.recorder.run(await self.node_name()))
        finally:
            await self._connection.close()

    async def node_name(self) -> str:
        """Unless the setting or $NODE_NAME gives it, this waits for credentials.

        With a token it also waits for the server, as all that needs the name would anyway.
        """
        backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, jitter=1)
        async with self._naming:
            while not self._node_name:
                try:
                    self._node_name = await identity.node_name(None, self.client)
                except UnavailableError:  # `report` shows it.
                    await asyncio.sleep(backoff.next())
        return self._node_name

    @overload
    def informer(
        self,
        kind: Kind,
        record: type[T],
        *,
        namespace: str = "",
        labels: str = "",
        fields: str = "",
    ) -> AbstractAsyncContextManager[Informer[T]]: ...

    @overload
    def informer(
        self,
        kind: Kind,
        record: type[T],
        *,
        namespace: str = "",
        labels: str = "",
        fields: str = "",
        transform: Callable[[T], R],
    ) -> AbstractAsyncContextManager[Informer[R]]: ...

    def informer(
        self,
        kind: Kind,
        record: type[Object],
        *,
        namespace: str = "",
        labels: str = "",
        fields: str = "",
        transform: Callable[[Any], Any] | None = None,
    ) -> AbstractAsyncContextManager[Informer[Any]]:
        """Share the informer for these arguments, which runs while anybody uses it.

        Entering does not wait for a list. With `transform`, only its result is kept of each record.
        """
        return self._share(Source(kind, record, namespace, labels, fields, transform))

    @asynccontextmanager
    async def own_pods(self) -> AsyncIterator[Informer[Pod]]:
        """The pods of this node. Entering waits for `node_name`."""
        fields = field_equals("spec.nodeName", await self.node_name())
        async with self.informer(PODS, Pod, fields=fields) as informer:
            yield informer

    @asynccontextmanager
    async def own_node(self) -> AsyncIterator[Informer[Node]]:
        """This node, under its name, once it has registered. Entering waits for `node_name`."""
        fields = field_equals("metadata.name", await self.node_name())
        async with self.informer(NODES, Node, fields=fields) as informer:
            yield informer

    def election(self, namespace: str, name: str) -> Election:
        return Election(self._kubeconfig, self._connection, namespace, name, self._metrics)

    def report(self) -> Report:
        credentials, error = self._connection.credentials, self._credentials_error
        normal = error is None or (isinstance(error, NoCredentialsError) and not self._kubeconfig)
        warnings = [] if normal else [str(error)]
        if credentials is None:
            summary = f"not connected: {error or 'looking for credentials'}"
            return Report(summary=summary, warnings=tuple(warnings))
        informers = [shared.informer for shared in self._informers.values()]
        recent = time.monotonic() - PROBLEM_SHOWN_SECONDS
        warnings += [problem for at, problem in self._problems.values() if at > recent]
        node = f"as node {self._node_name}" if self._node_name else "asking for the node's name"
        return Report(
            summary=f"{credentials.server}, {node}, with {credentials.source}",
            warnings=tuple(dict.fromkeys(warnings)),
            lines=tuple(map(_describe, informers)),
            details={
                "server": credentials.server,
                "credentials": credentials.source,
                "nodeName": self._node_name,
                "informers": [
                    {
                        "resource": informer.source.kind.resource,
                        "state": informer.state.value,
                        "objects": len(informer.records),
                        "problem": informer.problem,
                    }
                    for informer in informers
                ],
            },
        )

    async def _follow_credentials(self) -> None:
        search = Backoff(FIRST_SEARCH_SECONDS, LONGEST_SEARCH_SECONDS)
        while True:
            was_connected = self._connection.credentials is not None
            try:
                await self._connection.load()
            except CredentialsError as error:
                if str(error) != str(self._credentials_error):
                    say = log.info if isinstance(error, NoCredentialsError) else log.warning
                    say("waiting for credentials", reason=str(error))
                self._credentials_error = error
                await asyncio.sleep(search.next())
                continue
            if not was_connected and (found := self._connection.credentials):
                log.info("credentials found", source=found.source, server=found.server)
            self._credentials_error = None
            await asyncio.sleep(RELOAD_SECONDS)

    @asynccontextmanager
    async def _share(self, source: Source) -> AsyncIterator[Informer[Any]]:
        if source not in self._informers:
            informer: Informer[Any] = Informer(self.client, source)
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

    def _observe(self, call: Call, error: ApiError | None, seconds: float) -> None:
        now = time.monotonic()
        if isinstance(error, UnavailableError):
            outcome = "unavailable"
            self._problems["server"] = now, str(error)
        else:
            self._problems.pop("server", None)
            self._problems.pop(str(call), None)
            outcome = "rejected" if error else "ok"
        if isinstance(error, ForbiddenError):
            outcome = "forbidden"
            self._problems[str(call)] = now, f"{error}; see `device-agent manifests`"
        self._requests.labels(call.verb, call.resource, outcome).inc()
        self._durations.labels(call.verb).observe(seconds)

    def _collect(self) -> Iterator[Metric]:
        """Without credentials nothing is expected of the informers, so they are not stale."""
        by_resource: dict[str, list[Informer[Any]]] = {}
        if self._connection.credentials:
            for source, shared in self._informers.items():
                by_resource.setdefault(source.kind.resource, []).append(shared.informer)
        now = time.monotonic()
        yield gauge_family(
            "informer_staleness_seconds",
            "Time since the API server last told an informer anything. Up to 70 is normal.",
            ["resource"],
            (([name], now - min(i.contact_at for i in all_)) for name, all_ in by_resource.items()),
        )
        yield gauge_family(
            "informer_synced",
            "1 while an informer is in sync, or knows that its CRD is not installed.",
            ["resource"],
            (
                ([name], all(i.state in (State.SYNCED, State.ABSENT) for i in informers))
                for name, informers in by_resource.items()
            ),
        )


def _describe(informer: Informer[Any]) -> str:
    source = informer.source
    scope = filter(
        None, (source.namespace and f"in {source.namespace}", source.fields, source.labels)
    )
    line = f"{' '.join([source.kind.plural, *scope])}: {len(informer.records)}, {informer.state}"
    return f"{line} ({informer.problem})" if informer.problem else line
