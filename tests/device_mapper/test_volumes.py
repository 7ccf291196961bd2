"""Volumes on real device-mapper, which `make test` stands in for: thin pools, and open devices.

`make device-mapper` runs these, as root. They use only loop devices of their own.
"""

import asyncio
import contextlib
import os
import uuid
from pathlib import Path

import pytest

from agent.config import Config
from agent.devices.topics import Bus
from agent.devices.volumes import NewVolume, Publication, RefusedError, VolumeError
from agent.plugins.lvm.plugin import LvmPlugin
from agent.plugins.lvm.settings import LvmSettings, Pool
from agent.plugins.lvm.volumes.store import VolumeStore
from agent.settings.types import Size
from agent.telemetry.metrics import Metrics
from tests.support.lvm import Disks
from tests.support.machine import Machine
from tests.support.needs import need_root
from tests.support.wait import eventually

MIB = 2**20
pytestmark = pytest.mark.timeout(1200)


class Node:
    def __init__(self, disks, directory):
        self.disks, self.directory = disks, directory
        self.group = f"test{uuid.uuid4().hex[:8]}"
        self.metrics = Metrics()
        disks.create_group(self.group, "260M")
        # Or udev activates volumes just as we do. That costs a retry, and these tests make none.
        disks.lvm("vgchange", "--setautoactivation=n", self.group)

    @contextlib.asynccontextmanager
    async def serving(self, **settings):
        pool = Pool(self.group, name="ssd", volumes=True, reserved=Size(0), **settings)
        bus = Bus()
        plugin = LvmPlugin(LvmSettings(pools=(pool,)), Config().paths, bus, self.metrics)
        self.store = VolumeStore(plugin, bus, self.metrics)
        running = asyncio.gather(plugin.run(lambda _: None), self.store.run())
        try:
            yield self.store
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def wait_free(self, mebibytes):
        await eventually(lambda: self.store.free.value == {"ssd": mebibytes * MIB}, timeout=120)

    async def published(self, mebibytes, **fields):
        """Return a new volume's handle, and where it is mounted."""
        wanted = NewVolume(f"pvc-{uuid.uuid4()}", "ssd", mebibytes * MIB, "default/data")
        (granted,) = await self.store.make([wanted])
        target = self.directory / f"target-{wanted.name}"
        fields |= {"volume_id": granted.handle, "target": target, "kubelet_pid": os.getpid()}
        await self.store.publisher.publish(Publication(**fields))
        return granted.handle, target

    async def remove(self, handle, target):
        await self.store.publisher.unpublish(handle, target)
        await self.store.remove(handle)


@pytest.fixture
def node(tmp_path, monkeypatch):
    need_root()
    with contextlib.closing(Disks(tmp_path)) as disks:
        udev = int(Path("/run/udev/control").exists())
        activation = f"udev_sync = {udev} udev_rules = {udev} monitoring = 0"
        local = f"global {{ activation = 1 }}\nactivation {{ {activation} }}\n"
        (tmp_path / "lvmlocal.conf").write_text(local)
        monkeypatch.setenv("LVM_SYSTEM_DIR", str(tmp_path))
        node = Node(disks, tmp_path)
        yield node
        for target in tmp_path.glob("target-*"):
            Machine().run("umount", target, check=False)
        disks.lvm("vgremove", "--force", node.group)


def fill(device, mebibytes):
    with device.open("r+b", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(b"secret!\n" * (MIB // 8))
        os.fsync(file.fileno())


async def check_growth_while_mounted(node):
    """A pod that only reads has the volume first."""
    handle, reader = await node.published(32, read_only=True)
    target = node.directory / "target-writer"
    wanted = Publication(volume_id=handle, target=target, kubelet_pid=os.getpid())
    await node.store.publisher.publish(wanted)
    (target / "rows").write_text("precious")
    await node.store.grow(handle, 64 * MIB)
    assert await node.store.publisher.expand(handle, target, 64 * MIB) == 64 * MIB
    assert (await node.store.publisher.usage(target)).space.total > 50 * MIB
    assert (reader / "rows").read_text() == "precious"
    await node.store.publisher.unpublish(handle, reader)
    await node.remove(handle, target)


async def test_thick_volumes(node):
    async with node.serving() as store:
        handle, target = await node.published(16, block=True)
        fill(target, 16)
        await store.publisher.unpublish(handle, target)
        with Path("/dev", handle).open("rb"), pytest.raises(VolumeError, match="in use"):
            await store.remove(handle)
        node.disks.lvm("lvcreate", "--snapshot", "--size=8M", "--name=backup", handle)
        with pytest.raises(VolumeError, match="has snapshots"):
            await store.remove(handle)
        node.disks.lvm("lvremove", "--yes", f"{node.group}/backup")
        await store.remove(handle)

        handle, target = await node.published(16, block=True)
        assert target.read_bytes() == bytes(16 * MIB)
        await node.remove(handle, target)
        await check_growth_while_mounted(node)
        await node.wait_free(256)


async def test_thin_volumes(node):
    pool = f"{node.group}/thin"
    node.disks.lvm("lvcreate", "--type=thin-pool", "--size=64M", "--zero=n", "-nthin", node.group)
    node.disks.create_volume(node.group, "rest", "184M")  # the group is full
    async with node.serving(thin_pool="thin", overprovision=2.0):
        with pytest.raises(RefusedError, match="another's old data"):
            await node.published(16)
        node.disks.lvm("lvchange", "--zero=y", pool)
        await node.wait_free(128)
        await check_growth_while_mounted(node)

        handle, target = await node.published(80, block=True)
        await node.wait_free(48)
        fill(target, 60)
        await node.wait_free(0)
        with pytest.raises(RefusedError, match="nearly full"):
            await node.published(4)
        labels = {"volume_group": node.group, "part": "data"}
        used = node.metrics.registry.get_sample_value
        assert used("device_agent_lvm_thin_pool_used_ratio", labels) > 0.9
        await node.remove(handle, target)
        await node.wait_free(128)

        _, target = await node.published(16, block=True)
        with target.open("r+b") as device:
            device.seek(5 * MIB)
            device.write(b"!")
        assert target.read_bytes().replace(b"\0", b"") == b"!"
