"""Keeps the host's files prepared, without letting a hung file system hold up the event loop."""

import asyncio
from collections.abc import Callable
from functools import partial

from asyncinotify import Mask

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Wakeup
from agent.devices.topics import Bus
from agent.host.watch import NAMES_CHANGE, watch_directory
from agent.plugins.vgpu.edits import HostFiles
from agent.plugins.vgpu.host import Host, prepare_host
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.types import Paths

FILE_SECONDS = 5.0  # preparing takes a millisecond, unless a file system hangs


class HostKeeper:
    """While it runs, it calls `changed` whenever `host` has a new value."""

    def __init__(
        self, settings: VgpuSettings, paths: Paths, bus: Bus, changed: Callable[[], None]
    ) -> None:
        self.host = Host(HostFiles(paths.dev))
        self._settings = settings
        self._paths = paths
        self._bus = bus
        self._changed = changed
        self._executor = SerialExecutor("vgpu-files")

    async def prepare(self) -> None:
        allocations = self._bus.allocations.value
        mounted = {mount.host_path for held in allocations for mount in held.answer.mounts}
        prepare = partial(prepare_host, self._settings, self._paths, mounted)
        try:
            self.host = await self._executor.call(prepare, deadline=FILE_SECONDS)
        except TimeoutError:
            if self._settings.limit_library:
                problem = "the file system of limitLibrary or of stateDir does not answer"
                self.host = Host(self.host.files, problem)

    async def run(self) -> None:
        """Prepare again when the limit library changes, and as often as the GPUs are probed."""
        due, library = Wakeup(), self._settings.limit_library

        def on_change(name: str | None) -> None:
            if library and name in (None, library.name):
                due.set()

        async with asyncio.TaskGroup() as group:
            if library:
                mask = NAMES_CHANGE | Mask.CLOSE_WRITE | Mask.ATTRIB
                group.create_task(watch_directory(library.parent, on_change, mask))
            while True:
                await due.wait(self._settings.health.probe_interval)
                before = self.host
                await self.prepare()
                if self.host != before:
                    self._changed()
