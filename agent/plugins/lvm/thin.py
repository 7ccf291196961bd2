"""Shows a thin pool as if it were a volume group, so that one account serves both. Pure.

A pool sells its size times `overprovision`, less the sizes of its volumes.
"""

import contextlib

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agent.plugins.lvm.groups import Fullness, LvmError, Scan, Volume, VolumeGroup

# Pods go on writing after the pool has stopped offering, and a full pool fails their writes.
NEARLY_FULL = 0.9

# Only device-mapper knows, which a report with --readonly does not ask.
SHOW_FULLNESS = (
    *("lvs", "--nolocking", "--select", "segtype=thin-pool"),
    *("-o", "vg_name,lv_name,data_percent,metadata_percent"),
)


class _Row(Struct):
    vg_name: str
    lv_name: str
    data_percent: str = ""
    metadata_percent: str = ""


class _Entry(Struct):
    lv: list[_Row] = []


class _Report(Struct):
    report: list[_Entry]


def with_fullness(scan: Scan, stdout: bytes) -> Scan:
    """Add what `SHOW_FULLNESS` wrote. A pool that is not active has no figures."""
    try:
        report = msgspec.json.decode(stdout, type=_Report)
    except ValueError as error:
        raise LvmError(f"lvm's report of thin pools cannot be read ({error}); see `lvs`") from None
    fullness = {}
    for row in (row for entry in report.report for row in entry.lv):
        with contextlib.suppress(ValueError):
            shares = (float(row.data_percent) / 100, float(row.metadata_percent) / 100)
            fullness[row.vg_name, row.lv_name] = Fullness(*shares)
    return replace(scan, fullness=fullness)


def as_group(group: VolumeGroup, name: str, overprovision: float, scan: Scan) -> VolumeGroup | str:
    """Return the thin pool's space, or say why there is none."""
    pool = next((each for each in group.volumes if each.name == name and each.is_thin_pool), None)
    if pool is None:
        return (
            f"volume group {group.name!r} has no thin pool {name!r}; "
            "make it with `lvcreate --type thin-pool`, or correct thinPool"
        )
    size = int(pool.size * overprovision)
    volumes = tuple(each for each in group.thin_volumes if each.thin_pool == name)
    return replace(
        group,
        size=size,
        free=size - sum(each.size for each in volumes),
        volumes=volumes,
        thin_volumes=(),
        fault=group.fault or _fault(group.name, pool, scan.fullness.get((group.name, name))),
    )


def _fault(group: str, pool: Volume, fullness: Fullness | None) -> str:
    if not pool.zeroes_blocks:
        return (
            f"its thin pool {pool.name} would show one pod another's old data; "
            f"run `lvchange --zero y {group}/{pool.name}`"
        )
    if fullness and max(fullness) >= NEARLY_FULL:
        return (
            f"its thin pool {pool.name} is nearly full ({fullness.data:.0%} of its data, "
            f"{fullness.metadata:.0%} of its metadata); grow it with lvextend"
        )
    return ""
