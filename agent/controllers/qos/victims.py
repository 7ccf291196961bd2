"""Whether batch pods must go, how much they must free, and in which order. Pure."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from agent.controllers.node_resource.thresholds import Thresholds
from agent.controllers.qos.batch_pods import BatchPod
from agent.controllers.qos.sampling import Memory
from agent.quantity import approximate_bytes

Resource = Literal["cpu", "memory"]


class Candidate(NamedTuple):
    pod: BatchPod
    frees: int


class Shortage(Struct, frozen=True, kw_only=True):
    resource: Resource
    amount: int
    """Bytes, or millicores of requests, beyond what the pods that are leaving will free."""
    candidates: tuple[Candidate, ...]
    """All that may be evicted, in order. Whoever evicts stops once the amount is covered."""
    figures: str

    def about(self, candidate: Candidate) -> str:
        if self.resource == "cpu":
            return f"{self.figures}; this pod requests {candidate.frees}m"
        return f"{self.figures}; this pod uses {approximate_bytes(candidate.frees)}"


class CpuMoment(NamedTuple):
    """Millicores of all batch pods together, in one sample."""

    clock: float
    quota: int
    used: int
    requests: int


def memory_shortage(
    memory: Memory, used: Mapping[str, int], pods: Collection[BatchPod], thresholds: Thresholds
) -> Shortage | None:
    threshold, goal = thresholds.memory_evict_threshold_percent, thresholds.memory_goal_percent
    if memory.percent < threshold:
        return None
    amount = memory.capacity * (memory.percent - goal) // 100
    figures = (
        f"the node uses {memory.percent} % of its {approximate_bytes(memory.capacity)} of memory "
        f"and the threshold is {threshold} %, so {approximate_bytes(amount)} must be freed "
        f"to reach {goal} %"
    )
    candidates = [Candidate(pod, used.get(pod.key, 0)) for pod in pods]
    return _shortage("memory", amount, candidates, lambda each: each.frees, figures)


def cpu_shortage(
    history: Sequence[CpuMoment],
    used: Mapping[str, int],
    pods: Collection[BatchPod],
    thresholds: Thresholds,
) -> Shortage | None:
    """`history` ends with the present, and must reach back over the whole window."""
    lower, upper = thresholds.cpu_evict_lower_percent, thresholds.cpu_evict_upper_percent
    if lower is None or upper is None or not history:
        return None
    now = history[-1]
    start = now.clock - thresholds.cpu_evict_time_window_seconds
    if history[0].clock > start:
        return None
    for moments in ([now], [each for each in history if each.clock >= start]):
        _, quota, usage, requests = map(sum, zip(*moments, strict=True))
        busy = 100 * usage >= quota * thresholds.cpu_evict_usage_percent
        if not busy or 100 * quota > requests * lower:
            return None
    amount = math.ceil(now.requests * upper / 100) - now.quota
    figures = (
        f"batch pods request {now.requests}m of CPU and get {now.quota}m, which is at most "
        f"{lower} %, so {amount}m of requests must go"
    )
    candidates = [Candidate(pod, pod.request) for pod in pods if pod.key in used]
    return _shortage(
        "cpu", amount, candidates, lambda each: used[each.pod.key] / each.frees, figures
    )


def _shortage(
    resource: Resource,
    amount: int,
    candidates: Collection[Candidate],
    size: Callable[[Candidate], float],
    figures: str,
) -> Shortage:
    staying = [e for e in candidates if e.frees and e.pod.evictable and not e.pod.leaving]
    staying.sort(key=lambda each: (each.pod.priority, -size(each), each.pod.key))
    coming = sum(each.frees for each in candidates if each.pod.leaving)
    return Shortage(
        resource=resource, amount=amount - coming, candidates=tuple(staying), figures=figures
    )
