"""Removes volumes: close, mark as doomed, zero, lvremove. The space stays charged until the end.

Volumes are wiped when they go and not when they are made, because growth shows new extents to a
running pod at once.
"""

import asyncio
import threading
from functools import partial

import structlog

from agent.aio.threads import in_thread
from agent.aio.topic import subscribe
from agent.devices.volumes import NewVolume, VolumeError
from agent.notice import Notice
from agent.plugins.lvm.account import Account
from agent.plugins.lvm.groups import Scan, Volume
from agent.plugins.lvm.volumes import commands, filesystems, rules
from agent.plugins.lvm.volumes.operations import Operations
from agent.plugins.lvm.volumes.rules import BLANK, DOOMED, Handle

log = structlog.get_logger()

MAX_WIPES = 2  # each takes all that its disks can write, and pods use those too
RETRY_SECONDS = 10.0


class Remover:
    def __init__(self, account: Account, operations: Operations) -> None:
        self._account, self._operations = account, operations
        self._scanner = account.scanner
        self._wipes = asyncio.Semaphore(MAX_WIPES)
        self._doomed_here: set[Handle] = set()
        self._unfinished: dict[Handle, Notice] = {}

    def obstacles(self) -> list[str]:
        """Say what holds up the removals that have begun."""
        stuck = self._unfinished.items()
        return [f"cannot remove {handle}: {why.text}" for handle, why in stuck if why.text]

    async def run(self) -> None:
        """Finish every removal that has begun, also in an earlier life of the agent."""
        changed = subscribe(self._scanner.knowledge)
        async with asyncio.TaskGroup() as tasks:
            while await changed.wait():
                scan = self._scanner.knowledge.value.scan or Scan()
                pooled = rules.ours(rules.within(scan, self._account.pools))
                doomed = {handle for handle, volume in pooled if DOOMED in volume.tags}
                for handle in (doomed | self._doomed_here) - self._unfinished.keys():
                    self._unfinished[handle] = Notice("cannot remove", volume=str(handle))
                    tasks.create_task(self._finish(handle))
                self._doomed_here.clear()

    async def remove(self, handle: Handle) -> None:
        async def work() -> None:
            await self.doom(handle)
            await self._destroy(handle)

        await self._operations.alone(handle.name, work)

    async def doom(self, handle: Handle) -> None:
        """Begin a removal, which `run` finishes. The caller has the volume's turn."""
        volume = rules.find(await self._scanner.fresh(), handle)
        if volume and DOOMED not in volume.tags:
            await self._close(handle, volume)
            await self._operations.step(commands.add_tag, handle, DOOMED)
            self._doomed_here.add(handle)  # its group may be a pool no longer
            self._scanner.prompt()

    async def discard(self, unwanted: NewVolume) -> None:
        """The caller has the volume's turn, and that of the grants."""
        scan = rules.within(await self._scanner.fresh(), self._account.pools)
        if handle := rules.locate(scan, unwanted.name):
            if (volume := rules.find(scan, handle)) and BLANK in volume.tags:
                await self._close(handle, volume)
                await self._remove(handle)
            return
        for pool in self._account.pools:
            if pool.pool_name == unwanted.pool:
                rules.whole_group(scan, pool.volume_group)

    async def _finish(self, handle: Handle) -> None:
        try:
            while True:
                try:
                    return await self._operations.alone(handle.name, lambda: self._destroy(handle))
                except VolumeError as error:
                    self._unfinished[handle].set(str(error))
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            del self._unfinished[handle]

    async def _close(self, handle: Handle, volume: Volume) -> None:
        rules.check_no_snapshots(handle, volume)
        await self._operations.step(commands.deactivate, handle)

    async def _destroy(self, handle: Handle) -> None:
        volume = rules.find(await self._scanner.fresh(), handle)
        if volume is None or DOOMED not in volume.tags:
            return
        rules.check_no_snapshots(handle, volume)
        pool = self._account.pool_of(handle.group)
        # A thin pool zeroes each block that it hands out, and a wipe would only fill it.
        if (not pool or pool.wipe) and not volume.thin_pool and BLANK not in volume.tags:
            async with self._wipes:
                await self._check_still_doomed(handle)
                await self._wipe(handle)
            await self._check_still_doomed(handle)
        await self._remove(handle)

    async def _check_still_doomed(self, handle: Handle) -> None:
        """A wipe, or the wait for one, can take hours. Somebody may have come to the rescue."""
        volume = rules.find(await self._scanner.fresh(), handle)
        if volume is None or DOOMED not in volume.tags:
            raise VolumeError(f"{handle} is no longer marked for removal")
        rules.check_no_snapshots(handle, volume)

    async def _wipe(self, handle: Handle) -> None:
        await self._operations.step(commands.activate, handle)
        stop = threading.Event()
        try:
            await in_thread(
                partial(filesystems.wipe, commands.device_of(handle), stop), name="wipe"
            )
        finally:
            stop.set()

    async def _remove(self, handle: Handle) -> None:
        await self._operations.step(commands.remove, handle)
        log.info("volume removed", volume=str(handle))
        await self._scanner.fresh()
