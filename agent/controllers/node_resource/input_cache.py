"""Watches all that a calculation reads, and says which node each change concerns.

With scope `node` it shares the agent's informers for this Node and its pods. With scope `cluster`
it has its own, which keep nothing but facts. One `InputCache` serves one term as leader.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeVar

from agent.cluster.kinds import CONFIG_MAPS, NODES, PODS
from agent.cluster.records import Node, Pod
from agent.cluster.runtime.cache import Cache, Handler, State
from agent.cluster.runtime.session import Cluster
from agent.controllers.node_resource import objects
from agent.controllers.node_resource.configuration import Configuration
from agent.controllers.node_resource.manifests import watched_kinds
from agent.controllers.node_resource.model import Inputs, Unknown
from agent.controllers.node_resource.objects import (
    ConfigMap,
    DeviceFacts,
    MetricFacts,
    NodeFacts,
    NoUsage,
    TopologyFacts,
    Usage,
    node_facts,
)
from agent.controllers.node_resource.optional_informer import OptionalInformer
from agent.controllers.node_resource.pod_facts import PodFacts, pod_facts
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.controllers.node_resource.strategy import Strategy, strategy_for

A = TypeVar("A")
B = TypeVar("B")

LIVE_PODS = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class InputCache:
    def __init__(
        self,
        settings: NodeResourceSettings,
        cluster: Cluster,
        configuration: Configuration,
        *,
        on_change: Callable[[str], None],
        on_metric_deleted: Callable[[str], None],
    ) -> None:
        self.nodes: dict[str, NodeFacts] = {}
        self._pods: dict[str, dict[str, PodFacts]] = {}
        self._settings, self._cluster, self._configuration = settings, cluster, configuration
        self._on_change, self._on_metric_deleted = on_change, on_metric_deleted
        namespace, _, self._config_name = settings.config_map.partition("/")
        self._config_map: OptionalInformer[ConfigMap] = OptionalInformer(
            CONFIG_MAPS, ConfigMap, lambda whole: whole, namespace=namespace
        )
        self._metrics = OptionalInformer(
            objects.NODE_METRICS, objects.NodeMetric, objects.metric_facts
        )
        self._devices = OptionalInformer(objects.DEVICES, objects.Device, objects.device_facts)
        self._topologies = OptionalInformer(
            objects.TOPOLOGIES, objects.Topology, objects.topology_facts
        )
        every: list[OptionalInformer[Any]] = [
            self._config_map,
            self._metrics,
            self._devices,
            self._topologies,
        ]
        self._informers = [
            informer for informer in every if informer.kind in watched_kinds(settings)
        ]
        self._essentials: dict[str, Cache[Any]] = {}

    async def run(self) -> None:
        own = await self._cluster.node_name() if self._settings.scope == "node" else ""
        async with self._nodes_and_pods() as self._essentials, asyncio.TaskGroup() as group:
            for cache in self._essentials.values():
                group.create_task(self._follow_state(cache))
            for informer in self._informers:
                group.create_task(self._follow(informer, own))

    def first_list_missing(self) -> str:
        """What has yet to answer for the first time, if anything has."""
        if not self._essentials:
            return "credentials for the API server"
        waiting = [name for name, cache in self._essentials.items() if cache.listed_at is None]
        waiting += [informer.kind.resource for informer in self._informers if not informer.answered]
        return f"the first list of {', '.join(waiting)}" if waiting else ""

    def obstacle(self) -> str:
        """Why no Node may be written now. A stale list of pods could put the floor too low."""
        colocation = self._configuration.colocation
        stale = [cache.problem for cache in self._essentials.values() if not cache.synced]
        return (
            self.first_list_missing()
            or (f"the API server ({stale[0]})" if stale else "")
            or (colocation.reason if isinstance(colocation, Unknown) else "")
        )

    def metric_problem(self) -> str:
        """Why there are no NodeMetrics to be had, if they are the source."""
        return self._metrics.problem if self._metrics.state is not State.STALE else ""

    def missing_input(self) -> str:
        """What will not come until somebody acts, and without which nothing can be offered."""
        colocation = self._configuration.colocation
        return colocation.reason if isinstance(colocation, Unknown) else self.metric_problem()

    def strategy(self, node: NodeFacts) -> Strategy | None:
        colocation = self._configuration.colocation
        if isinstance(colocation, Unknown):
            return None
        return strategy_for(colocation, node.labels, node.annotations)

    def pods(self, node: str) -> Mapping[str, PodFacts]:
        """The live pods, by `namespace/name`."""
        return self._pods.get(node, {})

    def usage(self, node: str) -> Usage | NoUsage | Unknown:
        if self._metrics.state is State.ABSENT:
            return NoUsage(self._metrics.problem)
        metric = self._metrics.get(node)
        if metric is None:
            return NoUsage("the node has no NodeMetric")
        return metric if isinstance(metric, Unknown) else metric.usage

    def inputs(
        self, node: NodeFacts, usage: Usage | NoUsage | Unknown, now: float
    ) -> Inputs | None:
        """None while there is an `obstacle`."""
        strategy = self.strategy(node)
        if strategy is None or self.obstacle():
            return None
        configuration = self._configuration
        topology = self._topologies.get(node.name, stale_will_do=True) or TopologyFacts("", "")
        return Inputs(
            now=now,
            node=node,
            pods=list(self.pods(node.name).values()),
            strategy=strategy,
            usage=usage,
            device=self._devices.get(node.name) or DeviceFacts(),
            cpu_info=topology if isinstance(topology, Unknown) else topology.cpu_info,
            normalization=configuration.value(configuration.normalization),
            amplification=configuration.value(configuration.amplification),
            gpu_shared=self._settings.gpu_shared,
            protect_pods=self._settings.protect_pods,
            zones=() if isinstance(topology, Unknown) else topology.zones,
        )

    def wrote(self, before: NodeFacts, after: NodeFacts) -> None:
        """The watch lags our own write; a reconcile in between must not make it again."""
        if self.nodes.get(before.name) is before:
            self.nodes[before.name] = after

    @contextlib.asynccontextmanager
    async def _nodes_and_pods(self) -> AsyncIterator[dict[str, Cache[Any]]]:
        cluster = self._cluster
        if self._settings.scope == "node":
            async with cluster.own_node() as node, cluster.own_pods() as own:
                with (
                    node.subscribe(_through(node_facts, self._node_changed)),
                    own.subscribe(_through(pod_facts, self._pod_changed)),
                ):
                    yield {"nodes": node, "pods": own}
            return
        async with (
            cluster.informer(NODES, Node, transform=node_facts) as nodes,
            cluster.informer(PODS, Pod, fields=LIVE_PODS, transform=pod_facts) as pods,
        ):
            with nodes.subscribe(self._node_changed), pods.subscribe(self._pod_changed):
                yield {"nodes": nodes, "pods": pods}

    async def _follow(self, informer: OptionalInformer[Any], node: str) -> None:
        if informer is self._config_map:
            changed = self._config_changed
            await informer.run(self._cluster, self._config_name, changed, changed)
        else:
            await informer.run(self._cluster, node, self._changed, self._all_changed)

    async def _follow_state(self, cache: Cache[Any]) -> None:
        was_synced = False
        async for _ in cache.changes():
            if cache.synced and not was_synced:
                self._all_changed()
            was_synced = cache.synced

    def _node_changed(self, old: NodeFacts | None, new: NodeFacts | None) -> None:
        if new and new != self.nodes.get(new.name):
            self.nodes[new.name] = new
            self._on_change(new.name)
        elif old and not new:
            self.nodes.pop(old.name, None)
            self._on_change(old.name)

    def _pod_changed(self, old: PodFacts | None, new: PodFacts | None) -> None:
        if old and old.live:
            on_node = self._pods.get(old.node, {})
            on_node.pop(old.key, None)
            if not on_node:
                self._pods.pop(old.node, None)
        if new and new.live:
            self._pods.setdefault(new.node, {})[new.key] = new
        if pod := new or old:
            self._on_change(pod.node)

    def _changed(
        self,
        old: MetricFacts | DeviceFacts | TopologyFacts | None,
        new: MetricFacts | DeviceFacts | TopologyFacts | None,
    ) -> None:
        if isinstance(old, MetricFacts) and new is None:
            self._on_metric_deleted(old.name)
        if facts := new or old:
            self._on_change(facts.name)

    def _config_changed(self, *_: ConfigMap | None) -> None:
        found = self._config_map.get(self._config_name)
        self._configuration.update(found, self._config_map.state, self._cluster.recorder)
        self._all_changed()

    def _all_changed(self) -> None:
        for name in self.nodes:
            self._on_change(name)


def _through(facts: Callable[[A], B], handler: Handler[B]) -> Handler[A]:
    """Have a handler of facts listen to whole records."""

    def handle(old: A | None, new: A | None) -> None:
        before, after = (None if each is None else facts(each) for each in (old, new))
        if before != after:
            handler(before, after)

    return handle
