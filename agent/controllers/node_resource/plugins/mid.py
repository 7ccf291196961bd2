"""MidResource: what prod pods request and are predicted not to use, or a fixed share."""

from msgspec.structs import replace

from agent.controllers.node_resource.amounts import CPU, MEMORY, Amount, percent_of
from agent.controllers.node_resource.model import Inputs, Offer, Sum, Term
from agent.controllers.node_resource.names import MID_RESOURCES
from agent.controllers.node_resource.objects import NoUsage, Usage
from agent.controllers.node_resource.plugins.idle import fresh_usage, reservation
from agent.controllers.node_resource.pod_facts import PROD


def mid(inputs: Inputs, earlier: Offer) -> Offer:
    usage = fresh_usage(inputs)
    if isinstance(usage, NoUsage):
        return Offer(resources=dict.fromkeys(MID_RESOURCES, Sum(note=usage.reason)))
    strategy = inputs.strategy
    reserved, warnings = reservation(inputs.node)
    caps = (strategy.mid_cpu_threshold_percent, strategy.mid_memory_threshold_percent)
    sums = {}
    for resource in (CPU, MEMORY):
        if strategy.mid_reclaim_mode == "static":
            value = _static(inputs, resource)
        else:
            value = _dynamic(inputs, usage, reserved, resource)
        most = percent_of(inputs.node.capacity[resource], caps[resource])
        value = value.at_most(most, "cap", f"at most {caps[resource]} % of capacity")
        sums[MID_RESOURCES[resource]] = value.rounded()
    return Offer(resources=sums, warnings=warnings)


def _static(inputs: Inputs, resource: int) -> Sum:
    strategy, capacity = inputs.strategy, inputs.node.capacity[resource]
    shares = (strategy.mid_static_cpu_reserved_percent, strategy.mid_static_memory_reserved_percent)
    share = shares[resource]
    term = Term("static", percent_of(capacity, share), f"{share} % of capacity")
    return Sum((term,), {"capacity": capacity})


def _dynamic(inputs: Inputs, usage: Usage, reserved: Amount, resource: int) -> Sum:
    capacity, share = inputs.node.capacity[resource], inputs.strategy.mid_unallocated_percent
    unused = 0 if usage.node is None else capacity - usage.node[resource]
    hosted = sum(each.amount[resource] for each in usage.host_applications if each.priority == PROD)
    system = max(reserved[resource], usage.system[resource] + hosted)
    requested = sum(pod.request[resource] for pod in inputs.pods if pod.priority == PROD)
    unallocated = max(0, capacity - system - requested)
    reclaimed = (
        Sum((Term("reclaimable", usage.reclaimable[resource], "prod requests above their peak"),))
        .at_most(unused, "in_use", "at most what is unused now")
        .at_least(0, "overdrawn", "the value is never below 0")
    )
    note = f"{share} % of capacity - system - prod_requests"
    return replace(
        reclaimed,
        terms=(*reclaimed.terms, Term("unallocated", percent_of(unallocated, share), note)),
        figures={
            "capacity": capacity,
            "unused": unused,
            "system": system,
            "prod_requests": requested,
        },
    )
