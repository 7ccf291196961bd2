"""Describes a GPU for a ResourceSlice, under the names that NVIDIA's and HAMi's drivers use. Pure.

A selector that names a missing attribute is a scheduling error, and not a mismatch. So a fact that
the driver does not tell is published too: as an empty string, as version 0.0.0, or as -1.
"""

import re

from msgspec.structs import replace

from agent.devices.model import Attribute, Capacity, Claimable, Device, Version
from agent.plugins.vgpu.hardware import MIB, Gpu
from agent.plugins.vgpu.partitioning import Partition, slice_number

HAMI = "hami-core-gpu.project-hami.io"
STANDARD = "resource.kubernetes.io"
MEMORY, CORES = "memory", "cores"

_ENGINES = {
    "copy": "copyEngines",
    "decoder": "decoders",
    "encoder": "encoders",
    "jpeg": "jpegEngines",
    "ofa": "ofaEngines",
}
_NAME = re.compile(r"(gpu|mig)(-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-([0-9]{1,5}))?")


def name_of(device_id: str) -> str:
    return device_id.lower().replace("::", "-")


def id_of(name: str) -> str | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    uuid = found[1].upper() + found[2]
    return f"{uuid}::{found[3]}" if found[3] else uuid


def as_claimable(device: Device, partition: Partition) -> Device:
    claimable = Claimable(
        names={i: name_of(i) for i in sorted(partition.ids, key=slice_number)},
        attributes=_attributes(partition),
        capacity=_capacity(partition),
        shareable=partition.partitioning.shared,
    )
    return replace(device, claimable=claimable)


def _attributes(partition: Partition) -> dict[str, Attribute]:
    gpu, instance = partition.gpu, partition.gpu.instance
    kind = "mig" if instance else "slice" if partition.partitioning.split > 1 else "gpu"
    attributes: dict[str, Attribute] = {
        "type": kind,
        "uuid": gpu.uuid,
        "productName": gpu.model,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "cudaComputeCapability": _version(gpu.compute_capability or ()),
        "driverVersion": _version(tuple(map(int, re.findall("[0-9]+", gpu.driver.version)))),
        "cudaDriverVersion": _version(gpu.driver.cuda or ()),
        f"{STANDARD}/pciBusID": gpu.pci_address,
        f"{STANDARD}/numaNode": -1 if gpu.numa_node is None else gpu.numa_node,
        f"{HAMI}/type": "hami-gpu" if kind == "gpu" else kind,
        f"{HAMI}/uuid": gpu.uuid,
        f"{HAMI}/productName": gpu.model,
    }
    if gpu.pcie_root:  # it is matched against other drivers' devices, so it is never made up
        attributes[f"{STANDARD}/pcieRoot"] = gpu.pcie_root
    if instance:
        attributes |= {"parentUUID": instance.parent, "profile": instance.profile}
    elif kind == "slice":
        attributes["parentUUID"] = gpu.uuid
    return attributes


def _version(parts: tuple[int, ...]) -> Version:
    return Version(".".join(map(str, (*parts, 0, 0, 0)[:3])))


def _capacity(partition: Partition) -> dict[str, Capacity]:
    gpu, partitioning = partition.gpu, partition.partitioning
    memory = partitioning.slice_mib(gpu.memory_mib) * MIB
    if gpu.instance:
        return {MEMORY: Capacity(memory, in_bytes=True), **_engines(gpu)}
    if not partitioning.shared:
        cores = partitioning.core_percent(1)
        return {MEMORY: Capacity(memory, in_bytes=True), CORES: Capacity(cores)}
    cores = max(1, round(100 * partitioning.core_scaling))
    return {
        MEMORY: Capacity(memory, in_bytes=True, default=memory, step=MIB),
        CORES: Capacity(cores, default=0, most=min(100, cores)),
    }


def _engines(gpu: Gpu) -> dict[str, Capacity]:
    assert gpu.instance
    engines = {name: Capacity(gpu.instance.engines.get(kind, 0)) for kind, name in _ENGINES.items()}
    return {"multiprocessors": Capacity(gpu.instance.multiprocessors), **engines}
