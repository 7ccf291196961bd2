"""What a container is told: how its GPUs are passed in, and what it may use of them. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from agent.devices.model import ContainerEdits, DeviceNode, Mount, mark
from agent.errors import AllocationError
from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.mig import Home, homes_of
from agent.plugins.vgpu.partitioning import Partitioning
from agent.plugins.vgpu.settings import VgpuSettings

PLUGIN = "vgpu"

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
VOLUME_MOUNTS_ROOT = "/var/run/nvidia-container-devices"
CDI_KIND = "nvidia.com/gpu"
OWN_CDI_KIND = "k8s.device-agent.nvidia.com/gpu"
REQUEST_KEY = "4paradigm.com/vgpu-request"
USING_KEY = "4paradigm.com/vgpu-using"

LIBRARY_IN_CONTAINER = "/usr/local/vgpu/libvgpu.so"
CACHE_IN_CONTAINER = "/usr/local/vgpu/cache"
MAX_LIMITED_GPUS = 16  # the library reads CUDA_DEVICE_MEMORY_LIMIT_0 to _15


class Record(Struct, frozen=True, omit_defaults=True):
    """What we note in a container's edits, so that kubelet's checkpoint remembers it for us."""

    serial: str
    """Differs from one Allocate call to the next."""
    gpus: dict[str, Partitioning]
    homes: dict[str, Home] = {}
    """Of those that are MIG instances."""


class Share(Struct, frozen=True):
    """A container's slices of one GPU."""

    gpu: Gpu
    partitioning: Partitioning
    slices: int
    limits: tuple[int, int] | None = None
    """The MiB and the percent of cores that a claim has asked for, in place of slices."""


class HostFiles(Struct, frozen=True):
    """The files of the host that container edits may name."""

    dev: Path
    control_nodes: tuple[str, ...] = ()
    limit_mounts: tuple[Mount, ...] = ()
    cache: Path | None = None
    """A directory that was made for this one container."""
    mig_minors: Mapping[str, str] = {}
    """The number in `/dev/nvidia-caps/nvidia-cap<n>`, by the name of the capability."""


def cdi_kind(settings: VgpuSettings) -> str:
    return OWN_CDI_KIND if settings.generate_cdi_spec else CDI_KIND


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
    shares = sorted(shares, key=lambda share: share.gpu.position)
    uuids = [share.gpu.uuid for share in shares]

    envs = {VISIBLE_DEVICES: ",".join(uuids)}
    mounts: tuple[Mount, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    if settings.device_list_strategy == "volume-mounts":
        envs[VISIBLE_DEVICES] = VOLUME_MOUNTS_ROOT
        mounts = tuple(Mount(f"{VOLUME_MOUNTS_ROOT}/{uuid}", "/dev/null") for uuid in uuids)
    elif settings.device_list_strategy == "cdi":
        envs[VISIBLE_DEVICES] = "void"  # CUDA images set it to "all"
        cdi_devices = tuple(f"{cdi_kind(settings)}={uuid}" for uuid in uuids)
    if any(share.partitioning.limited for share in shares):
        envs |= _limits(shares)
        mounts += files.limit_mounts
        # Without a directory, as on a full disk, the pod's /dev/shm is better than no GPU.
        directory = CACHE_IN_CONTAINER if files.cache else "/dev/shm"
        envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"] = f"{directory}/vgpu-{serial}.cache"
        if files.cache:
            mounts += (Mount(CACHE_IN_CONTAINER, str(files.cache)),)

    partitionings = {share.gpu.uuid: share.partitioning for share in shares}
    record = Record(serial, partitionings, homes_of(share.gpu for share in shares))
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
    if sum(share.partitioning.limited for share in shares) > MAX_LIMITED_GPUS:
        raise AllocationError(
            f"libvgpu.so can limit {MAX_LIMITED_GPUS} GPUs in one container, not {len(shares)}; "
            f"ask for less of {resource}"
        )


def _limits(shares: Sequence[Share]) -> dict[str, str]:
    # The library mixes CUDA's numbering with NVML's, which follows the PCI address.
    envs = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    for position, share in enumerate(shares):
        memory_mib = share.slices * share.partitioning.slice_mib(share.gpu.memory_mib)
        of_slices = memory_mib, share.partitioning.core_percent(share.slices)
        memory_mib, percent = share.limits or of_slices
        envs[f"CUDA_DEVICE_MEMORY_LIMIT_{position}"] = f"{memory_mib}m"
        envs[f"CUDA_DEVICE_SM_LIMIT_{position}"] = str(percent)
    return envs


def _device_nodes(shares: Sequence[Share], files: HostFiles) -> tuple[DeviceNode, ...]:
    own = [name for share in shares for name in _nodes_of(share.gpu, files)]
    names = dict.fromkeys((*own, *files.control_nodes))
    return tuple(DeviceNode(f"/dev/{name}", f"{files.dev}/{name}") for name in names)


def _nodes_of(gpu: Gpu, files: HostFiles) -> Iterator[str]:
    if gpu.minor is not None:
        yield f"nvidia{gpu.minor}"
    if instance := gpu.instance:
        outer = f"gpu{gpu.minor}/gi{instance.gpu_instance}"
        for capability in (f"{outer}/access", f"{outer}/ci{instance.compute_instance}/access"):
            if capability in files.mig_minors:
                yield f"nvidia-caps/nvidia-cap{files.mig_minors[capability]}"
