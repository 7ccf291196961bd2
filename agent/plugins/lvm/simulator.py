"""A simulated volume group, behind the same interface as lvm."""

from collections.abc import Callable, Mapping

from agent.aio.topic import Topic
from agent.devices.simulator import Simulator
from agent.devices.volumes import Amount, Usage, VolumeState
from agent.plugins.lvm.groups import Scan, Volume, VolumeGroup
from agent.plugins.lvm.volumes import rules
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
        self._for_claims: list[Volume] = []

    def create_volume(self, name: str, size: int) -> None:
        self._volumes.publish((*self._volumes.value, Volume(name=name, size=size)))

    def create(self, _group: str, volume: Volume) -> None:
        """Stand in for the agent's own lvcreate, which runs on a thread."""
        self._for_claims.append(volume)

    def survey(self, scan: Scan, pool_names: Mapping[str, str]) -> tuple[VolumeState, ...]:
        """Show each of the agent's volumes as mounted, and a quarter full."""
        return tuple(
            VolumeState(
                handle=str(handle),
                pool=pool_names[handle.group],
                size=volume.size,
                state="in use",
                claim=rules.claim_of(volume),
                usage=Usage(Amount(volume.size, volume.size // 4, volume.size * 3 // 4)),
            )
            for handle, volume in rules.ours(scan)
        )

    async def scan(self) -> Scan:
        volumes = (*self._volumes.value, *self._for_claims)
        free = self._size - sum(volume.size for volume in volumes)
        return Scan((VolumeGroup(name=self._name, size=self._size, free=free, volumes=volumes),))

    async def watch(self, on_change: Callable[[], None]) -> None:
        async for _ in self._volumes:
            on_change()
