"""What a plugin is. It knows devices; sockets, gRPC and retries belong to the front ends."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol, runtime_checkable

from agent.devices.model import Allocation, ContainerEdits, DeviceShare, Inventory
from agent.settings.types import Section

FrontEnd = Literal["devicePlugin", "dra"]


class PluginSection(Section, frozen=True):
    """A plugin's section of the configuration."""

    enabled: bool = True

    def names_resource(self, resource: str) -> bool:
        """Say whether these settings give the plugin a resource of this name."""
        return False

    def exclusive_resources(self) -> Mapping[str, str]:
        """The resources that no other plugin's settings may name, by the key that sets each."""
        return {}

    def warnings(self) -> list[str]:
        """Say what `device-agent config` should warn of, such as a file that is missing here."""
        return []


class Plugin(Protocol):
    """One kind of hardware.

    Building a plugin touches nothing. A reload builds a new one, and the old one answers
    until the new one has published. A disabled plugin is built but never run.
    """

    name: str

    async def run(self, publish: Callable[[Inventory], None]) -> None:
        """Publish the whole inventory, as soon as it is known and again after each change.

        The checkpoint's allocations are on the bus by now: put back whatever their container edits
        name before publishing. After a crash this is called again, on the same object.
        """

    def serves(self, resource: str) -> bool:
        """Say whether the settings give this plugin the resource, found yet or not."""

    def stakes(self, allocation: Allocation) -> Sequence[DeviceShare]:
        """Say which devices an allocation occupies, from its IDs and its container edits alone.

        Together the shares cover all of its IDs. The edits may be another plugin's.
        """

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        """Say what one container needs, or raise `AllocationError`.

        Answer from memory. Honour any ID whose hardware works, even one just withdrawn.
        The same IDs may come again, in any order and in other groupings.
        """


@runtime_checkable
class Placer(Protocol):
    """A plugin that cares which of the free IDs a container gets."""

    def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        """Choose `size` of `available`, which contains `must_include`."""


@runtime_checkable
class Sized(Protocol):
    """A plugin with a setting that decides how many IDs there are."""

    def fewer_ids(self, resource: str) -> str:
        """Say which setting shortens the list ("lower plugins.vgpu.splitCount")."""
