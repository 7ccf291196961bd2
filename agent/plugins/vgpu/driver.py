"""Keeps the NVIDIA driver open, except while the whole plugin is cordoned.

An open NVML blocks a GPU's reset and an upgrade of the driver, so `cordon vgpu` shuts it down.
"""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from agent.aio.topic import Topic, subscribe
from agent.devices.topics import Cordons
from agent.plugins.vgpu.edits import PLUGIN
from agent.plugins.vgpu.monitor import Monitor
from agent.plugins.vgpu.state import GpuState


class DriverKeeper:
    """Runs and stops the monitor. Calls `changed` at each step of a shutdown."""

    def __init__(
        self,
        monitor: Monitor,
        gpu_state: GpuState,
        cordons: Topic[Cordons],
        changed: Callable[[], None],
    ) -> None:
        self.note = ""
        """How far the shutdown has come. Empty while the plugin is not cordoned."""
        self._monitor = monitor
        self._gpu_state = gpu_state
        self._cordons = cordons
        self._changed = changed

    async def run(self) -> NoReturn:
        while True:
            if not self._is_cordoned():
                self.note = ""
                async with asyncio.TaskGroup() as group:
                    monitor = group.create_task(self._monitor.run())
                    await self._until(cordoned=True)
                    monitor.cancel()
            self._gpu_state.lose_sight()
            async with asyncio.TaskGroup() as group:
                closing = group.create_task(self._report_closing())
                await self._until(cordoned=False)
                closing.cancel()

    async def _report_closing(self) -> None:
        self.note = "cordoned: waiting for NVML's last calls to return"
        self._changed()
        await self._monitor.closed()
        self.note = "cordoned: NVML is shut down until `device-agent uncordon vgpu`"
        self._changed()

    def _is_cordoned(self) -> bool:
        return PLUGIN in self._cordons.value.names

    async def _until(self, *, cordoned: bool) -> None:
        changed = subscribe(self._cordons)
        while self._is_cordoned() != cordoned:
            await changed.wait()
