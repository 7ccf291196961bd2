"""The Node's GPU labels, under the names and in the forms of GPU Feature Discovery. Pure.

A label has one value, so the commonest kind of GPU under a resource stands for all of them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from agent.plugins.vgpu.hardware import Driver, Gpu
from agent.plugins.vgpu.mig import plain_profile
from agent.plugins.vgpu.partitioning import Partition, product_label
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.types import NAME_PATTERN

GPU = "nvidia.com/gpu"

# The first compute capability of each family.
FAMILIES = {
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (13, 0): "",
}

Pairs = Iterator[tuple[str, object]]


def node_labels(
    partitions: Iterable[Partition], settings: VgpuSettings | None = None, machine: str = ""
) -> dict[str, str]:
    """Describe the served GPUs. A fact that the driver does not tell has no label."""
    settings, partitions = settings or VgpuSettings(), list(partitions)
    served = [partition for partition in partitions if partition.ids]
    if not (served and settings.labels.enabled):
        return {}
    groups: dict[str, list[Partition]] = defaultdict(list)
    for partition in served:
        groups[partition.resource].append(partition)
    # Selectors name nvidia.com/gpu.product whatever resource the pod asks for.
    cards = {each.gpu.instance.parent if each.gpu.instance else each.gpu.uuid for each in served}
    groups.setdefault(GPU, [each for each in partitions if each.gpu.uuid in cards])

    labels: dict[str, object] = {
        f"{GPU}.present": "true",
        f"{GPU}.machine": product_label(machine),
        "nvidia.com/mig.capable": str(any(each.gpu.mig_capable for each in partitions)).lower(),
        "nvidia.com/mig.strategy": settings.mig_strategy,
        "nvidia.com/mps.capable": "false",
    }
    labels |= {f"nvidia.com/cuda.{key}": value for key, value in _versions(served[0].gpu.driver)}
    for resource, group in groups.items():
        pairs = _resource_labels(group, shared_suffix=settings.labels.shared_suffix)
        labels |= {f"{resource}.{key}": value for key, value in pairs}
    return {
        key: str(value)
        for key, value in labels.items()
        if all(re.fullmatch(NAME_PATTERN, str(text)) for text in (key.partition("/")[2], value))
    }


def product_of(gpu: Gpu) -> str:
    if gpu.instance and gpu.model:
        return f"{gpu.model} MIG {plain_profile(gpu.instance.profile)}"
    return gpu.model


def _resource_labels(group: Sequence[Partition], *, shared_suffix: bool) -> Pairs:
    def kind(each: Partition) -> tuple[str, int, int]:
        return product_of(each.gpu), each.gpu.memory_mib, each.partitioning.split

    commonest, _ = Counter(map(kind, group)).most_common(1)[0]
    product, memory_mib, split = commonest
    gpu = next(each.gpu for each in group if kind(each) == commonest)
    shared = product and shared_suffix and split > 1
    yield "product", product_label(f"{product} SHARED" if shared else product)
    yield "memory", memory_mib or ""
    yield "count", sum(product_of(each.gpu) == product for each in group)
    yield "replicas", split
    yield "sharing-strategy", "time-slicing" if split > 1 else "none"
    if capability := gpu.compute_capability:
        yield "compute.major", capability[0]
        yield "compute.minor", capability[1]
        yield "family", FAMILIES.get(max(filter(capability.__ge__, FAMILIES), default=(0, 0)), "")
    if instance := gpu.instance:
        yield "multiprocessors", instance.multiprocessors
        yield "slices.gi", instance.gpu_slices
        yield "slices.ci", instance.compute_slices
        yield from ((f"engines.{name}", count) for name, count in instance.engines.items())


def _versions(driver: Driver) -> Pairs:
    """Each comes under its present name, and under the older one that selectors still use."""
    parts = driver.version.split(".")
    yield "driver-version.full", driver.version
    yield from zip(("driver.major", "driver.minor", "driver.rev"), parts, strict=False)
    for name, part in zip(("major", "minor", "revision"), parts, strict=False):
        yield f"driver-version.{name}", part
    if driver.cuda:
        yield "runtime-version.full", ".".join(map(str, driver.cuda))
        for name, number in zip(("major", "minor"), driver.cuda, strict=True):
            yield f"runtime.{name}", number
            yield f"runtime-version.{name}", number
