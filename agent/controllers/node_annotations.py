"""Publishes our Node's annotations, for plugins that an operator steers with them."""

from agent.cluster.kinds import NODES
from agent.cluster.runtime.manifests import WATCH, Requirements, Rule
from agent.cluster.runtime.session import Cluster
from agent.devices.topics import Bus


class NodeAnnotations:
    def __init__(self, cluster: Cluster, bus: Bus) -> None:
        self._cluster = cluster
        self._bus = bus

    async def run(self) -> None:
        async with self._cluster.own_node() as nodes:
            async for _ in nodes.changes():
                for node in nodes.records.values():
                    self._bus.node_annotations.publish(node.metadata.annotations)


def requirements() -> Requirements:
    return Requirements(rules=(Rule(NODES, WATCH),))
