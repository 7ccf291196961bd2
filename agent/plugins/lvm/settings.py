"""The `plugins.lvm` section."""

from typing import Annotated

from msgspec import Meta

from agent.core.settings import ResourceName, Section, Size


class Pool(Section, frozen=True):
    volume_group: Annotated[str, Meta(description="The volume group's exact name.")]
    resource_name: Annotated[
        ResourceName | None, Meta(description="Unset: carina.storage.io/<volumeGroup>.")
    ] = None
    reserved: Annotated[Size, Meta(description="Free space that is never offered.")] = Size(
        10 * 2**30
    )
    unit: Annotated[Size, Meta(description="The space that one ID stands for.")] = Size(2**30)


class LvmSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve the pools.")] = True
    pools: Annotated[tuple[Pool, ...], Meta(description="The volume groups to offer.")] = ()
