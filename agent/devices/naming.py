"""Finds the devices that an operator means by a word. Pure."""

import contextlib
from fnmatch import fnmatchcase

from agent.devices.model import Device, Inventory
from agent.settings.types import PciAddress


def devices_named(word: str, inventory: Inventory) -> list[Device]:
    """An exact name comes first. Else any spelling will do, or a pattern such as `*A100*`."""
    if exact := [device for device in inventory.devices if word in device.names]:
        return exact
    with contextlib.suppress(ValueError):
        word = PciAddress.parse(word)
    return [device for device in inventory.devices if _is_meant(word.lower(), device)]


def _is_meant(word: str, device: Device) -> bool:
    return word in map(str.lower, (*device.names, device.resource)) or any(
        fnmatchcase(nickname.lower(), word) and (word == nickname or not nickname.isdigit())
        for nickname in device.nicknames
    )
