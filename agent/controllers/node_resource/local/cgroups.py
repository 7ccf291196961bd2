"""Where kubelet keeps a pod's cgroup, and how to read one: v1 or v2, cgroupfs or systemd driver.

Paths are relative to the root of the hierarchy. Whatever touches a file blocks.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from agent.cluster.records import Pod
from agent.controllers.node_resource.config_map import CgroupPath, HostApplication
from agent.controllers.node_resource.pod_facts import kubernetes_qos
from agent.errors import AgentError

# memory.stat, the longest that we read, has under 3 KiB.
_READ_BYTES = 16384
_QOS_PARENTS = {"Burstable": ("burstable",), "BestEffort": ("besteffort",)}
_BASES = {
    "Kubepods": (),
    "KubepodsBurstable": ("burstable",),
    "KubepodsBesteffort": ("besteffort",),
}
_HOST_PARENTS = dict.fromkeys(("LSE", "LSR", "LS"), "host-latency-sensitive") | {
    "BE": "host-best-effort"
}
_UID = re.compile(r"[0-9A-Za-z-]+")


class CgroupError(AgentError):
    pass


class Counters(NamedTuple):
    cpu_seconds: float
    memory: int
    page_cache: int


class Layout(Struct, frozen=True, kw_only=True):
    mount: str
    unified: bool
    systemd: bool
    parents: tuple[str, ...]
    """The parts of kubelet's `cgroupRoot`."""

    def __str__(self) -> str:
        driver = "systemd" if self.systemd else "cgroupfs"
        return f"cgroup v{2 if self.unified else 1}, {driver} driver"

    def kubepods(self, *children: str) -> str:
        names = (*self.parents, "kubepods", *children)
        return "/".join(_slices(names) if self.systemd else names)

    def pod_parents(self) -> list[str]:
        """The cgroups in which kubelet makes those of pods."""
        return [self.kubepods(), *(self.kubepods(*names) for names in _QOS_PARENTS.values())]

    def of_pod(self, pod: Pod) -> str | None:
        """None if the UID is no plain name: a mirror pod's comes from an annotation."""
        if not _UID.fullmatch(pod.kubelet_uid):
            return None
        return self.kubepods(*_QOS_PARENTS.get(kubernetes_qos(pod), ()), f"pod{pod.kubelet_uid}")

    def of_application(self, application: HostApplication) -> str | None:
        """None if the path is the root, or leaves the hierarchy."""
        where = application.cgroup_path or CgroupPath(
            parent_dir=_HOST_PARENTS.get(application.qos, ""), relative_path=application.name
        )
        base = self.kubepods(*_BASES[where.base]) if where.base in _BASES else ""
        parts = [p for p in f"{base}/{where.parent_dir}/{where.relative_path}".split("/") if p]
        return None if ".." in parts or not parts else "/".join(parts)

    def directory(self, controller: str, path: str) -> str:
        return f"{self.mount}/{path}" if self.unified else f"{self.mount}/{controller}/{path}"

    def counters(self, path: str) -> Counters:
        """Raise OSError or ValueError if the cgroup cannot be read."""
        cpu = self.directory("cpuacct", path)
        if self.unified:
            seconds = entry(read(f"{cpu}/cpu.stat"), b"usage_usec") / 1e6
        else:
            seconds = int(read(f"{cpu}/cpuacct.usage")) / 1e9
        stat = read(f"{self.directory('memory', path)}/memory.stat")
        # Version 1 counts the containers, which are child cgroups, only under these names.
        prefix = b"" if self.unified else b"total_"
        anonymous = (b"active_anon", b"inactive_anon", b"unevictable")
        return Counters(
            seconds,
            sum(entry(stat, prefix + name) for name in anonymous),
            sum(entry(stat, prefix + name) for name in (b"active_file", b"inactive_file")),
        )


def detect(sysfs: Path, cgroup_root: Path) -> Layout:
    """Raise `CgroupError` if kubelet's cgroups are not to be found."""
    mount = sysfs / "fs/cgroup"
    unified = (mount / "cgroup.controllers").exists()
    looked = []
    for systemd in (True, False):
        layout = Layout(
            mount=str(mount), unified=unified, systemd=systemd, parents=cgroup_root.parts[1:]
        )
        looked.append(layout.directory("memory", layout.kubepods()))
        if Path(looked[-1]).is_dir():
            return layout
    raise CgroupError(
        f"kubelet's cgroups are at neither {' nor '.join(looked)}; start kubelet, or set "
        "controllers.nodeResource.cgroupRoot to its cgroupRoot"
    )


def must_have_cgroup(pod: Pod) -> bool:
    """To have none is normal just before a pod starts, and while it is being deleted."""
    return pod.status.phase == "Running" and not pod.metadata.deletion_timestamp


def read(file: str) -> bytes:
    """A third of the cost of `Path.read_bytes`, which matters at 500 files a sample."""
    descriptor = os.open(file, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(descriptor, _READ_BYTES)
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
