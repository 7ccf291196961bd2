"""What batch and mid have in common: when they are offered at all, and what the node reserves."""

import re
from typing import Any

from msgspec import Struct, field

from agent.controllers.node_resource.amounts import NOTHING, Amount, amount_of, remainder
from agent.controllers.node_resource.go_json import read_json
from agent.controllers.node_resource.model import Inputs, known
from agent.controllers.node_resource.names import NODE_PREFIX
from agent.controllers.node_resource.objects import NodeFacts, NoUsage, Usage

RESERVATION_ANNOTATION = NODE_PREFIX + "reservation"
# Koordinator's webhook amplifies `status.allocatable`, and keeps kubelet's own figures here.
RAW_ALLOCATABLE_ANNOTATION = NODE_PREFIX + "raw-allocatable"
# As many as Koordinator allows.
_MAX_CPUS = 4096


class _Reservation(Struct, frozen=True):
    resources: dict[str, Any] = {}
    reserved_cpus: str = field(default="", name="reservedCPUs")


def fresh_usage(inputs: Inputs) -> Usage | NoUsage:
    """The report to calculate from, or the reason to remove the resources."""
    if not inputs.strategy.enable:
        return NoUsage("colocation is not enabled for this node")
    usage: Usage | NoUsage = known(inputs.usage)
    minutes = inputs.strategy.degrade_time_minutes
    if isinstance(usage, Usage) and inputs.now > usage.at + 60 * minutes:
        return NoUsage(f"usage was last reported over {minutes} min ago (degradeTimeMinutes)")
    return usage


def reservation(node: NodeFacts) -> tuple[Amount, tuple[str, ...]]:
    """The larger of kubelet's reservation and the annotation's, and a warning for a bad one."""
    allocatable, warnings = kubelets_allocatable(node)
    try:
        annotated = _annotated(node.annotations.get(RESERVATION_ANNOTATION))
    except ValueError as error:
        annotated = NOTHING
        warnings += (f"annotation {RESERVATION_ANNOTATION} is ignored: {error}",)
    kubelet = remainder(node.capacity, [allocatable])
    return Amount(max(kubelet.cpu, annotated.cpu), max(kubelet.memory, annotated.memory)), warnings


def kubelets_allocatable(node: NodeFacts) -> tuple[Amount, tuple[str, ...]]:
    """What is allocatable before any amplification, and a warning if the annotation is bad."""
    try:
        raw = read_json(node.annotations.get(RAW_ALLOCATABLE_ANNOTATION) or "{}", dict[str, Any])
        cpu, memory = amount_of(raw)
    except ValueError as error:
        return node.allocatable, (f"annotation {RAW_ALLOCATABLE_ANNOTATION} is ignored: {error}",)
    return Amount(cpu or node.allocatable.cpu, memory or node.allocatable.memory), ()


def _annotated(text: str | None) -> Amount:
    if not text:
        return NOTHING
    reserved = read_json(text, _Reservation)
    amount = amount_of(reserved.resources)
    if reserved.reserved_cpus:
        return Amount(1000 * _count_cpus(reserved.reserved_cpus), amount.memory)
    return amount


def _count_cpus(text: str) -> int:
    cpus = 0  # One bit for each.
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or int(match[2] or match[1]) > _MAX_CPUS:
            raise ValueError(f"{text[:40]!r} is not a CPU list like 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        cpus |= (2 << last) - (1 << first) if first <= last else 0
    return cpus.bit_count()
