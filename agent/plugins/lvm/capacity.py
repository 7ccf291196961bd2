"""Turns a volume group's space into device IDs. Pure.

The scheduler offers the Healthy IDs less the pods' requests, so space that a pod has both
requested and filled must be taken off only once:

    Healthy = max(held, (free + credit - reserved) // unit)

A pod's credit is the size of the volumes tagged with its UID, up to what it requested. Any other
volume, such as a claim's, simply lowers `free`. So a volume may be charged twice, but space is
never oversold. Claims may have what is left when every request is met in full:

    spare = free + credit - reserved - requested
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Set

from msgspec import Struct
from msgspec.structs import replace

from agent.devices.model import Device
from agent.devices.size import HARMLESS_IDS
from agent.plugins.lvm import thin
from agent.plugins.lvm.groups import Scan, Volume, VolumeGroup
from agent.plugins.lvm.settings import Pool
from agent.quantity import approximate_bytes, format_bytes

# More IDs than fit in kubelet's 4 MiB message, which ends near 205,000. The device-plugin
# manager checks the exact size; this keeps a unit of a few bytes from filling the memory first.
MAX_UNITS = 250_000

Holders = Mapping[str, Set[str]]
"""The IDs that each live pod holds in one pool, by pod UID."""


class Partition(Struct, frozen=True):
    """A pool's device without its IDs, which are 1 to `listed`; those up to `offered` are on offer.

    A held ID above `offered` is Healthy too, as every reservation is.
    """

    device: Device
    listed: int = 0
    offered: int = 0


def partitioning(unit: int) -> str:
    return f"units of {format_bytes(unit)}"


def unusable(pool: Pool, reason: str) -> Partition:
    """Describe a pool that has nothing to list but what pods hold."""
    return Partition(replace(_device(pool), healthy=False, reason=reason))


def space_of(pool: Pool, scan: Scan) -> VolumeGroup | str:
    """Return the space that a pool sells, or say why there is none."""
    groups = [group for group in scan.groups if group.name == pool.volume_group]
    if not groups:
        return _why_absent(pool.volume_group, scan)
    if len(groups) > 1:
        return (
            f"{len(groups)} volume groups are named {pool.volume_group!r}; "
            "give one another name with `vgrename UUID NAME`"
        )
    if pool.thin_pool:
        return thin.as_group(groups[0], pool.thin_pool, pool.overprovision, scan)
    return groups[0]


def explain_fault(group: VolumeGroup) -> str:
    return f"volume group {group.name!r} can make no volumes: {group.fault}"


def spare_bytes(pool: Pool, scan: Scan, requests: Mapping[str, int]) -> int:
    """Count whole extents, given the bytes that each pod holds. Below 0 the pool is overdrawn."""
    group = space_of(pool, scan)
    if isinstance(group, str) or group.fault:
        return 0
    spare = group.free + _credit(group.volumes, requests) - pool.reserved - sum(requests.values())
    return spare - spare % group.extent


def partition_pool(pool: Pool, scan: Scan, holders: Holders) -> Partition:
    group = space_of(pool, scan)
    if isinstance(group, str):
        return unusable(pool, group)
    return _partition_group(pool, group, holders)


def _partition_group(pool: Pool, group: VolumeGroup, holders: Holders) -> Partition:
    listed = group.size // pool.unit  # a pod that is promised part of a unit cannot fill it
    if listed > MAX_UNITS:
        return unusable(
            pool,
            f"{listed} {partitioning(pool.unit)} do not fit in kubelet's limit of 4 MiB "
            f"for one list; {advice_on_unit(pool, listed)}",
        )
    if group.fault:
        return replace(unusable(pool, explain_fault(group)), listed=listed)

    held = {device_id for ids in holders.values() for device_id in ids}
    credit = _credit(group.volumes, {uid: len(ids) * pool.unit for uid, ids in holders.items()})
    healthy = max(len(held), (group.free + credit - pool.reserved) // pool.unit)
    device = replace(
        _device(pool),
        description=f"{approximate_bytes(group.size)}, {approximate_bytes(group.free)} free",
        reason=_why_withheld(pool, group, credit, listed, healthy),
    )
    return Partition(device, listed, min(listed, _highest_offered(held, healthy - len(held))))


def advice_on_unit(pool: Pool, listed: int = 0) -> str:
    """Given the number of units, name the smallest power of two that makes them few enough."""
    advice = f"raise the unit of {pool.volume_group!r} in plugins.lvm.pools"
    if listed <= HARMLESS_IDS:
        return advice
    least = -(-listed * pool.unit // HARMLESS_IDS)
    return f"{advice} to {format_bytes(1 << (least - 1).bit_length())}"


def number_of(device_id: str) -> int | None:
    """Return the number that one of our IDs stands for, or None for any other text."""
    plain = device_id.isascii() and device_id.isdigit() and not device_id.startswith("0")
    return int(device_id) if plain and len(device_id) <= len(str(MAX_UNITS)) else None


def _device(pool: Pool) -> Device:
    return Device(
        name=pool.volume_group,
        resource=pool.resource,
        terms=partitioning(pool.unit),
        aliases=(pool.name,) if pool.name else (),
    )


def _credit(volumes: Iterable[Volume], requests: Mapping[str, int]) -> int:
    filled: Counter[str] = Counter()
    for volume in volumes:
        # However many pods a volume is tagged for, its space exists once.
        if owner := next((uid for uid in volume.owners if uid in requests), None):
            filled[owner] += volume.size
    return sum(min(size, requests[uid]) for uid, size in filled.items())


def _highest_offered(held: Set[str], spare: int) -> int:
    """Count up from 1 past `spare` IDs that nobody holds, and past the held ones that follow."""
    highest = spare
    for number in sorted(filter(None, map(number_of, held))):
        if number > highest + 1:
            break
        highest += 1
    return highest


def _why_absent(name: str, scan: Scan) -> str:
    if name in scan.unreachable:
        return f"volume group {name!r} cannot be used: {scan.unreachable[name]}"
    if any(f"Cannot access VG {name} with system ID" in line for line in scan.warnings):
        return f"volume group {name!r} has another host's system ID; see `vgs --foreign`"
    if not scan.groups:
        return (
            f"volume group {name!r} is not on this node, where lvm sees none at all; check that "
            "the agent runs as root and can see the disks, or create it on empty ones"
        )
    found = ", ".join(group.name for group in scan.groups)
    return (
        f"volume group {name!r} is not on this node (found: {found}); correct plugins.lvm.pools "
        "or the filter in lvm.conf, or create it with vgcreate on empty disks"
    )


def _why_withheld(pool: Pool, group: VolumeGroup, credit: int, listed: int, healthy: int) -> str:
    if listed == 0:
        return f"the group is smaller than one unit of {pool.unit}; lower the unit"
    if healthy >= listed:
        return ""
    causes = []
    if (taken := group.size - group.free - credit) > 0:
        thin_pools = ", ".join(
            f"thin pool {volume.name} takes {approximate_bytes(volume.size)}"
            for volume in group.volumes
            if volume.is_thin_pool
        )
        causes.append(
            f"{approximate_bytes(taken)} is taken outside any pod's request"
            + (f" ({thin_pools})" if thin_pools else "")
        )
    if pool.reserved:
        causes.append(f"{approximate_bytes(pool.reserved)} is reserved")
    return f"{listed - healthy} of {listed} units are withheld: {' and '.join(causes)}"
