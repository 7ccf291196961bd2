"""The inventory is rebuilt at each change, and reuses whatever the change did not touch."""

from pathlib import Path

from agent.devices.topics import Bus
from agent.plugins.vgpu.edits import HostFiles
from agent.plugins.vgpu.hardware import GpuEvent
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.inventory import InventoryBuilder
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.state import GpuState
from agent.telemetry.metrics import Metrics
from tests.unit.plugins.vgpu.making import A, B, partition


def test_a_fault_makes_one_new_device_and_no_new_ids():
    settings = VgpuSettings(split_count=4)
    state = GpuState(settings.health, Bus().cordons, Metrics(), lambda: None, lambda _: None)
    builder = InventoryBuilder(settings, state, list)
    partitions, host = {A: partition(0, 4), B: partition(1, 4)}, Host(HostFiles(Path("/dev")))

    def build():
        return builder.build(
            partitions, host, surplus=set(), notes=(), standby=False, pending=False
        ).devices

    before = build()
    state.on_event(GpuEvent(uuid=B, kind="xid", xid=79))
    after = build()

    assert [device.healthy for device in (*before, *after)] == [True, True, True, False]
    assert after[0] is before[0]
    assert after[1].ids is before[1].ids
