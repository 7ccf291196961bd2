"""What is done to an active volume's device: zeroing, formatting, mounting. Each call blocks."""

import contextlib
import fcntl
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent.devices.volumes import MIB, SMALLEST_VOLUME, Amount, Usage, VolumeError
from agent.host.mounts import mounted_at
from agent.plugins.lvm.volumes.programs import run

BLKZEROOUT, EXT4_IOC_RESIZE_FS = 0x127F, 0x40086610
# A step cannot be interrupted, and pods' requests queue behind it: half a second on a hard disk.
WIPE_STEP = 64 * MIB

# By force, since new extents may hold anybody's signature. ext4 would keep 5% for root.
_MKFS_OPTIONS = {"ext4": ("-F", "-q", "-m0"), "xfs": ("-f", "-q")}


def clear_signatures(device: Path) -> None:
    """Zero both ends, where file systems, RAID and partition tables make themselves known."""
    with _writing(device) as (descriptor, size):
        for offset in (0, max(0, size - MIB)):
            os.pwrite(descriptor, bytes(min(size, MIB)), offset)


def wipe(device: Path, stop: threading.Event) -> None:
    with _writing(device) as (descriptor, size):
        for offset in range(0, size, WIPE_STEP):
            if stop.is_set():
                raise VolumeError(f"the wipe of {device} was interrupted")
            span = struct.pack("QQ", offset, min(WIPE_STEP, size - offset))
            fcntl.ioctl(descriptor, BLKZEROOUT, span)


def make(device: Path, fs_type: str) -> None:
    run(f"mkfs.{fs_type}", *_MKFS_OPTIONS[fs_type], device)


def mount(device: Path, target: Path, fs_type: str, options: Sequence[str]) -> None:
    """Always writable, so that a pod that reads and one that writes can share the volume."""
    target.mkdir(mode=0o750, exist_ok=True)
    types = fs_type or ",".join(SMALLEST_VOLUME)
    run("mount", f"--types={types}", f"--options={','.join(['rw', *options])}", device, target)


def make_read_only(target: Path) -> None:
    run("mount", "--options=remount,bind,ro", target)


def open_to_all(root: Path) -> None:
    """Let a pod of any user write to a new file system, also after a power cut."""
    with _directory(root) as descriptor:
        os.fchmod(descriptor, 0o777)
        os.fsync(descriptor)


def bind_device(device: Path, target: Path) -> None:
    target.touch(mode=0o600)
    run("mount", "--bind", device, target)


def device_at(target: Path) -> int:
    """Return the number of the device that a pod gets at this mount point."""
    return target.stat().st_rdev if target.is_block_device() else target.stat().st_dev


def unmount(target: Path) -> None:
    while mounted_at(target):
        run("umount", target)


def remove_target(target: Path) -> None:
    """Never recursively: whatever is left in there is somebody's data."""
    if target.is_dir():
        target.rmdir()
    else:
        target.unlink(missing_ok=True)


def grow(device: Path, target: Path, fs_type: str) -> None:
    if fs_type == "xfs":
        run("xfs_growfs", "-d", target)
        return
    # resize2fs makes this call on the device's first mount, which fails if that pod only reads.
    with _directory(target) as descriptor:
        blocks = size_of(device) // os.fstatvfs(descriptor).f_bsize
        fcntl.ioctl(descriptor, EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))


def size_of(device: Path) -> int:
    with device.open("rb") as file:
        return file.seek(0, os.SEEK_END)


def usage(target: Path) -> Usage:
    if target.is_block_device():
        return Usage(Amount(size_of(target)))
    found = os.statvfs(target)
    blocks = (found.f_blocks, found.f_blocks - found.f_bfree, found.f_bavail)
    return Usage(
        Amount(*(count * found.f_frsize for count in blocks)),
        Amount(found.f_files, found.f_files - found.f_ffree, found.f_favail),
    )


@contextlib.contextmanager
def _directory(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(device: Path) -> Iterator[tuple[int, int]]:
    """Yield a descriptor and the size. O_EXCL refuses a device that is mounted anywhere."""
    descriptor = os.open(device, os.O_WRONLY | os.O_EXCL)
    try:
        yield descriptor, os.lseek(descriptor, 0, os.SEEK_END)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
