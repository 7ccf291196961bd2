"""The plugin's section of the first configuration file: the host's groups, to choose from."""

import asyncio
import json
from collections.abc import Iterator, Sequence

from agent.plugins.lvm.groups import LvmError, VolumeGroup
from agent.plugins.lvm.settings import Pool
from agent.plugins.lvm.tool import LvmTool
from agent.quantity import approximate_bytes
from agent.settings.types import Paths, SettingError


def starter(_paths: Paths) -> list[str]:
    return section_for(find_groups())


def find_groups() -> tuple[VolumeGroup, ...]:
    try:
        return asyncio.run(LvmTool().scan()).groups
    except LvmError:
        return ()


def section_for(groups: Sequence[VolumeGroup]) -> list[str]:
    return [
        "# Each pool is offered in GiB, as carina.storage.io/<volumeGroup>.",
        "pools:",
        *_pools(groups),
    ]


def _pools(groups: Sequence[VolumeGroup]) -> Iterator[str]:
    if not groups:
        yield "  # - volumeGroup: my-vg"
    for name, group in {group.name: group for group in groups}.items():
        objection = _objection(group)
        size = f"{approximate_bytes(group.free)} of {approximate_bytes(group.size)} free"
        entry = f"- volumeGroup: {json.dumps(name)}  # {size}"
        yield f"  # {entry}; {objection}" if objection else f"  {entry}"


def _objection(group: VolumeGroup) -> str:
    """A group that is in use may hold the system itself, so offering it is the owner's choice."""
    try:
        Pool(group.name)
    except SettingError:
        return "needs a resourceName"
    return "already in use" if group.volumes and not group.name.startswith("carina-") else ""
