"""Batch per NUMA zone, for the node's NodeResourceTopology object. Pure.

Each zone is calculated as a node of its own, which has the zone's part of every figure. The Node's
values do not depend on the result.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from agent.cluster.kinds import Json
from agent.controllers.node_resource.amounts import Amount
from agent.controllers.node_resource.model import Inputs, Offer
from agent.controllers.node_resource.names import BATCH_RESOURCES
from agent.controllers.node_resource.objects import NoUsage, Usage, Used, Zone
from agent.controllers.node_resource.plugins.batch import batch_sums
from agent.controllers.node_resource.plugins.idle import fresh_usage, reservation

ZoneValues = Mapping[str, Mapping[str, int]]
"""By the zone's name, and then by the resource's."""


def batch_by_zone(inputs: Inputs, offer: Offer) -> ZoneValues:
    """`offer` is the Node's. If that leaves batch as it is, so do the zones."""
    if not inputs.zones or BATCH_RESOURCES[0] not in offer.resources:
        return {}
    usage = fresh_usage(inputs)
    if isinstance(usage, NoUsage):
        return reset(inputs.zones)
    return {zone.name: _batch_of(zone, inputs, usage, offer) for zone in inputs.zones}


def reset(zones: Sequence[Zone]) -> ZoneValues:
    return {zone.name: dict.fromkeys(zone.published, 0) for zone in zones if zone.published}


def have_moved(zones: Sequence[Zone], values: ZoneValues, threshold: float) -> bool:
    pairs = (
        (zone.published.get(name), new)
        for zone in zones
        for name, new in values.get(zone.name, {}).items()
    )
    return any(old is None or abs(new - float(old)) > float(old) * threshold for old, new in pairs)


def with_values(topology: Json, values: ZoneValues) -> Json:
    """The stored object with these values, and with all else as it is."""
    zones = []
    for zone in topology.get("zones") or ():
        ours = values.get(zone.get("name"), {})
        entries = [each for each in zone.get("resources") or () if each.get("name") not in ours]
        entries += [
            {"name": name} | dict.fromkeys(("capacity", "allocatable", "available"), str(value))
            for name, value in ours.items()
        ]
        zones.append(zone | {"resources": entries} if ours else zone)
    return topology | {"zones": zones}


def _batch_of(zone: Zone, inputs: Inputs, usage: Usage, offer: Offer) -> dict[str, int]:
    numbers = {each.number for each in inputs.zones}
    even = Fraction(1, len(inputs.zones))
    parts = {}
    for pod in inputs.pods:
        own = numbers.intersection(pod.numa_nodes)
        parts[pod.key] = Fraction(zone.number in own, len(own)) if own else even

    def part_used(used: Used, part: Fraction) -> Used:
        return Used(used.priority, _part(used.amount, part))

    sums = batch_sums(
        replace(
            inputs,
            node=replace(inputs.node, capacity=zone.allocatable),
            pods=[replace(pod, request=_part(pod.request, parts[pod.key])) for pod in inputs.pods],
        ),
        replace(
            usage,
            system=_part(usage.system, even),
            pods={key: part_used(used, parts.get(key, even)) for key, used in usage.pods.items()},
            host_applications=tuple(part_used(used, even) for used in usage.host_applications),
        ),
        _part(reservation(inputs.node)[0], even),
        offer,
    )
    return {name: each.value or 0 for name, each in sums.items()}


def _part(amount: Amount, part: Fraction) -> Amount:
    return Amount(amount.cpu * part, amount.memory * part)
