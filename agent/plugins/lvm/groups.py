"""Volume groups as one look at LVM found them, and the reading of lvm's report. Pure."""

import re

import msgspec
from msgspec import Struct

from agent.errors import AgentError

OWNER_TAG = "pod="


class LvmError(AgentError):
    """LVM could not be read. That says nothing about the groups."""


class Volume(Struct, frozen=True, kw_only=True):
    """A logical volume that takes space from its group. A thin volume does not."""

    name: str
    size: int
    owners: tuple[str, ...] = ()
    """The UIDs in its `pod=<uid>` tags."""
    is_thin_pool: bool = False


class VolumeGroup(Struct, frozen=True, kw_only=True):
    name: str
    size: int
    free: int
    """The bytes that LVM would allocate, which leaves out disks that are closed to it."""
    volumes: tuple[Volume, ...] = ()
    fault: str = ""
    """Why no volume can be made in it, with the remedy."""


class Scan(Struct, frozen=True):
    groups: tuple[VolumeGroup, ...] = ()
    """Two of them may have one name."""
    warnings: tuple[str, ...] = ()


# The report's rows. Every value is a string, and an empty one means unknown.
class _GroupRow(Struct):
    vg_name: str
    vg_attr: str
    vg_size: str
    vg_missing_pv_count: str


class _DiskRow(Struct):
    pv_name: str
    pv_attr: str
    pv_free: str


class _VolumeRow(Struct):
    lv_name: str
    lv_size: str
    lv_attr: str
    lv_tags: str


class _Entry(Struct):
    vg: list[_GroupRow] = []  # none in the entry for the disks outside any group
    pv: list[_DiskRow] = []
    lv: list[_VolumeRow] = []


class _Report(Struct):
    report: list[_Entry]


def read_scan(stdout: bytes, stderr: str) -> Scan:
    """Read what a successful `lvm fullreport` wrote."""
    try:
        report = msgspec.json.decode(stdout, type=_Report)
    except ValueError as error:  # msgspec's own errors, and UnicodeDecodeError
        raise LvmError(
            f"lvm's report cannot be read ({error}); "
            "check that `lvm fullreport --reportformat json` prints JSON alone"
        ) from None
    # The rows of a cloned disk look normal. Only a warning names the copy that lvm chose.
    cloned = set(re.findall(r"PV \S+ prefers device (\S+)", stderr))
    groups = (_read_group(row, entry, cloned) for entry in report.report for row in entry.vg)
    return Scan(
        tuple(sorted(groups, key=lambda group: group.name)),
        tuple(line.strip() for line in stderr.splitlines() if line.strip()),
    )


def _read_group(row: _GroupRow, entry: _Entry, cloned: set[str]) -> VolumeGroup:
    fault = _fault(row, entry.pv, cloned)
    size = _bytes(row.vg_size)
    free = [_bytes(disk.pv_free) for disk in entry.pv if disk.pv_attr.startswith("a")]
    if size is None or None in free:
        fault = fault or "lvm does not know its size or free space; see what `vgs` and `pvs` say"
    return VolumeGroup(
        name=row.vg_name,
        size=size or 0,
        free=sum(each or 0 for each in free),
        volumes=tuple(_read_volume(each) for each in entry.lv if _takes_space(each.lv_attr)),
        fault=fault,
    )


def _fault(row: _GroupRow, disks: list[_DiskRow], cloned: set[str]) -> str:
    if row.vg_attr[3:4] == "p" or _bytes(row.vg_missing_pv_count):
        return "it has lost a disk; see which with `pvs`, and bring it back"
    if row.vg_attr[2:3] == "x":
        return "it is exported; take it back with vgimport"
    if row.vg_attr[:1] == "r":
        return "it is read-only; see `vgs -o+vg_permissions`"
    if twice := sorted(cloned & {disk.pv_name for disk in disks}):
        return (
            f"its disk {twice[0]} is seen twice; "
            "hide the copy with a filter in lvm.conf, or run vgimportclone"
        )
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
        is_thin_pool=row.lv_attr.startswith("t"),
    )


def _bytes(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None
