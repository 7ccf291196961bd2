"""Answers kubelet's two calls from memory. Nothing here waits, so each call is one atomic step."""

import os
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agent.core.devices import Answer
from agent.core.errors import AllocationError
from agent.core.offers import Health, Standing
from agent.core.topics import Bus
from agent.plugins.vgpu.answers import Share, build_answer
from agent.plugins.vgpu.fleet import Fleet
from agent.plugins.vgpu.hardware import Gpu
from agent.plugins.vgpu.history import History
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.placement import Links, Placement
from agent.plugins.vgpu.remapping import Table
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.slicing import Cut, cut_gpu, gpu_named_by, slice_number, unfit
from agent.plugins.vgpu.stakes import record_of


class Allocator:
    def __init__(self, settings: VgpuSettings, bus: Bus, fleet: Fleet) -> None:
        self.cuts: dict[str, Cut] = {}
        """By UUID, in PCI order."""
        self.history = History()
        self._settings = settings
        self._bus = bus
        self._fleet = fleet
        self._gpus: Mapping[str, Gpu] = {}
        self._links: Links = {}
        self._placements: dict[str, Placement] = {}
        self._table = Table()

    def follow_fleet(self) -> None:
        """Cut anew only the GPUs that changed: whoever compares inventories knows the old IDs."""
        gpus, links = self._fleet.gpus, self._fleet.links
        if gpus == self._gpus and links is self._links:
            return
        self.cuts = {
            gpu.uuid: self.cuts[gpu.uuid]
            if gpu == self._gpus.get(gpu.uuid)
            else cut_gpu(gpu, self._settings)
            for gpu in sorted(gpus.values(), key=lambda gpu: gpu.pci_address)
        }
        self._gpus, self._links, self._placements = dict(gpus), links, {}

    def placement(self, resource: str) -> Placement:
        if resource not in self._placements:
            cuts = [cut for cut in self.cuts.values() if cut.resource == resource and cut.ids]
            self._placements[resource] = Placement(cuts, self._links, self._settings.policy)
        return self._placements[resource]

    def allocate(self, resource: str, ids: Sequence[str], host: Host) -> Answer:
        if not ids:
            raise AllocationError(f"no slice of {resource} was asked for")
        if host.limits_problem:
            raise AllocationError(f"no GPU is served without its limits: {host.limits_problem}")
        ids = list(dict.fromkeys(ids))
        former = self._former_splits(resource, ids)
        remapped = self._remap(resource, ids) if self._settings.legacy_preferred else {}
        by_gpu: dict[str, list[str]] = {}
        for slice_id in remapped.values() or ids:
            by_gpu.setdefault(gpu_named_by(slice_id), []).append(slice_id)
        shares = [self._share(resource, uuid, slices, former) for uuid, slices in by_gpu.items()]
        serial = os.urandom(8).hex()
        answer = build_answer(
            resource, shares, self._settings, host.files, serial=serial, slice_by_ticket=remapped
        )
        self._table.book(remapped, serial, time.monotonic())
        return answer

    def surplus_tickets(self) -> set[str]:
        """In legacy mode, the IDs that must not be offered because no slice is left for them."""
        if not self._settings.legacy_preferred:
            return set()
        self._table.rebuild(self._bus.holdings.value, time.monotonic())
        resources = {cut.resource for cut in self.cuts.values()}
        return {i for name in resources for i in self._table.surplus(self._usable(name))}

    def _cut(self, uuid: str) -> Cut:
        if uuid not in self.cuts:
            found = ", ".join(self.cuts) or "none"
            raise AllocationError(f"{uuid!r} is not a GPU of this node (found: {found})")
        return self.cuts[uuid]

    def _former_splits(self, resource: str, ids: Sequence[str]) -> dict[str, int]:
        """Look up the IDs that the settings no longer make, and refuse one that they never did."""
        placement, splits = self.placement(resource), {}
        for device_id in ids:
            if placement.has(device_id):
                continue
            cut = self._cut(gpu_named_by(device_id))
            split = self.history.split_of(resource, device_id)
            if split is None:
                served = f"served under {cut.resource}, as {cut.terms}"
                why = f"left out: {cut.left_out}" if cut.left_out else served
                raise AllocationError(f"{device_id!r} was never offered; its GPU is {why}")
            splits[device_id] = split
        return splits

    def _share(
        self, resource: str, uuid: str, ids: Sequence[str], former: Mapping[str, int]
    ) -> Share:
        cut = self._cut(uuid)
        split = self._split_of(resource, cut, ids, former)
        terms = cut.terms if split == cut.terms.split else replace(cut.terms, split=split)
        problem = self._fleet.ailment(uuid) if self._fleet.is_broken(uuid) else ""
        if problem := problem or unfit(cut.gpu, terms):
            raise AllocationError(f"GPU {uuid} cannot be used: {problem}")
        return Share(cut.gpu, terms, len(ids))

    def _split_of(
        self, resource: str, cut: Cut, ids: Sequence[str], former: Mapping[str, int]
    ) -> int:
        """An ID from before a change of the split count is worth what it was worth then."""
        if ids == [cut.gpu.uuid]:
            return 1
        split = max(former.get(i, 0) for i in ids) or cut.terms.split
        for standing in self._draining(resource):
            for record in map(record_of, standing.holdings):
                if record and cut.gpu.uuid in record.gpus:
                    split = record.gpus[cut.gpu.uuid].split
        # Another plugin's IDs do not tell their split count, only the least it can have been.
        return max(split, len(ids), max(map(slice_number, ids)) + 1)

    def _draining(self, resource: str) -> list[Standing]:
        offer = self._bus.offers.value.get(resource)
        return [s for s in offer.standings if s.health is Health.DRAINING] if offer else []

    def _remap(self, resource: str, tickets: Sequence[str]) -> dict[str, str]:
        numa_nodes = {self._cut(gpu_named_by(ticket)).gpu.numa_node for ticket in tickets}
        placement = self.placement(resource)
        self._table.rebuild(self._bus.holdings.value, time.monotonic())
        try:
            return self._table.assign(tickets, self._usable(resource), placement, numa_nodes)
        except AllocationError:
            # Kubelet picked these tickets just before it heard of a cordon or a passing fault.
            usable = self._usable(resource, if_need_be=True)
            return self._table.assign(tickets, usable, placement, numa_nodes)

    def _usable(self, resource: str, *, if_need_be: bool = False) -> list[Cut]:
        withdrawn = {
            standing.device.name
            for standing in self._draining(resource)
            if not (if_need_be and standing.cordoned)
        }
        if not if_need_be:
            withdrawn |= self._fleet.unconfirmed
        ails = self._fleet.is_broken if if_need_be else self._fleet.ailment
        return [
            cut
            for uuid, cut in self.cuts.items()
            if cut.resource == resource and uuid not in withdrawn and not ails(uuid)
        ]
