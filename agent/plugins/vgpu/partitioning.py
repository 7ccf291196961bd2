"""How the settings partition each GPU into slices, and what the slices are called. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

from msgspec import Meta, Struct

from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.settings import Override, VgpuSettings

HIDDEN = "hidden by plugins.vgpu.overrides"

_DASHED_ID = re.compile(r"(GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-[0-9]+")


class Partitioning(Struct, frozen=True, rename="camel"):
    """What a slice of one GPU is. It is recorded in each container's edits."""

    split: Annotated[int, Meta(ge=1)]
    memory_scaling: float = 1.0
    core_scaling: float = 1.0
    limited: bool = False
    remapped: bool = False

    def slice_mib(self, gpu_mib: int) -> int:
        return _scale(gpu_mib, self.memory_scaling) // self.split

    def core_percent(self, slices: int) -> int:
        # The library reads 0 as "no limit".
        return max(1, min(100, _scale(slices * 100, self.core_scaling) // self.split))

    def __str__(self) -> str:
        words = "a whole GPU" if self.split == 1 else f"{self.split} slices"
        if self.limited:
            words += " with limits"
            if (self.memory_scaling, self.core_scaling) != (1, 1):
                words += f" (memory x{self.memory_scaling}, cores x{self.core_scaling})"
        return f"{words}, remapped" if self.remapped else words


def _scale(amount: int, factor: float) -> int:
    # In binary 100 x 0.29 is just under 29, which must not round down to 28.
    return int(round(amount * factor, 6))


class Partition(Struct, frozen=True):
    """One GPU under the settings."""

    gpu: Gpu
    resource: str
    partitioning: Partitioning
    ids: tuple[str, ...]
    left_out: str = ""
    """Why there are no IDs."""


def partition_gpu(gpu: Gpu, settings: VgpuSettings) -> Partition:
    # Each key comes from the most specific override that sets it; of two alike, from the later.
    matching = [override for override in settings.overrides if matches(override, gpu)]
    matching.sort(key=lambda override: (bool(override.uuid), bool(override.pci_address)))

    def setting(key: str) -> Any:
        values = (getattr(source, key, None) for source in (*reversed(matching), settings))
        return next((value for value in values if value is not None), None)

    partitioning = Partitioning(
        setting("split_count"),
        setting("memory_scaling"),
        setting("core_scaling"),
        limited=settings.limit_library is not None,
        remapped=settings.legacy_preferred,
    )
    left_out = HIDDEN if setting("hidden") else unfit(gpu, partitioning)
    ids = () if left_out else slice_ids(gpu.uuid, partitioning.split)
    return Partition(gpu, str(setting("resource_name")), partitioning, ids, left_out)


def unfit(gpu: Gpu, partitioning: Partitioning) -> str:
    """Say why the GPU cannot be partitioned like this, if it cannot."""
    if gpu.mig:
        return "in MIG mode, which is not served; `nvidia-smi -mig 0` switches it off"
    if partitioning.slice_mib(gpu.memory_mib) == 0:
        return (
            f"a slice would have 0 MiB ({gpu.memory_mib} MiB x {partitioning.memory_scaling:g} / "
            f"{partitioning.split}); lower plugins.vgpu.splitCount or raise memoryScaling"
        )
    return ""


def matches(override: Override, gpu: Gpu) -> bool:
    if override.uuid:
        return override.uuid.lower() == gpu.uuid.lower()
    if override.model:
        names = (gpu.model, product_label(gpu.model))
        return any(fnmatchcase(name.lower(), override.model.lower()) for name in names)
    return override.pci_address == gpu.pci_address


def idle_overrides(settings: VgpuSettings, gpus: Sequence[Gpu]) -> Iterator[str]:
    """Name each override that matches no GPU, with what it could have matched."""
    for position, override in enumerate(settings.overrides):
        if gpus and not any(matches(override, gpu) for gpu in gpus):
            key = "uuid" if override.uuid else "model" if override.model else "pci_address"
            found = ", ".join(sorted({getattr(gpu, key) for gpu in gpus}))
            yield (
                f"plugins.vgpu.overrides[{position}] matches no GPU: there is no "
                f"{getattr(override, key)!r} here (found: {found}); correct or remove it"
            )


def slice_ids(uuid: str, split: int) -> tuple[str, ...]:
    return (uuid,) if split == 1 else tuple(f"{uuid}::{number}" for number in range(split))


def gpu_named_by(device_id: str) -> str:
    """Read `<UUID>` and `<UUID>::<n>`, and the `<UUID>-<n>` of HAMi and 4paradigm's plugin."""
    uuid, _, number = device_id.partition("::")
    if number.isdecimal():
        return uuid
    dashed = _DASHED_ID.fullmatch(device_id)
    return dashed[1] if dashed else device_id


def slice_number(device_id: str) -> int:
    number = device_id.partition("::")[2]
    return int(number) if number.isdecimal() else 0


def product_label(model: str) -> str:
    words = re.sub(r"[^A-Za-z0-9._ -]", "", model).split()
    return "-".join(words)[:63].strip("-_.")


def node_labels(partitions: Iterable[Partition]) -> dict[str, str]:
    """Describe the served GPUs. A label has one value, so the commonest kind stands for all."""
    served = [partition for partition in partitions if partition.ids]
    if not served:
        return {}
    kinds = Counter(
        (partition.gpu.model, partition.gpu.memory_mib, partition.partitioning.split)
        for partition in served
    )
    (model, memory_mib, split), _ = kinds.most_common(1)[0]
    return {
        "nvidia.com/gpu.product": product_label(model),
        "nvidia.com/gpu.memory": str(memory_mib),
        "nvidia.com/gpu.count": str(sum(partition.gpu.model == model for partition in served)),
        "nvidia.com/gpu.replicas": str(split),
    }
