"""The API objects that we read, each boiled down to the facts that the calculation uses.

Facts leave out what does not concern us, such as a heartbeat, so that it starts no reconcile.
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from agent.cluster.kinds import Kind
from agent.cluster.records import Meta, Node, ObjectMeta, Record
from agent.controllers.node_resource.amounts import NOTHING, Amount, Number, amount_of, number
from agent.controllers.node_resource.names import (
    BATCH_RESOURCES,
    GPU_LABELS,
    GPU_SUMMED,
    NODE_PREFIX,
    RESOURCES,
)

NODE_METRICS = Kind("slo.koordinator.sh", "v1alpha1", "NodeMetric", "nodemetrics")
DEVICES = Kind("scheduling.koordinator.sh", "v1alpha1", "Device", "devices")
TOPOLOGIES = Kind(
    "topology.node.k8s.io", "v1alpha1", "NodeResourceTopology", "noderesourcetopologies"
)

CPU_INFO_ANNOTATION = NODE_PREFIX + "cpu-basic-info"


class NodeFacts(Struct, frozen=True, kw_only=True):
    name: str
    uid: str = ""
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    """Only Koordinator's."""
    capacity: Amount = NOTHING
    allocatable: Amount = NOTHING
    published: Mapping[str, Number] = {}
    """Our resources, as `status.allocatable` has them."""


def node_facts(node: Node) -> NodeFacts:
    meta, status = node.metadata, node.status
    return NodeFacts(
        name=meta.name,
        uid=meta.uid,
        labels=meta.labels,
        annotations={k: v for k, v in meta.annotations.items() if k.startswith(NODE_PREFIX)},
        capacity=amount_of(status.capacity),
        allocatable=amount_of(status.allocatable),
        published={k: number(status.allocatable[k]) for k in RESOURCES if k in status.allocatable},
    )


class Used(Struct, frozen=True, gc=False):
    """What a pod or a host application uses, and the priority that it had when it was measured."""

    priority: str
    amount: Amount


class Usage(Struct, frozen=True, kw_only=True):
    """One report on a node, by koordlet or by ourselves. Its figures were measured together."""

    at: float
    """Seconds since the epoch."""
    node: Amount | None = None
    system: Amount = NOTHING
    pods: Mapping[str, Used] = {}
    host_applications: tuple[Used, ...] = ()
    reclaimable: Amount = NOTHING


class NoUsage(Struct, frozen=True):
    """We know that there is no report, so batch and mid degrade."""

    reason: str


class _Resources(Record, frozen=True):
    resources: dict[str, Any] = {}


class _NodeFigures(Record, frozen=True):
    node_usage: _Resources = _Resources()
    system_usage: _Resources = _Resources()


class _PodFigures(Record, frozen=True):
    namespace: str = ""
    name: str = ""
    priority: str = ""
    pod_usage: _Resources = _Resources()


class _HostFigures(Record, frozen=True):
    priority: str = ""
    usage: _Resources = _Resources()


class _Reclaimable(Record, frozen=True):
    resource: _Resources = _Resources()


class _MetricStatus(Record, frozen=True):
    update_time: datetime | None = None
    node_metric: _NodeFigures | None = None
    pods_metric: tuple[_PodFigures, ...] | None = None
    host_application_metric: tuple[_HostFigures, ...] | None = None
    prod_reclaimable_metric: _Reclaimable | None = None


class NodeMetric(Record, frozen=True):
    metadata: Meta
    status: _MetricStatus = _MetricStatus()


class MetricFacts(Struct, frozen=True):
    name: str
    usage: Usage | NoUsage


def metric_facts(metric: NodeMetric) -> MetricFacts:
    status = metric.status
    if status.update_time is None or status.node_metric is None:
        reason = "koordlet has not reported in the NodeMetric; check that it runs on the node"
        return MetricFacts(metric.metadata.name, NoUsage(reason))
    node = status.node_metric.node_usage.resources
    usage = Usage(
        at=status.update_time.timestamp(),
        node=amount_of(node) if "cpu" in node and "memory" in node else None,
        system=amount_of(status.node_metric.system_usage.resources),
        pods={
            f"{pod.namespace}/{pod.name}": _used(pod.priority, pod.pod_usage)
            for pod in status.pods_metric or ()
        },
        host_applications=tuple(
            _used(each.priority, each.usage) for each in status.host_application_metric or ()
        ),
        reclaimable=amount_of(
            (status.prod_reclaimable_metric or _Reclaimable()).resource.resources
        ),
    )
    return MetricFacts(metric.metadata.name, usage)


def _used(priority: str, usage: _Resources) -> Used:
    return Used(sys.intern(priority), amount_of(usage.resources))


class _DeviceEntry(Record, frozen=True):
    type: str = ""
    health: bool = False
    resources: dict[str, Any] | None = None


class _DeviceSpec(Record, frozen=True):
    devices: tuple[_DeviceEntry, ...] | None = None


class Device(Record, frozen=True):
    metadata: ObjectMeta
    spec: _DeviceSpec = _DeviceSpec()


class DeviceFacts(Struct, frozen=True, kw_only=True):
    """The healthy entries of a Device."""

    name: str = ""
    labels: Mapping[str, str] = {}
    gpus: int = 0
    gpu_totals: Mapping[str, Number] = {}
    rdma_cards: int = 0


def device_facts(device: Device) -> DeviceFacts:
    healthy = [entry for entry in device.spec.devices or () if entry.health]
    gpus = [entry.resources or {} for entry in healthy if entry.type == "gpu"]
    return DeviceFacts(
        name=device.metadata.name,
        labels={k: v for k, v in device.metadata.labels.items() if k in GPU_LABELS},
        gpus=len(gpus),
        gpu_totals={
            name: sum(number(str(gpu.get(name, 0))) for gpu in gpus)
            for name in GPU_SUMMED
            if any(name in gpu for gpu in gpus)
        },
        rdma_cards=sum(entry.type == "rdma" for entry in healthy),
    )


class _ZoneResource(Record, frozen=True):
    name: str = ""
    allocatable: str | int = 0


class _Zone(Record, frozen=True):
    name: str = ""
    resources: tuple[_ZoneResource, ...] | None = None


class Topology(Record, frozen=True):
    metadata: ObjectMeta
    zones: tuple[_Zone, ...] | None = None


class Zone(Struct, frozen=True, kw_only=True):
    """A NUMA zone that lists CPU and memory."""

    name: str
    number: int
    allocatable: Amount
    published: Mapping[str, Number] = {}
    """Its batch resources."""


class TopologyFacts(Struct, frozen=True):
    name: str
    cpu_info: str
    zones: tuple[Zone, ...] = ()


def topology_facts(topology: Topology) -> TopologyFacts:
    meta = topology.metadata
    zones = tuple(_numa_zones(topology.zones or ()))
    return TopologyFacts(meta.name, meta.annotations.get(CPU_INFO_ANNOTATION, ""), zones)


def _numa_zones(zones: Sequence[_Zone]) -> Iterator[Zone]:
    for position, zone in enumerate(zones):
        listed = {each.name: str(each.allocatable) for each in zone.resources or ()}
        if "cpu" in listed and "memory" in listed:
            numbered = re.fullmatch(r"node-([0-9]{1,9})", zone.name)
            yield Zone(
                name=zone.name,
                number=int(numbered[1]) if numbered else position,
                allocatable=amount_of(listed),
                published={
                    name: number(listed[name]) for name in BATCH_RESOURCES if name in listed
                },
            )


class ConfigMap(Record, frozen=True):
    metadata: Meta
    data: dict[str, str] = {}
