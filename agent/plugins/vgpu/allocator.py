"""Answers kubelet's two calls from memory. Nothing here waits, so each call is one atomic step."""

import os
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agent.devices.lists import DeviceState, Health
from agent.devices.model import ContainerEdits
from agent.devices.topics import Bus
from agent.errors import AllocationError
from agent.plugins.vgpu.edits import Share, build_edits
from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.history import History
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.mig import with_instances
from agent.plugins.vgpu.partitioning import (
    Partition,
    gpu_named_by,
    one_kind_each,
    partition_gpu,
    slice_number,
    unfit,
)
from agent.plugins.vgpu.placement import Links, Placement
from agent.plugins.vgpu.remapping import Table
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.shares import record_of
from agent.plugins.vgpu.state import GpuState


class Allocator:
    def __init__(self, settings: VgpuSettings, bus: Bus, gpu_state: GpuState) -> None:
        self.partitions: dict[str, Partition] = {}
        """By UUID, in PCI order, each GPU before its MIG instances."""
        self.history = History()
        self._settings = settings
        self._bus = bus
        self._gpu_state = gpu_state
        self._gpus: Mapping[str, Gpu] = {}
        self._alone: dict[str, Partition] = {}  # as each would be without the others
        self._links: Links = {}
        self._placements: dict[str, Placement] = {}
        self._table = Table()

    def follow_state(self) -> None:
        """Partition again only the GPUs that changed, so that the others keep their ID tuples."""
        gpus, links = self._gpu_state.gpus, self._gpu_state.links
        if gpus == self._gpus and links is self._links:
            return
        self._alone = {
            gpu.uuid: old
            if (old := self._alone.get(gpu.uuid)) and old.gpu == gpu
            else partition_gpu(gpu, self._settings)
            for gpu in sorted(with_instances(gpus.values()), key=lambda gpu: gpu.position)
        }
        self.partitions = self._alone
        if self._settings.mig_strategy == "single":
            self.partitions = {each.gpu.uuid: each for each in one_kind_each(self._alone.values())}
        self._gpus, self._links, self._placements = dict(gpus), links, {}

    def placement(self, resource: str) -> Placement:
        if resource not in self._placements:
            partitions = [
                partition
                for partition in self.partitions.values()
                if partition.resource == resource and partition.ids
            ]
            self._placements[resource] = Placement(partitions, self._links, self._settings.policy)
        return self._placements[resource]

    def allocate(self, resource: str, ids: Sequence[str], host: Host) -> ContainerEdits:
        if not ids:
            raise AllocationError(f"no slice of {resource} was asked for")
        ids = list(dict.fromkeys(ids))
        former = self._former_splits(resource, ids)
        remapped = self._remap(resource, ids) if self._settings.legacy_preferred else {}
        by_gpu: dict[str, list[str]] = {}
        for slice_id in remapped.values() or ids:
            by_gpu.setdefault(gpu_named_by(slice_id), []).append(slice_id)
        shares = [self._share(resource, uuid, slices, former) for uuid, slices in by_gpu.items()]
        if host.limits_problem and any(share.partitioning.limited for share in shares):
            raise AllocationError(f"no GPU is served without its limits: {host.limits_problem}")
        serial = os.urandom(8).hex()
        edits = build_edits(
            resource,
            shares,
            self._settings,
            host.files,
            serial=serial,
            slice_by_virtual_id=remapped,
        )
        self._table.book(remapped, serial, time.monotonic())
        return edits

    def surplus_virtual_ids(self) -> set[str]:
        """In legacy mode, the IDs that must not be offered because no slice is left for them."""
        if not self._settings.legacy_preferred:
            return set()
        self._table.rebuild(self._bus.allocations.value, time.monotonic())
        resources = {partition.resource for partition in self.partitions.values()}
        return {i for name in resources for i in self._table.surplus(self._usable(name))}

    def _partition(self, uuid: str) -> Partition:
        if uuid not in self.partitions:
            found = ", ".join(self.partitions) or "none"
            raise AllocationError(f"{uuid!r} is not a GPU of this node (found: {found})")
        return self.partitions[uuid]

    def _former_splits(self, resource: str, ids: Sequence[str]) -> dict[str, int]:
        """Look up the IDs that the settings no longer make, and refuse one that they never did."""
        placement, splits = self.placement(resource), {}
        carried = {
            i for state in self._states(resource, Health.HEALTHY) for i in state.device.carried
        }
        for device_id in ids:
            if placement.has(device_id) or device_id in carried:
                continue
            partition = self._partition(gpu_named_by(device_id))
            split = self.history.split_of(resource, device_id)
            if split is None:
                served = f"served under {partition.resource}, as {partition.partitioning}"
                why = f"left out: {partition.left_out}" if partition.left_out else served
                raise AllocationError(f"{device_id!r} was never offered; its GPU is {why}")
            splits[device_id] = split
        return splits

    def _share(
        self, resource: str, uuid: str, ids: Sequence[str], former: Mapping[str, int]
    ) -> Share:
        partition = self._partition(uuid)
        split = self._split_of(resource, partition, ids, former)
        partitioning = (
            partition.partitioning
            if split == partition.partitioning.split
            else replace(partition.partitioning, split=split)
        )
        problem = self._gpu_state.unhealthy_reason(uuid) if self._gpu_state.is_broken(uuid) else ""
        if problem := problem or unfit(partition.gpu, partitioning):
            raise AllocationError(f"GPU {uuid} cannot be used: {problem}")
        return Share(partition.gpu, partitioning, len(ids))

    def _split_of(
        self, resource: str, partition: Partition, ids: Sequence[str], former: Mapping[str, int]
    ) -> int:
        """An ID that no room was kept for is worth the smaller of its old size and today's."""
        uuid = partition.gpu.uuid
        splits = [former[i] for i in ids if i in former]
        if not splits or (partition.ids and partition.resource == resource):
            splits.append(partition.partitioning.split)
        for state in self._states(resource, Health.DRAINING):
            records = filter(None, map(record_of, state.allocations))
            splits += [record.gpus[uuid].split for record in records if uuid in record.gpus]
        # Another plugin's IDs do not tell their split count, only the least it can have been.
        return max(*splits, len(ids), *(slice_number(i) + 1 for i in ids if i in former))

    def _states(self, resource: str, health: Health) -> list[DeviceState]:
        device_list = self._bus.device_lists.value.get(resource)
        states = device_list.states if device_list else ()
        return [state for state in states if state.health is health]

    def _remap(self, resource: str, virtual_ids: Sequence[str]) -> dict[str, str]:
        numa_nodes = {
            self._partition(gpu_named_by(virtual_id)).gpu.numa_node for virtual_id in virtual_ids
        }
        placement = self.placement(resource)
        self._table.rebuild(self._bus.allocations.value, time.monotonic())
        try:
            return self._table.assign(virtual_ids, self._usable(resource), placement, numa_nodes)
        except AllocationError:
            # Kubelet picked these virtual IDs just before it heard of a cordon or a brief fault.
            usable = self._usable(resource, if_need_be=True)
            return self._table.assign(virtual_ids, usable, placement, numa_nodes)

    def _usable(self, resource: str, *, if_need_be: bool = False) -> list[Partition]:
        withdrawn = {
            state.device.name
            for state in self._states(resource, Health.DRAINING)
            if not (if_need_be and state.cordoned)
        }
        if not if_need_be:
            withdrawn.update(filter(self._gpu_state.is_unconfirmed, self.partitions))
        is_unfit = self._gpu_state.is_broken if if_need_be else self._gpu_state.unhealthy_reason
        return [
            partition
            for uuid, partition in self.partitions.items()
            if partition.resource == resource and uuid not in withdrawn and not is_unfit(uuid)
        ]
