"""What the leader and a node tell each other, in two annotations of the Node. Pure.

Kubelet's credentials reach no claim, but they do reach the node's own Node. Only the node grants
space, and only the leader writes PersistentVolumes. Both annotations list only work in progress.
Hosts are upgraded one by one, so fields may only be added.
"""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from agent.devices.volumes import Granted, NewVolume

T = TypeVar("T")

ORDERS = "device-agent/volume-orders"
REPORT = "device-agent/volume-report"

MAKE, DISCARD, GROW, REMOVE = "make", "discard", "grow", "remove"
DONE, REFUSED, WAITING = "done", "refused", "waiting"


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    verb: str
    volumes: tuple[NewVolume, ...] = ()
    """To make, all or none, or to discard."""
    name: str = ""
    """Of the PersistentVolume to grow or remove."""
    handle: str = ""
    size: int = 0
    silent: bool = False
    """It takes back a make order that the node never answered."""

    @property
    def names(self) -> set[str]:
        """The PersistentVolumes that it is about. Each is in at most one order of a node."""
        return {volume.name for volume in self.volumes} or {self.name}


Orders = Mapping[str, Order]
"""By a random ID, which the answer repeats."""


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    state: str
    reason: str = ""
    granted: tuple[Granted, ...] = ()


class NodeReport(msgspec.Struct, frozen=True):
    free: Mapping[str, int] = {}
    """The bytes that claims may have, by pool."""
    answers: Mapping[str, Answer] = {}


def read_orders(text: str) -> Orders:
    return _read(text, dict[str, Order]) or {}


def read_report(text: str) -> NodeReport:
    return _read(text, NodeReport) or NodeReport()


def written(value: Orders | NodeReport) -> str | None:
    """Return the annotation's text, or None where a merge patch should remove it."""
    return msgspec.json.encode(value, order="sorted").decode() if value else None


def _read(text: str, into: type[T]) -> T | None:
    """What cannot be read orders nothing and answers nothing. Its writer then writes it anew."""
    try:
        return msgspec.json.decode(text, type=into)
    except (ValueError, RecursionError):
        return None
