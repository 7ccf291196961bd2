"""Judges one Node: is its agent alive, and what is wrong with its devices? Pure."""

from datetime import datetime, timedelta

from msgspec import Struct

from agent.cluster.summary import (
    CONDITION,
    HEARTBEAT_SECONDS,
    STARTING,
    ResourceSummary,
    Summary,
    read_summary,
)
from agent.fleet.nodes import FleetNode

SILENT_AFTER = timedelta(seconds=2 * HEARTBEAT_SECONDS + 60)


class Row(Struct, frozen=True, rename="camel"):
    """One resource of one node. `fleet -o json` prints these, so keys only get added."""

    node: str
    resource: str
    """Empty for an agent that has no devices, or has not summed them up."""
    total: int
    held: int
    free: int
    unhealthy: int
    cordoned: int
    why: tuple[str, ...]
    version: str
    silent: bool
    """The agent is stopped or out of reach, so the counts are its last ones."""
    problem: bool


def rows_of(node: FleetNode, now: datetime) -> list[Row]:
    """A Node that no agent has ever written to has none."""
    summary = read_summary(node.metadata.annotations.summary)
    if summary is None and node.condition(CONDITION) is None:
        return []
    silence = _why_silent(node, summary, now)
    general = [*filter(None, [silence]), *(summary.problems if summary else ())]
    remarks = []
    if summary is None:
        remarks.append("its agent writes no summary; upgrade it")
    elif summary.shortened:
        remarks.append("shortened; `device-agent status` on the node has the rest")
    return [
        Row(
            node=node.metadata.name,
            resource=each.name,
            total=each.total,
            held=each.held,
            free=0 if silence else each.free,
            unhealthy=each.unhealthy,
            cordoned=each.cordoned,
            why=(*general, *_reasons(each), *remarks),
            version=summary.version if summary else "",
            silent=bool(silence),
            problem=bool(general) or _is_troubled(each) or (not summary and _is_unwell(node)),
        )
        for each in (summary and summary.resources) or [ResourceSummary("")]
    ]


def _why_silent(node: FleetNode, summary: Summary | None, now: datetime) -> str:
    condition, ready = node.condition(CONDITION), node.condition("Ready")
    if condition and condition.status == "Unknown" and condition.reason != STARTING:
        return "the agent was stopped"
    if ready and ready.status == "Unknown":
        return "the node does not report"
    if summary is None:
        return ""  # release 0.1.0 has no heartbeat
    if condition and (beat := condition.last_heartbeat_time) and now - beat > SILENT_AFTER:
        return f"no word from the agent since {beat:%Y-%m-%d %H:%M} UTC"
    # Kubelet drops a resource to 0 as soon as its stream ends, long before a heartbeat is missed.
    counts = [node.status.allocatable.get(r.name) for r in summary.resources if r.listed]
    if counts and all(count == "0" for count in counts):
        return "kubelet has lost the agent's device lists"
    return ""


def _reasons(resource: ResourceSummary) -> list[str]:
    return [": ".join(filter(None, [f"{w.device} {w.state}", w.reason])) for w in resource.why]


def _is_troubled(resource: ResourceSummary) -> bool:
    """Every pool withholds its reserve. That is a problem only when nothing else is left."""
    nothing_left = resource.total > 0 and not (resource.held or resource.free)
    out_of_service = resource.unhealthy or resource.cordoned
    return bool(nothing_left or out_of_service) or any(w.state != "withheld" for w in resource.why)


def _is_unwell(node: FleetNode) -> bool:
    condition = node.condition(CONDITION)
    return condition is not None and condition.status != "True"
