"""Says why lvm's report lacks a group that may exist. Pure.

The obvious advice, to create the group, would then destroy its data.
"""

import re
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from agent.plugins.lvm.groups import SHARED, LvmError

# An ordinary report leaves out another host's groups without a word.
LIST_EVERY_GROUP = ("vgs", "--foreign", "--shared", "-o", "vg_name,vg_systemid,vg_lock_type")
IGNORE_DEVICES_FILE = ("--devicesfile", "")

_DAMAGE = re.compile("Checksum error|invalid metadata|invalid summary|Failed to read metadata")


class _Row(Struct):
    vg_name: str
    vg_systemid: str = ""
    vg_lock_type: str = ""


class _Entry(Struct):
    vg: list[_Row] = []


class _Report(Struct):
    report: list[_Entry]


def explain_skipped(stdout: bytes) -> dict[str, str]:
    """Read `LIST_EVERY_GROUP`, for the groups that lvm sees and will not use."""
    reasons = {}
    for row in _rows(stdout):
        if row.vg_lock_type not in ("", "none"):
            reasons[row.vg_name] = SHARED
        elif row.vg_systemid:
            reasons[row.vg_name] = (
                f"it has another host's system ID, {row.vg_systemid}; if that host is gone, "
                "take the group over as lvmsystemid(7) describes"
            )
    return reasons


def explain_unlisted(stdout: bytes) -> dict[str, str]:
    """Read the same with `IGNORE_DEVICES_FILE`, for groups that only the devices file hides."""
    return {
        row.vg_name: "its disks are missing from lvm's system.devices; "
        f"add them with `vgimportdevices {row.vg_name}`"
        for row in _rows(stdout)
    }


def explain_unreadable(names: Iterable[str], warnings: Sequence[str]) -> dict[str, str]:
    """Damaged metadata may not even give its group's name, so it may be any that is missing."""
    damage = next(filter(_DAMAGE.search, warnings), "").rstrip(".")
    reasons = {}
    for name in names:
        if f"Cannot process volume group {name}" in warnings:
            reasons[name] = f"lvm cannot read it; see what `vgck {name}` says"
        elif f"WARNING: Skipping clustered VG {name}." in warnings:
            reasons[name] = SHARED
        elif damage:
            reasons[name] = (
                f"it may be on a disk whose metadata is damaged ({damage}); "
                "look with `pvck --dump headers`, and restore it with vgcfgrestore"
            )
    return reasons


def _rows(stdout: bytes) -> list[_Row]:
    try:
        return [
            row for entry in msgspec.json.decode(stdout, type=_Report).report for row in entry.vg
        ]
    except ValueError as error:
        raise LvmError(f"lvm's list of groups cannot be read ({error})") from None
