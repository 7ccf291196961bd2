"""Keeps the host's files prepared, without letting a hung file system hold up the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from asyncinotify import Mask
from msgspec.structs import replace

from agent.aio.topic import Wakeup
from agent.devices.topics import Bus
from agent.host.watch import NAMES_CHANGE, watch_directory
from agent.plugins.vgpu.caches import caches_root, sweep_caches
from agent.plugins.vgpu.calls import calls
from agent.plugins.vgpu.edits import CACHE_IN_CONTAINER, LIBRARY_IN_CONTAINER, PLUGIN, HostFiles
from agent.plugins.vgpu.host import Host, prepare_container, prepare_host
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.types import Paths

FILE_SECONDS = 5.0  # preparing takes a millisecond, unless a file system hangs
ALLOCATE_FILE_SECONDS = 3.0  # kubelet admits no other pod while it waits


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
        self._due = Wakeup()
        self._mounted: dict[str, str] = {}  # container paths, by host path
        self._caches: set[str] | None = None  # those that had a holder at the last sweep

    async def prepare(self) -> None:
        self._mounted = mounted = self._mounts()
        libraries = [path for path, inside in mounted.items() if inside == LIBRARY_IN_CONTAINER]
        prepare = partial(prepare_host, self._settings, self._paths, mounted, libraries)
        try:
            self.host = await calls().call("vgpu-files", prepare, deadline=FILE_SECONDS)
        except TimeoutError:
            if self._settings.limit_library:
                problem = "the file system of limitLibrary or of stateDir does not answer"
                self.host = replace(self.host, limits_problem=problem)

    async def for_container(self) -> Host:
        """Look at the host anew, since kubelet keeps an answer for the life of its pod."""
        if self._settings.limit_library or self._settings.pass_device_specs:
            look = partial(prepare_container, self._settings, self._paths)
            with contextlib.suppress(TimeoutError):
                return await calls().call("vgpu-allocate", look, deadline=ALLOCATE_FILE_SECONDS)
        return self.host

    def follow_allocations(self) -> None:
        if self._mounts() != self._mounted:
            self._due.set()

    async def run(self) -> None:
        """Prepare again when the library or the holders' mounts change, and at each probe."""
        library = self._settings.limit_library

        def on_change(name: str | None) -> None:
            if library and name in (None, library.name):
                self._due.set()

        async with asyncio.TaskGroup() as group:
            if library:
                mask = NAMES_CHANGE | Mask.CLOSE_WRITE | Mask.ATTRIB
                group.create_task(watch_directory(library.parent, on_change, mask))
            while True:
                await self._sweep()
                await self._due.wait(self._settings.health.probe_interval)
                before = self.host
                await self.prepare()
                if self.host != before:
                    self._changed()

    async def _sweep(self) -> None:
        """Remove the caches that have lost their holder."""
        before = self._caches
        now = {path for path, inside in self._mounts().items() if inside == CACHE_IN_CONTAINER}
        needless = before == now and not self._settings.limit_library
        if needless or not self._bus.allocations_known.value or self._bus.claims_of(PLUGIN).unknown:
            return
        self._caches, ended = now, (before or now) - now
        sweep = partial(sweep_caches, caches_root(self._paths.state_dir), now, ended)
        with contextlib.suppress(TimeoutError):
            await calls().call("vgpu-sweep", sweep, deadline=FILE_SECONDS)

    def _mounts(self) -> dict[str, str]:
        mounts = (mount for held in self._bus.held() for mount in held.answer.mounts)
        return {mount.host_path: mount.container_path for mount in mounts}
