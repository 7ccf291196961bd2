"""Derives what kubelet is told from inventories, holdings and cordons. Pure.

Two promises are kept here, for every plugin and even while one is down:

- Not yet seen is not broken. Held IDs whose hardware has not appeared stay Healthy for a
  while, because kubelet retries a container but never a refused pod.
- A setting never takes a device from a pod, and never oversells one. A device that is cordoned,
  or held under another name or on other terms, drains: only its held IDs are listed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from agent.core.devices import Device, Holding, Inventory, Stake, mark
from agent.core.plugin import Plugin


class Health(IntEnum):
    """Ordered from best to worst."""

    HEALTHY = 0
    DRAINING = 1
    UNHEALTHY = 2

    def is_listed_healthy(self, *, readmitting: bool) -> bool:
        # A draining ID that is Healthy goes to a queued pod the moment it comes free. One that
        # is Unhealthy makes a starting kubelet refuse the pod that holds it.
        return self is Health.HEALTHY or (self is Health.DRAINING and readmitting)


class Run(Struct, frozen=True):
    """IDs that are listed alike."""

    ids: tuple[str, ...]
    health: Health
    numa_nodes: tuple[int, ...] = ()


class Standing(Struct, frozen=True):
    """Where one physical device stands, and why."""

    device: Device
    health: Health
    reason: str
    holdings: tuple[Holding, ...] = ()
    """Its holders, each with only the IDs that lie on this device."""
    cordoned: bool = False


class Offer(Struct, frozen=True):
    resource: str
    plugin: str
    runs: tuple[Run, ...]
    standings: tuple[Standing, ...]

    @property
    def capacity(self) -> int:
        return sum(len(run.ids) for run in self.runs)

    @property
    def healthy(self) -> int:
        return sum(len(run.ids) for run in self.runs if run.health is Health.HEALTHY)


class _Claim(Struct, frozen=True):
    holding: Holding
    stake: Stake


def owns(plugin: Plugin, holding: Holding) -> bool:
    """Say whether the plugin answered for this holding, whatever it is set to serve now."""
    return mark(plugin.name, holding.resource) in holding.answer.annotations


def derive_offers(
    plugin: Plugin,
    inventory: Inventory,
    holdings: Iterable[Holding],
    cordons: Collection[str],
    *,
    serves: Callable[[str], bool],
    awaited: Callable[[str], bool],
) -> dict[str, Offer]:
    """Work out one plugin's offers, by resource.

    `holdings` are the plugin's own. `serves` says whether the settings still name a resource,
    and `awaited` whether a device that is not in the inventory may yet appear.
    """
    if inventory.standby:
        return {}
    claims = [_Claim(holding, stake) for holding in holdings for stake in plugin.stakes(holding)]
    devices = [*inventory.devices, *_absent_devices(claims, inventory, serves, awaited)]

    standings: dict[str, list[Standing]] = defaultdict(list)
    runs: dict[str, list[Run]] = defaultdict(list)
    held: dict[str, dict[str, Run]] = defaultdict(dict)
    for position, device in enumerate(devices):
        names = device.names
        own = [claim for claim in claims if claim.stake.device in names]
        cordoned = plugin.name in cordons or not names.isdisjoint(cordons)
        drain = "cordoned" if cordoned else _why_drain(device, own, serves)
        standing = _stand(device, own, drain, cordoned)
        for resource in {device.resource, *(claim.holding.resource for claim in own)}:
            standings[resource].append(standing)
        if not drain:
            runs[device.resource] += _device_runs(device)
        unseen = position >= len(inventory.devices)
        for claim in own:
            health = _held_health(device, claim.stake, draining=bool(drain), unseen=unseen)
            _hold(held[claim.holding.resource], Run(claim.stake.ids, health, device.numa_nodes))

    return {
        resource: Offer(
            resource, plugin.name, _with_held(runs[resource], held[resource]), tuple(listed)
        )
        for resource, listed in standings.items()
    }


def held_only(offer: Offer) -> Offer:
    """Drain a whole resource."""
    held = {i for standing in offer.standings for holding in standing.holdings for i in holding.ids}
    runs = [
        Run(
            tuple(i for i in run.ids if i in held), max(run.health, Health.DRAINING), run.numa_nodes
        )
        for run in offer.runs
    ]
    return replace(offer, runs=tuple(run for run in runs if run.ids))


def _absent_devices(
    claims: Sequence[_Claim],
    inventory: Inventory,
    serves: Callable[[str], bool],
    awaited: Callable[[str], bool],
) -> Iterator[Device]:
    """Stand in for the hardware that pods hold and the inventory lacks."""
    known = {name for device in inventory.devices for name in device.names} if claims else set()
    for claim in claims:
        name, resource = claim.stake.device, claim.holding.resource
        if name in known:
            continue
        known.add(name)
        # Nobody looks for the hardware of a resource that is no longer served.
        patient = awaited(name) or not serves(resource)
        yield Device(
            name=name,
            resource=resource,
            terms=claim.stake.terms,
            healthy=patient,
            reason="not found yet; its holders keep their IDs" if patient else "not found",
        )


def _why_drain(device: Device, claims: Sequence[_Claim], serves: Callable[[str], bool]) -> str:
    for claim in claims:
        resource, terms = claim.holding.resource, claim.stake.terms
        if resource != device.resource:
            return f"held as {resource}; becomes {device.resource} when its holders end"
        if not serves(resource):
            return f"{resource} is no longer served; it goes when its holders end"
        if terms != device.terms:
            was = f"as {terms}" if terms else "on another plugin's terms"
            return f"held {was}; becomes {device.terms} when its holders end"
    return ""


def _stand(device: Device, claims: Sequence[_Claim], drain: str, cordoned: bool) -> Standing:
    holdings = tuple(replace(claim.holding, ids=claim.stake.ids) for claim in claims)
    if not device.healthy:
        return Standing(device, Health.UNHEALTHY, device.reason, holdings, cordoned)
    health = Health.DRAINING if drain else Health.HEALTHY
    return Standing(device, health, drain or device.reason, holdings, cordoned)


def _device_runs(device: Device) -> list[Run]:
    health = Health.HEALTHY if device.healthy else Health.UNHEALTHY
    return [
        Run(device.ids, health, device.numa_nodes),
        Run(device.withheld, Health.UNHEALTHY, device.numa_nodes),
    ]


def _held_health(device: Device, stake: Stake, *, draining: bool, unseen: bool) -> Health:
    # A cordon may be the very reason why the device is unseen: it shuts the driver down.
    if not (device.healthy or stake.unconditional or (unseen and draining)):
        return Health.UNHEALTHY
    return Health.DRAINING if draining else Health.HEALTHY


def _hold(held: dict[str, Run], run: Run) -> None:
    """Note how each of the IDs must be listed. One that spans devices gets the worst health."""
    for device_id in run.ids:
        if device_id not in held or held[device_id].health < run.health:
            held[device_id] = run


def _with_held(runs: Iterable[Run], held: Mapping[str, Run]) -> tuple[Run, ...]:
    """List every held ID with its own health.

    A run that agrees is left as it is, so that an ordinary allocation changes no list.
    """
    unlisted = dict(held)
    result = []
    for run in runs:
        here = unlisted.keys() & run.ids if unlisted else set()
        differing = {device_id for device_id in here if held[device_id].health != run.health}
        for device_id in here - differing:
            del unlisted[device_id]
        if differing:
            run = replace(run, ids=tuple(i for i in run.ids if i not in differing))
        result.append(run)

    groups: dict[tuple[Health, tuple[int, ...]], list[str]] = defaultdict(list)
    for device_id, run in sorted(unlisted.items(), key=lambda item: item[0]):
        groups[run.health, run.numa_nodes].append(device_id)
    result += [Run(tuple(ids), health, numa) for (health, numa), ids in groups.items()]
    return tuple(run for run in result if run.ids)
