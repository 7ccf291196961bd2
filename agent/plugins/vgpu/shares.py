"""Reads which GPUs a container really got from its stored edits, ours or another plugin's.

The IDs alone do not tell: HAMi, and the remapping of legacy mode, may give any GPU for any ID.
Everything here is pure.
"""

from collections import defaultdict
from itertools import cycle

import msgspec

from agent.devices.model import Allocation, ContainerEdits, DeviceShare, mark
from agent.plugins.vgpu.edits import (
    LIBRARY_IN_CONTAINER,
    PLUGIN,
    REQUEST_KEY,
    USING_KEY,
    VISIBLE_DEVICES,
    VOLUME_MOUNTS_ROOT,
    Record,
)
from agent.plugins.vgpu.mig import ID_PREFIX
from agent.plugins.vgpu.partitioning import Partitioning, gpu_named_by


def shares_of(allocation: Allocation) -> list[DeviceShare]:
    record = record_of(allocation)
    shares = []
    for uuid, ids in _ids_by_gpu(allocation).items():
        partitioning = (
            record.gpus.get(uuid) if record else Partitioning(1) if ids == [uuid] else None
        )
        # Slices under other names do not replace ours, so they count as another partitioning.
        known = partitioning and (
            partitioning.remapped or all(_is_slice(i, uuid, partitioning) for i in ids)
        )
        terms = partitioning.terms(uuid) if partitioning and known else ""
        shares.append(DeviceShare(device=uuid, ids=tuple(ids), terms=terms))
    return shares


def record_of(allocation: Allocation) -> Record | None:
    """Return what we noted in the container edits, or None if they are another plugin's."""
    try:
        text = allocation.answer.annotations[mark(PLUGIN, allocation.resource)]
        return msgspec.json.decode(text, type=Record)
    except (KeyError, msgspec.DecodeError):
        return None


def library_of(allocation: Allocation) -> str | None:
    """Return the host path of the limit library that the container mounts, if it does."""
    mounts = allocation.answer.mounts
    return next((m.host_path for m in mounts if m.container_path == LIBRARY_IN_CONTAINER), None)


def remappings(edits: ContainerEdits) -> list[tuple[str, str]]:
    """Pair each slice in use with the ID that kubelet knows it by, or with "" if none is named."""
    virtual_ids = edits.annotations.get(REQUEST_KEY, "").split(",")
    slices = edits.annotations.get(USING_KEY, "").split(",")
    virtual_ids += [""] * (len(slices) - len(virtual_ids))
    return [
        (virtual_id, used) for virtual_id, used in zip(virtual_ids, slices, strict=False) if used
    ]


def _is_slice(device_id: str, uuid: str, partitioning: Partitioning) -> bool:
    if partitioning.split == 1:
        return device_id == uuid
    number = device_id.removeprefix(f"{uuid}::")
    return number.isdecimal() and int(number) < partitioning.split


def _ids_by_gpu(allocation: Allocation) -> dict[str, list[str]]:
    pairs = remappings(allocation.answer)
    used = dict(pairs)
    named = {i: gpu_named_by(used.get(i, i)) for i in sorted(allocation.ids)}
    real = {gpu_named_by(name) for _, name in pairs} or _gpus_passed_in(allocation.answer)

    found: dict[str, list[str]] = defaultdict(list)
    for device_id, uuid in named.items():
        if uuid in real or not real:
            found[uuid].append(device_id)
    # Every ID needs a GPU, and every GPU an ID. Which goes with which is not recorded.
    unmatched = sorted(real - found.keys())
    strays = [device_id for device_id, uuid in named.items() if uuid not in found]
    for device_id, uuid in zip(strays, cycle(unmatched or sorted(real))):
        found[uuid].append(device_id)
    for uuid in real - found.keys():
        found[uuid] = list(named)[:1]
    return found


def _gpus_passed_in(edits: ContainerEdits) -> set[str]:
    cdi_names = list(edits.cdi_devices)
    for key, value in edits.annotations.items():
        if key.startswith("cdi.k8s.io/"):
            cdi_names += value.split(",")
    names = [
        *edits.envs.get(VISIBLE_DEVICES, "").split(","),
        *(mount.container_path.removeprefix(f"{VOLUME_MOUNTS_ROOT}/") for mount in edits.mounts),
        *(name.partition("=")[2] for name in cdi_names),
    ]
    return {name for name in names if name.startswith(("GPU-", ID_PREFIX))}
