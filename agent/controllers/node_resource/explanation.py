"""A node's last reconcile result, as lines for a person, as data and as metrics. Pure."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct
from prometheus_client.metrics_core import Metric

from agent.cluster.records import timestamp
from agent.controllers.node_resource.amounts import Number
from agent.controllers.node_resource.calculation import Calculation
from agent.controllers.node_resource.model import Sum
from agent.controllers.node_resource.names import IDLE_RESOURCES, ORIGIN_ANNOTATION
from agent.controllers.node_resource.objects import NodeFacts
from agent.controllers.node_resource.strategy import Strategy
from agent.controllers.node_resource.writing import Decision
from agent.quantity import approximate_bytes
from agent.telemetry.metrics import gauge_family


class ReconcileResult(Struct, frozen=True, kw_only=True):
    at: float
    node: NodeFacts
    """As it is stored, after any write."""
    strategy: Strategy
    calculation: Calculation
    decision: Decision
    error: str = ""
    """Why the write that was due failed."""
    last_write: str = ""
    """When and why an earlier reconcile wrote."""

    @property
    def verdict(self) -> str:
        due = self.decision.due
        if due and self.error:
            return f"not written, though {due}: {self.error}"
        if due:
            return f"written, because {due}"
        if not self.calculation.offer.resources:
            return "not written, because no plugin has a value"
        return (
            "not written, because nothing moved by more than "
            f"{self.strategy.resource_diff_threshold * 100:g} % and the last write is at most "
            f"{self.strategy.update_time_threshold_seconds} s old"
        )

    @property
    def degraded(self) -> str:
        """Why batch and mid are withdrawn from a node that should have them, if they are."""
        offered = self.calculation.offer.resources
        notes = (offered[name].note for name in IDLE_RESOURCES if name in offered)
        return next(notes, "") if self.strategy.enable else ""

    @property
    def warnings(self) -> list[str]:
        failures = [f"{name} failed: {why}" for name, why in self.calculation.failed.items()]
        return [*self.calculation.offer.warnings, *failures]

    @property
    def sums(self) -> dict[str, Sum]:
        """Without the devices that the node does not have, which are most."""
        return {
            name: value
            for name, value in sorted(self.calculation.offer.resources.items())
            if value.terms or name in IDLE_RESOURCES or name in self.node.published
        }


def lines(last: ReconcileResult) -> Iterator[str]:
    yield f"{last.node.name} at {timestamp(last.at)}: {last.verdict}"
    if last.last_write:
        yield f"  before that, {last.last_write}"
    if last.strategy.overridden_by:
        yield f"  strategy overridden by {', '.join(last.strategy.overridden_by)}"
    for name, value in last.sums.items():
        yield from _sum_lines(name, value, last.node.published.get(name))
    for zone, values in last.calculation.zones.items():
        yield f"  NUMA zone {zone}: " + ", ".join(f"{k} {_shown(n)}" for k, n in values.items())
    for name, text in last.calculation.offer.annotations.items():
        if text and name != ORIGIN_ANNOTATION:
            yield f"  {name}: {text}"
    for plugin, reason in last.calculation.skipped.items():
        yield f"  {plugin} is skipped: {reason}"


def details(last: ReconcileResult) -> dict[str, Any]:
    return {
        "calculatedAt": timestamp(last.at),
        "verdict": last.verdict,
        "lastWrite": last.last_write,
        "overriddenBy": list(last.strategy.overridden_by),
        "skipped": dict(last.calculation.skipped),
        "failed": dict(last.calculation.failed),
        "zones": dict(last.calculation.zones),
        "resources": {
            name: _sum_details(value, last.node.published.get(name))
            for name, value in last.sums.items()
        },
    }


def families(
    every: Collection[ReconcileResult], explained: Sequence[ReconcileResult]
) -> Iterator[Metric]:
    """Counts over `every` node, and series of their own for the `explained` ones."""
    sums = [((last.node.name, n), value) for last in explained for n, value in last.sums.items()]
    yield gauge_family(
        "node_resource_calculated",
        "The value of a resource, written or not. CPU is in millicores, memory in bytes.",
        ["node", "resource"],
        ((key, float(value.exact)) for key, value in sums if value.terms),
    )
    yield gauge_family(
        "node_resource_term",
        "One term of a calculated value, with its sign. The terms add up to the value.",
        ["node", "resource", "term"],
        (((*key, term.name), float(term.value)) for key, value in sums for term in value.terms),
    )
    yield gauge_family(
        "node_resource_input",
        "A figure that the terms were chosen or made from.",
        ["node", "resource", "input"],
        (((*key, name), float(n)) for key, value in sums for name, n in value.figures.items()),
    )
    yield gauge_family(
        "node_resource_degraded_nodes",
        "Nodes that have colocation enabled and no fresh usage to calculate from.",
        [],
        [((), sum(bool(last.degraded) for last in every))],
    )


def _sum_lines(name: str, value: Sum, published: Number | None) -> Iterator[str]:
    on_node = "not on the Node" if published is None else f"the Node has {_shown(published)}"
    if not value.terms:
        yield f"  {name}: none, because {value.note} ({on_node})"
        return
    in_bytes = name.endswith("-memory")
    unit = " in bytes" if in_bytes else " in millicores" if name in IDLE_RESOURCES else ""
    yield f"  {name}{unit}" + (f": only the floor, because {value.note}" if value.note else "")
    yield from term_lines(value, on_node, in_bytes=in_bytes)


def term_lines(value: Sum, remark: str, *, in_bytes: bool = False) -> Iterator[str]:
    """The terms one below another, with `remark` beside their sum."""
    rows = [
        ("-" if term.value < 0 else "+", max(term.value, -term.value), term.name, term.note)
        for term in value.terms
    ]
    rows.append(("=", value.exact, "value", remark))
    width = max(len(_shown(amount)) for _, amount, _, _ in rows)
    for sign, amount, label, note in rows:
        rough = f" {approximate_bytes(float(amount)):>8}" if in_bytes else ""
        yield f"    {sign} {_shown(amount):>{width}}{rough}  {label:<16} {note}".rstrip()
    if value.figures:
        yield "    from " + ", ".join(f"{k} {_shown(n)}" for k, n in value.figures.items())


def _sum_details(value: Sum, published: Number | None) -> dict[str, Any]:
    return {
        "value": value.value,
        "onNode": None if published is None else _plain(published),
        "note": value.note,
        "terms": [
            {"name": term.name, "value": _plain(term.value), "note": term.note}
            for term in value.terms
        ],
        "inputs": {name: _plain(figure) for name, figure in value.figures.items()},
    }


def _plain(value: Number) -> float:
    return int(value) if value.denominator == 1 else float(value)


def _shown(value: Number) -> str:
    return f"{_plain(value):,}"
