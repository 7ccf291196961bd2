"""What the PCI bus shows, which needs no driver."""

import contextlib
import re
from pathlib import Path

NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"


def nvidia_gpus(sysfs: Path) -> list[str]:
    """The addresses of NVIDIA's GPUs, but for those set aside for virtual machines."""
    found = []
    for device in sorted((sysfs / "bus/pci/devices").glob("*")):
        with contextlib.suppress(OSError):
            if (
                (device / "vendor").read_text().strip() == NVIDIA
                and (device / "class").read_text().startswith(DISPLAY_CLASS)
                and (device / "driver").resolve().name != "vfio-pci"
            ):
                found.append(device.name)
    return found


def pcie_root(sysfs: Path, address: str) -> str:
    """Name the root complex that a device hangs from, or return "" if sysfs does not say."""
    path = (sysfs / "bus/pci/devices" / address).resolve()
    return next((part for part in path.parts if re.fullmatch("pci[0-9a-f]+:[0-9a-f]+", part)), "")
