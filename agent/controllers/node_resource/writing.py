"""Whether a Node is due a write, and the patch. Pure.

An offer is compared with the stored Node, never with the last offer, so small changes add up and
whatever somebody else removes comes back. A patch names our own keys only.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.cluster.kinds import Json
from agent.controllers.node_resource.calculation import Calculation
from agent.controllers.node_resource.model import Offer
from agent.controllers.node_resource.names import (
    AMPLIFICATION_ANNOTATION,
    IDLE_RESOURCES,
    NORMALIZATION_ANNOTATION,
)
from agent.controllers.node_resource.objects import NodeFacts
from agent.controllers.node_resource.plugins.ratios import stored_ratio
from agent.controllers.node_resource.strategy import Strategy

RATIO_TOLERANCE = 0.01


class Decision(Struct, frozen=True):
    """Why the status is due, and why the metadata is. With neither, nothing is written."""

    status: str = ""
    metadata: str = ""

    @property
    def due(self) -> str:
        return "; ".join(filter(None, [self.status, self.metadata]))


def decide(
    node: NodeFacts, calculation: Calculation, strategy: Strategy, since_write: float | None
) -> Decision:
    """`since_write` is the age of our last status write, or None if there has been none."""
    return Decision(
        next(_status_reasons(node, calculation, strategy, since_write), ""),
        next(_metadata_reasons(node, calculation.offer), ""),
    )


def patch_for(
    node: NodeFacts,
    values: Mapping[str, int | None],
    labels: Mapping[str, str | None],
    annotations: Mapping[str, str | None],
) -> Json:
    """A merge patch, in which None deletes. With `values` it must go to the status subresource."""
    # With the UID it cannot land on a new Node of the same name.
    metadata: Json = {"uid": node.uid, "labels": labels, "annotations": annotations}
    patch: Json = {"metadata": {key: value for key, value in metadata.items() if value}}
    if values:
        texts = {name: None if value is None else str(value) for name, value in values.items()}
        patch["status"] = {"capacity": texts, "allocatable": texts}
    return patch


def _status_reasons(
    node: NodeFacts, calculation: Calculation, strategy: Strategy, since_write: float | None
) -> Iterator[str]:
    offered = calculation.offer.resources
    for name, value in offered.items():
        old, new, floor = node.published.get(name), value.value, calculation.floors.get(name)
        if old == new:
            continue
        if old is None or new is None:
            yield f"{name} {'appears' if old is None else 'is removed'}"
        elif abs(float(new - old)) > float(old) * strategy.resource_diff_threshold:
            yield f"{name} moves from {old} to {new}"
        # The threshold is for figures that jitter. A lost card is none, even one of sixteen.
        elif new < old and name not in IDLE_RESOURCES:
            yield f"{name} falls from {old} to {new}"
        # However small the step: too little fails pods, and too much is sold again.
        elif floor is not None and (old < floor or new == floor):
            yield f"{name} follows what live pods request, from {old} to {new}"
    if offered and since_write is None:
        yield "this agent has not written these resources yet"
    elif offered and since_write and since_write > strategy.update_time_threshold_seconds:
        yield f"the last write is over {strategy.update_time_threshold_seconds} s old"


def _metadata_reasons(node: NodeFacts, offer: Offer) -> Iterator[str]:
    for name, value in offer.labels.items():
        if node.labels.get(name) != value:
            yield f"label {name} changes"
    if ratio := offer.annotations.get(NORMALIZATION_ANNOTATION):
        old = stored_ratio(node)
        if old is None or abs(float(ratio) - old) > RATIO_TOLERANCE:
            yield f"the normalization ratio becomes {ratio}"
    stored = node.annotations.get(AMPLIFICATION_ANNOTATION) or None
    if offer.annotations.get(AMPLIFICATION_ANNOTATION, stored) != stored:
        yield "the amplification ratios change"
