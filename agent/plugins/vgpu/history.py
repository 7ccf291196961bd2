"""Remembers the IDs that were listed under other settings, or by another plugin.

Kubelet may pick one just before it hears that it is withdrawn, and a refusal would fail the pod.
Only what was once listed gets in, so this cannot grow without bound.
"""

from collections.abc import Iterable

from agent.devices.lists import DeviceList
from agent.devices.model import Allocation
from agent.plugins.vgpu.edits import PLUGIN
from agent.plugins.vgpu.partitioning import gpu_named_by, slice_ids
from agent.plugins.vgpu.shares import record_of

UNKNOWN_SPLIT = 0


class History:
    def __init__(self) -> None:
        self._splits: dict[tuple[str, str], int] = {}  # by resource and UUID
        self._held: dict[tuple[str, str], int] = {}  # by resource and ID

    def note_lists(self, device_lists: Iterable[DeviceList]) -> None:
        """Take in the IDs that were listed before a reload."""
        ours = [device_list for device_list in device_lists if device_list.plugin == PLUGIN]
        for device in (state.device for device_list in ours for state in device_list.states):
            if split := len(device.ids) + len(device.withheld):
                self._splits.setdefault((device.resource, device.name), split)

    def note_allocations(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if new := [i for i in allocation.ids if (allocation.resource, i) not in self._held]:
                record = record_of(allocation)
                for device_id in new:
                    partitioning = record.gpus.get(gpu_named_by(device_id)) if record else None
                    split = partitioning.split if partitioning else UNKNOWN_SPLIT
                    self._held[allocation.resource, device_id] = split

    def split_of(self, resource: str, device_id: str) -> int | None:
        """Return the split count that the ID belonged to, or None if it was never listed."""
        if (resource, device_id) in self._held:
            return self._held[resource, device_id]
        uuid = gpu_named_by(device_id)
        split = self._splits.get((resource, uuid), 0)
        return split if device_id in slice_ids(uuid, split) else None
