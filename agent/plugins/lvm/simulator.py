"""A simulated volume group, behind the same interface as lvm."""

from collections.abc import Callable

from agent.aio.topic import Topic
from agent.devices.simulator import Simulator
from agent.plugins.lvm.groups import Scan, Volume, VolumeGroup
from agent.settings.types import Paths


class LvmSimulator(Simulator):
    """One empty volume group of 100 GiB."""

    settings = {"pools": [{"volumeGroup": "ssd"}]}

    def __init__(self, paths: Paths) -> None:
        super().__init__(paths)
        self.adapter = SimulatedLvm("ssd", 100 * 2**30)


class SimulatedLvm:
    """One volume group."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self._volumes: Topic[tuple[Volume, ...]] = Topic(())

    def create_volume(self, name: str, size: int) -> None:
        self._volumes.publish((*self._volumes.value, Volume(name=name, size=size)))

    async def scan(self) -> Scan:
        volumes = self._volumes.value
        free = self._size - sum(volume.size for volume in volumes)
        return Scan((VolumeGroup(name=self._name, size=self._size, free=free, volumes=volumes),))

    async def watch(self, on_change: Callable[[], None]) -> None:
        async for _ in self._volumes:
            on_change()
