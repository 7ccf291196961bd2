"""Reads a stored answer, ours or another plugin's, for the GPUs that it really gave. Pure.

The IDs alone do not tell: HAMi, and the remapping of legacy mode, may give any GPU for any ID.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import cycle

import msgspec

from agent.core.devices import Answer, Holding, Stake, mark
from agent.plugins.vgpu.answers import (
    PLUGIN,
    REQUEST_KEY,
    USING_KEY,
    VISIBLE_DEVICES,
    VOLUME_MOUNTS_ROOT,
    Record,
)
from agent.plugins.vgpu.slicing import Terms, gpu_named_by


def stakes_of(holding: Holding) -> list[Stake]:
    record = record_of(holding)
    stakes = []
    for uuid, ids in _ids_by_gpu(holding).items():
        terms = record.gpus.get(uuid) if record else Terms(1) if ids == [uuid] else None
        # Slices under other names lie beside the ones on offer, so they count as another cut.
        known = terms and (terms.remapped or all(_is_slice(i, uuid, terms) for i in ids))
        stakes.append(Stake(device=uuid, ids=tuple(ids), terms=str(terms) if known else ""))
    return stakes


def record_of(holding: Holding) -> Record | None:
    """Return what we noted in the answer, or None if it is another plugin's."""
    try:
        text = holding.answer.annotations[mark(PLUGIN, holding.resource)]
        return msgspec.json.decode(text, type=Record)
    except (KeyError, msgspec.DecodeError):
        return None


def held_without_limits(holdings: Iterable[Holding]) -> set[str]:
    """Name the GPUs that have holders, none of whom needs our limit library."""
    limited: set[str] = set()
    held: set[str] = set()
    for holding in holdings:
        held.update(_ids_by_gpu(holding))
        if record := record_of(holding):
            limited.update(uuid for uuid, terms in record.gpus.items() if terms.limited)
    return held - limited


def remappings(answer: Answer) -> list[tuple[str, str]]:
    """Pair each slice in use with the ID that kubelet knows it by, or with "" if none is named."""
    tickets = answer.annotations.get(REQUEST_KEY, "").split(",")
    slices = answer.annotations.get(USING_KEY, "").split(",")
    tickets += [""] * (len(slices) - len(tickets))
    return [(ticket, used) for ticket, used in zip(tickets, slices, strict=False) if used]


def _is_slice(device_id: str, uuid: str, terms: Terms) -> bool:
    if terms.split == 1:
        return device_id == uuid
    number = device_id.removeprefix(f"{uuid}::")
    return number.isdecimal() and int(number) < terms.split


def _ids_by_gpu(holding: Holding) -> dict[str, list[str]]:
    pairs = remappings(holding.answer)
    used = dict(pairs)
    named = {i: gpu_named_by(used.get(i, i)) for i in sorted(holding.ids)}
    real = {gpu_named_by(name) for _, name in pairs} or _gpus_passed_in(holding.answer)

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


def _gpus_passed_in(answer: Answer) -> set[str]:
    cdi_names = list(answer.cdi_devices)
    for key, value in answer.annotations.items():
        if key.startswith("cdi.k8s.io/"):
            cdi_names += value.split(",")
    names = [
        *answer.envs.get(VISIBLE_DEVICES, "").split(","),
        *(mount.container_path.removeprefix(f"{VOLUME_MOUNTS_ROOT}/") for mount in answer.mounts),
        *(name.partition("=")[2] for name in cdi_names),
    ]
    return {name for name in names if name.startswith("GPU-")}
