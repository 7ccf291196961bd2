"""The mount table of a process."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple


class Mounted(NamedTuple):
    device: int
    """The `st_dev` of its files."""
    fs_type: str


def read_mounts(pid: int | None = None) -> dict[Path, Mounted]:
    """Return the topmost mount at each mount point. A busy node has thousands, so this blocks."""
    mounts = {}
    for line in Path(f"/proc/{'self' if pid is None else pid}/mountinfo").read_bytes().splitlines():
        ours, _, of_file_system = line.partition(b" - ")
        _, _, device, _, target, *_ = ours.split(b" ")
        target = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), target)
        mounts[Path(os.fsdecode(target))] = Mounted(
            os.makedev(*map(int, device.split(b":"))), of_file_system.split(b" ")[0].decode()
        )
    return mounts


def mounted_at(target: Path, pid: int | None = None) -> Mounted | None:
    return read_mounts(pid).get(target.resolve())


def shares_mounts_with(pid: int) -> bool:
    """Say whether a process is known to be in our mount namespace."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/ns/mnt").samefile(f"/proc/{pid}/ns/mnt")
    return False
