"""Finds, reads and writes cgroups: version 1 or 2, with the cgroupfs or the systemd driver.

Paths are relative to the root of the hierarchy. Whatever touches a file blocks.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from agent.errors import AgentError

# memory.stat, the longest that we read, has under 3 KiB.
_READ_BYTES = 16384


class CgroupError(AgentError):
    pass


class CgroupNotFoundError(CgroupError):
    def __init__(self, directories: list[str]) -> None:
        super().__init__(f"there is no cgroup at {' or '.join(directories)}")
        self.directories = directories


class Counters(NamedTuple):
    cpu_seconds: float
    memory: int
    page_cache: int


class Quota(NamedTuple):
    """How much CPU time a cgroup gets in each period. None is no limit."""

    microseconds: int | None
    period: int


class Hierarchy(Struct, frozen=True, kw_only=True):
    mount: str
    unified: bool
    systemd: bool

    def __str__(self) -> str:
        driver = "systemd" if self.systemd else "cgroupfs"
        return f"cgroup v{2 if self.unified else 1}, {driver} driver"

    def path(self, names: tuple[str, ...]) -> str:
        """The path that the driver gives a cgroup. `names` go from the root down to it."""
        return "/".join(_slices(names) if self.systemd else names)

    def directory(self, controller: str, path: str) -> str:
        return f"{self.mount}/{path}" if self.unified else f"{self.mount}/{controller}/{path}"

    def counters(self, path: str) -> Counters:
        """Raise OSError or ValueError if the cgroup cannot be read."""
        stat = read(f"{self.directory('memory', path)}/memory.stat")
        # Version 1 counts the containers, which are child cgroups, only under these names.
        prefix = b"" if self.unified else b"total_"
        anonymous = (b"active_anon", b"inactive_anon", b"unevictable")
        return Counters(
            self.cpu_seconds(path),
            sum(entry(stat, prefix + name) for name in anonymous),
            sum(entry(stat, prefix + name) for name in (b"active_file", b"inactive_file")),
        )

    def cpu_seconds(self, path: str) -> float:
        cpu = self.directory("cpuacct", path)
        if self.unified:
            return entry(read(f"{cpu}/cpu.stat"), b"usage_usec") / 1e6
        return int(read(f"{cpu}/cpuacct.usage")) / 1e9

    def quota(self, path: str) -> Quota:
        words = read(self.quota_file(path)).split()
        if not self.unified:
            words.append(read(f"{self.directory('cpu', path)}/cpu.cfs_period_us"))
        quota, period = words
        return Quota(None if quota in (b"max", b"-1") else int(quota), int(period))

    def quota_file(self, path: str) -> str:
        return f"{self.directory('cpu', path)}/{'cpu.max' if self.unified else 'cpu.cfs_quota_us'}"

    def quota_text(self, quota: Quota) -> str:
        """What to write to `quota_file`. Under version 1 that leaves the period as it is."""
        if self.unified:
            return f"{quota.microseconds or 'max'} {quota.period}"
        return str(quota.microseconds or -1)


def find_hierarchy(sysfs: Path, names: tuple[str, ...]) -> Hierarchy:
    """Tell the driver by where the cgroup `names` is, or raise `CgroupNotFoundError`."""
    mount = sysfs / "fs/cgroup"
    unified = (mount / "cgroup.controllers").exists()
    looked = []
    for systemd in (True, False):
        hierarchy = Hierarchy(mount=str(mount), unified=unified, systemd=systemd)
        looked.append(hierarchy.directory("memory", hierarchy.path(names)))
        if Path(looked[-1]).is_dir():
            return hierarchy
    raise CgroupNotFoundError(looked)


def read(file: str) -> bytes:
    """A third of the cost of `Path.read_bytes`, which matters at 500 files a sample."""
    descriptor = os.open(file, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(descriptor, _READ_BYTES)
    finally:
        os.close(descriptor)


def write(file: str, text: str) -> None:
    """Never makes the file, so a cgroup that has gone is an error."""
    descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC | os.O_CLOEXEC)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def entry(content: bytes, name: bytes) -> int:
    """The number on the line that starts with `name`."""
    start = (b"\n" + content).find(b"\n" + name + b" ")
    if start < 0:
        raise ValueError(f"no line for {name.decode()}")
    return int(content[start + len(name) :].split(maxsplit=1)[0])


def _slices(names: tuple[str, ...]) -> Iterator[str]:
    """A slice's name repeats its parents', with dashes between, so other dashes must go."""
    plain = [name.removesuffix(".slice").replace("-", "_") for name in names]
    for depth in range(1, len(plain) + 1):
        yield "-".join(plain[:depth]) + ".slice"
