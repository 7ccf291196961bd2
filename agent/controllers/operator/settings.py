"""The `controllers.operator` section."""

from typing import Annotated

from msgspec import Meta

from agent.core.settings import Section


class OperatorSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Run Intel's device-plugin operator.")] = False
    namespace: Annotated[str, Meta(description="Where the DaemonSets go.")] = "kube-system"
