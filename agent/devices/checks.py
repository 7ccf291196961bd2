"""What a plugin can tell `doctor`. No check changes anything."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import Struct

from agent.devices.model import Device
from agent.devices.plugin import PluginSection
from agent.host.container_runtime import Runtime
from agent.host.files import unwritable
from agent.manager.findings import Check, Finding
from agent.settings.types import Paths

S = TypeVar("S", bound=PluginSection)

FindRuntime = Callable[[], Runtime | None]


class Seen(Struct, frozen=True):
    findings: list[Finding]
    devices: Sequence[Device] = ()
    """Those that the plugin would serve."""


class PluginChecks(Generic[S]):
    """A plugin overrides the methods that it has something to say in."""

    def __init__(self, name: str, settings: S, paths: Paths) -> None:
        self.name = name
        self.check = Check(name)
        self.settings = settings
        self.paths = paths

    async def hardware(self) -> Seen:
        """Look at the hardware as the plugin would. Called only while the plugin is enabled."""
        return Seen([self.check.ok("switched on; it has no checks of its own")])

    def uses_cdi(self) -> bool:
        """Say whether containers get these devices through CDI."""
        return False

    def runtime(self, find_runtime: FindRuntime, devices: Sequence[Device]) -> Iterable[Finding]:
        """Check what the container runtime must do for these devices. It may block."""
        return ()

    def cdi_directory(self, find_runtime: FindRuntime) -> Iterator[Finding]:
        """For `runtime`: check that the CDI specs that we write reach the container runtime."""
        directory, found, cdi = self.paths.cdi_dir, find_runtime(), Check("cdi")
        if obstacle := unwritable(directory):
            yield cdi.problem(f"host.cdiDir {directory} {obstacle}; mend that, or set another")
        if found and directory.resolve() not in map(Path.resolve, found.cdi_dirs):
            read = ", ".join(map(str, found.cdi_dirs))
            text = f"{found.name} reads CDI specs in {read}, and not in {directory}"
            yield cdi.problem(text, "set host.cdiDir to one of those")

    def is_rival_socket(self, socket: str, resource: str) -> bool:
        """Say whether a plugin that this one replaces serves the resource on a socket so named."""
        return False

    def is_own_id(self, device_id: str, device_names: Set[str]) -> bool:
        """Say whether the plugin could have listed this ID, under any settings."""
        return False
