"""What a container is told: how its GPUs are passed in, and what it may use of them. Pure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from agent.devices.model import ContainerEdits, DeviceNode, Mount, mark
from agent.errors import AllocationError
from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.partitioning import Partitioning
from agent.plugins.vgpu.settings import VgpuSettings

PLUGIN = "vgpu"

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
VOLUME_MOUNTS_ROOT = "/var/run/nvidia-container-devices"
CDI_KIND = "nvidia.com/gpu"
REQUEST_KEY = "4paradigm.com/vgpu-request"
USING_KEY = "4paradigm.com/vgpu-using"

LIBRARY_IN_CONTAINER = "/usr/local/vgpu/libvgpu.so"
MAX_LIMITED_GPUS = 16  # the library reads CUDA_DEVICE_MEMORY_LIMIT_0 to _15


class Record(Struct, frozen=True):
    """What we note in a container's edits, so that kubelet's checkpoint remembers it for us."""

    serial: str
    """Differs from one Allocate call to the next."""
    gpus: dict[str, Partitioning]


class Share(Struct, frozen=True):
    """A container's slices of one GPU."""

    gpu: Gpu
    partitioning: Partitioning
    slices: int


class HostFiles(Struct, frozen=True):
    """The files of the host that container edits may name."""

    dev: Path
    control_nodes: tuple[str, ...] = ()
    limit_mounts: tuple[Mount, ...] = ()


def build_edits(
    resource: str,
    shares: Sequence[Share],
    settings: VgpuSettings,
    files: HostFiles,
    *,
    serial: str,
    slice_by_virtual_id: Mapping[str, str],
) -> ContainerEdits:
    """Raise `AllocationError` if the settings forbid these shares."""
    _check(resource, shares, settings)
    shares = sorted(shares, key=lambda share: share.gpu.pci_address)
    uuids = [share.gpu.uuid for share in shares]

    envs = {VISIBLE_DEVICES: ",".join(uuids)}
    mounts: tuple[Mount, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    if settings.device_list_strategy == "volume-mounts":
        envs[VISIBLE_DEVICES] = VOLUME_MOUNTS_ROOT
        mounts = tuple(Mount(f"{VOLUME_MOUNTS_ROOT}/{uuid}", "/dev/null") for uuid in uuids)
    elif settings.device_list_strategy == "cdi":
        envs[VISIBLE_DEVICES] = "void"  # CUDA images set it to "all"
        cdi_devices = tuple(f"{CDI_KIND}={uuid}" for uuid in uuids)
    if settings.limit_library:
        envs |= _limits(shares, serial)
        mounts += files.limit_mounts

    record = Record(serial, {share.gpu.uuid: share.partitioning for share in shares})
    annotations = {mark(PLUGIN, resource): msgspec.json.encode(record).decode()}
    if slice_by_virtual_id:
        annotations[REQUEST_KEY] = ",".join(slice_by_virtual_id)
        annotations[USING_KEY] = ",".join(slice_by_virtual_id.values())
    return ContainerEdits(
        envs=envs,
        mounts=mounts,
        device_nodes=_device_nodes(shares, files) if settings.pass_device_specs else (),
        annotations=annotations,
        cdi_devices=cdi_devices,
    )


def _check(resource: str, shares: Sequence[Share], settings: VgpuSettings) -> None:
    slices = sum(share.slices for share in shares)
    split = any(share.partitioning.split > 1 for share in shares)
    if settings.fail_requests_greater_than_one and split and slices > 1:
        raise AllocationError(
            f"a container may have one slice of {resource} on this node, not {slices}; ask for 1, "
            "or switch plugins.vgpu.failRequestsGreaterThanOne off"
        )
    if settings.limit_library and len(shares) > MAX_LIMITED_GPUS:
        raise AllocationError(
            f"libvgpu.so can limit {MAX_LIMITED_GPUS} GPUs in one container, not {len(shares)}; "
            f"ask for less of {resource}"
        )


def _limits(shares: Sequence[Share], serial: str) -> dict[str, str]:
    envs = {
        # The library mixes CUDA's numbering with NVML's, which follows the PCI address.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        # Any user can write to a pod's /dev/shm, even under a read-only root. Limits that are
        # already in the file beat the environment, so no two containers get the same one.
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"/dev/shm/vgpu-{serial}.cache",
    }
    for position, share in enumerate(shares):
        memory_mib = share.slices * share.partitioning.slice_mib(share.gpu.memory_mib)
        envs[f"CUDA_DEVICE_MEMORY_LIMIT_{position}"] = f"{memory_mib}m"
        envs[f"CUDA_DEVICE_SM_LIMIT_{position}"] = str(
            share.partitioning.core_percent(share.slices)
        )
    return envs


def _device_nodes(shares: Sequence[Share], files: HostFiles) -> tuple[DeviceNode, ...]:
    own = [f"nvidia{share.gpu.minor}" for share in shares if share.gpu.minor is not None]
    names = (*own, *files.control_nodes)
    return tuple(DeviceNode(f"/dev/{name}", f"{files.dev}/{name}") for name in names)
