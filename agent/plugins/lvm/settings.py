"""The `plugins.lvm` section."""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from agent.devices.plugin import PluginSection
from agent.settings.types import ResourceName, Section, SettingError, Size

DEFAULT_DOMAIN = "carina.storage.io"


class Pool(Section, frozen=True):
    volume_group: Annotated[str, Meta(description="The volume group's exact name.")]
    resource_name: Annotated[
        ResourceName | None, Meta(description="Unset: carina.storage.io/<volumeGroup>.")
    ] = None
    reserved: Annotated[Size, Meta(description="Free space that is never offered.")] = Size(
        10 * 2**30
    )
    unit: Annotated[Size, Meta(description="The space that one ID stands for.")] = Size(2**30)

    @property
    def resource(self) -> str:
        return str(self.resource_name or f"{DEFAULT_DOMAIN}/{self.volume_group}")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9+_.][-A-Za-z0-9+_.]{0,126}", self.volume_group):
            raise SettingError(
                "volumeGroup",
                f"{self.volume_group!r} is not a volume group's name; write it as `vgs` shows it",
            )
        try:
            ResourceName.parse(self.resource)
        except ValueError:
            raise SettingError(
                "resourceName",
                f"kubelet would refuse the name {self.resource!r}; set one like example.com/ssd",
            ) from None
        if self.unit == 0:
            raise SettingError("unit", "a unit cannot be empty; write a size like 1Gi")


class LvmSettings(PluginSection, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve the pools.")] = True
    pools: Annotated[tuple[Pool, ...], Meta(description="The volume groups to offer.")] = ()

    def names_resource(self, resource: str) -> bool:
        return any(pool.resource == resource for pool in self.pools)

    def exclusive_resources(self) -> Mapping[str, str]:
        return {f"pools[{n}].resourceName": pool.resource for n, pool in enumerate(self.pools)}

    def __post_init__(self) -> None:
        for index, pool in enumerate(self.pools):
            for earlier in self.pools[:index]:
                if pool.volume_group == earlier.volume_group:
                    raise SettingError(
                        f"pools[{index}].volumeGroup",
                        f"{pool.volume_group!r} is listed twice, which would sell its space "
                        "twice; remove one of the two pools",
                    )
                if pool.resource == earlier.resource:
                    raise SettingError(
                        f"pools[{index}].resourceName",
                        f"{pool.resource!r} also names {earlier.volume_group!r}; "
                        "give each pool a name of its own",
                    )
