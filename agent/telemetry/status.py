"""What the running agent says of itself. `status -o json` prints this, so keys only get added."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from agent.core.devices import Holding
from agent.core.offers import Health, Offer, Standing
from agent.core.report import Report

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
    """Healthy and not held."""
    devices: tuple[DeviceStatus, ...]


class PluginStatus(_Shown, frozen=True):
    name: str
    enabled: bool
    cordoned: bool
    notes: tuple[str, ...]


class PartStatus(_Shown, frozen=True):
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
    parts: tuple[PartStatus, ...]


def describe_resource(offer: Offer, *, registered: bool, problem: str) -> ResourceStatus:
    held = _ids(holding for standing in offer.standings for holding in _holdings(standing, offer))
    healthy_runs = (run for run in offer.runs if run.health is Health.HEALTHY)
    held_and_healthy = sum(len(held.intersection(run.ids)) for run in healthy_runs) if held else 0
    return ResourceStatus(
        name=offer.resource,
        plugin=offer.plugin,
        registered=registered,
        problem=problem,
        capacity=offer.capacity,
        healthy=offer.healthy,
        held=len(held),
        free=offer.healthy - held_and_healthy,
        devices=tuple(_describe_device(standing, offer) for standing in offer.standings),
    )


def _describe_device(standing: Standing, offer: Offer) -> DeviceStatus:
    device, holdings = standing.device, _holdings(standing, offer)
    held = len(_ids(holdings))
    return DeviceStatus(
        name=device.name,
        description=device.description,
        terms=device.terms,
        health=HEALTH_WORDS[standing.health],
        reason=standing.reason,
        cordoned=standing.cordoned,
        capacity=max(len(device.ids) + len(device.withheld), held),
        held=held,
        holders=tuple(
            HolderStatus(h.namespace, h.pod, h.pod_uid, h.container, len(h.ids)) for h in holdings
        ),
    )


def _holdings(standing: Standing, offer: Offer) -> list[Holding]:
    return [holding for holding in standing.holdings if holding.resource == offer.resource]


def _ids(holdings: Iterable[Holding]) -> set[str]:
    return {device_id for holding in holdings for device_id in holding.ids}
