"""What the PCI bus shows, which needs no driver."""

import contextlib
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
