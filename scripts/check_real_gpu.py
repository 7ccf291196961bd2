#!/usr/bin/env python3
"""Compares the vGPU plugin's view of this machine's GPUs with nvidia-smi's.

    .venv/bin/python scripts/check_real_gpu.py

Runs discovery, the metrics, a placement and an Allocate against the real driver, and then lets
the driver go and opens it again. It needs no root and no kubelet, and writes only to a temporary
directory. Exits 0 if everything agrees, and 1 otherwise.
"""

import asyncio
import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from agent.aio.topic import Topic
from agent.devices.model import Device, Inventory
from agent.devices.topics import Bus, Cordons
from agent.plugins.vgpu.hardware import MIB
from agent.plugins.vgpu.plugin import VgpuPlugin
from agent.plugins.vgpu.settings import PciAddress, VgpuSettings
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics

SPLIT = 4
PATIENCE_SECONDS = 60
# Our gauge, its units in one of nvidia-smi's, and how far two readings may differ. They are taken a
# moment apart.
GAUGES = {
    "memory.total": ("gpu_memory_total_bytes", MIB, 1),
    "memory.used": ("gpu_memory_used_bytes", MIB, 128),
    "utilization.gpu": ("gpu_utilization_ratio", 0.01, 25),
    "temperature.gpu": ("gpu_temperature_celsius", 1, 5),
    "power.draw": ("gpu_power_watts", 1, 50),
}
FIELDS = ["uuid", "name", "pci.bus_id", "mig.mode.current", *GAUGES]

Row = dict[str, str]


def ask_nvidia_smi() -> list[Row]:
    command = ["nvidia-smi", f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"cannot run nvidia-smi ({error}); run this on a machine with NVIDIA's driver")
    if done.returncode or not done.stdout.strip():
        sys.exit(f"nvidia-smi lists no GPU: {(done.stdout + done.stderr).strip()}")
    return list(csv.DictReader(done.stdout.splitlines(), FIELDS, skipinitialspace=True))


class Check:
    def __init__(self, scratch: Path) -> None:
        # Nothing is preloaded here, so any shared object can stand for libvgpu.so.
        library = Path(shutil.copy(sys.executable, scratch / "libvgpu.so"))
        paths = Paths(
            sysfs=Path("/sys"),
            dev=Path("/dev"),
            proc=Path("/proc"),
            **dict.fromkeys(("cdi_dir", "state_dir", "runtime_dir", "device_plugin_dir"), scratch),
        )
        self.settings = VgpuSettings(split_count=SPLIT, limit_library=library)
        self.bus, self.metrics = Bus(), Metrics()
        self.plugin = VgpuPlugin(self.settings, paths, self.bus, self.metrics)
        self.inventories = Topic(Inventory(pending=True))
        self.failures = 0

    def compare(self, what: str, ours: object, theirs: object, agree: bool | None = None) -> None:
        agree = ours == theirs if agree is None else agree
        self.failures += not agree
        print(
            f"{'ok  ' if agree else 'FAIL'} {what}: {ours}" + ("" if agree else f", not {theirs}")
        )

    async def until(self, condition: Callable[[Inventory], object]) -> Inventory:
        """Return the first inventory that meets the condition, or the last one in time."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for inventory in self.inventories:
                    if condition(inventory):
                        break
        except TimeoutError:
            print(f"     still waiting after {PATIENCE_SECONDS} s")
        return self.inventories.value

    async def run(self, rows: list[Row]) -> None:
        async with asyncio.TaskGroup() as group:
            running = group.create_task(self.plugin.run(self.inventories.publish))
            for device, row in await self.check_discovery("discovery", rows):
                self.check_gpu(device, row)
                if device.ids and device.healthy:
                    await self.check_allocate(device, row)

            self.bus.cordons.publish(Cordons(frozenset({"vgpu"})))
            notes = (await self.until(lambda found: "shut down" in str(found.notes))).notes
            self.compare("cordon", notes, "NVML shut down", "shut down" in str(notes))
            self.bus.cordons.publish(Cordons())
            await self.check_discovery("discovery after uncordon", rows)
            running.cancel()

    async def check_discovery(self, what: str, rows: list[Row]) -> list[tuple[Device, Row]]:
        inventory = await self.until(
            lambda found: sum(not device.withheld for device in found.devices) >= len(rows)
        )
        for note in inventory.notes:
            print(f"note {note}")
        theirs = {row["uuid"]: row for row in rows}
        ours = [each.name for each in inventory.devices if each.healthy and not each.withheld]
        self.compare(what, sorted(ours), sorted(theirs))
        return [(each, theirs[each.name]) for each in inventory.devices if each.name in theirs]

    def check_gpu(self, device: Device, row: Row) -> None:
        uuid = device.name
        self.compare(f"{uuid} health", "healthy" if device.healthy else device.reason, "healthy")
        self.compare(f"{uuid} model", device.description.rsplit(", ", 2)[0], row["name"])
        self.compare(f"{uuid} address", device.aliases[0], PciAddress.parse(row["pci.bus_id"]))
        slices = 0 if row["mig.mode.current"] == "Enabled" else SPLIT
        self.compare(f"{uuid} slices", len(device.ids), slices)
        for field, (gauge, unit, leeway) in GAUGES.items():
            if row[field].startswith("["):  # [N/A] or [Not Supported]
                continue
            value = self.metrics.registry.get_sample_value(f"device_agent_{gauge}", {"gpu": uuid})
            ours = None if value is None else round(value / unit, 2)
            close = ours is not None and abs(ours - float(row[field])) <= leeway
            self.compare(f"{uuid} {field}", ours, row[field], close)

    async def check_allocate(self, device: Device, row: Row) -> None:
        ids = self.plugin.prefer(device.resource, device.ids, (), 2)
        envs = (await self.plugin.allocate(device.resource, ids)).envs
        self.compare(f"{device.name} visible", envs["NVIDIA_VISIBLE_DEVICES"], row["uuid"])
        ours, half = envs["CUDA_DEVICE_MEMORY_LIMIT_0"], int(row["memory.total"]) // 2
        self.compare(f"{device.name} two slices", ours, half, abs(int(ours[:-1]) - half) <= 2)


def main() -> int:
    rows = ask_nvidia_smi()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(Path(scratch))
        asyncio.run(check.run(rows))
    print(f"{check.failures} checks failed" if check.failures else "everything agrees")
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())
