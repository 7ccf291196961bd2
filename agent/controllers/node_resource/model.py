"""What goes into the calculation for one node, and what comes out."""

import math
from collections.abc import Collection, Mapping
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from agent.controllers.node_resource.amounts import Number
from agent.controllers.node_resource.config_map import Amplification, Normalization
from agent.controllers.node_resource.objects import DeviceFacts, NodeFacts, NoUsage, Usage, Zone
from agent.controllers.node_resource.pod_facts import PodFacts
from agent.controllers.node_resource.strategy import Strategy

T = TypeVar("T")


class Unknown(Struct, frozen=True):
    """An input that cannot be read. That is not the same as absent: it removes nothing."""

    reason: str


class SkippedError(Exception):
    """The plugin lacks an input, and leaves what it owns as it is."""


def known(value: T | Unknown) -> T:
    if isinstance(value, Unknown):
        raise SkippedError(value.reason)
    return value


class Inputs(Struct, frozen=True, kw_only=True):
    now: float
    """Seconds since the epoch."""
    node: NodeFacts
    pods: Collection[PodFacts]
    """The node's live pods."""
    strategy: Strategy
    usage: Usage | NoUsage | Unknown
    device: DeviceFacts | Unknown = DeviceFacts()
    cpu_info: str | Unknown = ""
    normalization: Normalization | Unknown = Normalization()
    amplification: Amplification | Unknown = Amplification()
    gpu_shared: bool = False
    protect_pods: bool = True
    zones: tuple[Zone, ...] = ()


class Term(Struct, frozen=True, gc=False):
    name: str
    value: Number
    """With its sign."""
    note: str = ""


class Sum(Struct, frozen=True):
    """A resource's value as terms that add up to it. With no terms, the resource is removed.

    A bound is a term too, of the amount that it adds or takes away, so the sum always checks.
    """

    terms: tuple[Term, ...] = ()
    figures: Mapping[str, Number] = {}
    """Inputs that the terms were chosen or made from."""
    note: str = ""
    """Why there is no calculated value, if there is none."""

    @property
    def exact(self) -> Number:
        return sum(term.value for term in self.terms)

    @property
    def value(self) -> int | None:
        return math.ceil(self.exact) if self.terms else None

    def moved_to(self, value: Number, name: str, note: str) -> Self:
        change = value - self.exact
        return replace(self, terms=(*self.terms, Term(name, change, note))) if change else self

    def at_least(self, value: Number, name: str, note: str) -> Self:
        return self.moved_to(max(self.exact, value), name, note)

    def at_most(self, value: Number, name: str, note: str) -> Self:
        return self.moved_to(min(self.exact, value), name, note)

    def rounded(self) -> Self:
        return self.moved_to(math.ceil(self.exact), "rounding", "up to a whole number")


class Offer(Struct, frozen=True, kw_only=True):
    """What the Node should carry. A key that is not here is left alone."""

    resources: Mapping[str, Sum] = {}
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str | None] = {}
    """None deletes one."""
    warnings: tuple[str, ...] = ()

    def __or__(self, other: "Offer") -> "Offer":
        return Offer(
            resources={**self.resources, **other.resources},
            labels={**self.labels, **other.labels},
            annotations={**self.annotations, **other.annotations},
            warnings=tuple(dict.fromkeys(self.warnings + other.warnings)),
        )
