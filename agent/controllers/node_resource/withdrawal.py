"""Runs in place of the controller once that is switched off, and withdraws what it published.

What live pods request stays, or a restarting kubelet would fail them, and is followed down as they
end. It gives way as soon as somebody else is seen to publish.
"""

import asyncio
from collections.abc import Mapping

import structlog

from agent.cluster.errors import ApiError, NotFoundError
from agent.cluster.kinds import LEASES
from agent.cluster.records import Pod
from agent.cluster.runtime.cache import Cache
from agent.cluster.runtime.session import Cluster
from agent.controllers.node_resource.manifests import LEASE
from agent.controllers.node_resource.pod_facts import pod_facts
from agent.controllers.node_resource.published import PublishedNote
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.controllers.node_resource.unpublish import list_nodes, unpublish
from agent.controllers.qos.quotas import Quotas
from agent.manager.report import Report
from agent.notice import Notice
from agent.settings.types import Paths

log = structlog.get_logger()

RETRY_SECONDS = 5
# Longer than a Lease lasts, so that an agent that stands by has taken it.
TAKEOVER_SECONDS = 20
# With scope `cluster` each round lists all pods.
CLUSTER_ROUND_SECONDS = 300


class Withdrawal:
    def __init__(self, cluster: Cluster, paths: Paths) -> None:
        self._cluster, self._paths = cluster, paths
        self._note = PublishedNote(paths.state_dir)
        self._problem = Notice("node resources not withdrawn")
        self._kept: dict[str, Mapping[str, int]] = {}
        self._done = False

    async def run(self) -> None:
        await Quotas(self._paths.runtime_dir).lift()
        if settings := await self._note.load():
            while not await self._try(settings):
                await asyncio.sleep(RETRY_SECONDS)
            await self._note.remove()
        self._done = True
        await asyncio.Event().wait()

    def report(self) -> Report:
        if self._done:
            return Report(summary="nodeResource is off, and nothing is left to withdraw")
        return Report(
            summary="nodeResource is off; withdrawing what it published",
            warnings=self._problem.texts,
            lines=tuple(
                f"{node}: {amount} of {name} stay until the pods that request them end"
                for node, kept in self._kept.items()
                for name, amount in kept.items()
            ),
        )

    async def _try(self, settings: NodeResourceSettings) -> bool:
        try:
            await (self._clear_own if settings.scope == "node" else self._clear_all)(settings)
        except ApiError as error:
            self._problem.set(f"batch and mid may still be on sale: {error}")
            self._kept = {}  # A write may have gone through.
            return False
        return True

    async def _clear_own(self, settings: NodeResourceSettings) -> None:
        name, last = await self._cluster.node_name(), None
        async with self._cluster.own_pods() as pods:
            async for _ in pods.changes():
                if (requests := _lent_requests(pods)) != last:
                    last = requests
                    if await self._was_raised(name) or await self._withdraw(settings, name):
                        return

    async def _clear_all(self, settings: NodeResourceSettings) -> None:
        while not await self._has_leader() and not await self._withdraw(settings, ""):
            await asyncio.sleep(CLUSTER_ROUND_SECONDS)

    async def _withdraw(self, settings: NodeResourceSettings, name: str) -> bool:
        """Say whether all has gone."""
        removals = await unpublish(self._cluster.client, settings, name)
        self._problem.clear()
        self._kept = {each.node: each.kept for each in removals if each.kept}
        if any(each.removed for each in removals):
            log.info("node resources withdrawn", nodes=len(removals))
        return not self._kept

    async def _was_raised(self, name: str) -> bool:
        if name not in self._kept:
            return False
        return any(
            node.published.get(resource, 0) > kept
            for node in await list_nodes(self._cluster.client, name)
            for resource, kept in self._kept[name].items()
        )

    async def _has_leader(self) -> bool:
        before = await self._lease_version()
        await asyncio.sleep(TAKEOVER_SECONDS)
        return await self._lease_version() != before

    async def _lease_version(self) -> object:
        namespace, name = LEASE
        try:
            lease = await self._cluster.client.get(LEASES, name, namespace=namespace)
        except NotFoundError:
            return None
        return lease["metadata"]["resourceVersion"]


def _lent_requests(pods: Cache[Pod]) -> dict[str, object]:
    every = map(pod_facts, pods.records.values())
    return {pod.key: pod.lent_requests for pod in every if pod.live and pod.lent_requests}
