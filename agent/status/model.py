"""What the running agent says of itself. `status -o json` prints this, so keys only get added."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from agent.devices.lists import DeviceList, DeviceState, Health
from agent.devices.model import Allocation
from agent.manager.report import Report

HealthWord = Literal["healthy", "draining", "unhealthy"]
HEALTH_WORDS: dict[Health, HealthWord] = {
    Health.HEALTHY: "healthy",
    Health.DRAINING: "draining",
    Health.UNHEALTHY: "unhealthy",
}


class _Shown(Struct, frozen=True, rename="camel"):
    pass


class HolderStatus(_Shown, frozen=True):
    namespace: str
    pod: str
    """Empty, like `namespace`, while neither kubelet nor the API server has named the pod."""
    pod_uid: str
    container: str
    count: int
    claim: str = ""
    """The ResourceClaim through which it has the device, in the pod's namespace."""
    amounts: dict[str, int] = {}
    """The claim's part of a shared device, by capacity. `memory` is in bytes."""
    preparing: bool = False
    """Kubelet has not had the claim prepared yet."""


class DeviceStatus(_Shown, frozen=True):
    name: str
    description: str
    terms: str
    health: HealthWord
    reason: str
    cordoned: bool
    capacity: int
    held: int
    holders: tuple[HolderStatus, ...]
    amounts: dict[str, int] = {}
    """What claims can share of it, by capacity."""
    claimed: dict[str, int] = {}


class ResourceStatus(_Shown, frozen=True):
    name: str
    plugin: str
    registered: bool
    problem: str
    """Why kubelet does not have the whole list, if it does not."""
    capacity: int
    healthy: int
    held: int
    free: int
    """What the scheduler will hand out. It counts every held ID against the healthy ones."""
    devices: tuple[DeviceStatus, ...]


class PluginStatus(_Shown, frozen=True):
    name: str
    enabled: bool
    cordoned: bool
    notes: tuple[str, ...]


class ComponentStatus(_Shown, frozen=True):
    name: str
    up: bool
    restarts: int
    error: str
    report: Report | None


class Status(_Shown, frozen=True):
    version: str
    pid: int
    uptime_seconds: int
    config_error: str
    """Why the last reload was refused, if it was."""
    waiting_for: tuple[str, ...]
    """Empty when the agent is ready."""
    cordons: tuple[str, ...]
    plugins: tuple[PluginStatus, ...]
    resources: tuple[ResourceStatus, ...]
    parts: tuple[ComponentStatus, ...]
    started_on_last_good: bool = False
    """`config_error` is not of a reload but of the start, which used the last good copy."""
    cordon_reasons: dict[str, str] = {}


def describe_resource(device_list: DeviceList, *, registered: bool, problem: str) -> ResourceStatus:
    held = _ids(
        allocation
        for state in device_list.states
        for allocation in _allocations(state, device_list)
    )
    return ResourceStatus(
        name=device_list.resource,
        plugin=device_list.plugin,
        registered=registered,
        problem=problem,
        capacity=device_list.capacity,
        healthy=device_list.healthy,
        held=len(held),
        free=max(0, device_list.healthy - len(held)),
        devices=tuple(_describe_device(state, device_list) for state in device_list.states),
    )


def _describe_device(state: DeviceState, device_list: DeviceList) -> DeviceStatus:
    device, allocations = state.device, _allocations(state, device_list)
    held = len(_ids(allocations))
    shared = device.claimable.capacity if device.claimable and device.claimable.shareable else {}
    amounts = {name: capacity.value for name, capacity in shared.items()}
    by_claim = {a.claim.uid: a.claim.amounts.get(a.ids[0], amounts) for a in allocations if a.claim}
    return DeviceStatus(
        name=device.name,
        description=device.description,
        terms=device.terms,
        health=HEALTH_WORDS[state.health],
        reason=state.reason,
        cordoned=state.cordoned,
        capacity=max(len(device.ids) + len(device.withheld), held),
        held=held,
        holders=tuple(map(_describe_holder, allocations)),
        amounts=amounts,
        claimed={name: sum(each.get(name, 0) for each in by_claim.values()) for name in amounts},
    )


def _describe_holder(held: Allocation) -> HolderStatus:
    holder = HolderStatus(held.namespace, held.pod, held.pod_uid, held.container, len(held.ids))
    if not (claim := held.claim):
        return holder
    amounts = dict(claim.amounts.get(held.ids[0], {}))
    return replace(holder, claim=claim.name, amounts=amounts, preparing=not claim.prepared)


def _allocations(state: DeviceState, device_list: DeviceList) -> list[Allocation]:
    return [
        allocation
        for allocation in state.allocations
        if allocation.resource == device_list.resource
    ]


def _ids(allocations: Iterable[Allocation]) -> set[str]:
    return {device_id for allocation in allocations for device_id in allocation.ids}
