"""How the settings partition each GPU into slices, and what the slices are called. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.mig import ID_PREFIX, plain_profile
from agent.plugins.vgpu.settings import (
    DRIVER,
    MAX_CLAIMABLE_SPLIT,
    MIG_RESOURCE_PREFIX,
    Override,
    VgpuSettings,
)

HIDDEN = "hidden by plugins.vgpu.overrides"
AS_INSTANCES = "in MIG mode; its instances are served"
MIG_OFF = "a MIG instance, and plugins.vgpu.migStrategy is none"
INTENDED = (HIDDEN, AS_INSTANCES, MIG_OFF)
"""The reasons for leaving a GPU out that need no warning."""

_DASHED_ID = re.compile(r"(GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-[0-9]+")


class Partitioning(Struct, frozen=True, rename="camel"):
    """What a slice of one GPU is. It is recorded in each container's edits."""

    split: Annotated[int, Meta(ge=1)]
    memory_scaling: float = 1.0
    core_scaling: float = 1.0
    limited: bool = False
    remapped: bool = False
    shared: bool = False
    """Claims share the whole GPU, each with the memory and the cores that it asks for."""

    def slice_mib(self, gpu_mib: int) -> int:
        return _scale(gpu_mib, self.memory_scaling) // self.split

    def core_percent(self, slices: int) -> int:
        # The library reads 0 as "no limit".
        return max(1, min(100, _scale(slices * 100, self.core_scaling) // self.split))

    def terms(self, uuid: str) -> str:
        """Describe it as the partitioning of this GPU or instance."""
        return str(self).replace("GPU", "instance") if uuid.startswith(ID_PREFIX) else str(self)

    def __str__(self) -> str:
        words = "a whole GPU" if self.split == 1 else f"{self.split} slices"
        if self.limited:
            words = "shares of memory and cores" if self.shared else f"{words} with limits"
            if (self.memory_scaling, self.core_scaling) != (1, 1):
                words += f" (memory x{self.memory_scaling}, cores x{self.core_scaling})"
        return f"{words}, remapped" if self.remapped else words


def _scale(amount: int, factor: float) -> int:
    # In binary 100 x 0.29 is just under 29, which must not round down to 28.
    return int(round(amount * factor, 6))


class Partition(Struct, frozen=True):
    """One GPU, or one MIG instance, under the settings."""

    gpu: Gpu
    resource: str
    partitioning: Partitioning
    ids: tuple[str, ...]
    left_out: str = ""
    """Why there are no IDs."""


def partition_gpu(gpu: Gpu, settings: VgpuSettings) -> Partition:
    # Each key comes from the most specific override that sets it; of two alike, from the later.
    matching = [override for override in settings.overrides if matches(override, gpu)]
    matching.sort(key=lambda override: _specificity(override, gpu))

    def setting(key: str) -> Any:
        values = (getattr(source, key, None) for source in (*reversed(matching), settings))
        return next((value for value in values if value is not None), None)

    partitioning = Partitioning(
        setting("split_count"),
        setting("memory_scaling"),
        setting("core_scaling"),
        # The hardware limits an instance, and the library is not made for one.
        limited=settings.limit_library is not None and not gpu.instance,
        remapped=settings.legacy_preferred,
    )
    resource = setting("resource_name")
    if gpu.instance and settings.mig_strategy == "mixed":
        # A name for all of a GPU would put its different profiles under one resource.
        names = [o.resource_name for o in matching if o.resource_name and _specificity(o, gpu) > 2]
        resource = names[-1] if names else MIG_RESOURCE_PREFIX + plain_profile(gpu.instance.profile)
    left_out = HIDDEN if setting("hidden") else _by_mig(gpu, settings) or unfit(gpu, partitioning)
    if setting("front_end") == "dra":
        shared = partitioning.limited and partitioning.split == 1 and gpu.memory_mib > 0
        resource, partitioning = DRIVER.name, replace(partitioning, remapped=False, shared=shared)
        if partitioning.split > MAX_CLAIMABLE_SPLIT and not left_out:
            left_out = f"DRA serves up to {MAX_CLAIMABLE_SPLIT} slices of a GPU; lower splitCount"
    ids = () if left_out else slice_ids(gpu.uuid, partitioning.split)
    return Partition(gpu, str(resource), partitioning, ids, left_out)


def one_kind_each(partitions: Iterable[Partition]) -> list[Partition]:
    """Apply the MIG strategy `single`: a resource with instances has only the commonest profile."""
    partitions = list(partitions)
    profiles = Counter(
        (each.resource, each.gpu.instance.profile)
        for each in partitions
        if each.ids and each.gpu.instance and each.resource != DRIVER.name
    )
    chosen = dict(kind for kind, _ in reversed(profiles.most_common()))

    def judge(each: Partition) -> Partition:
        profile = each.gpu.instance.profile if each.gpu.instance else "a whole GPU"
        if not each.ids or chosen.get(each.resource, profile) == profile:
            return each
        why = (
            f"it is {profile}, and with migStrategy single {each.resource} means "
            f"{chosen[each.resource]}; use mixed, or give it a resourceName in an override"
        )
        return replace(each, ids=(), left_out=why)

    return list(map(judge, partitions))


def _by_mig(gpu: Gpu, settings: VgpuSettings) -> str:
    if settings.mig_strategy == "none":
        return MIG_OFF if gpu.instance else ""
    if gpu.mig and not gpu.instances:
        return "in MIG mode without instances; make some with mig-parted"
    return AS_INSTANCES if gpu.mig else ""


def unfit(gpu: Gpu, partitioning: Partitioning) -> str:
    """Say why the GPU cannot be partitioned like this, if it cannot."""
    if gpu.mig:
        return "in MIG mode; set plugins.vgpu.migStrategy, or run `nvidia-smi -mig 0`"
    if gpu.instance and gpu.instance.compute_slices < gpu.instance.gpu_slices:
        return (
            f"{gpu.instance.profile} is only a part of its GPU instance, whose memory it shares; "
            "make one compute instance that fills it"
        )
    if not gpu.memory_mib:
        needed = partitioning.limited and partitioning.split > 1
        return "it does not tell its memory, which limits need; serve it whole" if needed else ""
    if partitioning.slice_mib(gpu.memory_mib) == 0:
        return (
            f"a slice would have 0 MiB ({gpu.memory_mib} MiB x {partitioning.memory_scaling:g} / "
            f"{partitioning.split}); lower plugins.vgpu.splitCount or raise memoryScaling"
        )
    return ""


def matches(override: Override, gpu: Gpu) -> bool:
    """An override that selects a GPU selects its instances too."""
    instance = gpu.instance
    if override.uuid:
        uuids = (gpu.uuid, instance.parent) if instance else (gpu.uuid,)
        return override.uuid.lower() in map(str.lower, uuids)
    if override.mig_profile:
        wanted = plain_profile(override.mig_profile.lower())
        return instance is not None and fnmatchcase(plain_profile(instance.profile), wanted)
    if override.model:
        names = (gpu.model, product_label(gpu.model))
        return any(fnmatchcase(name.lower(), override.model.lower()) for name in names)
    return override.pci_address == gpu.pci_address


def _specificity(override: Override, gpu: Gpu) -> int:
    """Model, address, the GPU's UUID; and above 2, an instance's profile and its UUID."""
    if override.uuid:
        return 4 if gpu.instance and override.uuid.lower() == gpu.uuid.lower() else 2
    return 3 if override.mig_profile else int(bool(override.pci_address))


def idle_overrides(settings: VgpuSettings, gpus: Sequence[Gpu]) -> Iterator[str]:
    """Name each override that matches no GPU, with what it could have matched."""
    for position, override in enumerate(settings.overrides):
        if gpus and not any(matches(override, gpu) for gpu in gpus):
            key = "uuid" if override.uuid else "model" if override.model else "pci_address"
            wanted, found = getattr(override, key), {getattr(gpu, key) for gpu in gpus}
            if override.mig_profile:
                wanted = override.mig_profile
                found = {gpu.instance.profile for gpu in gpus if gpu.instance}
            yield (
                f"plugins.vgpu.overrides[{position}] matches no GPU: there is no {wanted!r} here "
                f"(found: {', '.join(sorted(found)) or 'none'}); correct or remove it"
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
