"""`Cluster`: the one object through which controllers reach the API server.

It can be used before `run` has found credentials, and across restarts of `run`: requests wait up
to their deadline, informers and elections for as long as it takes. Having no credentials is a
normal state, and nothing here ever makes the agent unready.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar, overload

from prometheus_client.metrics_core import Metric

from agent.aio.backoff import Backoff
from agent.cluster import identity
from agent.cluster.client import Client
from agent.cluster.connection import Connection
from agent.cluster.errors import NoCredentialsError, UnavailableError
from agent.cluster.kinds import NODES, PODS, Kind, field_equals
from agent.cluster.records import Node, Pod
from agent.cluster.runtime.credentials_follower import CredentialsFollower
from agent.cluster.runtime.informer import (
    FIRST_RETRY_SECONDS,
    LONGEST_RETRY_SECONDS,
    Informer,
    Object,
    Source,
)
from agent.cluster.runtime.lease import Election
from agent.cluster.runtime.recorder import Recorder
from agent.cluster.runtime.request_observer import RequestObserver
from agent.cluster.runtime.shared_informers import SharedInformers, informer_families
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics

T = TypeVar("T", bound=Object)
R = TypeVar("R")


class Cluster:
    def __init__(self, kubeconfig: Path | None, node_name: str | None, metrics: Metrics) -> None:
        self._kubeconfig = kubeconfig
        self._node_name = node_name or os.environ.get("NODE_NAME")
        self._naming = asyncio.Lock()
        self._metrics = metrics
        self._connection = Connection(kubeconfig)
        self._credentials = CredentialsFollower(self._connection)
        self._requests = RequestObserver(metrics)
        self.client = Client(self._connection, self._requests.observe)
        self._informers = SharedInformers(self.client)
        self.recorder = Recorder(self.client, metrics)

    async def run(self) -> None:
        try:
            with self._metrics.collecting(self._collect):
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._credentials.run())
                    group.create_task(self.recorder.run(await self.node_name()))
        finally:
            await self._connection.close()

    async def node_name(self) -> str:
        """Unless the setting or $NODE_NAME gives it, this waits for credentials.

        With a token it also waits for the server, which every caller is about to use anyway.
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
        return self._informers.share(Source(kind, record, namespace, labels, fields, transform))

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
        credentials, error = self._connection.credentials, self._credentials.error
        normal = error is None or (isinstance(error, NoCredentialsError) and not self._kubeconfig)
        warnings = [] if normal else [str(error)]
        if credentials is None:
            summary = f"not connected: {error or 'looking for credentials'}"
            return Report(summary=summary, warnings=tuple(warnings))
        informers = self._informers.running
        warnings += self._requests.recent_problems()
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

    def _collect(self) -> Iterator[Metric]:
        """Without credentials nothing is expected of the informers, so they are not stale."""
        return informer_families(self._informers.running if self._connection.credentials else ())


def _describe(informer: Informer[Any]) -> str:
    source = informer.source
    scope = filter(
        None, (source.namespace and f"in {source.namespace}", source.fields, source.labels)
    )
    line = f"{' '.join([source.kind.plural, *scope])}: {len(informer.records)}, {informer.state}"
    return f"{line} ({informer.problem})" if informer.problem else line
