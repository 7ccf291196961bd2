"""Decides what a container's FPGA resources mean, or why it may not have them. Pure."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from agent.controllers.fpga_webhook.mappings import FUNCTIONS, REGIONS, Catalogue, Mapping
from agent.controllers.fpga_webhook.pod import Container
from agent.plugins.fpga.names import (
    AFU_VARIABLE,
    REGION_PREFIX,
    REGION_VARIABLE,
    Mode,
    split_pair_variable,
)
from agent.quantity import parse_quantity

# Each programmed card adds two variables, and no machine has this many cards.
MAX_PAIRS = 256
_NAMES_SHOWN = 30

Reason = Literal[
    "not_a_pod",
    "bad_object",
    "not_ready",
    "unequal",
    "bad_quantity",
    "bad_mapping",
    "unknown_resource",
    "forbidden_programming",
    "mixed_modes",
]


class RefusalError(Exception):
    """The text tells the pod's author what to change."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class Pair(Struct, frozen=True):
    """One card to be programmed. `afu_id` is None where the container gives no literal one."""

    interface_id: str
    afu_id: str | None


class FpgaRequest(Struct, frozen=True):
    """One FPGA resource of a container."""

    name: str
    count: int
    resource: str
    """The name that nodes offer."""
    mode: Mode | None
    added: Pair | None = None
    """What to program each of its cards with, unless the container says so itself."""


def read_requests(container: Container, catalogue: Catalogue) -> list[FpgaRequest]:
    """Return the requests in the order of their names, or raise `RefusalError`."""
    counts = {name: _count(name, container) for name in container.fpga_names}
    written = written_pairs(container)
    requests = [_request(name, count, written, catalogue) for name, count in counts.items()]
    if len({request.mode for request in requests if request.mode}) > 1:
        modes = ", ".join(
            f"{request.name} is {request.mode}" for request in requests if request.mode
        )
        raise RefusalError(
            "mixed_modes", f"a node has one mode, but {modes}; use names of one mode"
        )
    if sum(request.count for request in requests if request.mode == "region") > MAX_PAIRS:
        raise RefusalError("bad_quantity", f"ask for at most {MAX_PAIRS} programmed cards")
    return requests


def written_pairs(container: Container) -> list[Pair]:
    """The pairs in the container's env, by number. Of repeated names the last one counts."""
    values = {
        key: variable.literal
        for variable in container.env or ()
        if (key := split_pair_variable(variable.name))
    }
    numbers = sorted((number for kind, number in values if kind == REGION_VARIABLE), key=int)
    return [
        Pair(values[REGION_VARIABLE, number] or "", values.get((AFU_VARIABLE, number)))
        for number in numbers
    ]


def _count(name: str, container: Container) -> int:
    if name not in container.limits or name not in container.requests:
        raise RefusalError("unequal", f"{name} must be in both limits and requests")
    bad = RefusalError("bad_quantity", f"the quantity of {name} must be a whole number, 0 or more")
    try:
        limit = parse_quantity(str(container.limits[name]))
        request = parse_quantity(str(container.requests[name]))
    except ValueError:
        raise bad from None
    if limit != request:
        raise RefusalError("unequal", f"the limit and the request of {name} must be equal")
    if limit < 0 or limit.denominator != 1:
        raise bad
    return int(limit)


def _request(name: str, count: int, written: Sequence[Pair], catalogue: Catalogue) -> FpgaRequest:
    pairs = [pair for pair in written if REGION_PREFIX + pair.interface_id == name]
    if mapping := catalogue.mapping(name):
        if problem := catalogue.problem(name):
            raise RefusalError("bad_mapping", f"{problem}. {_describe_names(catalogue)}")
        # A mapping may be named for its own resource. With pairs, that name is our own output.
        if mapping.resource != name or not pairs:
            return _mapped_request(name, count, mapping)
    if not catalogue.is_real(name):
        raise RefusalError("unknown_resource", f"{name} is unknown. {_describe_names(catalogue)}")
    if not name.startswith(REGION_PREFIX):
        return FpgaRequest(name, count, name, "af")
    return FpgaRequest(name, count, name, _region_mode(name, count, pairs, catalogue))


def _mapped_request(name: str, count: int, mapping: Mapping) -> FpgaRequest:
    added = Pair(mapping.interface_id, mapping.afu_id) if mapping.mode == "region" else None
    return FpgaRequest(name, count, mapping.resource, mapping.mode, added)


def _region_mode(name: str, count: int, pairs: Sequence[Pair], catalogue: Catalogue) -> Mode | None:
    """A real region name may do no more than some mapped name of the namespace could."""

    def forbidden(why: str) -> RefusalError:
        text = f"{name} {why}; ask for a mapped name instead. {_describe_names(catalogue)}"
        return RefusalError("forbidden_programming", text)

    if not pairs and not count:
        return None  # what a request for none of a mapped name becomes, in either mode
    if not pairs:
        if not catalogue.may_develop(name.removeprefix(REGION_PREFIX)):
            raise forbidden(
                f"with no function to program needs an {REGIONS.name} for its interface"
            )
        return "regiondevel"
    if len(pairs) != count:
        raise forbidden(f"has the quantity {count}, but {len(pairs)} {REGION_VARIABLE}_<n> name it")
    for pair in pairs:
        if pair.afu_id is None:
            raise forbidden(f"needs a literal {AFU_VARIABLE}_<n> beside each {REGION_VARIABLE}_<n>")
        if not catalogue.may_program(pair.interface_id, pair.afu_id):
            raise forbidden(
                f"may not be programmed with {pair.afu_id[:48]!r}, "
                f"as no {FUNCTIONS.name} of mode region has that afuId"
            )
    return "region"


def _describe_names(catalogue: Catalogue) -> str:
    offered = catalogue.offered
    if not offered:
        return (
            f"Namespace {catalogue.namespace!r} offers no FPGA; "
            f"it needs an {FUNCTIONS.name} or an {REGIONS.name}"
        )
    more = f" and {len(offered) - _NAMES_SHOWN} more" if len(offered) > _NAMES_SHOWN else ""
    return f"Namespace {catalogue.namespace!r} offers {', '.join(offered[:_NAMES_SHOWN])}{more}"
