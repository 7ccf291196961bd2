"""How much CPU batch may use, and how that is divided among its pods. Pure; all in millicores.

Koordlet puts one quota on kubelet's BestEffort cgroup. That also stalls every other pod in it,
such as kube-proxy and mid pods, so here each batch pod gets a share of the quota as its own.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from agent.controllers.node_resource.local.limits import CPU_STEP_MILLICORES
from agent.controllers.node_resource.model import Sum, Term
from agent.controllers.node_resource.thresholds import Thresholds
from agent.controllers.qos.sampling import Sample

MINIMUM_TERM = "minimum"
# These three are koordlet's.
LEAST_MILLICORES = 20
RISE_PERCENT, IGNORED_PERCENT = 10, 1
# A pod that uses this much of its share is taken to be held back by it.
HUNGRY = 0.9
# Any other keeps this much more than it uses, which leaves it clear of that mark.
HEADROOM = 1.25
# Each write gives the pod a fresh period, so a share that moves by less is left as it is.
IGNORED_SHARE = 0.03


class Demand(NamedTuple):
    weight: int
    least: int
    most: int
    used: int


def allowed(capacity: int, reserved: int, sample: Sample, thresholds: Thresholds) -> Sum:
    percent = thresholds.cpu_suppress_threshold_percent
    least = max(LEAST_MILLICORES, capacity * thresholds.cpu_suppress_min_percent // 100)
    terms = (
        Term("threshold", capacity * percent // 100, f"{percent} % of capacity"),
        Term("other_pods", -sample.other_pods, "usage of the pods that are not batch"),
        Term("system", -max(sample.system, reserved), "the larger of system_usage and reserved"),
    )
    figures = {"capacity": capacity, "system_usage": sample.system, "reserved": reserved}
    return Sum(terms, figures).at_least(least, MINIMUM_TERM, f"batch always keeps {least:,}")


def is_at_minimum(allowance: Sum) -> bool:
    return allowance.terms[-1].name == MINIMUM_TERM


def next_quota(present: int | None, allowance: Sum, capacity: int) -> int:
    """It falls at once, rises in steps, and ignores jitter unless that keeps it off the minimum."""
    wanted = int(allowance.exact)
    if present is None or is_at_minimum(allowance):
        return wanted
    if 100 * abs(wanted - present) < capacity * IGNORED_PERCENT:
        return present
    return min(wanted, present + capacity * RISE_PERCENT // 100)


def divide(quota: int, demands: Mapping[str, Demand], present: Mapping[str, int]) -> dict[str, int]:
    """Divide by weight, and pass on what a pod does not use. `present` is the last result."""
    shares = {key: float(min(each.least, each.most)) for key, each in demands.items()}
    wanted = {key: _wanted(each, present.get(key)) for key, each in demands.items()}
    for ceilings in (wanted, {key: each.most for key, each in demands.items()}):
        left = max(0, quota - sum(shares.values()))
        room = {key: max(0, ceilings[key] - share) for key, share in shares.items()}
        weights = sum(each.weight for each in demands.values())
        # Those that are full soonest come first, so that the others share what they leave.
        for key in sorted(room, key=lambda key: room[key] / demands[key].weight):
            given = min(room[key], left * demands[key].weight / weights)
            shares[key] += given
            left, weights = left - given, weights - demands[key].weight
    return {key: _settled(share, present.get(key), demands[key]) for key, share in shares.items()}


def _wanted(demand: Demand, share: int | None) -> int:
    if share is None or demand.used >= HUNGRY * share:
        return demand.most
    steps = math.ceil(demand.used * HEADROOM / CPU_STEP_MILLICORES)
    return min(demand.most, steps * CPU_STEP_MILLICORES)


def _settled(share: float, present: int | None, demand: Demand) -> int:
    inside = present is not None and demand.least <= present < demand.most and share < demand.most
    if present and inside and abs(share - present) <= IGNORED_SHARE * present:
        return present
    return round(share)
