"""Finds the pod and container of a process, from procfs alone. Blocks."""

import re
from pathlib import Path

from msgspec import Struct

# kubepods/burstable/pod<uid>/… with cgroupfs, and …-pod<uid>.slice with "_" for "-" with systemd.
_POD_CGROUP = re.compile(r"kubepods.*?pod([0-9a-f][0-9a-f_-]{31,35})")


class Owner(Struct, frozen=True):
    """Both are empty for a process outside Kubernetes."""

    pod_uid: str = ""
    container: str = ""


def owner_of(proc: Path, pid: int) -> Owner:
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
