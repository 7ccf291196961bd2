"""Carry out the plan for each object of one kind. Nothing here knows any particular kind.

A reconcile works from the caches alone, so a settled object costs no request. Each write names the
resourceVersion that it was planned from, which makes a plan from a lagging cache fail harmlessly.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import structlog

from agent.cluster.client import Patch
from agent.cluster.errors import ApiError, ConflictError, NotFoundError, UnavailableError
from agent.cluster.kinds import DAEMON_SETS
from agent.cluster.runtime.cache import Cache
from agent.cluster.runtime.queue import WorkQueue
from agent.cluster.runtime.session import Cluster
from agent.controllers.operator import plan
from agent.controllers.operator.model import AnyKind
from agent.controllers.operator.plan import Notice, Plan
from agent.controllers.operator.records import DaemonSet, Placement, PluginObject, PluginStatus
from agent.controllers.operator.settings import OperatorSettings
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# A reconcile that finds a cache out of sync costs nothing, so it may simply look again.
OUT_OF_SYNC_SECONDS = 1.0


@dataclass(frozen=True)
class Sources:
    objects: Cache[PluginObject]
    daemon_sets: Cache[DaemonSet]
    pods: Cache[Placement]


class Reconciler:
    def __init__(
        self,
        kind: AnyKind,
        sources: Sources,
        settings: OperatorSettings,
        cluster: Cluster,
        metrics: Metrics,
    ) -> None:
        self.kind = kind
        self.sources = sources
        self.queue = WorkQueue(f"operator_{kind.name}", metrics)
        self.notices: dict[str, list[Notice]] = {}
        """What was last reported about each object, by name."""
        self._rival_nodes: set[str] = set()
        # What each last write led to. If that still differs from what we sent, an admission
        # policy has changed it, and sending it again would only start a fight.
        self._written: dict[str, object] = {}
        self._settings = settings
        self._client = cluster.client
        self._recorder = cluster.recorder
        self._log = log.bind(kind=kind.api.name)

    async def run(self) -> None:
        sources = self.sources
        for cache in (sources.objects, sources.daemon_sets, sources.pods):
            await cache.wait()
        with (
            sources.objects.subscribe(self._on_object),
            sources.daemon_sets.subscribe(self._on_daemon_set),
            # A pod can start or end an overlap with any other object, and a kind has few.
            sources.pods.subscribe(lambda old, new: self._queue_all()),
        ):
            await self.queue.run(self._reconcile)

    def set_rival_nodes(self, nodes: set[str]) -> None:
        """Say where one of the agent's own plugins serves this kind's devices."""
        if nodes != self._rival_nodes:
            self._rival_nodes = nodes
            self._queue_all()

    def _queue_all(self) -> None:
        for name in self.sources.objects.records:
            self.queue.add(name)

    def _on_object(self, old: PluginObject | None, new: PluginObject | None) -> None:
        if old and not new:
            self.notices.pop(old.metadata.name, None)
            self._written.pop(old.metadata.name, None)
            self._queue_all()
        if changed := new or old:
            self.queue.add(changed.metadata.name)

    def _on_daemon_set(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        prefix = self.kind.daemon_set_name("")
        for changed in filter(None, (old, new)):
            if owner := plan.owner_name(self.kind, changed):
                self.queue.add(owner)
            if changed.metadata.name.startswith(prefix):  # It may take or free a name we want.
                self.queue.add(changed.metadata.name.removeprefix(prefix))

    async def _reconcile(self, name: str) -> float | None:
        sources = self.sources
        if not (sources.daemon_sets.synced and sources.pods.synced and sources.objects.synced):
            return OUT_OF_SYNC_SECONDS
        wish = sources.objects.records.get(name)
        daemon_sets = list(sources.daemon_sets.records.values())
        if plan.leftovers(self.kind, name, wish.metadata.uid if wish else None, daemon_sets):
            await self._delete_leftovers(name, daemon_sets)  # That queues the object again.
        elif wish and not wish.metadata.deletion_timestamp:  # Else it is the garbage collector's.
            await self._carry_out(wish, plan.plan(self.kind, wish, daemon_sets, self._settings))
        return None

    async def _delete_leftovers(self, name: str, daemon_sets: list[DaemonSet]) -> None:
        """The cache of DaemonSets may be ahead of that of their owners, so ask the server."""
        uid = None
        with suppress(NotFoundError):
            uid = (await self._client.get(self.kind.api, name))["metadata"]["uid"]
        for leftover in plan.leftovers(self.kind, name, uid, daemon_sets):
            await self._delete(leftover, "its owner is gone")

    async def _carry_out(self, wish: PluginObject, steps: Plan) -> None:
        if steps.child and not steps.patch:
            # An earlier leader has said these; a settled object must cost no write after a restart.
            known = [notice for notice in steps.notices if notice.harmless]
            self.notices.setdefault(wish.metadata.name, known)
        rejection = None
        try:
            await self._write_child(wish, steps)
        except (ConflictError, UnavailableError):
            raise
        except ApiError as error:
            rejection = error
            steps.notices.append(Notice("DaemonSetRejected", str(error)))
        for redundant in steps.redundant:
            await self._delete(redundant, "it is redundant")

        nodes = self._nodes_by_daemon_set()
        own_nodes = nodes[steps.child.metadata.uid] if steps.child else set()
        self._tell(wish, steps.notices + plan.overlaps(own_nodes, self._rivals(wish, nodes)))
        if steps.child or not plan.child_elsewhere(wish, self._settings.namespace):
            await self._write_status(wish, plan.status_of(wish, steps.child, own_nodes))
        if rejection:
            raise rejection

    async def _write_child(self, wish: PluginObject, steps: Plan) -> None:
        name, namespace = wish.metadata.name, self._settings.namespace
        if steps.create:
            answer = await self._client.create(DAEMON_SETS, steps.create, namespace=namespace)
        elif steps.child and steps.patch and self._written.get(name) != _state(wish, steps.child):
            meta = steps.child.metadata
            guard = {
                "op": "add",
                "path": "/metadata/resourceVersion",
                "value": meta.resource_version,
            }
            patch = [guard, *steps.patch]
            try:
                answer = await self._client.patch(
                    DAEMON_SETS, meta.name, patch, namespace=namespace, style=Patch.JSON
                )
            except NotFoundError:
                return  # We will hear of its deletion.
        else:
            return
        steps.child = msgspec.convert(answer, DaemonSet)
        self._written[name] = _state(wish, steps.child)
        event = "daemonset created" if steps.create else "daemonset updated"
        self._log.info(event, name=steps.child.metadata.key)

    async def _write_status(self, wish: PluginObject, status: PluginStatus) -> None:
        if status != wish.status:
            meta = wish.metadata
            body = {
                "metadata": {"uid": meta.uid, "resourceVersion": meta.resource_version},
                "status": msgspec.to_builtins(status),
            }
            with suppress(NotFoundError):
                await self._client.patch(self.kind.api, meta.name, body, subresource="status")

    async def _delete(self, doomed: DaemonSet, why: str) -> None:
        meta = doomed.metadata
        with suppress(NotFoundError):
            await self._client.delete(
                DAEMON_SETS,
                meta.name,
                namespace=meta.namespace,
                uid=meta.uid,
                # It may have been orphaned on purpose since we saw it.
                resource_version=meta.resource_version,
            )
            self._log.info("daemonset deleted", name=meta.key, why=why)

    def _nodes_by_daemon_set(self) -> dict[str, set[str]]:
        nodes: dict[str, set[str]] = defaultdict(set)
        for pod in self.sources.pods.records.values():
            if pod.node:
                nodes[pod.daemon_set_uid].add(pod.node)
        return nodes

    def _rivals(self, wish: PluginObject, nodes: dict[str, set[str]]) -> dict[str, set[str]]:
        rivals: dict[str, set[str]] = defaultdict(set)
        if self.kind.rival:
            rivals[f"device-agent's own {self.kind.rival.plugin} plugin"] = self._rival_nodes
        for other in self.sources.daemon_sets.records.values():
            owner = plan.owner_name(self.kind, other)
            if owner in self.sources.objects.records and owner != wish.metadata.name:
                rivals[f"{self.kind.api.name} {owner}"] |= nodes[other.metadata.uid]
        return rivals

    def _tell(self, wish: PluginObject, notices: list[Notice]) -> None:
        name = wish.metadata.name
        for notice in notices:
            if notice not in self.notices.get(name, ()):
                self._log.warning(
                    "object needs attention", name=name, reason=notice.reason, why=notice.message
                )
                self._recorder.record(
                    self.kind.api, wish.metadata, "Warning", notice.reason, notice.message
                )
        if name in self.sources.objects.records:
            self.notices[name] = notices


def _state(wish: PluginObject, child: DaemonSet) -> object:
    return wish.chosen_spec, child.metadata.uid, child.metadata.generation, child.metadata.labels
