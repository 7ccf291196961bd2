"""Which pods live on lent capacity, and what is known of each. Pure.

This is narrower than the batch class of the calculation, which takes in every plain BestEffort
pod. A pod is held back or evicted only if its author asked for batch.
"""

from msgspec import Struct

from agent.cluster.records import Pod
from agent.controllers.node_resource.local.limits import largest_cpu_limit
from agent.controllers.node_resource.names import BATCH_RESOURCES, MID_RESOURCES
from agent.controllers.node_resource.pod_facts import (
    BATCH,
    LOW_PRIORITIES,
    PRIORITY_LABEL,
    QOS_LABEL,
    pod_facts,
)


class BatchPod(Struct, frozen=True, kw_only=True):
    record: Pod
    key: str
    priority: int = 0
    request: int = 0
    """Millicores of batch-cpu."""
    largest_cpu_limit: int = 0
    """Under cgroup v1 the pod's quota cannot go below that of any of its containers."""
    evictable: bool = True
    leaving: bool = False


def batch_pod(pod: Pod) -> BatchPod | None:
    facts, meta = pod_facts(pod), pod.metadata
    asked = {name: amount for name, amount in facts.lent_requests if amount}
    # A mid pod may carry the QoS class BE too.
    best_effort = (
        meta.labels.get(QOS_LABEL) == "BE"
        and facts.priority in LOW_PRIORITIES
        and asked.keys().isdisjoint(MID_RESOURCES)
    )
    labelled = meta.labels.get(PRIORITY_LABEL) == BATCH or best_effort
    if not facts.live or not (labelled or asked.keys() & BATCH_RESOURCES):
        return None
    # Evicting a static pod ends nothing, and a DaemonSet's would be back at once.
    pinned = meta.annotations.mirror or any(o.kind == "DaemonSet" for o in meta.owner_references)
    return BatchPod(
        record=pod,
        key=meta.key,
        priority=pod.spec.priority or 0,
        request=asked.get(BATCH_RESOURCES[0], 0),
        largest_cpu_limit=largest_cpu_limit(pod),
        evictable=not pinned,
        leaving=meta.deletion_timestamp is not None,
    )
