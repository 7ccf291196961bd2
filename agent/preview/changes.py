"""Compares the running agent with a rehearsal of new settings. Pure."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from agent.config import Config
from agent.settings.flat import flatten
from agent.status.model import DeviceStatus, HolderStatus, ResourceStatus
from agent.status.terminal import Line, paint
from agent.status.text import name_holder


class _Shown(Struct, frozen=True, rename="camel"):
    """`config --diff -o json` prints these, so keys only get added."""


class SettingChange(_Shown, frozen=True):
    key: str
    old: Any
    new: Any


class DeviceChange(_Shown, frozen=True):
    name: str
    effect: str
    drains: bool
    holders: tuple[HolderStatus, ...]


class ResourceChange(_Shown, frozen=True):
    name: str
    allocatable_before: int
    allocatable_after: int
    devices: tuple[DeviceChange, ...]


class Preview(_Shown, frozen=True):
    settings: tuple[SettingChange, ...] = ()
    resources: tuple[ResourceChange, ...] = ()


def setting_changes(old: Config, new: Config) -> tuple[SettingChange, ...]:
    before, after = (dict(flatten(msgspec.to_builtins(c, enc_hook=str))) for c in (old, new))
    changes = (SettingChange(key, before.get(key), after.get(key)) for key in before | after)
    # An empty list and the keys of its first entry come and go together. The keys say more.
    return tuple(
        c for c in changes if c.old != c.new and {str(c.old), str(c.new)} != {"()", "None"}
    )


def resource_changes(
    old: Sequence[ResourceStatus], new: Sequence[ResourceStatus]
) -> tuple[ResourceChange, ...]:
    before, after = ({each.name: each for each in side} for side in (old, new))
    changes = (_compare(name, before.get(name), after.get(name)) for name in sorted(before | after))
    return tuple(c for c in changes if c.devices or c.allocatable_before != c.allocatable_after)


def _compare(name: str, old: ResourceStatus | None, new: ResourceStatus | None) -> ResourceChange:
    before, after = ({d.name: d for d in side.devices} if side else {} for side in (old, new))
    devices = []
    for device_name in before | after:
        was, becomes = before.get(device_name), after.get(device_name)
        if effect := _effect(was, becomes):
            drains = becomes is not None and becomes.health == "draining"
            holders = becomes.holders if becomes else ()
            devices.append(DeviceChange(device_name, effect, drains, holders))
    return ResourceChange(name, old.healthy if old else 0, new.healthy if new else 0, (*devices,))


def _effect(old: DeviceStatus | None, new: DeviceStatus | None) -> str:
    if new is None:
        return "is no longer offered"
    if old and (old.health, old.terms, old.reason) == (new.health, new.terms, new.reason):
        return ""
    verbs = {"healthy": f"is offered as {new.terms or 'it is'}", "draining": "drains"}
    return ": ".join(filter(None, [verbs.get(new.health, "is unhealthy"), new.reason]))


def render_preview(preview: Preview, *, colour: bool) -> str:
    return paint(list(_lines(preview)), colour=colour) if preview.settings else "unchanged"


def _lines(preview: Preview) -> Iterator[Line]:
    for change in preview.settings:
        yield [(change.key, "bold"), f": {json.dumps(change.old)} -> {json.dumps(change.new)}"]
    yield []
    for resource in preview.resources:
        counts = f"{resource.allocatable_before} -> {resource.allocatable_after}"
        yield [(resource.name, "bold"), f": allocatable {counts}"]
        for device in resource.devices:
            yield [f"  {device.name} ", (device.effect, "yellow" if device.drains else "")]
            for holder in device.holders:
                yield [f"    - {name_holder(holder)} keeps its {holder.count}"]
    if not preview.resources:
        yield ["No device list changes."]
