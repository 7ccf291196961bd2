"""Plain values for the tests of the pure modules."""

from agent.devices.model import Allocation, ContainerEdits
from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.partitioning import partition_gpu
from agent.plugins.vgpu.settings import VgpuSettings
from tests.support.nvml import gpu_uuid

GPU = "nvidia.com/gpu"
A, B, C, D = map(gpu_uuid, range(4))


def gpu(index, **facts):
    address = f"0000:{0x1A + index:02x}:00.0"
    usual = {"model": "Tesla T4", "pci_address": address, "memory_mib": 16384, "minor": index}
    return Gpu(uuid=gpu_uuid(index), **usual | facts)


def partition(index, split, **facts):
    return partition_gpu(gpu(index, **facts), VgpuSettings(split_count=split))


def allocation(ids, edits=None, *, pod="pod", container="main", resource=GPU):
    return Allocation(
        pod_uid=f"uid-{pod}",
        container=container,
        resource=resource,
        ids=tuple(ids),
        answer=edits or ContainerEdits(),
        namespace="default",
        pod=pod,
    )
