"""The first configuration file: a few commented settings, chosen by what is on the host."""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from agent.config import Config
from agent.plugins.fpga import sysfs
from agent.plugins.lvm.groups import LvmError, VolumeGroup
from agent.plugins.lvm.settings import Pool
from agent.plugins.lvm.tool import LvmTool
from agent.plugins.vgpu.pci import nvidia_gpus
from agent.quantity import approximate_bytes
from agent.settings.types import SettingError

# The distributions that give kubelet another --root-dir.
POD_RESOURCES_SOCKETS = (
    Path("/var/lib/k0s/kubelet/pod-resources/kubelet.sock"),
    Path("/var/snap/microk8s/common/var/lib/kubelet/pod-resources/kubelet.sock"),
)


class Survey(Struct, frozen=True, kw_only=True):
    gpus: int = 0
    fpgas: int = 0
    groups: tuple[VolumeGroup, ...] = ()
    pod_resources_socket: Path | None = None
    """Set where it is not the default."""


def survey_host() -> Survey:
    defaults = Config()
    groups: tuple[VolumeGroup, ...] = ()
    with contextlib.suppress(LvmError):
        groups = asyncio.run(LvmTool().scan()).groups
    fpgas = 0
    with contextlib.suppress(OSError):
        fpgas = len(sysfs.scan(defaults.host.sysfs))
    return Survey(
        gpus=len(nvidia_gpus(defaults.host.sysfs)),
        fpgas=fpgas,
        groups=groups,
        pod_resources_socket=find_other_pod_resources_socket(),
    )


def find_other_pod_resources_socket() -> Path | None:
    for socket in POD_RESOURCES_SOCKETS:
        with contextlib.suppress(OSError):
            if socket.parent.is_dir():
                return socket
    return None


def starter_config(survey: Survey) -> str:
    lines = [
        "# Every key is optional: `device-agent config` prints them all, with their values.",
        "# After an edit: systemctl reload device-agent",
        *_kubelet(survey.pod_resources_socket),
        "",
        "plugins:",
        "  vgpu:",
        f"    # NVIDIA GPUs found at installation: {survey.gpus}. Later ones are served too.",
        "    # 1 gives a pod a whole GPU, and 4 lets four pods share each.",
        "    splitCount: 1",
        "  lvm:",
        "    # Each pool is offered in GiB, as carina.storage.io/<volumeGroup>.",
        "    pools:",
        *_pools(survey.groups),
        "  fpga:",
        f"    # Intel FPGAs found at installation: {survey.fpgas}. Later ones are served too.",
        "    # af serves them as they are programmed, and region programs them for each pod.",
        "    mode: af",
    ]
    return "\n".join(lines) + "\n"


def _kubelet(socket: Path | None) -> list[str]:
    return ["", "kubelet:", f"  podResourcesSocket: {socket}"] if socket else []


def _pools(groups: Sequence[VolumeGroup]) -> Iterator[str]:
    if not groups:
        yield "      # - volumeGroup: my-vg"
    for name, group in {group.name: group for group in groups}.items():
        objection = _objection(group)
        size = f"{approximate_bytes(group.free)} of {approximate_bytes(group.size)} free"
        entry = f"- volumeGroup: {json.dumps(name)}  # {size}"
        yield f"      # {entry}; {objection}" if objection else f"      {entry}"


def _objection(group: VolumeGroup) -> str:
    """A group that is in use may hold the system itself, so offering it is the owner's choice."""
    try:
        Pool(group.name)
    except SettingError:
        return "needs a resourceName"
    return "already in use" if group.volumes and not group.name.startswith("carina-") else ""
