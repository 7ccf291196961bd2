"""The `controllers.volumes` section."""

from typing import Annotated

from msgspec import Meta

from agent.settings.types import Section


class VolumesSettings(Section, frozen=True):
    enabled: Annotated[
        bool, Meta(description="Serve PersistentVolumeClaims. A few hosts do so for the cluster.")
    ] = False
