"""Turns each sample into a CPU quota for batch, and that into a share for each of its pods."""

from collections import deque
from collections.abc import Mapping

from agent.controllers.node_resource.local.limits import CPU_STEP_MILLICORES, Cap
from agent.controllers.node_resource.model import Sum
from agent.controllers.qos import suppression
from agent.controllers.qos.batch_pods import BatchPod
from agent.controllers.qos.sampling import Sample
from agent.controllers.qos.subject import Subject
from agent.controllers.qos.suppression import Demand
from agent.controllers.qos.victims import CpuMoment

# A pod that asks for no batch-cpu weighs as much as one that asks for this.
USUAL_REQUEST_MILLICORES = 100
# A pod that is leaving needs CPU to end.
LEAVING_MILLICORES = 250


class Suppressor:
    """Starts from no limit. Make a new one after a gap in the samples."""

    def __init__(self) -> None:
        self.allowance = Sum()
        self.quota: int | None = None
        self.held: dict[str, int] = {}
        """The shares that are below their pod's own cap, by the pod's key."""
        self.history: deque[CpuMoment] = deque()
        self._shares: dict[str, int] = {}

    def step(self, subject: Subject, sample: Sample, caps: Mapping[str, Cap]) -> None:
        node, pods = subject.node, [p for p in subject.pods.values() if p.key in sample.batch]
        self.allowance = suppression.allowed(node.capacity, node.reserved, sample, node.thresholds)
        self.quota = suppression.next_quota(self.quota, self.allowance, node.capacity)
        demands = {
            pod.key: Demand(
                weight=pod.request or USUAL_REQUEST_MILLICORES,
                least=_least(pod, subject, sample),
                most=(pod.key in caps and caps[pod.key].millicores) or node.capacity,
                used=sample.batch[pod.key],
            )
            for pod in pods
        }
        self._shares = suppression.divide(self.quota, demands, self._shares)
        self.held = {key: each for key, each in self._shares.items() if each < demands[key].most}
        used, requests = sum(sample.batch.values()), sum(pod.request for pod in pods)
        self.history.append(CpuMoment(sample.clock, self.quota, used, requests))
        start = sample.clock - node.thresholds.cpu_evict_time_window_seconds
        while len(self.history) > 1 and self.history[1].clock <= start:
            self.history.popleft()


def _least(pod: BatchPod, subject: Subject, sample: Sample) -> int:
    if pod.leaving and sample.memory.percent > subject.node.thresholds.memory_goal_percent:
        return subject.node.capacity  # The node is waiting for its memory.
    least = LEAVING_MILLICORES if pod.leaving else CPU_STEP_MILLICORES
    return least if subject.layout.unified else max(least, pod.largest_cpu_limit)
