"""Stands in for a plugin whose own code fails, so that its holders' IDs are still listed."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from agent.devices.model import Allocation, ContainerEdits, DeviceShare, Inventory
from agent.devices.plugin import PluginSection
from agent.errors import AllocationError


class StandIn(Struct):
    name: str
    settings: PluginSection = PluginSection()

    async def run(self, publish: Callable[[Inventory], None]) -> None:
        publish(Inventory(notes=("its code has failed",), pending=True))

    def serves(self, resource: str) -> bool:
        return self.settings.names_resource(resource)

    def stakes(self, allocation: Allocation) -> Sequence[DeviceShare]:
        device = f"held {allocation.resource}"
        return [DeviceShare(device=device, ids=allocation.ids, unconditional=True)]

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        raise AllocationError(f"the {self.name} plugin is down; see `device-agent status`")
