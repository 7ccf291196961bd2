"""Turns a driver's device list into the `spec.devices` of its ResourceSlices. Pure."""

import hashlib
from collections.abc import Sequence
from typing import Any

from agent.cluster.kinds import Json
from agent.devices.lists import DeviceList, Health
from agent.devices.model import Attribute, Capacity, Claimable, Device, Version
from agent.quantity import format_bytes, parse_quantity

MAX_DEVICES = 128
MAX_STRING_BYTES = 64
MAX_NAME = 253

# The scheduler of 1.34 checks the n-th device of a request against the n-th device of the slice,
# and crashes if there is none. A claim has up to 32 devices, so that many must always have room.
PADDING = "padding"
PADDING_DEVICES = 32


def on_offer(device_list: DeviceList | None) -> list[Device]:
    return [
        state.device
        for state in (device_list.states if device_list else ())
        if state.health is Health.HEALTHY and state.device.claimable and state.device.ids
    ]


def entries(devices: Sequence[Device], *, sharing: bool) -> list[Json]:
    """Without `sharing`, a shareable device is offered whole."""
    return [
        {"name": device.claimable.names[device_id], **body}
        for device in devices
        if device.claimable and (body := _body(device.claimable, sharing))
        for device_id in device.ids
    ]


def split(devices: Sequence[Json], *, padded: bool) -> list[list[Json]]:
    shareable = next((each for each in devices if is_shareable(each)), None) if padded else None
    size = MAX_DEVICES - (PADDING_DEVICES if shareable else 0)
    return [
        [*(_padding(number, shareable) if shareable else ()), *devices[start : start + size]]
        for number, start in enumerate(range(0, len(devices), size))
    ]


def is_shareable(device: Json) -> bool:
    return bool(device.get("allowMultipleAllocations"))


def slice_name(node: str, driver: str, number: int) -> str:
    suffix = f"-{driver}-{number}"
    if len(node + suffix) > MAX_NAME:
        node = f"{node[:200].rstrip('.-')}-{hashlib.sha256(node.encode()).hexdigest()[:10]}"
    return node + suffix


def same_devices(ours: Sequence[Json], stored: Sequence[Json]) -> bool:
    """The server may spell a quantity in its own way."""
    return len(ours) == len(stored) and all(
        a == b or _comparable(a) == _comparable(b) for a, b in zip(ours, stored, strict=True)
    )


def _comparable(device: Json) -> Json:
    def parsed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: parsed(each) for key, each in value.items()}
        return parse_quantity(value) if isinstance(value, str) else value

    return {**device, "capacity": parsed(device.get("capacity", {}))}


def _body(claimable: Claimable, sharing: bool) -> Json:
    shared = sharing and claimable.shareable
    body: Json = {"attributes": {k: _attribute(v) for k, v in claimable.attributes.items()}}
    if claimable.capacity:
        body["capacity"] = {k: _capacity(v, shared) for k, v in claimable.capacity.items()}
    if shared:
        body["allowMultipleAllocations"] = True
    return body


def _attribute(value: Attribute) -> Json:
    if isinstance(value, Version):
        return {"version": value.semver}
    if isinstance(value, int):
        return {"int": value}
    return {"string": value.encode()[:MAX_STRING_BYTES].decode(errors="ignore")}


def _capacity(capacity: Capacity, shared: bool) -> Json:
    write = format_bytes if capacity.in_bytes else str
    written: Json = {"value": write(capacity.value)}
    if shared and capacity.default is not None:
        bounds = {"min": capacity.step or 0, "step": capacity.step, "max": capacity.most}
        written["requestPolicy"] = {
            "default": write(capacity.default),
            "validRange": {key: write(n) for key, n in bounds.items() if n is not None},
        }
    return written


def _padding(slice_number: int, like: Json) -> list[Json]:
    body = {
        "attributes": {"type": {"string": PADDING}},
        "capacity": {
            name: {"value": "1Ei" if name == "memory" else "1M"} for name in like["capacity"]
        },
        "allowMultipleAllocations": True,
    }
    return [{"name": f"{PADDING}-{slice_number}-{n}", **body} for n in range(PADDING_DEVICES)]
