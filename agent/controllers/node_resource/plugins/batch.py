"""BatchResource: capacity, less a safety margin, the system and the prod and mid pods.

Batch pods never lower the value. The scheduler subtracts their requests from it.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec
from msgspec import Struct

from agent.controllers.node_resource.amounts import CPU, MEMORY, Amount, Number, number, percent_of
from agent.controllers.node_resource.go_json import read_json
from agent.controllers.node_resource.model import Inputs, Offer, Sum, Term
from agent.controllers.node_resource.names import (
    BATCH_RESOURCES,
    NODE_PREFIX,
    NORMALIZATION_ANNOTATION,
    ORIGIN_ANNOTATION,
)
from agent.controllers.node_resource.objects import NodeFacts, NoUsage, Usage
from agent.controllers.node_resource.plugins.idle import fresh_usage, reservation
from agent.controllers.node_resource.pod_facts import BATCH, LOW_PRIORITIES, MID, PROD, PodFacts
from agent.controllers.node_resource.strategy import Strategy

THIRD_PARTY_ANNOTATION = NODE_PREFIX + "thirdPartyAllocations"


class _Origin(Struct, frozen=True):
    resources: dict[str, Any] = {}


class _Allocation(Struct, frozen=True):
    priority: str = ""
    resources: dict[str, Any] = {}


class _Allocations(Struct, frozen=True):
    allocations: tuple[_Allocation, ...] = ()


def batch(inputs: Inputs, earlier: Offer) -> Offer:
    usage = fresh_usage(inputs)
    if isinstance(usage, NoUsage):
        return share_out(inputs.node, dict.fromkeys(BATCH_RESOURCES, Sum(note=usage.reason)))
    reserved, warnings = reservation(inputs.node)
    sums = batch_sums(inputs, usage, reserved, earlier)
    return Offer(warnings=warnings) | share_out(inputs.node, sums)


def batch_sums(inputs: Inputs, usage: Usage, reserved: Amount, earlier: Offer) -> dict[str, Sum]:
    """The formula, for a node or for one of its NUMA zones."""
    cpu, memory = (_idle(inputs, usage, reserved, resource) for resource in (CPU, MEMORY))
    ratio = float(earlier.annotations.get(NORMALIZATION_ANNOTATION) or 1)
    if ratio > 1:
        normalized = math.ceil(Fraction(int(float(cpu.exact * 1000) * ratio), 1000))
        cpu = cpu.moved_to(normalized, "normalization", f"times the CPU ratio {ratio:.2f}")
    return dict(zip(BATCH_RESOURCES, (cpu, memory), strict=True))


def share_out(node: NodeFacts, sums: Mapping[str, Sum]) -> Offer:
    """Record the values for other schedulers, such as YARN, and subtract what those have taken."""
    warnings: tuple[str, ...] = ()
    try:
        taken = _taken_by_others(node)
    except ValueError as error:
        taken = dict.fromkeys(BATCH_RESOURCES, 0)
        warnings = (f"annotation {THIRD_PARTY_ANNOTATION} is ignored: {error}",)
    return Offer(
        resources={name: _less(value, taken[name]) for name, value in sums.items()},
        annotations={
            ORIGIN_ANNOTATION: origin(node, {name: each.value or 0 for name, each in sums.items()})
        },
        warnings=warnings,
    )


def origin(node: NodeFacts, values: Mapping[str, int]) -> str | None:
    """The origin annotation with these batch values and no others. Other names in it are kept."""
    try:
        stored = read_json(node.annotations.get(ORIGIN_ANNOTATION, "{}"), _Origin).resources
    except ValueError:
        stored = {}
    resources = {name: value for name, value in stored.items() if name not in BATCH_RESOURCES}
    resources |= {name: str(value) for name, value in values.items()}
    if not resources:
        return None
    return msgspec.json.encode({"resources": resources}, order="sorted").decode()


def _idle(inputs: Inputs, usage: Usage, reserved: Amount, resource: int) -> Sum:
    policy, fill, cap = _rules(inputs.strategy, resource)
    capacity = inputs.node.capacity[resource]
    hosted = sum(
        each.amount[resource] for each in usage.host_applications if each.priority in (PROD, MID)
    )
    pods = [pod for pod in inputs.pods if pod.priority not in LOW_PRIORITIES]
    if policy == "request":
        taken = [
            Term("system", -reserved[resource], "reserved"),
            Term("pod_requests", -sum(p.request[resource] for p in pods), "of prod and mid pods"),
        ]
    else:
        system = max(usage.system[resource] + hosted, reserved[resource])
        taken = [
            Term("system", -system, "the larger of system_usage + host_applications and reserved"),
            *_pod_terms(pods, usage, policy, resource),
            _departed(inputs, usage, resource),
        ]
    idle = Sum(
        (
            Term("capacity", capacity),
            Term("margin", -percent_of(capacity, 100 - fill), f"all above {fill} % of capacity"),
            *taken,
        ),
        {
            "system_usage": usage.system[resource],
            "host_applications": hosted,
            "reserved": reserved[resource],
        },
    ).at_least(0, "overdrawn", "the value is never below 0")
    if cap is not None:
        idle = idle.at_most(percent_of(capacity, cap), "cap", f"at most {cap} % of capacity")
    return idle.rounded()


def _rules(strategy: Strategy, resource: int) -> tuple[str, int, int | None]:
    if resource == MEMORY:
        return (
            strategy.memory_calculate_policy,
            strategy.memory_reclaim_threshold_percent,
            strategy.batch_memory_threshold_percent,
        )
    return (
        "usage" if strategy.cpu_calculate_policy == "request" else strategy.cpu_calculate_policy,
        strategy.cpu_reclaim_threshold_percent,
        strategy.batch_cpu_threshold_percent,
    )


def _pod_terms(pods: list[PodFacts], usage: Usage, policy: str, resource: int) -> list[Term]:
    measured: Number = 0
    unmeasured: Number = 0
    for pod in pods:
        request, used = pod.request[resource], usage.pods.get(pod.key)
        if used is None:
            unmeasured += request
        elif policy == "maxUsageRequest":
            measured += max(request, used.amount[resource])
        elif pod.qos == "LSE" and resource == CPU:  # Its cores are its own, busy or not.
            measured += request
        else:
            measured += used.amount[resource]
    counted = "the larger of usage and request" if policy == "maxUsageRequest" else "usage"
    return [
        Term("measured_pods", -measured, f"{counted} of prod and mid pods"),
        Term("unmeasured_pods", -unmeasured, "requests of those with no metric yet"),
    ]


def _departed(inputs: Inputs, usage: Usage, resource: int) -> Term:
    live = {pod.key for pod in inputs.pods}
    used = sum(
        each.amount[resource]
        for key, each in usage.pods.items()
        if key not in live and each.priority not in LOW_PRIORITIES
    )
    return Term("departed_pods", -used, "usage of those that ended since the report")


def _taken_by_others(node: NodeFacts) -> dict[str, Number]:
    entries = read_json(node.annotations.get(THIRD_PARTY_ANNOTATION) or "{}", _Allocations)
    taken = [each.resources for each in entries.allocations if each.priority == BATCH]
    return {name: sum(number(str(each.get(name, 0))) for each in taken) for name in BATCH_RESOURCES}


def _less(value: Sum, taken: Number) -> Sum:
    if not value.terms:
        return value
    left = max(0, value.exact - max(0, taken))
    return value.moved_to(left, "third_party", "taken by other schedulers").rounded()
