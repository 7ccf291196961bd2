"""Puts volumes where pods find them, and takes them away again."""

from collections.abc import Callable
from pathlib import Path

import structlog

from agent.devices.volumes import (
    DEFAULT_FILE_SYSTEM,
    SMALLEST_VOLUME,
    NoSuchVolumeError,
    Publication,
    RefusedError,
    Usage,
    VolumeError,
)
from agent.host.mounts import mounted_at
from agent.plugins.lvm.scanner import Scanner
from agent.plugins.lvm.volumes import commands, filesystems, rules
from agent.plugins.lvm.volumes.grants import Grants
from agent.plugins.lvm.volumes.operations import Operations
from agent.plugins.lvm.volumes.removal import Remover
from agent.plugins.lvm.volumes.rules import BLANK, Handle
from agent.quantity import format_bytes

log = structlog.get_logger()


class LvmPublisher:
    def __init__(
        self,
        scanner: Scanner,
        operations: Operations,
        grants: Grants,
        remover: Remover,
        on_change: Callable[[], None],
    ) -> None:
        self._scanner, self._operations = scanner, operations
        self._grants, self._remover, self._on_change = grants, remover, on_change

    async def publish(self, wanted: Publication) -> None:
        await self._operations.alone(_name_in(wanted.volume_id), lambda: self._publish(wanted))
        self._on_change()
        log.info("volume published", volume=wanted.volume_id, pod_uid=wanted.pod_uid)

    async def unpublish(self, volume_id: str, target: Path) -> None:
        async def work() -> None:
            await self._operations.step(filesystems.unmount, target)
            await self._operations.step(filesystems.remove_target, target)
            scratch = rules.is_scratch_id(volume_id)
            if scratch and (handle := rules.locate(await self._scanner.fresh(), volume_id)):
                await self._remover.doom(handle)

        await self._operations.alone(_name_in(volume_id), work)
        self._on_change()

    async def usage(self, target: Path) -> Usage:
        # Not the volume's turn, which a slow mkfs may have. A hung disk still costs one thread.
        return await self._operations.alone(
            str(target), lambda: self._operations.step(_usage, target)
        )

    async def expand(self, volume_id: str, target: Path, size: int) -> int:
        handle = Handle.parse(volume_id)

        async def work() -> int:
            rules.find_live(await self._scanner.fresh(), handle)
            return await self._operations.step(_expand, handle, target, size)

        size = await self._operations.alone(handle.name, work)
        self._on_change()
        return size

    async def _publish(self, wanted: Publication) -> None:
        options, read_only = rules.mount_options(wanted)
        # Never a remembered scan: one that still showed the blank tag would cost the data.
        scan = await self._scanner.fresh()
        if not rules.is_scratch_id(wanted.volume_id):
            handle = Handle.parse(wanted.volume_id)
        elif found := rules.locate(scan, wanted.volume_id):
            handle = found
        else:
            smallest = SMALLEST_VOLUME[wanted.fs_type or DEFAULT_FILE_SYSTEM]
            handle = await self._grants.make_scratch(wanted, smallest)
            scan = await self._scanner.fresh()
        blank = BLANK in rules.find_live(scan, handle).tags
        step, device = self._operations.step, commands.device_of(handle)
        await step(commands.activate, handle)
        if blank:
            rules.whole_group(scan, handle.group)
            await step(_format, device, wanted)
        await step(_attach, device, wanted, options)
        if blank:
            if not wanted.block:
                await step(filesystems.open_to_all, wanted.target)
            await step(commands.drop_tag, handle, BLANK)
        if read_only and not wanted.block:  # of a device, kubelet itself withholds write access
            await step(filesystems.make_read_only, wanted.target)


def _name_in(volume_id: str) -> str:
    return volume_id.rpartition("/")[2]


def _format(device: Path, wanted: Publication) -> None:
    filesystems.unmount(wanted.target)  # an attempt that was cut short may have come this far
    filesystems.clear_signatures(device)
    if not wanted.block:
        filesystems.make(device, wanted.fs_type or DEFAULT_FILE_SYSTEM)


def _attach(device: Path, wanted: Publication, options: list[str]) -> None:
    target = wanted.target
    if not mounted_at(target):
        if wanted.block:
            filesystems.bind_device(device, target)
        else:
            filesystems.mount(device, target, wanted.fs_type, options)
    if not (mounted := mounted_at(target)):  # with `nofail`, mount can succeed and do nothing
        raise VolumeError(f"nothing is mounted at {target}; check that {device} exists")
    _check_holds(target, device)
    if not wanted.kubelet_pid or mounted_at(target, wanted.kubelet_pid) != mounted:
        filesystems.unmount(target)
        raise RefusedError(
            "kubelet cannot see the agent's mounts, so the pod would write to the root disk; run "
            "the agent in the host's namespaces, without ProtectSystem=, PrivateTmp= or their kin"
        )


def _check_holds(target: Path, device: Path) -> None:
    if filesystems.device_at(target) != device.stat().st_rdev:
        raise VolumeError(f"something other than {device} is mounted at {target}; unmount it")


def _usage(target: Path) -> Usage:
    if not mounted_at(target):
        raise NoSuchVolumeError(f"no volume is mounted at {target}")
    return filesystems.usage(target)


def _expand(handle: Handle, target: Path, wanted: int) -> int:
    device = commands.device_of(handle)
    if (size := filesystems.size_of(device)) < wanted:
        raise VolumeError(
            f"{handle} has {format_bytes(size)}, not {format_bytes(wanted)}; "
            "grow a volume through its claim, not its PersistentVolume"
        )
    if not target.is_block_device():
        if not (mounted := mounted_at(target)):
            raise NoSuchVolumeError(f"no volume is mounted at {target}")
        _check_holds(target, device)
        filesystems.grow(device, target, mounted.fs_type)
    return size
