"""How soon the LVM plugin publishes a change, and what it costs. Needs root and lvm2."""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from unittest import mock

from agent.aio.topic import Topic
from agent.config import Config
from agent.devices.model import Inventory
from agent.devices.topics import Bus
from agent.plugins.lvm.plugin import LvmPlugin
from agent.plugins.lvm.scanner import POLL_SECONDS
from agent.plugins.lvm.settings import LvmSettings, Pool
from agent.plugins.lvm.tool import LvmTool
from agent.settings.types import Size
from agent.telemetry.metrics import Metrics
from benchmarks.figure import Figure, print_figures
from tests.support.lvm import Disks

RUNS = 7
SCANS = 30
POOL = Pool("bench", reserved=Size(2396 * 2**20), unit=Size(2**20))  # 100,000 units on 100 GiB


def measure() -> list[Figure]:
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Disks(directory)) as disks,
        mock.patch.dict(os.environ, disks.env),
    ):
        return [*asyncio.run(_changes(disks)), asyncio.run(_polling_cost())]


async def _changes(disks: Disks) -> list[Figure]:
    inventory = Topic(Inventory())

    async def delay(units: int, *command: str) -> float:
        """Return the time from an lvm command's start until `units` are published."""
        began = time.monotonic()
        await asyncio.to_thread(disks.lvm, *command)
        async with asyncio.timeout(2 * POLL_SECONDS):
            async for latest in inventory:
                if latest.devices and len(latest.devices[0].ids) == units:
                    break
        return time.monotonic() - began

    disk = disks.add_disk()
    plugin = LvmPlugin(LvmSettings(pools=(POOL,)), Config().paths, Bus(), Metrics())
    running = asyncio.create_task(plugin.run(inventory.publish))
    await delay(0, "version")
    groups, volumes = [], []
    for run in range(RUNS):
        if run:
            await delay(0, "vgremove", "--force", "bench")
        groups.append(await delay(100_000, "vgcreate", "bench", disk))
        volumes.append(await delay(99_000, "lvcreate", "-an", "-Zn", "-L1000M", "bench"))
    running.cancel()
    return [
        Figure(
            f"{command} to a published list of 100,000 units, slowest",
            max(delays),
            "s",
            at_most=2,
            detail=f"median {statistics.median(delays):.2f} s of {RUNS}, back to back",
        )
        for command, delays in (("vgcreate", groups), ("lvcreate", volumes))
    ]


async def _polling_cost() -> Figure:
    lvm = LvmTool()
    before = sum(os.times()[:4])  # this process and its children
    for _ in range(SCANS):
        await lvm.scan()
    seconds = (sum(os.times()[:4]) - before) / SCANS
    return Figure(
        "Idle CPU of the LVM poll, lvm included",
        100 * seconds / POLL_SECONDS,
        "% of a core",
        detail=f"{1000 * seconds:.0f} ms a scan, one each {POLL_SECONDS:g} s",
    )


if __name__ == "__main__":
    print_figures(measure())
