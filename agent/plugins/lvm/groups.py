"""Volume groups as one look at LVM found them, and the reading of lvm's report. Pure."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from agent.errors import AgentError

OWNER_TAG = "pod="
DEFAULT_EXTENT = 4 * 2**20
# A new volume adds under 1 KiB to its group's metadata, and lvm keeps up to 1 KiB back.
METADATA_BYTES_NEEDED = 2048
SHARED = (
    "it is shared with other hosts, which needs lvmlockd and lets them take its space at any time; "
    "use a local group"
)


class LvmError(AgentError):
    """LVM could not be read. That says nothing about the groups."""


class Volume(Struct, frozen=True, kw_only=True):
    name: str
    size: int
    owners: tuple[str, ...] = ()
    """The UIDs in its `pod=<uid>` tags."""
    tags: tuple[str, ...] = ()
    """Its other tags."""
    is_thin_pool: bool = False
    zeroes_blocks: bool = False
    """It is a thin pool that clears each block before it hands it out."""
    thin_pool: str = ""
    """The pool that a thin volume lies in."""
    has_snapshots: bool = False
    """Removing it would remove them. Thin snapshots do not count, as they stand alone."""


class VolumeGroup(Struct, frozen=True, kw_only=True):
    name: str
    size: int
    free: int
    """The bytes that LVM would allocate, which leaves out disks that are closed to it."""
    volumes: tuple[Volume, ...] = ()
    """Those that take space from the group."""
    thin_volumes: tuple[Volume, ...] = ()
    """Those that take their space from a pool."""
    extent: int = DEFAULT_EXTENT
    fault: str = ""
    """Why no volume can be made in it, with the remedy."""
    whole: bool = True
    """Its volumes are all known and can be changed, even if it has no room for another."""

    @property
    def all_volumes(self) -> tuple[Volume, ...]:
        return self.volumes + self.thin_volumes


class Fullness(NamedTuple):
    """The shares of a thin pool that are in use."""

    data: float
    metadata: float


class Scan(Struct, frozen=True):
    groups: tuple[VolumeGroup, ...] = ()
    """Two of them may have one name."""
    warnings: tuple[str, ...] = ()
    unreachable: Mapping[str, str] = {}
    """By name, why a group that is not among `groups` may well exist all the same."""
    fullness: Mapping[tuple[str, str], Fullness] = {}
    """Of the active thin pools, by group and name. Read only where one is sold."""


# The report's rows. Every value is a string, and an empty one means unknown.
class _GroupRow(Struct):
    vg_name: str
    vg_attr: str
    vg_size: str
    vg_missing_pv_count: str
    vg_mda_free: str = ""
    lv_count: str = ""
    max_lv: str = ""
    vg_extent_size: str = ""


class _DiskRow(Struct):
    pv_name: str
    pv_attr: str
    pv_free: str
    pv_major: str = ""
    pv_minor: str = ""


class _VolumeRow(Struct):
    lv_name: str
    lv_size: str
    lv_attr: str
    lv_tags: str
    pool_lv: str = ""


class _Entry(Struct):
    vg: list[_GroupRow] = []  # none in the entry for the disks outside any group
    pv: list[_DiskRow] = []
    lv: list[_VolumeRow] = []


class _Report(Struct):
    report: list[_Entry]


def read_scan(
    stdout: bytes, stderr: str, is_read_only: Callable[[str], bool] = lambda _number: False
) -> Scan:
    """Read what `lvm fullreport` wrote. `is_read_only` judges a disk by its `major:minor`."""
    try:
        report = msgspec.json.decode(stdout, type=_Report)
    except ValueError as error:  # msgspec's own errors, and UnicodeDecodeError
        raise LvmError(
            f"lvm's report cannot be read ({error}); "
            "check that `lvm fullreport --reportformat json` prints JSON alone"
        ) from None
    groups = (
        _read_group(row, entry, _fault(row, entry) or _disk_fault(entry.pv, stderr, is_read_only))
        for entry in report.report
        for row in entry.vg
    )
    return Scan(
        tuple(sorted(groups, key=lambda group: group.name)),
        tuple(line.strip() for line in stderr.splitlines() if line.strip()),
    )


def _read_group(row: _GroupRow, entry: _Entry, fault: str) -> VolumeGroup:
    size = _bytes(row.vg_size)
    free = [_bytes(disk.pv_free) for disk in entry.pv if disk.pv_attr.startswith("a")]
    if size is None or None in free:
        fault = fault or "lvm does not know its size or free space; see what `vgs` and `pvs` say"
    return VolumeGroup(
        name=row.vg_name,
        size=size or 0,
        free=sum(each or 0 for each in free),
        volumes=tuple(_read_volume(each) for each in entry.lv if _takes_space(each.lv_attr)),
        thin_volumes=tuple(_read_volume(v) for v in entry.lv if not _takes_space(v.lv_attr)),
        extent=_bytes(row.vg_extent_size) or DEFAULT_EXTENT,
        fault=fault or _lack_of_room(row, entry),
        whole=not fault,
    )


def _fault(row: _GroupRow, entry: _Entry) -> str:
    """Say why the group cannot be changed, or its report not be trusted."""
    flags = row.vg_attr.ljust(7)
    faults = (
        (
            flags[3] == "p" or _bytes(row.vg_missing_pv_count),
            "it has lost a disk; see which with `pvs`, and bring it back",
        ),
        (flags[2] == "x", "it is exported; take it back with vgimport"),
        (flags[0] == "r", "it is read-only; see `vgs -o+vg_permissions`"),
        (flags[5] in "sc", SHARED),
        (
            flags[6] == "P",
            "it requires a persistent reservation; run `vgchange --persist start`",
        ),
        (
            any(volume.lv_attr[6:7] == "u" for volume in entry.lv),
            "it holds a kind of volume that this lvm does not know; upgrade lvm2",
        ),
        (
            len(entry.lv) < (_bytes(row.lv_count) or 0),
            "lvm reported only some of its volumes; see what `lvs` says",
        ),
    )
    return next((fault for applies, fault in faults if applies), "")


def _lack_of_room(row: _GroupRow, entry: _Entry) -> str:
    """Say why `lvcreate` would refuse a whole group, however many bytes it has free."""
    volumes, limit, room = _bytes(row.lv_count), _bytes(row.max_lv), _bytes(row.vg_mda_free)
    faults = (
        (
            limit and (volumes or 0) >= limit,
            f"it has reached its limit of {limit} volumes; lift that with `vgchange -l 0`",
        ),
        (
            room is not None and room < METADATA_BYTES_NEEDED,
            "its metadata area is full; remove a volume, or move to disks with a larger one",
        ),
        (
            entry.pv and not any(disk.pv_attr.startswith("a") for disk in entry.pv),
            "none of its disks is allocatable; open one with `pvchange -x y`",
        ),
    )
    return next((fault for applies, fault in faults if applies), "")


def _disk_fault(disks: list[_DiskRow], stderr: str, is_read_only: Callable[[str], bool]) -> str:
    """The rows of such a disk look normal. Only a warning, or the kernel, tells."""
    for disk in disks:
        name = disk.pv_name
        if re.search(rf"PV \S+ prefers device {re.escape(name)}\s", stderr + "\n"):
            return (
                f"its disk {name} is seen twice; "
                "hide the copy with a filter in lvm.conf, or run vgimportclone"
            )
        if f"Device {name} has size of" in stderr and "smaller than" in stderr:
            return f"its disk {name} has shrunk; give it its size back, or run pvresize"
        if re.search(rf"PV {re.escape(name)} \S+ belongs to VG", stderr):
            return f"two groups claim its disk {name}; see what `vgck` says"
        if is_read_only(f"{disk.pv_major}:{disk.pv_minor}"):
            return f"its disk {name} is read-only; see dmesg, then run `blockdev --setrw {name}`"
    return ""


def _takes_space(attributes: str) -> bool:
    """Thin ("V") and virtual ("v", as VDO makes) volumes take none, and so earn no credit.

    A thin volume with a snapshot shows as an origin ("o"). Only its target still says thin.
    """
    kind, target = attributes[:1], attributes[6:7]
    return kind == "t" or (kind not in "Vv" and target not in ("t", "v"))


def _read_volume(row: _VolumeRow) -> Volume:
    tags = row.lv_tags.split(",")
    return Volume(
        name=row.lv_name,
        size=_bytes(row.lv_size) or 0,  # a volume of unknown size earns its owner no credit
        owners=tuple(tag.removeprefix(OWNER_TAG) for tag in tags if tag.startswith(OWNER_TAG)),
        tags=tuple(tag for tag in tags if tag and not tag.startswith(OWNER_TAG)),
        is_thin_pool=row.lv_attr.startswith("t"),
        zeroes_blocks=row.lv_attr.startswith("t") and row.lv_attr[7:8] == "z",
        thin_pool="" if _takes_space(row.lv_attr) else row.pool_lv,
        has_snapshots=row.lv_attr.startswith(("o", "O")),
    )


def _bytes(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None
