"""The pacer, with a real lease, and another process in kubelet's place."""

import asyncio
import itertools

import pytest

from agent.devices.lists import DeviceList
from agent.devices.topics import Bus, KubeletStart
from agent.kubelet.checkpoint import FILE_NAME
from agent.kubelet.deviceplugin import pacer
from tests.support.toy import TOYS, allocation
from tests.support.wait import eventually
from tests.unit.cluster.server import running

# When kubelet's sync loop looks whether it may admit pods, counted from its start.
WAKES = (0.1, 0.3, 0.7, 1.5, 3.1, 6.3, 11.3, 16.3, 21.3, 26.3, 31.3)


@pytest.mark.parametrize(
    ("opened", "margin"), [(0.05, 0.6), (0.3, 0.6), (1, 2), (4, 2.5), (14, 2.5)]
)
def test_the_margin_holds_whenever_the_sync_loop_began(opened, margin):
    for waited, share in itertools.product((0.1, 1, 5), (0, 0.5, 0.99)):
        release = pacer.release_time(opened, opened + waited)
        began = share * min(opened + 0.1, 2)
        next_wake = min(began + wake for wake in WAKES if began + wake > release)
        assert next_wake - release >= margin - 1e-9
        assert 0 <= release - (opened + waited) < 7


class Boot:
    def __init__(self, directory):
        self.checkpoint, self.socket = directory / FILE_NAME, directory / "pod-resources.sock"
        self.checkpoint.write_text("as it was")
        self.bus, self.prepared, self.asked = Bus(), False, asyncio.Event()
        self.bus.allocations.publish((allocation("a-0"),))
        self.bus.device_lists.publish({TOYS: DeviceList(TOYS, "toy", (), ())})
        self.pacer = pacer.Pacer(directory, self.socket, self.is_prepared, self.bus)

    def is_prepared(self):
        self.asked.set()
        return self.prepared

    async def read(self):
        reader = await asyncio.create_subprocess_exec("cat", self.checkpoint, stdout=-1)
        return (await reader.communicate())[0].decode()


@pytest.fixture
async def boot(tmp_path, monkeypatch):
    monkeypatch.setattr(pacer, "PREPARATION_SECONDS", 60)
    monkeypatch.setattr(pacer, "release_time", lambda _opened, now: now)
    boot = Boot(tmp_path)
    async with running(boot.pacer.run()):
        await eventually(lambda: boot.pacer.is_holding)
        yield boot


async def test_kubelet_waits_until_the_agent_is_prepared_and_no_other_reader_does(boot):
    assert await boot.read() == "as it was"
    assert not boot.asked.is_set()
    await eventually(lambda: boot.pacer.is_holding)

    boot.socket.touch()
    kubelet = asyncio.create_task(boot.read())
    await boot.asked.wait()
    assert not kubelet.done()
    boot.prepared = True
    assert await kubelet == "as it was"
    assert not boot.pacer.is_holding


async def test_a_kubelet_that_has_started_is_left_alone(boot):
    boot.bus.kubelet.publish(KubeletStart((1, 1), 0))
    await eventually(lambda: not boot.pacer.is_holding)
