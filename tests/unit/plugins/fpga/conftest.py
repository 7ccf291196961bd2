import asyncio
import contextlib
import os
from pathlib import Path

import pytest

from agent.devices.lists import Health, derive_lists
from agent.devices.topics import Bus
from agent.plugins.fpga import plugin
from agent.plugins.fpga.settings import FpgaSettings
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics
from tests.support.fpga import Fpgas
from tests.support.wait import eventually


@pytest.fixture
def fpgas(tmp_path):
    return Fpgas(tmp_path)


@pytest.fixture
def paths(fpgas, tmp_path):
    others = ("proc", "cdi_dir", "state_dir", "runtime_dir", "device_plugin_dir")
    return Paths(sysfs=fpgas.sysfs, dev=fpgas.dev, **{name: tmp_path / name for name in others})


@pytest.fixture
def failing_reads(monkeypatch):
    """Map a file to the errno with which the kernel refuses it, as plain files cannot."""
    errors = {}
    real_open = os.open

    def failing_open(path, *arguments, **options):
        if code := errors.get(Path(path).resolve()):
            raise OSError(code, os.strerror(code), str(path))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", failing_open)
    return errors


class Served:
    """A running plugin, seen as kubelet would see it."""

    def __init__(self, settings, paths):
        self.bus = Bus()
        self.metrics = Metrics()
        self.plugin = plugin.FpgaPlugin(settings, paths, self.bus, self.metrics)
        self.published = []
        self.allocate = self.plugin.allocate

    @property
    def notes(self):
        return "\n".join(self.published[-1].notes)

    def listed(self, cordons=()):
        """Map each resource to the health of each of its IDs."""
        device_lists = derive_lists(
            self.plugin,
            self.published[-1],
            self.bus.allocations.value,
            cordons,
            serves=self.plugin.serves,
            awaited=lambda name: True,
        )
        return {
            resource: {name: run.health for run in device_list.runs for name in run.ids}
            for resource, device_list in device_lists.items()
        }

    def on_offer(self, cordons=()):
        """The Healthy IDs of each resource that has some."""
        healthy = {
            resource: {name for name, health in ids.items() if health is Health.HEALTHY}
            for resource, ids in self.listed(cordons).items()
        }
        return {resource: ids for resource, ids in healthy.items() if ids}

    async def rescanned(self):
        """Wait until a scan that began after now has been published."""
        enough = self._scans() + 3
        await eventually(lambda: self._scans() >= enough)

    def _scans(self):
        name = "device_agent_scan_duration_seconds_count"
        return self.metrics.registry.get_sample_value(name, {"plugin": "fpga"})


@pytest.fixture
async def serve(paths, monkeypatch):
    """Start a plugin, and wait for its first inventory. Starting another ends the one before."""
    monkeypatch.setattr(plugin, "SCAN_SECONDS", 0.005)
    tasks = []

    async def stop():
        while tasks:
            tasks[0].cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await tasks.pop()

    async def start(mode="af", *, allocations=(), annotations=None):
        await stop()
        served = Served(FpgaSettings(mode=mode), paths)
        served.bus.allocations.publish(tuple(allocations))
        served.bus.node_annotations.publish(annotations)
        tasks.append(asyncio.create_task(served.plugin.run(served.published.append)))
        await eventually(lambda: served.published)
        return served

    yield start
    await stop()
