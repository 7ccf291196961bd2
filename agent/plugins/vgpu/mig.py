"""MIG instances: their names, and what has become of those that pods hold. Pure.

Once it is found, an instance is a `Gpu` of its own, with its parent's address and NUMA node. So
it is split, placed, allocated and measured by the same code as a whole GPU.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from agent.plugins.vgpu.hardware import Gpu, GpuEvent, Instance

ID_PREFIX = "MIG-"

# What a profile has besides its size, by NVML's index of the profile.
PROFILE_SUFFIXES = {
    **dict.fromkeys((7, 8), "+me"),
    **dict.fromkeys((10, 11, 12, 17), "+gfx"),
    **dict.fromkeys((13, 14), "-me"),
    **dict.fromkeys((15, 16), "+me.all"),
}


class Home(Struct, frozen=True):
    """Where an instance lies. It is recorded in container edits, since a reboot ends instances."""

    parent: str
    placement: tuple[int, int] | None = None


def profile_name(
    *, gpu_slices: int, compute_slices: int, memory_mib: int, parent_mib: int, suffix: str = ""
) -> str:
    """Name the profile as NVIDIA's plugin does. The driver's own name can be 1 GB lower."""
    gigabytes = memory_mib / 1024
    if parent_mib:
        gigabytes = math.ceil(8 * memory_mib / parent_mib) / 8 * math.ceil(parent_mib / 1024)
    part = f"{compute_slices}c." if compute_slices < gpu_slices else ""
    return f"{part}{gpu_slices}g.{math.floor(gigabytes + 0.5)}gb{suffix}"


def plain_profile(profile: str) -> str:
    """The profile as resource names and labels spell it."""
    return profile.replace("+", ".")


def with_instances(gpus: Iterable[Gpu]) -> Iterator[Gpu]:
    for gpu in gpus:
        yield gpu
        for each in gpu.instances:
            yield replace(
                gpu,
                uuid=each.uuid,
                memory_mib=each.memory_mib,
                mig=False,
                instances=(),
                instance=each,
            )


def homes_of(gpus: Iterable[Gpu]) -> dict[str, Home]:
    instances = (gpu.instance for gpu in gpus if gpu.instance)
    return {each.uuid: Home(each.parent, each.placement) for each in instances}


def struck_by(event: GpuEvent, gpu: Gpu) -> list[str]:
    """Name the instances that an event is about. With none, it is about the whole GPU."""
    if event.gpu_instance is None and event.compute_instance is None:
        return []
    return [
        each.uuid
        for each in gpu.instances
        if event.gpu_instance in (None, each.gpu_instance)
        and event.compute_instance in (None, each.compute_instance)
    ]


def successor(home: Home, gpus: Mapping[str, Gpu]) -> Instance | None:
    """Find the instance that has taken a missing one's place, which proves it gone for good."""
    if home.parent not in gpus or home.placement is None:
        return None
    start, size = home.placement
    for each in gpus[home.parent].instances:
        if each.placement and each.placement[0] < start + size and start < sum(each.placement):
            return each
    return None


def obstacles(
    gpus: Mapping[str, Gpu], held: Collection[str], homes: Mapping[str, Home]
) -> dict[str, str]:
    """Keep a GPU from being sold whole and as instances at once. Return the reasons, by UUID."""
    found = {}
    missing = sorted(uuid for uuid in held if uuid.startswith(ID_PREFIX) and uuid not in gpus)
    for uuid, gpu in gpus.items():
        # Another plugin's container edits do not say which GPU an instance was on.
        own = [i for i in missing if i not in homes or homes[i].parent == uuid]
        if gpu.instance and gpu.instance.parent in held:
            found[uuid] = f"a pod still holds {gpu.instance.parent} from before its MIG mode"
        elif own and gpu.mig_capable and not (gpu.mig or gpu.instance):
            found[uuid] = (
                f"not in MIG mode, though a pod holds the instance {own[0]}; "
                "apply the layout again with mig-parted, or delete that pod"
            )
    return found
