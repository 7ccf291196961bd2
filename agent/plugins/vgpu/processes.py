"""Finds the pod and container of a process, from procfs alone."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from agent.plugins.vgpu.calls import calls
from agent.plugins.vgpu.hardware import Reading

PROC_SECONDS = 5.0  # reading procfs can hang on a process that is stuck in the kernel

# kubepods/burstable/pod<uid>/… with cgroupfs, and …-pod<uid>.slice with "_" for "-" with systemd.
_POD_CGROUP = re.compile(r"kubepods.*?pod([0-9a-f][0-9a-f_-]{31,35})")


class Owner(Struct, frozen=True):
    """Both are empty for a process outside Kubernetes."""

    pod_uid: str = ""
    container: str = ""


class ProcessOwners:
    """Knows the owner of each process on the GPUs, and looks each one up only once."""

    def __init__(self, proc: Path) -> None:
        self.by_pid: dict[int, Owner] = {}
        self._proc = proc

    async def update(self, readings: Iterable[Reading]) -> None:
        pids = {pid for reading in readings for pid in reading.process_bytes}
        self.by_pid = {pid: owner for pid, owner in self.by_pid.items() if pid in pids}
        if new := pids - self.by_pid.keys():
            with contextlib.suppress(TimeoutError):
                self.by_pid |= await calls().call(
                    "vgpu-proc",
                    lambda: {pid: owner_of(self._proc, pid) for pid in new},
                    deadline=PROC_SECONDS,
                )


def owner_of(proc: Path, pid: int) -> Owner:
    """Read the process's files, which may block."""
    pod = _POD_CGROUP.search(_read(proc / str(pid) / "cgroup"))
    if not pod:
        return Owner()
    uid = pod[1].replace("_", "-")
    # The cgroup has only the runtime's ID for the container. Its name is in the path of the
    # termination log, which kubelet mounts into every container.
    log_mount = re.search(rf"/{uid}/containers/([a-z0-9-]+)/", _read(proc / str(pid) / "mountinfo"))
    return Owner(uid, log_mount[1] if log_mount else "")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""  # the process has ended
