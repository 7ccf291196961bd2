"""Offers the free space of volume groups, one resource for each pool.

An ID is a reservation, not a place on a disk: Allocate gives a container nothing, and our
container edits only record which group and unit the IDs stand for. `volumes` makes volumes from
the same account.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace
from prometheus_client.metrics_core import Metric

from agent.aio.topic import subscribe
from agent.devices.model import Allocation, ContainerEdits, Device, DeviceShare, Inventory, mark
from agent.devices.topics import Bus
from agent.errors import AllocationError
from agent.plugins.lvm import capacity
from agent.plugins.lvm.account import PLUGIN, Account, Reservation
from agent.plugins.lvm.scanner import Knowledge, Scanner
from agent.plugins.lvm.settings import LvmSettings, Pool
from agent.plugins.lvm.tool import Lvm, LvmTool
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics, gauge_family

IDS_PER_TURN = 5_000  # half a millisecond of the loop


class LvmPlugin:
    name = PLUGIN

    def __init__(
        self,
        settings: LvmSettings,
        paths: Paths,  # as for every plugin; lvm finds the disks by its own settings
        bus: Bus,
        metrics: Metrics,
        lvm: Lvm | None = None,
    ) -> None:
        self._pools = {pool.resource: pool for pool in settings.pools}
        self._bus = bus
        self._metrics = metrics
        groups, thin = [pool.volume_group for pool in settings.pools], settings.sells_thin_pools
        self._scanner = Scanner(lvm or LvmTool(groups, thin_pools=thin), metrics, thin_pools=thin)
        self.account = Account(settings.pools, self._scanner, bus)
        self._ids: tuple[str, ...] = ()  # "1", "2", ...: made once, and shared by the pools
        self._most_listed: dict[str, int] = defaultdict(int)

    async def run(self, publish: Callable[[Inventory], None]) -> None:
        if not self._pools:
            publish(Inventory(notes=("no pools; name volume groups in plugins.lvm.pools",)))
            await asyncio.Event().wait()
        with self._metrics.collecting(self._collect):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._scanner.run())
                tasks.create_task(self._keep_publishing(publish))

    def serves(self, resource: str) -> bool:
        return resource in self._pools

    def stakes(self, allocation: Allocation) -> Sequence[DeviceShare]:
        held = self.account.reservation(allocation)
        partitioning = capacity.partitioning(held.unit)
        return [
            DeviceShare(
                device=held.volume_group, ids=allocation.ids, terms=partitioning, unconditional=True
            )
        ]

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        # IDs that are held already, as by the pod's init container, keep their meaning even
        # though the settings may have moved on.
        wanted = set(ids)
        holders = [
            allocation
            for allocation in self._bus.allocations.value
            if allocation.resource == resource and not wanted.isdisjoint(allocation.ids)
        ]
        for device_id in wanted.difference(*(allocation.ids for allocation in holders)):
            if not 0 < (capacity.number_of(device_id) or 0) <= self._most_listed.get(resource, 0):
                raise AllocationError(f"{resource} has never listed an ID {device_id[:63]!r}")
        if holders:
            reservation = self.account.reservation(holders[0])
        elif pool := self._pools.get(resource):
            reservation = Reservation(pool.volume_group, int(pool.unit))
        else:
            raise AllocationError(f"{resource} is not among plugins.lvm.pools")
        recorded = msgspec.json.encode(reservation).decode()
        return ContainerEdits(annotations={mark(self.name, resource): recorded})

    def fewer_ids(self, resource: str) -> str:
        pool = self._pools.get(resource)
        if pool is None:
            return f"end the pods that hold {resource}"
        return capacity.advice_on_unit(pool, self._most_listed.get(resource, 0))

    async def _keep_publishing(self, publish: Callable[[Inventory], None]) -> None:
        # After a reload, this is the list that kubelet has and may still pick from.
        former = self._bus.inventories.value.get(self.name, Inventory()).devices
        inherited = {device.resource: device for device in former}
        for device in former:
            self._note_listed(device)
        changed = subscribe(self._scanner.knowledge, self._bus.allocations)
        while await changed.wait():
            knowledge = self._scanner.knowledge.value
            if knowledge == Knowledge():
                continue  # the first scan is under way
            devices = [
                await self._device(pool, knowledge, inherited.get(resource))
                for resource, pool in self._pools.items()
            ]
            if knowledge.scan:
                inherited = {}
            publish(Inventory(devices=tuple(devices), notes=_notes(knowledge)))

    async def _device(self, pool: Pool, knowledge: Knowledge, inherited: Device | None) -> Device:
        if knowledge.scan is None:
            unknown = capacity.unusable(pool, knowledge.failure).device
            same = inherited and (inherited.name, inherited.terms) == (unknown.name, unknown.terms)
            return inherited if inherited and same and not knowledge.expired else unknown
        partition = capacity.partition_pool(pool, knowledge.scan, self._holders(pool))
        while (made := len(self._ids)) < partition.listed:
            self._ids += tuple(
                map(str, range(made + 1, min(made + IDS_PER_TURN, partition.listed) + 1))
            )
            await asyncio.sleep(0)
        device = replace(
            partition.device,
            ids=self._ids[: partition.offered],
            withheld=self._ids[partition.offered : partition.listed],
        )
        self._note_listed(device)
        return device

    def _note_listed(self, device: Device) -> None:
        listed = len(device.ids) + len(device.withheld)
        self._most_listed[device.resource] = max(listed, self._most_listed[device.resource])

    def _holders(self, pool: Pool) -> capacity.Holders:
        holders: dict[str, set[str]] = defaultdict(set)
        for allocation in self._bus.allocations.value:
            if allocation.resource == pool.resource:
                holders[allocation.pod_uid].update(allocation.ids)
        return dict(holders)

    def _collect(self) -> Iterator[Metric]:
        scan = self._scanner.knowledge.value.scan
        names = {pool.volume_group for pool in self._pools.values()}
        # By name, so that two groups with one name cannot make the same series twice.
        groups = {group.name: group for group in scan.groups if group.name in names} if scan else {}
        yield gauge_family(
            "lvm_size_bytes",
            "Size of a pool's volume group.",
            ["volume_group"],
            (([name], group.size) for name, group in groups.items()),
        )
        yield gauge_family(
            "lvm_free_bytes",
            "Space that LVM can still allocate in a pool's volume group.",
            ["volume_group"],
            (([name], 0 if group.fault else group.free) for name, group in groups.items()),
        )
        sold = {(pool.volume_group, pool.thin_pool) for pool in self._pools.values()}
        yield gauge_family(
            "lvm_thin_pool_used_ratio",
            "The share of a sold thin pool's data or metadata that is in use.",
            ["volume_group", "part"],
            (
                ([key[0], part], share)
                for key, fullness in (scan.fullness if scan else {}).items()
                if key in sold
                for part, share in fullness._asdict().items()
            ),
        )


def _notes(knowledge: Knowledge) -> tuple[str, ...]:
    if knowledge.scan is None:
        return (knowledge.failure,)
    if knowledge.failure:
        return (f"showing the last good scan: {knowledge.failure}",)
    return knowledge.scan.warnings
