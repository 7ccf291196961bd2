"""What may be done to which volume. Pure.

Tags are the record. Only `OURS` permits any change, and only `BLANK` permits formatting: a probe
for a file system would take a damaged one for none.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from agent.devices.volumes import (
    SMALLEST_VOLUME,
    NoSuchVolumeError,
    Publication,
    RefusedError,
    VolumeError,
)
from agent.plugins.lvm.groups import Scan, Volume, VolumeGroup
from agent.plugins.lvm.settings import Pool
from agent.quantity import format_bytes
from agent.settings.types import Size

OURS = "device-agent"
BLANK = "device-agent.blank"  # no pod has had it yet
DOOMED = "device-agent.doomed"  # its removal has begun, and will be finished
SCRATCH = "device-agent.scratch"
CLAIM = "claim="

_NAME = r"[A-Za-z0-9+_][-A-Za-z0-9+_.]{0,126}"
# mount(8) acts on these itself, and would mount something other than the volume.
_NOT_OPTIONS = r"r?bind|move|remount|loop|offset|sizelimit|u?helper|verity\..*|[xX]-.*"


class Handle(NamedTuple):
    group: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Handle":
        if not re.fullmatch(f"{_NAME}/{_NAME}", text):
            raise RefusedError(
                f"{text[:300]!r} is not a volume's handle; write <volume group>/<logical volume>"
            )
        return cls(*text.split("/"))

    def __str__(self) -> str:
        return f"{self.group}/{self.name}"


def is_scratch_id(volume_id: str) -> bool:
    """Kubelet makes these up. A claim's handle has a slash."""
    return bool(re.fullmatch(r"csi-[0-9a-f]{64}", volume_id))


def check_claim(name: str, claim: str) -> None:
    """Both come from an annotation, and go into lvm's command line."""
    if not re.fullmatch(r"pvc-[-0-9a-z]{1,64}", name):
        raise RefusedError(f"{name[:100]!r} is not the name of a claim's volume")
    if not re.fullmatch(r"[-a-z0-9]{1,63}/[-a-z0-9.]{1,253}", claim):
        raise RefusedError(f"{claim[:100]!r} is not a claim's namespace and name")


def pool_named(pools: Iterable[Pool], name: str) -> Pool:
    serving = {pool.pool_name: pool for pool in pools if pool.volumes}
    if name not in serving:
        raise RefusedError(
            f"this node makes no volumes in a pool {name[:100]!r}; name one of "
            f"{', '.join(serving)}, or set `volumes: true` for it in plugins.lvm.pools"
        )
    return serving[name]


def whole_group(scan: Scan, name: str) -> VolumeGroup:
    """Only a group that is all there can show that a volume is not."""
    group = _group(scan, name)
    if not group.whole:
        raise VolumeError(f"volume group {name!r} cannot be changed: {group.fault}")
    return group


def find(scan: Scan, handle: Handle) -> Volume | None:
    """Return our volume, or None if it is sure not to exist."""
    for volume in _group(scan, handle.group).all_volumes:
        if volume.name != handle.name:
            continue
        if not _is_ours(volume):
            raise RefusedError(
                f"{handle} is not a volume of ours, so it is left alone; "
                f"to hand it over, run `lvchange --addtag {OURS} {handle}`"
            )
        return volume
    whole_group(scan, handle.group)
    return None


def find_live(scan: Scan, handle: Handle) -> Volume:
    volume = find(scan, handle)
    if volume is None:
        raise NoSuchVolumeError(
            f"{handle} does not exist, and no empty volume is made in its place; "
            "restore it, or delete the claim"
        )
    if DOOMED in volume.tags:
        raise VolumeError(f"{handle} is being removed")
    return volume


def check_no_snapshots(handle: Handle, volume: Volume) -> None:
    if volume.has_snapshots:
        raise VolumeError(f"{handle} has snapshots, which would go with it; remove them first")


def ours(scan: Scan) -> Iterator[tuple[Handle, Volume]]:
    for group in scan.groups:
        yield from ((Handle(group.name, v.name), v) for v in group.all_volumes if _is_ours(v))


def within(scan: Scan, pools: Iterable[Pool]) -> Scan:
    """Leave out the groups that are no pool here, as another node may serve them on a shared disk.

    Its volumes have our tags too, and nothing on this node shows that they are in use.
    """
    names = {pool.volume_group for pool in pools}
    return replace(scan, groups=tuple(group for group in scan.groups if group.name in names))


def locate(scan: Scan, name: str) -> Handle | None:
    """Our names are unique, so they are found even after their pool has been renamed."""
    return next((handle for handle, _ in ours(scan) if handle.name == name), None)


def claim_of(volume: Volume) -> str:
    return next((tag.removeprefix(CLAIM) for tag in volume.tags if tag.startswith(CLAIM)), "")


def round_up(size: int, extent: int) -> int:
    return -(-size // extent) * extent


def mount_options(wanted: Publication) -> tuple[list[str], bool]:
    """Return the options for the file system, and whether this pod's mount is read-only."""
    if wanted.fs_type and wanted.fs_type not in SMALLEST_VOLUME:
        raise RefusedError(f"the file system {wanted.fs_type[:50]!r} is unknown; use ext4 or xfs")
    options = [option for entry in wanted.mount_options for option in entry.split(",") if option]
    for option in options:
        if re.fullmatch(_NOT_OPTIONS, option.partition("=")[0]) or not option.isprintable():
            raise RefusedError(
                f"{option[:100]!r} is not an option of a file system; take it out of mountOptions"
            )
    return [option for option in options if option != "ro"], wanted.read_only or "ro" in options


def scratch_pool(pools: Iterable[Pool], attributes: Mapping[str, str]) -> Pool:
    if unknown := sorted(attributes.keys() - {"pool", "size"}):
        raise RefusedError(
            f"the volume attribute {unknown[0][:100]!r} is unknown; there are `pool` and `size`"
        )
    if "pool" not in attributes:
        raise RefusedError("the volume names no pool; add `pool` to its volumeAttributes")
    return pool_named(pools, attributes["pool"])


def scratch_size(
    pool: Pool, group: VolumeGroup, wanted: Publication, requested: int, smallest: int
) -> int:
    """A pod's scratch volumes together stay within what it has `requested` of the pool."""
    if not requested:
        raise RefusedError(
            f"the pod holds no {pool.resource}; request it in a container's resources.limits"
        )
    if "size" in wanted.attributes:
        try:
            size = round_up(Size.parse(wanted.attributes["size"][:100]), group.extent)
        except ValueError as error:
            raise RefusedError(f"the volume attribute `size`: {error}") from None
    else:
        size = requested - requested % group.extent
    size = max(size, round_up(smallest, group.extent))
    taken = sum(
        volume.size
        for volume in group.volumes
        if wanted.pod_uid in volume.owners and DOOMED not in volume.tags
    )
    if taken + size > requested:
        raise RefusedError(
            f"the volume needs {format_bytes(size)}, but {format_bytes(max(0, requested - taken))} "
            f"is left of the pod's {pool.resource}; request more, or give each volume a `size`"
        )
    return size


def _is_ours(volume: Volume) -> bool:
    return OURS in volume.tags and not volume.is_thin_pool


def _group(scan: Scan, name: str) -> VolumeGroup:
    groups = [group for group in scan.groups if group.name == name]
    if len(groups) != 1:
        raise VolumeError(
            f"this node has {len(groups) or 'no'} volume groups named {name!r}; see `vgs`"
        )
    return groups[0]
