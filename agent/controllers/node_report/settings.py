"""The `controllers.nodeReport` section."""

from typing import Annotated

from msgspec import Meta

from agent.settings.types import Section


class NodeReportSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Write device health to the Node.")] = True
