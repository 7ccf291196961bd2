"""Reads ResourceClaims, and which claims a pod's containers take. Pure."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import msgspec

from agent.cluster.kinds import Json
from agent.cluster.records import Meta, Pod, Record
from agent.controllers.claims.model import Allocated, Result, User
from agent.devices.claims import ClaimRef, Grant
from agent.quantity import parse_quantity

# An amount of up to this keeps a claim off a device that has none left, and sets no limit.
TOKEN_AMOUNT = Fraction(1, 1000)


class _Result(Record, frozen=True):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    share_id: str = msgspec.field(default="", name="shareID")
    consumed_capacity: dict[str, str] = {}


class _Opaque(Record, frozen=True):
    driver: str = ""
    parameters: dict[str, Any] = {}


class _Config(Record, frozen=True):
    opaque: _Opaque = _Opaque()


class _Devices(Record, frozen=True):
    results: tuple[_Result, ...] = ()
    config: tuple[_Config, ...] = ()


class _Allocation(Record, frozen=True):
    devices: _Devices = _Devices()


class _Consumer(Record, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(Record, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: tuple[_Consumer, ...] = ()


class _Claim(Record, frozen=True):
    metadata: Meta
    status: _Status = _Status()


def read_claim(found: Json, driver: str) -> Allocated:
    claim = msgspec.convert(found, _Claim)
    about, devices = claim.metadata, claim.status.allocation.devices
    return Allocated(
        ref=ClaimRef(about.namespace, about.name, about.uid),
        results=tuple(_result(each) for each in devices.results if each.driver == driver),
        parameters=tuple(c.opaque.parameters for c in devices.config if c.opaque.driver == driver),
        pods=tuple((c.name, c.uid) for c in claim.status.reserved_for if c.resource == "pods"),
    )


def _result(found: _Result) -> Result:
    amounts = {name: _amount(text) for name, text in found.consumed_capacity.items()}
    return Result(
        request=_main_request(found.request),
        pool=found.pool,
        grant=Grant(found.device, amounts, watching=found.admin_access),
        share_id=found.share_id,
    )


def _amount(text: str) -> int:
    amount = parse_quantity(text)
    return 0 if amount <= TOKEN_AMOUNT else max(1, int(amount))


def _main_request(request: str) -> str:
    """Kubelet knows an alternative of `firstAvailable` by the name before the slash."""
    return request.partition("/")[0]


def claim_names(pod: Pod) -> set[str]:
    """The ResourceClaims of the pod, in its namespace."""
    names = {*_by_local_name(pod).values()}
    return (names | {pod.status.extended_resource_claim_status.resource_claim_name}) - {""}


def users_in(pod: Pod, claim_name: str) -> Iterator[User]:
    about, names = pod.metadata, _by_local_name(pod)
    for container in (*pod.spec.init_containers, *pod.spec.containers):
        for taken in container.resources.claims:
            if names.get(taken.name) == claim_name:
                yield User(about.uid, about.name, container.name, _main_request(taken.request))
    extended = pod.status.extended_resource_claim_status
    for mapping in extended.request_mappings if extended.resource_claim_name == claim_name else ():
        yield User(about.uid, about.name, mapping.container_name, mapping.request_name, True)


def _by_local_name(pod: Pod) -> dict[str, str]:
    named = (*pod.spec.resource_claims, *pod.status.resource_claim_statuses)
    return {each.name: each.resource_claim_name for each in named if each.resource_claim_name}
