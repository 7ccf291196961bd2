"""Finds where each of our volumes is mounted, and how full it is."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.devices.volumes import VolumeState
from agent.host.mounts import read_mounts
from agent.plugins.lvm.groups import Scan, Volume
from agent.plugins.lvm.volumes import commands, filesystems, rules

Survey = Callable[[Scan, Mapping[str, str]], tuple[VolumeState, ...]]


def survey(scan: Scan, pool_names: Mapping[str, str]) -> tuple[VolumeState, ...]:
    """`pool_names` are by volume group. This blocks, and changes nothing."""
    targets = _targets_by_device()
    states = {}  # by handle, so that two groups with one name cannot show a volume twice
    for handle, volume in rules.ours(scan):
        mounted, usage = [], None
        with contextlib.suppress(OSError):  # it is not active, or is being unmounted
            mounted = targets[commands.device_of(handle).stat().st_rdev]
            usage = filesystems.usage(mounted[0]) if mounted and mounted[0].is_dir() else None
        states[handle] = VolumeState(
            handle=str(handle),
            pool=pool_names[handle.group],
            size=volume.size,
            state=_state(volume, bool(mounted)),
            claim=rules.claim_of(volume),
            scratch_of=next(iter(volume.owners), "") if rules.SCRATCH in volume.tags else "",
            targets=tuple(mounted),
            usage=usage,
        )
    return tuple(states[handle] for handle in sorted(states))


def _targets_by_device() -> defaultdict[int, list[Path]]:
    targets = defaultdict(list)
    for target, mounted in read_mounts().items():
        if "volumeDevices" in target.parts:  # where kubelet has device nodes bound
            with contextlib.suppress(OSError):
                targets[filesystems.device_at(target)].append(target)
        else:  # left untouched, as it may be a network file system that hangs
            targets[mounted.device].append(target)
    return targets


def _state(volume: Volume, mounted: bool) -> str:
    if rules.DOOMED in volume.tags:
        return "being removed"
    if rules.BLANK in volume.tags:
        return "new"
    return "in use" if mounted else "idle"
